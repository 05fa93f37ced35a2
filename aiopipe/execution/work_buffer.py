"""The reorder buffer of a concurrent map: a bounded buffer whose entries complete out of order.

Three parties share it, possibly on different threads. The reader adds items, the workers take them
from `call_queue` and complete them, and the consumer removes completed items from `elements`.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from aiopipe.core.bounded_buffer import BoundedBuffer
from aiopipe.core.stage import Stage
from aiopipe.elements.failure import Failure
from aiopipe.execution.call_log import CallLog
from aiopipe.execution.key_sequencer import KeySequencer
from aiopipe.execution.work_item import UNSET, WorkItem

_SHRINK_TOLERANCE_DIVISOR = 1 << 16  # 4 KiB of the default `max_bytes`.


class WorkBuffer(BoundedBuffer):
    """Holds `WorkItem`s in delivery order. Unless `ordered`, an item enters it on completion.

    An item's size changes when its result replaces its argument, so this class counts bytes itself.
    """

    # CPython stores at most 30 attributes inline, and these are read for every element.
    __slots__ = (
        "_completion_lock",
        "_grown_bytes",
        "_shrink_tolerance",
        "_unordered_items",
        "added_bytes",
        "added_count",
        "append_item",
        "call_log",
        "call_queue",
        "concurrency",
        "growth_bytes",
        "is_memory_limited",
        "latest_input_position",
        "low_water_mark",
        "on_call_end",
        "removed_bytes",
        "sequencer",
    )

    max_bytes: int
    orders_failures = False
    """Whether a failure waits for all earlier items, even if not `ordered`. The results of calls
    that began before an outage would otherwise separate its failures."""

    def __init__(self, stage: Stage, *, ordered: bool, max_bytes: int, concurrency: int) -> None:
        super().__init__(stage, max_bytes=max_bytes, key=None, position_key=None)
        self.concurrency = concurrency
        """The maximum number of calls in progress. Memory is reserved for as many results."""
        self.call_queue: deque[WorkItem] = deque()
        self.low_water_mark = concurrency
        """While `call_queue` is longer, `not_full` is not notified: a later completion does it."""
        self._unordered_items: dict[WorkItem, None] = {}
        self.append_item: Callable[[WorkItem], object] = (
            self.elements.append if ordered else self._unordered_items.setdefault
        )
        """Stores an item. The caller must update `added_count` and `added_bytes`."""
        self.added_count = 0
        self.added_bytes = 0
        self._grown_bytes = 0
        self.removed_bytes = 0
        self._shrink_tolerance = -1
        """A result keeps its argument's size if it is smaller by at most this many bytes."""
        self.growth_bytes = 0
        """By how much the latest result was larger than its argument."""
        self.is_memory_limited = True
        """Whether concurrent results may exceed `max_bytes`, as is assumed before the first."""
        self.on_call_end: Callable[[bool], None] | None = None
        """Receives whether the call failed, for each item that has an argument and an outcome."""
        self.call_log: CallLog | None = None
        self.sequencer: KeySequencer | None = None
        self.latest_input_position: Any = None
        """The `position` of the item that the consumer removed last."""
        self._completion_lock = threading.Lock()

    def get_items(self) -> list[WorkItem]:
        with self._completion_lock:
            return [*self.elements, *self._unordered_items]

    def get_free_bytes(self) -> int:
        return self.max_bytes - self.added_bytes - self._grown_bytes + self.removed_bytes

    def has_result(self) -> bool:
        """Return whether the next item to deliver is complete."""
        try:
            return self.elements[0].is_done  # type: ignore[no-any-return]
        except IndexError:
            return False

    def notify_producers(self) -> None:
        if len(self.call_queue) <= self.low_water_mark or self.is_memory_limited:
            self.not_full.notify_all()

    async def wait_for_unordered_items(self) -> None:
        """Wait until every item is in `elements`, which `finish` and `fail` require."""
        await self.not_full.wait_until(lambda: not self._unordered_items)

    def complete_item(self, item: WorkItem, size_bytes: int) -> None:
        """Release `item`, whose outcome has `size_bytes`, to the consumer. It is thread-safe."""
        if self.on_call_end and item.argument_snapshot is not UNSET:
            self.on_call_end(type(item.outcome) is Failure)
        if type(item.outcome) is not Failure:
            # This precedes clearing the snapshot, so that a job never saves a position that has the
            # result and then logs the same call after that position.
            if self.call_log is not None:
                self.call_log.record_call(
                    self._stage.prefix,
                    item.argument_snapshot,
                    item.outcome,
                    item.size_bytes + size_bytes,
                )
            item.argument = item.argument_snapshot = UNSET
            if not 0 <= item.size_bytes - size_bytes <= self._shrink_tolerance:
                self._resize_item(item, size_bytes)
        elif self._stage.context.runtime.call_tracker.report_error(item.outcome.error):
            return
        if self.sequencer:
            self.sequencer.complete_item(item)
        item.is_done = True
        if self._unordered_items:
            with self._completion_lock:
                if self.orders_failures:
                    self._release_with_ordered_failures(item)
                else:
                    self.elements.append(item)
                    del self._unordered_items[item]
        if self.not_empty.waiters and self.has_result():
            self.not_empty.notify_all()
        # `notify_producers` is inlined here and in `poll`, which run once per element.
        if self.not_full.waiters and (
            len(self.call_queue) <= self.low_water_mark or self.is_memory_limited
        ):
            self.not_full.notify_all()

    def _resize_item(self, item: WorkItem, size_bytes: int) -> None:
        growth_bytes = size_bytes - item.size_bytes
        item.size_bytes = size_bytes
        # Without the lock, a thread could overwrite `is_memory_limited` with an outdated value.
        with self._completion_lock:
            self._grown_bytes += growth_bytes
            was_limited = self.is_memory_limited
            self.is_memory_limited = self.concurrency * growth_bytes > self.get_free_bytes()
            self.growth_bytes = growth_bytes if growth_bytes > 0 else 0
            if growth_bytes > 0 or self.is_memory_limited:
                self._shrink_tolerance = -1  # The next result must update both attributes.
            else:
                self._shrink_tolerance = self.max_bytes // _SHRINK_TOLERANCE_DIVISOR
        if was_limited:  # Workers may be waiting for memory.
            self.not_full.notify_all()

    def _release_with_ordered_failures(self, item: WorkItem) -> None:
        """Move `item` to `elements` if it has a result, then the failures that are oldest."""
        items = self._unordered_items
        # Another thread may have released a failure, and the consumer cleared its outcome.
        if item in items and type(item.outcome) is not Failure:
            self.elements.append(item)
            del items[item]
        # `chain` creates and advances the iterator in one step, since the reader adds items.
        while (oldest := next(itertools.chain(items), None)) and oldest.is_done:
            if type(oldest.outcome) is not Failure:
                break
            self.elements.append(oldest)
            del items[oldest]

    def is_readable(self) -> bool:
        has_ended = self.is_finished or self.fatal_error is not None
        return self.has_result() or (has_ended and not self.elements)

    def poll(self) -> Iterator[Any]:
        stage = self._stage
        items = self.elements
        call_queue = self.call_queue
        not_full = self.not_full
        while not self.is_exhausted():
            if not self.has_result():
                if stage.fatal_error and not self.has_result():  # The next item may never complete.
                    stage.raise_if_failed()
                yield stage.mark_blocked()
                continue
            for _ in range((yield from stage.next_slice())):
                if not (items and items[0].is_done):
                    break
                item = items.popleft()
                outcome = item.outcome
                item.outcome = None
                self.latest_input_position = item.position
                self.position += 1
                self.removed_bytes += item.size_bytes
                if not_full.waiters and (
                    len(call_queue) <= self.low_water_mark or self.is_memory_limited
                ):
                    not_full.notify_all()
                if type(outcome) is Failure:
                    if item.argument_snapshot is not UNSET and isinstance(outcome.error, Exception):
                        outcome.error = stage.blame(outcome.error, element=item.argument_snapshot)
                    outcome.throw()
                yield outcome
