"""The `shard` operator: round-robin assignment of elements, in rounds of `count`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from aiopipe.checkpoint.state import StateReader, StateWriter
from aiopipe.core.block_stage import BlockResult, BlockStage
from aiopipe.core.cardinality import INFINITE, Cardinality, map_finite_cardinality
from aiopipe.core.change_rules import ChangeRules, SavedOperator
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import AccessLevel, Plan, StageFactory
from aiopipe.core.properties import Properties, Subset
from aiopipe.core.stage import Stage, saved
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.state_transfer import ShardTransfer
from aiopipe.core.validators import argument, boolean, natural, one_of, positive
from aiopipe.elements.copying import snapshot
from aiopipe.elements.failure import Failure
from aiopipe.indexing.blocks import Block
from aiopipe.indexing.index_map import INDEX_CHUNK_SIZE, Affine, IndexFunction, IndexMap
from aiopipe.indexing.reshard_index import RemainingIndices, Resharding, is_reshard_history
from aiopipe.operators.select.block_shuffle import arrange_blocks, partition_blocks
from aiopipe.operators.select.index_selection import IndexSelection, IndexSelectionStage
from aiopipe.planning import split_validation
from aiopipe.planning.partition import Partitionable, Partitioner
from aiopipe.planning.partition_stage import PartitionSpec


class _ShardRules(ChangeRules):
    def can_continue(self, operator: SavedOperator) -> bool:
        is_resharded = operator.has_field("reshardings") and operator.read_field("reshardings")
        return operator.plan.even is None and not is_resharded


class Shard(IndexSelection, Partitionable):
    name = graph_name = "Shard"
    change_rules = _ShardRules(selects_indices=True, requires_fixed_indices=True)

    count: int = argument(positive)
    index: int = argument(natural)
    even: str | None = argument(one_of(None, "drop", "pad"), default=None)
    allow_overlap: bool = argument(boolean, default=False, tuning=True)

    @property
    def requires_stable_indices(self) -> bool:
        """Whether the result depends on the input's order, and that order is validated."""
        return self.count > 1 and not self.allow_overlap

    def validate_arguments(self) -> None:
        if self.index >= self.count:
            raise ValueError(f"shard: index must be below count ({self.count}), got {self.index}")
        split_validation.validate_stable_indices(
            self, self.input, checks_order=self.requires_stable_indices
        )

    def cardinality(self) -> Cardinality:
        rounding = {None: self.count - 1 - self.index, "drop": 0, "pad": self.count - 1}[self.even]
        return map_finite_cardinality(
            self.input.cardinality(), lambda n: (n + rounding) // self.count
        )

    def create_index_function(self, config: StageConfig) -> IndexFunction:
        round_robin = Affine(self.index, self.count)
        length = self.input.get_known_length()
        if self.even != "pad" or not length:
            return round_robin
        return lambda indices: np.remainder(round_robin(indices), np.array(length))

    def get_properties(self) -> Properties:
        return Properties(
            is_positional=True,
            subset=None if self.even == "pad" else Subset((self.name, self.count), self.index),
            shard_index=self.index,
            state_transfer=_IndexedShardTransfer(self.count, self.index, self.even),
        )

    def partition(self, partitioner: Partitioner, spec: PartitionSpec) -> Plan | None:
        is_indexed = self.get_access_level() >= AccessLevel.INDEXED
        return partition_blocks(self, partitioner, spec) if is_indexed else None

    def stage(self) -> StageFactory:
        return (
            IndexedShardStage if self.get_access_level() >= AccessLevel.INDEXED else super().stage()
        )

    def get_streaming_stage(self) -> StageFactory:
        has_last_round = self.even and self.input.cardinality() is not INFINITE
        return EvenShardStage if has_last_round else ShardStage


class IndexedShardStage(IndexSelectionStage):
    """Counts what it yields, so that another number of ranks can resume with the rest."""

    plan: Shard
    position: int = saved(0, key="position")
    """The number of elements and errors yielded since the latest resharding."""
    reshardings: list[Resharding] = saved([], key="reshardings")

    def open_inputs(self) -> None:
        if not self.reshardings:
            return super().open_inputs()
        plan = self.plan
        is_valid = is_reshard_history(self.reshardings, plan.count)
        expected = f"reshardings that end with count={plan.count} ranks"
        self.check_restored_state(is_valid, "reshardings", expected, self.reshardings)
        remaining = RemainingIndices(plan.input.get_known_length(), self.reshardings)
        length = remaining.count_elements(plan.index, plan.even)
        index_function = partial(remaining.to_input_indices, plan.index)
        self.open(plan.input, index_map=IndexMap(length, index_function))

    def open(self, plan: Plan, under: str = "", **changes: Any) -> Stage:
        # The indices in `reshardings` refer to the order that the first ranks read.
        shard_count = len(self.reshardings[0][0]) if self.reshardings else self.plan.count
        arranged = arrange_blocks(plan, "shard_spec", PartitionSpec(shard_count, 0))
        return super().open(arranged, under, **changes)

    def poll(self) -> Iterator[Any]:
        try:
            for element in self.input.poll():
                if element is not PENDING:
                    self.position += 1
                yield element
        except Exception:
            self.position += 1
            raise

    def read_block(self, max_count: int) -> BlockResult:
        block = self.input.read_block(max_count)
        if isinstance(block, Block):
            self.position += block.row_count
        return block


class _IndexedShardTransfer(ShardTransfer):
    """The saved fields of `IndexedShardStage`."""

    def read_position(self, rank: StateReader, prefix: str) -> int:
        position: int = rank.read(prefix, "position", 0)
        return position

    def read_history(self, rank: StateReader, prefix: str) -> list[Resharding]:
        history: list[Resharding] = rank.read(prefix, "reshardings", [])
        return history

    def write_progress(
        self, writer: StateWriter, prefix: str, history: list[Resharding], position: int | None
    ) -> None:
        writer.write(prefix, "reshardings", history)
        writer.write(prefix, "position", position)


class ShardStage(BlockStage):
    plan: Shard
    position: int = saved(0, key="position")
    """The number of input elements that have been read."""

    def open_inputs(self) -> None:
        _open_validated_input(self)

    def poll(self) -> Iterator[Any]:
        count = self.plan.count
        index = self.plan.index
        for item in self.input.outcomes():
            if item is not PENDING:
                self.position += 1
                if (self.position - 1) % count != index:
                    continue
                if type(item) is Failure:
                    item.throw()
            yield item

    def read_block(self, max_count: int) -> BlockResult:
        count = self.plan.count
        while True:
            first = (self.plan.index - self.position) % count
            block = self.input.read_block(
                min(first + (max_count - 1) * count + 1, 16 * INDEX_CHUNK_SIZE)
            )
            if not isinstance(block, Block):
                return block
            self.position += block.row_count
            if first < block.row_count:
                return block.select_rows(slice(first, None, count))

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        _propagate_round_demand(self, self.plan.index, min_count, max_count)


class EvenShardStage(Stage):
    """Gives every shard of a stream the same length, without knowing the stream's."""

    plan: Shard
    position: int = saved(0, key="position")
    """The number of input elements that have been read."""
    pending: list[Any] = saved([], key="held")
    """With "drop", this shard's element of a round that is not complete yet."""
    padding: list[Any] = saved([], key="padding")
    """With "pad", the stream's first elements that did not fail, as many as this shard may need."""

    def open_inputs(self) -> None:
        _open_validated_input(self)

    def start(self) -> None:
        self.check_restored_state(
            len(self.pending) <= 1, "held", "at most one element", self.pending
        )
        is_valid = len(self.padding) <= self.plan.index
        self.check_restored_state(is_valid, "padding", "at most index elements", self.padding)

    def poll(self) -> Iterator[Any]:
        for item in self._poll_dropping() if self.plan.even == "drop" else self._poll_padding():
            if type(item) is Failure:
                item.throw()
            yield item

    def _poll_dropping(self) -> Iterator[Any]:
        count = self.plan.count
        index = self.plan.index
        for item in self.input.outcomes():
            if item is PENDING:
                yield PENDING
                continue
            if self.position % count == index:
                self.pending.append(item)
            self.position += 1
            if self.pending and self.position % count == 0:
                yield self.pending.pop()
        self.pending.clear()

    def _poll_padding(self) -> Iterator[Any]:
        count = self.plan.count
        index = self.plan.index
        for item in self.input.outcomes():
            if item is PENDING:
                yield PENDING
                continue
            self.position += 1
            if len(self.padding) < index and type(item) is not Failure:
                self.padding.append(snapshot(item))
            if (self.position - 1) % count == index:
                yield item
        last_round_size = self.position % count
        padding = self.padding
        self.padding = []
        if 0 < last_round_size <= index and padding:
            yield padding[(index - last_round_size) % len(padding)]

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        offset = self.plan.count - 1 if self.plan.even == "drop" else self.plan.index
        _propagate_round_demand(self, offset, min_count, max_count)


def _open_validated_input(stage: ShardStage | EvenShardStage) -> None:
    plan = stage.plan
    validators = split_validation.create_inner_validators(
        plan, stage.config, checks_order=plan.requires_stable_indices, checks_epoch=False
    )
    stage.open(plan.input, inner_validators=validators)


def _propagate_round_demand(
    stage: ShardStage | EvenShardStage, offset: int, min_count: float, max_count: float
) -> None:
    """Propagate the demand of a stage that yields after input `offset` of each round."""
    count = stage.plan.count
    first = (offset - stage.position) % count + 1
    stage.input.propagate_demand(first + (min_count - 1) * count, first + (max_count - 1) * count)
