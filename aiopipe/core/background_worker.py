"""A serial work queue on one task."""

import asyncio
import inspect
from collections import deque
from collections.abc import Callable
from typing import Any, Self

import anyio

from aiopipe.core.call import is_cancelling, wrap_unexpected_cancellation
from aiopipe.core.validators import function
from aiopipe.elements.redaction import redact_text


class BackgroundWorker:
    """Runs functions, sync or async, sequentially on one task, in FIFO order.

    Leaving `async with` finishes the queue, or drops it if the block was cancelled. Work that fails
    does not stop later work: its error is raised by the next `join` or `aclose`.

    >>> async with ap.BackgroundWorker() as worker:
    ...     worker.schedule(print, "first")
    ...     worker.schedule(print, "second")
    first
    second
    """

    def __init__(self, name: str = "aiopipe background worker") -> None:
        self._name = name
        self._queue: deque[tuple[Callable[..., Any], tuple[Any, ...]]] = deque()
        self._task: asyncio.Task[None] | None = None
        self._errors: list[Exception] = []
        self._closed = False

    @property
    def busy(self) -> bool:
        """Whether any work is running or queued."""
        return self._task is not None and not self._task.done()

    def schedule(self, fn: Callable[..., Any], /, *args: Any) -> None:
        """Queue `fn(*args)`, and return immediately.

        Args:
            fn: A sync or async function.
            *args: Its arguments.

        Raises:
            RuntimeError: If the worker is closed.
        """
        if self._closed:
            raise RuntimeError("this BackgroundWorker is closed")
        self._queue.append((function("schedule: fn", fn), args))
        if not self.busy:
            self._task = asyncio.create_task(self._run_queue(), name=self._name)

    async def join(self) -> None:
        """Wait until the queue is empty. Cancelling the wait leaves the work running.

        Raises:
            Exception: The first error of the queued work. Later errors are added as notes.
        """
        while self._task and self.busy:
            await asyncio.wait([self._task])
        if self._errors:
            first, *others = self._errors
            self._errors = []
            for other in others:
                first.add_note(redact_text(f"later work failed too: {other!r}"))
            raise first

    def cancel(self) -> None:
        """Drop the queued work, and cancel what is running. `aclose` then joins the task."""
        self._closed = True
        self._queue.clear()
        if self._task:
            self._task.cancel()

    async def aclose(self) -> None:
        """Finish the queue and join the task. If this wait is cancelled, so is the work."""
        self._closed = True
        try:
            await self.join()
        except asyncio.CancelledError:
            self.cancel()
            if self._task:
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([self._task])
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, asyncio.CancelledError):
            self.cancel()
        await self.aclose()

    async def _run_queue(self) -> None:
        while self._queue:
            fn, args = self._queue.popleft()
            try:
                if inspect.isawaitable(result := fn(*args)):
                    await result
            except Exception as error:
                self._errors.append(error)
            except asyncio.CancelledError as cancelled:
                if is_cancelling():
                    raise
                self._errors.append(wrap_unexpected_cancellation(cancelled))
