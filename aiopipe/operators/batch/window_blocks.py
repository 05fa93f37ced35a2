"""Sliding windows over blocks of numbers, which are gathered without a Python object per row."""

import copy
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from aiopipe.elements.isolation import copy_elements
from aiopipe.elements.lossless_cast import Array
from aiopipe.elements.stacking import stack, stack_column
from aiopipe.elements.structure import get_keys, get_types, is_named_tuple, map_leaves
from aiopipe.elements.unstacking import unstack
from aiopipe.indexing.blocks import Block
from aiopipe.indexing.table import is_numeric_array

if TYPE_CHECKING:
    from aiopipe.operators.batch.window import SlidingWindow

_MAX_GATHERED_ROWS = 1 << 20  # Bounds the memory and the duration of one block read.
_NUMBER_DTYPES: dict[type, np.dtype[Any]] = {
    **{np.dtype(code).type: np.dtype(code) for code in "?bhilqBHILQefdFD"},
    **{number_type: np.dtype(number_type) for number_type in (bool, int, float, complex)},
}


class WindowBlockBuffer:
    """The inputs of the open windows, as blocks that have one numeric layout.

    The step of `plan` must not exceed its span.
    """

    def __init__(self, plan: SlidingWindow) -> None:
        self._plan = plan
        self._span = plan.span
        self._step = plan.step
        self.row_count = 0
        """The number of rows from the start of the next window."""
        self._blocks: list[Block] = []
        self._offset = 0
        """The start of the next window in the first block."""
        self._arrays: list[Array] = []
        """The leaves of one chunk of those rows after another."""
        self._leaf_count = 0
        self._layout: Any = None
        self._template: Any = None

    def count_required_rows(self, window_count: int) -> int:
        """Return the `row_count` at which `window_count` windows, or the most allowed, are full."""
        return self._span + min(window_count - 1, _MAX_GATHERED_ROWS // self._step) * self._step

    def has_full_window(self) -> bool:
        return self.row_count >= self._span

    def add_block(self, block: Block) -> bool:
        """Append `block`. If the result is false, only `get_rows` may be called afterwards."""
        self._blocks.append(block)
        self.row_count += block.row_count
        try:
            columns = block.read_columns()
            if type(columns) is np.ndarray and (columns.dtype, columns.shape[1:]) == self._layout:
                self._arrays.append(columns)  # The most common case, without a call.
                return True
            layout = _collect_arrays(columns, self._arrays)
        except TypeError, ValueError, OverflowError:
            return False
        if self._layout is None:
            self._layout = layout
            self._template = map_leaves(lambda leaf: None, columns)
            self._leaf_count = len(self._arrays)
        return bool(layout == self._layout and self._leaf_count)

    def has_layout(self) -> bool:
        """Return whether the first block was numeric."""
        return bool(self._leaf_count)

    def get_rows(self) -> list[Any]:
        return _read_rows(self._blocks, self._offset, self.row_count)

    def pop_windows(self) -> WindowBlock:
        """Return all full windows, of which there must be one, and advance past them."""
        leaf_count = self._leaf_count
        arrays = [np.concatenate(self._arrays[index::leaf_count]) for index in range(leaf_count)]
        window_count = (self.row_count - self._span) // self._step + 1
        consumed_count = window_count * self._step
        blocks = self._blocks
        starts = range(0, consumed_count, self._step)
        windows = WindowBlock(self._plan, self._template, arrays, starts, blocks, self._offset)
        self._arrays = [array[consumed_count:] for array in arrays]
        self.row_count -= consumed_count
        first_index = len(blocks)
        retained_count = 0
        while retained_count < self.row_count:
            first_index -= 1
            retained_count += blocks[first_index].row_count
        self._blocks = blocks[first_index:]
        self._offset = retained_count - self.row_count
        return windows


class WindowBlock(Block):
    """The full windows at `starts` in `arrays`, which hold the rows of `blocks` from `offset`."""

    __slots__ = ("_arrays", "_blocks", "_offset", "_plan", "_starts", "_template")

    def __init__(
        self,
        plan: SlidingWindow,
        template: Any,
        arrays: list[Array],
        starts: range,
        blocks: list[Block],
        offset: int,
    ) -> None:
        self._plan = plan
        self._template = template
        self._arrays = arrays
        self._starts = starts
        self._blocks = blocks
        self._offset = offset
        self.row_count = len(starts)

    def iter_rows(self) -> Iterator[Any]:
        plan = self._plan
        if plan.collate is stack or not self.row_count:
            return unstack(self.read_columns())
        first = min(self._starts)
        span = plan.span
        rows = _read_rows(self._blocks, self._offset + first, max(self._starts) - first + span)
        windows = (
            rows[start - first : start - first + span : plan.stride] for start in self._starts
        )
        return map(plan.collate, map(copy_elements, windows))

    def read_columns(self) -> Any:
        if self._template is None:
            return self._gather_windows(self._arrays[0])
        leaves = map(self._gather_windows, self._arrays)
        return map_leaves(lambda leaf: next(leaves), self._template)

    stack_rows = read_columns

    def _gather_windows(self, array: Array) -> Array:
        shape = (self.row_count, self._plan.size, *array.shape[1:])
        if not (array.size and self.row_count):
            return np.empty(shape, array.dtype)
        if array.ndim > 1:
            array = np.ascontiguousarray(array)
        row_bytes = array.nbytes // len(array)
        starts = self._starts
        strides = (starts.step * row_bytes, self._plan.stride * row_bytes, *array.strides[1:])
        # `sliding_window_view` takes longer than copying a typical batch.
        return np.ndarray(shape, array.dtype, array, starts.start * row_bytes, strides).copy()

    def select_rows(self, rows: slice) -> Block:
        selection = copy.copy(self)
        selection._starts = self._starts[rows]
        selection.row_count = len(selection._starts)
        return selection


def _read_rows(blocks: list[Block], start: int, row_count: int) -> list[Any]:
    """Return `row_count` rows of consecutive `blocks`, from index `start`."""
    rows: list[Any] = []
    for block in blocks:
        if start < block.row_count and len(rows) < row_count:
            tail = block.select_rows(slice(start, None)) if start else block
            rows += itertools.islice(tail.iter_rows(), row_count - len(rows))
        start = max(0, start - block.row_count)
    return rows


def _collect_arrays(columns: Any, arrays: list[Array]) -> Any:
    """Append each column to `arrays`, and return a value that is equal for equal layouts.

    It raises `TypeError` or `OverflowError` unless `stack` gives any rows of a column one numeric
    dtype and shape.
    """
    columns_type = type(columns)
    if columns_type is list:
        columns = _convert_list(columns)
    if is_numeric_array(columns):
        arrays.append(columns)
        return columns.dtype, columns.shape[1:]
    if columns_type is tuple or columns_type is dict or is_named_tuple(columns_type):
        parts = [(key, _collect_arrays(columns[key], arrays)) for key in get_keys(columns)]
        return [columns_type, parts]
    raise TypeError(f"a column must be a numeric array, got {columns_type.__name__}")


def _convert_list(values: list[Any]) -> Any:
    value_type, *other_types = get_types(values)
    if other_types:
        return values
    if value_type in _NUMBER_DTYPES:
        return np.fromiter(values, _NUMBER_DTYPES[value_type], len(values))
    if value_type in (np.ndarray, np.datetime64, np.timedelta64):
        is_uniform = len({(value.dtype, value.shape) for value in values}) == 1
        return stack_column(values, "element") if is_uniform else values
    return values
