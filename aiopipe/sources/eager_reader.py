"""Eager reads of an async iterator: the consumer's task runs them on behalf of a worker task.

Most reads of most iterators do not suspend, and then cost no event loop iteration. If a read
suspends, the consumer waits without owning what the read awaits, so cancelling the consumer never
reaches the iterator. The worker takes over if either task is cancelled, or the consumer leaves.

The worker is the current task throughout, as `asyncio.timeout` and cancel scopes inside the
iterator require. `_enter_task` and `_leave_task` are asyncio's documented interface for that.
"""

import asyncio
import types
from asyncio import _enter_task, _leave_task, current_task
from collections import deque
from collections.abc import Coroutine, Generator, Iterator
from typing import Any

from aiopipe.sources.position_counter import PositionCounter

_PAUSED = object()


@types.coroutine
def pause_reading() -> Generator[Any]:
    """Suspend the read loop of an `EagerReader` until the consumer needs another element."""
    yield _PAUSED


class EagerReader:
    """Runs a read loop in the worker task or the consumer's. The worker creates it and calls `run`.

    Args:
        read_loop: Appends to `elements`, and awaits `pause_reading` when there are enough.
        elements: The buffer that the consumer drains.
    """

    def __init__(self, read_loop: Coroutine[Any, Any, None], elements: deque[Any]) -> None:
        self.is_paused = False
        """Whether the read loop is in `pause_reading`, so that the consumer may resume it."""
        self._read_loop = read_loop
        self._resume = read_loop.__await__().__next__
        self._elements = elements
        worker = current_task()
        assert worker
        self._worker = worker
        self._loop = worker.get_loop()
        self._run_in_context = worker.get_context().run
        self._handoff: asyncio.Future[None] = self._loop.create_future()
        """The future that the idle worker awaits. While it is done, the worker runs the loop."""
        self._handoff.set_result(None)
        self._awaited: Any = None
        self._error: BaseException | None = None
        """What the read loop has raised (`StopIteration` if it returned), or is to be thrown."""

    # The consumer's side.

    def read_slice(self, max_count: int, counter: PositionCounter) -> Iterator[Any]:
        """Yield up to `max_count` elements without a wait. The read loop must pause after each."""
        elements = self._elements
        for _ in range(max_count):
            self._advance_read_loop()
            if not self.is_paused:
                return
            counter.end_position += 1
            yield elements.popleft()

    @types.coroutine
    def fill_buffer(self) -> Generator[Any]:
        """Run the read loop until there is an element, unless the worker runs it or must do so."""
        handoff = self._handoff
        try:
            while not (self._elements or handoff.done()):
                awaited = self._awaited
                if awaited is None:
                    yield
                elif awaited is not _PAUSED:
                    if not (asyncio.isfuture(awaited) and awaited.get_loop() is self._loop):
                        break  # The worker task reports an invalid awaitable.
                    yield from _wait_without_cancelling(awaited)
                if not handoff.done():
                    self._advance_read_loop()
        finally:
            if not self.is_paused:
                _resolve_future(handoff)

    def _advance_read_loop(self) -> None:
        """Run the read loop, as the worker, until it suspends."""
        loop = self._loop
        worker = self._worker
        consumer: Any = current_task()
        _leave_task(loop, consumer)
        _enter_task(loop, worker)
        try:
            awaited = self._run_in_context(self._resume)
        except BaseException as error:
            self._error = error
            awaited = None
            _resolve_future(self._handoff)
        finally:
            _leave_task(loop, worker)
            _enter_task(loop, consumer)
        self._awaited = awaited
        self.is_paused = awaited is _PAUSED
        if not self.is_paused and awaited is not None and asyncio.isfuture(awaited):
            awaited._asyncio_future_blocking = False  # As a task does, so that others can await it.

    # The worker's side.

    @types.coroutine
    def run(self) -> Generator[Any]:
        """Run the read loop to its end, except for the parts that the consumer runs."""
        try:
            while True:
                if self._error is None:
                    awaited = self._resume()
                else:
                    awaited = self._read_loop.throw(self._take_error())
                while awaited is _PAUSED and self._error is None:
                    if not (yield from self._wait_for_handoff()):
                        return
                    awaited = self._awaited
                if self._error is None:
                    try:
                        yield awaited
                    except BaseException as error:
                        self._error = error
        except StopIteration:
            return

    def _wait_for_handoff(self) -> Generator[Any, None, bool]:
        """Let the consumer run the read loop. Return false if the loop has returned by then."""
        self._awaited = _PAUSED
        self.is_paused = True
        self._handoff = self._loop.create_future()
        cancellation = None
        try:
            yield from self._handoff
        except asyncio.CancelledError as error:
            cancellation = error
        self.is_paused = False
        if isinstance(self._error, StopIteration):
            self._error = None
            return False
        if self._error is not None:
            raise self._take_error()
        awaited = self._awaited
        if asyncio.isfuture(awaited):
            awaited._asyncio_future_blocking = True
            if cancellation and awaited.cancel(*cancellation.args):  # As `Task.cancel` does.
                cancellation = None
        self._error = cancellation
        del cancellation  # Its traceback references this frame.
        return True

    def _take_error(self) -> Any:
        error = self._error
        self._error = None
        return error


def _wait_without_cancelling(future: asyncio.Future[Any]) -> Generator[Any]:
    """Wait until `future` is done. Unlike `asyncio.shield`, leave its outcome unretrieved."""
    waiter = future.get_loop().create_future()

    def wake_waiter(_: object) -> None:
        _resolve_future(waiter)

    future.add_done_callback(wake_waiter)
    try:
        yield from waiter
    finally:
        future.remove_done_callback(wake_waiter)


def _resolve_future(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
