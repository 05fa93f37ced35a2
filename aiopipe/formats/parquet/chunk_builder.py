"""Conversion of a chunk of buffered records to an Arrow table, column by column where possible.

`build_table` defines the result: whatever the columnar conversion rejects is passed to it as rows.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from aiopipe.elements.structure import get_types, map_leaves
from aiopipe.formats.block_columns import NumberArray
from aiopipe.formats.parquet.arrow_values import import_arrow
from aiopipe.formats.parquet.extension_types import is_encoded
from aiopipe.formats.parquet.row_copy import SMALL_TYPES, copy_value
from aiopipe.formats.parquet.row_packing import ListColumns, unpack_columns
from aiopipe.formats.parquet.table_builder import (
    build_exact_array,
    build_table,
    check_schema_readable,
    convert_table,
)

_REFERENCE_BYTES = 8
_SMALL_VALUE_BYTES = 60


@dataclass(frozen=True, slots=True)
class ColumnChunk:
    """Consecutive rows as a dict of lists, `NumberArray`, `ListColumns` and such dicts."""

    columns: dict[str, Any]
    row_count: int


def copy_columns(columns: dict[str, Any], row_count: int) -> tuple[list[Any], int]:
    """Return a record for each row of `columns`, all one `ColumnChunk`, and their size in bytes."""
    size = _REFERENCE_BYTES * row_count

    def copy_column(column: Any) -> Any:
        nonlocal size
        if type(column) is NumberArray:
            size += column.array.nbytes
            return column
        size += _SMALL_VALUE_BYTES * row_count
        value_types = get_types(column)
        if value_types == {str}:
            size += sum(map(len, column))
        elif not value_types <= SMALL_TYPES:
            column, sizes = map(list, zip(*map(copy_value, column), strict=True))
            size += sum(sizes)
        return column

    chunk = ColumnChunk(map_leaves(copy_column, columns), row_count)
    return [chunk] * row_count, size


def build_chunk_table(records: list[Any], schema: Any, *, widen: bool, row_offset: int) -> Any:
    """Return `build_table` of the rows that `RowPacker` and `copy_columns` made into `records`."""
    runs = list(_iter_runs(records))
    if ColumnChunk in map(type, runs):
        with contextlib.suppress(TypeError, ValueError):
            return _build_from_runs(runs, schema, widen)
    rows: list[Any] = []
    for run in runs:
        rows += run if type(run) is list else _iter_values(run.columns)
    return build_table(rows, schema, widen=widen, row_offset=row_offset)


def _iter_runs(records: list[Any]) -> Iterator[Any]:
    """Yield lists of dicts, and a `ColumnChunk` for each block and each run of one layout."""
    for record_type, group in itertools.groupby(records, type):
        run = list(group)
        if record_type is dict:
            yield run
        elif record_type is tuple:  # A row that changes the layout is a dict, which ends the run.
            yield ColumnChunk(unpack_columns(run), len(run))
        else:
            index = 0
            while index < len(run):
                yield run[index]
                index += run[index].row_count


def _iter_values(column: Any) -> Iterator[Any]:
    """Iterate over the value that each row has in `column`."""
    if type(column) is dict:
        rows = zip(*map(_iter_values, column.values()), strict=True)
        return (dict(zip(column, row, strict=True)) for row in rows)
    if type(column) is ListColumns:
        items = _iter_values(column.items)
        return (list(itertools.islice(items, length)) for length in column.lengths)
    return iter(column.to_list() if type(column) is NumberArray else column)


def _build_from_runs(runs: list[Any], schema: Any, widen: bool) -> Any:
    pa = import_arrow()
    tables = []
    for run in runs:
        if type(run) is list:
            table = build_table(run, schema, widen=widen, row_offset=0)
        else:
            fields, arrays = _build_fields(run.columns, run.row_count, schema, widen)
            table = pa.Table.from_arrays(arrays, schema=pa.schema(fields, schema.metadata))
            if table.schema != schema:
                check_schema_readable(table.schema)
        schema = table.schema
        tables.append(table)
    return pa.concat_tables(
        table if table.schema == schema else convert_table(table, schema, 0) for table in tables
    )


def _build_fields(
    columns: dict[str, Any], row_count: int, known_fields: Any, widen: bool
) -> tuple[list[Any], list[Any]]:
    """Return the fields of a table or struct, and their arrays."""
    pa = import_arrow()
    fields = {field.name: field for field in known_fields}
    if columns.keys() - fields.keys():
        if fields or not widen:  # `build_table` limits the number of added keys.
            raise ValueError(f"the keys must be among {list(fields)}, got {list(columns)}")
        fields = {name: pa.field(name, pa.null()) for name in columns}
    arrays = []
    for name, field in fields.items():
        column = columns[name] if name in columns else [None] * row_count
        arrays.append(_build_array(column, row_count, field, widen))
    pairs = zip(fields.values(), arrays, strict=True)
    return [field.with_type(array.type) for field, array in pairs], arrays


def _build_array(column: Any, row_count: int, field: Any, widen: bool) -> Any:
    pa = import_arrow()
    data_type = field.type
    is_unknown = widen and pa.types.is_null(data_type)
    if not is_encoded(field):
        if type(column) is NumberArray:
            array = pa.array(column.array, from_pandas=False)
            if is_unknown or array.type == data_type:
                return array
        elif type(column) is dict and (is_unknown or pa.types.is_struct(data_type)):
            known_fields = () if is_unknown else data_type
            fields, arrays = _build_fields(column, row_count, known_fields, widen)
            return pa.StructArray.from_arrays(arrays, fields=fields)
        elif type(column) is ListColumns and (is_unknown or pa.types.is_list(data_type)):
            item_field = pa.field("item", pa.null()) if is_unknown else data_type.value_field
            offsets = np.cumsum([0, *column.lengths])
            if offsets[-1]:  # Lists without items determine no item type.
                items = _build_array(column.items, int(offsets[-1]), item_field, widen)
                list_type = pa.list_(item_field.with_type(items.type))
                return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, list_type)
    values = column if type(column) is list else list(_iter_values(column))
    return build_exact_array(values, field, widen)
