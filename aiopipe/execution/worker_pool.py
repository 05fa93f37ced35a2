"""The pool of long-lived worker tasks that run the calls of a concurrent map.

Each worker takes items from the buffer's FIFO queue and runs one call or chunk at a time. Threads
use only that queue and `WorkBuffer.complete_item`.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from types import CoroutineType
from typing import Any, NamedTuple

from aiopipe.core.call import is_cancelling, wrap_unexpected_cancellation
from aiopipe.core.driver import LOOP_YIELD_INTERVAL_SECONDS
from aiopipe.core.introspection import is_async
from aiopipe.core.stage import Stage
from aiopipe.elements.copying import snapshot
from aiopipe.elements.failure import Failure
from aiopipe.elements.size import allocated_bytes
from aiopipe.execution.backends.base import ExecutionBackend, RemoteBackend
from aiopipe.execution.backends.dask import DaskBackend, is_dask_client
from aiopipe.execution.backends.executor import ExecutorBackend
from aiopipe.execution.backends.process import ProcessBackend
from aiopipe.execution.backends.thread import IS_FREE_THREADED, PendingAwaitable, ThreadBackend
from aiopipe.execution.call_policy import CallPolicy, run_steps
from aiopipe.execution.outcomes import await_outcome, is_awaitable
from aiopipe.execution.work_buffer import WorkBuffer
from aiopipe.execution.work_item import WorkItem

_TARGET_CHUNK_SECONDS = 0.01  # Enough work to amortize a round trip to a process.
# Refilling a thread's queue wakes the event loop, which takes the GIL from every worker.
_TARGET_THREAD_CHUNK_SECONDS = 0.025
_MAX_CHUNK_SIZE = 512
_MAX_LOOP_CHUNK_SIZE = 3  # Enough for the event-loop iterations that refilling the queue takes.
_MAX_THREAD_SLICE_SECONDS = 0.05  # A thread then returns to its pool, which others may share.
_THREAD_WAKE_DIVISOR = 16  # Idle threads wake when this fraction of `max_bytes` has been consumed.


class _CallStart(NamedTuple):
    """The byte counters of the buffer when a thread's latest call started."""

    removed_bytes: int
    used_bytes: int


class WorkerPool:
    """Calls `fn` on the queued items of `buffer`, in tasks that last until `stage` closes."""

    def __init__(
        self,
        stage: Stage,
        buffer: WorkBuffer,
        fn: Callable[[Any], Any],
        executor: object,
        policy: CallPolicy,
    ) -> None:
        self.busy_count = 0
        """The number of workers that are running calls, or sleeping between attempts."""
        self.chunk_size = 1
        """The number of calls to queue for each worker. It grows as calls get faster."""
        self.is_input_finished = False
        self.dask_backend = DaskBackend(fn, executor) if is_dask_client(executor) else None
        self._stage = stage
        self._buffer = buffer
        self._fn = fn
        self._executor = executor
        self._policy = policy
        self._tracker = policy.tracker
        self._worker_count = 0
        self._sends_chunks = False
        self._idle_workers: list[asyncio.Future[None]] = []
        self._backends: set[ExecutionBackend] = set()
        self._thread_wake_interval_bytes = buffer.max_bytes // _THREAD_WAKE_DIVISOR
        self._next_thread_wake_bytes = self._thread_wake_interval_bytes
        self._call_starts: dict[ExecutionBackend, _CallStart] = {}
        self._thread_wake_lock = asyncio.Lock()
        self._runs_on_loop = executor is None and is_async(fn)
        # If no other call has started when a call ends, that call may never have suspended.
        self._latest_item: WorkItem | None = None
        self._next_yield_time = 0.0
        self._busy_seconds = 0.0
        self._busy_start_time = 0.0
        self._clock: Callable[[], float] = time.monotonic  # A worker replaces it with the loop's.

    def get_busy_seconds(self) -> float:
        """Return the total time, by the loop's clock, for which at least one worker was busy."""
        current_seconds = self._clock() - self._busy_start_time if self.busy_count else 0
        return self._busy_seconds + current_seconds

    def estimate_running_count(self) -> int:
        """Return the number of items that busy workers hold. Only a remote one takes a chunk."""
        return self.busy_count * (self.chunk_size if self._sends_chunks else 1)

    def set_concurrency(self, concurrency: int) -> None:
        """Resize the pool without cancelling any call. Call it on the workers' loop."""
        self._buffer.concurrency = concurrency
        self.wake_workers(self._worker_count - concurrency)
        self._buffer.not_full.notify_all()

    def wake_workers(self, min_count: int = 0) -> None:
        """Wake or start one worker for each queued item, and at least `min_count` workers."""
        if self._tracker.is_stopping:
            return
        for _ in range(max(min_count, len(self._buffer.call_queue))):
            if self._idle_workers:
                waiter = self._idle_workers.pop()
                if not waiter.done():
                    waiter.set_result(None)
            elif self._worker_count < self._buffer.concurrency:
                self._worker_count += 1
                self._stage.spawn(self._run_worker)
            else:
                return

    def _create_backend(self) -> ExecutionBackend:
        executor = self._executor
        if self.dask_backend:
            return self.dask_backend
        if executor == "process":
            return ProcessBackend(self._fn)
        if isinstance(executor, ThreadPoolExecutor):
            return ThreadBackend(self._fn, executor, self._on_awaitable_result)
        if isinstance(executor, Executor):
            return ExecutorBackend(self._fn, executor)
        return ThreadBackend(self._fn, None, self._on_awaitable_result)

    def _on_awaitable_result(self) -> None:
        self._runs_on_loop = self._executor is None

    async def _run_worker(self) -> None:
        stage = self._stage
        buffer = self._buffer
        backend = self._create_backend()
        self._backends.add(backend)
        loop = asyncio.get_running_loop()
        self._clock = loop.time
        needs_replacement = False
        try:
            while self._worker_count <= buffer.concurrency and not stage.closed:
                if self._runs_on_loop:
                    await backend.aclose()
                else:
                    await backend.prepare()
                if buffer.is_memory_limited:
                    await buffer.not_full.wait_until(self._has_memory_for_call)
                if stage.closed or self._tracker.is_stopping:
                    return
                if buffer.call_queue:
                    if not self.busy_count:
                        self._busy_start_time = self._clock()
                    self.busy_count += 1
                    if self._policy:
                        await self._call_with_policy(backend)
                    else:
                        self._tracker.begin_call()
                        try:
                            await self._call_directly(backend)
                        finally:
                            self._tracker.end_call()
                    self.busy_count -= 1
                    if not self.busy_count:
                        self._busy_seconds += self._clock() - self._busy_start_time
                    buffer.not_full.notify_all()
                elif self.is_input_finished and self._runs_on_loop:
                    break  # Exiting is cheaper than being cancelled.
                else:
                    waiter = loop.create_future()
                    self._idle_workers.append(waiter)
                    await waiter
            needs_replacement = not stage.closed
        finally:
            self._worker_count -= 1
            self._backends.discard(backend)  # All workers share a Dask backend.
            self._call_starts.pop(backend, None)
            if needs_replacement:  # This worker may have been woken for an item that it leaves.
                self.wake_workers()
            await backend.aclose()

    def _has_memory_for_call(self) -> bool:
        """Return whether one more result fits, or the consumer cannot progress without it."""
        buffer = self._buffer
        return (
            not buffer.is_memory_limited
            or (self.busy_count + 1) * buffer.growth_bytes <= buffer.get_free_bytes()
            or not (self.busy_count or buffer.has_result())
        )

    async def _call_with_policy(self, backend: ExecutionBackend) -> None:
        """Run one call. The policy reports each attempt to the tracker, excluding the delays."""
        item = self._latest_item = self._buffer.call_queue.popleft()
        call_backend = None if self._runs_on_loop else backend
        if IS_FREE_THREADED and call_backend:
            await self._free_consumed_results(call_backend)
        steps = self._policy.generate_steps(
            self._fn, item.argument, item.argument_snapshot, call_backend
        )
        self._complete_item(item, await run_steps(steps))
        if self._latest_item is item and self._should_yield_to_loop():
            await asyncio.sleep(0)

    def _call_directly(self, backend: ExecutionBackend) -> Awaitable[None]:
        """Run one or more calls without retries, a timeout or a rate limit.

        It is not a coroutine, because every suspension of a call would pass through its frame.
        """
        if self._runs_on_loop:
            return self._call_on_loop()
        if isinstance(backend, ThreadBackend):
            return self._call_on_thread(backend)
        assert isinstance(backend, RemoteBackend)
        return self._call_remotely(backend)

    async def _free_consumed_results(self, backend: ExecutionBackend) -> None:
        """Before a call on `backend`, let the threads free results that exceed `max_bytes`."""
        buffer = self._buffer
        async with self._thread_wake_lock:  # No call may start until the threads have run.
            for other, start in list(self._call_starts.items()):
                # A thread in a long call may retain whatever was buffered when the call started.
                retained_bytes = min(buffer.removed_bytes - start.removed_bytes, start.used_bytes)
                required_bytes = retained_bytes + self.busy_count * buffer.growth_bytes
                if retained_bytes > self._thread_wake_interval_bytes and (
                    required_bytes > buffer.get_free_bytes()
                ):
                    await other.wait_until_idle()
                    await other.free_dropped_objects()
            if buffer.removed_bytes >= self._next_thread_wake_bytes:
                self._next_thread_wake_bytes = (
                    buffer.removed_bytes + self._thread_wake_interval_bytes
                )
                for other in list(self._backends):
                    await other.free_dropped_objects()
            used_bytes = buffer.max_bytes - buffer.get_free_bytes()
            self._call_starts[backend] = _CallStart(buffer.removed_bytes, used_bytes)

    async def _call_on_loop(self) -> None:
        stage = self._stage
        buffer = self._buffer
        fn = self._fn
        take_item = buffer.call_queue.popleft
        complete_item = buffer.complete_item
        record_call = self._policy.record_call
        call_count = 0
        start_time = self._clock()
        fixed_size_type = None
        size_bytes = 0
        while True:
            try:
                item = self._latest_item = take_item()
            except IndexError:
                seconds = self._clock() - start_time
                self._update_chunk_size(call_count, seconds, max_size=_MAX_LOOP_CHUNK_SIZE)
                return
            call_count += 1
            if record_call:
                call_start_time = time.perf_counter()
            try:  # `call_catching_errors` and `await_outcome`, inlined to save two frames.
                outcome = fn(item.argument)
                if type(outcome) is CoroutineType or is_awaitable(outcome):
                    outcome = await outcome
            except Exception as error:
                outcome = Failure(error)
            except asyncio.CancelledError as cancelled:
                if is_cancelling():
                    raise
                outcome = Failure(wrap_unexpected_cancellation(cancelled))
            if stage.closed:
                return
            if record_call:
                record_call(call_start_time, time.perf_counter())
            item.outcome = outcome
            if type(outcome) is not fixed_size_type:  # Consecutive integers share one estimate.
                fixed_size_type = int if type(outcome) is int else None
                size_bytes = allocated_bytes(outcome)
            complete_item(item, size_bytes)
            del outcome
            if self._latest_item is item and self._should_yield_to_loop():
                await asyncio.sleep(0)
            if (
                buffer.is_memory_limited
                or self._worker_count > buffer.concurrency
                or self._tracker.is_stopping
            ):
                return

    async def _call_on_thread(self, backend: ThreadBackend) -> None:
        if IS_FREE_THREADED:
            await self._free_consumed_results(backend)
        buffer = self._buffer
        free_bytes = 0 if buffer.is_memory_limited else buffer.get_free_bytes()
        unfinished = await backend.execute(
            self._drain_queue, free_bytes // (2 * buffer.concurrency)
        )
        if unfinished:
            item, awaitable = unfinished
            start_time = time.perf_counter()
            self._complete_item(item, await backend.await_result(awaitable))
            self._record_call(start_time)

    def _drain_queue(self, budget_bytes: int) -> tuple[WorkItem, PendingAwaitable] | None:
        """Run queued calls on this thread until their results exceed `budget_bytes`.

        Each result reaches the consumer without an event-loop iteration. If a call returns an
        awaitable, stop and return it with its item.
        """
        stage = self._stage
        buffer = self._buffer
        fn = self._fn
        clock = time.perf_counter
        take_item = buffer.call_queue.popleft
        complete_item = buffer.complete_item
        record_call = self._policy.record_call
        call_count = 0
        result_type = None
        size_bytes = 0
        start_time = call_start_time = clock()
        while not (stage.closed or self._tracker.is_stopping):
            try:
                item = take_item()
            except IndexError:
                break
            try:  # `call_catching_errors`, inlined to save a frame.
                outcome = fn(item.argument)
            except Exception as error:
                outcome = Failure(error)
            except asyncio.CancelledError as cancelled:
                outcome = Failure(wrap_unexpected_cancellation(cancelled))
            if type(outcome) is not result_type:
                if is_awaitable(outcome):
                    return item, PendingAwaitable(outcome)
                result_type = type(outcome)
                size_bytes = allocated_bytes(outcome)
            elif result_type is not int:  # Consecutive integers share one estimate.
                size_bytes = allocated_bytes(outcome)
            budget_bytes -= size_bytes - item.size_bytes
            item.outcome = outcome
            del outcome
            call_count += 1
            now = clock()
            if record_call:
                record_call(call_start_time, now)
                call_start_time = now
            complete_item(item, size_bytes)
            if (
                size_bytes >= budget_bytes
                or buffer.is_memory_limited
                or now - start_time > _MAX_THREAD_SLICE_SECONDS
            ):
                break
        self._update_chunk_size(call_count, clock() - start_time, _TARGET_THREAD_CHUNK_SECONDS)
        return None

    async def _call_remotely(self, backend: RemoteBackend) -> None:
        buffer = self._buffer
        self._sends_chunks = True
        queue = buffer.call_queue
        max_count = 1 if buffer.is_memory_limited else self.chunk_size
        item_count = min(max_count, math.ceil(len(queue) / buffer.concurrency))
        items = [queue.popleft() for _ in range(item_count)]
        start_time = time.perf_counter()
        reply = await await_outcome(backend.call_chunk([item.argument for item in items]))
        self._record_call(start_time)
        if type(reply) is not Failure:
            dask = self.dask_backend
            target_seconds = dask.target_chunk_seconds if dask else _TARGET_CHUNK_SECONDS
            self._update_chunk_size(len(reply.outcomes), reply.seconds, target_seconds)
            for item, outcome in zip(items, reply.outcomes, strict=False):
                self._complete_item(item, outcome)
            unstarted_items = items[len(reply.outcomes) :]
            queue.extendleft(reversed(unstarted_items))
            self.wake_workers()
        elif item_count == 1:
            self._complete_item(items[0], reply)
        else:  # Repeat the calls individually, to attribute the error to one element.
            for item in items:
                self._complete_item(item, await backend.call(snapshot(item.argument_snapshot)))

    def _complete_item(self, item: WorkItem, outcome: Any) -> None:
        if not self._stage.closed:  # The outcome of a cancelled call is meaningless.
            item.outcome = outcome
            self._buffer.complete_item(item, allocated_bytes(outcome))

    def _should_yield_to_loop(self) -> bool:
        """Calls that never suspend would starve the consumer and the loop's other tasks."""
        now = time.perf_counter()
        if now < self._next_yield_time:
            return False
        self._next_yield_time = now + LOOP_YIELD_INTERVAL_SECONDS
        return True

    def _record_call(self, start_time: float) -> None:
        if self._policy.record_call:
            self._policy.record_call(start_time, time.perf_counter())

    def _update_chunk_size(
        self,
        call_count: int,
        seconds: float,
        target_seconds: float = _TARGET_CHUNK_SECONDS,
        max_size: int = _MAX_CHUNK_SIZE,
    ) -> None:
        if call_count:
            target_size = int(call_count * target_seconds / max(seconds, 1e-9))
            self.chunk_size = max(1, min(target_size, 4 * self.chunk_size, max_size))
