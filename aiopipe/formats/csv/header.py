"""Checks that the first row of a CSV file is its header, and neither a title nor data.

They use the structure of the file and the syntax of numbers, never the wording of a cell. An
ambiguous file raises an error, and `header=True` resolves the ambiguity.
"""

import itertools
import re
from collections.abc import Sequence

from aiopipe.formats.csv.dialect import DELIMITERS, ParsedSample

_DECLARATION_HINT = "if it is the header, pass header=True"
_NUMBER_OR_TIMESTAMP = re.compile(r"\s*[+-]?\.?[0-9][0-9.,:/+\- TZeE]*")
_FRACTION = re.compile(r"\s*[+-]?[0-9]*[.,][0-9]+([eE][+-]?[0-9]+)?\s*")
_MISSING_NUMBER = re.compile(r"\s*(n/?a|nan|null|none|)\s*", re.IGNORECASE)
_MINIMUM_NUMERIC_TABLE_CELLS = 8
_MAXIMUM_TITLE_ROWS = 10
_MARKUP = re.compile(r"\s*<(!doctype html|html\b|\?xml\b)", re.IGNORECASE)
_SPECIAL_START = re.compile(r"[\s#<\ufeff]")


def check_not_markup(first_line: str) -> None:
    """Raise for an HTML or XML document, such as a login page or a report named `.xls`."""
    if _MARKUP.match(first_line):
        raise ValueError("the file is HTML or XML, not CSV; save a spreadsheet as CSV first")


def check_not_comment(lines: list[str]) -> None:
    """Raise if the file starts with several `#` lines. A single one may be a header: `#,name`."""
    nonblank_lines = (line for line in lines if line.strip())
    if all(next(nonblank_lines, "").startswith("#") for _ in range(2)):
        raise ValueError(
            "it starts with '#', as does the next line; if those are comments, pass comment='#', "
            f"and {_DECLARATION_HINT}"
        )


def check_not_title(parsed: ParsedSample, columns: Sequence[str] | None) -> None:
    """Raise if the first row is as wide as the others, but the header is a later row."""
    if columns and list(columns) in parsed.other_rows:
        raise _build_title_error(list(columns), "equals columns=")
    if (
        parsed.first_line.startswith("# ")
        and parsed.other_rows
        and _has_only_names(parsed.other_rows[0])
    ):
        raise ValueError(
            f"it starts with '# ', and the next row, {parsed.other_rows[0]!r:.200}, could be the "
            f"header; if it is a comment, pass comment='#', and {_DECLARATION_HINT}"
        )
    if len(parsed.gap_indices) == 1:
        (index,) = parsed.gap_indices
        _check_no_header_at(parsed, index, "follows the only blank line")
    if len(parsed.delimiter) > 1 and parsed.delimiter not in parsed.other_text:
        _check_no_header_at(parsed, 0, "has no space after its delimiters")
    if not all(parsed.first_row[1:]):
        _check_no_header_at(parsed, 0, "fills its empty cells")
    _check_no_header_above_numeric_table(parsed)


def check_not_data(parsed: ParsedSample, quote: str | None) -> None:
    """Raise if the first row has a number that is written like one below it.

    Integers and dates are accepted after the first column, as they name the columns of a wide
    table: `country,2019,2020`.
    """

    def is_quoted(cell: str, text: str) -> bool:
        return quote is not None and f"{quote}{cell}{quote}" in text

    def may_require_quotes(cell: str) -> bool:
        has_comma = "," in cell and (parsed.delimiter == "," or len(parsed.first_row) == 1)
        return has_comma or cell[0].isspace()

    rows = [row for row in parsed.other_rows if len(row) == len(parsed.first_row)]
    for index, name in enumerate(parsed.first_row):
        if not _can_indicate_data(name, index):
            continue
        numbers = [row[index] for row in rows if _NUMBER_OR_TIMESTAMP.fullmatch(row[index])]
        if is_quoted(name, parsed.first_line):
            # Quotes mark the name as text, unless the file also quotes numbers without need.
            numbers = [
                number for number in numbers if number != name and not may_require_quotes(number)
            ]
            is_data = bool(numbers) and all(
                is_quoted(number, parsed.other_text) for number in numbers
            )
        else:
            is_data = bool(numbers) or not rows
        if is_data:
            raise ValueError(
                f"it looks like data, since column {index + 1} would be named {name!r:.100}; if "
                f"the file has no header, pass header=False and columns=, and {_DECLARATION_HINT}"
            )


def requires_quotes(names: Sequence[str], delimiter: str) -> bool:
    """Return whether `read_csv` could misread or reject this header unless each name is quoted."""
    other_delimiters = set(DELIMITERS) - {delimiter}
    return any(
        _SPECIAL_START.match(name) or _can_indicate_data(name, index) or other_delimiters & {*name}
        for index, name in enumerate(names)
    )


def _can_indicate_data(name: str, column_index: int) -> bool:
    pattern = _FRACTION if column_index else _NUMBER_OR_TIMESTAMP
    return pattern.fullmatch(name) is not None


def _has_only_names(row: list[str]) -> bool:
    names = row[1:] if len(row) > 1 and not row[0] else row  # pandas leaves its index unnamed.
    return len(set(names)) == len(names) and not any(map(_is_numeric_cell, names))


def _is_numeric_cell(cell: str) -> bool:
    return bool(_NUMBER_OR_TIMESTAMP.fullmatch(cell) or _MISSING_NUMBER.fullmatch(cell))


def _is_numeric_column(cells: Sequence[str]) -> bool:
    return all(map(_is_numeric_cell, cells)) and any(map(_NUMBER_OR_TIMESTAMP.fullmatch, cells))


def _check_no_header_at(parsed: ParsedSample, index: int, evidence: str) -> None:
    """Raise if `parsed.other_rows[index]` has only names, one of them above a numeric column."""
    rows = parsed.other_rows[index:]
    if not rows or not _has_only_names(rows[0]):
        return
    columns = zip(*(row for row in rows[1:] if len(row) == len(rows[0])), strict=True)
    if any(map(_is_numeric_column, columns)):
        raise _build_title_error(rows[0], f"{evidence} and names a numeric column")


def _check_no_header_above_numeric_table(parsed: ParsedSample) -> None:
    """Raise if a row of names precedes rows whose cells are all numeric.

    One numeric column is no evidence: `setting,value` may have `mode,fast` above `retries,3`.
    """
    for index, row in enumerate(parsed.other_rows[:_MAXIMUM_TITLE_ROWS]):
        table = parsed.other_rows[index + 1 :]
        if (
            len(row) > 1
            and len(row) * len(table) >= _MINIMUM_NUMERIC_TABLE_CELLS
            and not _is_numeric_cell(row[-1])
            and all(map(_is_numeric_cell, itertools.chain.from_iterable(table)))
            and _is_numeric_column([cells[0] for cells in table])
            and _has_only_names(row)
        ):
            raise _build_title_error(row, "names a table of numbers")


def _build_title_error(row: list[str], evidence: str) -> ValueError:
    return ValueError(
        f"it looks like a title, since the row {row!r:.200} below it {evidence}; if it is a "
        f"title, pass the number of lines above the header as skip_lines=, and {_DECLARATION_HINT}"
    )
