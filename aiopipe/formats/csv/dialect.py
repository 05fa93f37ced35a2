"""Detection of a CSV file's delimiter and column names. An ambiguous file raises an error."""

import collections
import csv
import functools
import importlib.util
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from aiopipe.formats.text import BOM

DELIMITERS = ",;\t|"
_SAMPLE_ROW_COUNT = 50
EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*')
_TITLE_HINT = "if lines precede the header, pass skip_lines= (their count) or comment= (a prefix)"
_PREAMBLE_SAMPLE_ROWS = 1000
_MINIMUM_TABLE_ROWS = 3


@functools.cache
def get_csv_module() -> Any:
    """Return a private instance of `csv`'s C module, since its field size limit is global."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


def create_parser(lines: Iterable[str], delimiter: str, quote: str | None) -> Any:
    """Return a `csv.reader`. A space after the character in `delimiter` sets `skipinitialspace`."""
    return get_csv_module().reader(
        lines,
        delimiter=delimiter[0],
        skipinitialspace=len(delimiter) > 1,
        quotechar=quote,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        strict=True,
    )


class FilteringParser:
    """A `parser` that drops a BOM at the start of a row, and reads a comment as a blank row.

    Only the parser knows where a row starts: within a quoted field, both are ordinary text.
    """

    def __init__(
        self, lines: Iterable[str], delimiter: str, quote: str | None, comment: str | None
    ) -> None:
        self._is_at_row_start = True
        self._comment = comment
        self._parser = create_parser(map(self._filter_line, lines), delimiter, quote)

    def _filter_line(self, line: str) -> str:
        if not self._is_at_row_start:
            return line
        self._is_at_row_start = False
        line = line.lstrip(BOM)
        return "" if self._comment and line.startswith(self._comment) else line

    @property
    def line_num(self) -> int:
        """The number of lines consumed, as in `csv.reader`."""
        return int(self._parser.line_num)

    def __next__(self) -> Any:
        self._is_at_row_start = True
        return next(self._parser)


def is_unterminated_quote(error: Exception) -> bool:
    """Return whether `error` means that the input ended inside a quoted field."""
    return "unexpected end of data" in str(error)


class ParsedSample(NamedTuple):
    """The first rows of a file, parsed with one delimiter."""

    delimiter: str
    first_row: list[str]
    other_rows: list[list[str]]
    gap_indices: set[int]
    """The indices in `other_rows` of the rows that follow a blank row."""
    first_line: str
    """The source text of `first_row`."""
    other_text: str
    """The source text of `other_rows`."""

    def has_space_after_delimiters(self, quote: str | None) -> bool:
        """Return whether the first row has a space after each delimiter, as in `id, name`."""
        if quote and f"{self.delimiter}{quote}" in self.first_line:  # That space is in a name.
            return False
        return {field[:1] for field in self.first_row[1:]} == {" "}

    def count_matching_rows(self) -> int:
        """Return the number of other rows that are as wide as the first."""
        return sum(len(row) == len(self.first_row) for row in self.other_rows)

    def get_majority_width(self) -> int:
        """Return the field count of the majority of the other rows, or zero."""
        widths = collections.Counter(map(len, self.other_rows))
        return next((width for width in widths if 2 * widths[width] > len(self.other_rows)), 0)


class LineSample(NamedTuple):
    """The first lines of a file, starting at the presumed header."""

    lines: list[str]
    quote: str | None
    comment: str | None


def parse_sample(
    delimiter: str, sample: LineSample, row_count: int = _SAMPLE_ROW_COUNT
) -> ParsedSample:
    lines, quote, comment = sample

    def iterate_rows() -> Iterator[tuple[list[str], str]]:
        """Yield each row with its source text. A malformed row has no fields."""
        reader = (
            FilteringParser(lines, delimiter, quote, comment)
            if comment
            else create_parser(lines, delimiter, quote)
        )
        while (start := reader.line_num) < len(lines):
            try:
                row = next(reader)
            except get_csv_module().Error:
                row = []
            yield row, "".join(lines[start : reader.line_num])

    (first_row, first_line), *remaining_rows = itertools.islice(iterate_rows(), row_count)
    other_rows: list[list[str]] = []
    sources: list[str] = []
    gap_indices: set[int] = set()
    for row, source in remaining_rows:
        if "".join(row).strip():
            other_rows.append(row)
            sources.append(source)
        elif not source.strip(f"{delimiter}\r\n"):
            gap_indices.add(len(other_rows))
    return ParsedSample(
        delimiter,
        first_row,
        other_rows,
        gap_indices - {len(other_rows)},
        first_line,
        "".join(sources),
    )


def detect_delimiter(sample: LineSample, *, is_tsv: bool) -> ParsedSample:
    """Parse `sample` with the common delimiter that splits the first row and fits most others.

    The suffix `.tsv` declares a tab, which then wins a tie and applies to a single column.
    """
    text = "".join(sample.lines[:_PREAMBLE_SAMPLE_ROWS])
    default = "\t" if is_tsv else ","
    candidates = [
        parse_sample(delimiter, sample)
        for delimiter in DELIMITERS
        if delimiter != sample.quote and (delimiter == default or delimiter in text)
    ] or [parse_sample(";", sample)]
    multi_column = [parsed for parsed in candidates if len(parsed.first_row) > 1]
    if not multi_column:
        for parsed in candidates:
            if parsed.delimiter in text and (parsed.delimiter == default or not is_tsv):
                _check_single_column(parsed, sample)
        return next((parsed for parsed in candidates if parsed.delimiter == default), candidates[0])
    max_match_count = max(parsed.count_matching_rows() for parsed in multi_column)
    best = [parsed for parsed in multi_column if parsed.count_matching_rows() == max_match_count]
    if is_tsv:
        best = [parsed for parsed in best if parsed.delimiter == "\t"] or best
    if len(best) > 1:
        alternatives = " or ".join(repr(parsed.delimiter) for parsed in best)
        raise ValueError(f"its fields could be divided by {alternatives}; pass delimiter=")
    for other in candidates if max_match_count < len(best[0].other_rows) else ():
        widths = set(map(len, other.other_rows))
        if other is not best[0] and len(widths) == 1 and widths != {1}:
            raise ValueError(
                f"{best[0].delimiter!r} divides it, but {other.delimiter!r} the rows below it; "
                f"{_TITLE_HINT}, or else pass delimiter="
            )
    return best[0]


def _check_single_column(parsed: ParsedSample, sample: LineSample) -> None:
    """Raise if the first row has one field, but a table with several columns follows it."""
    width = parsed.get_majority_width()
    if width <= 1:  # A long preamble outnumbers the table's rows in the sample.
        rows = parse_sample(parsed.delimiter, sample, _PREAMBLE_SAMPLE_ROWS).other_rows
        last_widths = set(map(len, rows[-_MINIMUM_TABLE_ROWS:]))
        width = last_widths.pop() if len(last_widths) == 1 else 0
    if width > 1:
        raise ValueError(
            f"it has one field, but {parsed.delimiter!r} divides the rows below it into "
            f"{width}; {_TITLE_HINT}, and if the file has one column, pass a delimiter= "
            "that it does not use"
        )


def get_header_names(parsed: ParsedSample) -> list[str]:
    """Return the header without the trailing empty columns that a spreadsheet may add."""
    names = parsed.first_row[:]
    other_rows = parsed.other_rows
    majority_width = parsed.get_majority_width()
    if len(other_rows) > 1 and majority_width > len(names):
        raise ValueError(
            f"the header has {len(names)} fields, but most rows below it have {majority_width}; "
            f"{_TITLE_HINT}, "
            "or else check delimiter="
        )
    if len(other_rows) > 1 and not parsed.count_matching_rows():
        raise ValueError(
            f"the header has {len(names)} fields, but the next row has {len(other_rows[0])} and "
            "none "
            f"near it has {len(names)}; {_TITLE_HINT}, or else check delimiter="
        )
    full_rows = [row for row in other_rows if len(row) == len(names)]
    for index, name in reversed(list(enumerate(names))[1:]):  # pandas leaves its index unnamed.
        if not name and any(row[index] for row in full_rows):
            raise ValueError(
                f"column {index + 1} has values but no name; {_TITLE_HINT}, or else pass columns="
            )
    while len(names) > 1 and not names[-1]:
        names.pop()
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(
            f"the header repeats the name {repeated[0]!r:.100}; pass columns= to rename the "
            f"columns, or {_TITLE_HINT}"
        )
    return names
