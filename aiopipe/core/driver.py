"""An adapter from a polled generator to an async iterator.

One task polls at a time. When it receives `PENDING`, it awaits the blocked stage in the same task.
After an error or a cancelled wait, the generators are recreated from the state of the stages.
"""

import asyncio
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, Final, Self

from aiopipe.core.runtime import PollContext
from aiopipe.core.tracebacks import clear_frames_after_task, detach_traceback
from aiopipe.elements.failure import Failure


class _Sentinel:
    def __init__(self, name: str) -> None:
        self._name = name

    def __repr__(self) -> str:
        return self._name

    def __iter__(self) -> Iterator[_Sentinel]:
        return iter((self,))


PENDING: Final[Any] = _Sentinel("PENDING")
"""Yielded instead of an element by a stage that must wait, and forwarded by downstream stages."""
END: Final[Any] = _Sentinel("END")
YIELD_TO_LOOP: Final[Any] = _Sentinel("YIELD_TO_LOOP")
"""The value of `PollContext.blocked` when the time slice has expired and no stage is blocked."""
UNSTARTED: Final[Iterator[Any]] = itertools.repeat(PENDING)
"""The placeholder for a generator that is not created yet. It forces the slow path."""

LOOP_YIELD_INTERVAL_SECONDS = 0.003
"""How long a task polls before it yields to the event loop."""


class FatalStreamError(BaseException):
    """Wraps an error after which the stream cannot continue.

    It is not an `Exception`, so no stage drops or saves it as the error of one element.
    """

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class PollDriver:
    """An async iterator over `_poll()` that survives errors and cancellation.

    Several tasks may share it. A subclass defines `_poll` and `propagate_demand`.
    """

    demand: tuple[float, float] = (1, math.inf)
    """The minimum and maximum number of elements that the caller will still request."""

    def __init__(self, context: PollContext) -> None:
        self.context = context
        self._steps = UNSTARTED
        self._waiter_count = 0
        self._waiter_lock: asyncio.Lock | None = None

    def _poll(self) -> Iterator[Any]:
        raise NotImplementedError

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        """Pass the caller's demand to the stages that `_poll` reads."""
        raise NotImplementedError

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if not self._waiter_count:
            try:
                for element in self._steps:
                    if element is PENDING:
                        break
                    return element
            except FatalStreamError:
                self._steps = UNSTARTED  # The slow path raises it again, and reports it.
            except BaseException as error:
                self._reset_after_error(error)
                del self  # The traceback references this frame.
                raise
        try:
            return await self._wait_for_element()
        except StopAsyncIteration:
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                clear_frames_after_task(error)
            detach_traceback(error, self)
            del self
            raise

    async def _wait_for_element(self) -> Any:
        self._waiter_count += 1
        try:
            if self._waiter_count == 1:
                self._waiter_lock = None
            else:
                await self._acquire_waiter_lock()
            try:
                if self._needs_preparation():
                    await self._prepare_to_wait()
                while True:
                    if self.context.blocked is not None:
                        await self._wait_for_blocked_stage()
                    element = self.step()
                    if element is END:
                        break
                    if element is not PENDING:
                        return element
            finally:
                if self._waiter_lock:
                    self._waiter_lock.release()
        finally:
            self._waiter_count -= 1
        await self._on_end()
        raise StopAsyncIteration

    async def _acquire_waiter_lock(self) -> None:
        # A single waiter takes no lock, so the second waiter first acquires it on its behalf.
        if self._waiter_lock is None:
            self._waiter_lock = asyncio.Lock()
            await self._waiter_lock.acquire()
        await self._waiter_lock.acquire()

    def _needs_preparation(self) -> bool:
        return False

    async def _prepare_to_wait(self) -> None:
        """Called before a wait, if `_needs_preparation()` is true."""

    async def _on_end(self) -> None:
        """Called at the end of the stream."""

    def step(self) -> Any:
        """Poll once without waiting, and return the next element, `PENDING` or `END`."""
        if self._steps is UNSTARTED:
            self._steps = iter(self._poll())
        try:
            return next(self._steps, END)
        except BaseException as error:
            self._reset_after_error(error)
            raise

    def _reset_after_error(self, error: BaseException) -> None:
        self._steps = UNSTARTED
        if not isinstance(error, Exception | FatalStreamError):
            self.context.runtime.interrupted = True

    async def _wait_for_blocked_stage(self) -> None:
        context = self.context
        blocked = context.blocked
        context.blocked = None
        assert blocked is not None
        context.awaited = blocked
        try:
            if blocked is YIELD_TO_LOOP:
                await asyncio.sleep(0)
                if context.runtime.call_tracker.is_stop_requested:
                    await asyncio.Event().wait()  # The next step could start a sync call.
                context.next_yield_time = time.perf_counter() + LOOP_YIELD_INTERVAL_SECONDS
                return
            if blocked.uses_demand:
                self.propagate_demand(*self.demand)
            lock = blocked.lock
            await lock.acquire()
            try:
                await blocked.wait_for_data()
            finally:
                lock.release()
        except BaseException:
            self._steps = UNSTARTED
            raise
        finally:
            context.awaited = None
