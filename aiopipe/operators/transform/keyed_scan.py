"""`scan` with `key` or `ttl`: one state per key, which can expire.

A state expires when its key's next element is `ttl` later than its last, or when the latest time of
all keys has advanced by `ttl` since that element was read. On sorted input the two are the same.
The second bounds memory, and unlike a comparison with the latest time itself, it does not discard
the states of keys whose clocks lag by a constant offset.
"""

import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.call import Call
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Order, Properties
from aiopipe.core.saved_field import get_copy_function
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, function, optional
from aiopipe.elements.copying import snapshot
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.errors import EndOfStream
from aiopipe.operators.batch.event_time import (
    Duration,
    TimePoint,
    check_event_duration,
    to_axis_duration,
    to_exact_duration,
)
from aiopipe.operators.batch.window_assigners import to_time_difference
from aiopipe.operators.event_reader import EventReader, read_pending_event
from aiopipe.operators.keyed_state import KeyedEntry, KeyedState
from aiopipe.operators.transform.scan import Scan, ScanStage, check_pair


def make_scan_plan(*arguments: Any, key: Any, ttl: Any, time: Any) -> Plan:
    """Return a `Scan` of `arguments`, or a `KeyedScan` if any of the options is given."""
    if key is None and ttl is None and time is None:
        return Scan(*arguments)
    return KeyedScan(*arguments, key=key, ttl=ttl, time=time)  # type: ignore[misc]


class KeyedScan(Scan):
    name = "Scan"
    graph_name = "KeyedScan"

    key: Callable[[Any], Any] | None = argument(optional(function), default=None)
    ttl: Duration | None = argument(optional(check_event_duration), default=None)
    time: Callable[[Any], Any] | None = argument(optional(function), default=None)

    def validate_arguments(self) -> None:
        super().validate_arguments()
        if self.ttl is None and self.time is not None:
            raise TypeError("scan: time only determines expiry, so ttl must be given, got None")
        if self.ttl is not None and not to_exact_duration(self.ttl):
            raise ValueError(f"scan: ttl must be above 0, got {self.ttl}")

    @property
    def uses_wall_clock(self) -> bool:
        return self.ttl is not None and self.time is None

    def get_fingerprint(self) -> dict[str, Any]:
        ttl = None if self.ttl is None else str(to_exact_duration(self.ttl))
        return super().get_fingerprint() | {"ttl": ttl}

    def get_properties(self) -> Properties:
        # Unless `fn` can end the stream, the clock affects the values but not their indices.
        depends_on_clock = self.uses_wall_clock and not self.preserve_cardinality
        order = Order.CLOCK if depends_on_clock else Order.DETERMINISTIC
        return super().get_properties()._replace(order=order)

    def stage(self) -> type[Stage]:
        return KeyedScanStage


class _ScanEntry(KeyedEntry):
    __slots__ = ("expiry_time", "removal_time", "value")

    def __init__(
        self,
        key: Any,
        value: Any,
        expiry_time: TimePoint = -math.inf,
        removal_time: TimePoint = math.inf,
    ) -> None:
        self.key = key
        self.value = value
        self.expiry_time = expiry_time
        """The time of the key's latest element, plus `ttl`."""
        self.removal_time = removal_time
        """The latest time of all keys when that element was read, plus `ttl`."""

    def is_expired(self, event_time: TimePoint, max_time: TimePoint) -> bool:
        return event_time >= self.expiry_time or max_time >= self.removal_time

    def get_saved_row(self) -> tuple[Any, ...]:
        if self.removal_time == math.inf:
            return self.key, self.value
        return self.key, self.value, self.expiry_time, self.removal_time


class KeyedScanStage(ScanStage):
    plan: KeyedScan
    max_time: TimePoint | None = saved(None, key="latest")
    ttl: TimePoint = math.inf

    def start(self) -> None:
        plan = self.plan
        get_time = _read_wall_clock if plan.uses_wall_clock else plan.time
        self.reader = EventReader(self, get_time, plan.key, self._set_kind)
        self.call = Call(self, plan.fn, "step")
        self.pending_event = read_pending_event(self)
        pending_args = self.call.pending_args
        is_valid = len(pending_args) == (2 if self.pending_event else 0)
        self.check_restored_state(is_valid, "step", "the 2 arguments of an event", pending_args)
        self.states = KeyedState(self, "states", _ScanEntry)
        for entry in self.states.entries.values():
            self.states.set_timer(entry, entry.removal_time)

    def _set_kind(self, kind: str) -> None:
        plan = self.plan
        if plan.uses_wall_clock:
            self.ttl = float(to_exact_duration(plan.ttl))
        else:
            self.ttl = to_time_difference(to_axis_duration("ttl", plan.ttl, kind))

    def get_state(self) -> dict[str, Any]:
        return {"event": self.pending_event, **self.reader.get_state(), **super().get_state()}

    def save(self, writer: StateWriter) -> None:
        self.states.save(writer)
        if self.pending_event:  # The unfinished call may later mutate this entry.
            self.states.get_for_update(self.pending_event[2])
        super().save(writer)

    def get_buffered_elements(self) -> Collection[Any]:
        return self.states.get_rows()

    def poll(self) -> Iterator[Any]:
        return iter(()) if self.ended else self._scan_events()

    def _scan_events(self) -> Iterator[Any]:
        plan = self.plan
        call = self.call
        pending_args = call.pending_args
        states = self.states
        get_entry = states.entries.get
        snapshots = states.snapshots
        timers = states.timers
        copy_initial = get_copy_function(plan.initial)
        has_ttl = plan.ttl is not None
        has_specs = plan.state_spec is not None or plan.output_spec is not None
        max_time = -math.inf if self.max_time is None else self.max_time
        for event in self._resume_events():
            if event is PENDING:
                yield PENDING
                continue
            element, event_time, key = event
            entry = get_entry(key)
            if snapshots and entry:
                states.preserve(entry)
            live_entry = entry
            if has_ttl and entry and entry.is_expired(event_time, max_time):
                live_entry = None
            if pending_args:  # The unfinished call may have mutated the state.
                state = pending_args[0]
                pending_args.clear()
                if live_entry:
                    live_entry.value = state
            elif live_entry:
                state = live_entry.value
            else:
                state = copy_initial() if copy_initial else plan.initial
            try:
                result = call.start(state, element)
                if type(result) is not tuple:
                    self.pending_event = (None, event_time, key)  # `pending_args` has the element.
                    result = yield from call.settle(result, state, element)
                    self.pending_event = None
                    check_pair(result)
                elif call.plain is None:  # `settle` detects that the function is synchronous.
                    yield from call.settle(result)
                if len(result) != 2:
                    check_pair(result)
                state, output = result
                if has_specs:
                    self._check_specs(state, output)
            except Exception as error:
                self.pending_event = None
                if pending_args and live_entry:
                    live_entry.value = pending_args[0]
                if isinstance(error, EndOfStream) and not plan.preserve_cardinality:
                    pending_args.clear()
                    self.ended = True
                    self.close_input(self.input)
                    break
                raise call.blame(error, element)
            if entry:
                entry.value = state
            else:
                entry = states.add(_ScanEntry(key, state))
            if has_ttl:
                if event_time > max_time:
                    max_time = self.max_time = event_time
                expiry_time = event_time + self.ttl
                if expiry_time > entry.expiry_time or not live_entry:
                    entry.expiry_time = expiry_time
                entry.removal_time = max_time + self.ttl
                states.set_timer(entry, entry.removal_time)
                if timers[0][0] <= max_time:
                    states.remove_expired(max_time)
            if type(output) not in SCALAR_TYPES and type(state) not in SCALAR_TYPES:
                self.accumulator = state
                output = snapshot(output, self._copy_if_aliased)
                self.accumulator = None
            yield output

    def _resume_events(self) -> Iterable[Any]:
        if self.pending_event is None:
            return self.reader.poll()
        _, event_time, key = self.pending_event
        self.pending_event = None
        return itertools.chain([(self.call.pending_args[1], event_time, key)], self.reader.poll())


def _read_wall_clock(element: Any) -> float:
    """Return the system time, which unlike a monotonic clock is still valid after a restart."""
    return time.time()
