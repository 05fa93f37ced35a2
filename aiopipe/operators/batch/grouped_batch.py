"""`batch` with `key` or `max_wait`, and `bucket_by_length`."""

import bisect
import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from aiopipe.core.cardinality import INFINITE, UNKNOWN, Cardinality
from aiopipe.core.change_rules import Effect, SavedOperator
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Order, Partitioning, Properties
from aiopipe.core.stage import Stage
from aiopipe.core.validators import (
    argument,
    boolean,
    dataset,
    each,
    function,
    integer,
    optional,
    positive,
    seconds,
)
from aiopipe.elements.padding import DEFAULT_PADDER, Padder
from aiopipe.elements.sequences import sequence_length
from aiopipe.elements.spec import Spec
from aiopipe.elements.stacking import get_collated_spec, stack
from aiopipe.operators.batch.batch import Batch, BatchRules
from aiopipe.operators.batch.grouping import GroupStage, TimedGroupStage
from aiopipe.operators.batch.pad import check_collate


def make_batch_plan(
    input: Plan, size: int, drop_remainder: bool, collate: Any, max_wait: Any, key: Any
) -> Plan:
    if max_wait is None and key is None:
        return Batch(input, size, drop_remainder, collate)
    return GroupedBatch(input, size, drop_remainder, collate, max_wait, key)


class _Grouped(Plan):
    name = graph_name = "_Grouped"

    input: Plan = argument(dataset)

    def validate_arguments(self: Any) -> None:
        if self.drop_remainder and self.max_wait is not None:
            raise ValueError(
                f"{self.method}: drop_remainder must be False with max_wait={self.max_wait}, "
                "which emits short batches, got True"
            )

    def cardinality(self) -> Cardinality:
        count = self.input.cardinality()
        return count if count in (0, INFINITE) else UNKNOWN

    def get_properties(self: Any) -> Properties:
        return Properties(
            partitioning=Partitioning.REGROUP,
            order=Order.DETERMINISTIC if self.max_wait is None else Order.CLOCK,
        )

    def stage(self: Any) -> type[Stage]:
        return GroupStage if self.max_wait is None else TimedGroupStage


class _GroupedBatchRules(BatchRules):
    def adapt_state(self, operator: SavedOperator) -> Effect:
        """Move the full batches of a smaller size from the incomplete groups to the output."""
        grouper = dataclasses.replace(operator, prefix=f"{operator.prefix}[0]")
        if operator.has_other_identity and grouper.has_field("groups"):
            size = operator.plan.size
            complete_groups = operator.read_field("finished", deque())
            incomplete_groups: list[Any] = []
            for key, rows in grouper.read_field("groups", []):
                for batch in itertools.batched(rows, size, strict=False):
                    groups = complete_groups if len(batch) == size else incomplete_groups
                    groups.append((key, list(batch)))
            operator.write_field("finished", complete_groups)
            grouper.write_field("groups", incomplete_groups)
        return super().adapt_state(operator)


class GroupedBatch(_Grouped):
    name = "Batch"
    graph_name = "GroupedBatch"
    change_rules = _GroupedBatchRules(changeable_keys=("size",))
    size: int = argument(positive)
    drop_remainder: bool = argument(boolean, default=False)
    collate: Callable[[list[Any]], Any] = argument(check_collate, default=stack)
    max_wait: float | None = argument(optional(seconds), default=None, tuning=True)
    key: Callable[[Any], Any] | None = argument(optional(function), default=None)

    def get_fingerprint(self) -> dict[str, Any]:
        # A plain `batch` has no saved field for the elements that the worker has read.
        return super().get_fingerprint() | ({} if self.key else {"max_wait": "given"})

    def element_spec(self) -> Any:
        row_count = self.size if self.drop_remainder else None
        return get_collated_spec(self.collate, self.input.element_spec(), row_count)

    @property
    def key_function(self) -> Callable[[Any], Any] | None:
        return self.key

    @property
    def min_batch_size(self) -> int:
        return self.size

    def compute_key(self, key_result: Any) -> Any:
        return key_result

    def get_batch_size(self, key: Any) -> int:
        return self.size

    def collate_group(self, group: tuple[Any, list[Any]]) -> Any:
        return self.collate(group[1])


def _check_batch_sizes(name: str, sizes: Any) -> Any:
    return (each(positive) if hasattr(sizes, "__len__") else positive)(name, sizes)


class BucketByLength(_Grouped):
    name = graph_name = "BucketByLength"

    boundaries: Sequence[int] = argument(each(positive))
    batch_sizes: Any = argument(_check_batch_sizes)
    drop_remainder: bool = argument(boolean, default=False)
    length: Callable[[Any], Any] = argument(function, default=sequence_length)
    collate: Callable[..., Any] = argument(check_collate, default=DEFAULT_PADDER)
    pad_to_boundary: bool = argument(boolean, default=False)
    max_wait: float | None = argument(optional(seconds), default=None, tuning=True)

    def validate_arguments(self) -> None:
        super().validate_arguments()
        boundaries = list(self.boundaries)
        sizes = self.batch_sizes
        if not boundaries or any(lower >= upper for lower, upper in itertools.pairwise(boundaries)):
            raise ValueError(
                f"{self.method}: boundaries must be nonempty and increasing, got {boundaries}"
            )
        if isinstance(sizes, tuple) and len(sizes) != len(boundaries) + 1:
            raise ValueError(
                f"{self.method}: batch_sizes must be one size, or {len(boundaries) + 1} of them "
                f"(one more than the boundaries), got {list(sizes)}"
            )
        if self.pad_to_boundary and not isinstance(self.collate, Padder):
            raise ValueError(
                f"{self.method}: collate must be ap.pad(...) with pad_to_boundary=True, "
                f"got {self.collate!r:.100}"
            )

    def get_fingerprint(self) -> dict[str, Any]:
        sizes = [self.get_batch_size(bucket) for bucket in range(len(self.boundaries) + 1)]
        return super().get_fingerprint() | {
            "boundaries": list(self.boundaries),
            "batch_sizes": sizes,
        }

    def element_spec(self) -> Any:
        if self.pad_to_boundary:
            return Spec()
        row_count = (
            self.batch_sizes if self.drop_remainder and type(self.batch_sizes) is int else None
        )
        return get_collated_spec(self.collate, self.input.element_spec(), row_count)

    @property
    def key_function(self) -> Callable[[Any], Any]:
        return self.length

    @property
    def min_batch_size(self) -> int:
        return min(map(self.get_batch_size, range(len(self.boundaries) + 1)))

    def compute_key(self, key_result: Any) -> int:
        length = key_result if type(key_result) is int else integer("the length", key_result)
        if self.pad_to_boundary and length >= self.boundaries[-1]:
            raise ValueError(
                f"with pad_to_boundary=True a length must be below the last boundary, "
                f"{self.boundaries[-1]}, got {length}"
            )
        return bisect.bisect_right(self.boundaries, length)

    def get_batch_size(self, key: int) -> int:
        sizes = self.batch_sizes
        return int(sizes[key] if isinstance(sizes, tuple) else sizes)

    def collate_group(self, group: tuple[int, list[Any]]) -> Any:
        bucket, rows = group
        if self.pad_to_boundary:
            return self.collate(rows, self.boundaries[bucket] - 1)
        return self.collate(rows)
