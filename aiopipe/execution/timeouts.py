"""A timeout that does not count the time for which the event loop was blocked."""

import asyncio
from collections.abc import Awaitable
from typing import Any

_TICK_COUNT = 16
_MAX_TIMER_LAG = 0.005  # Seconds. A timer that fires later than this has met a blocked loop.


class CallTimeout:
    """Counts `seconds` in ticks, and moves the deadline by the lag of each late tick.

    A call cannot progress while the loop is blocked, as by a checkpoint, a large batch or a garbage
    collection. A stall of any length costs it at most one tick.
    """

    __slots__ = ("_is_finished", "_loop", "_seconds", "_start_time", "_timeout", "_timer")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._timeout = asyncio.timeout(None)
        self._timer: asyncio.TimerHandle | None = None
        self._start_time = 0.0
        self._is_finished = False

    def start_timer(self) -> None:
        """Start counting. Call it on the event loop, before or during `await_call`."""
        if not self._is_finished:
            self._start_time = self._loop.time()
            self._schedule_tick(1)

    async def await_call(self, awaitable: Awaitable[Any]) -> Any:
        """Return the result of `awaitable`, or cancel it and raise `TimeoutError`."""
        try:
            async with self._timeout:
                return await awaitable
        except TimeoutError as error:
            if self._timeout.expired() and not error.args:
                error.args = (f"the call took longer than timeout={self._seconds:g} seconds",)
            raise
        finally:
            self._is_finished = True
            if self._timer:
                self._timer.cancel()

    def _schedule_tick(self, index: int) -> None:
        due_time = self._start_time + self._seconds * index / _TICK_COUNT
        self._timer = self._loop.call_at(due_time, self._handle_tick, index, due_time)

    def _handle_tick(self, index: int, due_time: float) -> None:
        lag = self._loop.time() - due_time
        was_blocked = lag > _MAX_TIMER_LAG
        if was_blocked:
            self._start_time += lag
        # After a stall in the last tick, one more lets the loop deliver a result that has arrived.
        if index < _TICK_COUNT or (index == _TICK_COUNT and was_blocked):
            self._schedule_tick(index + 1)
        else:
            self._timeout.reschedule(self._loop.time())
