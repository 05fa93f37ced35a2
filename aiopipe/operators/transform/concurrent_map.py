"""The stage of a concurrent `map`: a reader, a worker pool and the reorder buffer between them."""

import asyncio
import functools
import re
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from aiopipe.core.introspection import is_async
from aiopipe.core.worker_stage import WorkerStage
from aiopipe.execution.autotuner import INITIAL_CONCURRENCY, MAX_CONCURRENCY, Autotuner
from aiopipe.execution.backends.process import count_usable_cores
from aiopipe.execution.call_policy import ResultCache, record_retry
from aiopipe.execution.key_sequencer import KeySequencer
from aiopipe.execution.work_buffer import WorkBuffer
from aiopipe.execution.work_item import UNSET, restore_work_items, save_work_items
from aiopipe.execution.work_reader import WorkReader
from aiopipe.execution.worker_pool import WorkerPool
from aiopipe.operators.keys import normalize_key
from aiopipe.operators.transform.map_arguments import MapArguments

_NO_LOOP_PATTERN = re.compile("no (running|current) event loop")


class ConcurrentMapStage(WorkerStage):
    plan: MapArguments
    buffer: WorkBuffer
    is_passive = True
    result_cache: ResultCache | None = None

    def create_buffer(self) -> WorkBuffer:
        plan = self.plan
        concurrency = plan.concurrency if isinstance(plan.concurrency, int) else 1
        return WorkBuffer(
            self, ordered=plan.ordered, max_bytes=plan.max_bytes, concurrency=concurrency
        )

    def start(self) -> None:
        super().start()
        plan = self.plan
        policy = plan.create_call_policy(
            self.context.runtime,
            on_retry=self._record_retry,
            record_call=self.metrics.record_call if self.metrics else None,
        )
        self.result_cache = policy.cache
        self.pool = WorkerPool(self, self.buffer, plan.get_callable(), plan.executor, policy)
        self.reader = WorkReader(
            self,
            self.buffer,
            self.pool,
            max_ahead=plan.max_ahead,
            reads_ahead=bool(plan.concurrency or self.pool.dask_backend),
            copies_arguments=plan.executor != "process",
        )
        for item in restore_work_items(self):
            self.reader.add_item(item)
        self.autotuner = self._create_autotuner() if plan.concurrency == "auto" else None

    def _create_autotuner(self) -> Autotuner:
        plan = self.plan
        maximum = plan.max_ahead or MAX_CONCURRENCY
        if plan.executor == "process":
            maximum = initial = min(maximum, count_usable_cores())
            preferred_minimum = initial  # A process is slow to restart.
        else:
            maximum = min(maximum, MAX_CONCURRENCY)
            initial = min(maximum, INITIAL_CONCURRENCY)
            # A second thread runs while the first has released the GIL.
            preferred_minimum = 1 if is_async(plan.get_callable()) else 2
        self.buffer.concurrency = initial
        return Autotuner(
            initial,
            self.set_concurrency,
            self.pool.get_busy_seconds,
            maximum=maximum,
            preferred_minimum=preferred_minimum,
        )

    def set_concurrency(self, concurrency: int) -> None:
        """Resize the running pool, from any thread."""
        assert self.worker_loop
        resize_pool = functools.partial(self.pool.set_concurrency, concurrency)
        self.context.runtime.on_loop(self.worker_loop, resize_pool)

    async def run_worker(self) -> None:
        call_log = self.context.runtime.call_log  # A job sets it after the stages have started.
        if call_log and self.prefix in call_log.restored_results:
            self.reader.result_lookups.append(functools.partial(call_log.take_result, self.prefix))
        if self.result_cache:
            self.reader.result_lookups.append(self.result_cache.look_up_result)
        if self.context.runtime.orders_failures:
            self.buffer.orders_failures = True
        if self.plan.order_key:
            self.buffer.sequencer = KeySequencer(self._get_order_key, self.buffer.call_queue)
        self.buffer.call_log = call_log
        if self.autotuner:
            self.buffer.on_call_end = self.autotuner.record_attempt
        dask_backend = self.pool.dask_backend
        if dask_backend and self.plan.concurrency is None:
            self.spawn(functools.partial(dask_backend.track_cluster_size, self.set_concurrency))
        await self.reader.run()

    def _get_order_key(self, argument: Any) -> Hashable:
        assert self.plan.order_key
        key: Hashable = normalize_key(self.plan.order_key(self.plan.get_element(argument)))
        return key

    def poll(self) -> Iterator[Any]:
        # After it has received an error, the consumer starts a new poll.
        sequencer = self.buffer.sequencer
        if sequencer and self.worker_loop and sequencer.release_delivered_failures():
            self.context.runtime.on_loop(self.worker_loop, self.pool.wake_workers)
        return super().poll()

    def has_held_key(self) -> bool:
        sequencer = self.buffer.sequencer
        return sequencer is not None and sequencer.has_delivered_failure()

    def release(self) -> None:
        if self.result_cache:
            self.result_cache.close()

    def wake(self, loop: asyncio.AbstractEventLoop) -> None:
        self.reader.awaited_position = self.buffer.position
        if self.worker_loop is None and not self.closed:
            self.start_workers(loop)
        self.buffer.notify_producers()

    def _record_retry(self, delay: float) -> None:
        record_retry(self.metrics)
        if self.autotuner:
            self.autotuner.record_retry(delay)

    def blame(self, error: Exception, where: str | None = None, element: Any = None) -> Exception:
        element = None if element is None else self.plan.get_element(element)
        error = super().blame(error, where, element)
        if type(error) is RuntimeError and _NO_LOOP_PATTERN.search(str(error)):
            error.add_note("a function that needs the event loop must be `async def`")
        return error

    def describe_position(self) -> str | None:
        return self.reader.format_position(self.buffer.latest_input_position)

    def get_state(self) -> dict[str, Any]:
        return save_work_items(self.buffer.get_items(), self.reader.format_position)

    def get_buffered_elements(self) -> Collection[Any]:
        items = self.buffer.get_items()
        return [item.argument_snapshot if item.outcome is UNSET else item.outcome for item in items]

    def get_runtime_settings(self) -> dict[str, Any]:
        return {"concurrency": self.buffer.concurrency}
