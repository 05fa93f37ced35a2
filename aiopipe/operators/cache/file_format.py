"""The directory layout and file format of a disk cache. All operations block.

The file is `MAGIC`, a version, then frames: a header, blocks of elements, a trailer with the
header entries that are known only after the fill, and the trailer's offset. A frame is a length, a
payload, and the CRC-32 of both, started from the four bytes before the frame. So any frame can
be checked without the others. Four zero bytes follow the header, so that the checksum of the last
block identifies the elements independently of the header.

A cache is written to a temporary file, under a lock that is released when its process exits. The
file is renamed only when it is complete and synced. The first writer to finish wins.
"""

import contextlib
import os
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import msgpack

from aiopipe.checkpoint.codecs.core import may_need_decoding
from aiopipe.checkpoint.durable import replace_file, sync_file
from aiopipe.checkpoint.migrations import migrate_cache_header
from aiopipe.errors import CheckpointError

MAGIC = b"aiopipe cache\n"
VERSION = 2
CACHE_FILE_NAME = "aiopipe.cache"
LOCK_SUFFIX = ".lock"
TEMPORARY_SUFFIX = ".draft"

_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
_FIRST_FRAME_OFFSET = len(MAGIC) + _CHECKSUM.size
_CHAIN_START = bytes(_CHECKSUM.size)
_FRAME_OVERHEAD = _LENGTH.size + _CHECKSUM.size

type WritePosition = tuple[int, bytes]
"""An offset between frames and the preceding checksum, which identify all earlier content."""


def _compute_checksum(previous_checksum: bytes, length: bytes, payload: bytes) -> bytes:
    return _CHECKSUM.pack(
        zlib.crc32(payload, zlib.crc32(length, *_CHECKSUM.unpack(previous_checksum)))
    )


def _read_position(file: BinaryIO, offset: int) -> WritePosition:
    file.seek(offset - _CHECKSUM.size)
    return offset, file.read(_CHECKSUM.size)


class CacheReader:
    """Reads a complete cache file. An invalid one raises `CheckpointError`.

    With `header_only` the file may be incomplete, and only its header is available.
    """

    def __init__(self, file: BinaryIO, *, header_only: bool = False) -> None:
        self._file = file
        self._size = os.fstat(file.fileno()).st_size
        file.seek(0)
        if file.read(len(MAGIC)) != MAGIC or self._size < _FIRST_FRAME_OFFSET + _FRAME_OVERHEAD:
            raise self._make_corruption_error("it is truncated, or is not an aiopipe cache")
        (version,) = _CHECKSUM.unpack(file.read(_CHECKSUM.size))
        if version > VERSION:
            raise CheckpointError(
                f"the cache {file.name} has format version {version}, which is newer than the "
                f"{VERSION} that this aiopipe reads; upgrade aiopipe"
            )
        self.version = version
        header, header_end = self._read_frame(_FIRST_FRAME_OFFSET)
        self.header = self._unpack_payload(header, dict)
        migrate_cache_header(version, self.header)
        # Offsets are relative to `_origin`. The header holds modification times, and a checkpoint
        # must match a cache that was refilled with the same elements.
        self._origin = 0 if version == 1 else header_end
        self.start = header_end if version == 1 else len(_CHAIN_START)
        if header_only:
            return
        if version == 1:  # It has no trailer, and ends with an empty frame.
            self.end = self._size - _FRAME_OVERHEAD
            """The offset after the last block."""
            self._read_frame(self.end)
            self.end_position = _read_position(file, self._size)
        else:
            trailer_offset = self._read_trailer()
            self.end = trailer_offset - self._origin
            self.end_position = (self.end, _read_position(file, trailer_offset)[1])

    def _read_trailer(self) -> int:
        """Add the trailer's entries to `header`, and return its offset in the file."""
        payload, _ = self._read_frame(self._size - _FRAME_OVERHEAD - _LENGTH.size)
        offset = int.from_bytes(payload, "little")
        if len(payload) != _LENGTH.size or not self._origin < offset < self._size:
            raise self._make_corruption_error("it is truncated")
        trailer, _ = self._read_frame(offset)
        self.header.update(self._unpack_payload(trailer, dict))
        return offset

    def read_block(self, offset: int) -> tuple[list[Any], bool, int]:
        """Return a block's encoded elements, whether they need `decode`, and the next offset."""
        payload, next_offset = self._read_frame(self._origin + offset)
        elements = self._unpack_payload(payload, list)
        return elements, may_need_decoding(payload), next_offset - self._origin

    def _unpack_payload(self, payload: bytes, expected_type: type) -> Any:
        try:
            value = msgpack.unpackb(payload, strict_map_key=False)
        except (TypeError, ValueError) as error:
            raise self._make_corruption_error("a frame is not valid msgpack") from error
        if type(value) is not expected_type:
            raise self._make_corruption_error(
                f"a frame must hold a {expected_type.__name__}, got {type(value).__name__}"
            )
        return value

    def _read_frame(self, offset: int) -> tuple[bytes, int]:
        _, previous_checksum = _read_position(self._file, offset)
        length = self._file.read(_LENGTH.size)
        count = int.from_bytes(length, "little")
        next_offset = offset + _FRAME_OVERHEAD + count
        if next_offset <= self._size:
            payload = self._file.read(count)
            if self._file.read(_CHECKSUM.size) == _compute_checksum(
                previous_checksum, length, payload
            ):
                return payload, next_offset
        raise self._make_corruption_error(
            f"it is truncated, or a checksum does not match at byte {offset}"
        )

    def _make_corruption_error(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"the cache {self._file.name} is corrupt: {reason}; delete it to fill it again"
        )


class CacheWriter:
    """Writes a temporary cache file. It holds the lock until `close`, which keeps the file."""

    def __init__(self, directory: Path, token: str) -> None:
        self.token = token
        self._directory = directory
        self._path = directory / f"{CACHE_FILE_NAME}.{token}{TEMPORARY_SUFFIX}"
        self._lock = _create_lock(self._path)
        self._resources = contextlib.ExitStack()
        self._resumed = False
        self._has_cleaned_up = False

    def begin(self, header: Any) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        # Lock first, or another writer could remove the new file as abandoned.
        self._resources.enter_context(self._lock)
        self._file = self._resources.enter_context(self._path.open("x+b"))
        self.end_position = (_FIRST_FRAME_OFFSET, _CHECKSUM.pack(VERSION))
        self._file.write(MAGIC + self.end_position[1])
        self._write_payload(msgpack.packb(header))
        self._file.write(_CHAIN_START)
        self._file.flush()
        self.end_position = (self.end_position[0] + len(_CHAIN_START), _CHAIN_START)
        self.header = header

    def resume(self, end_position: WritePosition) -> bool:
        """Truncate to `end_position`. Return `False` if the file is missing, invalid or locked."""
        if not self._path.exists() or not self._try_lock():
            return False
        # Another writer may have removed it before the lock. An empty file matches no position.
        self._file = self._resources.enter_context(self._path.open("a+b"))
        try:
            reader = CacheReader(self._file, header_only=True)
        except CheckpointError:
            reader = None
        if (
            not reader
            or reader.version != VERSION
            or _read_position(self._file, end_position[0]) != end_position
        ):
            self.close()
            return False
        self.header = reader.header
        self._file.truncate()
        self.end_position = end_position
        self._resumed = True
        return True

    def append(self, elements: list[bytes]) -> None:
        """Add a block of packed elements."""
        # Not in `begin`: reading one element must not delete a file that a checkpoint needs.
        if not self._has_cleaned_up:
            self._remove_abandoned()
        self._write_payload(
            b"".join([msgpack.Packer().pack_array_header(len(elements)), *elements])
        )

    def commit(self, trailer: dict[str, Any]) -> None:
        """Rename the file to the cache's name, unless another writer committed first."""
        trailer_offset, _ = self.end_position
        self._write_payload(msgpack.packb(trailer))
        self._write_payload(_LENGTH.pack(trailer_offset))
        sync_file(self._file)
        # A power failure before the restore may have left holes in the unsynced data.
        is_valid = not self._resumed or self._verify_frames()
        self._file.close()
        cache_path = self._directory / CACHE_FILE_NAME
        with _create_lock(cache_path):
            if is_valid and not cache_path.exists():
                replace_file(self._path, cache_path)
        self._remove_temporary_file()
        self._remove_abandoned()

    def close(self) -> None:
        self._resources.close()

    def _write_payload(self, payload: bytes) -> None:
        offset, previous_checksum = self.end_position
        length = _LENGTH.pack(len(payload))
        checksum = _compute_checksum(previous_checksum, length, payload)
        self._file.writelines((length, payload, checksum))
        self._file.flush()
        self.end_position = (offset + _FRAME_OVERHEAD + len(payload), checksum)

    def _verify_frames(self) -> bool:
        try:
            reader = CacheReader(self._file)
            offset = reader._origin + reader.start
            while offset < reader._origin + reader.end:
                _, offset = reader._read_frame(offset)
        except CheckpointError:
            return False
        return True

    def _try_lock(self) -> bool:
        try:
            self._resources.enter_context(self._lock.acquire(blocking=False))
        except TimeoutError:
            return False
        return True

    def _remove_temporary_file(self) -> None:
        self._path.unlink(missing_ok=True)
        self.close()
        Path(self._lock.lock_file).unlink(missing_ok=True)

    def _remove_abandoned(self) -> None:
        self._has_cleaned_up = True
        for path in self._directory.glob(f"{CACHE_FILE_NAME}.*{TEMPORARY_SUFFIX}"):
            writer = CacheWriter(self._directory, path.suffixes[-2][1:])
            # The file may belong to another user.
            with contextlib.closing(writer), contextlib.suppress(PermissionError):
                if writer._try_lock():
                    writer._remove_temporary_file()


def _create_lock(path: Path) -> Any:
    import filelock

    return filelock.FileLock(f"{path}{LOCK_SUFFIX}", thread_local=False)
