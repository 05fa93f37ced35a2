"""Base classes of the operators that select elements by index."""

from collections.abc import Iterator
from typing import Any

from aiopipe.core.block_stage import BlockStage
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.plan import AccessLevel, Plan, StageFactory, if_selected
from aiopipe.core.properties import Properties
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument, dataset
from aiopipe.indexing.index_map import IndexFunction, Indices
from aiopipe.indexing.table import MappedTable, Table

_PROPERTIES = Properties(is_positional=True)


class IndexSelection(Plan):
    """An operator whose elements are those of its input at certain indices."""

    change_rules = ChangeRules(selects_indices=True)

    input: Plan = argument(dataset)

    def create_index_function(self, config: StageConfig) -> IndexFunction:
        """Return the function from output indices to indices of an indexed input."""
        raise NotImplementedError

    def get_sorting_indices(self) -> Indices | None:
        """Return the output indices in the order of the input, or `None` if that is their order.

        It is not called for an operator that declares `randomness`.
        """
        return None

    def get_streaming_stage(self) -> StageFactory:
        """Return the stage for an input that is read sequentially."""
        raise NotImplementedError

    def validate_epoch(self, epoch: int) -> None:
        """Raise `ValueError` if selecting other elements in `epoch` than in 0 would leak data."""

    def element_spec(self) -> Any:
        return self.input.element_spec()

    def get_access_level(self) -> AccessLevel:
        return self.input.get_access_level()

    def create_table(self, config: StageConfig) -> Table:
        self.validate_epoch(config.epoch)
        return MappedTable(self.create_input_tables(config)[0], self.create_index_function(config))

    def get_properties(self) -> Properties:
        return _PROPERTIES

    def stage(self) -> StageFactory:
        if self.get_access_level() >= AccessLevel.INDEXED:
            return IndexSelectionStage
        return if_selected(IndexSelectionStage, self.get_streaming_stage())


class IndexSelectionStage(BlockStage):
    """Pushes its indices down to the input. It has no state, and no element passes through it."""

    plan: IndexSelection

    def open_inputs(self) -> None:
        plan = self.plan
        plan.validate_epoch(self.config.epoch)
        index_function = plan.create_index_function(self.config)
        index_map = self.config.index_map.compose(index_function, plan.get_known_length())
        self.open(plan.input, index_map=index_map)

    def poll(self) -> Iterator[Any]:
        return self.input.poll()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, max_count)
