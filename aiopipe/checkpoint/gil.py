"""Sharing of the GIL between a busy event loop and the thread that writes its checkpoints.

A thread that waits for the GIL forces a switch only if the holder has kept it for the whole switch
interval, 5 ms. A busy event loop releases it more often, for each non-blocking `select`, and
reacquires it before a thread on another core has woken. That thread can then starve indefinitely.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterable, Iterator

_HANDOFF_INTERVAL_SECONDS = 0.005
_HANDOFF_SECONDS = 0.0002  # Longer than the wakeup latency of a thread on an idle core.
_MAX_HOLD_SECONDS = 0.002  # Each system call of the event loop may have to wait this long.


@contextlib.contextmanager
def schedule_gil_handoffs(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Make `loop` periodically release the GIL for long enough that another thread acquires it."""
    timer: asyncio.TimerHandle

    def release_gil() -> None:
        nonlocal timer
        time.sleep(_HANDOFF_SECONDS)
        timer = loop.call_later(_HANDOFF_INTERVAL_SECONDS, release_gil)

    timer = loop.call_later(_HANDOFF_INTERVAL_SECONDS, release_gil)
    try:
        yield
    finally:
        timer.cancel()


def iter_with_gil_releases[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items` on a background thread, and release the GIL after each time slice.

    A release after every item would limit the thread to one item per handoff of a busy loop.
    """
    release_time = time.monotonic() + _MAX_HOLD_SECONDS
    for item in items:
        yield item
        if time.monotonic() >= release_time:
            time.sleep(0)
            release_time = time.monotonic() + _MAX_HOLD_SECONDS
