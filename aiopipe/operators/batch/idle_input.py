"""The input of a stage with an `idle_timeout`.

A worker reads the input, because a timeout must not cancel a call that the input is waiting for.
"""

import asyncio
import contextlib
import math
from collections.abc import Iterator
from typing import Any

from aiopipe.core.bounded_buffer import BoundedBuffer
from aiopipe.core.runtime import PollContext
from aiopipe.core.stage import saved
from aiopipe.core.worker_stage import WorkerStage

_MAX_READ_AHEAD = 256


class IdleInputStage(WorkerStage):
    """A substage whose `poll` also returns after `plan.idle_timeout` seconds of waiting.

    That happens once per period without input. It then sets `is_idle`, and yields nothing until
    its owner has cleared that.
    """

    is_idle: bool = saved(False, key="idle_input")
    waits_on_loop = True

    def open_inputs(self) -> None:
        owner_prefix = self.prefix.removesuffix("[0]")
        self.open(self.plan.input, owner_prefix, context=PollContext(self.context.runtime))

    def start(self) -> None:
        super().start()
        self._restart_timeout()

    def create_buffer(self) -> BoundedBuffer:
        return BoundedBuffer(self, max_count=_MAX_READ_AHEAD)

    def _restart_timeout(self) -> None:
        self._remaining_seconds: float = self.plan.idle_timeout
        self._timeout_position = self.buffer.position

    def poll(self) -> Iterator[Any]:
        while not self.is_idle:
            yield from self.buffer.drain()
            if self.buffer.is_exhausted():
                return
            if self.buffer.position != self._timeout_position:
                self._restart_timeout()
            if self._remaining_seconds > 0:
                yield self.mark_blocked()
            else:
                self._remaining_seconds = math.inf
                self.is_idle = True

    async def wait_for_data(self) -> None:
        loop = asyncio.get_running_loop()
        self.wake(loop)
        timeout = self._remaining_seconds
        start_time = loop.time()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout if timeout < math.inf else None):
                    await self.wait_until(self.ready)
        finally:  # Cancelled waits count too, since a consumer may poll with a shorter timeout.
            self._remaining_seconds -= loop.time() - start_time
