"""A FIFO queue of blocking writes, which one dedicated thread runs."""

import asyncio
import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anyio

from aiopipe.checkpoint.gil import schedule_gil_handoffs
from aiopipe.core.background_worker import BackgroundWorker

type Write = Callable[[], object]


class WriteQueue:
    """Runs writes in order. A failed write does not stop later ones.

    The first error is stored until `flush` or `raise_error` raises it. `on_error` is called on the
    event loop as soon as there is one.
    """

    def __init__(self, on_error: Callable[[], object] | None = None) -> None:
        self._on_error = on_error
        self._worker = BackgroundWorker("aiopipe writer")
        self._writes: deque[Write] = deque()
        self._lock = threading.Lock()
        self._error: Exception | None = None
        # In a shared pool, a commit would be queued behind the user's blocking calls.
        self._executor: ThreadPoolExecutor | None = None
        self._is_closed = False

    def schedule(self, write: Callable[..., object], *arguments: Any) -> None:
        """Queue `write(*arguments)`, and return immediately."""
        self._writes.append(functools.partial(write, *arguments))
        self._worker.schedule(self._run_writes_on_thread)

    async def run[T](self, function: Callable[[], T]) -> T:
        """Queue `function`, flush the queue, and return its result."""
        results: list[T] = []
        self.schedule(lambda: results.append(function()))
        await self.flush()
        return results.pop()

    async def join(self) -> None:
        """Wait until the queue is empty."""
        await self._worker.join()
        while self._writes:  # The worker was cancelled.
            self._worker.schedule(self._run_writes_on_thread)
            await self._worker.join()

    async def flush(self) -> None:
        """Wait until the queue is empty, and raise the stored error."""
        await self.join()
        self.raise_error()

    def set_error(self, error: Exception) -> None:
        """Store an error that occurred on the event loop, while a write was being prepared."""
        self._error = self._error or error
        self._report_error()

    def raise_error(self) -> None:
        """Raise the stored error, once."""
        if error := self._error:
            self._error = None
            raise error

    async def aclose(self) -> None:
        """Flush the queue, also inside a cancelled anyio scope, and close it."""
        try:
            with anyio.CancelScope(shield=True):
                try:
                    await self.flush()
                except asyncio.CancelledError:
                    # The last write releases the locks, which a rerun needs as soon as this ends.
                    await self.join()
                    raise
        finally:
            self.close()

    def close(self) -> None:
        """Let the thread exit once it is idle. Later writes each use a temporary thread."""
        self._is_closed = True
        if self._executor:
            self._executor.shutdown(wait=False)
            self._executor = None

    def _report_error(self) -> None:
        if self._error and self._on_error:
            self._on_error()

    async def _run_writes_on_thread(self) -> None:
        if self._writes:
            self._executor = self._executor or ThreadPoolExecutor(1, "aiopipe writer")
            loop = asyncio.get_running_loop()
            future = loop.run_in_executor(self._executor, self._run_writes)
            if self._is_closed:
                self.close()
            with schedule_gil_handoffs(loop):
                await future
        self._report_error()

    def _run_writes(self) -> None:
        # `asyncio.run` ends by cancelling every task, including the worker. The queue is stored
        # here and not in the worker, so that cannot lose or reorder a write.
        with self._lock:
            while self._writes:
                try:
                    self._writes[0]()
                except Exception as error:
                    self._error = self._error or error
                self._writes.popleft()
