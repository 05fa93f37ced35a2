"""Checksums of the stored bytes that a reader reads from one file, in any order.

A file is divided into chunks of `CHUNK_SIZE` bytes. Its checksum is the sum of the digests of the
chunks that were read, so it can be continued after a restore without reading them again.
"""

import io
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

CHUNK_SIZE = 1 << 18
MAX_VERIFIED_BYTES = 1 << 30
"""The most bytes that one verification reads in full. It compares samples of the others."""
CHECKSUM_MODULUS = 1 << 64


class Chunk(NamedTuple):
    """The first `length` bytes of a chunk."""

    digest: int
    chunk_index: int
    length: int


class FileChecksum(NamedTuple):
    """The bytes that have been read from one file."""

    size: int | None = None
    version: str | None = None
    """`File.version` when the bytes were read, or when they were last verified."""
    chunk_mask: int = 0
    """A bit for each chunk that was read to its end, or to the end of the file."""
    checksum: int = 0
    """The sum of the digests of the chunks in `chunk_mask`."""
    end_offset: int | None = None
    """The length of the file, if a read has reached its end."""
    partial_chunk: Chunk | None = None

    def count_bytes(self) -> int:
        """Return an upper bound on the bytes that `matches_content` reads."""
        byte_count = (self.chunk_mask.bit_count() + bool(self.partial_chunk)) * CHUNK_SIZE
        return byte_count if self.end_offset is None else min(byte_count, self.end_offset)

    def get_length(self) -> int | None:
        return self.size if self.end_offset is None else self.end_offset

    def remove_end(self, raw: Any, size: int | None) -> FileChecksum:
        """Return the checksum of the same bytes in a file that has grown to `size`."""
        checksum = self._replace(size=size, version=None, end_offset=None)
        chunk_index, length = divmod(self.end_offset or 0, CHUNK_SIZE)
        if not (length and self.chunk_mask >> chunk_index & 1):
            return checksum
        # If the chunk was edited, the remaining sum no longer matches the other chunks.
        chunk = read_chunk(raw, chunk_index, length)
        return checksum._replace(
            chunk_mask=self.chunk_mask ^ 1 << chunk_index,
            checksum=(self.checksum - chunk.digest) % CHECKSUM_MODULUS,
            partial_chunk=chunk,
        )

    def covers_whole_file(self) -> bool:
        if self.end_offset is None:
            return False
        return self.chunk_mask.bit_count() == -(-self.end_offset // CHUNK_SIZE)

    def matches_content(self, raw: Any) -> bool:
        """Return whether the raw stream has the same bytes. Appended bytes are not compared."""
        checksum = 0
        for chunk_index in iterate_set_bits(self.chunk_mask):
            length = CHUNK_SIZE
            if self.end_offset is not None:
                length = min(length, self.end_offset - chunk_index * CHUNK_SIZE)
            checksum += read_chunk(raw, chunk_index, length).digest
        if checksum % CHECKSUM_MODULUS != self.checksum:
            return False
        return matches_chunks(raw, [self.partial_chunk] if self.partial_chunk else [])


def iterate_set_bits(mask: int) -> Iterator[int]:
    """Yield the indices of the set bits in ascending order, in linear time."""
    return (index for index, bit in enumerate(reversed(f"{mask:b}")) if bit == "1")


def read_range(raw: Any, offset: int, length: int) -> bytes:
    """Return `length` bytes of a raw stream, or those up to its end."""
    raw.seek(offset)
    parts = []
    while length > 0 and (part := raw.read(length)):
        parts.append(part)
        length -= len(part)
    return b"".join(parts)


def read_chunk(raw: Any, chunk_index: int, length: int = CHUNK_SIZE) -> Chunk:
    data = read_range(raw, chunk_index * CHUNK_SIZE, length)
    return Chunk(xxh3_64_intdigest(data, chunk_index), chunk_index, len(data))


def read_all_chunks(raw: Any) -> Iterator[Chunk]:
    for chunk_index in itertools.count():
        chunk = read_chunk(raw, chunk_index)
        if chunk.length:
            yield chunk
        if chunk.length < CHUNK_SIZE:
            return


def matches_chunks(raw: Any, chunks: Iterable[Chunk]) -> bool:
    ordered = sorted(chunks, key=lambda chunk: chunk.chunk_index)
    return all(read_chunk(raw, chunk.chunk_index, chunk.length) == chunk for chunk in ordered)


class ChecksumTracker:
    """Updates a `FileChecksum` from the reads of the streams that are open on one file."""

    def __init__(self, initial: FileChecksum) -> None:
        self.end_offset = initial.end_offset
        self.has_new_reads = True
        """Set whenever the checksum may have changed. The caller that stores it clears this."""
        self.new_chunks: list[Chunk] = []
        """The chunks that were completed since `take_new_chunks`."""
        self.boundary_chunks: list[Chunk] = []
        """The first and the latest completed chunk."""
        self._chunk_mask = initial.chunk_mask
        self._checksum = initial.checksum
        # A restored partial chunk is hashed again from its start, by the read that resumes in it.
        self._hasher: xxh3_64 | None = None
        self._chunk_index = 0
        self._hashed_length = 0

    def get_checksum(self, size: int | None, version: str | None) -> FileChecksum:
        partial_chunk = None
        if self._hasher:
            partial_chunk = Chunk(self._hasher.intdigest(), self._chunk_index, self._hashed_length)
        return FileChecksum(
            size, version, self._chunk_mask, self._checksum, self.end_offset, partial_chunk
        )

    def take_new_chunks(self) -> list[Chunk]:
        chunks = self.new_chunks
        self.new_chunks = []
        return chunks

    def align(self, raw: Any, offset: int) -> None:
        """Hash the bytes that a seek to `offset` skips, so that no chunk has a gap."""
        chunk_index = offset // CHUNK_SIZE
        if self._hasher and self._chunk_index != chunk_index:
            self._hash_range(raw, self._get_hashed_offset(), (self._chunk_index + 1) * CHUNK_SIZE)
        if self._hasher:
            self._hash_range(raw, self._get_hashed_offset(), offset)
        elif not self._is_complete(chunk_index):
            self._hash_range(raw, chunk_index * CHUNK_SIZE, offset)

    def update(self, offset: int, data: memoryview) -> None:
        """Hash `data`, which was read at `offset`. `align(offset)` must have been called."""
        self.has_new_reads = True
        while data:
            chunk_index, start = divmod(offset, CHUNK_SIZE)
            length = min(len(data), CHUNK_SIZE - start)
            if not self._hasher and not self._is_complete(chunk_index):
                self._hasher = xxh3_64(seed=chunk_index)
                self._chunk_index = chunk_index
                self._hashed_length = 0
            if self._hasher and start + length > self._hashed_length:
                self._hasher.update(data[self._hashed_length - start : length])
                self._hashed_length = start + length
                if self._hashed_length == CHUNK_SIZE:
                    self._complete_chunk()
            offset += length
            data = data[length:]

    def mark_end(self, offset: int) -> None:
        """Record that a read at `offset` returned no bytes."""
        self.has_new_reads = True
        if self._hasher:
            self.end_offset = self._get_hashed_offset()
            self._complete_chunk()
        elif offset == 0 or self._is_complete((offset - 1) // CHUNK_SIZE):
            self.end_offset = offset  # Otherwise a seek may have gone past the end.

    def _get_hashed_offset(self) -> int:
        return self._chunk_index * CHUNK_SIZE + self._hashed_length

    def _is_complete(self, chunk_index: int) -> bool:
        return bool(self._chunk_mask >> chunk_index & 1)

    def _hash_range(self, raw: Any, start: int, end: int) -> None:
        if start < end:
            data = read_range(raw, start, end - start)
            self.update(start, memoryview(data))
            if len(data) < end - start:
                self.mark_end(start + len(data))

    def _complete_chunk(self) -> None:
        assert self._hasher
        chunk = Chunk(self._hasher.intdigest(), self._chunk_index, self._hashed_length)
        self._hasher = None
        self._chunk_mask |= 1 << chunk.chunk_index
        self._checksum = (self._checksum + chunk.digest) % CHECKSUM_MODULUS
        self.new_chunks.append(chunk)
        self.boundary_chunks[1:] = [chunk]


class ChecksumStream(io.RawIOBase):
    """A raw stream that reports its reads to a `ChecksumTracker`."""

    def __init__(self, raw: Any, tracker: ChecksumTracker) -> None:
        self._raw = raw
        self._tracker = tracker
        self._offset = 0
        self._is_aligned = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset = self._raw.seek(offset, whence)
        elif whence == io.SEEK_CUR:
            offset += self._offset
        self._offset = offset
        self._is_aligned = False
        return offset

    def readinto(self, buffer: Any) -> int:
        tracker = self._tracker
        if not self._is_aligned:
            tracker.align(self._raw, self._offset)
            self._raw.seek(self._offset)
            self._is_aligned = True
        view = memoryview(buffer)
        if tracker.end_offset is not None:  # Bytes that are appended later belong to no chunk.
            view = view[: max(0, tracker.end_offset - self._offset)]
        if not view:
            return 0
        count: int = self._raw.readinto(view)
        if count:
            tracker.update(self._offset, view[:count])
        else:
            tracker.mark_end(self._offset)
        self._offset += count
        return count

    def is_same_file(self, raw: Any) -> bool:
        """Return whether the raw stream `raw` is open on the same local file."""
        return os.path.sameopenfile(self._raw.fileno(), raw.fileno())

    def add_read(self, offset: int, data: memoryview) -> None:
        """Report `data`, which another stream of the same file has read at `offset`."""
        tracker = self._tracker
        self._is_aligned = False
        if tracker.end_offset is not None:
            data = data[: max(0, tracker.end_offset - offset)]
        if data:
            tracker.align(self._raw, offset)
            tracker.update(offset, data)

    def close(self) -> None:
        self._raw.close()
        super().close()
