"""The operator that keeps one partition of its input. `partition_plan` inserts it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from aiopipe.core.block_stage import BlockStage
from aiopipe.core.cardinality import Cardinality, map_finite_cardinality
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import Plan, StageFactory
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, dataset
from aiopipe.elements.failure import Failure
from aiopipe.elements.registry import stored_as


@stored_as("aiopipe.operators.deal.Share")
class PartitionSpec(NamedTuple):
    """One partition of a stream whose blocks are assigned round-robin. The field names are stored.

    Attributes:
        parts: The number of partitions.
        part: The index of this partition.
        block: The number of consecutive elements that go to one partition.
        dealt: The number of elements that were assigned before this stream began.
    """

    parts: int
    part: int
    block: int = 1
    dealt: int = 0

    def contains_index(self, index: int) -> bool:
        return (self.dealt + index) // self.block % self.parts == self.part

    def count_elements(self, length: int) -> int:
        """Return how many of the first `length` elements of the stream are in this partition."""
        return self._count_before(self.dealt + length) - self._count_before(self.dealt)

    def to_input_indices(self, indices: Any) -> Any:
        """Convert an index in this partition, or an array of them, to indices in the stream."""
        rounds, offsets = divmod(indices + self._count_before(self.dealt), self.block)
        return (rounds * self.parts + self.part) * self.block + offsets - self.dealt

    def skip_elements(self, count: int | None) -> PartitionSpec:
        """Return the partition of the stream that follows `count` elements, or else one block."""
        return self._replace(dealt=self.dealt + (self.block if count is None else count))

    def scale_blocks(self, factor: int) -> PartitionSpec:
        """Return the same partition of a stream with `factor` elements for each of this one's."""
        return self._replace(block=self.block * factor, dealt=self.dealt * factor)

    def to_unit_blocks(self) -> PartitionSpec:
        return self._replace(block=1, dealt=self.dealt // self.block)

    def _count_before(self, index: int) -> int:
        rounds, offset = divmod(index, self.parts * self.block)
        return rounds * self.block + min(max(offset - self.part * self.block, 0), self.block)


class Partition(Plan):
    """One partition of an input, which all workers run with one `entropy` and so identically."""

    name = graph_name = "Deal"
    change_rules = ChangeRules(
        selects_indices=True, requires_fixed_indices=True, continues_after_end=True
    )

    input: Plan = argument(dataset)
    spec: PartitionSpec = argument(key="share")
    entropy: int = argument()

    def cardinality(self) -> Cardinality:
        return map_finite_cardinality(self.input.cardinality(), self.spec.count_elements)

    def element_spec(self) -> Any:
        return self.input.element_spec()

    def get_fingerprint(self) -> dict[str, Any]:
        return {
            "parts": self.spec.parts,
            "part": self.spec.part,
            "block": self.spec.block,
            "dealt": self.spec.dealt,
            "entropy": self.entropy,
        }

    def get_label(self) -> str:
        return f"{self.method}({self.spec.parts}, {self.spec.part})"

    def __repr__(self) -> str:
        return f"{self.input!r}.{self.get_label()}"

    def stage(self) -> StageFactory:
        return IndexedPartitionStage if self.input.get_access_level() else PartitionStage


class IndexedPartitionStage(BlockStage):
    """Pushes its indices down, so that the elements of other partitions are never computed."""

    plan: Partition

    def open_inputs(self) -> None:
        plan = self.plan
        length = plan.get_known_length()
        index_map = self.config.index_map.compose(plan.spec.to_input_indices, length)
        self.open(plan.input, index_map=index_map, base_seed=(plan.entropy,))

    def poll(self) -> Iterator[Any]:
        return self.input.poll()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, max_count)


class PartitionStage(Stage):
    plan: Partition
    position: int = saved(0, key="position")
    """The number of input elements that have been read."""

    def open_inputs(self) -> None:
        self.open(self.plan.input, base_seed=(self.plan.entropy,))

    def poll(self) -> Iterator[Any]:
        contains_index = self.plan.spec.contains_index
        for item in self.input.outcomes():
            if item is not PENDING:
                self.position += 1
                if not contains_index(self.position - 1):
                    continue
                if type(item) is Failure:
                    item.throw()
            yield item
