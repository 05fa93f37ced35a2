"""The execution backend for threads."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from aiopipe.core.daemon_executor import DaemonExecutor
from aiopipe.core.notifier import Notifier
from aiopipe.execution.backends.base import ExecutionBackend, run_in_executor
from aiopipe.execution.outcomes import await_outcome, call_catching_errors, is_awaitable

IS_FREE_THREADED = "free-threading" in sys.version


class ThreadBackend(ExecutionBackend):
    """Runs calls on a dedicated thread or on the user's pool, and awaits results on the loop."""

    def __init__(
        self,
        fn: Callable[[Any], Any],
        pool: concurrent.futures.Executor | None,
        on_awaitable: Callable[[], object],
    ) -> None:
        super().__init__(fn)
        self._pool = pool
        self._on_awaitable = on_awaitable
        self._thread: DaemonExecutor | None = None
        self._is_executing = False
        self._became_idle = Notifier()

    async def execute[T](self, job: Callable[..., T], *arguments: Any) -> T:
        """Run `job(*arguments)`, which must not raise, with this task's context variables."""
        executor = self._pool or self._thread
        if executor is None:
            executor = self._thread = DaemonExecutor("aiopipe call")
        self._is_executing = True
        try:
            return await run_in_executor(executor, contextvars.copy_context().run, job, *arguments)
        except asyncio.CancelledError:
            await self.aclose()  # A thread cannot be interrupted. It exits when its call returns.
            raise
        finally:
            self._is_executing = False
            self._became_idle.notify_all()

    def _call_on_thread(self, argument: Any, on_start: Callable[[], None]) -> Any:
        """Run on the thread. Return the result, a `Failure` or a `PendingAwaitable`."""
        on_start()
        outcome = call_catching_errors(self.fn, argument)
        return PendingAwaitable(outcome) if is_awaitable(outcome) else outcome

    async def await_result(self, pending: PendingAwaitable) -> Any:
        self._on_awaitable()
        return await await_outcome(pending.take())

    async def call(self, argument: Any, on_start: Callable[[], None]) -> Any:
        outcome = await self.execute(self._call_on_thread, argument, on_start)
        return await self.await_result(outcome) if type(outcome) is PendingAwaitable else outcome

    async def wait_until_idle(self) -> None:
        await self._became_idle.wait_until(lambda: not self._is_executing)

    async def free_dropped_objects(self) -> None:
        if self._thread and not self._is_executing:
            await run_in_executor(self._thread, lambda: None)

    async def aclose(self) -> None:
        if self._thread:
            self._thread.shutdown()
            self._thread = None


class PendingAwaitable:
    """An awaitable in transit to the event loop. It is closed if it is never awaited."""

    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self._awaitable: Any = awaitable

    def take(self) -> Any:
        awaitable = self._awaitable
        self._awaitable = None
        return awaitable

    def __del__(self) -> None:
        if inspect.iscoroutine(self._awaitable):
            self._awaitable.close()
