"""`merge(order_by=)`: a k-way merge of sorted inputs.

Without `idle_timeout` the consumer polls the inputs itself. With it, a worker reads each input into
a buffer, so that the merge can stop waiting for one while its read continues.
"""

import asyncio
import contextlib
import heapq
import math
from collections.abc import Callable, Iterator
from typing import Any

from aiopipe.core.background_reader import BackgroundReader
from aiopipe.core.bounded_buffer import DEFAULT_MAX_BYTES, BoundedBuffer
from aiopipe.core.notifier import Notifier
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Order, Properties
from aiopipe.core.runtime import PollContext
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, function, optional, seconds
from aiopipe.operators.combine.merge import Merge
from aiopipe.operators.combine.sorted_input import SortedInput, SortedInputsStage

_MAX_READ_AHEAD = 256


def make_merge_plan(datasets: Any, order_by: Any, idle_timeout: Any) -> Plan:
    if order_by is not None:
        return SortedMerge(datasets, order_by, idle_timeout)
    if idle_timeout is not None:
        raise ValueError(
            f"merge: idle_timeout={idle_timeout!r} requires order_by; without it, a merge never "
            "waits for a particular input"
        )
    return Merge(datasets)


class SortedMerge(Merge):
    name = graph_name = "SortedMerge"
    method = "merge"

    order_by: Callable[[Any], Any] | None = argument(function, default=None)
    idle_timeout: float | None = argument(optional(seconds), default=None, tuning=True)

    def validate_arguments(self) -> None:
        if self.idle_timeout == 0:
            raise ValueError("merge: idle_timeout must be greater than 0, got 0")

    def get_fingerprint(self) -> dict[str, Any]:
        # Only the stage with a timeout has buffers.
        return {**super().get_fingerprint(), "has idle_timeout": self.idle_timeout is not None}

    def get_properties(self) -> Properties:
        order = Order.DETERMINISTIC if self.idle_timeout is None else Order.ARRIVAL
        return Properties(order=order)

    def stage(self) -> type[Stage]:
        return SortedMergeStage if self.idle_timeout is None else IdleTimeoutMergeStage


class SortedMergeStage(SortedInputsStage):
    def start(self) -> None:
        names = (f"input {index}" for index in range(len(self.inputs)))
        self.start_inputs(self.plan.order_by, "order_by", names)

    def to_point(self, time: Any) -> tuple[str, Any]:
        if isinstance(time, str):
            return "string", str(time)
        if isinstance(time, tuple):
            parts = [self.to_point(part) for part in time]
            kinds = ", ".join(kind for kind, _ in parts)
            return f"tuple of ({kinds})", tuple(point for _, point in parts)
        return super().to_point(time)

    def poll(self) -> Iterator[Any]:
        inputs = self.sorted_inputs
        streams = [each.call.pairs(self.inputs[each.index].poll()) for each in inputs]
        for sorted_input in inputs:
            if not (sorted_input.head or sorted_input.has_ended):
                yield from sorted_input.read_head(streams[sorted_input.index])
        heap = self.create_heap()
        while heap:
            index = self.current_index = heap[0][1]
            sorted_input = inputs[index]
            yield sorted_input.head.pop()
            yield from sorted_input.read_head(streams[index])
            if sorted_input.head:
                heapq.heapreplace(heap, (sorted_input.point, index))
            else:
                heapq.heappop(heap)

    def create_heap(self) -> list[tuple[Any, int]]:
        """Return the point and input index of each head. Ties are thus in order of the inputs."""
        return sorted((each.point, each.index) for each in self.sorted_inputs if each.head)


class IdleTimeoutMergeStage(SortedMergeStage):
    uses_demand = True

    def open(self, plan: Plan, under: str = "", **changes: Any) -> Stage:
        return super().open(plan, under, context=PollContext(self.context.runtime), **changes)

    def start(self) -> None:
        super().start()
        self.readers = [_IdleReader(self, index) for index in range(len(self.inputs))]

    def poll(self) -> Iterator[Any]:
        inputs = self.sorted_inputs
        streams = [each.call.pairs(self.readers[each.index].buffer.poll()) for each in inputs]
        heap = self.create_heap()
        headless = [each for each in inputs if not (each.head or each.has_ended)]
        while heap or headless:
            for sorted_input in [each for each in headless if self._can_read(each)]:
                yield from sorted_input.read_head(streams[sorted_input.index])
                headless.remove(sorted_input)
                if sorted_input.head:
                    heapq.heappush(heap, (sorted_input.point, sorted_input.index))
            if heap and all(self.readers[each.index].is_idle() for each in headless):
                _, self.current_index = heapq.heappop(heap)
                headless.append(inputs[self.current_index])
                yield headless[-1].head.pop()
            elif headless:
                yield self.mark_blocked()

    def _can_read(self, sorted_input: SortedInput) -> bool:
        buffer = self.readers[sorted_input.index].buffer
        return bool(buffer.is_readable() or sorted_input.call.pending_args or self.fatal_error)

    def _get_headless_inputs(self) -> list[SortedInput]:
        return [each for each in self.sorted_inputs if not (each.head or each.has_ended)]

    def wake(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.worker_loop is None and not self.closed:
            for reader in self.readers:
                self.spawn_on(loop, reader.run)
                self.spawn_on(loop, reader.run_timer)
        for sorted_input in self._get_headless_inputs():
            self.readers[sorted_input.index].start_timer()

    def ready(self) -> object:
        headless = self._get_headless_inputs()
        if any(map(self._can_read, headless)):
            return True
        has_head = any(each.head for each in self.sorted_inputs)
        return has_head and all(self.readers[each.index].is_idle() for each in headless)

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        for reader in self.readers:
            reader.buffer.set_demand(max_count)

    def describe_position(self) -> str | None:
        if not self.readers:
            return None
        position = self.readers[self.current_index].buffer.position
        return f"element {position - 1} of input {self.current_index} of {self.label}"

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        for reader in self.readers:
            state |= reader.buffer.get_state()
        return state

    def get_buffered_elements(self) -> list[Any]:
        read_ahead = [element for reader in self.readers for element in [*reader.buffer.elements]]
        return super().get_buffered_elements() + read_ahead


class _IdleReader(BackgroundReader):
    """Reads one input ahead, and detects that the merge has waited `idle_timeout` for it.

    The timer starts with the consumer's wait, so a slow consumer makes no input idle.
    """

    def __init__(self, stage: IdleTimeoutMergeStage, index: int) -> None:
        buffer = BoundedBuffer(
            stage,
            max_count=_MAX_READ_AHEAD,
            max_bytes=DEFAULT_MAX_BYTES // len(stage.inputs),
            key=f"buffer{index}",
            position_key=f"position{index}",
        )
        super().__init__(stage.inputs[index], buffer)
        self._timeout: float = stage.plan.idle_timeout
        self._timer_started = Notifier()
        self._awaited_position = math.inf  # Written by the consumer.
        self._idle_position = math.inf  # Written by the timer.

    def is_idle(self) -> bool:
        return self._idle_position == self.buffer.position and not self.buffer.elements

    def start_timer(self) -> None:
        """Time the wait for the next element. A repeated call does not restart the timer."""
        self._awaited_position = self.buffer.position
        self._timer_started.notify_all()
        self.buffer.not_full.notify_all()

    async def run_timer(self) -> None:
        while True:
            await self._time_wait(self._awaited_position)

    async def _time_wait(self, position: float) -> None:
        def has_restarted() -> bool:
            return self._awaited_position != position

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout):
                await self._timer_started.wait_until(has_restarted)
                return
        self._idle_position = position
        self.buffer.not_empty.notify_all()
        await self._timer_started.wait_until(has_restarted)
