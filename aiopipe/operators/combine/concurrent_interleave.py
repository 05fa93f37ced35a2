"""The stage of `interleave(concurrency=)`, whose workers read the inner streams ahead.

The consumer may be on another thread than the workers. Only the consumer changes the slots.
Workers only append to buffers and pop from `free_streams`.
"""

import asyncio
import math
from collections.abc import Generator, Iterator
from typing import Any

from aiopipe.core.background_reader import BackgroundReader
from aiopipe.core.bounded_buffer import DEFAULT_MAX_BYTES, BoundedBuffer
from aiopipe.core.driver import END, PENDING, FatalStreamError
from aiopipe.core.runtime import PollContext
from aiopipe.core.stage import Stage
from aiopipe.core.worker_stage import WorkerStage
from aiopipe.elements.failure import Failure
from aiopipe.operators.combine.interleave_stage import InterleavedStream, InterleaveStage

_MIN_READ_AHEAD = 16


class ConcurrentInterleaveStage(InterleaveStage, WorkerStage):
    """One worker reads the input and opens streams, and each stream has a worker that reads it."""

    def _create_input_context(self) -> PollContext:
        return PollContext(self.context.runtime)

    def start(self) -> None:
        super().start()
        self.lock = self.buffer.lock
        self.demand_state = _ConsumerDemand()
        concurrency = self._get_concurrency()
        is_limited = concurrency < self.plan.cycle_length
        self.semaphore = _PrioritySemaphore(self, concurrency) if is_limited else None
        self.input_reader = _OuterInputReader(self, concurrency)

    def _get_concurrency(self) -> int:
        concurrency = self.plan.concurrency
        return concurrency if isinstance(concurrency, int) else self.plan.cycle_length

    def get_max_stream_count(self) -> int:
        return self.plan.cycle_length + (self._get_concurrency() if self.plan.ordered else 0)

    def _add_stream(self) -> InterleavedStream:
        stream = super()._add_stream()
        stream.buffer = BoundedBuffer(
            self,
            max_count=max(_MIN_READ_AHEAD, 2 * self.plan.block_length),
            max_bytes=DEFAULT_MAX_BYTES // self.get_max_stream_count() or 1,
            key=None,
            position_key=None,
            elements=stream.elements,
        )
        stream.buffer.is_finished = not stream.saved_input
        stream.buffer.not_full = stream.notifier  # `poll` notifies this one.
        if self.worker_loop:
            self.spawn(_StreamReader(self, stream).run)
        return stream

    def open_stream(self, element: Any) -> InterleavedStream:
        """Assign `element` to a stream, whose worker then calls the function."""
        stream = self.free_streams.pop() if self.free_streams else self._add_stream()
        stream.saved_input = [element]
        stream.input_index = self.input_count
        stream.buffer.is_finished = False
        stream.notifier.notify_all()
        return stream

    def poll(self) -> Iterator[Any]:
        yield from self.wait_for_workers()
        self.demand_state.is_waiting = False
        yield from super().poll()

    def _read_input(self) -> Iterator[Any]:
        return self._wait_for_stream(None)

    def _read_element(self, stream: InterleavedStream) -> Any:
        return END if stream.buffer.is_exhausted() else PENDING

    def _wait_for_stream(self, stream: InterleavedStream | None) -> Generator[Any, None, Any]:
        slot_index = self._find_ready_slot()
        if slot_index is None:
            yield self.mark_blocked()
            self.demand_state.is_waiting = False
        elif slot_index != self.slot_index:
            self.slot_index = slot_index
            self.block_offset = 0
        return PENDING

    def get_awaited_stream(self) -> InterleavedStream | None:
        """Return the only stream whose next element can end the consumer's wait, if any."""
        if not (self.demand_state.is_waiting and self.plan.ordered):
            return None
        index = self.slot_index if self.slot_index < len(self.slots) or self._can_add_slot() else 0
        stream = next(iter(self.slots[index : index + 1]), None)  # The slot may just be removed.
        return None if stream is None or stream.elements else stream

    def _find_ready_slot(self) -> int | None:
        """Return the first slot that can make progress, among those that the order allows."""
        slots = self.slots
        slot_count = len(slots) + self._can_add_slot()
        if not slot_count:
            return 0
        for offset in range(1 if self.plan.ordered else slot_count):
            index = (self.slot_index + offset) % slot_count
            stream = slots[index] if index < len(slots) else None
            if (stream or self).buffer.is_readable():
                return index
        return None

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.demand_state.max_count = max(1, max_count)

    def get_runtime_settings(self) -> dict[str, Any]:
        return {"concurrency": self._get_concurrency()}

    def start_workers(self, loop: asyncio.AbstractEventLoop) -> None:
        for stream in self.streams:
            self.spawn_on(loop, _StreamReader(self, stream).run)
        self.spawn_on(loop, self.input_reader.run)

    def wake(self, loop: asyncio.AbstractEventLoop) -> None:
        self.demand_state.needs_stream = not (self.plan.ordered and self._get_current_stream())
        self.demand_state.is_waiting = True
        if self.semaphore:
            self.semaphore.notify_waiters()
        super().wake(loop)

    def ready(self) -> object:
        return self._find_ready_slot() is not None

    def get_awaited_inputs(self) -> list[Stage]:
        if not self.plan.ordered:
            return self.inputs
        return [self._get_current_stream() or self.source]


class _ConsumerDemand:
    """What the consumer of a concurrent interleave tells the workers."""

    def __init__(self) -> None:
        self.max_count = math.inf
        self.is_waiting = False
        self.needs_stream = False
        """Whether the consumer waits for a stream to be opened."""


class _OuterInputReader(BackgroundReader):
    """Opens a stream for each input element, while few enough streams are open."""

    def __init__(self, stage: ConcurrentInterleaveStage, concurrency: int) -> None:
        super().__init__(stage.source, stage.buffer)
        self.unfinished_count = sum(not stream.buffer.is_finished for stream in stage.streams)
        self._stage = stage
        self._max_unfinished_count = max(stage.plan.cycle_length, concurrency)
        self._max_open_count = stage.get_max_stream_count()

    async def run(self) -> None:
        try:
            await super().run()
        except FatalStreamError as error:
            self.buffer.fail(error.failure)
        self._notify_semaphore()

    async def wait_for_capacity(self) -> None:
        await self.buffer.not_full.wait_until(self._can_open_stream)

    def _can_open_stream(self) -> bool:
        stage = self._stage
        queued_count = len(self.buffer.elements)
        open_count = max(len(stage.streams) - len(stage.free_streams), queued_count)
        if (
            open_count >= self._max_open_count
            or self.unfinished_count >= self._max_unfinished_count
        ):
            return False
        demand = stage.demand_state
        return open_count < demand.max_count or (demand.needs_stream and not queued_count)

    def get_demand(self) -> tuple[float, float]:
        return 1, math.inf

    def store(self, element: Any) -> bool:
        stage = self._stage
        if type(element) is not Failure:
            element = stage.open_stream(element)
            self.unfinished_count += 1
            stage.demand_state.needs_stream = False
        stage.input_count += 1
        self.buffer.put(element)
        self._notify_semaphore()
        return False

    def _notify_semaphore(self) -> None:
        """A change of the input can change which stream the consumer awaits."""
        if self._stage.semaphore:
            self._stage.semaphore.notify_waiters()


class _StreamReader(BackgroundReader):
    """Reads one stream after another through the same `InterleavedStream`."""

    source: InterleavedStream

    def __init__(self, stage: ConcurrentInterleaveStage, stream: InterleavedStream) -> None:
        super().__init__(stream, stream.buffer)
        self._input_reader = stage.input_reader
        self._demand = stage.demand_state
        self._semaphore = stage.semaphore

    async def run(self) -> None:
        while not self.source.closed:
            try:
                await super().run()
            except FatalStreamError as error:
                self.buffer.fail(error.failure)
                self.finish()

    def _get_capacity(self) -> float:
        buffer = self.buffer
        if buffer.is_finished:
            return 0
        return max(0, min(buffer.get_capacity(), self._demand.max_count - len(buffer.elements)))

    async def wait_for_capacity(self) -> None:
        if not self._get_capacity():
            await self.buffer.not_full.wait_until(self._get_capacity)
        if self._semaphore:
            await self._semaphore.acquire(self.source)

    def get_demand(self) -> tuple[float, float]:
        # With a higher minimum, the source would keep reading after the permit is released.
        min_count = 1 if self._semaphore else self._get_capacity()
        return min_count, self._demand.max_count - len(self.buffer.elements)

    def get_direct_source(self) -> Stage | None:
        return self.source.input if self.source.inputs else None

    def store(self, element: Any) -> bool:
        has_capacity = self.buffer.put(element)
        if self._semaphore:
            self._semaphore.release(self.source)
            return False
        return has_capacity and len(self.buffer.elements) < self._demand.max_count

    def finish(self) -> None:
        self.buffer.finish()
        self._input_reader.unfinished_count -= 1
        self._input_reader.buffer.not_full.notify_all()
        if self._semaphore:
            self._semaphore.release(self.source)


class _PrioritySemaphore:
    """Lets `concurrency` streams be read concurrently, in FIFO order.

    An ordered interleave reserves one permit for the stream that the consumer awaits. Otherwise
    stalled streams that are read ahead could hold every permit, and block earlier elements.
    """

    def __init__(self, stage: ConcurrentInterleaveStage, concurrency: int) -> None:
        self._get_awaited_stream = stage.get_awaited_stream
        self._permit_count = concurrency
        self._unreserved_count = concurrency - stage.plan.ordered
        self._holders: set[InterleavedStream] = set()
        self._waiters: list[InterleavedStream] = []

    async def acquire(self, stream: InterleavedStream) -> None:
        self._waiters.append(stream)
        await stream.notifier.wait_until(lambda: self._can_acquire(stream))
        self._waiters.remove(stream)
        self._holders.add(stream)
        self.notify_waiters()

    def release(self, stream: InterleavedStream) -> None:
        self._holders.remove(stream)
        self.notify_waiters()

    def notify_waiters(self) -> None:
        """Wake the streams that can acquire a permit. Any thread may call it."""
        for stream in (self._get_awaited_stream(), *self._waiters[:1]):
            if stream and stream.notifier.waiters and self._can_acquire(stream):
                stream.notifier.notify_all()

    def _can_acquire(self, stream: InterleavedStream) -> bool:
        awaited_stream = self._get_awaited_stream()
        holders = self._holders
        if stream is awaited_stream:
            return len(holders) < self._permit_count
        unreserved_in_use = len(holders) - (awaited_stream in holders)
        return [stream] == self._waiters[:1] and unreserved_in_use < self._unreserved_count
