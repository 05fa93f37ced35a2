"""Incremental time windows, which keep one accumulator per key and pane instead of elements."""

import functools
import itertools
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.call import Call
from aiopipe.core.driver import PENDING
from aiopipe.core.saved_field import get_copy_function
from aiopipe.operators.batch.event_time import TimePoint
from aiopipe.operators.batch.pane_fast_path import PaneFastPath
from aiopipe.operators.batch.panes import NO_PANE, Pane, PaneQueue, start_combine
from aiopipe.operators.batch.time_window import TimeWindow, TimeWindowStage, create_window
from aiopipe.operators.batch.window_assigners import NEVER, FixedWindowAssigner, WindowEntry
from aiopipe.operators.event_reader import read_pending_event
from aiopipe.operators.keyed_state import KeyedState

if TYPE_CHECKING:
    from aiopipe.operators.batch.time_window_plans import AggregatedTimeWindows

_get_start = attrgetter("start")


class _PaneEntry(WindowEntry):
    __slots__ = ("last_pane", "panes", "queue", "window_index")

    def __init__(self, key: Any, panes: list[Pane], window_index: int) -> None:
        self.key = key
        self.max_time = self.closed_until = NEVER
        self.panes = panes
        """The panes that can still receive elements, sorted by time."""
        self.last_pane = NO_PANE
        """The last of `panes`, if an element within its bounds needs no further check."""
        self.queue: PaneQueue | None = None
        """The panes that are in a closed window and also in an open one."""
        self.window_index = window_index
        """The index of the next window to close."""

    def is_empty(self) -> bool:
        return not self.panes and self.queue is None

    def get_first_time(self) -> TimePoint:
        return self.panes[0].start

    def get_saved_row(self) -> tuple[Any, ...]:
        panes = [(pane.start, pane.end, pane.window_index, pane.value) for pane in self.panes]
        queue = self.queue and self.queue.get_saved_fields()
        return self.key, panes, queue, self.window_index, *self.get_saved_watermarks()


class AggregateWindowStage(TimeWindowStage):
    state: KeyedState[_PaneEntry]
    plan: AggregatedTimeWindows
    assigner: Any
    entries_field = "panes"
    active_entry: _PaneEntry | None = None
    """The entry that may be mutated after the current wait, without another lookup."""

    def start(self) -> None:
        plan = self.plan
        self.reduce = Call(self, plan.reduce, "reduce")
        # It receives copies of the saved state, so its arguments need not be saved.
        self.combine = Call(self, plan.combine or _reject_overlap, None)
        self.pending_event = read_pending_event(self)
        self.copy_initial = get_copy_function(plan.initial)
        self.has_sessions = plan.gap is not None
        self.pane_bounds = NO_PANE
        """The bounds of the latest new pane, which other keys are likely to need."""
        self.get_window_bounds = functools.lru_cache(256)(self._compute_window_bounds)
        super().start()
        pending_args = self.reduce.pending_args
        is_valid = not pending_args or (len(pending_args) == 2 and self.pending_event)
        self.check_restored_state(is_valid, "reduce", "the 2 arguments of an event", pending_args)

    def restore_entry(self, key: Any, *fields: Any) -> _PaneEntry:
        panes, queue, window_index, *watermarks = fields
        if type(panes) is not list or not {*map(type, [*panes, queue or ()])} <= {tuple, list}:
            raise TypeError("expected a list of panes and a queue, each as a tuple of fields")
        entry = _PaneEntry(key, list(itertools.starmap(Pane, panes)), window_index)
        entry.queue = None if queue is None else PaneQueue(*queue)
        entry.restore_watermarks(watermarks)
        if type(window_index) is not int or not all(pane.start < pane.end for pane in entry.panes):
            raise ValueError("expected a window index, and panes that end after their start")
        return entry

    def get_state(self) -> dict[str, Any]:
        return {"event": self.pending_event, **super().get_state()}

    def save(self, writer: StateWriter) -> None:
        super().save(writer)
        if self.active_entry:
            self.state.preserve(self.active_entry)

    def get_buffered_elements(self) -> Collection[Any]:
        return self.state.get_rows()

    def poll(self) -> Iterator[Any]:
        return self.iter_windows()

    # Adding elements.

    def add_events(self) -> Iterator[Any]:
        state = self.state
        get_entry = state.entries.get
        snapshots = state.snapshots
        timers = state.timers
        reduce = self.reduce
        has_sessions = self.has_sessions
        has_key_watermarks = self.has_key_watermarks
        for event in self._resume_events():
            if event is PENDING:
                yield PENDING
                continue
            element, time, key = event
            entry: Any = get_entry(key)
            pane = entry.last_pane if entry else NO_PANE
            if snapshots and entry:
                state.preserve(entry)
            replaced = None
            try:
                if time >= pane.end or time < pane.start:
                    self.check_lateness(entry, time)
                    pane, replaced = self._find_pane(entry.panes if entry else [], time)
                    if reduce.pending_args:  # The unfinished call may have mutated the accumulator.
                        pane.value = reduce.pending_args[0]
                        reduce.pending_args.clear()
                    elif has_sessions and replaced and replaced.stop > replaced.start:
                        first, second = entry.panes[replaced]
                        value = start_combine(self.combine, first.value, second.value)
                        pane.value = yield from self.settle_call(self.combine, value, event, entry)
                value = reduce.start(pane.value, element)
                if type(value) is not reduce.plain:
                    value = yield from self.settle_call(reduce, value, event, entry, pane.value)
            except Exception as error:
                self.pending_event = None
                if reduce.pending_args:
                    pane.value = reduce.pending_args[0]
                raise reduce.blame(error, element)
            pane.value = value
            if entry is None:
                entry = self.append_pane(None, key, pane)
            elif replaced:
                self._insert_pane(entry, pane, replaced)
            elif has_sessions:
                pane.start = min(pane.start, time)
                pane.end = max(pane.end, time + self.assigner.gap)
            if has_key_watermarks:
                if self.advance_key_watermark(entry, time):
                    yield from self.close_ended_windows()
            elif self.max_time is None or time > self.max_time:
                self.max_time = time
                if timers[0][0] <= time - self.lateness:
                    yield from self.close_due_windows(time - self.lateness)

    def _resume_events(self) -> Iterable[Any]:
        if self.pending_event is None:
            has_shared_panes = not self.has_sessions and not self.has_key_watermarks
            if has_shared_panes and not self.reader.has_unfinished_call():
                return PaneFastPath(self).poll()
            return self.reader.poll()
        element, time, key = self.pending_event
        self.pending_event = None
        if self.reduce.pending_args:
            element = self.reduce.pending_args[1]
        if entry := self.state.entries.get(key):
            entry.last_pane = NO_PANE  # Only the slow path restores the accumulator.
        return itertools.chain([(element, time, key)], self.reader.poll())

    def settle_call(
        self, call: Call, result: Any, event: Any, entry: _PaneEntry | None, accumulator: Any = None
    ) -> Any:
        """Return `call.settle(result)`. Meanwhile, checkpoints include `event`."""
        self.pending_event = event
        self.active_entry = entry
        value = yield from call.settle(result, accumulator, event[0])
        self.pending_event = None
        return value

    def _find_pane(self, panes: list[Pane], time: TimePoint) -> tuple[Pane, slice | None]:
        """Return the pane of `time` and, if it is new, the slice of `panes` that it replaces."""
        if not panes or time >= panes[-1].start:
            index = len(panes)
        else:
            index = bisect_right(panes, time, key=_get_start)
        previous = panes[index - 1] if index and time < panes[index - 1].end else None
        if not self.has_sessions:
            if previous:
                return previous, None
            bounds = self.pane_bounds
            if not bounds.start <= time < bounds.end:
                start, end, window_index = self.assigner.find_pane_bounds(time)
                self.pane_bounds = Pane(start, end, window_index, None)
            return self.create_pane(), slice(index, index)
        end = time + self.assigner.gap
        following = panes[index] if index < len(panes) and panes[index].start < end else None
        if previous and following:
            return Pane(previous.start, following.end, 0, None), slice(index - 1, index + 1)
        if session := previous or following:
            return session, None
        self.pane_bounds = Pane(time, end, 0, None)
        return self.create_pane(), slice(index, index)

    def create_pane(self) -> Pane:
        """Return a pane that has `pane_bounds` and no elements."""
        bounds = self.pane_bounds
        value = self.copy_initial() if self.copy_initial else self.plan.initial
        return Pane(bounds.start, bounds.end, bounds.window_index, value)

    def append_pane(self, entry: _PaneEntry | None, key: Any, pane: Pane) -> _PaneEntry:
        """Add `pane` after all panes of `entry`, or to a new entry of `key` if that is `None`."""
        if entry is None:
            entry = self.state.add(_PaneEntry(key, [pane], pane.window_index))
            end = pane.end if self.has_sessions else self.get_window_bounds(pane.window_index)[1]
            self.state.set_timer(entry, end)
        else:
            entry.panes.append(pane)
            if entry.queue is None and len(entry.panes) == 1:
                entry.window_index = pane.window_index
                self.schedule_next_window(entry)
        entry.last_pane = pane
        return entry

    def _insert_pane(self, entry: _PaneEntry, pane: Pane, replaced: slice) -> None:
        entry.panes[replaced] = [pane]
        entry.last_pane = entry.panes[-1]
        if replaced.start == 0 and entry.queue is None:
            entry.window_index = pane.window_index
            self.schedule_next_window(entry)

    # Closing windows.

    def _compute_window_bounds(self, index: int) -> tuple[Any, ...]:
        """Return the start, the end, the next window's start, and the first two as times."""
        assigner: FixedWindowAssigner = self.assigner
        start = assigner.get_bound(index, 0)
        end = assigner.get_bound(index, assigner.size)
        next_start = assigner.get_bound(index + 1, 0)
        return start, end, next_start, self.restore_time(start), self.restore_time(end)

    def schedule_next_window(self, entry: _PaneEntry) -> None:
        if not self.has_sessions:
            self.state.set_timer(entry, self.get_window_bounds(entry.window_index)[1])
        else:
            self.state.set_timer(entry, entry.panes[0].end)

    def _close_session(self, entry: _PaneEntry) -> Iterator[Any]:
        pane = entry.panes[0]
        if pane.end != entry.due_time:  # The session has grown.
            self.schedule_next_window(entry)
            return
        del entry.panes[0]
        if not entry.panes:
            entry.last_pane = NO_PANE
        self.finish_window(entry, pane.end)
        start_time = self.restore_time(pane.start)
        yield TimeWindow(start_time, self.restore_time(pane.end), entry.key, pane.value)

    def close_next_window(self, entry: _PaneEntry) -> Iterable[Any]:
        if self.has_sessions:
            return self._close_session(entry)
        panes = entry.panes
        if len(panes) == 1 and entry.queue is None and not self.keeps_empty_entries:
            start, end, next_start, start_time, end_time = self.get_window_bounds(
                entry.window_index
            )
            pane = panes[0]
            if start <= pane.start and pane.end == end <= next_start:  # A key's only window.
                self.state.remove(entry)
                return (create_window((start_time, end_time, entry.key, pane.value)),)
        return self._close_fixed_window(entry)

    def _close_fixed_window(self, entry: _PaneEntry) -> Iterator[Any]:
        start, end, next_start, start_time, end_time = self.get_window_bounds(entry.window_index)
        panes = entry.panes
        queue = entry.queue
        while panes and panes[0].start < start:  # It is between two windows.
            del panes[0]
        if queue is None and (not panes or panes[0].start >= end):
            self._advance_window(entry, next_start)
            self.update_timer(entry)
            return
        if queue is None and panes[0].end == end <= next_start:  # One pane, of this window alone.
            value = panes.pop(0).value
        else:
            if queue is None:
                queue = entry.queue = PaneQueue([], [], None, False, NEVER)
            self.active_entry = entry
            try:
                value = yield from queue.aggregate(panes, start, end, self.combine)
            except Exception as error:
                self._advance_window(entry, next_start)
                self.finish_window(entry, end)
                raise self.blame(error, f"the window from {start_time} to {end_time}")
        self._advance_window(entry, next_start)
        if entry.queue is None or self.idle_input:
            self.finish_window(entry, end)
        else:  # What `finish_window` would do, in 2 calls instead of 6.
            self.state.set_timer(entry, self.get_window_bounds(entry.window_index)[1])
        yield create_window((start_time, end_time, entry.key, value))

    def _advance_window(self, entry: _PaneEntry, next_start: TimePoint) -> None:
        panes = entry.panes
        while panes and panes[0].start < next_start:  # It is between windows, or failed to combine.
            del panes[0]
        if not panes or entry.last_pane.window_index <= entry.window_index:
            entry.last_pane = NO_PANE
        entry.window_index += 1
        if entry.queue is None or entry.queue.newest_start < next_start:
            entry.queue = None
            if panes:
                entry.window_index = max(entry.window_index, panes[0].window_index)


def _reject_overlap(first: Any, second: Any) -> None:
    raise TypeError("a clock change makes these windows overlap, so combine must be given")
