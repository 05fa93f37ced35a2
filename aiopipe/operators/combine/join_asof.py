"""`join_asof`: pairs each left element with the latest right element that is not after it."""

import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.call import Call
from aiopipe.core.cardinality import Cardinality
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Properties
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, dataset, function, optional
from aiopipe.elements.isolation import copy_element
from aiopipe.elements.spec import Spec
from aiopipe.operators.batch.event_time import (
    NANOSECONDS_PER_SECOND,
    NUMBER,
    TimePoint,
    check_event_duration,
    is_timedelta,
    to_exact_duration,
)
from aiopipe.operators.combine.sorted_input import SortedInput, SortedInputsStage
from aiopipe.operators.keyed_state import KeyedEntry, KeyedState
from aiopipe.operators.keys import normalize_key


class JoinAsof(Plan):
    name = graph_name = "JoinAsof"

    left: Plan = argument(dataset)
    right: Plan = argument(dataset)
    time: Callable[[Any], Any] = argument(function)
    key: Callable[[Any], Any] | None = argument(optional(function), default=None)
    tolerance: Any = argument(optional(check_event_duration), default=None)

    def cardinality(self) -> Cardinality:
        return self.left.cardinality()

    def element_spec(self) -> Any:
        return self.left.element_spec(), Spec()

    def get_properties(self) -> Properties:
        return Properties(element_inputs=(self.left,))

    def stage(self) -> type[Stage]:
        return JoinAsofStage


class _LatestElement(KeyedEntry):
    __slots__ = ("element", "point")

    def __init__(self, key: Any, point: TimePoint, element: Any) -> None:
        self.key = key
        self.point = point
        self.element = element

    def get_saved_row(self) -> tuple[Any, ...]:
        return self.key, self.point, self.element


class JoinAsofStage(SortedInputsStage):
    plan: JoinAsof

    def start(self) -> None:
        self.start_inputs(self.plan.time, "time", ("left", "right"))
        # An element remains its input's head during this call, so the call need not be saved.
        self.key_call = Call(self, self.plan.key, None) if self.plan.key else None
        self.latest = KeyedState(self, "latest", _LatestElement)
        self.tolerance: float | None = None
        """In the unit of the points. It is `None` until their kind is known."""

    def poll(self) -> Iterator[Any]:
        self.raise_if_failed()
        left, right = self.sorted_inputs
        left_pairs = left.call.pairs(self.inputs[0].poll())
        right_pairs = right.call.pairs(self.inputs[1].poll())
        while True:
            if not left.head:
                yield from left.read_head(left_pairs)
                if not left.head:
                    return
            tolerance = self._start_timers() if self.tolerance is None else self.tolerance
            while not right.has_ended:
                if not right.head:
                    yield from right.read_head(right_pairs)
                if not right.head or right.point > left.point:
                    break
                key = (yield from self._compute_key(right)) if self.key_call else None
                element = right.head.pop()
                if left.point - right.point <= tolerance:
                    self._store_element(key, right.point, element, tolerance)
            key = (yield from self._compute_key(left)) if self.key_call else None
            if self.latest.timers:
                self._remove_expired(left.point, tolerance)
            entry = self.latest.entries.get(key)
            self.current_index = left.index
            if entry is None or left.point - entry.point > tolerance:
                yield left.head.pop(), None
            else:
                yield left.head.pop(), copy_element(entry.element)  # It can match again.

    def _start_timers(self) -> float:
        """Set and return `tolerance`, and start the timers of the restored entries."""
        tolerance = self.tolerance = self._convert_tolerance(self.plan.tolerance)
        for entry in self.latest.entries.values():
            self.latest.set_timer(entry, entry.point + tolerance)
        return tolerance

    def _convert_tolerance(self, tolerance: Any) -> float:
        if tolerance is None:
            return math.inf
        if self.kind != NUMBER:
            return int(to_exact_duration(tolerance) * NANOSECONDS_PER_SECOND)
        if is_timedelta(tolerance):
            message = f"join_asof: tolerance must be a number like the times, got {tolerance!r}"
            raise self.set_fatal_error(TypeError(message))
        return int(tolerance) if tolerance == int(tolerance) else float(tolerance)

    def _compute_key(self, sorted_input: SortedInput) -> Generator[Any, None, Any]:
        """Return the key of the input's head. If that fails, the head is consumed."""
        call = self.key_call
        assert call
        self.current_index = sorted_input.index
        element = sorted_input.head[0]
        call.pending_args.clear()
        try:
            key = call.start(element)
            if type(key) is not call.plain:
                key = yield from call.settle(key, element)
            key = normalize_key(key)
            hash(key)
        except Exception as error:
            sorted_input.head.clear()
            raise call.blame(error, element)
        return key

    def _store_element(self, key: Any, point: TimePoint, element: Any, tolerance: float) -> None:
        if entry := self.latest.get_for_update(key):
            entry.point = point
            entry.element = element
        else:
            entry = self.latest.add(_LatestElement(key, point, element))
        self.latest.set_timer(entry, point + tolerance)

    def _remove_expired(self, point: TimePoint, tolerance: float) -> None:
        for entry in self.latest.iter_due(point):
            if entry is None:
                continue
            if point - entry.point <= tolerance:  # The tolerance is inclusive, and timers are too.
                return
            self.latest.remove(entry)

    def save(self, writer: StateWriter) -> None:
        self.latest.save(writer)
        super().save(writer)
