"""`prefetch`: a worker task reads the input ahead into a bounded buffer."""

import asyncio
import contextlib
import math
import threading
from typing import Any

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.background_reader import BackgroundReader
from aiopipe.core.bounded_buffer import DEFAULT_MAX_BYTES, BoundedBuffer
from aiopipe.core.cardinality import INFINITE, UNKNOWN, Cardinality
from aiopipe.core.change_rules import DEFAULT_RULES, ChangeRules
from aiopipe.core.loop_thread import LoopThread
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Order, Properties, TuningOptions
from aiopipe.core.stage import Stage
from aiopipe.core.state_transfer import BufferTransfer
from aiopipe.core.validators import argument, boolean, dataset, one_of, optional, positive
from aiopipe.core.worker_stage import WorkerStage
from aiopipe.elements.failure import Failure

_INITIAL_AUTO_SIZE = 8
_MAX_AUTO_SIZE = 1024


def make_prefetch_plan(source: Plan, size: Any, max_bytes: Any, thread: Any, overflow: Any) -> Plan:
    one_of("block", "drop_oldest")("prefetch: overflow", overflow)
    plan_class = Prefetch if overflow == "block" else DroppingPrefetch
    return plan_class(source, size, max_bytes, thread)


class Prefetch(Plan):
    name = graph_name = "Prefetch"
    change_rules = ChangeRules(placeholder_arguments={"size": 1}, buffer_keys=("buffer",))
    tuning_options = TuningOptions.READ_AHEAD

    input: Plan = argument(dataset)
    size: int | None = argument(optional(positive), tuning=True)
    max_bytes: int = argument(positive, default=DEFAULT_MAX_BYTES, tuning=True)
    thread: bool = argument(boolean, default=False, tuning=True)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def element_spec(self) -> Any:
        return self.input.element_spec()

    def get_properties(self) -> Properties:
        return Properties(
            preserves_indices=True,
            preserves_sequence=True,
            is_elementwise=True,
            state_transfer=BufferTransfer("buffer"),
        )

    def stage(self) -> type[Stage]:
        return PrefetchStage


class DroppingPrefetch(Prefetch):
    name = graph_name = "DroppingPrefetch"
    method = "prefetch"
    change_rules = DEFAULT_RULES

    def validate_arguments(self) -> None:
        if self.size is None:
            raise ValueError("prefetch: overflow='drop_oldest' requires a size, got None")

    def _format_arguments(self, *, with_inputs: bool) -> list[str]:
        return [*super()._format_arguments(with_inputs=with_inputs), "overflow='drop_oldest'"]

    def cardinality(self) -> Cardinality:
        return INFINITE if self.input.cardinality() is INFINITE else UNKNOWN

    def get_properties(self) -> Properties:
        return Properties(order=Order.ARRIVAL)

    def stage(self) -> type[Stage]:
        return DroppingPrefetchStage


class PrefetchStage(WorkerStage):
    plan: Prefetch
    is_passive = True
    drops_elements = False
    thread: LoopThread | None = None
    pause_lock: threading.Lock | None = None
    """It is set while the worker waits for the consumer to pass an error that holds a key."""

    def create_buffer(self) -> BoundedBuffer:
        max_count = self.plan.size or _INITIAL_AUTO_SIZE
        return BoundedBuffer(self, max_count=max_count, max_bytes=self.plan.max_bytes)

    def start_workers(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.plan.thread:
            self.thread = self.context.runtime.start_thread()
            loop = self.thread.loop
        super().start_workers(loop)

    async def run_worker(self) -> None:
        await _PrefetchReader(self).run()

    def wake(self, loop: asyncio.AbstractEventLoop) -> None:
        buffer = self.buffer
        # A larger buffer helps only if the consumer empties it after the worker has been blocked.
        if self.plan.size is None and buffer.was_full and not buffer.elements:
            buffer.was_full = False
            buffer.max_count = min(2 * buffer.max_count, _MAX_AUTO_SIZE)
        if pause_lock := self.pause_lock:
            with pause_lock:
                if not buffer.elements:
                    self.pause_lock = None
        super().wake(loop)

    def save(self, writer: StateWriter) -> None:
        if not self.drops_elements:
            self.buffer.defer_elements(writer)
        super().save(writer)

    def get_runtime_settings(self) -> dict[str, Any]:
        return {"size": self.buffer.max_count}

    def release(self) -> None:
        if self.thread:
            self.thread.stop()


class _PrefetchReader(BackgroundReader):
    """Reads past an error that holds an `order_key` only after the consumer has."""

    def __init__(self, stage: PrefetchStage) -> None:
        super().__init__(stage.input, stage.buffer)
        self._stage = stage

    def store_failure(self, failure: Failure) -> None:
        # The consumer's thread must not see the pause before its error is in the buffer.
        pause_lock = threading.Lock()
        with pause_lock:
            if self._stage.has_held_upstream_key():
                self._stage.pause_lock = pause_lock
            self.buffer.put(failure)

    async def wait_for_capacity(self) -> None:
        if self._stage.pause_lock:
            await self.buffer.not_full.wait_until(lambda: not self._stage.pause_lock)
        await self.buffer.wait_for_capacity()


class DroppingPrefetchStage(PrefetchStage):
    drops_elements = True

    async def run_worker(self) -> None:
        await _DroppingReader(self).run()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        """Ignore the demand: the buffer must hold the newest elements, however few are needed."""


class _DroppingReader(BackgroundReader):
    """Never waits for the consumer. A full buffer loses its oldest elements instead."""

    def __init__(self, stage: PrefetchStage) -> None:
        super().__init__(stage.input, stage.buffer)
        self._metrics = stage.metrics

    def store(self, element: Any) -> bool:
        buffer = self.buffer
        with contextlib.suppress(IndexError):  # The consumer's thread has emptied the buffer.
            while buffer.get_capacity() <= 0:
                buffer.elements.popleft()
                if self._metrics:
                    self._metrics.drop_count += 1
        buffer.put(element)
        return True

    async def wait_for_capacity(self) -> None:
        # An input whose every element fails restarts its poll each time, without yielding.
        await asyncio.sleep(0)

    def get_demand(self) -> tuple[float, float]:
        return 1, math.inf
