"""Blocks: consecutive elements of a stream, held without a Python object per row."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from aiopipe.elements.structure import combine_rows, get_keys, is_structure, rebuild_structure
from aiopipe.elements.unstacking import unstack
from aiopipe.indexing.index_map import Indices
from aiopipe.indexing.table import Table, join_columns


class Block:
    """One or more elements that a stage has emitted. Later reads do not change them."""

    __slots__ = ("row_count",)

    row_count: int
    has_one_position: ClassVar[bool] = False
    """Whether all elements have the position that the stage describes after the read."""

    def iter_rows(self) -> Iterator[Any]:
        """Iterate over the elements exactly as `poll` would have yielded them."""
        raise NotImplementedError

    def read_columns(self) -> Any:
        """Return the elements as one structure of columns, which the caller may keep."""
        raise NotImplementedError

    def select_rows(self, rows: slice) -> Block:
        """Return a block of the elements in the slice `rows`."""
        raise NotImplementedError

    def stack_rows(self) -> Any:
        """Return `stack` of the elements, or `None` if that requires `iter_rows`."""
        return stack_blocks([self])

    def get_block_factory(self) -> Callable[[Any, int], Block] | None:
        """Return the inverse of `read_columns`, which also takes the row count, if there is one.

        With it, a consumer can reorder the rows of several blocks without creating them.
        """
        return None


class TableBlock(Block):
    """The rows of a stackable table at `indices`. They are read on demand."""

    __slots__ = ("_indices", "_table")

    def __init__(self, table: Table, indices: Indices) -> None:
        self._table = table
        self._indices = indices
        self.row_count = len(indices)

    def iter_rows(self) -> Iterator[Any]:
        return self._table.read_rows(self._indices)

    def read_columns(self) -> Any:
        return self._table.read_columns(self._indices)

    stack_rows = read_columns

    def select_rows(self, rows: slice) -> Block:
        return TableBlock(self._table, self._indices[rows])


class ColumnBlock(Block):
    """The slice `rows` of a structure of columns, which has `row_count` rows."""

    __slots__ = ("_columns",)

    has_one_position = True  # They are parts of one input element.

    def __init__(self, columns: Any, rows: slice, row_count: int) -> None:
        is_array = type(columns) is np.ndarray  # The most common case needs no call.
        self._columns = columns[rows].copy() if is_array else _copy_slice(columns, rows)
        self.row_count = row_count

    def iter_rows(self) -> Iterator[Any]:
        return unstack(self._columns)

    def read_columns(self) -> Any:
        return self._columns

    def select_rows(self, rows: slice) -> Block:
        return ColumnBlock(self._columns, rows, len(range(self.row_count)[rows]))


def _copy_slice(columns: Any, rows: slice) -> Any:
    """Return `rows` of each column. The producer may write its next batch into the same arrays."""
    columns_type = type(columns)
    if columns_type is np.ndarray:
        return columns[rows].copy()
    if columns_type is tuple:
        return tuple([_copy_slice(column, rows) for column in columns])
    if is_structure(columns_type):
        parts = [_copy_slice(columns[key], rows) for key in get_keys(columns)]
        return rebuild_structure(columns, parts)
    if columns_type is np.memmap:
        return np.array(columns[rows])
    return columns[rows].copy() if isinstance(columns, np.ndarray) else columns[rows]


class RowBlock(Block):
    """Elements that exist as Python objects already."""

    __slots__ = ("_rows",)

    def __init__(self, rows: list[Any]) -> None:
        self._rows = rows
        self.row_count = len(rows)

    def iter_rows(self) -> Iterator[Any]:
        return iter(self._rows)

    def read_columns(self) -> Any:
        return combine_rows(self._rows, lambda column, path: list(column))

    def select_rows(self, rows: slice) -> Block:
        return RowBlock(self._rows[rows])


def stack_blocks(blocks: Sequence[Block]) -> Any:
    """Return `stack` of the elements of `blocks`, or `None` if that requires `iter_rows`."""
    try:
        return join_columns([block.read_columns() for block in blocks])
    except Exception:  # The row path raises it again, with the position of the batch.
        return None
