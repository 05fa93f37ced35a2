"""The graceful stop of an iterator's calls."""

from collections import deque
from collections.abc import Collection

from aiopipe.core.notifier import Notifier
from aiopipe.elements.failure import is_stop_error


class CallTracker:
    """Counts the calls in flight on all event loops of one iterator.

    A worker checks `is_stopping` before each call, and brackets its calls with `begin_call` and
    `end_call`. A wait for a rate limit or between retries is not a call.
    """

    def __init__(self) -> None:
        self.is_stopping = False
        self.is_stop_requested = False
        """Whether a signal or a `StopJob` caused the stop, as opposed to an element's error."""
        self.accepts_stop_errors = False
        """Whether a job waits in `wait_for_stop_error`. Otherwise `StopJob` is only raised."""
        self._busy_consumers: Collection[object] = ()
        self._stop_errors: list[BaseException] = []
        self._active_calls: deque[None] = deque()  # Unlike `+=`, append and pop are thread-safe.
        self._state_changed = Notifier()

    def begin_call(self) -> None:
        self._active_calls.append(None)

    def end_call(self) -> None:
        self._active_calls.pop()
        if self.is_stopping:
            self._state_changed.notify_all()

    def set_busy_consumers(self, consumers: Collection[object]) -> None:
        """Make a stop wait until `consumers` is empty. Call it again when that may be so."""
        self._busy_consumers = consumers
        self._state_changed.notify_all()

    def has_active_work(self) -> bool:
        return bool(self._active_calls or self._busy_consumers)

    def request_stop(self) -> None:
        """Start no further call. It is safe in a signal handler."""
        self.is_stop_requested = self.is_stopping = True

    def report_error(self, error: BaseException) -> bool:
        """Begin the stop if `error` is a `StopJob`, which may be far from the job in a buffer.

        Returns:
            Whether the stop reports `error`. A stage that has the call's original argument then
            leaves the call unfinished, so that the position at the stop can be saved.
        """
        if not (self.accepts_stop_errors and is_stop_error(error)):
            return False
        if not self.is_stop_requested:
            self._stop_errors.append(error)
            self.request_stop()
            self._state_changed.notify_all()
        return True

    async def wait_for_stop_error(self) -> None:
        await self._state_changed.wait_until(lambda: self._stop_errors)

    def take_stop_error(self) -> BaseException:
        return self._stop_errors.pop(0)

    async def stop_calls(self) -> None:
        """Start no further call, and wait for those in flight. Unstarted inputs stay buffered."""
        self.is_stopping = True
        await self._state_changed.wait_until(lambda: not self.has_active_work())
