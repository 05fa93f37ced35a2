"""A record of bounded size of the bytes that were read from a list of files, and its verification.

Files that were read whole are summed into at most 32 groups. The last file, and files that were
read in part, keep their own `FileChecksum`, which holds the length that was read: so an append
can be distinguished from an edit.
"""

import bisect
import dataclasses
import struct
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest

from aiopipe.files.file import File
from aiopipe.files.integrity import checksums
from aiopipe.files.integrity.checksums import (
    CHECKSUM_MODULUS,
    Chunk,
    FileChecksum,
    iterate_set_bits,
    matches_chunks,
    read_all_chunks,
)
from aiopipe.files.integrity.manifest import get_group_size
from aiopipe.files.parallel_map import map_files

SAMPLE_COUNT = 32
MAX_FILE_CHECKSUMS = 512
"""The most files that keep their own checksum. Older ones are verified by sample."""
_SAMPLE_LAYOUT = struct.Struct("<QQIQ")
"""The fields of a `Chunk` and its file's index. Lists would take most of the time of a save."""
_MAX_UNCOMPRESSED_BYTES = 64


@dataclasses.dataclass(slots=True)
class GroupChecksum:
    """Sums over the files of one group that were read whole."""

    metadata: int | None = 0
    """Of their sizes and versions, or `None` if one has no version."""
    content: int = 0
    byte_count: int = 0

    def add_metadata(self, index: int, size: int | None, version: str | None) -> None:
        if version is None or self.metadata is None:
            self.metadata = None
        else:
            digest = xxh3_64_intdigest(ascii((size, version)).encode(), index)
            self.metadata = (self.metadata + digest) % CHECKSUM_MODULUS

    def add_content(self, index: int, checksum: int, sign: int = 1) -> None:
        digest = xxh3_64_intdigest(checksum.to_bytes(8), index)
        self.content = (self.content + sign * digest) % CHECKSUM_MODULUS

    def merge(self, other: GroupChecksum) -> None:
        if self.metadata is None or other.metadata is None:
            self.metadata = None
        else:
            self.metadata = (self.metadata + other.metadata) % CHECKSUM_MODULUS
        self.content = (self.content + other.content) % CHECKSUM_MODULUS
        self.byte_count += other.byte_count


class ConsumedFiles:
    """The bytes that were read from a list of `file_count` files. A file's key is its index."""

    def __init__(self, file_count: int) -> None:
        self.file_count = file_count
        self.file_checksums: dict[int, FileChecksum] = {}
        self._group_size = get_group_size(file_count)
        self._groups: dict[int, GroupChecksum] = {}
        self._grouped_files = bytearray(-(-file_count // 8))
        """A bit for each file that is summed in `_groups`."""
        self._samples: list[tuple[Chunk, int]] = []
        """The chunks with the lowest digests, a uniform sample, with their files' indices."""

    def add(self, index: int, checksum: FileChecksum, new_chunks: Iterable[Chunk]) -> None:
        """Replace the checksum of one file, unless that file has been read in full."""
        if self._is_grouped(index):
            return
        for chunk in new_chunks:
            self.add_sample(index, chunk)
        self.file_checksums.pop(index, None)
        if checksum.covers_whole_file() and index < self.file_count - 1:
            self._grouped_files[index // 8] |= 1 << index % 8
            group = self._groups.setdefault(index // self._group_size, GroupChecksum())
            group.add_metadata(index, checksum.size, checksum.version)
            group.add_content(index, checksum.checksum)
            group.byte_count += checksum.count_bytes()
            return
        self.file_checksums[index] = checksum
        if len(self.file_checksums) > MAX_FILE_CHECKSUMS:
            del self.file_checksums[next(iter(self.file_checksums))]

    def add_sample(self, index: int, chunk: Chunk) -> None:
        samples = self._samples
        sample = (chunk, index)
        if (len(samples) < SAMPLE_COUNT or sample < samples[-1]) and sample not in samples:
            bisect.insort(samples, sample)
            del samples[SAMPLE_COUNT:]

    def get_known_sizes(self) -> dict[int, int]:
        """Return the size of each file that has its own checksum, when it was last read."""
        return {
            index: size
            for index, checksum in self.file_checksums.items()
            if (size := checksum.get_length()) is not None
        }

    def extend(self, file_count: int) -> None:
        """Make this the record of a longer list of files, which starts with the same ones."""
        factor = -(-get_group_size(file_count) // self._group_size)
        groups: dict[int, GroupChecksum] = {}
        for group_index, group in self._groups.items():
            groups.setdefault(group_index // factor, GroupChecksum()).merge(group)
        self._groups = groups
        self._group_size *= factor
        self._grouped_files += bytes(-(-file_count // 8) - len(self._grouped_files))
        self.file_count = file_count

    def reopen_file(self, index: int, saved_file: File, size: int | None) -> None:
        """Let a file that has grown to `size` be read beyond its end. It blocks.

        `saved_file` is its first bytes. If they were edited, `find_difference` then reports that.
        """
        if self._is_grouped(index):
            length = saved_file.size or 0
            content = _compute_checksum(saved_file)
            self._grouped_files[index // 8] ^= 1 << index % 8
            group = self._groups[index // self._group_size]
            group.add_content(index, content, sign=-1)
            group.metadata = None
            mask = (1 << -(-length // checksums.CHUNK_SIZE)) - 1
            self.file_checksums[index] = FileChecksum(length, None, mask, content, length)
        if checksum := self.file_checksums.get(index):
            with saved_file.open_raw() as raw:
                self.file_checksums[index] = checksum.remove_end(raw, size)

    def is_empty(self) -> bool:
        return not (self.file_checksums or self._groups)

    def get_samples(self, index: int) -> list[Chunk]:
        return [chunk for chunk, file_index in self._samples if file_index == index]

    def _is_grouped(self, index: int) -> bool:
        return bool(self._grouped_files[index // 8] >> index % 8 & 1)

    def find_difference(self, files: Sequence[File]) -> str | None:
        """Describe the bytes that differ in `files`, or return `None`. It blocks.

        Files whose size and version match are not read. The record takes the versions of the
        files that it verifies, so a copy is read only once.
        """
        grouped_indices = defaultdict(list)
        for index in iterate_set_bits(int.from_bytes(self._grouped_files, "little")):
            grouped_indices[index // self._group_size].append(index)
        for group_index, group in self._groups.items():
            if group.content and group_index not in grouped_indices:  # All its files were reopened.
                start = group_index * self._group_size
                return _describe_change(list(files[start : start + self._group_size]))
        verification = _Verification(files)
        for index, checksum in self.file_checksums.items():
            if not verification.verify_file(index, checksum):
                return _describe_change([files[index]])
        for group_index, indices in grouped_indices.items():
            record = self._groups.get(group_index)  # Only a corrupt checkpoint lacks it.
            if record is None or not verification.verify_group(indices, record):
                return _describe_change([files[index] for index in indices])
        if changed_file := verification.find_changed_sample(self._samples):
            return _describe_change([changed_file])
        self.file_checksums = {
            index: checksum._replace(size=files[index].size, version=files[index].version)
            for index, checksum in self.file_checksums.items()
        }
        for group_index, indices in grouped_indices.items():
            self._groups[group_index].metadata = _sum_metadata(files, indices)
        return None

    def encode(self) -> dict[str, Any]:
        """Return the record as plain data."""
        return {
            "file_count": self.file_count,
            "group_size": self._group_size,
            "files": [_encode_checksum(*item) for item in self.file_checksums.items()],
            "grouped_files": _encode_bitmap(self._grouped_files),
            "groups": [
                [index, group.metadata, group.content, group.byte_count]
                for index, group in self._groups.items()
            ],
            "samples": b"".join(
                [_SAMPLE_LAYOUT.pack(*chunk, index) for chunk, index in self._samples]
            ),
        }

    @classmethod
    def decode(cls, data: Any, file_count: int) -> ConsumedFiles:
        """Invert `encode`. Malformed `data` can raise any exception."""
        if data["file_count"] != file_count:
            raise ValueError(f"expected {file_count} files, got {data['file_count']!r}")
        if type(data["files"]) is not list or type(data["groups"]) is not list:
            raise ValueError(
                f"files and groups must be lists, got {data['files']!r:.50} "
                f"and {data['groups']!r:.50}"
            )
        record = cls(file_count)
        record._group_size = data["group_size"]
        if type(record._group_size) is not int or record._group_size < 1:
            raise ValueError(f"group_size must be a positive int, got {record._group_size!r}")
        record.file_checksums = dict(map(_decode_checksum, data["files"]))
        record._groups = dict(map(_decode_group, data["groups"]))
        sample_rows = _SAMPLE_LAYOUT.iter_unpack(data["samples"])
        record._samples = [(Chunk(*row[:3]), row[3]) for row in sample_rows]
        record._grouped_files = bytearray(_decode_bitmap(data["grouped_files"]))
        indices = [*record.file_checksums, *(index for _, index in record._samples)]
        if not all(0 <= index < file_count for index in indices):
            raise ValueError(f"file indices must be in range({file_count}), got {indices!r:.100}")
        return record


class FileListing:
    """The files that a source lists. Their readers record checksums in `consumed`."""

    def __init__(self, locations: Iterable[str], consumed: ConsumedFiles) -> None:
        self.consumed = consumed
        self._locations = locations
        self._indices: dict[str, int] | None = None
        self._lock = threading.Lock()

    def build_index(self) -> dict[str, int]:
        """Index the locations on first use, since a listing need not be followed by a reader."""
        with self._lock:
            if self._indices is None:
                self._indices = {location: index for index, location in enumerate(self._locations)}
            return self._indices

    def get_index(self, file: File) -> int | None:
        return self.build_index().get(file.get_location())


class _Verification:
    """Compares files with their checksums, until `MAX_VERIFIED_BYTES` have been read."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._remaining_bytes = checksums.MAX_VERIFIED_BYTES
        self._verified_indices: set[int] = set()

    def verify_file(self, index: int, checksum: FileChecksum) -> bool:
        """Return `False` if the file is known to differ."""
        file = self._files[index]
        if not file.has_metadata(checksum.size, checksum.version):
            file.load_metadata()
            if _has_other_size(file, checksum):
                return False
            if not self._reserve_bytes(checksum.count_bytes()):
                return True
            with file.open_raw() as raw:
                if not checksum.matches_content(raw):
                    return False
        self._verified_indices.add(index)
        return True

    def verify_group(self, indices: list[int], expected: GroupChecksum) -> bool:
        """Return `False` if a file of the group is known to differ."""
        files = [self._files[index] for index in indices]
        list(map_files(lambda file: file.load_metadata(), [f for f in files if f.version is None]))
        if expected.metadata is None or expected.metadata != _sum_metadata(self._files, indices):
            if not self._reserve_bytes(expected.byte_count):
                return True
            actual = GroupChecksum()
            for index, checksum in zip(indices, map_files(_compute_checksum, files), strict=True):
                actual.add_content(index, checksum)
            if actual.content != expected.content:
                return False
        self._verified_indices.update(indices)
        return True

    def find_changed_sample(self, samples: list[tuple[Chunk, int]]) -> File | None:
        """Compare the samples of the files that have not been verified in full."""
        chunks: dict[File, list[Chunk]] = defaultdict(list)
        for chunk, index in samples:
            if index not in self._verified_indices:
                chunks[self._files[index]].append(chunk)

        def get_file_if_changed(file: File) -> File | None:
            with file.open_raw() as raw:
                return None if matches_chunks(raw, chunks[file]) else file

        return next(filter(None, map_files(get_file_if_changed, list(chunks))), None)

    def _reserve_bytes(self, byte_count: int) -> bool:
        if byte_count > self._remaining_bytes:
            return False
        self._remaining_bytes -= byte_count
        return True


def _sum_metadata(files: Sequence[File], indices: list[int]) -> int | None:
    group = GroupChecksum()
    for index in indices:
        group.add_metadata(index, files[index].size, files[index].version)
    return group.metadata


def _has_other_size(file: File, checksum: FileChecksum) -> bool:
    """Detect an append, which the manifest misses for a long list of URLs, as it has no sizes."""
    size = checksum.get_length()
    return None not in (size, file.size) and size != file.size


def _compute_checksum(file: File) -> int:
    with file.open_raw() as raw:
        return sum(chunk.digest for chunk in read_all_chunks(raw)) % CHECKSUM_MODULUS


def _describe_change(files: list[File]) -> str:
    if not files:
        return "its record of consumed files is corrupt: a group has no files"
    names = files[0].name
    if len(files) > 1:
        names = f"one of the {len(files)} files from {names} to {files[-1].name}"
    return f"the content of {names} has changed since it was read"


def _encode_bitmap(bitmap: bytes | bytearray) -> bytes:
    """Prefix a flag for compression, which costs too much time for a short bitmap."""
    if len(bitmap) <= _MAX_UNCOMPRESSED_BYTES:
        return b"\0" + bitmap
    return b"\1" + zlib.compress(bitmap, 1)


def _decode_bitmap(data: Any) -> bytes:
    if not isinstance(data, bytes):
        raise ValueError(f"a bitmap must be bytes, got {type(data).__name__}")
    return zlib.decompress(data[1:]) if data[0] else data[1:]


def _encode_checksum(index: int, checksum: FileChecksum) -> list[Any]:
    mask = checksum.chunk_mask
    return [
        index,
        checksum.size,
        checksum.version,
        _encode_bitmap(mask.to_bytes(-(-mask.bit_length() // 8), "little")),
        checksum.checksum,
        checksum.end_offset,
        list(checksum.partial_chunk or ()),
    ]


def _decode_group(row: Any) -> tuple[int, GroupChecksum]:
    match row:
        case [int(index), int() | None as metadata, int(content), int(byte_count)]:
            return index, GroupChecksum(metadata, content, byte_count)
    raise ValueError(f"the checksum of a group is malformed: {row!r:.100}")


def _decode_checksum(row: Any) -> tuple[int, FileChecksum]:
    match row:
        case [
            int(index),
            int() | None as size,
            str() | None as version,
            bytes(bitmap),
            int(checksum),
            int() | None as end_offset,
            [] | [int(), int(), int()] as chunk,
        ]:
            mask = int.from_bytes(_decode_bitmap(bitmap), "little")
            partial_chunk = Chunk(*chunk) if chunk else None
            return index, FileChecksum(size, version, mask, checksum, end_offset, partial_chunk)
    raise ValueError(f"the checksum of a file is malformed: {row!r:.100}")
