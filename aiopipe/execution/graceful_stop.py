"""Graceful stops: `run`, which turns a signal into one, and the scope in which a job accepts one.

A stop has three phases. No call starts; the calls in flight get a grace period; and the job's task
is cancelled, which makes the job commit its position with the completed results.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import signal
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any

from aiopipe.core.call_tracker import CallTracker
from aiopipe.core.notifier import Notifier, call_soon, get_running_loop_or_none
from aiopipe.core.validators import seconds

GRACE_PERIOD_SECONDS = 25.0
"""How long a stopping job waits for its calls. Kubernetes sends SIGKILL 30 s after SIGTERM."""

_SIGNAL_POLL_SECONDS = 0.1  # On Windows, a signal does not interrupt a wait for a thread.

_current_runner = contextvars.ContextVar["_Runner | None"]("aiopipe runner", default=None)


def run[T](awaitable: Awaitable[T], *, grace_period: float = GRACE_PERIOD_SECONDS) -> T:
    """Run `awaitable` on a new event loop, and stop its jobs gracefully on SIGTERM or Ctrl-C.

    After the signal, jobs start no call, finish those in flight, and commit. Then `awaitable` is
    cancelled. A second signal ends the grace period, and a third interrupts blocking code.

    If this thread already runs an event loop, as in a notebook, the new loop has its own thread.

    Args:
        awaitable: A writer's result, or any coroutine. It must not belong to another event loop.
        grace_period: The maximum number of seconds for which a stop waits for calls in flight.

    Returns:
        The result of `awaitable`.

    Raises:
        SystemExit: After a signal, with 128 plus its number: 143 for SIGTERM and 130 for Ctrl-C.
        KeyboardInterrupt: Instead, after Ctrl-C in a notebook or an interactive interpreter.
        TypeError: `awaitable` is not awaitable.

    >>> ap.run(ap.range(3).map(str).write_jsonl("numbers.jsonl", checkpoint="numbers.ckpt"))
    3
    """
    if not inspect.isawaitable(awaitable):
        hint = "; call the function, and pass its result" if callable(awaitable) else ""
        raise TypeError(f"run: awaitable must be awaitable, got {awaitable!r:.100}{hint}")
    runner = _Runner(seconds("run: grace_period", grace_period))
    has_running_loop = get_running_loop_or_none() is not None
    try:
        with runner.handle_signals():
            main = runner.await_result(awaitable)
            result: T = _run_on_thread(main) if has_running_loop else asyncio.run(main)
    except asyncio.CancelledError:
        if not runner.signals:
            raise
    if not runner.signals:
        return result
    if runner.signals[0] == signal.SIGINT and (has_running_loop or hasattr(sys, "ps1")):
        raise KeyboardInterrupt
    raise SystemExit(128 + runner.signals[0])


def get_grace_period() -> float:
    runner = _current_runner.get()
    return runner.grace_period if runner else GRACE_PERIOD_SECONDS


def register_tracker(tracker: CallTracker) -> bool:
    """Let the enclosing `run` stop the calls of `tracker`, and return whether there is one."""
    if runner := _current_runner.get():
        runner.add_tracker(tracker)
    return runner is not None


@contextlib.asynccontextmanager
async def handle_stop_requests(tracker: CallTracker) -> AsyncIterator[None]:
    """Cancel the body at the end of a stop, and raise the `StopJob` that requested it."""

    async def cancel_after_stop() -> None:
        await tracker.wait_for_stop_error()
        await stop_calls([tracker], get_grace_period())
        timeout.reschedule(0)

    register_tracker(tracker)
    tracker.accepts_stop_errors = True
    try:
        async with asyncio.timeout(None) as timeout:
            watcher = asyncio.create_task(cancel_after_stop(), name="aiopipe stop")
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not timeout.expired():
            raise
    else:
        return
    finally:
        await asyncio.wait([watcher])
    raise tracker.take_stop_error()


async def stop_calls(trackers: list[CallTracker], grace_period: float) -> None:
    """Start no call, and wait up to `grace_period` seconds for those in flight."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(grace_period):
            for tracker in trackers:
                await tracker.stop_calls()
                await asyncio.sleep(0)  # A consumer may take the last call's result.
                await tracker.stop_calls()


class _Runner:
    """The state of one `run`, which its signal handler and its event loop share."""

    def __init__(self, grace_period: float) -> None:
        self.grace_period = grace_period
        self.signals: list[int] = []
        self._trackers = weakref.WeakSet[CallTracker]()
        self._signal_received = Notifier()
        self._loop: asyncio.AbstractEventLoop | None = None

    def add_tracker(self, tracker: CallTracker) -> None:
        self._trackers.add(tracker)
        if self.signals:
            tracker.request_stop()

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    # `None` is a handler that Python did not install, and could not restore.
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        previous = signal.signal(number, self._handle_signal)
                        stack.callback(signal.signal, number, previous)
            yield

    async def await_result(self, awaitable: Awaitable[Any]) -> Any:
        _current_runner.set(self)
        self._loop = asyncio.get_running_loop()
        main_task = asyncio.current_task()
        assert main_task
        watcher = asyncio.create_task(self._cancel_after_signal(main_task), name="aiopipe signal")
        try:
            return await awaitable
        finally:
            watcher.cancel()

    def _handle_signal(self, number: int, frame: object) -> None:
        self.signals.append(number)
        if len(self.signals) > 2:
            raise KeyboardInterrupt
        # The loop may be in a blocking call, after which no other call may start.
        for tracker in self._trackers:
            tracker.request_stop()
        if self._loop:
            call_soon(self._loop, self._signal_received.notify_all)

    async def _cancel_after_signal(self, main_task: asyncio.Task[Any]) -> None:
        wait_until = self._signal_received.wait_until
        await wait_until(lambda: self.signals)
        waits = [
            asyncio.create_task(stop_calls(list(self._trackers), self.grace_period)),
            asyncio.create_task(wait_until(lambda: len(self.signals) > 1)),
        ]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        main_task.cancel()


def _run_on_thread(main: Any) -> Any:
    executor = concurrent.futures.ThreadPoolExecutor(1, "aiopipe run")
    future = executor.submit(contextvars.copy_context().run, asyncio.run, main)
    executor.shutdown(wait=False)
    while not future.done():
        concurrent.futures.wait([future], _SIGNAL_POLL_SECONDS)
    return future.result()
