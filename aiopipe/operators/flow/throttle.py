"""`throttle`: delays elements to enforce a rate limit."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

from aiopipe.core.call import Call
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Properties
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, boolean, dataset
from aiopipe.execution.rate_limit import RateLimitGroup, check_rate_limits
from aiopipe.operators.flow.index_forwarding import FORWARDING_KEY, ObservingPlan


class Throttle(ObservingPlan):
    name = graph_name = "Throttle"
    change_rules = ChangeRules(
        placeholder_arguments={"rate": 1e9},
        index_forwarding_key=FORWARDING_KEY,
        buffer_keys=("held",),
    )

    input: Plan = argument(dataset)
    rate: RateLimitGroup = argument(check_rate_limits, tuning=True)
    forwards_indices: bool = argument(boolean, default=False)

    def get_label(self) -> str:
        return f"throttle({self.rate!r})"

    def __repr__(self) -> str:
        return f"{self.input!r}.{self.get_label()}"

    def get_properties(self) -> Properties:
        return Properties(
            preserves_indices=self.forwards_indices, preserves_sequence=True, rate_limits=self.rate
        )

    def stage(self) -> type[Stage]:
        return ThrottleStage


class ThrottleStage(Stage):
    plan: Throttle
    waiting_elements: list[Any] = saved([], key="held")
    """The element that waits for the rate limit. It is yielded as soon as it is charged."""

    def start(self) -> None:
        waiting = self.waiting_elements
        rate = self.plan.rate
        self.check_restored_state(len(waiting) <= 1, "held", "at most one element", waiting)
        # Given the element itself, `Call` would copy it.
        self.acquire = Call(self, lambda _: rate.acquire(waiting[0]), None, is_tracked=False)

    def poll(self) -> Iterator[Any]:
        if self.waiting_elements:
            yield from self._acquire_and_yield()
        try_acquire = self.plan.rate.try_charge
        clock = time.monotonic if self.context.blocking else asyncio.get_running_loop().time
        for element in self.input.poll():
            if element is PENDING or try_acquire(clock):
                yield element
            else:
                self.waiting_elements.append(element)
                yield from self._acquire_and_yield()

    def _acquire_and_yield(self) -> Iterator[Any]:
        try:
            yield from self.acquire.settle(self.acquire.start(None), None)
        except Exception as error:
            raise self.blame(error, element=self.waiting_elements.pop())
        yield self.waiting_elements.pop()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, max_count)
