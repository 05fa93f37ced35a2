"""A CSV encoder whose output is safe to open in a spreadsheet, and is read back unambiguously."""

import datetime
import decimal
import os
import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from aiopipe.elements.fields import get_fields, has_fields
from aiopipe.elements.nested import WindowItems
from aiopipe.elements.structure import is_named_tuple
from aiopipe.formats.block_columns import NumberArray
from aiopipe.formats.csv.dialect import DELIMITERS
from aiopipe.formats.csv.header import requires_quotes
from aiopipe.formats.jsonl.encoder import encode_json
from aiopipe.formats.text import BOM

_NUMBER_TYPES = frozenset({int, float, bool})
_DETECTABLE_DELIMITER = re.compile(f"[{DELIMITERS}]")
# Some spreadsheets trim spaces first, and some treat full-width signs as ASCII signs.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# A signed number is not a formula, even as the string that `read_csv` yields.
_NUMBER = re.compile(r" *[+-](([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?|inf) *")


class CsvEncoder:
    def __init__(self, delimiter: str, escape_formulas: bool) -> None:
        self._delimiter = delimiter
        self._escape = escape_formulas

    def encode_header(self, names: list[str]) -> bytes:
        return self.encode_row(names, None, quote_all=requires_quotes(names, self._delimiter))

    def encode_row(
        self, values: Iterable[Any], layout: list[str] | int | None, *, quote_all: bool = False
    ) -> bytes:
        """Encode a row like `csv.writer`, which is much slower since it visits each character."""
        cells = self._encode_cells(values)
        if not any(cells):
            cells[0] = '""'  # Readers skip a line of bare delimiters, as a spreadsheet's blank row.
        if quote_all:
            cells = list(map(_ensure_quoted, cells))
        elif (
            BOM in cells[0]
            or cells == layout
            or (len(cells) == 1 and _DETECTABLE_DELIMITER.search(cells[0]))
        ):
            # Without quotes, `read_csv` would misread the row as the start of a concatenated file,
            # or a single column as several.
            cells[0] = _ensure_quoted(cells[0])
        return f"{self._delimiter.join(cells)}\r\n".encode()

    def encode_columns(self, columns: list[Any], header: list[str]) -> bytes | None:
        """Return `encode_row` of all rows, or `None` if one is an error or a special case."""
        if NumberArray not in map(type, columns) or dict in map(type, columns):
            return None  # A row with a number is neither blank nor a single column of text.
        try:
            cell_columns = [
                self._encode_cells(column)
                if type(column) is list
                else map(repr, column.array.tolist())
                for column in columns
            ]
            lines = list(map(self._delimiter.join, zip(*cell_columns, strict=True)))
            text = "\r\n".join([*lines, ""])
            return None if BOM in text or self._delimiter.join(header) in lines else text.encode()
        except Exception:  # `encode_row` raises it again, for one row.
            return None

    def _encode_cells(self, values: Iterable[Any]) -> list[str]:
        delimiter = self._delimiter
        escape = self._escape
        cells: list[str] = []
        for value in values:
            if type(value) in _NUMBER_TYPES:
                cells.append(repr(value))
                continue
            text = value if type(value) is str else _format_cell(value, len(cells))
            may_be_formula = escape and not text[:1].isalnum()  # Faster than the match.
            if may_be_formula and _FORMULA.match(text) and not _NUMBER.fullmatch(text):
                text = f"'{text}"
            if delimiter in text or '"' in text or "\n" in text or "\r" in text:
                text = '"' + text.replace('"', '""') + '"'
            cells.append(text)
        return cells


def _ensure_quoted(cell: str) -> str:
    """Quote an encoded cell, which has no quote unless it is already quoted."""
    return cell if cell.startswith('"') else f'"{cell}"'


def convert_to_row(element: Any) -> Any:
    if is_named_tuple(type(element)):
        return element._asdict()
    if isinstance(element, Mapping):
        return dict(element)
    if has_fields(element):
        return get_fields(element)
    if isinstance(element, list | tuple | WindowItems) or (
        isinstance(element, np.ndarray) and element.ndim == 1
    ):
        return element
    raise TypeError(f"a CSV row must be a dict, tuple or list, got {element!r:.100}")


def get_row_values(row: Any, layout: list[str] | int) -> Iterable[Any]:
    """Return the row's values in column order. A missing key yields `None`."""
    if type(row) is not dict:
        width = layout if isinstance(layout, int) else len(layout)
        if len(row) != width:
            raise ValueError(f"the row must have {width} values, one per column, got {len(row)}")
        return row  # type: ignore[no-any-return]
    if isinstance(layout, int):
        raise TypeError(
            f"the row must be a tuple or list like the first, since the file has no header, "
            f"got the keys {list(row)!r:.100}"
        )
    if unknown := row.keys() - layout:
        raise ValueError(
            f"the row has {sorted(unknown, key=repr)}, which the header {layout!r:.200} lacks; "
            "name every column in `columns`"
        )
    return map(row.get, layout)


def _format_cell(value: Any, column_index: int) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, np.bool_ | np.datetime64 | decimal.Decimal | uuid.UUID):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, float | np.float16 | np.float32):
        return repr(float(value))
    return encode_json(value, f"cell {column_index}")
