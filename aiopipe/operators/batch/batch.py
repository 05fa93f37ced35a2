"""`batch`: groups of consecutive elements, collated from rows or stacked from blocks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aiopipe.core.block_stage import BlockStage, supports_block_reads
from aiopipe.core.call import Call
from aiopipe.core.cardinality import Cardinality, map_finite_cardinality
from aiopipe.core.change_rules import NO_EFFECT, ChangeRules, Effect, SavedOperator
from aiopipe.core.driver import END, PENDING
from aiopipe.core.fusion import final_fusible_step
from aiopipe.core.plan import AccessLevel, Plan, StageFactory, if_selected
from aiopipe.core.properties import Partitioning, Properties
from aiopipe.core.stage import Stage, saved
from aiopipe.core.state_transfer import BufferTransfer
from aiopipe.core.validators import argument, boolean, dataset, positive
from aiopipe.elements.stacking import get_collated_spec, stack
from aiopipe.indexing.blocks import Block, stack_blocks
from aiopipe.operators.batch.pad import check_collate
from aiopipe.operators.batch.window_table import TableWindowStage


class BatchRules(ChangeRules):
    def adapt_state(self, operator: SavedOperator) -> Effect:
        if not operator.has_other_identity:
            return NO_EFFECT
        if operator.is_selected:
            raise operator.create_error("is read by batch index, so its size cannot change")
        return Effect(shifts_indices=True)

    def can_continue(self, operator: SavedOperator) -> bool:
        return not (operator.is_selected or operator.plan.drop_remainder)


class RowCounter:
    """The opt-in protocol of an operator that knows the total number of rows in its batches."""

    def get_row_count(self) -> Cardinality | None:
        """Return that number, or `None` if only the element spec can determine it."""
        raise NotImplementedError


class Batch(Plan, RowCounter):
    name = graph_name = "Batch"
    change_rules = BatchRules(changeable_keys=("size",))

    input: Plan = argument(dataset)
    size: int = argument(positive)
    drop_remainder: bool = argument(boolean, default=False)
    collate: Callable[[list[Any]], Any] = argument(check_collate, default=stack)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, 1

    def cardinality(self) -> Cardinality:
        round_up = 0 if self.drop_remainder else self.size - 1
        return map_finite_cardinality(
            self.input.cardinality(), lambda count: (count + round_up) // self.size
        )

    def get_row_count(self) -> Cardinality | None:
        if self.collate not in (stack, list):
            return None
        multiple = self.size if self.drop_remainder else 1
        return map_finite_cardinality(
            self.input.cardinality(), lambda count: count - count % multiple
        )

    def element_spec(self) -> Any:
        row_count = self.size if self.drop_remainder else None
        return get_collated_spec(self.collate, self.input.element_spec(), row_count)

    def get_access_level(self) -> AccessLevel:
        return (
            AccessLevel.INDEXED
            if self.input.get_access_level() is AccessLevel.STORED
            else AccessLevel.NONE
        )

    def get_properties(self) -> Properties:
        return Properties(
            partitioning=Partitioning.BY_BATCH,
            batch_size=self.size,
            is_positional=True,
            state_transfer=BufferTransfer("buffer", call_key="call", is_call_batched=True),
        )

    def stage(self) -> StageFactory:
        return if_selected(TableWindowStage, BatchStage)


class BatchStage(Stage):
    plan: Batch
    buffer: list[Any] = saved([], key="buffer")
    """The first rows of the next batch. After resharding it can hold more than one batch."""

    def start(self) -> None:
        self.collate = Call(self, self.plan.collate)
        self._blocks: list[Block] = []
        """The elements that follow `buffer`. They are saved as rows of `buffer`."""

    def get_buffered_elements(self) -> list[Any]:
        return [*self.buffer, *(row for block in self._blocks for row in block.iter_rows())]

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "buffer": self.get_buffered_elements()}

    def poll(self) -> Iterator[Any]:
        if self.plan.collate is stack and supports_block_reads(self.input):
            return self._poll_blocks(self.input)
        return self._poll_rows()

    def _poll_rows(self) -> Iterator[Any]:
        if self._blocks:
            self.buffer = self.get_buffered_elements()
            self._blocks = []
        return self.collate.over(self._group_rows(self.input.poll()))

    def _poll_blocks(self, source: BlockStage) -> Iterator[Any]:
        """Stack each batch from blocks. A batch for which that fails takes the row path."""
        size = self.plan.size
        # A checkpoint that was saved with another collate can hold an unfinished call.
        yield from self.collate.over(())
        missing_count = size - self._count_buffered()
        while True:
            for _ in range((yield from self.next_slice())):
                blocks = self._blocks
                result = None
                while missing_count > 0:
                    result = source.read_block(missing_count)
                    if isinstance(result, Block):
                        blocks.append(result)
                        missing_count -= result.row_count
                    elif result is None or result is END:
                        break
                    else:
                        yield from result
                if result is END and (self.plan.drop_remainder or missing_count == size):
                    self.buffer = []
                    self._blocks = []
                    return
                if result is not None and not self.buffer:
                    batch = blocks[0].stack_rows() if len(blocks) == 1 else stack_blocks(blocks)
                    if batch is not None:
                        blocks.clear()
                        missing_count = size
                        yield batch
                        continue
                if not source.can_read_blocks():
                    yield from self._poll_rows()
                    return
                for batch in self._poll_rows():
                    yield batch
                    if batch is not PENDING:
                        break
                else:
                    return
                missing_count = size - len(self.buffer)

    @final_fusible_step
    def _group_rows(self, elements: Iterable[Any]) -> Iterator[Any]:
        size = self.plan.size
        while len(self.buffer) >= size:
            rows = self.buffer[:size]
            self.buffer = self.buffer[size:]
            yield rows
        rows = self.buffer
        for element in elements:
            if element is PENDING:
                yield PENDING
                continue
            rows.append(element)
            if len(rows) == size:
                self.buffer = []
                yield rows
                rows = self.buffer
        self.buffer = []
        if rows and not self.plan.drop_remainder:
            yield rows

    def _count_buffered(self) -> int:
        if not self._blocks:
            return len(self.buffer)
        return len(self.buffer) + sum(block.row_count for block in self._blocks)

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        size = self.plan.size
        buffered_count = self._count_buffered()
        self.input.propagate_demand(
            max(1, min_count * size - buffered_count), max(1, max_count * size - buffered_count)
        )
