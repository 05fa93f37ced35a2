"""Time windows of elements, which are sorted by time and held once however many windows overlap."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from aiopipe.core.call import Call
from aiopipe.core.driver import PENDING
from aiopipe.core.stage import saved
from aiopipe.operators.batch.event_time import TimePoint
from aiopipe.operators.batch.time_window import TimeWindowStage, create_window
from aiopipe.operators.batch.window_assigners import (
    CalendarWindowAssigner,
    FixedWindowAssigner,
    KeyBuffer,
)
from aiopipe.operators.keyed_state import KeyedState


class ElementWindowStage(TimeWindowStage):
    state: KeyedState[KeyBuffer]
    entries_field = "tracks"
    pending_header: tuple[Any, ...] = saved((), key="heading")
    """The start, end and key of the window that is being collated."""

    def start(self) -> None:
        super().start()
        entries = self.state.entries.values()
        self.state.element_count = sum(len(buffer.times) for buffer in entries)
        self.collate = Call(self, self.plan.collate, "window")
        is_complete = len(self.pending_header) == 3 or not self.collate.pending_args
        self.check_restored_state(
            is_complete, "heading", "a start, end and key", self.pending_header
        )

    def restore_entry(self, key: Any, *fields: Any) -> KeyBuffer:
        times, elements, cursor, *watermarks = fields
        is_valid = (
            type(times) is type(elements) is list
            and len(times) == len(elements)
            and (times or watermarks)
            and {*map(type, times)} <= {int, float}
            and isinstance(cursor, int | None)
        )
        if not is_valid:
            raise ValueError("expected times, elements and a window index")
        # The times determine these cursors, also if the rules of the time zone have changed.
        assigner = self.assigner if self.reader.kind else None
        is_calendar = isinstance(assigner, CalendarWindowAssigner) and not assigner.overlaps
        if is_calendar or self.plan.gap is not None:
            cursor = None
        buffer = KeyBuffer(key, times, elements, cursor)
        buffer.restore_watermarks(watermarks)
        return buffer

    def poll(self) -> Iterator[Any]:
        for elements in self.collate.over(self.iter_windows()):
            if elements is PENDING:
                yield PENDING
            else:
                pending_header = self.pending_header
                self.pending_header = ()
                yield create_window((*pending_header, elements))

    def add_events(self) -> Iterator[Any]:
        state = self.state
        get_buffer = state.entries.get
        snapshots = state.snapshots
        timers = state.timers
        has_key_watermarks = self.has_key_watermarks
        max_time = self.get_advancing_time()
        watermark = self.get_global_watermark()
        # This inlines `reader.poll`, whose generator would add a third to the cost of an element.
        reader = self.reader
        time_call = reader.time_call
        key_call = reader.key_call
        has_key = self.plan.key is not None
        number_type = None  # The type of the latest time, if it needed no conversion.
        lateness = self.lateness
        key = None
        time: Any
        time, elements = reader.resume_input()
        for element in elements:
            if element is PENDING:
                yield PENDING
                continue
            try:
                if time is None:
                    time = time_call.start(element)
                    # The difference is NaN for a float that is not finite, and otherwise 0.
                    if type(time) is not number_type or (number_type is float and time - time):
                        time_type = type(time)
                        if time_type is not time_call.plain:
                            time = yield from time_call.settle(time, element)
                        time = reader.convert_time(time)
                        number_type = time_type if time_type in (int, float) else None
                        lateness = self.lateness
            except Exception as error:
                raise time_call.blame(error, element)
            if has_key:
                try:
                    key = key_call.start(element)
                    if type(key) is not reader.plain_key_type:
                        key = yield from reader.settle_key(key, element, time)
                except Exception as error:
                    raise key_call.blame(error, element)
            buffer = get_buffer(key)
            if (
                buffer
                and buffer.can_append
                and (time >= max_time or (time >= buffer.times[-1] and time >= watermark))
                and not snapshots
            ):
                buffer.times.append(time)
                buffer.elements.append(element)
            else:
                try:
                    buffer = self._insert_element(element, time, key)
                except Exception as error:
                    raise self.blame(error, element=element)
            state.element_count += 1
            if time > max_time:
                max_time = self.max_time = time
                watermark = time - lateness
                if timers[0][0] <= watermark:
                    yield from self.close_due_windows(watermark)
            elif has_key_watermarks:
                if self.advance_key_watermark(buffer, time):
                    yield from self.close_ended_windows()
                watermark = self.get_global_watermark()
            time = None

    def _insert_element(self, element: Any, time: TimePoint, key: Any) -> KeyBuffer:
        buffer = self.state.entries.get(key)
        if buffer and self.state.snapshots:
            self.state.preserve_row(buffer)
        watermark = self.check_lateness(buffer, time)
        if buffer is None:
            buffer = self.state.add(KeyBuffer(key, [], [], None))
        index = buffer.insert_element(time, element, watermark)
        buffer.can_append = buffer.times[-1] >= watermark and not buffer.overflow
        if isinstance(self.assigner, FixedWindowAssigner):
            if index == 0:
                self.schedule_next_window(buffer)
        elif index == 0:
            # A lower bound suffices, and the exact end would cost a scan of the whole session.
            buffer.cursor = None
            self.state.set_timer(buffer, time + self.assigner.gap)
        elif buffer.cursor is not None and index < buffer.cursor:
            buffer.cursor = index  # The elements after it can have moved to `overflow`.
        return buffer

    def schedule_next_window(self, entry: KeyBuffer) -> None:
        self.state.set_timer(entry, self.assigner.get_next_end(entry))

    def close_next_window(self, entry: KeyBuffer) -> Iterable[Any]:
        end = entry.due_time
        if self.plan.gap is not None:
            self.schedule_next_window(entry)  # The session may have grown.
            if end != entry.due_time:
                return ()
        self.state.element_count -= len(entry.times) + len(entry.overflow)
        start, elements = self.assigner.close_window(entry)
        self.state.element_count += len(entry.times) + len(entry.overflow)
        if entry.overflow or not entry.times:
            entry.can_append = False
        if not elements:  # With a shift above the size, some elements fall between windows.
            self.update_timer(entry)
            return ()
        self.finish_window(entry, end)
        self.pending_header = (self.restore_time(start), self.restore_time(end), entry.key)
        return (elements,)

    def get_buffered_elements(self) -> Collection[Any]:
        return self.state.get_elements(_get_elements)


def _get_elements(buffer: KeyBuffer) -> list[Any]:
    return buffer.elements + [element for _, _, element in buffer.overflow[:]]
