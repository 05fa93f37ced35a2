"""Sequential calls of a user's sync or async function from inside a poll.

An awaitable is started eagerly, and most complete without suspending. One that suspends is driven
by the polling task, so it is cancelled with its caller. A snapshot of its arguments then remains in
`held`, and the call is repeated by the next poll or after a restore.
"""

import asyncio
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from types import CoroutineType
from typing import Any

from aiopipe.core.call_tracker import CallTracker
from aiopipe.core.driver import PENDING
from aiopipe.core.fusion import fusible_step
from aiopipe.core.introspection import is_sync
from aiopipe.core.stage import Stage
from aiopipe.elements.copying import snapshot
from aiopipe.elements.structure import SCALAR_TYPES

_NOTHING: Any = object()
_UNUSED_TRACKER = CallTracker()


class Call:
    """A resumable call of `fn`. Create one for each function, in `Stage.start`.

    Use `over(arguments)` or `pairs(arguments)`. A performance-critical stage can avoid one
    generator frame by inlining them:

    1. Call `result = call.start(argument)`.
    2. If `type(result) is not call.plain`, use `result = yield from call.settle(result, argument)`.
    3. If either step raises `error`, raise `call.blame(error, argument)`.

    Args:
        stage: The stage that makes the calls.
        fn: A sync or async function.
        field: The key under which the unfinished call is saved, or `None` not to save it.
        is_tracked: Whether a graceful stop waits for an async call, and holds back the next.
    """

    uses_demand = False
    _keeps_failed_arguments = False
    drop_error: Callable[[Exception], bool] | None = None
    """Offered each error in `over`. If it returns true, the argument is skipped."""

    def __init__(
        self,
        stage: Stage,
        fn: Callable[..., Any],
        field: str | None = "call",
        *,
        is_tracked: bool = True,
    ) -> None:
        self.stage = stage
        self.plan = stage.plan
        self._fn = fn
        self._tracker = stage.context.runtime.call_tracker if is_tracked else _UNUSED_TRACKER
        self.pending_args: list[Any] = []
        """The arguments of the unfinished call, if there is one."""
        if field:
            if stage.restoring is not None:
                self.pending_args = stage.read_saved_field(field, [])
            stage.extra_state[field] = self.pending_args
        self.plain: type | None = None
        self._is_coroutine_function = _is_coroutine_function(fn)
        self._may_be_async = not is_sync(fn)
        self.start: Callable[..., Any] = self._start_with_snapshot if self._may_be_async else fn
        self._has_awaited = False
        self._runner: Any = None
        self._results: list[Any] = []
        self._unfinished: Any = None
        self._error: BaseException | None = None

    @property
    def lock(self) -> asyncio.Lock:
        """The lock of the stage, which is held while a call is awaited."""
        return self.stage.lock

    def release(self) -> None:
        """Break the reference cycle with the closed stage, so that freeing it needs no collection.

        A call that has awaited keeps its stage, since it may still be handling its cancellation.
        """
        if not self._has_awaited:
            self.stage = weakref.proxy(self.stage)

    def keep_failed_arguments(self) -> None:
        """Make `blame` report a snapshot for a sync function too. It costs a copy for each call."""
        if self._keeps_failed_arguments or self._is_coroutine_function:
            return
        self._keeps_failed_arguments = True
        fn = self._fn
        pending_args = self.pending_args

        def call_with_snapshot(argument: Any) -> Any:
            original = argument if type(argument) in SCALAR_TYPES else snapshot(argument)
            try:
                return fn(argument)
            except Exception:
                pending_args[:] = [original]
                raise

        self._fn = call_with_snapshot
        if not self._may_be_async:
            self.start = call_with_snapshot

    def over(self, arguments: Iterable[Any]) -> Iterator[Any]:
        """Yield the result for each argument. `PENDING` is forwarded, and errors get a note."""
        if self._is_coroutine_function and not self.stage.context.blocking:
            return self._await_each(self.resume(arguments))
        return self._call_each(self.resume(arguments))

    @fusible_step
    def _call_each(self, arguments: Iterable[Any]) -> Iterator[Any]:
        start = self.start
        plain = self.plain
        for argument in arguments:
            if argument is PENDING:
                yield PENDING
                continue
            try:
                result = start(argument)
                if type(result) is not plain:
                    result = yield from self.settle(result, argument)
                    start = self.start
                    plain = self.plain
            except Exception as error:
                if self._should_skip(error):
                    continue
                yield from self.suspend_if_stopped(error, argument)
                raise self.blame(error, argument)
            yield result

    @fusible_step
    def _await_each(self, arguments: Iterable[Any]) -> Iterator[Any]:
        """`_call_each` for an `async def`, with `start` inlined."""
        fn = self._fn
        tracker = self._tracker
        take_result = self._results.pop
        for argument in arguments:
            if argument is PENDING:
                yield PENDING
                continue
            try:
                if self._runner is None or tracker.is_stopping:
                    result = yield from self.settle(self.start(argument), argument)
                else:
                    original = argument if type(argument) in SCALAR_TYPES else snapshot(argument)
                    try:
                        signal = self._runner.send(fn(argument))
                    except BaseException as error:
                        self._fail_call(error, (original,))
                        raise
                    if signal is not _NOTHING:
                        self._unfinished = (None, signal)
                        self.pending_args.append(original)
                        self.stage.context.blocked = self
                        yield PENDING
                        self._finish_call()
                    result = take_result()
            except Exception as error:
                if self._should_skip(error):
                    continue
                yield from self.suspend_if_stopped(error, argument)
                raise self.blame(error, argument)
            yield result

    def _should_skip(self, error: Exception) -> bool:
        if self.drop_error is None or not self.drop_error(error):
            return False
        self.pending_args.clear()
        return True

    def pairs(self, arguments: Iterable[Any]) -> Iterator[Any]:
        """Like `over`, but yield `(argument, result)`."""
        latest = None

        def track_latest(arguments: Iterable[Any]) -> Iterator[Any]:
            nonlocal latest
            for argument in arguments:
                latest = argument
                yield argument

        held = self.pending_args.copy()
        self.pending_args.clear()
        for result in self.over(track_latest(itertools.chain(held, arguments))):
            yield PENDING if result is PENDING else (latest, result)

    def resume(self, arguments: Iterable[Any]) -> Iterable[Any]:
        """Return `arguments`, preceded by the last argument of the unfinished call, if any."""
        return (
            itertools.chain(self._pop_unfinished_argument(), arguments)
            if self.pending_args
            else arguments
        )

    def _pop_unfinished_argument(self) -> Iterator[Any]:
        last_arguments = self.pending_args[-1:]
        self.pending_args.clear()
        yield from last_arguments

    def settle(self, result: Any, *arguments: Any) -> Generator[Any, None, Any]:
        """Return the final result of `start(*arguments)`, and yield `PENDING` if it must wait."""
        if not self._may_be_async and hasattr(type(result), "__await__"):
            self._may_be_async = True
            self.start = self._start_with_snapshot
            result = self._start_awaitable(result, snapshot(arguments))
        if result is self:
            self.stage.context.blocked = self
            yield PENDING
            self._finish_call()
            result = self._results.pop()
        elif not self._has_awaited:
            self._may_be_async = False
            self.start = self._fn
        self.plain = type(result)
        return result

    def _finish_call(self) -> None:
        """Raise the error of the call that `wait_for_data` has completed, or else forget it."""
        if self._error is not None:
            raise self._take_error()
        self.pending_args.clear()

    def _fail_call(self, error: BaseException, argument_snapshot: tuple[Any, ...]) -> None:
        """Record that a call raised `error` before it suspended, and replace a cancellation."""
        self._runner = None
        self.pending_args[:] = argument_snapshot
        if isinstance(error, asyncio.CancelledError):
            raise wrap_unexpected_cancellation(error) from error

    def suspend_if_stopped(self, error: Exception, argument: Any) -> Iterator[Any]:
        """If `error` stops the job, leave the call unfinished and wait until the stage closes.

        It returns if the original argument is unknown, since a sync function may have mutated it.
        """
        is_immutable = type(argument) in SCALAR_TYPES
        if (self.pending_args or is_immutable) and self._tracker.report_error(error):
            self._tracker = _UNUSED_TRACKER
            arguments = tuple(self.pending_args) or (argument,)
            self._start_awaitable(asyncio.Event().wait(), arguments)
            self.stage.context.blocked = self
            yield PENDING

    def blame(self, error: Exception, argument: Any) -> Exception:
        """Return the annotated error of a failed call. An async call reports its snapshot."""
        if self.pending_args:
            argument = self.pending_args.pop()
            self.pending_args.clear()
        return self.stage.blame(error, element=argument)

    def _start_with_snapshot(self, first: Any, second: Any = _NOTHING) -> Any:
        if self._tracker.is_stopping:
            # Wait until the stage closes. The arguments are saved as those of an unfinished call.
            self._tracker = _UNUSED_TRACKER
            arguments = (first,) if second is _NOTHING else (first, second)
            return self._start_awaitable(asyncio.Event().wait(), arguments)
        if second is _NOTHING:
            argument_snapshot: Any = (first if type(first) in SCALAR_TYPES else snapshot(first),)
            result = self._fn(first)
        else:
            argument_snapshot = snapshot((first, second))
            result = self._fn(first, second)
        if type(result) is CoroutineType or hasattr(type(result), "__await__"):
            return self._start_awaitable(result, argument_snapshot)
        return result

    def _start_awaitable(self, awaitable: Any, argument_snapshot: tuple[Any, ...]) -> Any:
        """Start `awaitable`, and return its result, or `self` if it suspends."""
        if self._runner is None:
            self._has_awaited = True
            self._runner = _run_awaitables(self._results)
            next(self._runner)
        if self.stage.context.blocking:
            self._unfinished = (awaitable, _NOTHING)
            self._error = None
        else:
            try:
                signal = self._runner.send(awaitable)
            except BaseException as error:
                self._fail_call(error, argument_snapshot)
                raise
            if signal is _NOTHING:
                return self._results.pop()
            self._unfinished = (None, signal)
        self.pending_args[:] = argument_snapshot
        return self

    @types.coroutine
    def wait_for_data(self) -> Generator[Any, Any]:
        """Drive the unfinished call to completion, forwarding the futures that it yields."""
        awaitable, signal = self._unfinished
        self._unfinished = None
        runner = self._runner
        was_closed = False
        self._tracker.begin_call()
        try:
            if signal is _NOTHING:
                signal = runner.send(awaitable)
            while signal is not _NOTHING:
                try:
                    yield signal
                except BaseException as error:
                    self._error = error
                    was_closed = self.stage.closed and isinstance(error, asyncio.CancelledError)
                signal = (
                    runner.send(None) if self._error is None else runner.throw(self._take_error())
                )
        except BaseException as error:
            self._runner = None
            if isinstance(error, asyncio.CancelledError) and not is_cancelling():
                self._error = wrap_unexpected_cancellation(error)
            elif isinstance(error, Exception):
                self._error = error
            else:
                raise
        finally:
            self._tracker.end_call()
        if was_closed:  # The call suppressed the cancellation, so its outcome is invalid.
            self._error = None
            raise asyncio.CancelledError

    def _take_error(self) -> Any:
        error = self._error
        self._error = None
        return error


def _is_coroutine_function(fn: Any) -> bool:
    """Return whether `fn` is an `async def` or a bound one. `is_async` costs a microsecond more."""
    if type(fn) is types.MethodType:
        fn = fn.__func__
    return type(fn) is types.FunctionType and bool(fn.__code__.co_flags & inspect.CO_COROUTINE)


@types.coroutine
def _run_awaitables(results: list[Any]) -> Generator[Any, Any]:
    """Await each awaitable that is sent, and yield `_NOTHING` once the result is in `results`.

    Stepping each coroutine directly would cost a `StopIteration` per call.
    """
    while True:
        awaitable = yield _NOTHING
        if type(awaitable) is not CoroutineType:
            awaitable = awaitable.__await__()
        results.append((yield from awaitable))


def is_cancelling() -> bool:
    """Return whether cancellation of the current task has been requested."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def wrap_unexpected_cancellation(cancelled: asyncio.CancelledError) -> RuntimeError:
    """Return the error for a call that raised `CancelledError` without being cancelled."""
    error = RuntimeError(
        "the function raised CancelledError: something that it awaited was cancelled"
    )
    error.__cause__ = cancelled
    return error
