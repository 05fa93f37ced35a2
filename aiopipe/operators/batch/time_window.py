"""`time_window`: watermarks, late elements and the order in which windows close.

Each key has an entry, whose timer is the end of its next window. The watermark is the latest time,
of all keys or of one, minus the lateness. Every window that ends by it is closed before the next
element is read. With `max_skew`, a key's watermark is the later of its own and a global one that
lags by `max_skew`. Subclasses define what an entry holds.
"""

import functools
import math
import warnings
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.stage import Stage, saved
from aiopipe.elements.registry import stored_as
from aiopipe.errors import LateError
from aiopipe.operators.batch.event_time import (
    NANOSECONDS_PER_SECOND,
    NUMBER,
    TimePoint,
    from_time_point,
    to_axis_duration,
    to_time_point,
)
from aiopipe.operators.batch.idle_input import IdleInputStage
from aiopipe.operators.batch.window_assigners import (
    NEVER,
    FixedWindowAssigner,
    SessionAssigner,
    WindowEntry,
    create_assigner,
    to_time_difference,
)
from aiopipe.operators.event_reader import EventReader
from aiopipe.operators.keyed_state import KeyedState

if TYPE_CHECKING:
    from aiopipe.operators.batch.time_window_plans import TimeWindows

NO_INITIAL: Any = object()
"""The default of `initial`, for which `None` is a valid value."""
_KEY_COUNT_WARNING_THRESHOLD = 100_000

T_co = TypeVar("T_co", covariant=True)  # Checkers would infer it to be invariant.


@stored_as("aiopipe.operators.time_window.TimeWindow")
class TimeWindow(NamedTuple, Generic[T_co]):  # noqa: UP046
    """The `elements` of one `key` whose times are from `start` up to, but not including, `end`."""

    start: Any
    end: Any
    key: Any
    elements: T_co

    @property
    def value(self) -> T_co:
        """The result of `reduce` or `collate`. It is another name of the last field."""
        return self.elements


create_window = functools.partial(tuple.__new__, TimeWindow)  # Without a Python frame.


class TimeWindowStage(Stage):
    plan: TimeWindows
    max_time: TimePoint | None = saved(None, key="latest")
    """The latest time of all keys, minus `max_skew`. Without a global watermark it is `None`."""
    entries_field: ClassVar[str]
    state: KeyedState[Any]
    assigner: FixedWindowAssigner | SessionAssigner
    lateness: TimePoint = 0
    max_skew: TimePoint = 0
    idle_input: IdleInputStage | None = None
    has_input_ended = False

    def restore_entry(self, key: Any, *fields: Any) -> WindowEntry:
        """Return the entry of a saved row, or raise `ValueError`."""
        raise NotImplementedError

    def schedule_next_window(self, entry: Any) -> None:
        """Set the timer of `entry`, which is not empty."""
        raise NotImplementedError

    def add_events(self) -> Iterator[Any]:
        """Add the events of `reader`, and close windows as the watermarks advance."""
        raise NotImplementedError

    def close_next_window(self, entry: Any) -> Iterable[Any]:
        """Close the window of `entry` that is due, call `finish_window`, and return its output."""
        raise NotImplementedError

    def open_inputs(self) -> None:
        if self.plan.idle_timeout is None:
            self.open(self.plan.input)
        else:
            prefix = f"{self.prefix}[0]"
            self.idle_input = IdleInputStage(self.plan, self.config, self.restoring, prefix)
            self.input = self.idle_input
            self.inputs.append(self.idle_input)

    def start(self) -> None:
        self.has_key_watermarks = self.plan.watermark == "key"
        self.has_global_watermark = not self.has_key_watermarks or self.plan.max_skew is not None
        self.keeps_empty_entries = self.has_key_watermarks or self.idle_input is not None
        self.reader = EventReader(self, self.plan.time, self.plan.key, self._set_kind)
        max_time = self.max_time
        is_time = max_time is None or type(max_time) in (int, float)
        self.check_restored_state(is_time, "latest", "a number or None", max_time)
        self.state = KeyedState(self, self.entries_field, self.restore_entry)
        entries = list(self.state.entries.values())
        has_kind = self.reader.kind or (max_time is None and not entries)
        self.check_restored_state(has_kind, "kind", "a kind of time", self.reader.kind)
        has_time = max_time is not None or not self.has_global_watermark or not entries
        self.check_restored_state(has_time, "latest", "a number", max_time)
        previous_lateness = self.read_optional_field("previous_lateness", "")
        if previous_lateness and self.reader.kind:
            self._preserve_watermarks(Fraction(previous_lateness), entries)
        for entry in entries:
            self.update_timer(entry)
        self.closing_entries = [
            entry for entry in entries if entry.due_time <= entry.max_time - self.lateness
        ]
        """The entries whose own watermark has passed the end of an open window."""

    def _preserve_watermarks(self, previous_lateness: Fraction, entries: list[WindowEntry]) -> None:
        """Keep a larger lateness from lowering a watermark, which would reopen closed windows."""
        if self.reader.kind != NUMBER:
            previous_lateness = Fraction(math.ceil(previous_lateness * NANOSECONDS_PER_SECOND))
        increase = max(0, self.lateness - to_time_difference(previous_lateness))
        if self.max_time is not None:
            self.max_time += increase
        for entry in entries:
            entry.max_time += increase

    def _set_kind(self, kind: str) -> None:
        plan = self.plan
        durations: dict[str, Fraction] = {
            name: to_axis_duration(name, value, kind)
            for name, value in plan.get_duration_arguments().items()
        }
        origin_kind, origin = (kind, 0) if plan.origin is None else to_time_point(plan.origin)
        if origin_kind != kind:
            raise TypeError(f"origin is a {origin_kind}, but this time is a {kind}")
        self.assigner = create_assigner(durations, origin, plan.origin, plan.collate)
        self.lateness = to_time_difference(durations["lateness"])
        self.max_skew = to_time_difference(durations.get("max_skew", Fraction(0)))

    def restore_time(self, point: TimePoint) -> Any:
        if self.reader.kind == NUMBER:
            return point
        return from_time_point(point, self.reader.kind, getattr(self.plan.origin, "tzinfo", None))

    def get_state(self) -> dict[str, Any]:
        return self.reader.get_state() | super().get_state()

    def save(self, writer: StateWriter) -> None:
        self.state.save(writer, len(self.get_buffered_elements()))
        super().save(writer)

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count if min_count == math.inf else 1, math.inf)

    # Watermarks.

    def get_global_watermark(self) -> TimePoint:
        return -math.inf if self.max_time is None else self.max_time - self.lateness

    def get_advancing_time(self) -> TimePoint:
        """Return the time above which an element advances the only watermark, if there is one."""
        if self.has_key_watermarks:
            return math.inf
        return -math.inf if self.max_time is None else self.max_time

    def get_watermark(self) -> Any:
        watermark = self.get_global_watermark()
        if self.has_key_watermarks:
            entries = list(self.state.entries.values())
            min_time = min((entry.max_time for entry in entries), default=-math.inf)
            watermark = max(watermark, min_time - self.lateness)
        return None if watermark == -math.inf else self.restore_time(watermark)

    def advance_key_watermark(self, entry: WindowEntry, time: TimePoint) -> bool:
        """Record a time of `entry`, and return whether `close_ended_windows` has work."""
        if time <= entry.max_time:
            return False
        if entry.max_time == NEVER and not self.has_global_watermark:
            self._check_key_count()
        entry.max_time = time
        if entry.due_time <= time - self.lateness:
            self.closing_entries.append(entry)
        if self.has_global_watermark:
            if self.max_time is None or time - self.max_skew > self.max_time:
                self.max_time = time - self.max_skew
            if self.state.timers[0][0] <= self.max_time - self.lateness:
                return True
        return bool(self.closing_entries)

    def _check_key_count(self) -> None:
        if len(self.state.entries) == _KEY_COUNT_WARNING_THRESHOLD:
            message = (
                f'time_window: watermark="key" holds {_KEY_COUNT_WARNING_THRESHOLD:,} keys and '
                "cannot tell which have stopped; pass max_skew, the longest lag of a key behind "
                "the latest time, to close their windows and release them"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def check_lateness(self, entry: WindowEntry | None, time: TimePoint) -> TimePoint:
        """Return the watermark of `entry`, or raise `LateError` if a window of `time` is closed."""
        max_time = NEVER if self.max_time is None else self.max_time
        if entry and entry.max_time > max_time:
            max_time = entry.max_time
        watermark = max_time - self.lateness
        is_closed_by_timeout = False
        if entry and entry.closed_until > watermark:
            watermark = entry.closed_until
            is_closed_by_timeout = True
        if time < watermark and self.assigner.is_late(entry, time, watermark):
            if self.metrics:
                self.metrics.late_count += 1
            raise LateError(self._describe_late_time(time, max_time, is_closed_by_timeout))
        return watermark

    def _describe_late_time(
        self, time: TimePoint, max_time: TimePoint, is_closed_by_timeout: bool
    ) -> str:
        if is_closed_by_timeout:
            cause = f"idle_timeout={self.plan.idle_timeout} had closed its window"
            remedies = ["increase idle_timeout"]
        else:
            skew = self.max_skew if max_time == self.max_time else 0
            cause = f"one at {self.restore_time(max_time + skew)}, too late for its window"
            remedies = [f"increase lateness to {self._to_duration(max_time - time)}"]
            if skew:
                remedies.append(f"increase max_skew to {self._to_duration(max_time + skew - time)}")
            if self.plan.key and not self.has_key_watermarks:
                remedies.append('pass watermark="key" if the keys have different clocks')
            remedies.append("combine sorted partitions with merge(order_by=...)")
        return (
            f"an element at {self.restore_time(time)} came after {cause}; {', '.join(remedies)}, "
            "or collect such elements with ignore_errors(LateError, on_error=...)"
        )

    def _to_duration(self, difference: TimePoint) -> float:
        return difference if self.reader.kind == NUMBER else difference / NANOSECONDS_PER_SECOND

    # Closing windows.

    def iter_windows(self) -> Iterator[Any]:
        """Yield what `close_next_window` yields, for every window."""
        yield from self.close_ended_windows()
        yield from self.add_events()
        while self.idle_input and self.idle_input.is_idle:
            yield from self.close_due_windows(math.inf)
            if self.has_global_watermark:
                yield from self._schedule_removals()
            self.idle_input.is_idle = False
            yield from self.add_events()
        self.has_input_ended = True
        yield from self.close_due_windows(math.inf)

    def close_due_windows(self, watermark: TimePoint) -> Iterator[Any]:
        """Close the windows of all keys that end by `watermark`, in order of their ends."""
        slice_remaining = 4  # Usually fewer windows end, and then the clock is not read.
        for entry in self.state.iter_due(watermark):
            if entry:
                if self.keeps_empty_entries and entry.is_empty():
                    self.update_timer(entry)
                else:
                    yield from self.close_next_window(entry)
            slice_remaining = slice_remaining - 1 or (yield from self.next_slice())

    def close_ended_windows(self) -> Iterator[Any]:
        """Close the windows that end by the global watermark, then those of `closing_entries`."""
        if self.max_time is not None:
            yield from self.close_due_windows(self.max_time - self.lateness)
        slice_remaining = 4
        while self.closing_entries:
            entry = self.closing_entries[-1]
            if entry.due_time <= entry.max_time - self.lateness and not entry.is_empty():
                self.state.preserve(entry)
                yield from self.close_next_window(entry)
                slice_remaining = slice_remaining - 1 or (yield from self.next_slice())
            else:
                self.closing_entries.pop()

    def finish_window(self, entry: WindowEntry, end: TimePoint) -> None:
        """Record that the window of `entry` that ends at `end` has closed."""
        if self.idle_input and self.idle_input.is_idle:
            entry.closed_until = end
        self.update_timer(entry)

    def update_timer(self, entry: WindowEntry) -> None:
        """Schedule the next window of `entry`, or remove it once it identifies no late element."""
        if not entry.is_empty():
            self.schedule_next_window(entry)
        elif self.has_input_ended or not self.keeps_empty_entries:
            self.state.remove(entry)
        elif not self.has_global_watermark or (self.idle_input and self.idle_input.is_idle):
            self.state.set_timer(entry, math.inf)
        elif self._get_own_watermark(entry) > self.get_global_watermark():
            self.state.set_timer(entry, self._get_own_watermark(entry))
        else:
            self.state.remove(entry)

    def _get_own_watermark(self, entry: WindowEntry) -> TimePoint:
        return max(entry.closed_until, entry.max_time - self.lateness)

    def _schedule_removals(self) -> Iterator[Any]:
        """Keep each entry that the idle timeout has emptied until the watermark reaches it."""
        slice_remaining = 4
        for entry in self.state.entries.values():
            self.state.set_timer(entry, self._get_own_watermark(entry))
            slice_remaining = slice_remaining - 1 or (yield from self.next_slice())
