"""The `skip` operator."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from aiopipe.core.block_stage import BlockResult, BlockStage
from aiopipe.core.cardinality import Cardinality, map_finite_cardinality
from aiopipe.core.change_rules import ChangeRules, SavedOperator
from aiopipe.core.driver import END, PENDING
from aiopipe.core.plan import StageFactory
from aiopipe.core.stage import saved
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument, boolean, integer
from aiopipe.indexing.blocks import Block
from aiopipe.indexing.index_map import INDEX_CHUNK_SIZE, Affine, IndexFunction
from aiopipe.operators.select.index_selection import IndexSelection
from aiopipe.planning import split_validation


class _SkipRules(ChangeRules):
    def can_continue(self, operator: SavedOperator) -> bool:
        return True


class Skip(IndexSelection):
    name = graph_name = "Skip"
    change_rules = _SkipRules(selects_indices=True)

    n: int = argument(integer)
    allow_overlap: bool = argument(boolean, default=False, tuning=True)

    @property
    def requires_stable_indices(self) -> bool:
        """Whether the result depends on the input's order, and that order is validated."""
        return self.n > 0 and not self.allow_overlap

    def validate_arguments(self) -> None:
        split_validation.validate_stable_indices(
            self, self.input, checks_order=self.requires_stable_indices
        )

    def cardinality(self) -> Cardinality:
        if self.n < 0:
            return 0
        return map_finite_cardinality(
            self.input.cardinality(), lambda count: max(0, count - self.n)
        )

    def create_index_function(self, config: StageConfig) -> IndexFunction:
        return Affine(max(0, self.n))

    def validate_epoch(self, epoch: int) -> None:
        if epoch and self.requires_stable_indices:
            split_validation.validate_stable_epochs(self, self.input)

    def get_streaming_stage(self) -> StageFactory:
        return SkipStage


class SkipStage(BlockStage):
    plan: Skip
    skipped_count: int = saved(0, key="skipped")

    def open_inputs(self) -> None:
        self.plan.validate_epoch(self.config.epoch)
        is_strict = self.plan.requires_stable_indices
        validators = split_validation.create_inner_validators(
            self.plan, self.config, checks_order=is_strict, checks_epoch=is_strict
        )
        self.open(self.plan.input, inner_validators=validators)

    def poll(self) -> Iterator[Any]:
        if self.plan.n < 0:
            return iter(())
        if self.skipped_count >= self.plan.n:
            return self.input.poll()
        return itertools.chain.from_iterable(self._skip_elements())

    def _skip_elements(self) -> Iterator[Iterable[Any]]:
        """Yield `PENDING` for each wait, then an iterator of the remaining elements."""
        while self.can_read_blocks() and self.skipped_count < self.plan.n:
            wait = self._skip_block()
            if wait is None or wait is END:
                break
            yield from wait
        elements = self.input.poll()
        while self.skipped_count < self.plan.n:
            try:
                if next(elements) is PENDING:
                    yield PENDING
                    continue
            except StopIteration:
                return
            except Exception:
                elements = self.input.poll()
            self.skipped_count += 1
        yield elements

    def describe_earlier_position(self, distance: int) -> str | None:
        return self.input.describe_earlier_position(distance)

    def read_block(self, max_count: int) -> BlockResult:
        if self.skipped_count < self.plan.n:
            return self._skip_block()
        return self.input.read_block(max_count) if self.skipped_count == self.plan.n else None

    def _skip_block(self) -> Iterator[Any] | None:
        """Drop one block and return a wait, or return the input's result if it has no block."""
        max_count = min(self.plan.n - self.skipped_count, INDEX_CHUNK_SIZE)
        block = self.input.read_block(max_count)
        if not isinstance(block, Block):
            return block
        self.skipped_count += block.row_count
        return self.wait_after_block(block, max_count)

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        remaining_count = self.plan.n - self.skipped_count
        self.input.propagate_demand(min_count + remaining_count, max_count + remaining_count)
