"""The base of text formats, which splits a file into resumable chunks of UTF-8 lines.

Only LF, CRLF and CR end a line. Undecodable bytes become invalid UTF-8, so that only their own
record fails.
"""

import codecs
import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from aiopipe.core.validators import argument, optional
from aiopipe.files.binary_io import iter_chunks
from aiopipe.files.file import File
from aiopipe.files.reader import BLOCK_SIZE, SequentialReader
from aiopipe.formats.signatures import check_not_binary

type TextPosition = tuple[int, int, int]
"""A file offset, the decoder's state at that offset, and a count of decoded bytes after it."""
INITIAL_POSITION: TextPosition = (0, 0, 0)
BOM = "\ufeff"
"""The byte order mark. After the first line, it shows where files were concatenated."""

_LINE_END = re.compile(rb"\r\n?|\n")
_ENCODING_SIGNATURES = [
    (re.compile(rb"\xef\xbb\xbf"), "utf-8"),
    (re.compile(rb"\xff\xfe\0\0|\0\0\xfe\xff"), "utf-32"),
    (re.compile(rb"\xff\xfe|\xfe\xff"), "utf-16"),
    (re.compile(rb"([^\0]\0){2}"), "utf-16-le"),
    (re.compile(rb"(\0[^\0]){2}"), "utf-16-be"),
]


def _mark_undecodable(error: Any) -> tuple[str, int]:
    return "\udcff", error.end


codecs.register_error("aiopipe.mark_undecodable", _mark_undecodable)


def _check_encoding(name: str, value: Any) -> str:
    try:
        "".encode(value)
    except LookupError, TypeError:
        raise ValueError(f"{name} must be the name of a text encoding, got {value!r}") from None
    return codecs.lookup(value).name.removesuffix("-sig")


def _check_comment(name: str, value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[^\r\n\ud800-\udfff]+", value):
        raise ValueError(
            f"{name} must be a non-empty string without line endings, got {value!r:.100}"
        )
    return value


class LineChunk(NamedTuple):
    position: TextPosition
    data: bytes | None
    """Complete lines with their endings, or `None` for one line that exceeds the size limit."""


class TextReader(SequentialReader):
    name = graph_name = "TextReader"

    encoding: str = argument(_check_encoding, default="utf-8")
    comment: str | None = argument(optional(_check_comment), default=None)

    def get_fingerprint(self) -> dict[str, Any]:
        fingerprint = super().get_fingerprint()
        if self.comment is None:
            del fingerprint["comment"]
        return fingerprint

    def read_line_chunks(
        self, stream: BinaryIO, file: File, position: TextPosition
    ) -> Iterator[LineChunk]:
        """Yield the lines from `position` in chunks of about one block."""
        # Half a block of a remote file is prefetched, so its first lines need no request.
        chunk_size = file.block_size or (BLOCK_SIZE // 2 if file.is_remote else BLOCK_SIZE)
        limit = self.max_record_size
        partial_line: list[
            bytes
        ] = []  # The parts of the unterminated line that starts at `position`.
        partial_size = 0
        for data_position, data in _keep_crlf_together(
            self._decode_chunks(stream, file, position, chunk_size)
        ):
            if partial_size > limit:
                if not (ending := _LINE_END.search(data)):
                    continue
                data_position = advance_position(data_position, ending.end())
                data = data[ending.end() :]
                partial_size = 0
            if not partial_line:
                position = data_position
            if end := _find_last_line_end(data):
                yield from split_oversized_lines(
                    limit, position, b"".join([*partial_line, memoryview(data)[:end]])
                )
                position = advance_position(data_position, end)
                data = data[end:]
                partial_line = []
                partial_size = 0
            if data:
                partial_line.append(data)
                partial_size += len(data)
            if partial_size > limit:
                partial_line = []
                yield LineChunk(position, None)
        if partial_line:
            yield LineChunk(position, b"".join(partial_line))

    def _decode_chunks(
        self, stream: BinaryIO, file: File, position: TextPosition, chunk_size: int
    ) -> Iterator[tuple[TextPosition, bytes]]:
        offset, state, skip_size = position
        decoder = None
        if self.encoding != "utf-8":
            decoder = codecs.getincrementaldecoder(self.encoding)("aiopipe.mark_undecodable")
        if offset:
            stream.seek(offset)
            if decoder:
                decoder.setstate((b"", state))
        for encoded in iter_chunks(stream, chunk_size, eager=file.is_pipe):
            data_position = (offset, 0, 0)
            data = encoded
            if not offset:
                self._check_head(encoded)
            if decoder:
                undecoded, state = decoder.getstate()
                data_position = (offset - len(undecoded), state, 0)
                data = decoder.decode(encoded, not encoded).encode(errors="surrogateescape")
            if not data_position[0] and not skip_size and data.startswith(codecs.BOM_UTF8):
                skip_size = len(codecs.BOM_UTF8)
            offset += len(encoded)
            if len(data) > skip_size:
                yield advance_position(data_position, skip_size), data[skip_size:]
            skip_size = max(0, skip_size - len(data))

    def _check_head(self, head: bytes) -> None:
        """Raise `ValueError` for a binary file, or one that starts in another encoding."""
        check_not_binary(head)
        if not self.encoding.startswith(("utf-16", "utf-32")):
            detected = next(
                (name for pattern, name in _ENCODING_SIGNATURES if pattern.match(head)), None
            )
            if detected not in (None, self.encoding):
                raise ValueError(
                    f"line 1 is {detected}, not {self.encoding}; pass encoding={detected!r}"
                )

    def create_decode_error(self) -> ValueError:
        """Return the error for a record that is not valid in `encoding`."""
        return ValueError(
            f"the text is not valid {self.encoding}; pass the file's encoding=, "
            "which is often 'cp1252' for a file saved on Windows"
        )


def advance_position(position: TextPosition, byte_count: int) -> TextPosition:
    return position[0], position[1], position[2] + byte_count


def split_lines(data: bytes) -> list[bytes]:
    """Return the lines with their endings."""
    # `readlines` is several times faster on long lines, but splits only at LF.
    return data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()


def iterate_lines(data: bytes) -> Iterator[bytes]:
    """Yield the lines with their endings, lazily, for a caller that needs only the first few."""
    for segment in io.BytesIO(data):
        yield from segment.splitlines(keepends=True)


def _keep_crlf_together(
    chunks: Iterator[tuple[TextPosition, bytes]],
) -> Iterator[tuple[TextPosition, bytes]]:
    """Adjust the boundaries of `chunks` so that none separates a CR from its LF."""
    pending_cr_position: TextPosition | None = None
    for position, data in chunks:
        if pending_cr_position:
            ending = b"\r\n" if data.startswith(b"\n") else b"\r"
            yield pending_cr_position, ending
            position = advance_position(position, len(ending) - 1)
            data = data[len(ending) - 1 :]
            pending_cr_position = None
        if data.endswith(b"\r"):
            pending_cr_position = advance_position(position, len(data) - 1)
            data = data[:-1]
        yield position, data
    if pending_cr_position:
        yield pending_cr_position, b"\r"


def _find_last_line_end(data: bytes) -> int:
    """Return the offset after the last line ending, or zero."""
    end = data.rfind(b"\n") + 1
    return data.rfind(b"\r", end) + 1 or end


def split_oversized_lines(limit: int, position: TextPosition, data: bytes) -> Iterator[LineChunk]:
    """Yield `data` as chunks, with a `None` chunk for each line that is longer than `limit`."""
    start = 0
    end = 0
    lines = split_lines(data) if len(data) > limit else []
    if lines and max(map(len, lines)) > limit:
        for line in lines:
            if len(line.rstrip(b"\r\n")) > limit:
                if end > start:
                    yield LineChunk(advance_position(position, start), data[start:end])
                yield LineChunk(advance_position(position, end), None)
                start = end + len(line)
            end += len(line)
    if start < len(data):
        yield LineChunk(advance_position(position, start), data[start:])
