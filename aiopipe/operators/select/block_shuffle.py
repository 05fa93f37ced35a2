"""`shuffle(block_size=)`: a permutation of blocks, and then of the rows within groups.

The permuted blocks form one sequence of rows. Each shard, and within it each partition, owns one
contiguous range of that sequence, which it cuts into groups and permutes group by group. The output
interleaves those ranges in exactly the pattern that `shard` and `Partition` select, so each reads
only its own blocks. The order is part of the checkpoint format.
"""

import functools
from typing import Any, Literal, NamedTuple

import numpy as np

from aiopipe.core.plan import Plan, StageFactory, iter_plans
from aiopipe.core.properties import Properties
from aiopipe.core.randomness import derive_key, derive_stream_key
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument, positive
from aiopipe.indexing.index_map import IndexFunction, Indices
from aiopipe.operators.select.index_selection import IndexSelection, IndexSelectionStage
from aiopipe.operators.select.permutation import Permutation
from aiopipe.operators.select.shuffle import Shuffle
from aiopipe.planning.partition import Partitionable, Partitioner
from aiopipe.planning.partition_stage import Partition, PartitionSpec

_BLOCKS_PER_GROUP = 8
_MAX_DIVISIONS = 1 << 16
"""Bounds the blocks into which rows are divided, since every iterator permutes all of them."""
_WHOLE = PartitionSpec(1, 0)


class BlockSource:
    """The opt-in protocol of an indexed source whose storage has units of sequential reading."""

    def get_block_bounds(self, block_length: int) -> Indices:
        """Return the first index of each non-empty block, and the length of the source.

        Rows that can be read from any index are divided into blocks of `block_length`.
        """
        raise NotImplementedError

    def get_min_block_length(self) -> int:
        """Return the row count below which a block costs many more bytes than it contains."""
        return 0


class BlockShuffle(Shuffle, Partitionable):
    name = graph_name = "BlockShuffle"
    method = "shuffle"

    block_size: int = argument(positive, default=1)
    shard_spec: PartitionSpec = argument(default=_WHOLE, tuning=True)
    """The shards that the consumer selects. Only `arrange_blocks` sets it."""
    partition_spec: PartitionSpec = argument(default=_WHOLE, tuning=True)
    """The partitions of each shard. Only `arrange_blocks` sets it."""

    def get_label(self) -> str:
        seed = "" if self.seed is None else f"seed={self.seed}, "
        reshuffle = "" if self.reshuffle is None else f"reshuffle={self.reshuffle}, "
        return f"shuffle({seed}{reshuffle}block_size={self.block_size})"

    def get_properties(self) -> Properties:
        return super().get_properties()._replace(arranges_blocks=True)

    def partition(self, partitioner: Partitioner, spec: PartitionSpec) -> Plan | None:
        return partition_blocks(self, partitioner, spec)

    def get_group_length(self) -> int:
        """Return the rows per group. The partitions of a shard divide `block_size`.

        The division stops before the blocks become too short to read efficiently.
        """
        sources = [plan for plan in iter_plans(self.input) if isinstance(plan, BlockSource)]
        min_block_length = max((source.get_min_block_length() for source in sources), default=0)
        min_length = min(self.block_size, _BLOCKS_PER_GROUP * min_block_length)
        return max(1, min_length, self.block_size // self.partition_spec.parts)

    def create_index_function(self, config: StageConfig) -> IndexFunction:
        return _BlockPermutation(self, config)

    def stage(self) -> StageFactory:
        return BlockShuffleStage


class BlockShuffleStage(IndexSelectionStage):
    plan: BlockShuffle

    def open(self, plan: Plan, under: str = "", **changes: Any) -> Any:
        changes["index_map"].group_length = self.plan.get_group_length()
        return super().open(plan, under, **changes)


def partition_blocks(plan: Plan, partitioner: Partitioner, spec: PartitionSpec) -> Plan | None:
    """Implement `Partitionable` for a block shuffle, or for a `shard` of one."""
    if partitioner.is_exact:
        return None
    source = plan
    if not isinstance(plan, BlockShuffle):
        (source,) = plan.get_inputs()
    arranged = arrange_blocks(source, "partition_spec", spec)
    if arranged is source:
        return None
    if source is not plan:
        arranged = plan.replace_inputs([arranged])
    return Partition(arranged, spec, partitioner.entropy)


def arrange_blocks(
    plan: Plan, field: Literal["shard_spec", "partition_spec"], spec: PartitionSpec
) -> Plan:
    """Return `plan` with its block shuffle arranged for consumers that divide it by `spec`.

    The result has the same rows in another order, so this must not pass an operator that selects
    some of them by index. Without such a shuffle it is `plan` itself.
    """
    if isinstance(plan, BlockShuffle):
        return plan.replace_inputs(plan.get_inputs(), **{field: spec})
    properties = plan.get_properties()
    if not (properties.preserves_indices or properties.repeats_input):
        return plan
    (source,) = plan.get_inputs()
    arranged = arrange_blocks(source, field, spec)
    return plan if arranged is source else plan.replace_inputs([arranged])


class _BlockPermutation:
    """The index function of a `BlockShuffle`."""

    def __init__(self, plan: BlockShuffle, config: StageConfig) -> None:
        self._plan = plan
        self._config = config
        self._key = derive_stream_key(plan, config, per_shard=True)
        self._length = plan.get_known_length() or 0
        self._group_length = min(plan.get_group_length(), max(1, self._length))
        self._get_group_permutation = functools.lru_cache(2)(self._create_group_permutation)

    def __call__(self, indices: Indices) -> Indices:
        offsets, starts, lengths = self._locate_in_ranges(np.asarray(indices, np.int64))
        group_offsets = offsets - offsets % self._group_length
        group_starts = starts + group_offsets
        group_lengths = np.minimum(self._group_length, lengths - group_offsets)
        positions = offsets - group_offsets
        by_group = np.argsort(group_starts, kind="stable")
        for members in np.split(by_group, np.flatnonzero(np.diff(group_starts[by_group])) + 1):
            if len(members):
                start = group_starts.item(members[0])
                permutation = self._get_group_permutation(start, group_lengths.item(members[0]))
                positions[members] = start + permutation(positions[members])
        block_positions, block_shifts = self._permuted_blocks
        rows: Indices = (
            positions + block_shifts[block_positions.searchsorted(positions, "right") - 1]
        )
        return rows if self._layout.indices is None else self._layout.indices[rows]

    def _create_group_permutation(self, start: int, length: int) -> Permutation:
        return Permutation(derive_key(self._key, "group", start), length)

    def _locate_in_ranges(self, indices: Indices) -> tuple[Indices, Indices, Indices]:
        """Return the offset of each index in its range, and that range's start and length."""
        offsets, starts, lengths = _locate_in_partitions(
            indices, self._length, self._plan.shard_spec
        )
        offsets, inner_starts, lengths = _locate_in_partitions(
            offsets, lengths, self._plan.partition_spec
        )
        return offsets, starts + inner_starts, lengths

    @functools.cached_property
    def _layout(self) -> _BlockLayout:
        plan = self._plan
        # A shard's rows must not depend on its partition count, which can differ between ranks.
        group_length = plan.block_size if plan.shard_spec.parts > 1 else plan.get_group_length()
        block_length = max(1, group_length // _BLOCKS_PER_GROUP, self._length // _MAX_DIVISIONS)
        block_length = min(block_length, max(1, self._length))
        return _find_layout(plan.input, self._config, block_length) or _BlockLayout(
            np.append(np.arange(0, self._length, block_length), self._length)
        )

    @functools.cached_property
    def _permuted_blocks(self) -> tuple[Indices, Indices]:
        """The position of each block in the permuted sequence, and its index minus that."""
        bounds = self._layout.bounds
        block_count = len(bounds) - 1
        order = Permutation(derive_key(self._key, "blocks"), block_count)(np.arange(block_count))
        lengths = np.diff(bounds)[order]
        positions = np.cumsum(lengths) - lengths
        return positions, bounds[order] - positions


def _locate_in_partitions(
    indices: Indices, length: int | Indices, spec: PartitionSpec
) -> tuple[Any, Any, Any]:
    """Return, for indices of a stream of `length`, three arrays that describe their partitions.

    They are the index within the partition, the total length of the partitions with a lower number,
    and the length of the partition.
    """
    if spec.parts == 1:
        return indices, 0, length
    round_length = spec.parts * spec.block
    dealt = spec.dealt % round_length
    parts = (indices + dealt) // spec.block % spec.parts

    def count_rows(stop: Any, part_count: Any) -> Any:
        """Count the indices below `stop` that are in the first `part_count` partitions."""
        width = part_count * spec.block
        rounds, offset = divmod(stop + dealt, round_length)
        return rounds * width + np.minimum(offset, width) - np.minimum(dealt, width)

    starts = count_rows(length, parts)
    offsets = count_rows(indices, parts + 1) - count_rows(indices, parts)
    return offsets, starts, count_rows(length, parts + 1) - starts


class _BlockLayout(NamedTuple):
    """The blocks of a dataset whose rows are sorted by their location in storage."""

    bounds: Indices
    indices: Indices | None = None
    """The index in the dataset of each sorted row, or `None` if the dataset is in that order."""


def _find_layout(plan: Plan, config: StageConfig, block_length: int) -> _BlockLayout | None:
    """Return the blocks of the `BlockSource` from which `plan` selects, if there is one."""
    if isinstance(plan, BlockSource):
        return _BlockLayout(plan.get_block_bounds(block_length))
    properties = plan.get_properties()
    if properties.preserves_indices:
        return _find_layout(plan.get_inputs()[0], config, block_length)
    if not isinstance(plan, IndexSelection) or properties.randomness:
        return None
    layout = _find_layout(plan.input, config, block_length)
    if layout is None or layout.indices is not None:
        return None
    select = plan.create_index_function(config)
    length = plan.get_known_length() or 0
    indices = plan.get_sorting_indices()
    # A binary search for the first selected row of each block. The other selections increase.
    low = np.zeros_like(layout.bounds)
    for bit in reversed(range(length.bit_length())):
        probe = np.minimum(low + (1 << bit), length) - 1
        is_before = select(probe if indices is None else indices[probe]) < layout.bounds
        low = np.where(is_before, probe + 1, low)
    return _BlockLayout(np.unique(np.append(low, [0, length])), indices)
