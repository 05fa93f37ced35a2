"""The interfaces of execution backends, which run calls outside the event loop.

Each worker of a pool submits one job at a time to its backend. A failure of the executor, as
opposed to a failure of one element, is raised as `FatalStreamError`.
"""

import asyncio
import concurrent.futures
from collections.abc import Callable
from typing import Any

from aiopipe.core.call import is_cancelling
from aiopipe.core.driver import FatalStreamError
from aiopipe.elements.failure import Failure
from aiopipe.execution.outcomes import await_outcome
from aiopipe.execution.remote_call import ChunkResult, unwrap_outcome


class ExecutionBackend:
    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.fn = fn

    async def prepare(self) -> None:
        """Start the backend if necessary, so that the next call begins without delay."""

    async def call(self, argument: Any, on_start: Callable[[], None]) -> Any:
        """Return the result of one call, or a `Failure`. The backend survives cancellation.

        `on_start` is called on any thread, as close to the start of the call as is observable.
        """
        raise NotImplementedError

    async def wait_until_idle(self) -> None:
        """Wait until the backend's thread, if it has one, is not running a call."""

    async def free_dropped_objects(self) -> None:
        """Free the results that other threads have dropped, on a free-threaded Python.

        There, an object is freed only when the thread that created it next runs Python code.
        """

    async def aclose(self) -> None:
        """Release the backend's thread or process."""


class RemoteBackend(ExecutionBackend):
    """A backend that may run in another process, and sends chunks to amortize the round trip."""

    async def send_chunk(self, arguments: list[Any]) -> ChunkResult:
        """Return the result of `run_chunk`. An exception means that the entire chunk failed."""
        raise NotImplementedError

    async def call_chunk(self, arguments: list[Any]) -> ChunkResult:
        """Call `send_chunk`, and convert the error of each failed call to a `Failure`."""
        outcomes, seconds = await self.send_chunk(arguments)
        return ChunkResult(list(map(unwrap_outcome, outcomes)), seconds)

    async def call(self, argument: Any, on_start: Callable[[], None] = lambda: None) -> Any:
        on_start()
        reply = await await_outcome(self.call_chunk([argument]))
        return reply if type(reply) is Failure else reply.outcomes[0]


async def run_in_executor[T](
    executor: concurrent.futures.Executor, job: Callable[..., T], *args: Any
) -> T:
    try:
        future = asyncio.get_running_loop().run_in_executor(executor, job, *args)
    except Exception as error:
        raise FatalStreamError(Failure(error)) from None
    try:
        return await future
    except concurrent.futures.BrokenExecutor as error:
        raise FatalStreamError(Failure(error)) from None
    except asyncio.CancelledError:
        if is_cancelling():
            raise
        raise FatalStreamError(Failure(RuntimeError("the executor cancelled a call"))) from None
