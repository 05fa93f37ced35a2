"""The execution backend for any `concurrent.futures.Executor` other than a thread pool."""

import concurrent.futures
import uuid
from collections.abc import Callable
from typing import Any

from aiopipe.execution.backends.base import RemoteBackend, run_in_executor
from aiopipe.execution.remote_call import ChunkResult, RemoteFunction, run_chunk


class ExecutorBackend(RemoteBackend):
    """Runs chunks on the user's executor, which the user must shut down."""

    def __init__(self, fn: Callable[[Any], Any], executor: concurrent.futures.Executor) -> None:
        super().__init__(RemoteFunction(fn))
        self._executor = executor

    async def send_chunk(self, arguments: list[Any]) -> ChunkResult:
        return await run_in_executor(
            self._executor, _run_unique_chunk, uuid.uuid4().hex, self.fn, arguments
        )


def _run_unique_chunk(token: str, fn: Callable[[Any], Any], arguments: list[Any]) -> ChunkResult:
    """Dask's executor deduplicates equal tasks, so `token` makes each task unique."""
    return run_chunk(fn, arguments)
