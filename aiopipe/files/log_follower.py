"""Reads the complete lines of a growing file, and continues across rotation and truncation.

A file is identified by its content: digests of its first bytes and of those before the offset. The
cursor thus finds it again after a rename, a copy or compression. All methods block.
"""

import contextlib
import hashlib
import os
import re
import time
from typing import BinaryIO, NamedTuple

from aiopipe.files.compression import get_compression
from aiopipe.files.file import SAMPLE_SIZE, LocalFile
from aiopipe.files.log_rotation import (
    find_missing_index,
    list_siblings,
    select_rotated_files,
)

_CHUNK_SIZE = 1 << 16  # The records of one chunk are saved in checkpoints.
_LINE_END = re.compile(rb"[\r\n]")
GAP_CONFIRMATION_SECONDS = 1.0
"""How long a gap must last, since a rotation that renames several files opens one briefly."""


class LogCursor(NamedTuple):
    inode: int
    offset: int
    digest: bytes
    """Of the first and the last `SAMPLE_SIZE` bytes before `offset`."""
    sibling_inodes: list[int]
    """The siblings that already existed when the path itself was last opened."""


class LogFollower:
    """The open file of a followed `path`, and the offset in it.

    Args:
        path: The absolute path to which new lines are written.
        max_line_size: A longer line is cut somewhere after this many bytes.
    """

    def __init__(self, path: str, max_line_size: int) -> None:
        self.path = path
        self.offset = 0
        self.chunk_offset = 0
        """The offset of the latest result of `read_lines`."""
        self.gap: str | None = None
        """Why lines may be missing before the latest result of `read_lines`."""
        self._gap_deadline: float | None = None
        self._sibling_inodes: list[int] = []
        self._is_compressed = False
        self._max_line_size = max_line_size
        self._exit_stack = contextlib.ExitStack()
        self._stream: BinaryIO
        self._status: os.stat_result
        """The status of the open file when its content was last verified."""
        self._head = b""
        self._tail = b""

    def close(self) -> None:
        self._exit_stack.close()

    def get_cursor(self) -> LogCursor:
        digest = _hash_samples(self._head, self._tail)
        return LogCursor(self._status.st_ino, self.offset, digest, self._sibling_inodes)

    def open_file(self, path: str, expected_inode: int | None = None) -> None:
        """Continue at the start of `path`. If it is missing or another file, nothing changes."""
        with contextlib.ExitStack() as stack:
            if LocalFile(path).is_pipe:
                raise ValueError(f"follow=True requires a regular file, got the pipe {path}")
            stream: BinaryIO = stack.enter_context(open(path, "rb", buffering=0))
            status = os.fstat(stream.fileno())
            if expected_inode not in (None, status.st_ino):
                return
            if compression := get_compression(path):
                stream = stack.enter_context(compression.open(stream))
            self.close()
            self._exit_stack = stack.pop_all()
        if path == self.path:
            self._sibling_inodes = [file.inode for file in list_siblings(path)]
        self._stream = stream
        self._status = status
        self._is_compressed = compression is not None
        self.offset = 0
        self._head = b""
        self._tail = b""

    def seek_cursor(self, cursor: LogCursor) -> bool:
        """Continue at `cursor`, in the file that has its content. Return whether there is one."""
        while True:
            paths = self._list_candidates(cursor)
            for path in paths:
                with contextlib.suppress(FileNotFoundError):
                    self.open_file(path)
                    self._head, self._tail = self._read_samples(cursor.offset)
                    self.offset = cursor.offset
                    is_identified = cursor.offset or self._status.st_ino == cursor.inode
                    if is_identified and self.get_cursor().digest == cursor.digest:
                        self._sibling_inodes = cursor.sibling_inodes
                        return True
            if paths == self._list_candidates(cursor):  # Otherwise a rotation is in progress.
                return False

    def _list_candidates(self, cursor: LogCursor) -> list[str]:
        """Return the files that may have the cursor's content, the most likely one first."""
        with os.scandir(os.path.dirname(self.path)) as entries:
            renamed = [e.path for e in entries if e.inode() == cursor.inode and e.is_file()]
        rotated = [file.path for file in reversed(select_rotated_files(list_siblings(self.path)))]
        return [*renamed, *rotated, self.path]

    def read_lines(self) -> bytes:
        """Return the next complete lines, which end at `offset`, or `b""` if there are none."""
        self.gap = None
        while True:
            status = os.fstat(self._stream.fileno())
            data, byte_count = self._read_chunk(is_final=False)
            # It is verified after the read, so that no data of a rewritten file is returned.
            if self._read_samples(self.offset) != (self._head, self._tail):
                self._recover_from_truncation()
                continue
            self._status = status
            if data and not self.offset:
                self._check_unread_truncation(data)
            if not data:
                successor = self._find_successor()
                if successor is None:
                    return b""
                # The writer has moved on, so an unterminated last line is complete.
                data, byte_count = self._read_chunk(is_final=True)
                if not data:
                    if self._open_successor(successor):
                        continue
                    return b""
            follows_cr = self._tail.endswith(b"\r")
            self.chunk_offset = self.offset
            self.offset += byte_count
            if byte_count == len(data):
                self._head += data[: SAMPLE_SIZE - len(self._head)]
                self._tail = (self._tail + data[-SAMPLE_SIZE:])[-SAMPLE_SIZE:]
            else:
                self._head, self._tail = self._read_samples(self.offset)
            if follows_cr:  # The rest of a CRLF is no line.
                data = data.removeprefix(b"\n")
            if data:
                return data

    def _read_chunk(self, *, is_final: bool) -> tuple[bytes, int]:
        """Return lines from `offset`, and their size in the file, which exceeds a cut line's."""
        self._stream.seek(self.offset)
        parts: list[bytes] = []
        byte_count = 0
        while part := self._stream.read(_CHUNK_SIZE):
            is_oversized = byte_count > self._max_line_size
            if is_oversized:
                end = match.end() if (match := _LINE_END.search(part)) else 0
            else:
                end = max(part.rfind(b"\n"), part.rfind(b"\r")) + 1
            if end:
                return b"".join([*parts, part[:end]]), byte_count + end
            if not is_oversized:
                parts.append(part)
            byte_count += len(part)
        return (b"".join(parts), byte_count) if is_final else (b"", 0)

    def _read_samples(self, offset: int) -> tuple[bytes, bytes]:
        size = min(offset, SAMPLE_SIZE)
        # Seeking backwards in a compressed file decompresses it again, and it cannot change.
        if offset == self.offset and self._is_compressed:
            return self._head, self._tail
        self._stream.seek(0)
        head = self._stream.read(size)
        self._stream.seek(offset - size)
        return head, self._stream.read(size)

    def _find_successor(self) -> tuple[str, int] | None:
        """Return the path and inode of the next file that has data, if this one was rotated."""
        try:
            latest = os.stat(self.path)
        except FileNotFoundError:  # The new file has not been created yet.
            return None
        if os.path.samestat(latest, self._status):
            return None
        rotated = select_rotated_files(list_siblings(self.path))
        inodes = [file.inode for file in rotated]
        if self._status.st_ino in inodes:
            newer = rotated[inodes.index(self._status.st_ino) + 1 :]
        else:  # It was deleted, compressed or given another kind of name.
            modified_ns = os.fstat(self._stream.fileno()).st_mtime_ns
            newer = [file for file in rotated if file.modified_ns >= modified_ns]
        for file in newer:
            if not (get_compression(file.path) and self._is_copy(file.path)):
                return file.path, file.inode
        # Until the new file has data, the writer may still be appending to the old one.
        return (self.path, latest.st_ino) if latest.st_size else None

    def _is_copy(self, path: str) -> bool:
        """Return whether `path`, which may be compressed, starts with what has been read."""
        return bool(self.offset) and _has_samples(path, self.offset, self._head, self._tail)

    def _open_successor(self, successor: tuple[str, int]) -> bool:
        """Open the file unless it has been renamed, and return false to wait for a gap to close."""
        with contextlib.suppress(FileNotFoundError):
            gap = self._describe_gap(successor[0])
            if self._find_successor() != successor:
                return True
            if gap:
                if self._gap_deadline is None:
                    self._gap_deadline = time.monotonic() + GAP_CONFIRMATION_SECONDS
                if time.monotonic() < self._gap_deadline:
                    return False
            self.open_file(*successor)
            if self._status.st_ino == successor[1]:
                self.gap = gap or self.gap
                self._gap_deadline = None
        return True

    # Detecting lost lines.

    def _describe_gap(self, successor_path: str) -> str | None:
        """Return the evidence that a file between the open one and its successor is not read."""
        status = os.fstat(self._stream.fileno())
        siblings = list_siblings(self.path)
        successor = next((file for file in siblings if file.path == successor_path), None)
        end_ns = os.stat(successor_path).st_mtime_ns
        later_files = [f for f in siblings if f.size and f.modified_ns >= status.st_mtime_ns]
        copies = [f for f in later_files if f.inode == status.st_ino or self._is_copy(f.path)]
        is_deleted = not status.st_nlink and not copies
        if is_deleted and successor:
            return (
                f"the file that was being read has been deleted, and so may any rotated file "
                f"between it and {successor_path}; keep more rotated files"
            )
        for file in later_files:
            # An inode can be reused once its file is deleted.
            is_new = is_deleted or file.inode not in self._sibling_inodes
            if is_new and not file.is_rotated and file not in copies and file.modified_ns <= end_ns:
                return (
                    f"{file.path} was written between two rotations, but it is not read, since "
                    "its name is not the path with a number or date"
                )
        if copies and (index := find_missing_index(siblings, copies[-1], successor)):
            return (
                f"the rotated file {index} between {copies[-1].path} and {successor_path} is gone"
            )
        return None

    def _recover_from_truncation(self) -> None:
        """Continue in a copy of the file's former content, or else in the next file."""
        cursor = self.get_cursor()
        status = self._status
        if self.seek_cursor(cursor):
            return
        later_files = [
            file
            for file in select_rotated_files(list_siblings(self.path))
            if file.modified_ns > status.st_mtime_ns
        ]
        if later_files or status.st_size > cursor.offset:
            self.gap = (
                f"the file was truncated after {cursor.offset} of at least {status.st_size} bytes "
                "had been read, and no rotated file has its content"
            )
        self.open_file(later_files[0].path if later_files else self.path)

    def _check_unread_truncation(self, data: bytes) -> None:
        """Detect that the file was copied and truncated before its first line, `data`, was read."""
        with contextlib.suppress(FileNotFoundError):
            siblings = select_rotated_files(list_siblings(self.path))
            if not os.path.samestat(os.stat(self.path), self._status):
                return
            head = data[:SAMPLE_SIZE]
            for file in siblings:
                is_new = file.inode not in self._sibling_inodes and not get_compression(file.path)
                if is_new and not _has_samples(file.path, len(head), head, head):
                    self.gap = f"it was copied to {file.path} and truncated before it was read"


def _has_samples(path: str, offset: int, head: bytes, tail: bytes) -> bool:
    """Return whether the content of `path` starts with `head`, and has `tail` before `offset`."""
    with contextlib.closing(LogFollower(path, 0)) as other:
        try:
            other.open_file(path)
            return other._read_samples(offset) == (head, tail)
        except PermissionError:  # It is another user's file with a similar name.
            return False


def _hash_samples(head: bytes, tail: bytes) -> bytes:
    return hashlib.sha256(head + tail).digest()
