"""Panes: the accumulators of incremental windows, and their aggregation into sliding windows.

A pane is a session, or the interval between two consecutive window bounds. It belongs either
entirely to a window or not at all, so each element is reduced once.
"""

import dataclasses
import math
from collections.abc import Generator
from typing import Any

from aiopipe.core.call import Call
from aiopipe.elements.isolation import copy_element
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.operators.batch.event_time import TimePoint


@dataclasses.dataclass(slots=True)
class Pane:
    start: TimePoint
    end: TimePoint
    window_index: int
    """The index of the first window that ends after `start`. It is 0 for sessions."""
    value: Any


NO_PANE = Pane(math.inf, -math.inf, 0, None)
"""It contains no time."""


def start_combine(call: Call, first: Any, second: Any) -> Any:
    """Return `call.start` of copies, since `combine` may mutate or return either argument."""
    return call.start(
        first if type(first) in SCALAR_TYPES else copy_element(first),
        second if type(second) in SCALAR_TYPES else copy_element(second),
    )


@dataclasses.dataclass(slots=True)
class PaneQueue:
    """The complete panes of one key, as a queue of two stacks that also yields their aggregate.

    Each window takes three calls of `combine` on average, however many panes it has, and no
    inverse function is needed. The fields are consistent during each call, so an aggregation that
    was interrupted or has failed continues with the call that it did not finish.
    """

    front: list[tuple[TimePoint, Any]]
    """Older panes, the oldest last: each start, and the aggregate from there to the newest."""
    back: list[tuple[TimePoint, Any]]
    """Newer panes, the oldest first: each start and value."""
    back_value: Any
    """The aggregate of `back`, unless that is empty or `is_transferring` is set."""
    is_transferring: bool
    """Whether `back` is being moved to `front`."""
    newest_start: TimePoint

    def get_saved_fields(self) -> tuple[Any, ...]:
        return self.front, self.back, self.back_value, self.is_transferring, self.newest_start

    def aggregate(
        self, panes: list[Pane], start: TimePoint, end: TimePoint, call: Call
    ) -> Generator[Any, None, Any]:
        """Return the aggregate from `start` to `end`, and yield `PENDING` while `call` waits.

        The `panes` that start before `end` move into the queue. The window must not be empty.
        """
        front = self.front
        back = self.back
        if self.is_transferring or (back and back[0][0] < start):
            yield from self._transfer_panes(start, call)
        while front and front[-1][0] < start:
            front.pop()
        while panes and panes[0].start < end:
            pane = panes[0]
            value = pane.value
            if back:
                value = start_combine(call, self.back_value, value)
                if type(value) is not call.plain:
                    value = yield from call.settle(value)
            self.back_value = value
            self.newest_start = pane.start
            back.append((pane.start, pane.value))
            del panes[0]
        if not front or not back:
            value = front[-1][1] if front else self.back_value
            return value if type(value) in SCALAR_TYPES else copy_element(value)
        value = start_combine(call, front[-1][1], self.back_value)
        if type(value) is not call.plain:
            value = yield from call.settle(value)
        return value

    def _transfer_panes(self, start: TimePoint, call: Call) -> Generator[Any]:
        front = self.front
        back = self.back
        if not self.is_transferring:
            front.clear()  # They are older than a pane that has expired.
            self.back_value = None
            self.is_transferring = True
        while back and back[-1][0] >= start:
            pane_start, value = back[-1]
            if front:
                value = start_combine(call, value, front[-1][1])
                if type(value) is not call.plain:
                    value = yield from call.settle(value)
            front.append((pane_start, value))
            back.pop()
        back.clear()
        self.is_transferring = False
