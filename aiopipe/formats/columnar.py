"""Lazy row views of columns, for the formats that have named columns.

A block stores its values flat, and creates dicts and lists only for the requested slice. Thousands
of live containers would trigger the garbage collector, which doubles the cost. A block read takes
the columns themselves, and creates no row.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from aiopipe.elements.lossless_cast import Array
from aiopipe.files.index.lazy_rows import LazyRows, concatenate_rows, select_rows
from aiopipe.files.reader import ColumnarRecords, Sliceable
from aiopipe.indexing.blocks import Block
from aiopipe.indexing.index_map import Indices


def check_column_names(name: str, value: Any) -> tuple[str, ...]:
    """Validate a list of distinct column names, and return it as a tuple."""
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{name} must be a list of strings, got {value!r:.100}")
    if not value or len(set(value)) < len(value):
        raise ValueError(f"{name} must be one or more different names, got {value!r:.100}")
    return tuple(map(str.__str__, value))  # Converts `StrEnum` members to plain strings.


class NumberColumn(LazyRows):
    """Python `int`, `float` or `bool` values, stored in the dtype that `stack` gives them."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, row_slice: slice) -> list[Any]:
        return self.array[row_slice].tolist()  # type: ignore[no-any-return]

    def select_rows(self, indices: Indices) -> Self:
        return type(self)(self.array[indices])

    @classmethod
    def concatenate(cls, parts: Sequence[Any]) -> Self | None:
        if len({part.array.dtype for part in parts}) > 1:
            return None
        return cls(np.concatenate([part.array for part in parts]))


def create_number_column(array: Array) -> Sliceable:
    """Return a column of the values in `array.tolist()`, which must be real numbers or booleans."""
    if array.dtype.kind == "f" and array.itemsize < 8:
        with np.errstate(invalid="ignore"):  # The cast of a signaling NaN would warn.
            array = array.astype(np.float64)
    elif array.dtype == np.uint64 and array.max(initial=0) > np.iinfo(np.int64).max:
        return array.tolist()  # type: ignore[no-any-return]
    elif array.dtype.kind in "iu":
        array = array.astype(np.int64, copy=False)
    return NumberColumn(array)


class ColumnarRows(LazyRows, ColumnarRecords):
    """Columns of equal length. A slice is a list of dicts, one for each row."""

    def __init__(self, names: list[str], columns: Sequence[Sliceable], row_count: int) -> None:
        if len(set(names)) < len(names):
            raise ValueError(f"field names must be distinct, got {names}")
        self._names = names
        self._columns = columns
        self._row_count = row_count
        self.is_numeric = all(type(column) is NumberColumn for column in columns)

    def __len__(self) -> int:
        return self._row_count

    def __getitem__(self, row_slice: slice) -> list[Any]:
        # Filling copies of one dict by column is faster than `dict(zip(...))`.
        template = dict.fromkeys(self._names)
        rows = [template.copy() for _ in range(self._row_count)[row_slice]]
        for name, column in zip(self._names, self._columns, strict=True):
            for row, value in zip(rows, column[row_slice], strict=True):
                row[name] = value
        return rows

    def select_rows(self, indices: Indices) -> Self:
        columns = [select_rows(column, indices) for column in self._columns]
        return type(self)(self._names, columns, len(indices))

    @classmethod
    def concatenate(cls, parts: Sequence[Any]) -> Self | None:
        names = parts[0]._names
        if any(part._names != names for part in parts):
            return None
        column_parts = zip(*(part._columns for part in parts), strict=True)
        return cls(names, list(map(concatenate_rows, column_parts)), sum(map(len, parts)))

    def create_block(self, rows: range | Indices) -> Block:
        if isinstance(rows, range):
            return _ColumnarBlock(self, rows)
        return _ColumnarBlock(self.select_rows(rows), range(len(rows)))

    def read_columns(self, row_slice: slice) -> dict[str, Any]:
        """Return a new array for each numeric column, a dict for a struct, and else a list."""
        columns: dict[str, Any] = {}
        for name, column in zip(self._names, self._columns, strict=True):
            if type(column) is NumberColumn:
                columns[name] = column.array[row_slice].copy()
            elif type(column) is ColumnarRows:
                columns[name] = column.read_columns(row_slice)
            else:
                columns[name] = column[row_slice]
        return columns

    @classmethod
    def from_columns(cls, columns: dict[str, Any], row_count: int) -> Self:
        """The inverse of `read_columns`."""

        def wrap_column(column: Any) -> Any:
            if type(column) is dict:
                return cls.from_columns(column, row_count)
            return NumberColumn(column) if type(column) is np.ndarray else column

        return cls(list(columns), list(map(wrap_column, columns.values())), row_count)


class _ColumnarBlock(Block):
    """The dicts at `rows` of `records`. Their numbers are Python's, and not numpy scalars."""

    __slots__ = ("_records", "_rows", "_slice")

    def __init__(self, records: ColumnarRows, rows: range) -> None:
        self._records = records
        self._rows = rows
        self._slice = slice(rows.start, rows.stop, rows.step)
        self.row_count = len(rows)

    def iter_rows(self) -> Iterator[Any]:
        return iter(self._records[self._slice])

    def read_columns(self) -> Any:
        return self._records.read_columns(self._slice)

    def select_rows(self, rows: slice) -> Block:
        return _ColumnarBlock(self._records, self._rows[rows])

    def stack_rows(self) -> Any:
        return self.read_columns() if self._records.is_numeric else super().stack_rows()

    def get_block_factory(self) -> Callable[[Any, int], Block]:
        return _create_block


def _create_block(columns: dict[str, Any], row_count: int) -> Block:
    return _ColumnarBlock(ColumnarRows.from_columns(columns, row_count), range(row_count))


class ListColumn:
    """A column of lists, stored as flat items. List `n` starts at `offsets[n]`."""

    def __init__(self, items: list[Any], offsets: list[int]) -> None:
        self._items = items
        self._starts = offsets[:-1]
        self._ends = offsets[1:]

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, row_slice: slice) -> list[Any]:
        items = self._items
        offsets = zip(self._starts[row_slice], self._ends[row_slice], strict=True)
        return [items[start:end] for start, end in offsets]
