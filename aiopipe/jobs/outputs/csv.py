"""The output of `write_csv`."""

import re
from typing import Any

from aiopipe.core.validators import boolean
from aiopipe.errors import CheckpointError
from aiopipe.formats.columnar import check_column_names
from aiopipe.formats.csv.encoder import CsvEncoder, convert_to_row, get_row_values
from aiopipe.jobs.output import EncodedRows
from aiopipe.jobs.outputs.file import FileOutput, make_block_records

_DELIMITER = re.compile(r'[^a-zA-Z0-9.+\-"\r\n]')


class CsvOutput(FileOutput):
    """`inferred_schema` is the header, or the width of unnamed rows, from the first row."""

    max_block_rows = 1024

    def __init__(
        self,
        path: Any,
        columns: Any,
        delimiter: Any,
        escape_formulas: Any,
        compression: Any = "infer",
    ) -> None:
        super().__init__("write_csv", path, compression)
        self._columns = (
            None if columns is None else [*check_column_names("write_csv: columns", columns)]
        )
        self._delimiter = self._choose_delimiter(delimiter)
        self.format_suffix = ".tsv" if self._delimiter == "\t" else ".csv"
        self._escape = boolean("write_csv: escape_formulas", escape_formulas)
        self._encoder = CsvEncoder(self._delimiter, self._escape)
        self._layout: Any = None

    @property
    def inferred_schema(self) -> Any:
        return self._layout

    @inferred_schema.setter
    def inferred_schema(self, layout: Any) -> None:
        is_header = type(layout) is list and all(isinstance(name, str) for name in layout)
        if not (layout is None or type(layout) is int or is_header):
            raise CheckpointError(
                "cannot restore the output: its schema must be a header or a column count, "
                f"got {layout!r:.100}"
            )
        self._layout = layout

    def _choose_delimiter(self, delimiter: Any) -> str:
        if delimiter is None:
            return "\t" if ".tsv" in map(str.lower, self.path.suffixes[-2:]) else ","
        if not isinstance(delimiter, str) or not _DELIMITER.fullmatch(delimiter):
            raise ValueError(
                "write_csv: delimiter must be one character, and not a quote, a line break, "
                f"a letter or part of a number, got {delimiter!r:.100}"
            )
        return delimiter

    def get_fingerprint(self) -> dict[str, Any]:
        return {
            **super().get_fingerprint(),
            "columns": self._columns,
            "delimiter": self._delimiter,
            "escape_formulas": self._escape,
        }

    def encode_header(self) -> bytes:
        layout = self._layout
        return b"" if isinstance(layout, int) else self._encoder.encode_header(layout)

    def encode_empty_file(self) -> bytes:
        return self._encoder.encode_header(self._columns) if self._columns else b""

    def encode(self, element: Any) -> tuple[bytes, int]:
        if type(element) is not dict:
            element = convert_to_row(element)
        layout = self._layout
        if layout is None:
            line = self._encode_first_row(element)
        elif type(element) is dict and list(element) == layout:  # The most common case.
            line = self._encoder.encode_row(element.values(), layout)
        else:
            line = self._encoder.encode_row(get_row_values(element, layout), layout)
        return line, len(line)

    def encode_columns(self, columns: dict[str, Any], row_count: int) -> EncodedRows | None:
        header = self._layout
        if type(header) is not list or columns.keys() != set(header):
            return None
        data = self._encoder.encode_columns([columns[name] for name in header], header)
        return None if data is None else make_block_records(data, row_count)

    def _encode_first_row(self, element: Any) -> bytes:
        """Encode the first row, preceded by the header if there is one."""
        layout: list[str] | int
        if not self._columns and not len(element):
            raise ValueError("a CSV row must have a cell, and this element is empty")
        if isinstance(element, dict):
            layout = self._columns or [*check_column_names("the element's keys", list(element))]
        else:
            layout = self._columns or len(element)
        header = b"" if isinstance(layout, int) else self._encoder.encode_header(layout)
        line = self._encoder.encode_row(get_row_values(element, layout), layout)
        self._layout = layout
        return header + line if self.includes_header else line
