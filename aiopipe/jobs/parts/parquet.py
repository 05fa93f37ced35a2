"""Parquet parts, each of which is written whole."""

import math
from collections.abc import Iterator
from typing import Any

from aiopipe.formats.parquet.arrow_values import import_arrow
from aiopipe.formats.parquet.chunk_builder import build_chunk_table
from aiopipe.formats.parquet.row_copy import copy_row
from aiopipe.formats.parquet.table_builder import convert_table, widen_fields
from aiopipe.jobs.options import JobConfig
from aiopipe.jobs.outputs.parquet import ParquetOutput
from aiopipe.jobs.parts.output import PartsOutput, group_by_directory


class ParquetPartsOutput(PartsOutput[ParquetOutput]):
    """All parts have one schema. It omits the partition columns, as Hive readers expect."""

    def __init__(self, file_format: ParquetOutput, config: JobConfig) -> None:
        super().__init__(file_format, config)
        schema = file_format.schema
        fields = [field for field in schema if field.name not in self._partition_columns]
        self._schema = import_arrow().schema(fields, schema.metadata)
        self._row_count = 0

    def encode(self, element: Any) -> tuple[tuple[str, Any], int]:
        if not self._partition_columns:
            record, size = self._format.encode(element)
            return ("", record), size
        row, size = copy_row(element)
        directory = self._get_directory(row)
        for column in self._partition_columns:
            del row[column]
        return (directory, row), size

    def recover(self, state: Any) -> None:
        super().recover(state)
        if self._part_sizes:
            stored_schema = self._read_part(next(iter(self._part_sizes)), 0).schema
            if self._format.is_schema_inferred:
                self._schema = import_arrow().schema(widen_fields(self._schema, stored_schema))
            elif stored_schema != self._schema:
                self._conform_parts()

    def append(self, records: list[tuple[str, Any]]) -> None:
        table = build_chunk_table(
            [row for _, row in records],
            self._schema,
            widen=self._format.is_schema_inferred,
            row_offset=self._row_count,
        )
        if table.schema != self._schema:
            self._schema = table.schema
            self._conform_parts()
        positions = [(directory, index) for index, (directory, _) in enumerate(records)]
        for directory, indices in group_by_directory(positions).items():
            for data in self._encode_parts(table.take(indices)):
                self._add_part(directory, data)
        self._row_count += len(records)

    def _conform_parts(self) -> None:
        for directory, sizes in self._part_sizes.items():
            for index in range(len(sizes)):
                table = convert_table(self._read_part(directory, index), self._schema, 0)
                self._replace_part(directory, index, self._encode_table(table))

    def _read_part(self, directory: str, index: int) -> Any:
        data = self._storage.read(self._get_file_name(directory, index))
        return import_arrow("pyarrow.parquet").ParquetFile(import_arrow().BufferReader(data)).read()

    def _encode_parts(self, table: Any) -> Iterator[bytes]:
        data = self._encode_table(table)
        if not self._max_file_bytes or len(data) <= self._max_file_bytes or len(table) == 1:
            yield data
            return
        part_count = math.ceil(1.1 * len(data) / self._max_file_bytes)  # Each adds a footer.
        row_count = math.ceil(len(table) / part_count)
        for start in range(0, len(table), row_count):
            yield from self._encode_parts(table.slice(start, row_count))

    def _encode_table(self, table: Any) -> bytes:
        buffer = import_arrow().BufferOutputStream()
        import_arrow("pyarrow.parquet").write_table(
            table, buffer, compression=self._format.compression, write_page_checksum=True
        )
        return bytes(buffer.getvalue())
