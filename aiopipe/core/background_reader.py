"""The producer loop that copies an input stage's elements into a bounded buffer."""

from collections.abc import Iterator
from typing import Any

from aiopipe.core.bounded_buffer import BoundedBuffer
from aiopipe.core.driver import END, PENDING, UNSTARTED, PollDriver
from aiopipe.core.stage import Stage
from aiopipe.elements.failure import Failure


class BackgroundReader(PollDriver):
    """Reads `source` into `buffer`, within the buffer's limits. Await `run` in a worker task.

    A subclass can override `store`, `wait_for_capacity`, `get_demand` and `finish`.

    Args:
        source: An input that has its own poll context, as the inputs of a `WorkerStage` do.
        buffer: Receives the elements, and a `Failure` for each element's error.
    """

    def __init__(self, source: Stage, buffer: BoundedBuffer) -> None:
        super().__init__(source.context)
        self.source = source
        self.buffer = buffer

    async def run(self) -> None:
        """Read until the source ends or is closed.

        Raises:
            FatalStreamError: The source has failed. Uncaught, it fails the worker's stage.
        """
        while not self.source.closed:
            await self.wait_for_capacity()
            while (status := self.read_available()) is PENDING:
                await self._wait_for_source()
            if status is END:
                self._steps = UNSTARTED
                self.context.has_ended = True
                self.finish()
                return

    def read_available(self) -> Any:
        """Store elements without waiting. Return `PENDING`, `END`, or `None` if `store` stops."""
        store = self.store
        try:
            if self._steps is UNSTARTED:
                self._steps = iter(self._poll())
            for element in self._steps:
                if element is PENDING:
                    return PENDING
                if not store(element):
                    return None
        except BaseException as error:
            self._reset_after_error(error)
            if not isinstance(error, Exception):
                raise
            self.store_failure(Failure(error))
            return None
        return END

    def store_failure(self, failure: Failure) -> None:
        """Buffer an error that the source has raised."""
        self.store(failure)

    @property
    def store(self) -> Any:
        """The function that buffers an element or `Failure` and returns whether to read on.

        It is `buffer.put`, which saves a call per element. A subclass overrides it with a method.
        """
        return self.buffer.put

    async def wait_for_capacity(self) -> None:
        """Wait until another element may be read."""
        await self.buffer.wait_for_capacity()

    def get_demand(self) -> tuple[float, float]:
        """Return the minimum and maximum number of elements that the reader will still read."""
        return self.buffer.get_demand()

    def finish(self) -> None:
        """Handle the end of the source."""
        self.buffer.finish()

    def get_direct_source(self) -> Stage | None:
        """Return the stage whose elements reach `store` unchanged, to allow direct reads of it."""
        return None

    async def _wait_for_source(self) -> None:
        blocked = self.context.blocked
        if (
            isinstance(blocked, DirectSource)
            and blocked is self.get_direct_source()
            and blocked.supports_direct_reads()
        ):
            self.context.blocked = None
            await blocked.read_directly(self)
        elif blocked is not None:
            await self._wait_for_blocked_stage()

    def _poll(self) -> Iterator[Any]:
        return self.source._poll()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.source.propagate_demand(*self.get_demand())


class DirectSource(Stage):
    """A source whose async iterator a `BackgroundReader` may iterate in its own task.

    Such a source normally has a worker, so that cancelling the consumer does not cancel the
    iterator. A reader is cancelled only on close, so it can save two task switches per element.
    """

    def supports_direct_reads(self) -> bool:
        """Return whether `read_directly` may replace the wait that the source is blocked on."""
        raise NotImplementedError

    async def read_directly(self, reader: BackgroundReader) -> None:
        """Pass all remaining elements to `reader.store`, waiting for capacity when it says so."""
        raise NotImplementedError
