"""Windows and batches of stored data, which are read by index and need no buffer."""

import itertools
from collections.abc import Iterator
from typing import Any

from aiopipe.core.block_stage import BlockResult, TableStage
from aiopipe.core.call import Call
from aiopipe.elements.stacking import as_windows, stack
from aiopipe.indexing.index_map import Affine, Indices, make_index_range
from aiopipe.indexing.table import Table


class WindowTable(Table):
    """Windows of `size` rows, `stride` apart, that start at every `step` rows of a table.

    It is stackable if it can do the work of `collate` itself, and only then supports `read_rows`.
    """

    def __init__(self, table: Table, plan: Any) -> None:
        self._table = table
        self._input_length = plan.input.get_known_length()
        self._size, self._step, self._stride = plan.shape
        self._are_all_full = plan.drop_remainder or self._input_length is None
        self._get_starts = Affine(0, self._step)
        self._span = (self._size - 1) * self._stride + 1
        self._read_collated = table.read_columns if plan.collate is stack else table.read_window
        self.is_stackable = table.is_numeric and (
            plan.collate is stack or plan.collate is as_windows
        )

    def _iter_input_indices(self, indices: Indices) -> Iterator[Indices]:
        for index in indices.tolist():
            start = index * self._step
            stop = start + self._span
            if self._input_length is not None:
                stop = min(stop, self._input_length)
            yield make_index_range(start, stop, self._stride)

    def read_lists(self, indices: Indices) -> Iterator[list[Any]]:
        """Iterate over the windows at `indices`, each as the argument of `collate`."""
        return map(list, map(self._table.read_rows, self._iter_input_indices(indices)))

    def read_rows(self, indices: Indices) -> Iterator[Any]:
        return map(self._read_collated, self._iter_input_indices(indices))

    def count_stackable(self, indices: Indices) -> int:
        if self._are_all_full:
            return len(indices)
        is_short = indices > (self._input_length - self._span) // self._step
        first_short = int(is_short.argmax())
        return first_short if is_short[first_short] else len(indices)

    def read_columns(self, indices: Indices) -> Any:
        starts = indices if self._step == 1 else self._get_starts(indices)
        return self._table.read_windows(starts, self._size, self._stride)


class TableWindowStage(TableStage):
    """Its plan has `input`, `collate`, `drop_remainder` and `shape`: size, step and stride."""

    table: WindowTable
    is_passive = False  # `collate` may be async.

    def create_table(self) -> WindowTable:
        (input_table,) = self.plan.create_input_tables(self.config)
        return WindowTable(input_table, self.plan)

    def start(self) -> None:
        self.collate = Call(self, self.plan.collate)

    def poll(self) -> Iterator[Any]:
        if self.table.is_stackable:
            # A checkpoint that was saved with another collate can hold an unfinished call.
            return itertools.chain(self.collate.over(()), super().poll())
        return self.collate.over(self.iter_remaining(self.table.read_lists))

    def read_block(self, max_count: int) -> BlockResult:
        return None if self.collate.pending_args else super().read_block(max_count)
