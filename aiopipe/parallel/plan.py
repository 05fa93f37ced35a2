"""`parallel`: the plan, which validates the pipeline and the ranks' step counts."""

import functools
from typing import Any, Self

from aiopipe.core.cardinality import INFINITE, UNKNOWN, Cardinality
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.lease import register_leased_plan
from aiopipe.core.plan import Plan, StageFactory
from aiopipe.core.properties import Properties
from aiopipe.core.validators import argument, dataset, natural, optional, positive
from aiopipe.parallel.round_robin import RoundRobinTransfer
from aiopipe.planning.partition import preview_partition


class Parallel(Plan):
    name = graph_name = "Parallel"
    change_rules = ChangeRules(holds_input_checkpoints=True)

    input: Plan = argument(dataset)
    workers: int = argument(natural, tuning=True)
    # The stage compares it, since the default is the checkpoint's count.
    partitions: int | None = argument(optional(positive), default=None, tuning=True)
    rank: int = argument(natural, default=0, key="index")
    world_size: int = argument(positive, default=1, key="count")

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        plan = super().__new__(cls)
        register_leased_plan(plan)  # Here, it also covers a plan that is unpickled.
        return plan

    def validate_arguments(self) -> None:
        validate_rank(self.method, self.rank, self.world_size, self.get_partition_count())
        preview_partition(self.input, requires_seeds=self.world_size > 1)

    def get_partition_count(self) -> int:
        """Return the number of partitions of a run that does not start from a checkpoint."""
        return self.partitions or max(1, self.workers) * self.world_size

    def cardinality(self) -> Cardinality:
        return self._cardinality

    @functools.cached_property
    def _cardinality(self) -> Cardinality:
        if self.input.cardinality() is INFINITE:
            return INFINITE
        step_counts = self.count_steps(self.get_partition_count())
        return UNKNOWN if step_counts is None else step_counts[self.rank]

    def count_steps(self, partition_count: int) -> list[int] | None:
        """Return the number of elements of each rank, or `None` if they are not known."""
        if self.input.get_known_length() is None:
            return None
        step_counts = [0] * self.world_size
        for index in range(partition_count):
            length = preview_partition(self.input, partition_count, index).get_known_length()
            if length is None:
                return None
            step_counts[index % self.world_size] += length
        return step_counts

    def validate_step_counts(self, partition_count: int) -> None:
        """Raise `ValueError` if the ranks' lengths are known, and differ."""
        counts = self.count_steps(partition_count) if self.world_size > 1 else None
        if counts is None or len(set(counts)) == 1:
            return
        length = sum(counts)
        if partition_count % self.world_size:
            remedy = f"make partitions={partition_count} a multiple of world_size"
        else:
            kept_count = length - length % self.world_size
            remedy = f"put take({kept_count}) before parallel to drop the remainder"
        raise ValueError(
            f"parallel: the {self.world_size} ranks must take equal numbers of steps, got "
            f"{counts!r:.200}, so a collective operation would hang; {remedy}, or put repeat() "
            "before parallel"
        )

    def element_spec(self) -> Any:
        return self.input.element_spec()

    def get_properties(self) -> Properties:
        return Properties(
            partition_blocker="is partitioned already; use one parallel, after the other operators",
            partitions_input=True,
            shard_index=self.rank,
            uses_processes=self.workers > 0,
            state_transfer=RoundRobinTransfer(self.world_size, self.rank, self.count_steps),
        )

    def stage(self) -> StageFactory:
        # `import aiopipe` loads neither these nor, through the second, loky and cloudpickle.
        if self.workers == 0:
            from aiopipe.parallel.in_process import InProcessStage

            return InProcessStage
        from aiopipe.parallel.multiprocess import MultiprocessStage

        return MultiprocessStage


def validate_rank(method: str, rank: int, world_size: int, partition_count: int) -> None:
    """Raise `ValueError` unless `rank` is one of `world_size` ranks that each have a partition."""
    if rank >= world_size:
        raise ValueError(f"{method}: rank must be below world_size ({world_size}), got {rank}")
    if partition_count < world_size:
        raise ValueError(
            f"{method}: the number of partitions must be at least world_size ({world_size}), "
            f"got {partition_count}"
        )
