"""Virtual Parquet columns, which are stored in directory names or in pandas metadata."""

import itertools
import os
import urllib.parse
from collections.abc import Callable
from typing import Any

from aiopipe.files.urls import is_http

type VirtualColumn = Callable[[range], list[Any]]
"""Maps a range of row indices in the file to the column's values."""

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def is_partition(directory: str) -> bool:
    """Return whether `directory` has a Hive partition name, such as `year=2020`."""
    return directory.find("=") > 0


def get_partition_columns(path: str, depth: int) -> dict[str, VirtualColumn]:
    """Return the string columns that the partition directories above `path` encode.

    These are among the nearest `depth` directories, or consecutive directly above those.
    """
    path = urllib.parse.unquote(path) if is_http(path) else path.replace(os.sep, "/")
    nearest_first = path.split("/")[-2::-1]
    partitions = [
        *filter(is_partition, nearest_first[:depth]),
        *itertools.takewhile(is_partition, nearest_first[depth:]),
    ]
    columns = {}
    for directory in reversed(partitions):
        name, value = map(urllib.parse.unquote, directory.split("=", 1))
        columns[name] = _create_constant_column(None if value == NULL_PARTITION else value)
    return columns


def get_index_column(schema: Any, row_count: int) -> dict[str, VirtualColumn]:
    """Return a named pandas `RangeIndex`, of which the file stores only the bounds."""
    match schema.pandas_metadata:
        case {"index_columns": [{"kind": "range", "name": str(name)} as bounds]}:
            index = range(bounds["start"], bounds["stop"], bounds["step"])
            if (
                len(index) == row_count
            ):  # Each file of a split table has the bounds of the whole table.
                return {name: lambda rows: list(index[rows.start : rows.stop])}
    return {}


def _create_constant_column(value: str | None) -> VirtualColumn:
    return lambda rows: [value] * len(rows)
