"""`read_lines`, and the base of the formats that have one record per line."""

import functools
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from aiopipe.elements.failure import Failure
from aiopipe.elements.spec import Spec
from aiopipe.files.file import File
from aiopipe.files.index.plan import IndexableReader
from aiopipe.files.reader import SKIPPED_RECORD, RecordBlock, Sliceable, make_position_formatter
from aiopipe.formats.text import (
    BOM,
    INITIAL_POSITION,
    LineChunk,
    TextPosition,
    TextReader,
    split_oversized_lines,
)
from aiopipe.formats.unparsed_lines import UnparsedLines
from aiopipe.indexing.index_map import Indices

type SliceParser = Callable[[Any], list[Any]]


class LineReader(IndexableReader, TextReader):
    initial_position = (INITIAL_POSITION, 1)

    def split_records(self, data: bytes) -> tuple[list[Any], SliceParser | None]:
        """Return a record for each line of `data`, and their parser if they need one."""
        raise NotImplementedError

    def read_record_chunks(
        self, stream: BinaryIO, file: File, position: TextPosition, line_number: int
    ) -> Iterator[LineChunk]:
        """Return the chunks from `position`, which is at line `line_number`."""
        return self.read_line_chunks(stream, file, position)

    def read_blocks(self, stream: BinaryIO, file: File, position: Any) -> Iterator[RecordBlock]:
        start, line_number = position
        chunks = self.read_record_chunks(stream, file, start, line_number)
        return self._split_chunks(chunks, line_number)

    def has_byte_ranges(self, stream: BinaryIO, file: File) -> bool:
        return self.encoding == "utf-8" and isinstance(stream, io.BufferedReader)

    def get_block_offset(self, position: Any) -> int:
        (offset, _, decoded_size), _ = position
        return int(offset + decoded_size)

    def split_range(self, data: bytes, file: File) -> Iterable[RecordBlock]:
        chunks = split_oversized_lines(self.max_record_size, INITIAL_POSITION, data)
        return self._split_chunks(chunks, 1)

    def select_from_range(self, data: bytes, row_count: int, indices: Indices) -> Sliceable | None:
        if b"\r" in data or not data.endswith(b"\n") or len(data) > self.max_record_size:
            return None
        lines = io.BytesIO(data).readlines()
        if len(lines) != row_count:  # Some lines are blank or comments.
            return None
        return UnparsedLines.from_lines(lines, self.get_line_parser()).select_rows(indices)

    def get_line_parser(self) -> SliceParser:
        """Return the parser of a list of lines that end with LF, none of which is skipped."""

        def parse_lines(lines: list[bytes]) -> list[Any]:
            records, parse = self.split_records(b"".join(lines))
            return parse(records) if parse else records

        return parse_lines

    def find_skipped_records(self, block: RecordBlock) -> list[int]:
        if block.parse is None:
            return []
        lines = block.records[:]
        candidates = self.find_skip_candidates(lines)
        records = block.parse([lines[index] for index in candidates]) if candidates else []
        pairs = zip(candidates, records, strict=True)
        return [index for index, record in pairs if record is SKIPPED_RECORD]

    def find_skip_candidates(self, lines: list[Any]) -> Sequence[int]:
        """Return the indices of the lines that must be parsed to tell whether they are rows."""
        return range(len(lines))

    def _split_chunks(self, chunks: Iterator[LineChunk], line_number: int) -> Iterator[RecordBlock]:
        for chunk_position, data in chunks:
            if data:
                records, parse = self.split_records(data)
            else:
                records = [Failure(self.create_size_error())]
                parse = None
            if data and self.comment and self.comment.encode() in data:
                parse = functools.partial(_parse_without_comments, parse, self.comment)
            yield RecordBlock(
                (chunk_position, line_number),
                records,
                make_position_formatter("line", line_number - 1),
                parse,
            )
            line_number += len(records)


def _parse_without_comments(parse: SliceParser | None, comment: str, lines: list[Any]) -> list[Any]:
    prefix = comment if isinstance(lines[0], str) else (comment.encode(), (BOM + comment).encode())
    is_comment = [line.startswith(prefix) for line in lines]
    data_lines = [
        line for line, is_skipped in zip(lines, is_comment, strict=True) if not is_skipped
    ]
    records = iter(parse(data_lines) if parse else data_lines)
    return [SKIPPED_RECORD if is_skipped else next(records) for is_skipped in is_comment]


class ReadLines(LineReader):
    name = graph_name = "ReadLines"

    def element_spec(self) -> Spec:
        return Spec(str, ())

    def split_records(self, data: bytes) -> tuple[list[Any], SliceParser | None]:
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return data.splitlines(), self._decode_lines
        lines = text.split("\n")
        if not lines[-1]:
            lines.pop()
        if BOM in text:
            lines = [line.removeprefix(BOM) for line in lines]
        return lines, None

    def _decode_lines(self, lines: list[bytes]) -> list[Any]:
        decoded: list[Any] = []
        for line in lines:
            try:
                decoded.append(line.decode("utf-8-sig"))
            except UnicodeDecodeError:
                decoded.append(Failure(self.create_decode_error()))
        return decoded
