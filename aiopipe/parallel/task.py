"""The description of one partition's run, from which any copy of the pipeline builds its plan."""

from typing import Any, NamedTuple

from aiopipe.core.plan import Plan, iter_plans
from aiopipe.core.stage_config import PlanValidator
from aiopipe.iteration.checkpointer import ROOT_PREFIX
from aiopipe.parallel.runner import PrefixedPlan
from aiopipe.planning.partition import partition_plan

# The prefix within the partition's own iterator. The consumer's changes if a stage is added.
_PARTITION_PREFIX = f"{ROOT_PREFIX}::{PrefixedPlan.name}"


class PartitionTask(NamedTuple):
    """Partition `index` of `partition_count`, with the settings of the consumer's stage.

    Attributes:
        seeds: The seed on which the partitions agree, then the base seed.
        spans_ranks: Whether other ranks, which have other `seeds`, run some partitions.
        listings: The paths of each file source, by its index in `iter_plans`. The parent lists
            them, because workers that list at different times could disagree.
    """

    partition_count: int
    partition_index: int
    seeds: list[int]
    spans_ranks: bool
    listings: dict[int, list[str]]
    epoch: int
    inner_validators: tuple[PlanValidator, ...]
    is_repeated: bool


class PartitionPlanner:
    """Builds the partitions of `plan` for each epoch, in the process that runs them."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._cached_partitions: dict[tuple[int, int, int], Plan] = {}

    def get_partition(self, count: int, index: int, shared_seed: int, **options: Any) -> Plan:
        """Call `partition_plan` again to find new files, unless that discards a filled `cache`."""
        key = (count, index, shared_seed)
        partition = self._cached_partitions.get(key) or partition_plan(self._plan, *key, **options)
        if has_cache(partition):
            self._cached_partitions[key] = partition
        return partition

    def create_plan(self, task: PartitionTask) -> PrefixedPlan:
        shared_seed, *base_seed = task.seeds
        plans = list(iter_plans(self._plan))
        partition = self.get_partition(
            task.partition_count,
            task.partition_index,
            shared_seed,
            requires_seeds=task.spans_ranks,
            paths_by_source={plans[index]: paths for index, paths in task.listings.items()},
        )
        return PrefixedPlan(
            partition,
            _PARTITION_PREFIX,
            task.epoch,
            (*base_seed, task.partition_index),
            task.inner_validators,
            task.is_repeated,
        )


def has_cache(root: Plan) -> bool:
    """Return whether an operator yields the elements of its first epoch in later ones."""
    return not all(plan.get_properties().forwards_epoch for plan in iter_plans(root))


def list_source_files(plan: Plan, partition_count: int) -> dict[int, list[str]]:
    """Return the `listings` of a `PartitionTask`. It blocks."""
    paths_by_source: dict[Plan, list[str]] = {}
    partition_plan(plan, partition_count, 0, 0, paths_by_source=paths_by_source)
    return {
        index: paths_by_source[source]
        for index, source in enumerate(iter_plans(plan))
        if source in paths_by_source
    }
