"""The base plan and the stage of all file readers. A format implements `FileReader.read_blocks`.

The stage finds, opens and decompresses the files, and runs `read_blocks` on a thread. It saves the
file index, the position of the current block and the number of records yielded since that position.
A restore calls `read_blocks` with the position and skips that many records. The stage also saves a
checksum of the stored bytes that were read, which a restore verifies.
"""

import itertools
import operator
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, ClassVar, Final, Literal, NamedTuple, Protocol

from aiopipe.core.block_stage import BlockResult, BlockStage
from aiopipe.core.blocking_reader import Feed
from aiopipe.core.driver import END
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, one_of, optional, positive
from aiopipe.elements.failure import Failure
from aiopipe.errors import ExternalStateError
from aiopipe.files.appends import READER_RULES
from aiopipe.files.compression import CompressionName, check_compression_name
from aiopipe.files.discovery import (
    FileMatch,
    FilePlan,
    check_directory,
    find_files,
    find_verified_files,
    resolve_match_path,
)
from aiopipe.files.file import File
from aiopipe.files.integrity.checksums import ChecksumTracker, Chunk, FileChecksum
from aiopipe.files.integrity.fingerprint import InputFiles
from aiopipe.files.integrity.path_lists import register_path_lists
from aiopipe.files.page_cache import DEFAULT_MAX_BYTES, PageCache
from aiopipe.files.parallel_map import map_files
from aiopipe.files.remote import Storage
from aiopipe.indexing.blocks import Block
from aiopipe.indexing.index_map import Indices
from aiopipe.planning.partition import PARTITION_ERROR_PREFIX, FileSource

MAX_RECORD_SIZE = 64 << 20
BLOCK_SIZE = 1 << 19
"""The approximate bytes per block: enough to amortize a thread switch, and fast to parse."""
SKIPPED_RECORD: Final = Failure(ValueError())
"""A record that has an index but yields no element, such as a blank line."""
MAX_SLICE_LENGTH = 256  # Allocating more containers per slice would trigger the garbage collector.

type FileErrors = Literal["raise", "element"]


class Sliceable(Protocol):
    """A sequence that may create its items only when it is sliced."""

    def __len__(self) -> int: ...
    def __getitem__(self, part: slice, /) -> list[Any]: ...


class ColumnarRecords:
    """The base of records that a block read can emit. None of them is a `Failure`."""

    def create_block(self, rows: range | Indices) -> Block:
        """Return a block of the records at `rows`, without creating them."""
        raise NotImplementedError


class RecordBlock(NamedTuple):
    """Consecutive records of one file."""

    position: Any
    """The position of the first record. From it, `read_blocks` must yield the same records again.
    """
    records: Sliceable
    """Elements, with `Failure(error)` for a malformed record."""
    format_location: Callable[[int], str]
    """Maps an index in `records` to a location such as "line 7"."""
    parse: Callable[[Any], list[Any]] | None = None
    """Converts a slice of `records` to an equal number of elements and failures.

    It runs on the event loop, in slices that bound the latency, so it must not block.
    """


def make_position_formatter(unit: str, preceding_count: int) -> Callable[[int], str]:
    """Return the one-based `format_location` of a block that follows `preceding_count` records."""
    return lambda index: f"{unit} {preceding_count + index + 1}"


class FileReader(FilePlan, FileSource):
    """The base plan of a file format."""

    change_rules = READER_RULES

    max_record_size: int = argument(positive, default=MAX_RECORD_SIZE, tuning=True)
    file_errors: FileErrors = argument(one_of("raise", "element"), default="raise", tuning=True)
    cache_directory: Any = argument(optional(check_directory), default=None, tuning=True)
    cache_max_bytes: int | None = argument(optional(positive), default=None, tuning=True)

    initial_position: ClassVar[Any] = 0
    """The position of a file's first record. Every position has the same type: a non-negative
    integer, a string, a list, or a plain tuple of these.
    """

    def validate_arguments(self) -> None:
        if self.cache_max_bytes is not None and self.cache_directory is None:
            raise ValueError(f"{self.method}: cache_max_bytes requires cache_directory, got None")

    def create_storage(self) -> Storage:
        storage = super().create_storage()
        if self.cache_directory is not None:
            max_bytes = self.cache_max_bytes or DEFAULT_MAX_BYTES
            storage.cache = PageCache(self.cache_directory, max_bytes)
        return storage

    def is_columnar(self) -> bool:
        """Return whether `read_blocks` usually yields `ColumnarRecords` that need no `parse`."""
        return False

    def accepts_missing_files(self) -> bool:
        return self.file_errors == "element"

    def is_element_error(self, error: BaseException) -> bool:
        """Return whether an error of a whole file becomes an element's error.

        A network or permission error never does: another rank or run could read that file.
        """
        is_corrupt_or_missing = isinstance(error, FileNotFoundError | EOFError | ValueError)
        return self.file_errors == "element" and is_corrupt_or_missing

    def read_blocks(self, stream: BinaryIO, file: File, position: Any) -> Iterator[RecordBlock]:
        """Yield the records of `file` from `position`. It runs on a thread, and may block.

        `stream` is the decompressed content at offset 0. It is seekable unless `file.is_pipe`, in
        which case `position` is `initial_position`. Any exception is fatal for the stream, so yield
        the valid records that precede it first. The stage adds the file and location to each error
        as a note.
        """
        raise NotImplementedError

    def open_file(self, file: File) -> AbstractContextManager[BinaryIO]:
        """Open the stream that `read_blocks` reads."""
        return file.open()

    def create_size_error(self) -> ValueError:
        """Return the error for a record that exceeds `max_record_size`."""
        return ValueError(
            f"the record is larger than max_record_size={self.max_record_size} bytes; "
            "increase it if such records are expected"
        )

    def list_partition_paths(self) -> list[str]:
        matches = find_files(self, self.create_storage())
        for match in matches:
            if match.file.is_pipe:
                raise ValueError(f"{PARTITION_ERROR_PREFIX}: {match.file} is a pipe or device")
        return [
            resolve_match_path(self.get_pattern(match.pattern), match.part) for match in matches
        ]

    def stage(self) -> type[Stage]:
        return ReaderStage


class SequentialReader(FileReader):
    """A format that is read from start to end, so that the whole file may be compressed."""

    name = graph_name = "SequentialReader"

    # Tuning, because a file can be decompressed in only one way: another value raises.
    compression: CompressionName = argument(check_compression_name, default="infer", tuning=True)

    def open_file(self, file: File) -> AbstractContextManager[BinaryIO]:
        return file.open(self.compression)


class FileStage(Stage):
    """Finds the files of a `FilePlan`, and rejects files that differ from the checkpoint's."""

    plan: FilePlan
    feed: Feed[Any]

    def start(self) -> None:
        self.storage = self.plan.create_storage()
        self.matches: list[FileMatch] | None = None
        self.input_files: InputFiles | None = None
        """The fingerprint that a checkpoint stores, or `None` until the files have been found."""
        if encoded := self.read_saved_field("files", {}):
            self.set_input_files(InputFiles.decode(encoded, self.prefix))

    def set_input_files(self, input_files: InputFiles) -> None:
        """Store the fingerprint, also in the runtime, which saves it after this stage is closed."""
        self.input_files = input_files
        self.context.runtime.input_files[self.plan] = input_files

    def verify(self) -> None:
        if self.input_files:
            self.get_matches()

    def get_matches(self) -> list[FileMatch]:
        """Return the files, verified against any restored fingerprint. The first call blocks."""
        if self.matches is None:
            if self.input_files:
                matches = find_verified_files(
                    self.plan, self.storage, self.input_files, self.prefix
                )
            else:
                matches = find_files(self.plan, self.storage)
            for listener in list(self.context.runtime.file_listeners):
                listener(self, [match.file for match in matches])
            self.matches = matches
        return self.matches

    def get_state(self) -> dict[str, Any]:
        return {
            **super().get_state(),
            "files": self.input_files.encode() if self.input_files else {},
        }

    def release(self) -> None:
        self.storage.closed.set()
        self.feed.close()


class _ChecksumUpdate(NamedTuple):
    file_index: int
    file: File
    checksum: FileChecksum
    new_chunks: list[Chunk]


def _take_updates(file_index: int, file: File) -> list[_ChecksumUpdate]:
    """Return the file's checksum if it has changed since the previous call. A pipe has none."""
    tracker = file.tracker
    if tracker is None or not tracker.has_new_reads:
        return []
    tracker.has_new_reads = False
    checksum = tracker.get_checksum(file.size, file.version)
    return [_ChecksumUpdate(file_index, file, checksum, tracker.take_new_chunks())]


def _append_failure(block: RecordBlock, error: Exception) -> RecordBlock:
    """Return a block that counts the error of a file as one more record after its last block."""
    count = len(block.records)
    location = f"after {block.format_location(count - 1)}" if count else "where it is unreadable"
    records = [*[SKIPPED_RECORD] * count, Failure(error)]
    return RecordBlock(block.position, records, lambda _: location)


class ColumnarReaderStage(BlockStage):
    """The base of a stage that loads records on a thread, and can emit them as blocks."""

    plan: Any
    has_ended = False

    def creates_columns(self) -> bool:
        return self.can_read_blocks()

    def can_read_blocks(self) -> bool:
        return bool(self.plan.is_columnar())

    def read_block(self, max_count: int) -> BlockResult:
        if self.fatal_error:
            return None
        if self.has_records():
            return self.take_block(max_count)
        return END if self.has_ended else self.wait_for_records()

    def wait_for_records(self) -> Iterator[Any]:
        """Load the next records, or else set `has_ended` or `fatal_error`."""
        try:
            self.has_ended = not (yield from self.load_records())
        except Exception as error:
            self.set_fatal_error(self.blame(error, self.describe_read_location()))

    def load_records(self) -> Generator[Any, None, bool]:
        """Replace the loaded records by the next ones. Return `False` at the end."""
        raise NotImplementedError

    def has_records(self) -> bool:
        """Return whether a loaded record has not been emitted."""
        raise NotImplementedError

    def take_block(self, max_count: int) -> Block | None:
        """Emit at most `max_count` of the loaded records, or none if they are not columnar."""
        raise NotImplementedError

    def describe_read_location(self) -> str | None:
        """Describe the location of a fatal error. `None` stands for the latest element."""
        return None


class ReaderStage(ColumnarReaderStage, FileStage):
    plan: FileReader
    file_index: int = saved(0, key="file")
    position: Any = saved(None, key="position")

    def start(self) -> None:
        super().start()
        self.sliced_count: int = self.read_saved_field("taken", 0)
        """The number of records after `position` that were yielded or are in `pending_records`."""
        self.pending_records: Iterator[Any] = iter(())
        self.has_failures = False
        self.block = RecordBlock(self.position, [], str)
        self.pipe_path = ""
        if self.position is None:
            self.position = self.plan.initial_position
        if self.restoring:
            self._check_restored_position()
        self.read_location = ""
        """The location of the reader thread, for the note on a fatal error."""
        self.feed = Feed(self, self._read_files(self.file_index, self.position, self.sliced_count))

    def _check_restored_position(self) -> None:
        check = self.check_restored_state
        initial = self.plan.initial_position
        check(
            _has_same_structure(self.position, initial),
            "position",
            f"like {initial}",
            self.position,
        )
        file_count = self.input_files.manifest.file_count if self.input_files else 0
        check(self.file_index <= file_count, "file", f"at most {file_count}", self.file_index)
        check(
            self.input_files or not self.sliced_count, "taken", "0 without files", self.sliced_count
        )

    def _read_files(
        self, first_file_index: int, position: Any, skip_count: int
    ) -> Generator[tuple[InputFiles, list[_ChecksumUpdate], int, RecordBlock, int]]:
        """Yield each block with its file's index and the number of its records to drop.

        A save may encode `InputFiles` while this runs, so the poll applies the checksum updates.
        """
        files = [match.file for match in self.get_matches()]
        self.pipe_path = next((str(file) for file in files if file.is_pipe), "")
        input_files = self.input_files or InputFiles.create(files)
        register_path_lists(self.context.runtime, self.plan)
        for listing in list(self.context.runtime.file_listings.values()):
            listing.build_index()  # On this thread, since a listing can be long.
        restored_checksum = input_files.consumed.file_checksums.get(first_file_index)
        updates: list[_ChecksumUpdate] = []
        has_yielded = False
        prefetches = map_files(operator.methodcaller("prefetch"), files[first_file_index:])
        for file_index, file in enumerate(files[first_file_index:], first_file_index):
            self.read_location = str(file)
            next(prefetches)
            if not file.is_pipe:
                file.tracker = ChecksumTracker(restored_checksum or FileChecksum())
            block = RecordBlock(position, [], str)
            try:
                with self.plan.open_file(file) as stream:
                    if restored_checksum:
                        file.check_resumable(
                            restored_checksum, input_files.consumed.get_samples(file_index)
                        )
                    for block in self.plan.read_blocks(stream, file, position):
                        record_count = len(block.records)
                        if record_count > skip_count:
                            file.check_unchanged()
                            updates += _take_updates(file_index, file)
                            has_yielded = True
                            yield input_files, updates, file_index, block, skip_count
                            updates = []
                        if record_count:
                            self.read_location = (
                                f"{file}, after {block.format_location(record_count - 1)}"
                            )
                        skip_count = max(0, skip_count - record_count)
                    file.check_unchanged(at_end=True)
            except Exception as error:
                if not self.plan.is_element_error(error):
                    raise
                if not skip_count:  # Otherwise the checkpoint is already past this error.
                    updates += _take_updates(file_index, file)
                    has_yielded = True
                    failed_block = _append_failure(block, error)
                    yield input_files, updates, file_index, failed_block, len(block.records)
                    updates = []
            updates += _take_updates(file_index, file)
            file.stop_tracking()
            restored_checksum = None
            position = self.plan.initial_position
            skip_count = 0
        if updates or not has_yielded:  # An empty block costs a thread switch.
            yield input_files, updates, len(files), RecordBlock(position, [], str), 0

    def _apply_updates(self, input_files: InputFiles, updates: list[_ChecksumUpdate]) -> None:
        """Record checksums here, and in each source that lists the file and outlives this stage."""
        if self.pipe_path:
            self.input_files = input_files
        elif self.input_files is None:
            self.set_input_files(input_files)
        listings = list(self.context.runtime.file_listings.values())
        for file_index, file, checksum, new_chunks in updates:
            input_files.consumed.add(file_index, checksum, new_chunks)
            for listing in listings:
                listed_index = listing.get_index(file)
                if listed_index is not None:
                    listing.consumed.add(listed_index, checksum, new_chunks)

    def poll(self) -> Iterator[Any]:
        self.raise_if_failed()
        while True:
            if self.has_failures:
                for record in self.pending_records:
                    if type(record) is not Failure:
                        yield record
                    elif record is not SKIPPED_RECORD:
                        raise self.blame(record.error)  # type: ignore[arg-type]
            else:
                yield from self.pending_records
            try:
                if self.sliced_count < len(self.block.records):
                    self._load_slice((yield from self.next_slice()))
                elif not (yield from self.load_records()):
                    return
            except Exception as error:
                raise self.set_fatal_error(self.blame(error, self.describe_read_location()))

    def describe_read_location(self) -> str:
        return self.read_location or "the search for files"

    def load_records(self) -> Generator[Any, None, bool]:
        if result := (yield from self.feed.next()):
            input_files, updates, self.file_index, self.block, self.sliced_count = result
            self._apply_updates(input_files, updates)
            self.position = self.block.position
        return result is not None

    def has_records(self) -> bool:
        return self._count_yielded() < len(self.block.records)

    def take_block(self, max_count: int) -> Block | None:
        records = self.block.records
        if self.block.parse or not isinstance(records, ColumnarRecords):
            return None
        rows = range(self._count_yielded(), len(records))[:max_count]
        self.pending_records = iter(())
        self.sliced_count = rows.stop
        return records.create_block(rows)

    def _load_slice(self, size: int) -> None:
        """Parse the next slice of the current block into `pending_records`."""
        records = self.block.records[
            self.sliced_count : self.sliced_count + min(size, MAX_SLICE_LENGTH)
        ]
        if self.block.parse:
            records = self.block.parse(records)
        self.pending_records = iter(records)
        self.sliced_count = self.sliced_count + len(records)
        self.has_failures = Failure in map(type, records)

    def _count_yielded(self) -> int:
        return self.sliced_count - operator.length_hint(self.pending_records)

    def describe_position(self) -> str | None:
        return self.describe_earlier_position(0) if self._count_yielded() > 0 else None

    def describe_earlier_position(self, distance: int) -> str | None:
        if not (self.matches and self.block.records):
            return None
        if distance >= self._count_yielded():  # The record's block has been released.
            return super().describe_earlier_position(distance)
        location = self.block.format_location(self._count_yielded() - 1 - distance)
        return f"{self.matches[self.file_index].file}, {location}"

    def get_state(self) -> dict[str, Any]:
        if self.pipe_path:
            raise ExternalStateError(
                f"{self.plan.get_label()} cannot be saved: {self.pipe_path} is a pipe or device, "
                "which "
                "cannot seek; read a copy of it, or use from_iterable with resume="
            )
        return {**super().get_state(), "taken": self._count_yielded()}


def _has_same_structure(position: Any, initial_position: Any) -> bool:
    if type(position) is not type(initial_position):
        return False
    if type(position) is tuple:
        return all(
            itertools.starmap(
                _has_same_structure, itertools.zip_longest(position, initial_position)
            )
        )
    return type(position) is not int or position >= 0
