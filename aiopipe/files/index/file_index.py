"""The index of a file, its stored form, and the index of a list of files.

A file is a sequence of segments, each of which can be read without the others: a byte range of an
uncompressed file, a Parquet row group, or a whole compressed file. A row is an element or an
element error. Blank lines and comments are not rows.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import msgpack
import numpy as np
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from aiopipe.files.file import File
from aiopipe.indexing.index_map import NO_INDICES, Indices

_MAGIC = b"aiopipe index 1\n"
_CHECKSUM_SIZE = 16
_MAX_ROW_COUNT = 1 << 48
_MIN_BLOCK_BYTES = 256 << 10
"""Four byte ranges, so a block reads 25% more than its rows. It determines shuffled orders."""
_STORED_DTYPE = np.dtype("<i8")


class FileIndex(NamedTuple):
    """The segments of one version of a file."""

    size: int | None
    version: str | None
    digest: str
    """Identifies the content. A copy of the file has the same one."""
    content_size: int
    """The approximate number of bytes after decompression."""
    row_counts: Indices
    """The number of rows in each segment."""
    offsets: Indices = NO_INDICES
    """If the segments are byte ranges, the start of each and the end of the last."""

    @property
    def has_byte_ranges(self) -> bool:
        return len(self.offsets) > 0

    def matches_file(self, file: File) -> bool:
        """Return whether the metadata of `file` proves that it is the indexed version."""
        return file.has_metadata(self.size, self.version)

    def encode(self) -> bytes:
        arrays = [array.astype(_STORED_DTYPE).tobytes() for array in self[-2:]]
        return frame_index(msgpack.packb([*self[:-2], *arrays]))

    @classmethod
    def decode(cls, data: bytes) -> FileIndex:
        """Invert `encode`.

        Raises:
            ValueError: If `data` is corrupt, or has another format version.
        """
        payload = data[len(_MAGIC) + _CHECKSUM_SIZE :]
        if frame_index(payload) != data:
            raise ValueError("the index does not match its header and checksum")
        match msgpack.unpackb(payload):
            case [int(size), str(version), str(digest), int(content_size), bytes(a), bytes(b)]:
                row_counts = np.frombuffer(a, _STORED_DTYPE)
                offsets = np.frombuffer(b, _STORED_DTYPE)
                index = cls(size, version, digest, content_size, row_counts, offsets)
            case fields:
                raise ValueError(f"the index must have six typed fields, got {fields!r:.100}")
        if (
            content_size < 0
            or (row_counts < 0).any()
            or row_counts.sum(dtype=float) > _MAX_ROW_COUNT
        ):
            raise ValueError(f"the index must have 0 to {_MAX_ROW_COUNT} rows, got {row_counts}")
        if index.has_byte_ranges and not (
            len(offsets) == len(row_counts) + 1
            and 0 <= offsets[0] <= offsets[-1] == size
            and (offsets[:-1] < offsets[1:]).all()
        ):
            raise ValueError(f"the offsets of the index must increase to {size}, got {offsets}")
        return index


def frame_index(payload: bytes) -> bytes:
    """Prefix the format version and a checksum."""
    return _MAGIC + xxh3_128_digest(payload) + payload


class IndexedFile(NamedTuple):
    path: str
    """The path or URL as errors show it."""
    location: str
    """The absolute path, or the URL with its secrets."""
    name: str
    file_index: FileIndex


class DatasetIndex:
    """The segments of a list of files, numbered consecutively. It is immutable."""

    def __init__(self, files: Sequence[IndexedFile]) -> None:
        self.files = files
        indexes = [file.file_index for file in files]
        self.first_segments = _get_bounds([len(index.row_counts) for index in indexes])
        """The number of each file's first segment, and the segment count."""
        self.first_rows = _get_bounds(np.concatenate([index.row_counts for index in indexes]))
        """The number of each segment's first row, and the row count."""
        self.file_first_rows = self.first_rows[self.first_segments]
        self.row_count: int = self.first_rows.item(-1)
        self.mean_row_size = 1 + sum(i.content_size for i in indexes) // max(1, self.row_count)
        ranged = [index for index in indexes if index.has_byte_ranges]
        ranged_row_count = sum(int(index.row_counts.sum()) for index in ranged)
        ranged_size = sum(index.size or 0 for index in ranged)
        self.min_block_length = _MIN_BLOCK_BYTES * ranged_row_count // max(1, ranged_size)
        identities = [(f.name, f.file_index.digest, f.file_index.has_byte_ranges) for f in files]
        self.digest = xxh3_128_hexdigest(ascii(identities).encode())

    def find_file(self, row: int) -> int:
        return int(self.file_first_rows.searchsorted(row, "right")) - 1

    def format_location(self, row: int) -> str:
        file_number = self.find_file(row)
        return f"{self.files[file_number].path}, row {row - self.file_first_rows[file_number] + 1}"

    def get_block_bounds(self, block_length: int) -> Indices:
        """Implement `BlockSource.get_block_bounds`."""
        starts = [self.first_rows[-1:]]
        segment_ranges = itertools.pairwise(self.first_segments.tolist())
        for file, (first, stop) in zip(self.files, segment_ranges, strict=True):
            if file.file_index.has_byte_ranges:
                starts.append(
                    np.arange(self.first_rows[first], self.first_rows[stop], block_length)
                )
            else:
                starts.append(self.first_rows[first:stop])
        return np.unique(np.concatenate(starts))


def _get_bounds(counts: Sequence[int] | Indices) -> Indices:
    return np.append(0, np.cumsum(counts, dtype=np.int64))
