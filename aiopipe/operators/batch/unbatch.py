"""`unbatch`: the rows of each batch, emitted one by one or as blocks of column slices."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from aiopipe.core.block_stage import BlockResult
from aiopipe.core.cardinality import UNKNOWN, Cardinality, map_finite_cardinality
from aiopipe.core.driver import PENDING
from aiopipe.core.expanding_stage import LOADED, ExpandingStage
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Partitioning, Properties
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, dataset
from aiopipe.elements.spec import Spec
from aiopipe.elements.structure import iter_leaves, map_leaves
from aiopipe.elements.unstacking import count_rows, get_row_spec, unstack
from aiopipe.indexing.blocks import ColumnBlock
from aiopipe.operators.batch.batch import RowCounter


class Unbatch(Plan):
    name = graph_name = "Unbatch"

    input: Plan = argument(dataset)

    def cardinality(self) -> Cardinality:
        batches = self.input
        if isinstance(batches, RowCounter) and (count := batches.get_row_count()) is not None:
            return count
        specs = (leaf for _, leaf in iter_leaves(batches.element_spec()) if isinstance(leaf, Spec))
        size = next((spec.shape[0] for spec in specs if spec.shape and spec.shape[0]), None)
        if size is None:
            return 0 if batches.cardinality() == 0 else UNKNOWN
        return map_finite_cardinality(batches.cardinality(), lambda count: count * size)

    def element_spec(self) -> Any:
        return map_leaves(get_row_spec, self.input.element_spec())

    def get_properties(self) -> Properties:
        return Properties(partitioning=Partitioning.REGROUP, is_elementwise=True)

    def stage(self) -> type[Stage]:
        return UnbatchStage


class UnbatchStage(ExpandingStage):
    plan: Unbatch
    batch: Any = saved(None, key="batch")
    """The current batch. It is saved without the rows that have been emitted."""

    def start(self) -> None:
        super().start()
        try:
            self._row_count = 0 if self.batch is None else count_rows(self.batch)
        except ValueError:
            self.check_restored_state(False, "batch", "columns of one length", self.batch)
        self._remaining_count = self._row_count

    def get_state(self) -> dict[str, Any]:
        batch = self._get_remaining_rows() if self._remaining_count else None
        return {"batch": batch, **super().get_state()}

    def _get_remaining_rows(self) -> Any:
        start = self._row_count - self._remaining_count
        return map_leaves(lambda leaf: leaf[start:], self.batch) if start else self.batch

    def poll(self) -> Iterator[Any]:
        yield from self.finish_load()
        loads = self.iter_loads()
        for signal in chain([LOADED], loads) if self._remaining_count else loads:
            if signal is PENDING:
                yield PENDING
                continue
            rows = unstack(self._get_remaining_rows())
            while self._remaining_count:
                slice_size = yield from self.next_slice()
                for row in islice(rows, slice_size):
                    self._remaining_count -= 1
                    yield row

    def iter_loads(self) -> Iterator[Any]:
        self.batch = None
        for batch in self.input.poll():
            if batch is PENDING:
                yield PENDING
                continue
            try:
                self._row_count = self._remaining_count = count_rows(batch)
            except ValueError as error:
                raise self.blame(error)
            if self._row_count:
                self.batch = batch
                yield LOADED
                self.batch = None

    def read_block(self, max_count: int) -> BlockResult:
        if not self._remaining_count and (result := self.load_rows()) is not LOADED:
            return result  # type: ignore[no-any-return]
        start = self._row_count - self._remaining_count
        row_count = min(max_count, self._remaining_count)
        self._remaining_count -= row_count
        return ColumnBlock(self.batch, slice(start, start + row_count), row_count)

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(math.inf if min_count == math.inf else 1, math.inf)
