"""Hive partition directories, such as `year=2020/city=S%C3%A3o%20Paulo/`."""

import datetime
import enum
import functools
import urllib.parse
from collections.abc import Mapping
from typing import Any

import numpy as np

from aiopipe.formats.parquet.partition_columns import NULL_PARTITION

_MAX_NAME_BYTES = 255


def get_partition_directory(row: Mapping[str, Any], columns: tuple[str, ...]) -> str:
    """Return the relative directory of `row`, with a trailing slash."""
    directory = ""
    for column in columns:
        if column not in row:
            raise ValueError(f"partition_by names {column!r}, but the keys are {list(row)!r:.200}")
        directory += _format_name(column, _format_value(column, row[column]))
    return directory


def _format_value(column: str, value: Any) -> str | None:
    if isinstance(value, enum.Enum):
        value = value.value
    if value is None:
        return None
    if isinstance(value, bool | np.bool):
        return str(value).lower()
    if isinstance(value, str | int | float | np.number | datetime.date):
        return str(value)
    raise TypeError(
        f"partition_by: {column!r} must be text, a number, a date or None, got {value!r:.100}"
    )


@functools.lru_cache(maxsize=4096)
def _format_name(column: str, text: str | None) -> str:
    if text == NULL_PARTITION:
        raise ValueError(f"partition_by: {column!r} must not be {text!r}, which stands for None")
    # Percent-encoding removes every separator, and the "=" keeps the name from being "..".
    value = NULL_PARTITION if text is None else urllib.parse.quote(text, safe="")
    name = f"{urllib.parse.quote(column, safe='')}={value}"
    if name.startswith((".", "_")):  # Readers skip such directories.
        name = f"%{ord(name[0]):02X}{name[1:]}"
    if len(name) > _MAX_NAME_BYTES:
        raise ValueError(
            f"partition_by: a directory name must have at most {_MAX_NAME_BYTES} bytes, got "
            f"{len(name)} for {column!r}={text!r:.50}"
        )
    return f"{name}/"
