"""`from_dataframe`: the rows of a pandas, polars or Arrow table as dicts."""

import collections
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiopipe.core.block_stage import BlockResult, TableStage
from aiopipe.core.driver import END
from aiopipe.core.plan import AccessLevel, Plan, StageFactory
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument
from aiopipe.elements.checksum import compute_checksum
from aiopipe.elements.fingerprint import get_sample_indices
from aiopipe.elements.isolation import copy_element
from aiopipe.files.reader import Sliceable
from aiopipe.formats.columnar import ColumnarRows, create_number_column
from aiopipe.formats.parquet.arrow_values import convert_field
from aiopipe.indexing.index_map import Indices
from aiopipe.indexing.table import Table
from aiopipe.sources.appended_rows import APPENDED_ROWS_RULES, Appendable

_CHUNK_ROW_COUNT = 512  # Each read has a fixed cost per column, so rows are converted in chunks.
_MAX_SLICE_SIZE = 128  # A poll that is abandoned discards the rest of its rows.
_CHECKSUM_ROW_COUNT = 4096
_MAX_CHECKSUM_CELL_COUNT = (256 << 20) // 8
_POLARS_NUMBER_TYPES = frozenset(
    {"Boolean", "Float32", "Float64"}
    | {f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)}
)


type _ColumnReader = Callable[[Indices], Sliceable]


class _Column(NamedTuple):
    name: Any
    read_values: _ColumnReader


def _is_instance(value: Any, module: str, *class_names: str) -> bool:
    library = sys.modules.get(module)
    return library is not None and isinstance(
        value, tuple(getattr(library, name) for name in class_names)
    )


def _check_frame(name: str, frame: Any) -> Any:
    """Return a shallow copy, so that a later assignment to the frame does not affect the rows."""
    if _is_instance(frame, "pandas", "DataFrame"):
        # A named index holds data, such as the keys of a `groupby`.
        levels = [
            level for level in frame.index.names if level is not None and level not in frame.columns
        ]
        frame = frame.reset_index(levels) if levels else frame.copy(deep=False)
        column_names = list(frame.columns)
    elif _is_instance(frame, "polars", "DataFrame"):
        return frame.clone()
    elif _is_instance(frame, "pyarrow", "Table", "RecordBatch"):
        column_names = frame.column_names
    else:
        hint = "; call its collect()" if _is_instance(frame, "polars", "LazyFrame") else ""
        raise TypeError(
            f"{name} must be a pandas or polars DataFrame, or an Arrow Table or RecordBatch, "
            f"got a value of type {type(frame).__name__}{hint}"
        )
    if duplicates := [key for key, count in collections.Counter(column_names).items() if count > 1]:
        raise ValueError(f"{name} must have distinct column names, got {duplicates[0]!r} twice")
    return frame


def _create_columns(frame: Any) -> list[_Column]:
    if _is_instance(frame, "pandas", "DataFrame"):
        return [_Column(name, _create_pandas_reader(series)) for name, series in frame.items()]
    if _is_instance(frame, "polars", "DataFrame"):
        return [_Column(series.name, functools.partial(_read_polars, series)) for series in frame]
    return [
        _Column(field.name, _create_arrow_reader(column, field))
        for field, column in zip(frame.schema, frame.columns, strict=True)
    ]


def _create_pandas_reader(series: Any) -> _ColumnReader:
    is_missing = series.isna().to_numpy()
    has_objects = series.dtype == object
    is_numpy = isinstance(series.dtype, np.dtype) and series.dtype.kind not in "mM"
    array = series.to_numpy() if is_numpy else series.array
    has_numbers = is_numpy and array.dtype.kind in "biuf" and array.dtype.itemsize <= 8

    def read_values(indices: Indices) -> Sliceable:
        missing_positions = np.flatnonzero(is_missing[indices]).tolist()
        if has_numbers and array.dtype.isnative and not missing_positions:
            return create_number_column(array[indices])
        values: list[Any] = array[indices].tolist()
        for position in missing_positions:
            values[position] = None
        return list(map(copy_element, values)) if has_objects else values

    return read_values


def _read_polars(series: Any, indices: Indices) -> Sliceable:
    values = series.gather(indices)
    if str(values.dtype) in _POLARS_NUMBER_TYPES and not values.null_count():
        return create_number_column(values.to_numpy())
    if getattr(values.dtype, "time_unit", None) != "ns":
        return list(values.to_list())
    # As for Arrow, these are numpy scalars, since `datetime` would truncate them.
    return [None if np.isnat(value) else value for value in values.to_numpy()]


def _create_arrow_reader(column: Any, field: Any) -> _ColumnReader:
    chunks = getattr(column, "chunks", [column])
    offsets = np.cumsum([0, *map(len, chunks)])

    def read_chunk(chunk_index: int, indices: Indices) -> Sliceable:
        return convert_field(chunks[chunk_index].take(indices - offsets[chunk_index]), field)

    def read_values(indices: Indices) -> Sliceable:
        # `ChunkedArray.take` would concatenate all the chunks for each call.
        chunk_indices = offsets.searchsorted(indices, "right") - 1
        if len(indices) and chunk_indices.min() == chunk_indices.max():
            return read_chunk(chunk_indices.item(0), indices)
        values: list[Any] = [None] * len(indices)
        for chunk_index in np.unique(chunk_indices).tolist():
            positions = np.flatnonzero(chunk_indices == chunk_index)
            chunk_values = read_chunk(chunk_index, indices[positions])[:]
            for position, value in zip(positions.tolist(), chunk_values, strict=True):
                values[position] = value
        return values

    return read_values


class FromDataFrame(Plan, Appendable):
    name = graph_name = "FromDataFrame"
    method = "from_dataframe"
    change_rules = APPENDED_ROWS_RULES

    frame: Any = argument(_check_frame)

    def cardinality(self) -> int:
        return len(self.frame)

    def get_label(self) -> str:
        return f"from_dataframe(<{type(self.frame).__name__} of {len(self.frame)} rows>)"

    __repr__ = get_label

    @functools.cached_property
    def _checksum(self) -> int:
        """The checksum of all values, or of evenly spaced chunks of a larger table."""
        columns = sorted(_create_columns(self.frame), key=lambda column: str(column.name))
        row_count = len(self.frame)
        starts = range(0, row_count, _CHECKSUM_ROW_COUNT)
        max_chunk_count = _MAX_CHECKSUM_CELL_COUNT // (_CHECKSUM_ROW_COUNT * max(1, len(columns)))
        checksums = [compute_checksum([column.name for column in columns])]
        for chunk_index in get_sample_indices(len(starts), max(2, max_chunk_count)):
            start = starts[chunk_index]
            indices = np.arange(start, min(start + _CHECKSUM_ROW_COUNT, row_count))
            checksums += [compute_checksum(column.read_values(indices)[:]) for column in columns]
        return compute_checksum(checksums)

    def get_fingerprint(self) -> dict[str, Any]:
        return {"length": len(self.frame), "content": f"{self._checksum:x}"}

    def truncate_rows(self, length: int) -> Plan:
        is_pandas = _is_instance(self.frame, "pandas", "DataFrame")
        return FromDataFrame(self.frame.iloc[:length] if is_pandas else self.frame[:length])

    def get_access_level(self) -> AccessLevel:
        return AccessLevel.STORED

    def create_table(self, config: StageConfig) -> Table:
        return DataFrameTable(self.frame)

    def stage(self) -> StageFactory:
        return DataFrameStage


class DataFrameTable(Table):
    def __init__(self, frame: Any) -> None:
        self._columns = _create_columns(frame)
        self._names = [column.name for column in self._columns]
        self.has_columns = bool(self._columns)

    def read_records(self, indices: Indices) -> ColumnarRows:
        indices = np.asarray(indices, np.intp)
        columns = [column.read_values(indices) for column in self._columns]
        return ColumnarRows(self._names, columns, len(indices))

    def read_rows(self, indices: Indices) -> Iterator[Any]:
        return iter(self.read_records(indices)[:])


class DataFrameStage(TableStage):
    """Converts a chunk of rows at a time, from which it serves both polls and block reads."""

    table: DataFrameTable
    _chunk: ColumnarRows

    def start(self) -> None:
        self._next_positions: Sequence[int] = ()
        """The position after each row of the chunk."""
        self._chunk_offset = 0

    def _load_rows(self, min_count: int = 0) -> int:
        """Return the number of unread rows in the chunk. It is 0 only at the end."""
        if self._chunk_offset == len(self._next_positions):
            row_count = max(min_count, _CHUNK_ROW_COUNT)
            next_positions, indices = self.index_map.read_indices(self.position, row_count)
            if next_positions:
                self._chunk = self.table.read_records(indices)
                self._next_positions = next_positions
                self._chunk_offset = 0
        return len(self._next_positions) - self._chunk_offset

    def poll(self) -> Iterator[Any]:
        while self._load_rows():
            slice_size = yield from self.next_slice()
            start = self._chunk_offset
            row_slice = slice(start, start + min(slice_size, _MAX_SLICE_SIZE))
            rows = zip(self._next_positions[row_slice], self._chunk[row_slice], strict=True)
            for self.position, row in rows:
                self._chunk_offset += 1
                yield row

    def creates_columns(self) -> bool:
        return True

    def can_read_blocks(self) -> bool:
        return self.table.has_columns

    def read_block(self, max_count: int) -> BlockResult:
        row_count = min(max_count, self._load_rows(max_count))
        if not row_count:
            return END  # type: ignore[no-any-return]
        rows = range(self._chunk_offset, self._chunk_offset + row_count)
        self._chunk_offset = rows.stop
        self.position = self._next_positions[rows[-1]]
        return self._chunk.create_block(rows)
