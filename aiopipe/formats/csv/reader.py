"""The CSV reader."""

import functools
import io
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from aiopipe.core.validators import argument, boolean, function, natural, optional
from aiopipe.elements.failure import Failure
from aiopipe.files.compression import get_format_suffix
from aiopipe.files.file import File
from aiopipe.files.reader import RecordBlock, Sliceable, make_position_formatter
from aiopipe.formats.columnar import ColumnarRows, check_column_names
from aiopipe.formats.csv import dialect, header, typed_columns
from aiopipe.formats.text import BOM, INITIAL_POSITION, TextPosition, TextReader, advance_position

_UNDECODED = re.compile("[\udc80-\udcff]")
_MIN_ARROW_BYTES = 1 << 16
"""Python parses a shorter chunk in a small fraction of the time that importing pyarrow takes."""
_QUOTE_HINT = "if quotes are ordinary characters in this file, pass quote=None"


def _check_character(name: str, value: Any) -> str:
    if not isinstance(value, str) or len(value) != 1 or value in "\r\n":
        raise ValueError(f"{name} must be one character, and no line ending, got {value!r:.100}")
    return value


def _check_types(name: str, value: Any) -> dict[str, Callable[[str], Any]]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a dict of column names to functions, got {value!r:.100}")
    return {str.__str__(key): function(f"{name}[{key!r}]", value[key]) for key in value}


class ReadCsv(TextReader):
    name = graph_name = "ReadCsv"

    delimiter: str | None = argument(optional(_check_character), default=None)
    quote: str | None = argument(optional(_check_character), default='"')
    skip_lines: int = argument(natural, default=0)
    header: bool | None = argument(optional(boolean), default=None)
    """`None` is `True` with checks that the first row is neither a title nor data."""
    columns: Sequence[str] | None = argument(optional(check_column_names), default=None)
    types: Mapping[str, Callable[[str], Any]] | None = argument(
        optional(_check_types), default=None
    )
    keep_empty_rows: bool = argument(boolean, default=False)

    initial_position = (INITIAL_POSITION, 1, "", 0, list[str]())
    """A text position and its line number, then the delimiter, row width and column names.

    The last three are empty until the header has been read.
    """

    def validate_arguments(self) -> None:
        super().validate_arguments()
        if self.header is False and not self.columns:
            raise ValueError("read_csv: header=False needs the names as columns=, got None")
        if self.quote and self.delimiter == self.quote:
            raise ValueError(f"read_csv: delimiter must differ from quote, got {self.quote!r}")

    def has_header(self) -> bool:
        return self.header is not False

    def is_columnar(self) -> bool:
        return all(map(typed_columns.is_builtin_converter, (self.types or {}).values()))

    def get_fingerprint(self) -> dict[str, Any]:
        # A job that stops at an ambiguous header must resume after `header=True` is added.
        types = sorted(self.types or ())
        return {**super().get_fingerprint(), "header": self.has_header(), "types": types}

    def read_blocks(self, stream: BinaryIO, file: File, position: Any) -> Iterator[RecordBlock]:
        parser = _CsvParser(self, *position, is_tsv=get_format_suffix(file.name) == ".tsv")
        for chunk_position, data in self.read_line_chunks(stream, file, parser.position):
            if data is None:
                raise parser.locate_error(
                    self.create_size_error()
                )  # Fatal: the end of the row cannot be found without parsing its quotes.
            if block := parser.parse_chunk(chunk_position, data):
                yield block
            if parser.fatal_error:
                raise parser.locate_error(parser.fatal_error)
        if parser.lines:
            cause = f"the file ends within quotes: it is truncated, or {_QUOTE_HINT}"
            raise parser.locate_error(EOFError(cause))


class _CsvParser:
    """An incremental parser of one file, which receives chunks of lines."""

    def __init__(
        self,
        plan: ReadCsv,
        position: TextPosition,
        line_number: int,
        delimiter: str,
        width: int,
        names: list[str],
        *,
        is_tsv: bool,
    ) -> None:
        self.is_tsv = is_tsv
        self.plan = plan
        self.position = position
        self.line_number = line_number
        self.delimiter = delimiter
        self.width = width
        self.names = names
        self.lines: list[str] = []
        """The lines that are not yet parsed. They start at `position` and `line_number`."""
        self.pending_size = 0
        self.fatal_error: Exception | None = None
        """The reason why nothing can be parsed from `line_number` onward."""

    def locate_error(self, error: Exception) -> Exception:
        return type(error)(f"line {self.line_number}: {error}")

    def parse_chunk(self, position: TextPosition, data: bytes) -> RecordBlock | None:
        """Append a chunk of lines, and return the rows that it completes."""
        quote = self.plan.quote
        within_quotes = bool(self.lines)
        block = None
        if not within_quotes:
            self.position = position
            self.pending_size = 0
            if self.names and (block := self._read_with_arrow(data)):
                return block
        text = data.decode(errors="surrogateescape")
        self.lines += io.StringIO(text, newline="").readlines()
        self.pending_size += len(data)
        end = advance_position(position, len(data))
        # Only an odd number of consecutive quotes can close a field. Skipping other chunks keeps
        # the time for a long field linear.
        if not (within_quotes and quote and quote not in text.replace(2 * quote, "")):
            if not self.names:
                self._read_header(end)
                if self.names:
                    block = self._read_with_arrow(_encode_lines(self.lines))
            if self.names and not block:
                block = self._read_rows(end)
        if self.pending_size > self.plan.max_record_size:
            self.fatal_error = self.fatal_error or self.plan.create_size_error()
        return block

    def _discard_lines(self, line_count: int, end: TextPosition) -> None:
        """Discard `line_count` lines, which reach into the chunk that stops at `end`."""
        if line_count:
            del self.lines[:line_count]
            self.pending_size = _count_bytes(self.lines)
            self.position = advance_position(end, -self.pending_size)
            self.line_number = self.line_number + line_count

    def _read_header(self, end: TextPosition) -> None:
        plan = self.plan
        skipped_count = 0
        padding = f" \r\n{BOM}" + (dialect.DELIMITERS if plan.has_header() else "")
        for line_number, line in enumerate(self.lines, self.line_number):
            if line_number == 1 and (hint := dialect.EXCEL_HINT.fullmatch(line)):
                self.delimiter = hint[1]
            elif (
                line_number > plan.skip_lines and line.strip(padding) and not self._is_comment(line)
            ):
                break
            skipped_count += 1
        self._discard_lines(skipped_count, end)
        if not self.lines:
            return
        try:
            lines = [self.lines[0].lstrip(BOM), *self.lines[1:]]
            parsed = self._read_sample(lines)
            reader = dialect.create_parser(lines, parsed.delimiter, plan.quote)
            next(reader)
            names = self._resolve_names(parsed)
        except dialect.get_csv_module().Error as error:
            if dialect.is_unterminated_quote(error):
                return
            raise self.locate_error(ValueError(f"{error}; {_QUOTE_HINT}")) from None
        except ValueError as error:
            raise self.locate_error(error) from None
        self.delimiter = parsed.delimiter
        self.names = names
        self.width = len(parsed.first_row) if plan.has_header() else len(names)
        self._discard_lines(reader.line_num if plan.has_header() else 0, end)

    def _is_comment(self, line: str) -> bool:
        comment = self.plan.comment
        return comment is not None and line.lstrip(BOM).startswith(comment)

    def _read_sample(self, lines: list[str]) -> dialect.ParsedSample:
        plan = self.plan
        if plan.header is None:
            header.check_not_markup(lines[0])
            header.check_not_comment(lines)
        sample = dialect.LineSample(lines, plan.quote, plan.comment)
        if delimiter := plan.delimiter or self.delimiter:
            return dialect.parse_sample(delimiter, sample)
        parsed = dialect.detect_delimiter(sample, is_tsv=self.is_tsv)
        if plan.has_header() and parsed.has_space_after_delimiters(plan.quote):
            return dialect.parse_sample(f"{parsed.delimiter} ", sample)
        return parsed

    def _resolve_names(self, parsed: dialect.ParsedSample) -> list[str]:
        plan = self.plan
        names = list(plan.columns or dialect.get_header_names(parsed))
        widths = (len(parsed.first_row), 0 if plan.has_header() else parsed.get_majority_width())
        if plan.columns and len(names) not in widths:
            raise ValueError(
                f"it has {len(parsed.first_row)} fields, but columns= has {len(names)}"
            )
        if _UNDECODED.search("".join(names)):
            raise plan.create_decode_error()
        if missing := [name for name in plan.types or () if name not in names]:
            raise ValueError(f"types= names {missing[0]!r}, but the columns are {names!r:.500}")
        # Names in `columns` or `types` that match the first row identify it as the header.
        is_identified = parsed.first_row == names if plan.columns else bool(plan.types)
        if plan.header is None and not is_identified:
            header.check_not_title(parsed, plan.columns)
            header.check_not_data(parsed, plan.quote)
        return names

    def _get_block_position(self) -> tuple[Any, ...]:
        return self.position, self.line_number, self.delimiter, self.width, self.names

    def _get_column_converters(self) -> list[typed_columns.Converter]:
        types = self.plan.types or {}
        return [types.get(name, str) for name in self.names]

    @functools.cached_property
    def _arrow_parser(self) -> typed_columns.ArrowParser | None:
        """The parser for the header that was read, if pyarrow is installed and has its dialect."""
        plan = self.plan
        is_supported = (
            plan.is_columnar()
            and self.width == len(self.names)
            and len(self.delimiter) == 1
            and f"{self.delimiter}{plan.quote or ''}".isascii()
        )
        if not (is_supported and typed_columns.import_arrow_csv()):
            return None
        return typed_columns.ArrowParser(
            self.names, self._get_column_converters(), self.delimiter, plan.quote, plan.comment
        )

    def _read_with_arrow(self, data: bytes) -> RecordBlock | None:
        """Consume `data`, which has all the unparsed lines, if each of them is one valid row."""
        if not (_MIN_ARROW_BYTES <= len(data) <= self.plan.max_record_size and self._arrow_parser):
            return None
        if (columns := self._arrow_parser.parse_columns(data)) is None:
            return None
        rows = ColumnarRows(self.names, columns, len(columns[0]))
        format_location = make_position_formatter("line", self.line_number - 1)
        block = RecordBlock(self._get_block_position(), rows, format_location)
        self.lines = []
        self.pending_size = 0
        self.line_number += len(rows)
        return block

    def _read_rows(self, end: TextPosition) -> RecordBlock:
        position = self._get_block_position()
        line_numbers: Sequence[int]
        rows: Sliceable
        converters = _get_converters(self.plan.types or {})
        text = "".join(self.lines)
        needs_filter = any(
            prefix and prefix in text and any(line.startswith(prefix) for line in self.lines)
            for prefix in (BOM, self.plan.comment)
        )
        if not needs_filter and (cells := self._parse_regular_rows(text)) is not None:
            line_count = len(self.lines)
            line_numbers = range(self.line_number, self.line_number + line_count)
            columns = self._convert_columns(cells)
            rows = ColumnarRows(self.names, columns or cells, line_count)
            if columns:
                converters = {}
        else:
            rows, line_numbers, line_count = self._parse_rows_individually(needs_filter)
        self._discard_lines(line_count, end)
        parse = functools.partial(_convert_records, converters) if converters else None
        return RecordBlock(position, rows, lambda index: f"line {line_numbers[index]}", parse)

    def _convert_columns(self, cells: list[list[str]]) -> list[Any] | None:
        """Return the typed columns, or `None` if the rows must be converted individually."""
        if not self.plan.is_columnar():
            return None
        converters = self._get_column_converters()
        columns = list(map(typed_columns.convert_cells, cells, converters, strict=True))
        return None if None in columns else columns

    def _parse_regular_rows(self, text: str) -> list[list[str]] | None:
        """Return the cells of each column if each line is one valid row, or else `None`."""
        width = self.width
        row_count = len(self.lines)
        if self.pending_size > self.plan.max_record_size or width != len(self.names):
            return None
        cells: list[str] = []
        try:
            text.encode()
            for row in dialect.create_parser(self.lines, self.delimiter, self.plan.quote):
                if len(row) != width or not any(row):
                    return None
                cells += row
        except UnicodeEncodeError, dialect.get_csv_module().Error:
            return None
        if len(cells) != width * row_count:
            return None
        columns = [cells[index::width] for index in range(width)]
        if width > 1 and all(map(operator.contains, columns, self.names, strict=True)):
            return None
        return columns

    def _parse_rows_individually(self, needs_filter: bool) -> tuple[list[Any], list[int], int]:
        """Return the rows and failures, their line numbers, and the number of lines consumed."""
        rows: list[Any] = []
        line_numbers: list[int] = []
        limit = self.plan.max_record_size
        reader = (
            dialect.FilteringParser(self.lines, self.delimiter, self.plan.quote, self.plan.comment)
            if needs_filter
            else dialect.create_parser(self.lines, self.delimiter, self.plan.quote)
        )
        start = 0
        while start < len(self.lines):
            try:
                fields = next(reader)
                source = "".join(self.lines[start : reader.line_num])
                if self.pending_size > limit and _count_bytes([source.rstrip("\r\n")]) > limit:
                    self.fatal_error = self.plan.create_size_error()
                    break
                if needs_filter and self._is_comment(source):
                    row = None
                elif needs_filter and source.startswith(BOM):
                    row = self._parse_file_start(fields, source.lstrip(BOM))
                    if self.fatal_error:
                        break
                else:
                    row = self._create_record(fields, source)
            except dialect.get_csv_module().Error as error:
                if dialect.is_unterminated_quote(error):
                    break
                row = Failure(ValueError(f"a quote is misplaced ({error}); {_QUOTE_HINT}"))
                if reader.line_num > start + 1:
                    self.fatal_error = ValueError(
                        f"a quote opens here and is not properly closed on line "
                        f"{self.line_number + reader.line_num - 1}, so the rows from here on "
                        "cannot be "
                        f"delimited; {_QUOTE_HINT}"
                    )
                    break
            if row is not None:
                rows.append(row)
                line_numbers.append(self.line_number + start)
            start = reader.line_num
        return rows, line_numbers, start

    def _parse_file_start(self, row: list[str], source: str) -> Any:
        """Like `_create_record`, for a row after a BOM, which starts a concatenated file."""
        if self.plan.has_header() and self._equals_header(row):
            return None
        if self.plan.header is None and any(row):
            self.fatal_error = ValueError(
                f"a byte order mark starts a concatenated file here, but its header {row!r:.200} "
                f"differs from {self.names!r:.200}; read the files separately, or pass "
                "header=True if this row is data"
            )
        return self._create_record(row, source)

    def _equals_header(self, row: list[str]) -> bool:
        name_count = len(self.names)
        return row[:name_count] == self.names and not any(row[name_count:])

    def _is_repeated_header(self, row: list[str], source: str) -> bool:
        """Return whether a row without a BOM is probably the header of a concatenated file."""
        if self.plan.header is not None or len(self.names) == 1 or not self._equals_header(row):
            return False
        # `write_csv` marks such a row as data by quoting only its first cell.
        quote = self.plan.quote
        return not (quote and source.startswith(quote) and not source.rstrip().endswith(quote))

    def _create_record(self, row: list[str], source: str) -> Any:
        """Return the row as a dict, a `Failure` if it is malformed, or `None` if it is blank."""
        plan = self.plan
        if not source.isascii() and _UNDECODED.search(source):
            return Failure(plan.create_decode_error())
        if len(row) != self.width:
            if not source.strip(f"{self.delimiter} \t\r\n"):
                return None
            return Failure(
                ValueError(
                    f"the row has {len(row)} fields, not {self.width}; check its quotes, and the "
                    "file's delimiter= and skip_lines="
                )
            )
        if not (any(row) or plan.keep_empty_rows or (plan.quote and plan.quote in source)):
            return None
        if any(row[len(self.names) :]):
            return Failure(
                ValueError(
                    f"the row must have values in only {len(self.names)} named columns, "
                    f"got {row!r:.100}; pass columns="
                )
            )
        if row[0] == self.names[0] and self._is_repeated_header(row, source):
            return Failure(
                ValueError(
                    "the row repeats the header, as in concatenated files; read them separately "
                    "or drop it with ignore_errors, or pass header=True if this row is data"
                )
            )
        return dict(zip(self.names, row, strict=False))


def _encode_lines(lines: list[str]) -> bytes:
    return "".join(lines).encode(errors="surrogateescape")


def _count_bytes(lines: list[str]) -> int:
    return len(_encode_lines(lines))


def _get_converters(types: Mapping[str, Callable[[str], Any]]) -> dict[str, Callable[[str], Any]]:
    return {
        name: typed_columns.parse_bool if converter is bool else converter
        for name, converter in types.items()
        if converter is not str
    }


def _convert_records(converters: dict[str, Callable[[str], Any]], records: list[Any]) -> list[Any]:
    for name, convert in converters.items():
        for index, record in enumerate(records):
            try:
                if type(record) is dict:
                    text = record[name]
                    record[name] = convert(text) if text else None
            except Exception as error:
                error.add_note(f"while converting column {name!r} with types=")
                records[index] = Failure(error)
    return records
