"""The base stage of the sources that poll the file system for new data, and never end."""

import asyncio
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, ClassVar

from aiopipe.core.blocking_reader import Feed
from aiopipe.core.stage import Stage, saved


class PollingStage(Stage):
    """Yields the results of `read_updates`, and sleeps whenever there is none."""

    buffer: deque[Any] = saved(deque(), key="buffer")
    waits_on_loop = True
    interval_seconds: ClassVar[float]

    def start(self) -> None:
        self.feed = Feed(self, self.read_updates())

    def read_updates(self) -> Generator[Any]:
        """Yield updates forever, with an empty tuple if nothing is new. It runs on a thread."""
        raise NotImplementedError

    def apply_update(self, update: Any) -> None:
        """Add the elements of `update` to `buffer`, and advance the saved position past them."""
        raise NotImplementedError

    def poll_buffer(self) -> Iterator[Any]:
        """Yield the elements of `buffer` until it is empty."""
        return self.drain(self.buffer)

    def poll(self) -> Iterator[Any]:
        while True:
            yield from self.poll_buffer()
            self.raise_if_failed()
            try:
                update = yield from self.feed.next()
            except Exception as error:
                raise self.set_fatal_error(self.blame(error))
            if update:
                self.apply_update(update)
            else:
                yield self.mark_blocked()

    async def wait_for_data(self) -> None:
        await asyncio.sleep(self.interval_seconds)

    def release(self) -> None:
        self.feed.close()
