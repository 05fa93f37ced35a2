"""A buffer of elements that keeps those from columnar blocks in arrays, for `shuffle`."""

import datetime
import decimal
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from aiopipe.checkpoint.buffer_snapshot import BufferSnapshot, SnapshotGroup
from aiopipe.elements.lossless_cast import Array
from aiopipe.elements.structure import SCALAR_TYPES, get_types, map_leaves
from aiopipe.indexing.blocks import Block, RowBlock
from aiopipe.indexing.index_map import Indices

_IMMUTABLE_TYPES = SCALAR_TYPES | {
    datetime.date,
    datetime.datetime,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    np.datetime64,
    np.timedelta64,
}
"""The values that a list column may have. A snapshot shares them with the consumer."""


class ColumnBuffer(Collection[Any]):
    """A sequence of slots. Each holds its element either as an object or in the column arrays.

    Args:
        rows: The elements that are objects, with `None` in each columnar slot. The owner may change
            this list directly while `columnar_count` is zero.
    """

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows
        self.snapshots = SnapshotGroup()
        self.columnar_count = 0
        self._is_columnar = np.zeros(0, bool)
        """It has the length of each of `_arrays`, which may be less or more than that of `rows`."""
        self._arrays: list[Array] = []
        self._layout: Any = None
        """The structure of the columns, with the description of each array at its leaf."""
        self._create_block: Callable[[Any, int], Block] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        if not self.columnar_count:
            return iter(self.rows)
        return iter(self.fill_rows(self.rows[:], np.arange(len(self.rows))))

    def __contains__(self, element: object) -> bool:
        return element in iter(self)

    def append_block(self, block: Block) -> None:
        start = len(self.rows)
        stop = start + block.row_count
        arrays = self._convert_columns(block)
        self._reserve_slots(stop)
        if arrays is None:
            self.rows += block.iter_rows()
            return
        for destination, array in zip(self._arrays, arrays, strict=True):
            destination[start:stop] = array
        self._is_columnar[start:stop] = True
        self.columnar_count += block.row_count
        self.rows += [None] * block.row_count

    def remove_slots(
        self, slots: Indices, move_sources: Indices, move_destinations: Indices
    ) -> Block:
        """Remove and return the elements at `slots`, which shortens the buffer by their count.

        The other elements past the new length must be at `move_sources`. They move to the freed
        slots at `move_destinations`.
        """
        rows = self.rows
        length = len(rows) - len(slots)
        self._reserve_slots(len(rows))
        is_columnar = self._is_columnar
        columnar_count = int(np.count_nonzero(is_columnar[slots]))
        if self.snapshots:
            for slot in (*slots.tolist(), *move_sources.tolist()):
                self.snapshots.preserve_value(slot)
        if columnar_count == len(slots):
            block = self._read_columnar_slots(slots)
        else:
            block = RowBlock(self.fill_rows([rows[slot] for slot in slots.tolist()], slots))
        if self.columnar_count < len(rows):
            moves = zip(move_sources.tolist(), move_destinations.tolist(), strict=True)
            for source, destination in moves:
                rows[destination] = rows[source]
        for array in (is_columnar, *self._arrays):
            array[move_destinations] = array.take(move_sources, 0)
        is_columnar[length : len(rows)] = False
        self.columnar_count -= columnar_count
        del rows[length:]
        return block

    def fill_rows(self, rows: list[Any], slots: Indices) -> list[Any]:
        """Put the element of each columnar slot among `slots` into `rows`, and return `rows`."""
        indices = np.flatnonzero(self._is_columnar[slots])
        if len(indices):
            elements = self._read_columnar_slots(slots[indices]).iter_rows()
            for index, element in zip(indices.tolist(), elements, strict=True):
                rows[index] = element
        return rows

    def convert_to_rows(self, start: int, stop: int) -> None:
        """Make objects of the elements in the slots from `start` to `stop`."""
        slots = np.arange(start, min(stop, len(self.rows)))
        self.rows[start:stop] = self.fill_rows(self.rows[start:stop], slots)
        self.columnar_count -= int(np.count_nonzero(self._is_columnar[slots]))
        self._is_columnar[slots] = False

    def create_snapshot(self) -> BufferSnapshot:
        """Return a snapshot whose columnar elements are created by the thread that encodes it."""
        if not self.columnar_count:
            buffer_snapshot = BufferSnapshot(self.rows)
        else:
            columns = ColumnBuffer([])
            columns._is_columnar = self._is_columnar.copy()
            columns._arrays = [array[: len(self.rows)].copy() for array in self._arrays]
            columns._layout = self._layout
            columns._create_block = self._create_block
            buffer_snapshot = _ColumnSnapshot(self.rows, columns)
        self.snapshots.add_snapshot(buffer_snapshot)
        return buffer_snapshot

    def _read_columnar_slots(self, slots: Indices) -> Block:
        assert self._create_block
        arrays = (array.take(slots, 0) for array in self._arrays)
        columns = (array.tolist() if array.dtype == object else array for array in arrays)
        return self._create_block(map_leaves(lambda _: next(columns), self._layout), len(slots))

    def _convert_columns(self, block: Block) -> list[Array] | None:
        """Return an array for each of `_arrays`, or `None` if `block` must be stored as objects."""
        create_block = block.get_block_factory()
        if create_block is None:
            return None
        arrays: list[Array | None] = []

        def convert_column(column: Any) -> str | None:
            if type(column) is list and get_types(column) <= _IMMUTABLE_TYPES:
                column = np.fromiter(column, object, len(column))
            elif type(column) is not np.ndarray or column.dtype.hasobject:
                arrays.append(None)
                return None
            arrays.append(column)
            return f"{column.dtype.str}{column.shape[1:]}"

        layout = map_leaves(convert_column, block.read_columns())
        columns = [array for array in arrays if array is not None]
        if len(columns) < len(arrays):
            return None
        # Equal dicts can differ in the order of their keys.
        if create_block != self._create_block or repr(layout) != repr(self._layout):
            if self.columnar_count:
                return None
            self._create_block = create_block
            self._layout = layout
            self._arrays = [_resize_array(array[:0], len(self._is_columnar)) for array in columns]
        return columns

    def _reserve_slots(self, slot_count: int) -> None:
        if slot_count > len(self._is_columnar):
            capacity = slot_count + slot_count // 2
            self._is_columnar = _resize_array(self._is_columnar, capacity)
            self._arrays = [_resize_array(array, capacity) for array in self._arrays]


def _resize_array(array: Array, length: int) -> Array:
    resized = np.zeros((length, *array.shape[1:]), array.dtype)
    resized[: len(array)] = array
    return resized


class _ColumnSnapshot(BufferSnapshot):
    def __init__(self, rows: list[Any], columns: ColumnBuffer) -> None:
        super().__init__(rows)
        self._columns = columns

    def encode_chunk(self, values: list[Any]) -> bytes:
        slots = np.arange(self._active_indices.start, self._active_indices.stop)
        return super().encode_chunk(self._columns.fill_rows(values, slots))
