"""Selection of a Parquet directory's data files, and rejection of transactional tables."""

import contextlib
import os
import posixpath
from collections.abc import Callable, Iterable
from pathlib import PurePath

from aiopipe.files.urls import redact_url
from aiopipe.formats.parquet.partition_columns import is_partition

type ListDirectory = Callable[[str], list[str]]
"""Maps a directory's path to the names of its entries."""

_TABLE_MARKERS = {"_delta_log": "a Delta Lake", ".hoodie": "an Apache Hudi"}
_ICEBERG_DATA_DIRECTORY = "data"


def is_data_path(relative_path: str) -> bool:
    """pyarrow's rule: no component below the dataset's directory starts with "." or "_"."""
    names = relative_path.replace(os.sep, "/").split("/")
    return not any(name.startswith((".", "_")) and name != os.curdir for name in names)


def reject_table_formats(
    root: str, relative_paths: Iterable[str], list_directory: ListDirectory
) -> None:
    """Raise `ValueError` if a file below `root` is a data file of a table with a transaction log.

    Such a table keeps deleted and replaced rows in its files. `root` may be the table, a directory
    of tables or a partition of a table. All paths have "/" as their separator.
    """
    directories = {
        parent.as_posix()
        for relative_path in set(map(posixpath.dirname, relative_paths))
        if is_data_path(relative_path)
        for parent in (PurePath(relative_path), *PurePath(relative_path).parents)
        if not is_partition(parent.name)
    }
    for directory in sorted(directories):
        _reject_table(root if directory == "." else posixpath.join(root, directory), list_directory)
    parent, name = posixpath.split(root)
    while is_partition(name) or name == _ICEBERG_DATA_DIRECTORY:
        with contextlib.suppress(OSError):  # The permission to list may end at `root`.
            _reject_table(parent, list_directory)
        parent, name = posixpath.split(parent)


def _reject_table(directory: str, list_directory: ListDirectory) -> None:
    names = list_directory(directory)
    table_formats = [_TABLE_MARKERS[name] for name in names if name in _TABLE_MARKERS]
    if "metadata" in names:
        with contextlib.suppress(NotADirectoryError):
            metadata_names = list_directory(posixpath.join(directory, "metadata"))
            if any(".metadata.json" in name for name in metadata_names):
                table_formats.append("an Apache Iceberg")
    if table_formats:
        raise ValueError(
            f"read_parquet: {redact_url(directory)!r} is {table_formats[0]} table, whose Parquet "
            "files also hold deleted and replaced rows; read it with that format's own library, "
            "or pass paths= as a list of the files to read"
        )
