"""The base plan of the readers that accept `indexed=True`."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from aiopipe.core.cardinality import UNKNOWN, Cardinality
from aiopipe.core.plan import AccessLevel
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, boolean, optional
from aiopipe.files.discovery import check_directory, find_files
from aiopipe.files.file import File
from aiopipe.files.index.file_index import DatasetIndex, FileIndex, IndexedFile
from aiopipe.files.index.stage import IndexedReaderStage
from aiopipe.files.index.store import ProgressCallback, load_indexes
from aiopipe.files.integrity.checksums import ChecksumTracker, FileChecksum
from aiopipe.files.reader import MAX_RECORD_SIZE, FileReader, RecordBlock, Sliceable
from aiopipe.indexing.index_map import NO_INDICES, Indices
from aiopipe.operators.select.block_shuffle import BlockSource

SEGMENT_SIZE = 1 << 16
"""The approximate length of a byte range: what a random access to one row reads."""
_MAX_SEGMENT_SIZE = 2 * MAX_RECORD_SIZE
"""A range is loaded whole, so a file with a longer one is streamed instead."""
_BLOCKS_PER_PROGRESS_REPORT = 256
_LOCATION_ARGUMENTS = frozenset(
    {
        "paths",
        "storage_options",
        "cache_directory",
        "cache_max_bytes",
        "file_errors",
        "index_directory",
    }
)


class IndexableReader(FileReader, BlockSource):
    """A format whose rows can be read by index. Its hooks run on threads, and may block."""

    name = graph_name = "IndexableReader"

    indexed: bool = argument(boolean, default=False)
    index_directory: Any = argument(optional(check_directory), default=None, tuning=True)

    def validate_arguments(self) -> None:
        super().validate_arguments()
        if self.index_directory is not None and not self.indexed:
            raise ValueError(f"{self.method}: index_directory requires indexed=True, got False")

    @functools.cached_property
    def dataset_index(self) -> DatasetIndex:
        """The files as they were on first use, which blocks. Every length derives from it."""
        files = [match.file for match in find_files(self, self.create_storage())]
        return DatasetIndex(
            [
                IndexedFile(str(file), file.get_location(), file.name, index)
                for file, index in zip(files, load_indexes(self, files), strict=True)
            ]
        )

    def cardinality(self) -> Cardinality:
        return self.dataset_index.row_count if self.indexed else UNKNOWN

    def get_access_level(self) -> AccessLevel:
        return AccessLevel.INDEXED if self.indexed else AccessLevel.NONE

    def get_block_bounds(self, block_length: int) -> Indices:
        return self.dataset_index.get_block_bounds(block_length)

    def get_min_block_length(self) -> int:
        return self.dataset_index.min_block_length if self.indexed else 0

    def get_fingerprint(self) -> dict[str, Any]:
        fingerprint = super().get_fingerprint()
        del fingerprint["indexed"]
        if self.indexed:  # Here, it is also compared for a closed stage and when resharding.
            fingerprint["digest of the indexed files"] = self.dataset_index.digest
        return fingerprint

    def stage(self) -> type[Stage]:
        return IndexedReaderStage if self.indexed else super().stage()

    # Building an index.

    def get_index_settings(self) -> list[Any]:
        """Return the arguments that determine the rows of a file, or whether it is valid."""
        names = [name for name in self.get_arguments() if name not in _LOCATION_ARGUMENTS]
        return [(name, getattr(self, name)) for name in names]

    def build_index(self, file: File, row_counts: list[int], report: ProgressCallback) -> FileIndex:
        """Scan `file`. On an error, `row_counts` adds up to the valid rows that precede it."""
        tracker = file.tracker = ChecksumTracker(FileChecksum())
        file.block_size = SEGMENT_SIZE
        offsets = []
        reported_size = 0
        with self.open_file(file) as stream:
            has_byte_ranges = file.can_seek and self.has_byte_ranges(stream, file)
            for block in self.scan_blocks(stream, file):
                if not block.records:
                    continue
                row_counts.append(len(block.records) - len(self.find_skipped_records(block)))
                offsets.append(self.get_block_offset(block.position))
                if len(offsets) % _BLOCKS_PER_PROGRESS_REPORT == 0:
                    read_size = tracker.get_checksum(file.size, file.version).count_bytes()
                    report(read_size - reported_size)
                    reported_size = read_size
                    tracker.take_new_chunks()
            file.check_unchanged(at_end=True)
        checksum = tracker.get_checksum(file.size, file.version)
        file.stop_tracking()
        report(checksum.count_bytes() - reported_size)
        content_size = max([file.size or 0, *offsets[-1:]])
        bounds = np.array([*offsets, file.size or 0])
        if not (
            has_byte_ranges and file.size and np.diff(bounds).max(initial=0) <= _MAX_SEGMENT_SIZE
        ):
            bounds = NO_INDICES
        counts = np.array(row_counts if len(bounds) else [sum(row_counts)], np.int64)
        digest = f"{checksum.checksum:x}"
        return FileIndex(file.size, file.version, digest, content_size, counts, bounds)

    def scan_blocks(self, stream: BinaryIO, file: File) -> Iterator[RecordBlock]:
        """Yield the blocks of a whole file, whose records are only counted."""
        return self.read_blocks(stream, file, self.initial_position)

    def has_byte_ranges(self, stream: BinaryIO, file: File) -> bool:
        """Return whether `split_range` can parse the stored bytes from any block's offset."""
        return False

    def get_block_offset(self, position: Any) -> int:
        """Return the offset of a block in the decompressed content."""
        offset: int = position[0]
        return offset

    def find_skipped_records(self, block: RecordBlock) -> list[int]:
        """Return the indices of the records that parse to `SKIPPED_RECORD`."""
        return []

    # Reading rows.

    def split_range(self, data: bytes, file: File) -> Iterable[RecordBlock]:
        """Return the blocks in `data`, the bytes of one segment. Their positions are unused."""
        raise NotImplementedError

    def stream_segments(
        self, file: File, segment: int, first_row: int, footers: dict[str, Any]
    ) -> tuple[int, Generator[RecordBlock]]:
        """Start reading a file without byte ranges, at or before row `first_row` of `segment`.

        `footers` is a cache of the stage, for what is needed to open a file again.

        Returns:
            The row of `segment` at which the blocks start, and the blocks to the end of the file.
        """

        def read_file() -> Generator[RecordBlock]:
            with self.open_file(file) as stream:
                yield from self.read_blocks(stream, file, self.initial_position)

        return 0, read_file()

    def select_from_range(self, data: bytes, row_count: int, indices: Indices) -> Sliceable | None:
        """Return the rows at `indices` among the `row_count` in `data`, which has whole segments.

        It is an optional fast path. After `None`, each segment goes through `split_range`.
        """
        return None

    def parse_rows(self, records: Sliceable, parse: Callable[[Any], list[Any]]) -> Sliceable:
        """Apply a block's `parse` to some of its rows, which an override may defer."""
        return parse(records[:])

    def drop_skipped_records(self, block: RecordBlock) -> Sliceable:
        """Return the records of `block` that are rows."""
        if not (skipped := self.find_skipped_records(block)):
            return block.records
        is_row = np.ones(len(block.records), bool)
        is_row[skipped] = False
        return list(itertools.compress(block.records[:], is_row.tolist()))
