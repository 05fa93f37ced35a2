"""An adapter that advances a blocking generator on a thread, so that a poll never blocks."""

import asyncio
import contextvars
import threading
from collections.abc import Generator
from typing import Any

from aiopipe.core.daemon_executor import DaemonExecutor
from aiopipe.core.driver import PENDING
from aiopipe.core.stage import Stage


class Feed[T]:
    """Reads a blocking generator on a thread, one value per request. Cancellation loses none.

    Args:
        stage: The stage whose `poll` calls `next`, and whose `release` calls `close`.
        values: The generator. It must not yield `None`.
    """

    uses_demand = False

    def __init__(self, stage: Stage, values: Generator[T]) -> None:
        self.lock = stage.lock
        self.plan = stage.plan
        self._stage = stage
        self._values = values
        self._outcome: tuple[T | None, BaseException | None] | None = None
        self._is_reading = False
        """Whether the thread has a request whose outcome `next` has not taken."""
        self._executor: DaemonExecutor | None = None
        self._generator_lock = threading.Lock()

    def next(self) -> Generator[Any, None, T | None]:
        """Wait for the next value. Use it with `yield from` in a poll.

        Returns:
            The value, or `None` at the end.

        Raises:
            Exception: The error that the generator raised.
        """
        while self._outcome is None:
            if self._stage.context.blocking and not self._is_reading:
                self._outcome = self._read_value()
            else:
                self._stage.context.blocked = self
                yield PENDING
                self._stage.raise_if_failed()
        value, error = self._outcome
        self._outcome = None
        self._is_reading = False
        if error:
            raise error
        return value

    async def wait_for_data(self) -> None:
        stage = self._stage
        if not (self._is_reading or self._outcome or stage.closed):
            stage.worker_loop = asyncio.get_running_loop()
            # With a shared pool, a few stalled files would block all the others.
            self._executor = self._executor or DaemonExecutor("aiopipe reader")
            self._is_reading = True
            self._executor.submit(contextvars.copy_context().run, self._read_on_thread)
        await stage.wait_until(lambda: self._outcome)

    def _read_on_thread(self) -> None:
        # The thread wakes the consumer directly. A task in between would double the latency.
        try:
            self._outcome = self._read_value()
        except BaseException as error:
            self._outcome = (None, error)
        self._stage.notifier.notify_all()

    def _read_value(self) -> tuple[T | None, Exception | None]:
        try:
            with self._generator_lock:
                return next(self._values, None), None
        except Exception as error:
            return None, error
        finally:
            if self._stage.closed:
                self.close()

    def close(self) -> None:
        """Close the generator. If a thread is running it, that thread closes it afterwards."""
        if self._executor:
            self._executor.shutdown()
        if self._generator_lock.acquire(blocking=False):
            try:
                self._values.close()
            finally:
                self._generator_lock.release()
