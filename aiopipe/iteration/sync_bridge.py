"""The sync-to-async bridge of a plain `for`: a private event loop on which its waits run."""

import asyncio
import concurrent.futures
import queue
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from aiopipe.core.loop_thread import holding_own_loop
from aiopipe.core.notifier import call_soon
from aiopipe.core.runtime import Runtime
from aiopipe.core.stage import Stage

if TYPE_CHECKING:
    from aiopipe.iteration.pipeline_iterator import PipelineIterator

_WAKE_INTERVAL_SECONDS = 0.1


class SyncBridge:
    """Blocks the calling thread while a stage waits. Polls stay on the calling thread.

    It stores no reference to the iterator, which must close as soon as its caller drops it.
    """

    def __init__(self, runtime: Runtime) -> None:
        with holding_own_loop():
            self._thread = runtime.start_thread(may_block=True)
        self.unfinished_wait: _LoopWait | None = None
        """A wait that Ctrl-C interrupted. The next call of `wait` rejoins it."""

    def wait(self, iterator: PipelineIterator) -> None:
        """Block until the stage on which `iterator` is blocked can make progress."""
        blocked = iterator.context.blocked
        with holding_own_loop():
            if isinstance(blocked, Stage) and not blocked.waits_on_loop:
                iterator.context.blocked = None
                iterator.context.awaited = blocked
                try:
                    self._wait_until_ready(iterator, blocked)
                finally:
                    iterator.context.awaited = None
            else:
                self._wait_on_loop(iterator)

    def cancel_wait(self) -> None:
        if self.unfinished_wait:
            self.unfinished_wait.cancel()

    def stop_loop(self) -> None:
        call_soon(self._thread.loop, self._thread.stop)

    def _wait_until_ready(self, iterator: PipelineIterator, stage: Stage) -> None:
        # This loop does not poll, so Ctrl-C during a long wait cannot interrupt a step.
        def is_unblocked() -> object:
            return stage.ready() or stage.fatal_error or stage.closed

        while True:
            iterator.propagate_demand(*iterator.demand)
            stage.wake(self._thread.loop)
            stage.notifier.block(is_unblocked, _WAKE_INTERVAL_SECONDS)
            iterator.report_blocking_wait()
            if is_unblocked():
                return

    def _wait_on_loop(self, iterator: PipelineIterator) -> None:
        if self.unfinished_wait is None:
            self.unfinished_wait = _LoopWait(self._thread.loop, iterator.unblock_on_bridge())
        loop_wait = self.unfinished_wait
        try:
            loop_wait.join()
        finally:
            if loop_wait.is_done:
                self.unfinished_wait = None


class _LoopWait:
    """Awaits `wait` in a task on `loop`, for another thread.

    `asyncio.run_coroutine_threadsafe` takes two more loop iterations and a condition variable.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, wait: Awaitable[None]) -> None:
        self.is_done = False
        self._loop = loop
        self._task: asyncio.Task[None] | None = None
        self._errors: list[BaseException] = []
        self._done_signal: queue.SimpleQueue[None] = queue.SimpleQueue()
        loop.call_soon_threadsafe(self._start_task, wait)

    def join(self) -> None:
        """Block until the wait ends, and raise its error."""
        if not self.is_done:
            self._done_signal.get()
        if self._errors:
            raise self._errors.pop(0)

    def cancel(self) -> None:
        """Cancel the task, and end `join` without waiting for it."""
        self._finish_wait(concurrent.futures.CancelledError())
        call_soon(self._loop, self._cancel_task)

    def _start_task(self, wait: Awaitable[None]) -> None:
        # `LoopThread` joins the tasks whose names have this prefix.
        self._task = asyncio.Task(
            self._run_wait(wait), loop=self._loop, name="aiopipe wait", eager_start=True
        )

    def _cancel_task(self) -> None:
        assert self._task
        self._task.cancel()

    async def _run_wait(self, wait: Awaitable[None]) -> None:
        try:
            await wait
        except asyncio.CancelledError:
            self._finish_wait(concurrent.futures.CancelledError())
        except BaseException as error:
            self._finish_wait(error)
        else:
            self._finish_wait(None)

    def _finish_wait(self, error: BaseException | None) -> None:
        if error is not None and not self.is_done:
            self._errors.append(error)
        self.is_done = True
        self._done_signal.put(None)
