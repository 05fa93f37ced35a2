"""Traceback cleanup, so that a stored error does not reference an iterator.

An abandoned iterator closes only when its last reference is dropped. Callers store errors, and
frameworks leave them in reference cycles.
"""

import asyncio
import contextlib
import traceback
import weakref

_cancellations: weakref.WeakKeyDictionary[asyncio.Task[object], weakref.ref[BaseException]] = (
    weakref.WeakKeyDictionary()
)
"""The last `CancelledError` that an iterator raised in each task."""


def detach_traceback(error: BaseException, iterator: object) -> None:
    """Clear the frames in the traceback of `error` that reference `iterator`.

    These are its finished methods, and those of helpers that take it as their first argument.
    The calling method is still running, and must delete its own `self`.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        names = frame.f_code.co_varnames[:2]
        if names[:1] == ("self",) and any(frame.f_locals.get(name) is iterator for name in names):
            with contextlib.suppress(RuntimeError):  # The frame is running.
                frame.clear()


def clear_frames_after_task(cancellation: asyncio.CancelledError) -> None:
    """If `cancellation` ends the current task, clear the locals in its traceback afterwards.

    anyio's task group leaves that error in a cycle, and with it the frame in which Starlette holds
    a response's iterator.
    """
    if task := asyncio.current_task():
        if task not in _cancellations:
            task.add_done_callback(_clear_frames)
        _cancellations[task] = weakref.ref(cancellation)


def _clear_frames(task: asyncio.Task[object]) -> None:
    cancellation = _cancellations.pop(task)()
    if cancellation is not None and task.cancelled():
        traceback.clear_frames(cancellation.__traceback__)
