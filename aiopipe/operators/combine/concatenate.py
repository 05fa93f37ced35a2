"""`concatenate`: yields the elements of each input in sequence."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np

from aiopipe.core.block_stage import BlockResult, BlockStage, TableStage
from aiopipe.core.cardinality import INFINITE, UNKNOWN, Cardinality
from aiopipe.core.change_rules import ChangeRules, Effect, SavedOperator
from aiopipe.core.driver import END, PENDING
from aiopipe.core.fusion import flatten_chunks, iter_chunks
from aiopipe.core.plan import (
    AccessLevel,
    Plan,
    StageFactory,
    has_live_source,
    if_selected,
    make_input_prefix,
)
from aiopipe.core.properties import Partitioning, Properties
from aiopipe.core.retained_inputs import RetainingStage
from aiopipe.core.stage import Stage, saved
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument, dataset, each
from aiopipe.elements.failure import Failure
from aiopipe.elements.spec import merge_specs
from aiopipe.indexing.index_map import INT64_LIMIT, Indices, make_index_range
from aiopipe.indexing.table import JoinedTable, Table, describe_layout


def sum_cardinalities(counts: list[Cardinality]) -> Cardinality:
    if INFINITE in counts:
        return INFINITE
    return UNKNOWN if UNKNOWN in counts else sum(c for c in counts if isinstance(c, int))


class _ConcatenateRules(ChangeRules):
    def extend_input(self, operator: SavedOperator, index: int, effect: Effect) -> Effect:
        if operator.is_selected:
            return super().extend_input(operator, index, effect)
        # Only the last input is retained, so any other that has ended has rejected the change.
        finished_count = operator.require_field("finished", 0)
        operator.write_field("finished", min(finished_count, index))
        return effect._replace(may_have_ended=finished_count > index)


class Concatenate(Plan):
    name = graph_name = "Concatenate"
    change_rules = _ConcatenateRules(continues_after_end=True)

    input: Plan = argument(dataset)
    others: tuple[Plan, ...] = argument(each(dataset))

    @classmethod
    def create_flattened(cls, first: Plan, other: Any) -> Concatenate:
        """Return one wide plan for a chain of calls, since a deep one would overflow the stack."""
        second = dataset("concatenate: other", other)
        if isinstance(first, Concatenate):
            return cls(first.input, (*first.others, second))
        return cls(first, (second,))

    def cardinality(self) -> Cardinality:
        return sum_cardinalities([plan.cardinality() for plan in self.get_inputs()])

    def element_spec(self) -> Any:
        return merge_specs(plan.element_spec() for plan in self.get_inputs())

    def get_access_level(self) -> AccessLevel:
        if self.get_known_length() is None:
            return AccessLevel.NONE
        return min(plan.get_access_level() for plan in self.get_inputs())

    def get_bounds(self) -> list[int]:
        """Return the first index of each input, followed by the total length."""
        return [
            0,
            *itertools.accumulate(plan.get_known_length() or 0 for plan in self.get_inputs()),
        ]

    def create_table(self, config: StageConfig) -> Table:
        return ConcatenateTable(self.create_input_tables(config), self.get_bounds())

    def get_properties(self) -> Properties:
        return Properties(partitioning=Partitioning.PUSH_DOWN, is_positional=True)

    def stage(self) -> StageFactory:
        selected = TableStage if self.get_access_level() is AccessLevel.STORED else RoutingStage
        return if_selected(selected, ConcatenateStage)


class ConcatenateTable(JoinedTable):
    def __init__(self, tables: list[Table], bounds: list[int]) -> None:
        self._tables = tables
        self._bounds = np.array(bounds, np.int64 if bounds[-1] < INT64_LIMIT else object)
        nonempty_tables = list(itertools.compress(tables, np.diff(self._bounds)))
        self.is_stackable = self.is_numeric = (
            all(table.is_numeric for table in nonempty_tables)
            and len(
                {
                    describe_layout(table.read_columns(make_index_range(0, 1)))
                    for table in nonempty_tables
                }
            )
            == 1
        )

    def locate_indices(self, indices: Indices) -> tuple[Indices, Indices]:
        part_indices = self._bounds.searchsorted(indices, "right") - 1
        return part_indices, indices - self._bounds[part_indices]

    def get_part(self, part_index: int) -> Table:
        return self._tables[part_index]


class RoutingStage(Stage):
    """Restricts the index map to each input, and reads the inputs in the order of the map."""

    plan: Concatenate
    position: int = saved(0, key="position")
    """The next read position in the index map."""

    def open_inputs(self) -> None:
        plans = self.plan.get_inputs()
        self.bounds = self.plan.get_bounds()
        self.consumed_position = [self.position]
        """The read position reached, in a cell that the inputs' index maps share."""
        for index, plan in enumerate(plans):
            index_map = self.config.index_map.restrict_to_range(
                self.bounds[index], self.bounds[index + 1], self.consumed_position
            )
            self.open(plan, make_input_prefix(self.prefix, index, len(plans)), index_map=index_map)

    def poll(self) -> Iterator[Any]:
        streams: dict[Stage, Iterator[Any]] = {}
        while True:
            slice_size = yield from self.next_slice()
            read_positions, indices = self.config.index_map.read_indices(self.position, slice_size)
            if not read_positions:
                return
            for read_position, index in zip(read_positions, indices.tolist(), strict=True):
                self.consumed_position[0] = read_position - 1
                source = self.input = self.inputs[bisect.bisect(self.bounds, index) - 1]
                if source not in streams:
                    streams[source] = source.outcomes()
                while (item := next(streams[source], END)) is PENDING:
                    yield PENDING
                self.check_restored_state(
                    item is not END, "position", "consistent with the inputs", self.position
                )
                self.position = read_position
                if type(item) is Failure:
                    item.throw()
                yield item

    def describe_position(self) -> str | None:
        return self.input.describe_position()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(1, max_count)


class ConcatenateStage(BlockStage, RetainingStage):
    plan: Concatenate
    finished_count: int = saved(0, key="finished")
    """How many inputs have ended. `inputs` holds the rest."""

    def open_inputs(self) -> None:
        plans = self.plan.get_inputs()
        if self.finished_count == len(plans):
            self.restore_closed_inputs([len(plans) - 1])
        for index in range(self.finished_count, len(plans)):
            self.open(plans[index], make_input_prefix(self.prefix, index, len(plans)))

    def poll(self) -> Iterator[Any]:
        if all(stage.yields_chunks for stage in self.inputs):
            return flatten_chunks(self._read_inputs(iter_chunks))
        return self._read_inputs(iter)

    def _read_inputs(self, iter_items: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        while self.inputs:
            yield from iter_items(self.inputs[0].poll())
            if self._is_at_live_input():
                return
            self._end_input()

    def _is_at_live_input(self) -> bool:
        """Whether the current input is the last one and live, so a later run reads it again."""
        return len(self.inputs) == 1 and has_live_source(self.inputs[0].plan)

    def _end_input(self) -> None:
        if len(self.inputs) == 1:
            self.retain_input(self.inputs[0])
        self.close_input(self.inputs[0])
        self.finished_count += 1

    def read_block(self, max_count: int) -> BlockResult:
        while self.inputs:
            if (block := cast(BlockStage, self.inputs[0]).read_block(max_count)) is not END:
                return block
            if self._is_at_live_input():
                break
            self._end_input()
        return END  # type: ignore[no-any-return]

    def describe_position(self) -> str | None:
        return self.inputs[0].describe_position() if self.inputs else None

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        if self.inputs:
            self.inputs[0].propagate_demand(min_count, max_count)
