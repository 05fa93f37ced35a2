"""A parser of ustar, GNU and pax archives.

`tarfile` is unsuitable: it treats a truncated or corrupt header as the end of the archive, loads
extended headers of any size, and is several times slower.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from aiopipe.files.binary_io import iter_exact_chunks, skip_bytes

_BLOCK_SIZE = 512
# In GNU's format, a flag in a sparse member's header, and in each block that continues its map of
# holes, says that another such block follows. The member's size does not include those blocks.
_SPARSE_HEADER_FLAG_OFFSET = 482
_SPARSE_BLOCK_FLAG_OFFSET = 504
_END_BLOCK = bytes(_BLOCK_SIZE)
_HEADER = struct.Struct("100s24x12s12x8sc100x6s82x155s12x")
_MAX_EXTENSION_SIZE = 1 << 20
_EMPTY_TYPE_FLAGS = b"123456"  # Links, devices, directories and pipes.
_EXTENSION_TYPE_FLAGS = b"xXLKg"
_NOT_AN_ARCHIVE = "this is not a tar archive, or it is compressed and needs compression="
_REGULAR_TYPE_FLAGS = b"0\x007"
_UNSUPPORTED_REASONS = {
    b"1": "is a hard link; pack the archive with --hard-dereference",
    b"2": "is a symbolic link; pack the archive with --dereference",
    b"S": "is a sparse file; pack the archive without --sparse",
}


class TarMember(NamedTuple):
    offset: int
    """The offset of its first header."""
    name: str
    size: int
    unsupported_reason: str | None
    """The reason why its content cannot be read, or `None`."""


class TarParser:
    """Parses `file`, which is positioned at `offset`, including concatenated archives."""

    def __init__(self, file: BinaryIO, offset: int) -> None:
        self._file = file
        self._offset = offset
        self._unread_size = 0

    def iter_members(self) -> Iterator[TarMember]:
        """Yield each file member. Its content is skipped unless `read_content` is called."""
        extended_attributes: dict[bytes, bytes] = {}
        start = self._offset
        is_at_end_block = False
        while True:
            if self._unread_size:
                skip_bytes(self._file, self._unread_size)
            offset = self._offset
            header = self._file.read(_BLOCK_SIZE)
            self._unread_size = 0
            self._offset += _BLOCK_SIZE
            if len(header) < _BLOCK_SIZE:
                if is_at_end_block and not any(header):
                    return
                raise EOFError(f"the archive is truncated at byte {offset + len(header)}")
            is_at_end_block = header == _END_BLOCK
            if is_at_end_block:
                continue
            start = start if extended_attributes else offset
            try:
                name, size, type_flag = _parse_header(header)
                if type_flag in _EXTENSION_TYPE_FLAGS:
                    if size > _MAX_EXTENSION_SIZE:
                        raise _InvalidHeaderError(
                            f"an extended header must have at most {_MAX_EXTENSION_SIZE} bytes, "
                            f"got {size}"
                        )
                else:
                    size = (
                        0
                        if type_flag in _EMPTY_TYPE_FLAGS
                        else int(extended_attributes.get(b"size", size))
                    )
                if type_flag == b"S" and header[_SPARSE_HEADER_FLAG_OFFSET]:
                    self._skip_sparse_map()
                self._unread_size = size + -size % _BLOCK_SIZE
                self._offset += self._unread_size
                if type_flag in _EXTENSION_TYPE_FLAGS:
                    extended_attributes |= {
                        b"": b"",
                        **_parse_extension(type_flag, self.read_content(size)),
                    }
                    continue
            except _InvalidHeaderError as error:
                raise ValueError(
                    f"the header at byte {offset} is invalid ({error}): "
                    + ("the archive is corrupt" if offset else _NOT_AN_ARCHIVE)
                ) from None
            if extended_attributes:
                name = (
                    extended_attributes.get(b"GNU.sparse.name")
                    or extended_attributes.get(b"path")
                    or name
                )
                type_flag = b"S" if b"sparse" in extended_attributes else type_flag
                extended_attributes = {}
            if type_flag in _REGULAR_TYPE_FLAGS or type_flag in _UNSUPPORTED_REASONS:
                text = name.decode(errors="surrogateescape")
                yield TarMember(start, text, size, _UNSUPPORTED_REASONS.get(type_flag))

    def read_content(self, size: int) -> bytes:
        """Return the content of the latest member, whose size is `size`."""
        content = b"".join(iter_exact_chunks(self._file, size))
        # Truncated padding is detected at the next header.
        self._file.read(self._unread_size - size)
        self._unread_size = 0
        return content

    def _skip_sparse_map(self) -> None:
        is_continued = True
        while is_continued:
            block = b"".join(iter_exact_chunks(self._file, _BLOCK_SIZE))
            self._offset += _BLOCK_SIZE
            is_continued = bool(block[_SPARSE_BLOCK_FLAG_OFFSET])


def starts_with_tar_header(data: bytes) -> bool:
    """Return whether `data` starts with a tar header whose checksum is valid."""
    if len(data) < _BLOCK_SIZE or b"\0" not in data[:_BLOCK_SIZE]:
        return False
    try:
        _parse_header(data[:_BLOCK_SIZE])
    except _InvalidHeaderError:
        return False
    return True


class _InvalidHeaderError(Exception):
    pass


def _parse_header(header: bytes) -> tuple[bytes, int, bytes]:
    name, size, checksum, type_flag, magic, prefix = _HEADER.unpack(header)
    # Adler-32's low half is 1 plus the sum of up to 256 bytes, and is faster than `sum`.
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    expected = total - sum(checksum) + 8 * ord(" ")
    if (actual := _parse_number(checksum)) != expected:
        raise _InvalidHeaderError(f"its checksum must be {expected}, got {actual}")
    name = name.partition(b"\0")[0]
    if prefix[0] and magic == b"ustar\0":
        name = prefix.partition(b"\0")[0] + b"/" + name
    return name, _parse_number(size), type_flag


def _parse_number(field: bytes) -> int:
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    digits = field.partition(b"\0")[0].strip()
    if digits.strip(b"01234567"):
        raise _InvalidHeaderError(f"a numeric field must be octal, got {digits!r}")
    return int(digits or b"0", 8)


def _parse_extension(type_flag: bytes, content: bytes) -> dict[bytes, bytes]:
    """Return the name and size that an extended header declares for the next member."""
    if type_flag == b"L":
        return {b"path": content.partition(b"\0")[0]}
    attributes = {}
    start = 0
    while type_flag in b"xX" and start < len(content):
        length = content[start : start + 8].partition(b" ")[0]
        end = start + (int(length) if length.isdigit() else 0)
        key, equals, value = content[start + len(length) + 1 : end].partition(b"=")
        if not (equals and value.endswith(b"\n") and end <= len(content)):
            raise _InvalidHeaderError(
                f"a pax record must be 'length key=value', got {content[start : start + 50]!r}"
            )
        if key == b"size" and not (value[:-1].isdigit() and len(value) <= 20):
            raise _InvalidHeaderError(f"a pax size must be a decimal number, got {value[:50]!r}")
        if key in (b"path", b"size", b"GNU.sparse.name"):
            attributes[key] = value[:-1]
        if key.startswith(b"GNU.sparse."):
            attributes[b"sparse"] = b""
        start = end
    return attributes
