"""The directory of stored indexes, which has one entry for each input file. Everything blocks."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_128_hexdigest

from aiopipe.checkpoint.locks import wait_for_lock
from aiopipe.files.file import File, FileChanged, LocalFile
from aiopipe.files.index.file_index import FileIndex
from aiopipe.files.parallel_map import map_files
from aiopipe.operators.flow.progress import get_bar_class

if TYPE_CHECKING:
    from aiopipe.files.index.plan import IndexableReader

type ProgressCallback = Callable[[int], object]
"""Takes the number of stored bytes that were processed since the previous call."""

_PROGRESS_DELAY_SECONDS = 1.0
_VERSION_TIMEOUT_SECONDS = 3.0
_VERSION_POLL_SECONDS = 0.01
_logger = logging.getLogger("aiopipe")


def load_indexes(plan: IndexableReader, files: Sequence[File]) -> list[FileIndex]:
    """Return the index of each file. Those that are not stored are built, with a progress bar."""
    stored = map_files(lambda file: _read_entry(plan, file), files)
    indexes = {file: index for file, index in zip(files, stored, strict=True) if index}
    if unindexed := [file for file in files if file not in indexes]:
        with get_bar_class()(
            desc=f"indexing {plan.method}",
            total=sum(file.size or 0 for file in unindexed),
            unit="B",
            unit_scale=True,
            delay=_PROGRESS_DELAY_SECONDS,
        ) as bar:
            built = map_files(lambda file: _create_entry(plan, file, bar.update), unindexed)
            indexes.update(zip(unindexed, built, strict=True))
    return [indexes[file] for file in files]


def _get_entry_path(plan: IndexableReader, file: File) -> Path:
    directory = plan.index_directory
    if directory is None:
        cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        directory = os.path.join(cache_home, "aiopipe", "indexes")
    key = ascii([plan.name, file.get_location(), plan.get_index_settings()])
    return Path(directory, f"{xxh3_128_hexdigest(key.encode())}.index")


def _read_entry(plan: IndexableReader, file: File) -> FileIndex | None:
    """Return the stored index, or `None` if it is missing, corrupt or of another version."""
    if file.is_pipe:
        raise ValueError(f"{plan.method}: indexed=True requires regular files, got the pipe {file}")
    with contextlib.suppress(OSError, ValueError):
        index = FileIndex.decode(_get_entry_path(plan, file).read_bytes())
        if index.matches_file(file):
            return index
    return None


def _create_entry(plan: IndexableReader, file: File, report: ProgressCallback) -> FileIndex:
    """Build and store an index, unless the process that holds its lock does."""
    path = _get_entry_path(plan, file)
    file = _wait_for_version(file)
    with contextlib.ExitStack() as stack:
        is_writable = True
        try:
            stack.enter_context(wait_for_lock(path.with_suffix(".lock")))
        except OSError as error:
            if plan.index_directory is not None:
                raise
            _logger.warning("the index of %s is not stored; pass index_directory: %s", file, error)
            is_writable = False
        if index := _read_entry(plan, file):
            report(file.size or 0)
            return index
        index, is_complete = _build_index(plan, file, report)
        if is_writable and is_complete and None not in (index.size, index.version):
            temporary_path = path.with_suffix(".tmp")
            temporary_path.write_bytes(index.encode())
            temporary_path.replace(path)  # Without fsync, since the checksum detects lost data.
        return index


def _build_index(
    plan: IndexableReader, file: File, report: ProgressCallback
) -> tuple[FileIndex, bool]:
    """Return the index, and whether the whole file could be read."""
    row_counts: list[int] = []
    try:
        return plan.build_index(file, row_counts, report), True
    except Exception as error:
        if not plan.is_element_error(error):
            error.add_note(f"in {plan.get_label()}, while indexing {file}")
            raise
        # One segment that streams the valid rows, and then raises the error again.
        row_count = sum(row_counts) + 1
        digest = f"{type(error).__name__} at row {row_count} of {file.size} bytes"
        return FileIndex(file.size, file.version, digest, 0, np.array([row_count])), False


def _wait_for_version(file: File) -> File:
    """Return `file` with its current version. A local one has none in the tick of its last edit."""
    if not isinstance(file, LocalFile):
        return file
    deadline = time.monotonic() + _VERSION_TIMEOUT_SECONDS
    while (current := LocalFile(file.display_path, file.get_location())).version is None:
        if time.monotonic() > deadline:
            raise FileChanged(f"{file} is being written, so indexed=True cannot index it")
        time.sleep(_VERSION_POLL_SECONDS)
    return current
