"""The stage that yields the elements of a buffer that was removed from the pipeline."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from aiopipe.core.change_rules import CARRYOVER_FIELD
from aiopipe.core.stage import Stage
from aiopipe.elements.failure import Failure


class CarryoverStage(Stage):
    """A substage that yields restored elements, and then those of its owner, which is its input."""

    def open_inputs(self) -> None:
        """The caller creates the input, and passes it to `set_input`."""

    def set_input(self, stage: Stage) -> None:
        self.input = stage
        self.inputs.append(stage)

    def start(self) -> None:
        self.elements: deque[Any] = self.read_saved_field(CARRYOVER_FIELD, deque())
        self._has_read_input = False

    def get_state(self) -> dict[str, Any]:
        return {CARRYOVER_FIELD: self.elements} if self.elements else {}

    def poll(self) -> Iterator[Any]:
        for element in self.drain(self.elements):
            if type(element) is Failure:
                element.throw()
            yield element
        self._has_read_input = True
        yield from self.input.poll()

    def describe_position(self) -> str | None:
        if self._has_read_input:
            return super().describe_position()
        return "an element of a removed buffer"

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, max_count)
