"""Window assigners: the bounds of fixed, calendar and session windows, and their key buffers."""

import datetime as dt
import functools
import heapq
import math
from bisect import bisect_left, bisect_right
from fractions import Fraction
from typing import Any

from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.operators.batch.event_time import (
    DAY,
    TimePoint,
    add_local_days,
    to_exact_duration,
)
from aiopipe.operators.batch.window_copies import (
    WindowCopier,
    are_flat_tuples,
    update_window_copier,
)
from aiopipe.operators.keyed_state import KeyedEntry

_MAX_MOVED_PER_ELEMENT = 1024
"""Moving this many list items costs about as much as passing one element through a heap."""


NEVER = -math.inf


class WindowEntry(KeyedEntry):
    """The open windows of one key."""

    __slots__ = ("closed_until", "max_time")

    max_time: TimePoint
    """The latest time of the key if it has its own watermark, and otherwise `NEVER`."""
    closed_until: TimePoint
    """The end of the key's last window that an idle timeout has closed, or `NEVER`."""

    def is_empty(self) -> bool:
        """Return whether the key has no open window."""
        raise NotImplementedError

    def get_first_time(self) -> TimePoint:
        """Return the start of the first open session."""
        raise NotImplementedError

    def get_saved_watermarks(self) -> tuple[TimePoint, ...]:
        """Return the optional last items of the saved row."""
        if self.max_time == self.closed_until == NEVER:
            return ()
        return self.max_time, self.closed_until

    def restore_watermarks(self, watermarks: list[Any]) -> None:
        if not {*map(type, watermarks)} <= {int, float}:
            raise ValueError("expected times")
        if watermarks:
            self.max_time, self.closed_until = watermarks


class KeyBuffer(WindowEntry):
    """The elements of one key that are in open windows.

    The earliest are in the sorted lists `times` and `elements`. Where an insertion or a deletion
    would move too many list items, the tail goes to the heap `overflow` until its window ends.
    """

    __slots__ = (
        "arrival_index",
        "can_append",
        "checked_count",
        "cursor",
        "elements",
        "overflow",
        "times",
    )

    def __init__(
        self,
        key: Any,
        times: list[TimePoint],
        elements: list[Any],
        cursor: int | None,
    ) -> None:
        self.max_time = self.closed_until = NEVER
        self.key = key
        self.times = times
        self.elements = elements
        self.cursor = cursor
        """The index of the first open window, or of the first session's last known element."""
        self.can_append = False
        """Whether an element from the last time on needs no check but the global watermark."""
        self.overflow: list[tuple[TimePoint, int, Any]] = []
        """Each time in it is greater than the last of `times`, which is then not empty."""
        self.arrival_index = 0
        """Keeps equal times in `overflow` in order of arrival."""
        self.checked_count = 0
        """How many of the first elements were tested for mutability by an earlier window."""

    def is_empty(self) -> bool:
        return not self.times

    def get_first_time(self) -> TimePoint:
        return self.times[0]

    def get_saved_row(self) -> list[Any]:
        return [self.key, *self.get_sorted_contents(), self.cursor, *self.get_saved_watermarks()]

    def insert_element(self, time: TimePoint, element: Any, watermark: TimePoint) -> int:
        """Add an element, and return its index, or `len(times)` if it went to `overflow`."""
        times = self.times
        if self.overflow and time > times[-1]:
            self._push_overflow(time, element)
            return len(times)
        index = bisect_right(times, time)
        # Before the watermark the tail is part of an open session, and would be loaded again.
        if len(times) - index > _MAX_MOVED_PER_ELEMENT and time >= watermark:
            self._spill_tail(index)
        times.insert(index, time)
        self.elements.insert(index, element)
        return index

    def load_before(self, end: TimePoint) -> None:
        """Move the elements whose time is less than `end` from `overflow` to the lists."""
        while self.overflow and self.overflow[0][0] < end:
            self._pop_overflow()

    def drop_first(self, count: int) -> None:
        times = self.times
        if count and len(times) > count * _MAX_MOVED_PER_ELEMENT:
            self._spill_tail(bisect_right(times, times[count]))
        del times[:count], self.elements[:count]
        while self.overflow and (not times or self.overflow[0][0] == times[-1]):
            self._pop_overflow()

    def get_sorted_contents(self) -> tuple[list[TimePoint], list[Any]]:
        """Return new lists of all times and elements, including those in `overflow`."""
        if not self.overflow:
            return self.times[:], self.elements[:]
        times, _, elements = zip(*sorted(self.overflow), strict=True)
        return [*self.times, *times], [*self.elements, *elements]

    def _spill_tail(self, start: int) -> None:
        for time, element in zip(self.times[start:], self.elements[start:], strict=True):
            self._push_overflow(time, element)
        del self.times[start:], self.elements[start:]

    def _push_overflow(self, time: TimePoint, element: Any) -> None:
        self.arrival_index += 1
        heapq.heappush(self.overflow, (time, self.arrival_index, element))

    def _pop_overflow(self) -> None:
        time, _, element = heapq.heappop(self.overflow)
        self.times.append(time)
        self.elements.append(element)


class FixedWindowAssigner:
    """Tumbling and sliding windows. Each bound is rounded once, so adjacent windows share it."""

    def __init__(self, origin: Fraction, size: Fraction, shift: Fraction, collate: Any) -> None:
        self.scale = math.lcm(origin.denominator, size.denominator, shift.denominator)
        self.origin = int(origin * self.scale)
        self.size = int(size * self.scale)
        self.shift = int(shift * self.scale)
        self.overlaps = size > shift
        self._has_integer_grid = self.scale == 1
        self._collate = collate
        self._copy_window: WindowCopier | None = None

    def get_bound(self, index: int, offset: int) -> TimePoint:
        scaled = self.origin + index * self.shift + offset
        return scaled if self.scale == 1 else scaled / self.scale

    def find_first_ending_after(self, time: TimePoint) -> int:
        if self._has_integer_grid and type(time) is int:
            return (time - self.origin - self.size) // self.shift + 1
        return self._find_first_bound_after(time, self.size)

    def _find_first_bound_after(self, time: TimePoint, offset: int) -> int:
        index = self._find_last_bound_by(time, offset) + 1
        if self.get_bound(index, offset) <= time:  # The bound was rounded down to `time`.
            index = self._find_last_bound_by(Fraction(time) + Fraction(math.ulp(time)) / 2, offset)
            while self.get_bound(index, offset) <= time:
                index += 1
        return index

    def _find_last_bound_by(self, time: TimePoint | Fraction, offset: int) -> int:
        numerator, denominator = time.as_integer_ratio()
        return (numerator * self.scale // denominator - self.origin - offset) // self.shift

    def is_late(self, entry: WindowEntry | None, time: TimePoint, watermark: TimePoint) -> bool:
        index = self.find_first_ending_after(time)
        return self.get_bound(index, 0) <= time and self.get_bound(index, self.size) <= watermark

    def find_pane_bounds(self, time: TimePoint) -> tuple[TimePoint, TimePoint, int]:
        """Return the nearest window bounds around `time`, and the first window that ends later."""
        first_index = self.find_first_ending_after(time)
        next_index = self._find_first_bound_after(time, 0)
        start = max(self.get_bound(first_index - 1, self.size), self.get_bound(next_index - 1, 0))
        end = min(self.get_bound(first_index, self.size), self.get_bound(next_index, 0))
        return start, end, first_index

    def find_next_window(self, buffer: KeyBuffer) -> int:
        index = self.find_first_ending_after(buffer.times[0])
        cursor = buffer.cursor
        return index if cursor is None or cursor < index else cursor

    def get_next_end(self, buffer: KeyBuffer) -> TimePoint:
        return self.get_bound(self.find_next_window(buffer), self.size)

    def close_window(self, buffer: KeyBuffer) -> tuple[TimePoint, list[Any]]:
        """Close the next window of `buffer`, and return its start and its elements."""
        index = self.find_next_window(buffer)
        times = buffer.times
        start = self.get_bound(index, 0)
        next_start = self.get_bound(index + 1, 0)
        if buffer.overflow:
            buffer.load_before(max(buffer.due_time, next_start))
        stop = bisect_left(times, buffer.due_time)
        elements = buffer.elements[bisect_left(times, start) : stop]
        drop_count = bisect_left(times, next_start)
        if self.overlaps:
            unchecked = buffer.elements[buffer.checked_count : stop]
            if not (unchecked and type(unchecked[0]) is tuple and are_flat_tuples(unchecked)):
                for element in unchecked:
                    if type(element) not in SCALAR_TYPES:
                        self._copy_window = update_window_copier(
                            self._copy_window, element, self._collate
                        )
            buffer.checked_count = stop - drop_count
        buffer.cursor = index + 1
        buffer.drop_first(drop_count)
        return start, self._copy_window(elements) if self._copy_window else elements


class CalendarWindowAssigner(FixedWindowAssigner):
    """Windows that start every whole number of days, at the local time of day of `origin`."""

    def __init__(
        self, origin: int, size: Fraction, shift: Fraction, collate: Any, zone: dt.tzinfo
    ) -> None:
        super().__init__(Fraction(origin), size, shift, collate)
        self._has_integer_grid = False
        self._add_days = functools.lru_cache(256)(functools.partial(add_local_days, origin, zone))

    def get_bound(self, index: int, offset: int) -> TimePoint:
        start_day = index * self.shift // DAY
        if offset % DAY:
            return self._add_days(start_day) + offset
        return self._add_days(start_day + offset // DAY)

    def _find_first_bound_after(self, time: TimePoint, offset: int) -> int:
        index = self._find_last_bound_by(time, offset) + 1  # Exact for a constant UTC offset.
        while self.get_bound(index, offset) <= time:
            index += 1
        while self.get_bound(index - 1, offset) > time:
            index -= 1
        return index


class SessionAssigner:
    """Windows that end `gap` after their last element."""

    def __init__(self, gap: TimePoint) -> None:
        self.gap = gap

    def is_late(self, entry: WindowEntry | None, time: TimePoint, watermark: TimePoint) -> bool:
        """Outside an open session, `time` may belong to a session that has been emitted."""
        return entry is None or entry.is_empty() or time < entry.get_first_time()

    def get_next_end(self, buffer: KeyBuffer) -> TimePoint:
        times = buffer.times
        gap = self.gap
        last = buffer.cursor or 0
        while True:
            while last + 1 < len(times) and times[last + 1] < times[last] + gap:
                last += 1
            if not buffer.overflow or buffer.overflow[0][0] >= times[last] + gap:
                break
            buffer.load_before(times[last] + gap)
        buffer.cursor = last
        return times[last] + gap

    def close_window(self, buffer: KeyBuffer) -> tuple[TimePoint, list[Any]]:
        count = (buffer.cursor or 0) + 1
        start = buffer.times[0]
        elements = buffer.elements[:count]
        buffer.cursor = None
        buffer.drop_first(count)
        return start, elements


def create_assigner(
    durations: dict[str, Fraction], origin_point: TimePoint, origin: Any, collate: Any
) -> FixedWindowAssigner | SessionAssigner:
    if "gap" in durations:
        return SessionAssigner(to_time_difference(durations["gap"]))
    size = durations["size"]
    shift = durations.get("shift", size)
    zone = origin.tzinfo if isinstance(origin, dt.datetime) else None
    if zone is not None and shift % DAY == 0:
        return CalendarWindowAssigner(int(origin_point), size, shift, collate, zone)
    return FixedWindowAssigner(to_exact_duration(origin_point), size, shift, collate)


def to_time_difference(duration: Fraction) -> TimePoint:
    return int(duration) if duration.denominator == 1 else float(duration)
