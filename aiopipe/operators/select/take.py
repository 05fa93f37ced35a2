"""The `take` operator."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from aiopipe.core.block_stage import BlockResult, BlockStage
from aiopipe.core.cardinality import INFINITE, Cardinality, map_finite_cardinality
from aiopipe.core.change_rules import (
    NEW_INPUT_FIELD,
    NO_EFFECT,
    RETAINED_FIELD,
    ChangeRules,
    Effect,
    SavedOperator,
)
from aiopipe.core.driver import END, PENDING
from aiopipe.core.fusion import final_fusible_step
from aiopipe.core.plan import AccessLevel, Plan, StageFactory, if_selected
from aiopipe.core.properties import Properties, Termination
from aiopipe.core.retained_inputs import RetainingStage
from aiopipe.core.stage import Stage, format_relative_position, saved
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument, integer
from aiopipe.indexing.blocks import Block
from aiopipe.indexing.index_map import Affine, IndexFunction
from aiopipe.operators.select.index_selection import IndexSelection, IndexSelectionStage
from aiopipe.planning import split_validation
from aiopipe.planning.partition import Partitionable, Partitioner
from aiopipe.planning.partition_stage import PartitionSpec


class _TakeRules(ChangeRules):
    def get_saved_arguments(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        return {"n": identity["n"]}

    def adapt_state(self, operator: SavedOperator) -> Effect:
        if not operator.has_other_identity:
            return NO_EFFECT
        if operator.is_selected:
            raise operator.create_error("is read by index, so n cannot change")
        count = operator.require_field("count", 0)
        if 0 <= operator.plan.n < count:
            raise operator.create_error(f"has already yielded {count} elements")
        has_ended = count == operator.saved_identity["n"]
        if not has_ended:
            operator.write_field(RETAINED_FIELD, True)  # The input is not opened if n is `count`.
        elif count:
            operator.require_field(RETAINED_FIELD)
        elif not operator.has_field(RETAINED_FIELD):
            operator.write_field(NEW_INPUT_FIELD, True)
        return Effect(is_extended=True, may_have_ended=has_ended)

    def extend_input(self, operator: SavedOperator, index: int, effect: Effect) -> Effect:
        if operator.is_selected or operator.require_field("count", 0) != operator.plan.n:
            return effect
        return Effect(shifts_indices=effect.shifts_indices)


class Take(IndexSelection, Partitionable):
    name = graph_name = "Take"
    change_rules = _TakeRules(changeable_keys=("n",))

    n: int = argument(integer)

    def cardinality(self) -> Cardinality:
        available = self.input.cardinality()
        if self.n < 0:
            return available
        if self.n == 0 or available is INFINITE:
            return self.n
        return map_finite_cardinality(available, lambda count: min(count, self.n))

    def get_access_level(self) -> AccessLevel:
        access = self.input.get_access_level()
        if access is AccessLevel.STORED or self.n < 0:
            return access
        return min(access, AccessLevel.LOOSE)  # Each failed element moves the end by one index.

    def create_index_function(self, config: StageConfig) -> IndexFunction:
        return Affine(0)

    def validate_epoch(self, epoch: int) -> None:
        if epoch and self.n > 0:
            split_validation.validate_stable_prefix(self, self.input)

    def partition(self, partitioner: Partitioner, spec: PartitionSpec) -> Plan | None:
        randomness = self.input.get_properties().randomness
        if self.n < 0 or (randomness and randomness.reshuffle is None):
            return None  # `validate_epoch` must see the shuffle as the direct input.
        exact_partitioner = dataclasses.replace(partitioner, is_exact=True)
        return exact_partitioner.push_down(self, [spec], n=spec.count_elements(self.n))

    def get_properties(self) -> Properties:
        return Properties(
            is_positional=True,
            termination=Termination.EARLY if self.n >= 0 else Termination.ALL_INPUTS,
        )

    def stage(self) -> StageFactory:
        return if_selected(IndexSelectionStage, TakeStage)


class TakeStage(BlockStage, RetainingStage):
    plan: Take
    count: int = saved(0, key="count")
    """The number of elements yielded. When it reaches `n`, the input is closed."""
    _final_position: str | None = None
    """The position of the input when a block read closed it."""

    def open_inputs(self) -> None:
        is_valid = self.count <= self.plan.n or self.plan.n < 0
        self.check_restored_state(is_valid, "count", "at most n", self.count)
        self.plan.validate_epoch(self.config.epoch)
        if self.count != self.plan.n:
            self.open(self.plan.input)
        else:
            self.restore_closed_inputs([0])

    def close_input(self, stage: Stage) -> None:
        self.retain_input(stage)
        super().close_input(stage)

    def poll(self) -> Iterator[Any]:
        return self._count_elements(self.input.poll()) if self.inputs else iter(())

    @final_fusible_step
    def _count_elements(self, elements: Iterable[Any]) -> Iterator[Any]:
        if not self.inputs:  # `read_block` has read the remaining elements since the poll.
            return
        n = self.plan.n
        count = self.count
        for element in elements:
            if element is PENDING:
                yield PENDING
                continue
            self.count = count = count + 1
            if count == n:
                self.close_input(self.input)
                yield element
                return
            yield element

    def describe_earlier_position(self, distance: int) -> str | None:
        if self.inputs:
            return self.input.describe_earlier_position(distance)
        return format_relative_position(self._final_position, distance) if distance else None

    def read_block(self, max_count: int) -> BlockResult:
        if not self.inputs:
            return END  # type: ignore[no-any-return]
        n = self.plan.n
        block = self.input.read_block(max_count if n < 0 else min(max_count, n - self.count))
        if isinstance(block, Block):
            self.count += block.row_count
            if self.count == n:
                self._final_position = self.input.describe_position()
                self.close_input(self.input)
        return block

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        remaining_count = self.plan.n - self.count if self.plan.n >= 0 else max_count
        for stage in self.inputs:
            stage.propagate_demand(min(min_count, remaining_count), min(max_count, remaining_count))
