"""Chunked reads of a binary stream, which never allocate a size that the file declares."""

from collections.abc import Iterator
from typing import Any, BinaryIO

_MAX_READ_SIZE = 1 << 24
_MIN_SEEK_DISTANCE = 1 << 16


def iter_chunks(stream: Any, size: int, *, eager: bool) -> Iterator[bytes]:
    """Yield chunks of `size` bytes, then `b""`. With `eager`, yield each read immediately."""
    while True:
        parts = []
        remaining_size = size
        try:
            while remaining_size and (part := stream.read1(remaining_size)):
                parts.append(part)
                remaining_size = 0 if eager else remaining_size - len(part)
        except Exception:
            if parts:  # The bytes before a truncation are valid.
                yield b"".join(parts)
            raise
        if parts:
            yield b"".join(parts)
        if remaining_size:
            yield b""
            return


def iter_exact_chunks(
    file: BinaryIO, size: int, max_chunk_size: int = _MAX_READ_SIZE
) -> Iterator[bytes]:
    """Yield the next `size` bytes. `read(size)` would allocate them even for a shorter file."""
    while size > 0:
        if not (part := file.read(min(size, max_chunk_size))):
            raise EOFError(f"the file is truncated: at least {size} bytes are missing")
        size -= len(part)
        yield part


def skip_bytes(file: BinaryIO, size: int) -> None:
    """Skip `size` bytes. It reads the last byte of each seek, since a seek can pass the end."""
    if size <= _MIN_SEEK_DISTANCE or not file.seekable():
        for _ in iter_exact_chunks(file, size, _MIN_SEEK_DISTANCE):
            pass
        return
    while size > 0:
        step = min(size, 1 << 30)
        file.seek(file.tell() + step - 1)
        if not file.read(1):
            raise EOFError("the file is truncated in a record that was rejected or skipped")
        size -= step
