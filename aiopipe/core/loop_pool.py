"""Event loops that outlive the iterators that run on them.

An async client binds to the first loop that uses it, so a later plain `for` needs that loop again.
A loop has one user at a time, so one pipeline's sync calls cannot block another pipeline. An idle
loop is open but has no thread, so it does not make a fork unsafe.
"""

import asyncio
import atexit
import os
import socket
import threading
import time
import weakref
from collections.abc import Set
from types import CodeType

_MAX_IDLE_LOOPS = 8
_RELEASE_TIMEOUT_SECONDS = 1.0
_SHUTDOWN_TIMEOUT_SECONDS = 1.0


class PooledLoop:
    """An event loop, which its user runs on a thread between `acquire_loop` and `release_loop`."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.functions: weakref.WeakSet[CodeType] = weakref.WeakSet()
        """The code of the functions of the pipelines that have used it."""
        self.is_idle = False
        self.release_deadline = 0.0
        """Until when, by `time.monotonic`, to wait for a user that is closing."""

    def announce_release(self) -> None:
        """Make `acquire_loop` wait for this loop, instead of taking another."""
        self.release_deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS

    def close(self) -> None:
        """Cancel the remaining tasks, finalize async generators and close the loop."""
        try:
            self.loop.run_until_complete(self._shut_down())
        finally:
            self.loop.close()

    async def _shut_down(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        finalization = asyncio.create_task(self.loop.shutdown_asyncgens())
        await asyncio.wait([finalization], timeout=_SHUTDOWN_TIMEOUT_SECONDS)


_loops: list[PooledLoop] = []
_pool_changed = threading.Condition()


def acquire_loop(functions: Set[CodeType], *, may_block: bool) -> PooledLoop:
    """Return the available loop that has run the most of `functions`, and the oldest on a tie.

    With `may_block`, a loop whose user is closing counts as available, and is waited for.
    """
    with _pool_changed:
        while True:
            now = time.monotonic()
            available = [
                entry
                for entry in _loops
                if entry.is_idle or (may_block and entry.release_deadline > now)
            ]
            if not available:
                chosen = PooledLoop()
                _loops.append(chosen)
                break
            chosen = max(available, key=lambda entry: len(functions & set(entry.functions)))
            if chosen.is_idle:
                break
            _pool_changed.wait(chosen.release_deadline - now)
        chosen.is_idle = False
        chosen.release_deadline = 0.0
        chosen.functions.update(functions)
        return chosen


def release_loop(entry: PooledLoop) -> None:
    """Return a stopped loop to the pool, and close the newest idle loop if there are too many."""
    with _pool_changed:
        entry.is_idle = True
        if entry.loop.is_closed():
            _loops.remove(entry)
        surplus = _remove_idle_loops(_MAX_IDLE_LOOPS)
        _pool_changed.notify_all()
    for removed in surplus:
        removed.close()


def _remove_idle_loops(keep_count: int) -> list[PooledLoop]:
    removed = [entry for entry in _loops if entry.is_idle][keep_count:]
    for entry in removed:
        _loops.remove(entry)
    return removed


@atexit.register
def _close_idle_loops() -> None:
    with _pool_changed:
        removed = _remove_idle_loops(0)
    for entry in removed:
        entry.close()


def _abandon_inherited_loops() -> None:
    """A forked child shares each selector with its parent, which closing the loop would modify."""
    global _pool_changed
    _pool_changed = threading.Condition()
    for entry in _loops:
        vars(entry.loop)["is_closed"] = lambda: True  # `__del__` closes a loop that is open.
        for value in vars(entry.loop).values():
            if isinstance(value, socket.socket):
                value.close()
    _loops.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_inherited_loops)
