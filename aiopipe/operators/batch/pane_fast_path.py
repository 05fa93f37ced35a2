"""The fast path of incremental fixed windows with a global watermark.

Most elements fall into the newest pane, and close no window. They are reduced without creating an
event or converting their time, which is compared with the bounds of the pane as it is.
The stage's `max_time` is brought up to date before any other code can read it.
"""

import datetime as dt
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aiopipe.core.driver import PENDING
from aiopipe.operators.batch.event_time import NUMBER, NUMPY, from_time_point

if TYPE_CHECKING:
    from aiopipe.operators.batch.aggregate_windows import AggregateWindowStage


class PaneFastPath:
    """A replacement for `EventReader.poll` that omits the events that it has reduced itself."""

    def __init__(self, stage: AggregateWindowStage) -> None:
        self._stage = stage
        self._points: tuple[Any, Any] = (None, None)
        self._times: tuple[Any, Any] = (None, None)

    def _get_range(self) -> tuple[Any, Any, Any, Any]:
        """Return the type of eligible times, their bounds, and the start point of their pane."""
        stage = self._stage
        state = stage.state
        kind = stage.reader.kind
        time_type = stage.reader.time_call.plain
        bounds = stage.pane_bounds
        is_comparable = time_type in ((int, float) if kind == NUMBER else (dt.datetime,))
        has_pane = bounds.start < bounds.end and state.timers
        if not is_comparable or not has_pane or kind == NUMPY or state.snapshots:
            return None, None, None, None
        if stage.get_window_bounds(bounds.window_index)[1] <= stage.get_global_watermark():
            return None, None, None, None  # The pane's first window has closed.
        points = (bounds.start, min(bounds.end, state.timers[0][0] + stage.lateness))
        if points != self._points:
            self._points = points
            # Datetimes have whole microseconds, so the start is rounded up. The bounds are in UTC,
            # since datetimes of one time zone are compared by their local time.
            start = points[0] if kind == NUMBER else points[0] + 999
            self._times = (
                from_time_point(start, kind, None),
                from_time_point(points[1], kind, None),
            )
        return time_type, *self._times, bounds.start

    def _record_time(self, time: Any) -> None:
        stage = self._stage
        if time is not None and stage.max_time is not None:
            stage.max_time = max(stage.max_time, stage.reader.convert_time(time))

    def poll(self) -> Iterator[Any]:
        stage = self._stage
        reader = stage.reader
        time_call = reader.time_call
        key_call = reader.key_call
        reduce = stage.reduce
        get_entry = stage.state.entries.get
        elements = iter(stage.input.poll())
        while True:
            time_type, start, end, pane_start = self._get_range()
            start_time = time_call.start
            start_key = key_call.start
            start_reduce = reduce.start
            value_type = reduce.plain
            latest: Any = None
            is_new_pane = False
            call = None  # The call to blame. It is `None` while the input is polled.
            try:
                for element in elements:
                    if element is PENDING:
                        break
                    call = time_call
                    time = start_time(element)
                    if type(time) is not time_type or not start <= time < end:
                        break
                    call = key_call
                    key = start_key(element)
                    entry = get_entry(key)
                    if entry is not None:
                        pane = entry.last_pane
                        if pane.start is not pane_start and pane.start != pane_start:
                            if entry.panes and entry.panes[-1].end > pane_start:
                                break  # The key has this pane or a later one.
                            if entry.closed_until > pane_start:
                                break  # After an idle timeout, the element may be late.
                            is_new_pane = True
                            pane = stage.create_pane()
                    elif type(key) is str or type(key) is int:
                        is_new_pane = True
                        pane = stage.create_pane()
                    else:
                        break
                    call = reduce
                    value = start_reduce(pane.value, element)
                    if type(value) is not value_type:
                        break
                    pane.value = value
                    if is_new_pane:
                        stage.append_pane(entry, key, pane)
                        is_new_pane = False
                    if latest is None or time > latest:
                        latest = time
                    call = None
                else:
                    self._record_time(latest)
                    return
                self._record_time(latest)
                # Continue with the step at which the element left the loop.
                event = PENDING
                if call is time_call:
                    if type(time) is not time_call.plain:
                        time = yield from time_call.settle(time, element)
                    point = reader.convert_time(time)
                    call = key_call
                    key = key_call.start(element)
                elif call:
                    point = reader.convert_time(time)
                if call is key_call:
                    event = (element, point, (yield from reader.settle_key(key, element, point)))
                elif call is reduce:
                    event = (element, point, entry.key if entry else key)
                    pane.value = yield from stage.settle_call(
                        reduce, value, event, entry, pane.value
                    )
                    if is_new_pane:
                        stage.append_pane(entry, key, pane)
                    self._record_time(time)
                    continue
            except Exception as error:
                self._record_time(latest)
                if call is None:
                    raise
                stage.pending_event = None
                if reduce.pending_args:
                    pane.value = reduce.pending_args[0]
                raise call.blame(error, element)
            yield event
