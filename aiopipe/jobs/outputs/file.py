"""The base of append-only single-file outputs. A subclass encodes elements as bytes."""

import os
import stat
import zlib
from io import FileIO
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from aiopipe.checkpoint.durable import copy_mode, replace_file, sync_directory, sync_file
from aiopipe.errors import CheckpointError
from aiopipe.files.compression import check_compression_name, get_compression, select_compression
from aiopipe.files.integrity.checksums import CHUNK_SIZE, MAX_VERIFIED_BYTES
from aiopipe.jobs.output import EncodedRows, Output, make_temporary_path

_SAMPLE_SIZE = 4096
_COMPRESSION_SUFFIXES = {"gzip": ".gz", "zstd": ".zst", "bz2": ".bz2", "xz": ".xz"}


class FileOutput(Output):
    """An output file. Each append is one compressed member.

    Its state is the length, a checksum of both ends, and a digest of the first `MAX_VERIFIED_BYTES`
    bytes. The state in a version 1 checkpoint has no digest.
    """

    format_suffix: str
    includes_header = True
    """Whether the first record starts with `encode_header`."""
    _file: FileIO | None = None
    _temporary_path: Path | None = None

    def __init__(self, method: str, path: Any, compression: Any) -> None:
        super().__init__(method, path)
        compression_name = check_compression_name(f"{method}: compression", compression)
        self._compression = select_compression(compression_name, get_compression(self.path))
        self._hasher = xxh3_64()
        self.compress(b"")  # Detect a missing module before any element is computed.

    def compress(self, data: bytes) -> bytes:
        return self._compression.compress(data) if self._compression else data

    def get_fingerprint(self) -> dict[str, Any]:
        return {"compression": self._compression and self._compression.name}

    def get_part_suffix(self) -> str:
        compression = self._compression
        return self.format_suffix + (_COMPRESSION_SUFFIXES[compression.name] if compression else "")

    def encode_header(self) -> bytes:
        """Return the bytes that precede the records of a file, once one has been encoded."""
        return b""

    def encode_empty_file(self) -> bytes:
        """Return the content of a finished file that has no records."""
        return b""

    def exists(self) -> bool:
        if not self.path.exists():
            return False
        if not stat.S_ISREG(self.path.stat().st_mode):
            raise ValueError(f"{self.method}: {self.path} must be a regular file")
        return True

    def is_empty(self) -> bool:
        return self.path.stat().st_size <= len(self.compress(b""))

    def verify(self, state: Any) -> None:
        is_list = type(state) is list and len(state) in (2, 3)
        if not is_list or any(type(field) is not int or field < 0 for field in state):
            raise CheckpointError(
                "cannot restore the output: its state must be [length, checksum, digest], got "
                f"{state!r:.100}"
            )
        length, checksum, *digests = state
        if not self.exists():
            raise CheckpointError(f"{self.path} is missing, but its checkpoint says it was written")
        actual_length = self.path.stat().st_size
        if actual_length < length:
            raise CheckpointError(
                f"{self.path} is shorter than its checkpoint says: {actual_length} bytes, not "
                f"{length}"
            )
        with FileIO(self.path) as file:
            is_unchanged = _compute_checksum(file, length) == checksum and all(
                _hash_prefix(file, length).intdigest() == digest for digest in digests
            )
            if not is_unchanged:
                raise CheckpointError(
                    f"{self.path} is not the file that its checkpoint describes: "
                    "it was edited, or the checkpoint is of another output"
                )

    def recover(self, state: Any) -> None:
        if state is None and self.path.exists() and self.path.stat().st_nlink > 1:
            # Truncating would also empty the file's other hard links, whose locks we do not hold.
            self.open_temporary()
            self.publish_temporary()
        length = state[0] if state else 0
        file = self._open_file(self.path)
        file.truncate(length)
        self._hasher = _hash_prefix(file, length)
        sync_directory(self.path.resolve().parent)

    def open_temporary(self) -> None:
        self._temporary_path = make_temporary_path(self.path)
        self._open_file(self._temporary_path)
        copy_mode(self.path, self._temporary_path)

    def _open_file(self, path: Path) -> FileIO:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = FileIO(path, "a+")  # Unbuffered, so that closing never writes.
        return self._file

    def append(self, records: list[bytes]) -> None:
        assert self._file
        remaining = memoryview(self.compress(b"".join(records)))
        length = self._file.seek(0, os.SEEK_END)
        self._hasher.update(remaining[: max(MAX_VERIFIED_BYTES - length, 0)])
        while remaining:
            remaining = remaining[self._file.write(remaining) :]

    def sync(self, *, last: bool) -> list[int]:
        assert self._file
        if last and not self._file.seek(0, os.SEEK_END):
            self.append([self.encode_empty_file()])
        sync_file(self._file)
        length = self._file.seek(0, os.SEEK_END)
        return [length, _compute_checksum(self._file, length), self._hasher.intdigest()]

    def publish_temporary(self) -> None:
        assert self._file and self._temporary_path
        self._file.close()
        replace_file(self._temporary_path, self.path.resolve())

    def _close_files(self) -> None:
        if self._file:
            self._file.close()
        if self._temporary_path:
            self._temporary_path.unlink(missing_ok=True)


def make_block_records(data: bytes, row_count: int) -> EncodedRows:
    """Return the records of `row_count` encoded rows. The first record holds all of `data`."""
    return [data] + [b""] * (row_count - 1), len(data)


def _compute_checksum(file: FileIO, length: int) -> int:
    size = min(length, _SAMPLE_SIZE)
    file.seek(0)
    head = file.read(size)
    file.seek(length - size)
    return zlib.crc32(head + file.read(size))


def _hash_prefix(file: FileIO, length: int) -> xxh3_64:
    """Return a hasher that has consumed the first `length` bytes, at most `MAX_VERIFIED_BYTES`."""
    hasher = xxh3_64()
    remaining_bytes = min(length, MAX_VERIFIED_BYTES)
    file.seek(0)
    while chunk := file.read(min(remaining_bytes, CHUNK_SIZE)):
        hasher.update(chunk)
        remaining_bytes -= len(chunk)
    return hasher
