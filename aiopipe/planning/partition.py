"""Partitioning: rewriting a pipeline into parts that together yield each element once.

A partition is pushed down towards the sources through every operator that declares it may be, so
that no worker repeats another's work. Below that point each worker runs the remaining operators in
full and keeps its partition, which is correct only if they are deterministic.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from aiopipe.core.introspection import is_stateful
from aiopipe.core.plan import Plan, iter_plans
from aiopipe.core.properties import Partitioning
from aiopipe.core.randomness import derive_key
from aiopipe.planning.analysis import get_nondeterminism_reason
from aiopipe.planning.partition_stage import Partition, PartitionSpec
from aiopipe.planning.validation import validate_plan

PARTITION_ERROR_PREFIX = "cannot split the pipeline among workers"


class Partitionable:
    """The opt-in protocol of a plan that no `Partitioning` value describes."""

    def partition(self, partitioner: Partitioner, spec: PartitionSpec) -> Plan | None:
        """Return the plan of partition `spec`, or `None` to have every worker run this one."""
        raise NotImplementedError


class FileSource:
    """The opt-in protocol of a source that is partitioned by assigning its files to workers."""

    def list_partition_paths(self) -> list[str]:
        """Return the path of each file that the source reads, in order. It may block."""
        raise NotImplementedError

    def replace_paths(self, paths: Sequence[str]) -> Plan:
        """Return the same source over a subset of those paths."""
        raise NotImplementedError


def partition_plan(
    plan: Plan,
    count: int,
    index: int,
    entropy: int,
    *,
    requires_seeds: bool = False,
    paths_by_source: dict[Plan, list[str]] | None = None,
) -> Plan:
    """Return one partition of a pipeline. It lists the files of readers, so it blocks.

    Run all partitions with one epoch. Each makes its own batches and shuffles its own buffer.

    Args:
        plan: The last operator of the pipeline.
        count: The number of partitions.
        index: The index of the partition to return.
        entropy: Replaces missing seeds wherever the partitions must agree. Pass one value for all
            of them, and the same value again to restore a checkpoint.
        requires_seeds: The partitions have different `entropy`, so missing seeds are errors there.
        paths_by_source: File listings to use. Missing ones are added to it.

    Returns:
        The plan of that partition.

    Raises:
        ValueError: If the pipeline cannot be partitioned.
    """
    if count == 1:
        return plan
    listings = {} if paths_by_source is None else paths_by_source
    partitioner = Partitioner(entropy, requires_seeds=requires_seeds, paths_by_source=listings)
    return partitioner.partition(validate_partitionable(plan), PartitionSpec(count, index))


def preview_partition(
    plan: Plan, count: int = 2, index: int = 0, *, requires_seeds: bool = False
) -> Plan:
    """Like `partition_plan`, without listing files: for its errors and its cardinality only."""
    if count == 1:
        return plan
    partitioner = Partitioner(0, requires_seeds=requires_seeds, assigns_files=False)
    return partitioner.partition(validate_partitionable(plan), PartitionSpec(count, index))


def validate_partitionable(plan: Plan) -> Plan:
    """Reject operators that must not run in several workers concurrently. It does no IO."""
    return validate_plan(plan, _validate_replicable, _validate_unshared)


@dataclasses.dataclass(frozen=True)
class Partitioner:
    """The recursive rewrite of `partition_plan`, with the requirements of the current consumers.

    Attributes:
        entropy: As in `partition_plan`.
        is_exact: The result must have exactly the indices of the `PartitionSpec`, in order.
            Otherwise it may have any elements that no other partition has.
        is_repeated: The partition differs between the passes of a consumer.
        requires_seeds: As in `partition_plan`.
        assigns_files: Whether a file source is listed, and each partition gets its own files.
        paths_by_source: The file listings so far, which must be the same in every pass.
    """

    entropy: int
    is_exact: bool = False
    is_repeated: bool = False
    requires_seeds: bool = False
    assigns_files: bool = True
    paths_by_source: dict[Plan, list[str]] = dataclasses.field(default_factory=dict)

    def partition(self, plan: Plan, spec: PartitionSpec) -> Plan:
        """Return the plan of partition `spec` of `plan`."""
        arranges_blocks = any(step.get_properties().arranges_blocks for step in iter_plans(plan))
        is_selected = plan.get_access_level() and not arranges_blocks
        pushed_down = None if is_selected else self._try_push_down(plan, spec)
        if pushed_down is not None:
            return pushed_down
        rule = functools.partial(_validate_deterministic, plan, self.requires_seeds)
        return Partition(validate_plan(plan, rule), spec, self.entropy)

    def push_down(self, plan: Plan, specs: list[PartitionSpec], **changes: Any) -> Plan:
        """Return `plan` over the given partition of each input, with `changes` to its fields."""
        randomness = plan.get_properties().randomness
        if randomness and randomness.seed is not None:
            # With one seed, all partitions would draw the same numbers.
            changes["seed"] = derive_key(randomness.seed, "part", specs[0].part)
        pairs = zip(plan.get_inputs(), specs, strict=True)
        inputs = [self.partition(source, spec) for source, spec in pairs]
        return plan.replace_inputs(inputs, **changes)

    def _try_push_down(self, plan: Plan, spec: PartitionSpec) -> Plan | None:
        if isinstance(plan, Partitionable):
            return plan.partition(self, spec)
        if isinstance(plan, FileSource) and self.assigns_files and not self.is_exact:
            return self._partition_files(plan, spec)
        properties = plan.get_properties()
        input_count = len(plan.get_inputs())
        # A cache would replay the partition of the first pass.
        if not input_count or (self.is_repeated and not properties.forwards_epoch):
            return None
        if properties.preserves_indices or properties.partitioning is Partitioning.BY_INDEX:
            partitioner = dataclasses.replace(self, is_exact=self.is_exact or input_count > 1)
            return partitioner.push_down(plan, [spec] * input_count)
        if properties.partitioning is Partitioning.BY_BATCH:
            return self.push_down(plan, [spec.scale_blocks(properties.batch_size)])
        if self.is_exact:
            return None
        if properties.partitioning is Partitioning.PUSH_DOWN:
            specs = [spec]
            for source in plan.get_inputs()[:-1]:
                specs.append(specs[-1].skip_elements(source.get_known_length()))
            return self.push_down(plan, specs)
        # With a known length, the batches of all partitions together would outnumber `len`.
        if properties.partitioning is Partitioning.REGROUP and plan.get_known_length() is None:
            return self.push_down(plan, [spec.to_unit_blocks()] * input_count)
        return None

    def _partition_files(self, source: Any, spec: PartitionSpec) -> Plan:
        """Assign whole files. With fewer files than partitions, several share a file's records."""
        if source not in self.paths_by_source:
            self.paths_by_source[source] = source.list_partition_paths()
        paths = self.paths_by_source[source]
        rotated_index = (spec.part - spec.to_unit_blocks().dealt) % spec.parts
        stride = min(len(paths), spec.parts)
        first_file = rotated_index % len(paths)
        reader_count = len(range(first_file, spec.parts, stride))
        record_spec = PartitionSpec(reader_count, rotated_index // stride, spec.block)
        return Partition(source.replace_paths(paths[first_file::stride]), record_spec, self.entropy)


def _validate_replicable(plan: Plan) -> None:
    _validate_unshared(plan)
    reason = plan.get_properties().partition_blocker or plan.get_checkpoint_blocker(running=False)
    if reason:
        raise ValueError(f"{PARTITION_ERROR_PREFIX}: {plan.get_label()} {reason}")


def _validate_unshared(plan: Plan) -> None:
    """The rule for inner datasets, whose sources are read only by the worker that creates them."""
    if any(map(is_stateful, plan.get_arguments().values())):
        reason = "has a stateful function, and each would have a state of its own"
    elif plan.get_properties().rate_limits:
        reason = "has a rate limit, and each would use the whole of it"
    else:
        return
    raise ValueError(
        f"{PARTITION_ERROR_PREFIX}: {plan.get_label()} {reason}; apply it to the workers' output"
    )


def _validate_deterministic(replicated: Plan, requires_seeds: bool, plan: Plan) -> None:
    properties = plan.get_properties()
    reason = get_nondeterminism_reason(plan, properties.order)
    remedy = f"put {plan.method} after {replicated.method}, or outside the workers"
    if requires_seeds and properties.randomness and properties.randomness.seed is None:
        reason = "has no seed and differs between ranks"
        remedy = f"give {plan.method} a seed"
    if reason:
        raise ValueError(
            f"{PARTITION_ERROR_PREFIX}: each would run it as far as {replicated.get_label()} and "
            f"keep its partition, but {plan.get_label()} {reason}, so elements could be "
            f"duplicated or lost; {remedy}"
        )
