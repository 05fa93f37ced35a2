"""A bounded FIFO queue between worker tasks and the consumer of a stage.

The producers share one event loop. The consumer may be on another thread, so each attribute has one
writer: producers append, finish and fail, and the consumer pops and advances `position`. Deque
operations are atomic, and `is_exhausted` is the only code that depends on the order of reads.
"""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

from aiopipe.checkpoint.buffer_snapshot import SnapshotGroup
from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.driver import FatalStreamError
from aiopipe.core.notifier import Notifier
from aiopipe.core.stage import Stage
from aiopipe.elements.failure import Failure
from aiopipe.elements.size import allocated_bytes

DEFAULT_MAX_BYTES = 256 << 20
_MAX_CACHED_CAPACITY = 256  # How many elements `put` appends before it checks the limits again.


class BoundedBuffer:
    """Elements that workers have read ahead, limited by count, size in bytes and demand.

    The limits are cooperative: `put` always appends, and returns whether to read another element.

    Args:
        stage: The stage that consumes the buffer. Create the buffer while that stage starts.
        max_count: The number of elements at which the buffer is full.
        max_bytes: The estimated size at which it is full. An empty buffer accepts any element.
            With `None`, sizes are not measured.
        key: The checkpoint key of the elements, or `None` if the stage saves them itself.
        position_key: The checkpoint key of `position`, or `None` to leave it out.
        elements: An existing deque to use for the elements, if `key` is `None`.
    """

    def __init__(
        self,
        stage: Stage,
        *,
        max_count: float = math.inf,
        max_bytes: int | None = DEFAULT_MAX_BYTES,
        key: str | None = "buffer",
        position_key: str | None = "position",
        elements: deque[Any] | None = None,
    ) -> None:
        if elements is None:
            elements = stage.read_saved_field(key, deque()) if key else deque()
        self.elements: deque[Any] = elements
        """Oldest first. A `Failure` stands for an element's error."""
        self.position: int = stage.read_saved_field(position_key, 0) if position_key else 0
        """The number of elements that the consumer has removed."""
        self.max_position = math.inf
        """The position beyond which the consumer cannot request elements."""
        self.max_count = max_count
        self.max_bytes = max_bytes or 0
        """It is 0 if sizes are not measured."""
        self.is_finished = False
        self.fatal_error: Failure | None = None
        self.was_full = False
        """Set when a producer has to wait because of `max_count`."""
        self.lock = asyncio.Lock()
        """Held by the task that waits for an element. Removing an element takes no lock."""
        self.not_empty = stage.notifier
        self.not_full = Notifier()
        self._stage = stage
        self._key = key
        self._position_key = position_key
        # Cumulative sizes of the latest elements, so that the consumer needs no byte accounting.
        self._byte_offsets = [0]
        if elements and max_bytes:
            self._byte_offsets += itertools.accumulate(map(allocated_bytes, elements))
        self._latest_size = 0
        self._cached_capacity = 0.0
        self._snapshots = SnapshotGroup()

    def get_state(self) -> dict[str, Any]:
        """Return the values to save, by checkpoint key."""
        fields = ((self._key, self.elements), (self._position_key, self.position))
        return {key: value for key, value in fields if key}

    def defer_elements(self, writer: StateWriter) -> None:
        """Let another thread encode a large buffer. Only `poll` and `drain` may remove elements."""
        elements = self.elements
        if not self._key or not writer.should_defer(len(elements)):
            return
        if Failure not in set(map(type, elements)):  # A position needs its errors immediately.
            buffer_snapshot = writer.defer_buffer(self._stage.prefix, self._key, elements)
            assert buffer_snapshot
            buffer_snapshot.first_index = self.position
            self._snapshots.add_snapshot(buffer_snapshot)

    # The producers' side.

    def put(self, element: Any) -> bool:
        """Append `element`, and return whether there is capacity for another."""
        size = allocated_bytes(element) if self.max_bytes else 0
        offsets = self._byte_offsets
        offsets.append(offsets[-1] + size)
        self.elements.append(element)
        if self.not_empty.waiters:
            self.not_empty.notify_all()
        self._cached_capacity -= 1
        if self._cached_capacity <= 0 or size > self._latest_size:
            self._latest_size = size
            self._cached_capacity = min(self.get_capacity(), _MAX_CACHED_CAPACITY)
            if len(offsets) > 2 * len(self.elements) + _MAX_CACHED_CAPACITY:
                del offsets[: -1 - len(self.elements)]
        return self._cached_capacity > 0

    def finish(self) -> None:
        """End the stream after the buffered elements."""
        self.is_finished = True
        self.not_empty.notify_all()

    def fail(self, failure: Failure) -> None:
        """Make `failure` the stream's fatal error, which is raised after the buffered elements."""
        self.fatal_error = failure
        self.not_empty.notify_all()

    def get_capacity(self) -> float:
        """Return how many more elements fit, assuming that they are as large as the latest."""
        count = len(self.elements)
        capacity = min(self.max_count, self.max_position - self.position) - count
        if count and self._latest_size:
            offsets = self._byte_offsets
            byte_count = offsets[-1] - offsets[max(0, len(offsets) - 1 - count)]
            return min(capacity, (self.max_bytes - byte_count) // self._latest_size)
        return capacity

    def get_demand(self) -> tuple[float, float]:
        """Return the minimum and maximum number of elements that a producer will still read."""
        return max(1, self.get_capacity()), max(1, self.get_unmet_demand())

    def get_unmet_demand(self) -> float:
        """Return how many elements the consumer may request beyond the buffered ones."""
        return self.max_position - self.position - len(self.elements)

    async def wait_for_capacity(self) -> None:
        """Wait until another element fits."""
        if self.get_capacity() <= 0:
            self.was_full |= len(self.elements) >= self.max_count
            await self.not_full.wait_until(lambda: self.get_capacity() > 0)

    # The consumer's side.

    def set_demand(self, max_count: float) -> None:
        """Record that the consumer will request at most `max_count` more elements."""
        max_position = self.position + max(1, max_count)
        if max_position < self.max_position:
            self._cached_capacity = 0
        self.max_position = max_position

    def is_readable(self) -> bool:
        """Return whether the buffer has an element, has finished or has failed."""
        return bool(self.elements or self.is_finished or self.fatal_error)

    def is_exhausted(self) -> bool:
        """Return whether the buffer is empty and has finished.

        Raises:
            FatalStreamError: The buffer is empty, and it or its stage has failed.
        """
        # A producer appends before it finishes or fails. Reading in the opposite order guarantees
        # that an element appended in between by another thread is not dropped.
        is_finished = self.is_finished
        fatal_error = self.fatal_error or self._stage.fatal_error
        if self.elements:
            return False
        if fatal_error:
            raise FatalStreamError(fatal_error)
        return is_finished

    def poll(self) -> Iterator[Any]:
        """Yield every element until the end of the stream, and `PENDING` while it is empty."""
        return self._take_elements(until_end=True)

    def drain(self) -> Iterator[Any]:
        """Yield elements until the buffer is empty."""
        return self._take_elements(until_end=False)

    def _take_elements(self, *, until_end: bool) -> Iterator[Any]:
        elements = self.elements
        not_full = self.not_full
        snapshots = self._snapshots
        while elements or (until_end and not self.is_exhausted()):
            if not elements:
                yield self._stage.mark_blocked()
                continue
            slice_size = yield from self._stage.next_slice()
            for _ in range(min(slice_size, len(elements))):
                try:
                    element = elements.popleft()
                except IndexError:  # A producer may drop the oldest elements.
                    break
                if snapshots:
                    snapshots.preserve_value(self.position)
                self.position += 1
                if not_full.waiters:
                    not_full.notify_all()
                if type(element) is Failure:
                    element.throw()
                yield element
