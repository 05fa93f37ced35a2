"""The background reader of a concurrent map, which decides how far to read ahead of the workers."""

from collections.abc import Callable, Iterator
from typing import Any

from aiopipe.core.background_reader import BackgroundReader
from aiopipe.core.driver import PENDING, FatalStreamError
from aiopipe.core.worker_stage import WorkerStage
from aiopipe.elements.copying import snapshot
from aiopipe.elements.failure import Failure
from aiopipe.elements.size import allocated_bytes, count_flat_row_bytes
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.execution.work_buffer import WorkBuffer
from aiopipe.execution.work_item import UNSET, WorkItem
from aiopipe.execution.worker_pool import WorkerPool

_MAX_AHEAD_PER_WORKER = 32  # The default `max_ahead`, per unit of concurrency.
_NUMBER_BYTES = allocated_bytes(0)


class WorkReader(BackgroundReader):
    """Wraps each element of `stage.input` in a `WorkItem`, and queues its call for `pool`.

    Args:
        max_ahead: The maximum number of buffered items, or `None` for the default.
        reads_ahead: If false, an element is read only while the consumer waits for it.
        copies_arguments: Whether a call can mutate its argument, which then needs a snapshot.
    """

    buffer: WorkBuffer

    def __init__(
        self,
        stage: WorkerStage,
        buffer: WorkBuffer,
        pool: WorkerPool,
        *,
        max_ahead: int | None,
        reads_ahead: bool,
        copies_arguments: bool,
    ) -> None:
        super().__init__(stage.input, buffer)
        self.awaited_position = -1
        """The buffer's position when the consumer last had to wait."""
        self.result_lookups: list[Callable[[Any], Any]] = []
        """Each returns a stored result that replaces the call for an argument, or `UNSET`."""
        self._stage = stage
        self._pool = pool
        self._max_ahead = max_ahead
        self._reads_ahead = reads_ahead
        self._copies_arguments = copies_arguments
        self._get_position, self._format_position = stage.input.get_position_tracker()
        self._target_count = 0.0  # The `added_count` at which to check the capacity again.
        self._peak_count = 0  # The most items that the buffer has held.
        self._input_bytes = 0
        self._resume_position = -1  # The reader pauses until the consumer waits at this position.

    def format_position(self, position: Any) -> str | None:
        """Return the text of an item's position. That of a restored item is already text."""
        return position if isinstance(position, str | None) else self._format_position(position)

    async def run(self) -> None:
        queue = self.buffer.call_queue
        for _ in range(len(queue)):  # Restored items bypassed the lookups and the sequencer.
            self._submit_item(queue.popleft())
        self._pool.wake_workers()
        failure = None
        try:
            await super().run()
        except FatalStreamError as error:  # It is raised after the elements that precede it.
            failure = error.failure
        self._pool.is_input_finished = True
        self._pool.wake_workers()
        await self.buffer.wait_for_unordered_items()
        if failure:
            self.buffer.fail(failure)
        else:
            self.buffer.finish()

    def finish(self) -> None:
        """Leave the buffer open: `run` finishes it once the unordered calls have completed."""

    async def wait_for_capacity(self) -> None:
        buffer = self.buffer
        await buffer.not_full.wait_until(lambda: self._get_capacity() > 0)
        self._target_count = buffer.added_count + self._get_capacity()
        buffer.low_water_mark = buffer.concurrency * (self._pool.chunk_size + 1) // 2

    def get_demand(self) -> tuple[float, float]:
        added_count = self.buffer.added_count
        return max(1, self._target_count - added_count), self.buffer.max_position - added_count

    def _get_capacity(self) -> float:
        """Return how many elements to read now, assuming that they are as large as the latest."""
        if self._stage.fatal_error or self._stage.context.runtime.call_tracker.is_stopping:
            return 0
        if self.awaited_position < self._resume_position:
            return 0
        buffer = self.buffer
        pool = self._pool
        item_count = buffer.added_count - buffer.position
        is_starved = self.awaited_position == buffer.position and not buffer.has_result()
        if not self._reads_ahead:
            return is_starved and not item_count
        # Each worker has one chunk in progress and one queued. The buffer exceeds that only to keep
        # the workers busy while the consumer waits for one slow call.
        working_count = 2 * buffer.concurrency * pool.chunk_size
        default_max_count = max(_MAX_AHEAD_PER_WORKER * buffer.concurrency, 2 * working_count)
        max_count = self._max_ahead or default_max_count
        self._peak_count = max(self._peak_count, item_count)
        if not is_starved:
            max_count = min(max_count, max(working_count, self._peak_count))
        unfinished_count = len(buffer.call_queue) + pool.estimate_running_count()
        capacity = min(
            working_count - unfinished_count,
            max_count - item_count,
            buffer.max_position - buffer.added_count,
        )
        if not buffer.added_count:
            return min(capacity, 1)
        reserved_bytes = min(buffer.concurrency, item_count + 1) * buffer.growth_bytes
        fitting_count = (buffer.get_free_bytes() - reserved_bytes) // (self._input_bytes or 1)
        return min(capacity, max(fitting_count, 0 if item_count else 1))

    def read_available(self) -> Any:
        return self.step()

    def _poll(self) -> Iterator[Any]:
        """Add items. Yield `PENDING` if the input waits, and `None` to recheck the capacity."""
        buffer = self.buffer
        append_item = buffer.append_item
        is_direct = not (self.result_lookups or buffer.sequencer)
        submit_item = buffer.call_queue.append if is_direct else self._submit_item
        get_position = self._get_position
        max_size_bytes = self._input_bytes
        copies_arguments = self._copies_arguments
        size_bytes: int | None
        for element in self.source.outcomes():
            argument_snapshot = element
            element_type = type(element)
            if element_type is int or element_type is float:
                size_bytes = _NUMBER_BYTES
            elif element_type is dict:
                size_bytes = count_flat_row_bytes(element)
                if size_bytes is not None and copies_arguments:
                    argument_snapshot = element.copy()
                    size_bytes *= 2
            elif element_type is str and element.isascii():
                size_bytes = len(element)
            elif element is PENDING:
                self._pool.wake_workers()
                yield PENDING
                continue
            else:
                size_bytes = None
            if size_bytes is None:
                size_bytes = self.add_item(WorkItem(element, get_position()))
                if element_type is Failure and self._stage.has_held_upstream_key():
                    # Only the consumer may read past this error, since it may stop the stream.
                    self._target_count = self._resume_position = buffer.added_count
            else:
                # `add_item` is inlined, because it would be the most expensive part of the call.
                item = WorkItem(element, get_position(), size_bytes)
                item.argument_snapshot = argument_snapshot
                append_item(item)
                buffer.added_count += 1
                buffer.added_bytes += size_bytes
                submit_item(item)
            if buffer.added_count >= self._target_count or size_bytes > max_size_bytes:
                self._input_bytes = size_bytes
                max_size_bytes = 2 * size_bytes
                del element, argument_snapshot
                self._pool.wake_workers()
                yield None

    def add_item(self, item: WorkItem) -> int:
        """Buffer a new or restored item, and return the size of its argument in bytes."""
        if item.outcome is UNSET:
            item.size_bytes = allocated_bytes(item.argument)
            if type(item.argument) is Failure:
                item.outcome = item.argument
                item.argument_snapshot = UNSET
            elif type(item.argument) not in SCALAR_TYPES and self._copies_arguments:
                _snapshot_argument(item)
        size_bytes = item.size_bytes
        buffer = self.buffer
        buffer.added_count += 1
        buffer.added_bytes += size_bytes
        buffer.append_item(item)
        self._submit_item(item)
        return size_bytes

    def _submit_item(self, item: WorkItem, /) -> None:
        """Queue the item's call, unless it has an outcome or a stored result."""
        buffer = self.buffer
        for look_up_result in self.result_lookups:
            if item.outcome is UNSET:
                item.outcome = look_up_result(item.argument_snapshot)
        if item.outcome is UNSET:
            if not buffer.sequencer:
                buffer.call_queue.append(item)
                return
            try:
                buffer.sequencer.submit_item(item)
                return
            except Exception as error:  # It is from the user's `order_key`.
                item.outcome = Failure(error)
        buffer.complete_item(item, allocated_bytes(item.outcome))


def _snapshot_argument(item: WorkItem) -> None:
    try:
        item.argument_snapshot = snapshot(item.argument)
    except Exception as error:
        item.outcome = Failure(error)
    if item.argument_snapshot is not item.argument:
        item.size_bytes *= 2
