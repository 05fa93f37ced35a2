"""`filter`: keeps the elements that satisfy a predicate."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aiopipe.core.call import Call
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.driver import PENDING
from aiopipe.core.fusion import fusible_step
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Partitioning, Properties
from aiopipe.core.stage import Stage, saved
from aiopipe.core.state_transfer import BufferTransfer
from aiopipe.core.validators import argument, dataset, function

_PROPERTIES = Properties(
    partitioning=Partitioning.PUSH_DOWN,
    is_elementwise=True,
    state_transfer=BufferTransfer("buffer", call_key="call"),
)


class Filter(Plan):
    name = graph_name = "Filter"
    change_rules = ChangeRules(
        placeholder_arguments={"predicate": bool},
        buffer_keys=("call", "buffer"),
        drops_elements=True,
    )

    input: Plan = argument(dataset)
    predicate: Callable[[Any], Any] = argument(function)

    def element_spec(self) -> Any:
        return self.input.element_spec()

    def get_properties(self) -> Properties:
        return _PROPERTIES

    def stage(self) -> type[Stage]:
        return FilterStage


class FilterStage(Stage):
    plan: Filter
    buffer: deque[Any] = saved(deque(), key="buffer")
    """Inputs that resharding transferred from the checkpoints of other ranks."""

    def start(self) -> None:
        self.call = Call(self, self.plan.predicate)

    def release(self) -> None:
        self.call.release()

    def poll(self) -> Iterator[Any]:
        inputs = self.input.poll()
        if self.buffer:
            inputs = itertools.chain(self.drain(self.buffer), inputs)
        return self._filter_elements(self.call.resume(inputs))

    @fusible_step
    def _filter_elements(self, elements: Iterable[Any]) -> Iterator[Any]:
        call = self.call
        start = call.start
        plain = call.plain
        # The result that needs no further test. `settle` must see the first result of each type.
        accepted = True if plain is bool else PENDING
        for element in elements:
            if element is PENDING:
                yield PENDING
                continue
            try:
                keep = start(element)
                if keep is not accepted:
                    if type(keep) is not plain:
                        keep = yield from call.settle(keep, element)
                        start = call.start
                        plain = call.plain
                        accepted = True if plain is bool else PENDING
                    if not keep:
                        continue
            except Exception as error:
                raise call.blame(error, element)
            yield element

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, math.inf)
