"""`merge`: yields the elements of several inputs in order of arrival.

Each input has a reader task, which reads only after the consumer has found the buffer empty. While
a reader is idle, its input belongs to the consumer, which may be on another thread.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from typing import Any

from aiopipe.core.background_reader import BackgroundReader
from aiopipe.core.bounded_buffer import DEFAULT_MAX_BYTES, BoundedBuffer
from aiopipe.core.cardinality import Cardinality
from aiopipe.core.driver import END, PENDING, FatalStreamError
from aiopipe.core.notifier import Notifier
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Order, Partitioning, Properties
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, dataset, each
from aiopipe.core.worker_stage import WorkerStage
from aiopipe.elements.spec import Spec, merge_specs
from aiopipe.operators.combine.branching_stage import BranchingStage
from aiopipe.operators.combine.concatenate import sum_cardinalities

_MAX_QUOTA = 64


class Merge(Plan):
    name = graph_name = "Merge"

    datasets: tuple[Plan, ...] = argument(each(dataset))

    def cardinality(self) -> Cardinality:
        return sum_cardinalities([plan.cardinality() for plan in self.datasets])

    def element_spec(self) -> Any:
        specs = [plan.element_spec() for plan in self.datasets]
        return merge_specs(specs) if specs else Spec()

    def get_properties(self) -> Properties:
        return Properties(partitioning=Partitioning.PUSH_DOWN, order=Order.ARRIVAL)

    def stage(self) -> type[Stage]:
        return MergeStage


class MergeStage(BranchingStage, WorkerStage):
    plan: Merge

    def create_buffer(self) -> BoundedBuffer:
        return BoundedBuffer(self, max_bytes=DEFAULT_MAX_BYTES // 2)

    def start(self) -> None:
        super().start()
        self.idle_readers = deque(_InputReader(self, source) for source in self.inputs)
        self.unfinished_readers = set(self.idle_readers)
        self.blocked_readers: deque[_InputReader] = deque()
        """The readers whose inputs returned `PENDING` to an inline poll."""
        self.polls_inline = all(source.is_passive for source in self.inputs)
        """Whether the consumer polls idle inputs itself, which saves two task switches."""
        self.quota = 1
        """How many elements a reader may read each time that it is woken."""
        self.has_raised_fatal_error = False
        """Elements that arrive afterwards are buffered only for a checkpoint."""
        if not self.inputs:
            self.buffer.finish()

    def poll(self) -> Iterator[Any]:
        buffer = self.buffer
        if self.has_raised_fatal_error:
            self.raise_if_failed()
        try:
            while not buffer.is_exhausted():
                if buffer.elements:
                    yield from buffer.drain()
                elif self.polls_inline and self.idle_readers and not self.blocked_readers:
                    yield from self._poll_idle_inputs()
                else:
                    yield self.mark_blocked()
        except FatalStreamError as error:
            self.has_raised_fatal_error = True
            raise self.set_fatal_error(error)

    def _poll_idle_inputs(self) -> Iterator[Any]:
        idle_readers = self.idle_readers
        buffer = self.buffer
        for _ in range((yield from self.next_slice())):
            # A reader stores its element before it becomes idle, so test in the opposite order.
            if not idle_readers or buffer.elements:
                return
            reader = idle_readers.popleft()
            reader.context.next_yield_time = 0.0  # This stage's slices yield to the event loop.
            try:
                element = reader.step()
            except Exception:
                idle_readers.append(reader)
                buffer.position += 1
                raise
            if element is END:
                reader.context.has_ended = True
                reader.finish()
            elif element is PENDING:
                reader.context.blocked = None  # The reader's task polls again before it waits.
                self.blocked_readers.append(reader)
                return
            else:
                idle_readers.append(reader)
                buffer.position += 1
                yield element

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        reader_count = len(self.unfinished_readers) or 1
        share = min_count / reader_count
        self.quota = int(min(share, _MAX_QUOTA)) if share > 1 else 1
        self.buffer.set_demand(max_count)

    def start_workers(self, loop: asyncio.AbstractEventLoop) -> None:
        for reader in (*self.blocked_readers, *self.idle_readers):
            self.spawn_on(loop, reader.run)

    def wake(self, loop: asyncio.AbstractEventLoop) -> None:
        super().wake(loop)
        readers = self.blocked_readers if self.polls_inline else self.idle_readers
        for _ in range(0 if self.buffer.elements else len(readers)):
            readers.popleft().resume(1 if self.polls_inline else self.quota)

    def ready(self) -> object:
        return self.idle_readers or self.buffer.is_readable()


class _InputReader(BackgroundReader):
    """Reads up to a quota of elements from one input, and is then idle until `resume`."""

    def __init__(self, stage: MergeStage, source: Stage) -> None:
        super().__init__(source, stage.buffer)
        self._stage = stage
        self._quota = 0
        self._resumed = Notifier()

    def resume(self, quota: int) -> None:
        self._quota = quota
        if self._resumed.waiters:
            self._resumed.notify_all()

    async def wait_for_capacity(self) -> None:
        while True:
            if not self._quota:
                # A consumer that keeps up resumes the reader in the next loop iteration. Waiting
                # for its notification would take a future and a further iteration.
                await asyncio.sleep(0)
            if not self._quota:
                await self._resumed.wait_until(lambda: self._quota)
            if self.buffer.get_unmet_demand() > 0:
                return
            self._become_idle()

    def get_demand(self) -> tuple[float, float]:
        return self._quota, max(1, self.buffer.max_position - self.buffer.position)

    def get_direct_source(self) -> Stage:
        return self.source

    def store(self, element: Any) -> bool:
        has_capacity = self.buffer.put(element)
        if has_capacity and self._quota > 1:
            self._quota = min(self._quota - 1, self._stage.quota)
            return True
        self._become_idle()
        return False

    def finish(self) -> None:
        self._stage.unfinished_readers.remove(self)
        if not self._stage.unfinished_readers:
            self.buffer.finish()

    def _become_idle(self) -> None:
        self._quota = 0
        self._stage.idle_readers.append(self)
        if self.buffer.not_empty.waiters:
            self.buffer.not_empty.notify_all()
