"""Conversion of CSV text to typed columns, for the built-in converters of `types=`.

Each function returns `None` unless its result is certain to equal that of the row path, which then
parses the same lines and reports their errors.
"""

import functools
import importlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from aiopipe.elements.lossless_cast import convert_integers
from aiopipe.files.reader import Sliceable
from aiopipe.formats.columnar import NumberColumn
from aiopipe.formats.parquet.arrow_values import convert_to_python
from aiopipe.formats.text import BOM

type Converter = Callable[[str], Any]

_ARROW_TYPE_NAMES: dict[Any, str] = {int: "int64", float: "float64", bool: "bool", str: "string"}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_MIN_THREAD_BYTES = 1 << 17
"""The fewest bytes that are worth parsing on another thread."""
_MANY_ZEROS = b"0" * 600
"""`int` can reject more than 640 digits, whereas pyarrow ignores any number of leading zeros."""


def is_builtin_converter(converter: Converter) -> bool:
    """Return whether `converter` may run ahead of the consumer, on the reader's thread."""
    return any(converter is builtin for builtin in _ARROW_TYPE_NAMES)


def parse_bool(text: str) -> bool:
    """Parse a boolean cell. `bool("False")` would be true."""
    value = _BOOLEANS.get(text.strip().lower())
    if value is None:
        raise ValueError(f"a bool must be true, false, 1 or 0, got {text!r:.100}")
    return value


def convert_cells(cells: list[str], converter: Converter) -> Sliceable | None:
    """Return the column of a built-in `converter`, or `None` if it rejects a cell."""
    if converter is str:
        return cells
    convert = parse_bool if converter is bool else converter
    try:
        if not all(cells):
            return [convert(cell) if cell else None for cell in cells]
        values = list(map(convert, cells))
    except ValueError:
        return None
    array = convert_integers(values) if converter is int else np.array(values)
    return values if array is None else NumberColumn(array)


@functools.cache
def import_arrow_csv() -> Any:
    """Return `pyarrow` with its `csv` module, or `None` if it is not installed."""
    try:
        importlib.import_module("pyarrow.csv")
    except ImportError:
        return None
    return importlib.import_module("pyarrow")


class ArrowParser:
    """Parses chunks in which each line is one valid row. It requires `import_arrow_csv`.

    Args:
        names: The column names.
        converters: The built-in converter of each column.
        delimiter: One ASCII character.
        quote: One ASCII character, or `None`.
        comment: The prefix of the lines to skip, or `None`.
    """

    def __init__(
        self,
        names: Sequence[str],
        converters: Sequence[Converter],
        delimiter: str,
        quote: str | None,
        comment: str | None,
    ) -> None:
        self._arrow = import_arrow_csv()
        self._names = names
        self._converters = converters
        self._quote = quote.encode() if quote else None
        self._quoted_fields = _compile_quote_pattern(delimiter, quote) if quote else None
        self._comment = comment.encode() if comment else None
        column_names = list(map(str, range(len(names))))
        type_names = map(_ARROW_TYPE_NAMES.get, converters)
        self._read_options = self._arrow.csv.ReadOptions(column_names=column_names)
        self._parse_options = self._arrow.csv.ParseOptions(
            delimiter=delimiter, quote_char=quote or False, ignore_empty_lines=False
        )
        self._convert_options = self._arrow.csv.ConvertOptions(
            column_types=dict(zip(column_names, type_names, strict=True)), null_values=[""]
        )

    def parse_columns(self, data: bytes) -> list[Sliceable] | None:
        """Return the columns of the lines in `data`, or `None` if they need the row path."""
        if self._has_irregular_syntax(data):
            return None
        # A thread of pyarrow's may release the buffer late. If Python owned it, that would need
        # the GIL, and abort the process during its exit.
        buffer = self._arrow.allocate_buffer(len(data))
        memoryview(buffer).cast("B")[:] = data
        # pyarrow parses its blocks in parallel, and rejects a line that spans three of them.
        block_count = min(self._arrow.cpu_count(), max(1, len(data) // _MIN_THREAD_BYTES))
        self._read_options.use_threads = block_count > 1
        self._read_options.block_size = len(data) // block_count + 1
        try:
            table = self._arrow.csv.read_csv(
                self._arrow.BufferReader(buffer),
                self._read_options,
                self._parse_options,
                self._convert_options,
            )
        except self._arrow.ArrowException:
            return None
        columns = [convert_to_python(column.chunk(0)) for column in table.combine_chunks().columns]
        if _has_empty_row(columns) or self._may_repeat_header(columns, data):
            return None
        if b"(" in data and any(map(_has_nan, columns)):  # Only pyarrow accepts `nan(1)`.
            return None
        return columns

    def _has_irregular_syntax(self, data: bytes) -> bool:
        # Searching for one byte first is many times faster than searching for several.
        def contains(text: bytes) -> bool:
            return text[-1] in data and text in data

        if contains(b"\0") or contains(BOM.encode()):
            return True
        if self._comment and contains(self._comment):
            line_starts = (b"\n" + self._comment, b"\r" + self._comment)
            if data.startswith(self._comment) or any(map(contains, line_starts)):
                return True
        # Only pyarrow accepts hexadecimal integers.
        if int in self._converters and any(map(contains, (b"0x", b"0X", _MANY_ZEROS))):
            return True
        if self._quote and self._quoted_fields and contains(self._quote):
            return not self._quoted_fields.fullmatch(data)
        return False

    def _may_repeat_header(self, columns: list[Sliceable], data: bytes) -> bool:
        return all(
            name in column[:] if converter is str else name.encode() in data
            for name, converter, column in zip(self._names, self._converters, columns, strict=True)
        )


def _compile_quote_pattern(delimiter: str, quote: str) -> re.Pattern[bytes]:
    """Match text whose quotes enclose whole fields without line endings. pyarrow accepts more."""
    quote = re.escape(quote)
    is_content = rf"[^{re.escape(delimiter)}\r\n]"
    field = rf"(?<!{is_content})(?:{quote}[^{quote}\r\n]*+{quote})++(?!{is_content})"
    return re.compile(rf"[^{quote}]*+(?:{field}[^{quote}]*+)*+".encode())


def _has_empty_row(columns: list[Any]) -> bool:
    if any(type(column) is NumberColumn or all(column) for column in columns):
        return False
    return any(map({None, ""}.issuperset, zip(*columns, strict=True)))


def _has_nan(column: Any) -> bool:
    if type(column) is NumberColumn:
        return bool(np.isnan(column.array).any())
    return any(value != value for value in column)
