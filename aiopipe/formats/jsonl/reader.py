"""The JSON Lines reader."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

from aiopipe.core.validators import argument, boolean
from aiopipe.elements.failure import Failure
from aiopipe.files.compression import get_format_suffix
from aiopipe.files.file import File
from aiopipe.files.reader import SKIPPED_RECORD, Sliceable
from aiopipe.formats.lines import LineReader, SliceParser
from aiopipe.formats.text import LineChunk, TextPosition, iterate_lines, split_lines
from aiopipe.formats.unparsed_lines import UnparsedLines

_COMMENT_PREFIX = re.compile("#|//")
_DOCUMENT_HINT = "read a JSON document with json.load, and pass the result to from_iterable"
# Some lines of such a document would be valid records, so `ignore_errors` would hide the mistake.
_MULTILINE_DOCUMENT_START = re.compile(rb"\{|\[\s*\{?|\[\s*\{.*\},")


@functools.cache
def _get_json_decoder() -> Callable[[bytes], Any]:
    from msgspec.json import Decoder  # Deferred to the reader thread, since an import reads files.

    return Decoder().decode


class ReadJsonl(LineReader):
    name = graph_name = "ReadJsonl"

    allow_single_array: bool = argument(boolean, default=False, tuning=True)

    def read_record_chunks(
        self, stream: BinaryIO, file: File, position: TextPosition, line_number: int
    ) -> Iterator[LineChunk]:
        chunks = super().read_record_chunks(stream, file, position, line_number)
        first_chunk = next(chunks, None)
        if first_chunk is None:
            return chunks
        chunks = itertools.chain([first_chunk], chunks)
        if line_number > 1 or (first_chunk.data or b"").startswith(b'{"'):
            return chunks
        return self._reject_document(chunks, file)

    def _reject_document(self, chunks: Iterator[LineChunk], file: File) -> Iterator[LineChunk]:
        """Yield `chunks`, or raise `ValueError` if the file is one JSON document."""
        inspected_chunks: list[LineChunk] = []

        def iterate_nonblank_lines() -> Iterator[bytes]:
            for chunk in chunks:
                inspected_chunks.append(chunk)
                # An oversized line is a record, whose error is reported later.
                yield from filter(self._is_record, iterate_lines(chunk.data or b"null"))

        lines = iterate_nonblank_lines()
        first_line = next(lines, b"")
        content = first_line.strip()
        if _MULTILINE_DOCUMENT_START.fullmatch(content):
            raise ValueError(
                "the first line opens a JSON value that spans lines, but JSON Lines has a whole "
                f"value on each line; {_DOCUMENT_HINT}"
            )
        if content.startswith(b"[") and content.endswith(b"]") and not self.allow_single_array:
            # `write_jsonl` ends every line, and `json.dump` does not.
            is_terminated = first_line.endswith((b"\n", b"\r"))
            is_json_file = get_format_suffix(file.name) == ".json"
            if (is_json_file or not is_terminated) and next(lines, None) is None:
                raise ValueError(
                    f"the file is a single JSON array, which would be one element; {_DOCUMENT_HINT}"
                    ", or pass allow_single_array=True if the array is one record"
                )
        yield from inspected_chunks
        inspected_chunks.clear()
        yield from chunks

    def _is_record(self, line: bytes) -> bool:
        is_comment = self.comment and line.startswith(self.comment.encode())
        return not (is_comment or line.isspace())

    def split_records(self, data: bytes) -> tuple[list[Any], SliceParser | None]:
        return split_lines(data), self.get_line_parser()

    def find_skip_candidates(self, lines: list[Any]) -> Sequence[int]:
        if self.comment and self.comment.startswith(("{", "[")):
            return range(len(lines))
        return [index for index, line in enumerate(lines) if line[0] not in b"{["]

    def parse_rows(self, records: Sliceable, parse: SliceParser) -> Sliceable:
        return UnparsedLines.from_lines(records[:], self.get_line_parser())

    def get_line_parser(self) -> SliceParser:
        decode = _get_json_decoder()

        def parse_line(line: bytes) -> Any:
            try:
                return decode(line)
            except ValueError, RecursionError:
                return self._parse_with_stdlib(line)

        def parse_lines(lines: list[bytes]) -> list[Any]:
            try:
                return list(map(decode, lines))
            except ValueError, RecursionError:
                return list(map(parse_line, lines))

        return parse_lines

    def _parse_with_stdlib(self, line: bytes) -> Any:
        """Parse a line with `json`, which unlike msgspec accepts NaN and lone surrogates."""
        try:
            text = line.decode("utf-8-sig").rstrip("\r\n")  # Concatenated files contain BOMs.
            return json.loads(text) if text.strip() else SKIPPED_RECORD
        except UnicodeDecodeError:
            return Failure(self.create_decode_error())
        except RecursionError:
            return Failure(ValueError("the JSON value is nested too deeply"))
        except json.JSONDecodeError as error:  # Its message would always report "line 1".
            message = f"the line is not JSON: {error.msg}: column {error.colno}"
            if prefix := _COMMENT_PREFIX.match(error.doc):
                message += f"; if it is a comment, pass comment={prefix[0]!r}"
            return Failure(ValueError(message))
        except ValueError as error:
            return Failure(error.with_traceback(None))
