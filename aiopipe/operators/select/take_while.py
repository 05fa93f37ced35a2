"""The `take_while` and `skip_while` operators."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from aiopipe.core.call import Call
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Properties, Termination
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, dataset, function


class While(Plan):
    name = graph_name = "While"

    input: Plan = argument(dataset)
    predicate: Callable[[Any], Any] = argument(function)

    def element_spec(self) -> Any:
        return self.input.element_spec()


class TakeWhile(While):
    name = graph_name = "TakeWhile"

    def get_properties(self) -> Properties:
        return Properties(termination=Termination.EARLY)

    def stage(self) -> type[Stage]:
        return TakeWhileStage


class SkipWhile(While):
    name = graph_name = "SkipWhile"

    def stage(self) -> type[Stage]:
        return SkipWhileStage


class WhileStage(Stage):
    plan: While
    all_matched: bool = saved(True, key="holds")
    """Whether the predicate has been true of every element so far."""

    def start(self) -> None:
        self.call = Call(self, self.plan.predicate)

    def _evaluate_predicate(self) -> Iterator[Any]:
        """Yield each input element after updating `all_matched` with it."""
        for pair in self.call.pairs(self.input.poll()):
            if pair is PENDING:
                yield PENDING
                continue
            element, result = pair
            try:
                self.all_matched = bool(result)
            except Exception as error:
                raise self.blame(error, element=element)
            yield element


class TakeWhileStage(WhileStage):
    def open_inputs(self) -> None:
        if self.all_matched:
            self.open(self.plan.input)

    def poll(self) -> Iterator[Any]:
        if not self.all_matched:
            return
        for element in self._evaluate_predicate():
            if not self.all_matched:
                self.close_input(self.input)
                return
            yield element

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        for stage in self.inputs:
            # Any element may be the last, whatever the consumer requests.
            stage.propagate_demand(1, max_count)


class SkipWhileStage(WhileStage):
    def poll(self) -> Iterator[Any]:
        if self.all_matched:
            for element in self._evaluate_predicate():
                if element is PENDING:
                    yield PENDING
                elif not self.all_matched:
                    yield element
                    break
            else:
                return
        yield from self.input.poll()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, math.inf if self.all_matched else max_count)
