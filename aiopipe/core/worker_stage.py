"""The base class of producer-consumer stages: worker tasks fill a buffer, and `poll` drains it."""

import asyncio
import itertools
from collections.abc import Collection, Iterator
from typing import Any

from aiopipe.core.background_reader import BackgroundReader
from aiopipe.core.bounded_buffer import BoundedBuffer
from aiopipe.core.plan import make_input_prefix
from aiopipe.core.runtime import PollContext
from aiopipe.core.stage import Stage


class WorkerStage(Stage):
    """A stage whose inputs are read by worker tasks, which start at the consumer's first wait.

    A subclass overrides `create_buffer` and `run_worker`. The buffer is saved in checkpoints.
    The consumer may be on another thread than the workers, so they share only the buffer.
    """

    buffer: BoundedBuffer
    uses_demand = True

    def open_inputs(self) -> None:
        plans = self.plan.get_inputs()
        for index, plan in enumerate(plans):
            prefix = make_input_prefix(self.prefix, index, len(plans))
            self.open(plan, prefix, context=PollContext(self.context.runtime))

    def start(self) -> None:
        self.buffer = self.create_buffer()
        self.lock = self.buffer.lock

    def create_buffer(self) -> BoundedBuffer:
        """Return the buffer that `poll` drains."""
        return BoundedBuffer(self)

    def start_workers(self, loop: asyncio.AbstractEventLoop) -> None:
        """Start the workers on `loop`. It is called once, possibly from another thread."""
        self.spawn_on(loop, self.run_worker)

    async def run_worker(self) -> None:
        """Fill and finish the buffer. An exception becomes the stream's fatal error."""
        await BackgroundReader(self.input, self.buffer).run()

    def poll(self) -> Iterator[Any]:
        if self.worker_loop:
            return self.buffer.poll()
        return itertools.chain(self.wait_for_workers(), self.buffer.poll())

    def wait_for_workers(self) -> Iterator[Any]:
        """Yield `PENDING` until the workers have started, since a poll has no event loop."""
        while self.worker_loop is None:
            yield self.mark_blocked()

    def wake(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.worker_loop is None and not self.closed:
            self.start_workers(loop)
        self.buffer.not_full.notify_all()

    def ready(self) -> object:
        return self.buffer.is_readable()

    def has_held_key(self) -> bool:
        """Return whether polling past a raised error would start later calls of its `order_key`."""
        return False

    def has_held_upstream_key(self) -> bool:
        """Return whether `has_held_key` is true for any stage of the input."""
        stages = self.input.walk()
        return any(isinstance(stage, WorkerStage) and stage.has_held_key() for stage in stages)

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.buffer.set_demand(max_count)

    def describe_position(self) -> str | None:
        return f"element {self.buffer.position - 1} of {self.label}"

    def get_state(self) -> dict[str, Any]:
        return self.buffer.get_state() | super().get_state()

    def get_buffered_elements(self) -> Collection[Any]:
        return self.buffer.elements
