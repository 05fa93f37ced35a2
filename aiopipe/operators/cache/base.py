"""The base classes of the memory cache and the disk cache.

Only a pass that reaches the end without an error fills a cache. After any other pass, the next one
computes every element again, so a failed element is never silently missing.
"""

from typing import Any

from aiopipe.core.cardinality import Cardinality
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Properties
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, dataset


class CachePlan(Plan):
    change_rules = ChangeRules(requires_fixed_indices=True, requires_fixed_length=True)

    input: Plan = argument(dataset)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def element_spec(self) -> Any:
        return self.input.element_spec()

    def get_properties(self) -> Properties:
        return Properties(preserves_sequence=True, forwards_epoch=False)


class CacheStageBase(Stage):
    plan: CachePlan
    position: int = saved(0, key="position")
    has_started: bool = saved(False, key="begun")
    """Whether the stage has looked for a filled cache. It does so at the first poll, since another
    use of the dataset in this pipeline may fill it before then."""
    is_complete: bool = saved(False, key="complete")
    """Whether all elements are available, so that the input is closed."""

    def open_inputs(self) -> None:
        if not self.is_complete:
            self.open(self.plan.input, epoch=0)  # Every epoch must fill it with the same elements.

    def mark_complete(self) -> None:
        self.is_complete = True
        self.close_input(self.input)

    def describe_position(self) -> str | None:
        position = super().describe_position()
        return position or f"element {self.position - 1} of {self.plan.get_label()}"

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        for stage in self.inputs:
            stage.propagate_demand(min_count, max_count)
