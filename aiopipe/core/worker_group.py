"""A supervised group of tasks: the workers of one stage."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from aiopipe.core.driver import FatalStreamError

if TYPE_CHECKING:
    from aiopipe.core.stage import Stage


class WorkerGroup:
    """Runs tasks until their stage closes. A task's error or cancellation is fatal to the stage."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._runtime = stage.context.runtime
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        task = self._runtime.spawn(self._run_work(work), f"aiopipe {self._stage.prefix}")
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        if self._stage.closed:
            task.cancel()
        return task

    def cancel_tasks(self) -> None:
        for task in self._tasks:
            if not task.get_loop().is_closed():
                task.cancel()

    async def _run_work(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except asyncio.CancelledError, GeneratorExit:
            raise
        except BaseException as error:
            if self._stage.closed and not isinstance(error, FatalStreamError):
                self._runtime.cleanup_errors.append(error)
            else:
                self._stage.set_fatal_error(error)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        stage = self._stage
        if task.cancelled() and not stage.closed:
            self._runtime.interrupted = True
            stage.set_fatal_error(RuntimeError(f"a worker task of {stage.prefix} was cancelled"))
        self._tasks.discard(task)
