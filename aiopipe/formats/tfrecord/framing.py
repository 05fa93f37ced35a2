"""TFRecord's framing: a length, its checksum, the record, and its checksum."""

import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from aiopipe.core.optional_imports import import_optional
from aiopipe.elements.failure import Failure
from aiopipe.files.binary_io import iter_chunks, skip_bytes

_HEADER = struct.Struct("<QI")
_LENGTH = struct.Struct("<Q")
_CHECKSUM = struct.Struct("<I")
HEADER_SIZE = _HEADER.size
_OVERHEAD = HEADER_SIZE + _CHECKSUM.size
_CHUNK_SIZE = 1 << 20
_MAX_CACHED_HEADERS = 1 << 14


@functools.cache
def get_crc32c_function() -> Callable[[bytes], int]:
    function: Callable[[bytes], int] = import_optional(
        "google_crc32c", "tfrecord", "TFRecord"
    ).value
    return function


def _mask_crc(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _encode_checksum(data: bytes) -> bytes:
    return _CHECKSUM.pack(_mask_crc(get_crc32c_function()(data)))


@functools.lru_cache(maxsize=4096)
def _encode_header(size: int) -> bytes:
    length = _LENGTH.pack(size)
    return length + _encode_checksum(length)


def frame_record(record: bytes) -> bytes:
    return b"".join((_encode_header(len(record)), record, _encode_checksum(record)))


def is_header(header: bytes) -> bool:
    return header[_LENGTH.size :] == _encode_checksum(header[: _LENGTH.size])


def iter_record_chunks(
    stream: BinaryIO, offset: int, limit: int, *, eager: bool, chunk_size: int = 0
) -> Iterator[tuple[int, list[Any] | None]]:
    """Yield lists of records, each after the offset of its first. `stream` is at `offset`.

    `None` represents one record that is larger than `limit`.
    """
    # Headers repeat, and a lookup is cheaper than verifying the checksum.
    lengths_by_header: dict[bytes, int] = {}
    chunks = iter_chunks(stream, chunk_size or _CHUNK_SIZE, eager=eager)
    data = b""
    while True:
        if records := _split_records(data, lengths_by_header, limit):
            consumed_size = _verify_checksums(records, data)
            yield offset, records
            offset = offset + consumed_size
            data = data[consumed_size:]
        size = HEADER_SIZE
        if len(data) >= HEADER_SIZE:
            if not is_header(data[:HEADER_SIZE]):
                raise ValueError(
                    f"the length at byte {offset} does not match its checksum: "
                    + ("the file is corrupt" if offset else "this is not a TFRecord file")
                )
            size = _LENGTH.unpack_from(data)[0] + _OVERHEAD
            if size - _OVERHEAD > limit:
                yield offset, None
                skip_bytes(stream, size - len(data))
                offset = offset + size
                data = data[size:]
                continue
        parts = [data]
        buffered_size = len(data)
        while buffered_size < size:
            if not (chunk := next(chunks)):
                if buffered_size:
                    raise EOFError(f"the file is truncated in the record at byte {offset}")
                return
            parts.append(chunk)
            buffered_size += len(chunk)
        data = b"".join(parts)


def _split_records(data: bytes, lengths_by_header: dict[bytes, int], limit: int) -> list[Any]:
    """Return the leading records of `data`, up to a truncated, oversized or misframed one."""
    records: list[bytes] = []
    start = HEADER_SIZE
    size = len(data) - _CHECKSUM.size
    if len(lengths_by_header) > _MAX_CACHED_HEADERS:
        lengths_by_header.clear()
    while True:
        header = data[start - HEADER_SIZE : start]
        try:
            end = start + lengths_by_header[header]
        except KeyError:
            if not is_header(header) or (length := _HEADER.unpack(header)[0]) > limit:
                return records
            lengths_by_header[header] = length
            continue
        if end > size:
            return records
        records.append(data[start:end])
        start = end + _OVERHEAD


def _verify_checksums(records: list[Any], data: bytes) -> int:
    """Replace each corrupt record with a `Failure`. Return the framed size of `records`."""
    ends = (np.fromiter(map(len, records), np.int64, len(records)) + _OVERHEAD).cumsum()
    words_by_offset = np.ndarray(len(data) - _CHECKSUM.size + 1, "<u4", data, strides=(1,))
    actual = _mask_crc(np.fromiter(map(get_crc32c_function(), records), np.uint32, len(records)))
    for index in np.flatnonzero(words_by_offset[ends - _CHECKSUM.size] != actual):
        records[index] = Failure(ValueError("the record does not match its checksum"))
    return int(ends[-1])
