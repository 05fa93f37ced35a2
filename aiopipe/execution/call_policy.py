"""Applying a rate limit, a timeout and retries to one call.

The logic is a generator of awaitables, so that either a task or a poll can drive it. Under a
synchronous `for`, a poll keeps a sync function on the caller's thread.
"""

import asyncio
import dataclasses
import time
from collections.abc import Awaitable, Callable, Generator
from types import CoroutineType
from typing import Any, Protocol

from aiopipe.core.call_tracker import CallTracker
from aiopipe.core.metrics import StageMetrics
from aiopipe.core.notifier import call_soon
from aiopipe.elements.copying import snapshot
from aiopipe.elements.failure import Failure, add_note
from aiopipe.execution.backends.base import ExecutionBackend
from aiopipe.execution.outcomes import await_outcome, call_catching_errors, is_awaitable
from aiopipe.execution.rate_limit import RateLimitGroup, Reservation
from aiopipe.execution.retry import Retry
from aiopipe.execution.timeouts import CallTimeout

type CallSteps = Generator[Awaitable[Any], Any, Any]
"""Yields awaitables, and is sent the outcome of each. Returns the result, or a `Failure`."""

_DEFAULT_RETRY = Retry()


class ResultCache(Protocol):
    """Stored results that replace calls."""

    def look_up_result(self, argument: Any) -> Any:
        """Return the stored result, or `UNSET`. It neither waits nor raises."""

    def generate_steps(self, argument: Any, call_steps: CallSteps) -> CallSteps:
        """Return the stored result, or run `call_steps` and store theirs."""

    def close(self) -> None: ...


@dataclasses.dataclass(slots=True)
class CallPolicy:
    """The retry, timeout, rate and cache settings of a stage's calls."""

    retry: Retry | None = None
    timeout: float | None = None
    rate: RateLimitGroup | None = None
    get_element: Callable[[Any], Any] = lambda argument: argument
    """Extracts the element that a rate limit's `cost` receives."""
    on_retry: Callable[[float], object] | None = None
    """Receives the delay in seconds before each retry."""
    record_call: Callable[[float, float], object] | None = None
    """Receives the `perf_counter` start and end time of each attempt."""
    tracker: CallTracker = dataclasses.field(default_factory=CallTracker)
    cache: ResultCache | None = None

    def __bool__(self) -> bool:
        return bool(self.retry or self.timeout or self.rate or self.cache)

    def generate_steps(
        self,
        fn: Callable[[Any], Any],
        argument: Any,
        argument_snapshot: Any,
        backend: ExecutionBackend | None = None,
    ) -> CallSteps:
        """Call `fn(argument)`, and retry with copies of `argument_snapshot`.

        The calls run on `backend`, or inline if it is `None`.
        """
        steps = self._generate_attempts(fn, argument, argument_snapshot, backend)
        return self.cache.generate_steps(argument, steps) if self.cache else steps

    def _generate_attempts(
        self,
        fn: Callable[[Any], Any],
        argument: Any,
        argument_snapshot: Any,
        backend: ExecutionBackend | None,
    ) -> CallSteps:
        costs = (yield self.rate.compute_costs(self.get_element(argument))) if self.rate else []
        if type(costs) is Failure:
            return costs
        attempt_number = 1
        while True:
            if backend:
                yield backend.prepare()
            reservation = None
            if self.rate:
                reservation = yield self.rate.reserve(costs) if backend else self.rate.charge(costs)
            cancellation_count = _count_cancellations()
            start_time = time.perf_counter() if self.record_call else 0
            if self.tracker.is_stopping:
                if reservation:
                    reservation.charge()  # Only a charge expires.
                # Wait until the stage closes. The input stays buffered.
                yield asyncio.Event().wait()
            self.tracker.begin_call()
            try:
                if backend:
                    outcome = yield self._call_on_backend(backend, argument, reservation)
                else:
                    outcome = call_catching_errors(fn, argument)
                    if type(outcome) is CoroutineType or is_awaitable(outcome):
                        if self.timeout:
                            outcome = _await_with_timeout(self.timeout, outcome)
                        outcome = yield outcome
            finally:
                self.tracker.end_call()
            if self.record_call:
                self.record_call(start_time, time.perf_counter())
            if (
                self.rate
                and reservation
                and (self.rate.has_actual_costs or type(outcome) is Failure)
            ):
                try:
                    self._report_outcome(reservation, outcome)
                except Exception as error:  # It is from the user's `actual_cost` or `delay`.
                    return Failure(error)
            if type(outcome) is not Failure or not self.retry:
                return outcome
            # The function converted its cancellation to an error.
            if _count_cancellations() > cancellation_count:
                return outcome
            delay = yield self.retry.get_retry_delay(outcome.error, attempt_number)  # type: ignore[arg-type]
            if type(delay) is Failure:
                return delay
            if delay is None:
                if attempt_number > 1:
                    add_note(outcome.error, f"gave up after {attempt_number} attempts")
                return outcome
            if self.on_retry:
                self.on_retry(delay)
            yield asyncio.sleep(delay)
            argument = snapshot(argument_snapshot)
            attempt_number += 1

    def _report_outcome(self, reservation: Reservation, outcome: Any) -> None:
        if type(outcome) is not Failure:
            reservation.correct_charges(outcome)
        elif delay := (self.retry or _DEFAULT_RETRY).get_pause(outcome.error):  # type: ignore[arg-type]
            reservation.pause_limits(delay)

    async def _call_on_backend(
        self, backend: ExecutionBackend, argument: Any, reservation: Reservation | None
    ) -> Any:
        """Apply the rate charge and the timeout when the call starts, not when it is sent."""
        loop = asyncio.get_running_loop()
        timeout = CallTimeout(self.timeout) if self.timeout else None

        def on_start() -> None:
            if reservation:
                reservation.charge()
            if timeout:
                call_soon(loop, timeout.start_timer)

        try:
            call = backend.call(argument, on_start)
            return await (timeout.await_call(call) if timeout else call)
        finally:
            if reservation:  # The call may not have started.
                reservation.charge()


def record_retry(metrics: StageMetrics | None) -> None:
    if metrics:
        metrics.retries += 1


async def run_steps(steps: CallSteps) -> Any:
    """Drive `steps` in this task, and return the result or a `Failure`."""
    outcome = None
    try:
        while True:
            outcome = await await_outcome(steps.send(outcome))
    except StopIteration as stop:
        return stop.value
    finally:
        steps.close()  # The traceback of a cancellation would delay its cleanup.


async def _await_with_timeout(seconds: float, awaitable: Awaitable[Any]) -> Any:
    timeout = CallTimeout(seconds)
    timeout.start_timer()
    return await timeout.await_call(awaitable)


def _count_cancellations() -> int:
    try:
        task = asyncio.current_task()
    except RuntimeError:  # No event loop is running.
        return 0
    return task.cancelling() if task else 0
