"""A condition variable for tasks and threads, which any thread may notify."""

import asyncio
import contextlib
import functools
import queue
from collections.abc import Callable

get_running_loop_or_none: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
"""Unlike `asyncio.get_running_loop`, it does not pay for an exception outside a loop."""

type _Waiter = asyncio.Future[None] | queue.SimpleQueue[None]
"""A thread waits on a `SimpleQueue`, which is several times faster than a `threading.Event`."""


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> bool:
    """Schedule `callback` from any thread. Return false if the loop is closed."""
    try:
        loop.call_soon_threadsafe(callback)
    except RuntimeError:
        return False
    return True


class Notifier:
    """Code that changes a condition calls `notify_all` afterwards. It needs no lock."""

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: list[_Waiter] = []

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true. It does not suspend if it is true already."""
        while not condition():
            waiter: asyncio.Future[None] = asyncio.Future()
            self.waiters.append(waiter)
            try:
                if condition():  # Another thread may have notified before the append.
                    return
                await waiter
            finally:
                if self.waiters:
                    self._remove_waiter(waiter)

    def block(self, condition: Callable[[], object], timeout: float) -> None:
        """Block this thread until the next notification, unless `condition()` is true already."""
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.waiters.append(waiter)
        try:
            if not condition():
                waiter.get(timeout=timeout)
        except queue.Empty:
            pass
        finally:
            self._remove_waiter(waiter)

    def _remove_waiter(self, waiter: _Waiter) -> None:
        if waiter in self.waiters:
            with contextlib.suppress(ValueError):  # Another thread has just notified.
                self.waiters.remove(waiter)

    def notify_all(self) -> None:
        while self.waiters:
            try:
                waiter = self.waiters.pop(0)
            except IndexError:  # Another thread removed the last one.
                return
            if isinstance(waiter, queue.SimpleQueue):
                waiter.put(None)
            else:
                _resolve_future(waiter)


def _resolve_future(waiter: asyncio.Future[None]) -> None:
    if waiter.get_loop() is not get_running_loop_or_none():
        call_soon(waiter.get_loop(), functools.partial(_resolve_future, waiter))
    elif not waiter.done():
        waiter.set_result(None)
