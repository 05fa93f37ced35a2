"""Reads of the rows at arbitrary indices, in file order and once for each segment. All block."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiopipe.elements.failure import Failure
from aiopipe.files.discovery import find_files
from aiopipe.files.file import File, FileChanged, LocalFile, MissingFile
from aiopipe.files.index.file_index import IndexedFile
from aiopipe.files.index.lazy_rows import concatenate_rows, select_rows
from aiopipe.files.index.store import load_indexes
from aiopipe.files.parallel_map import map_files, map_in_threads
from aiopipe.files.reader import RecordBlock, Sliceable
from aiopipe.files.remote import RemoteFile, Storage
from aiopipe.files.urls import is_remote
from aiopipe.indexing.index_map import Indices

if TYPE_CHECKING:
    from aiopipe.files.index.plan import IndexableReader

_MAX_RUN_SEGMENTS = 64
"""Bounds a request for byte ranges to about 4 MiB."""
_MAX_OPEN_CURSORS = 4
_MAX_CACHED_FOOTERS = 64


class _RowRun(NamedTuple):
    """Rows in adjacent segments of one file, which one sequential read covers."""

    file_number: int
    first_segment: int
    last_segment: int
    rows: Indices
    """Increasing row numbers in the dataset."""


class _Cursor:
    """A stream of blocks that can be continued by the next read."""

    def __init__(self, file: File, first_row: int, blocks: Generator[RecordBlock]) -> None:
        self.file = file
        self.blocks = blocks
        self.first_row = first_row
        """The number in the dataset of the first of `records`."""
        self.records: Sliceable = []
        self.parse: Any = None


class RowReader:
    """Reads the rows of one plan. Calls must not overlap, except that of `close`."""

    def __init__(self, plan: IndexableReader, storage: Storage) -> None:
        self._plan = plan
        self._storage = storage
        self._index = plan.dataset_index
        self.is_remote = any(is_remote(file.location) for file in self._index.files)
        self._cursors: dict[int, _Cursor] = {}
        """The cursors that the previous call left inside a segment, by that segment."""
        self._kept_cursors: dict[int, _Cursor] = {}
        self._footers: dict[str, Any] = {}
        self._verified_metadata: dict[int, tuple[int | None, str | None]] = {}
        """The size and version of the files that were touched, and have the indexed content."""

    def read_rows(self, rows: Indices) -> Sliceable:
        """Return the element or `Failure` of each of `rows`, which must increase strictly."""
        runs = list(self._split_runs(rows))
        parts: list[Sliceable] = []
        map_runs = map_in_threads if self.is_remote else map
        try:
            for run_parts in map_runs(self._read_run, runs):
                parts += run_parts
        finally:
            unused_cursors = self._cursors
            self._cursors = self._kept_cursors
            self._kept_cursors = {}
            _close_cursors(unused_cursors)
            if self._storage.closed.is_set():
                self.close()
        if len(self._footers) > _MAX_CACHED_FOOTERS:
            self._footers.clear()
        return concatenate_rows(parts)

    def close(self) -> None:
        _close_cursors(self._cursors)

    def verify_files(self) -> None:
        """Raise `FileChanged` if a file differs from its index."""
        listed = {m.file.get_location(): m.file for m in find_files(self._plan, self._storage)}
        if listed.keys() != {file.location for file in self._index.files}:
            raise FileChanged(_describe_change("the list of files"))
        files = [listed[file.location] for file in self._index.files]
        list(map_files(_load_metadata, files))
        for file_number, file in enumerate(files):
            self._check_version(file_number, file)

    def _split_runs(self, rows: Indices) -> Iterator[_RowRun]:
        index = self._index
        segments = index.first_rows.searchsorted(rows, "right") - 1
        starts = np.flatnonzero(np.diff(segments, prepend=-1))
        segments = segments[starts]
        file_numbers = index.first_segments.searchsorted(segments, "right") - 1
        is_first = (np.diff(segments, prepend=-2) > 1) | (np.diff(file_numbers, prepend=-1) > 0)
        is_first |= segments % _MAX_RUN_SEGMENTS == 0
        if self._plan.file_errors == "element":  # A corrupt row group must not fail the next one.
            is_first |= [not index.files[n].file_index.has_byte_ranges for n in file_numbers]
        bounds = [*starts.tolist(), len(rows)]
        for first, stop in itertools.pairwise([*np.flatnonzero(is_first).tolist(), len(starts)]):
            yield _RowRun(
                file_numbers.item(first),
                segments.item(first),
                segments.item(stop - 1),
                rows[bounds[first] : bounds[stop]],
            )

    def _read_run(self, run: _RowRun) -> list[Sliceable]:
        """Read `run`, and then verify that the file is still the indexed version."""
        indexed_file = self._index.files[run.file_number]
        while True:
            cursor = self._cursors.pop(run.first_segment, None)
            if cursor and cursor.first_row > run.rows[0]:
                cursor.blocks.close()
                cursor = None
            file = cursor.file if cursor else self._create_file(indexed_file)
            results: list[Sliceable] = []
            failure = None
            try:
                if indexed_file.file_index.has_byte_ranges:
                    self._read_ranges(run, file, results)
                else:
                    self._read_stream(run, cursor or self._open_cursor(run, file), results)
            except Exception as error:
                error.add_note(f"while reading {file}")
                failure = Failure(error)
            if not file.is_remote or failure:  # A remote file checks each of its responses.
                file = self._create_file(indexed_file)
                _load_metadata(file)
            is_deleted = failure and isinstance(failure.error, FileNotFoundError)
            if not is_deleted and not self._check_version(run.file_number, file):
                continue
            if failure and not self._plan.is_element_error(failure.error):
                failure.throw()
            if failure:
                results.append([failure] * (len(run.rows) - sum(map(len, results))))
            return results

    def _create_file(self, file: IndexedFile) -> File:
        if is_remote(file.location):
            return RemoteFile(file.location, self._storage)
        try:
            return LocalFile(file.path, file.location)
        except FileNotFoundError:
            return MissingFile(file.path, file.location)

    def _check_version(self, file_number: int, file: File) -> bool:
        """Return `True` if `file` is a verified version, and `False` after verifying a new one.

        Raises:
            FileChanged: If its content differs from the index.
        """
        indexed_file = self._index.files[file_number]
        expected = indexed_file.file_index
        metadata = self._verified_metadata.get(file_number, (expected.size, expected.version))
        if (file.size, file.version) == metadata:
            return True
        # `chmod`, `touch` and a new hard link also change the version, and must not end a job.
        actual = None
        if file.size == expected.size:
            (actual,) = load_indexes(self._plan, [self._create_file(indexed_file)])
        if actual is None or actual.digest != expected.digest:
            raise FileChanged(_describe_change(indexed_file.path))
        self._verified_metadata[file_number] = (actual.size, actual.version)
        self._footers.pop(indexed_file.location, None)
        return False

    def _read_ranges(self, run: _RowRun, file: File, results: list[Sliceable]) -> None:
        index = self._index
        first = run.first_segment - index.first_segments.item(run.file_number)
        stop = first + run.last_segment - run.first_segment + 2
        offsets = index.files[run.file_number].file_index.offsets[first:stop].tolist()
        first_rows = index.first_rows[run.first_segment : run.last_segment + 2]
        bounds = run.rows.searchsorted(first_rows).tolist()
        data = file.read_range(offsets[0], offsets[-1] - offsets[0])
        row_count = first_rows.item(-1) - first_rows.item(0)
        if selected := self._plan.select_from_range(data, row_count, run.rows - first_rows[0]):
            results.append(selected)
            return
        for number, (start, end) in enumerate(itertools.pairwise(offsets)):
            blocks = list(self._plan.split_range(data[start - offsets[0] : end - offsets[0]], file))
            row = first_rows.item(number)
            stop_row = first_rows.item(number + 1)
            parts = [block.records for block in blocks]
            if sum(map(len, parts)) != stop_row - row:
                parts = list(map(self._plan.drop_skipped_records, blocks))
            if sum(map(len, parts)) != stop_row - row:
                raise FileChanged(_describe_change(str(file)))
            rows = run.rows[bounds[number] : bounds[number + 1]]
            for block, part in zip(blocks, parts, strict=True):
                rows = self._take_rows(part, block.parse, row, rows, results)
                row += len(part)

    def _open_cursor(self, run: _RowRun, file: File) -> _Cursor:
        segment = run.first_segment - self._index.first_segments.item(run.file_number)
        segment_row = self._index.first_rows.item(run.first_segment)
        start_row, blocks = self._plan.stream_segments(
            file, segment, run.rows.item(0) - segment_row, self._footers
        )
        return _Cursor(file, segment_row + start_row, blocks)

    def _read_stream(self, run: _RowRun, cursor: _Cursor, results: list[Sliceable]) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(cursor.blocks.close)
            rows = self._take_rows(
                cursor.records, cursor.parse, cursor.first_row, run.rows, results
            )
            while len(rows):
                if (block := next(cursor.blocks, None)) is None:
                    raise FileChanged(_describe_change(str(cursor.file)))
                cursor.first_row += len(cursor.records)
                cursor.records = self._plan.drop_skipped_records(block)
                cursor.parse = block.parse
                rows = self._take_rows(cursor.records, block.parse, cursor.first_row, rows, results)
            is_inside = run.rows[-1] + 1 < self._index.first_rows[run.last_segment + 1]
            if is_inside and len(self._kept_cursors) < _MAX_OPEN_CURSORS:
                # A consumer may mutate the rows that were taken, so they are not served again.
                taken_count = run.rows.item(-1) + 1 - cursor.first_row
                remaining = np.arange(taken_count, len(cursor.records))
                cursor.records = select_rows(cursor.records, remaining)
                cursor.first_row += taken_count
                self._kept_cursors[run.last_segment] = cursor
                stack.pop_all()

    def _take_rows(
        self, part: Sliceable, parse: Any, first_row: int, rows: Indices, results: list[Sliceable]
    ) -> Indices:
        """Append those of `rows` that are in `part` to `results`, and return the later ones."""
        count = int(rows.searchsorted(first_row + len(part)))
        if count:
            taken = part if count == len(part) else select_rows(part, rows[:count] - first_row)
            results.append(self._plan.parse_rows(taken, parse) if parse else taken)
        return rows[count:]


def _close_cursors(cursors: dict[int, _Cursor]) -> None:
    with contextlib.suppress(KeyError):  # Another thread may be closing them too.
        while True:
            cursors.popitem()[1].blocks.close()


def _load_metadata(file: File) -> None:
    with contextlib.suppress(FileNotFoundError):
        file.load_metadata()


def _describe_change(subject: str) -> str:
    return f"{subject} has changed since it was indexed; create the dataset again to index it"
