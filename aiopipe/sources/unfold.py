"""`unfold`: a source that yields the items of a paginated API.

The poll calls the function, and a worker awaits its result. A consumer whose timeout is shorter
than a page's latency therefore still makes progress.
"""

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Iterator
from typing import Any

from aiopipe.checkpoint.state import StateReader
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Properties
from aiopipe.core.source_state import SourceState
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, function
from aiopipe.elements.copying import snapshot
from aiopipe.elements.failure import Failure
from aiopipe.execution.call_policy import CallPolicy, CallSteps, record_retry
from aiopipe.execution.outcomes import await_outcome
from aiopipe.execution.retry import Retry, check_retry
from aiopipe.sources.dispatch import check_ordered_iterable


def _read_cursor(reader: StateReader, prefix: str) -> SourceState | None:
    if f"{prefix}:cursor" not in reader.state:
        return None
    return _make_source_state(reader.read(prefix, "cursor"), reader.read(prefix, "pages"))


def _make_source_state(cursor: Any, page_count: int) -> SourceState:
    return SourceState(cursor, page_count > 0 and cursor is None)


class Unfold(Plan):
    name = graph_name = "Unfold"

    cursor: Any = argument(lambda name, value: snapshot(value))
    fn: Callable[[Any], Any] = argument(function)
    retry: Retry | None = argument(check_retry, default=None, tuning=True)

    def get_properties(self) -> Properties:
        return Properties(read_source_state=_read_cursor)

    def stage(self) -> type[Stage]:
        return UnfoldStage


class UnfoldStage(Stage):
    plan: Unfold
    cursor: Any = saved(None, key="cursor")
    """The cursor of the next page. After the first page, `None` is the end."""
    page_count: int = saved(0, key="pages")
    items: deque[Any] = saved(deque(), key="items")
    position: int = saved(0, key="position")

    def start(self) -> None:
        self.call_policy = CallPolicy(
            self.plan.retry, on_retry=lambda _: record_retry(self.metrics)
        )
        self.steps: CallSteps | None = None  # The generator of the call for the next page.
        self.awaitable: Awaitable[Any] | None = None
        self.outcome: Any = None

    def poll(self) -> Iterator[Any]:
        items = self.items
        while True:
            slice_size = yield from self.next_slice()
            if items:
                for _ in range(min(slice_size, len(items))):
                    self.position += 1
                    yield items.popleft()
                continue
            self.raise_if_failed()
            if self.page_count and self.cursor is None:
                return
            if self.awaitable is None:
                self._advance_call()
            while self.awaitable is not None:
                yield self.mark_blocked()
                self.raise_if_failed()

    def _advance_call(self) -> None:
        """Advance the call to its next awaitable, or to its end."""
        if self.steps is None:
            cursor = self.cursor if self.page_count else self.plan.cursor
            self.steps = self.call_policy.generate_steps(self.plan.fn, snapshot(cursor), cursor)
        outcome = self.outcome
        self.outcome = None
        try:
            self.awaitable = self.steps.send(outcome)
            return
        except StopIteration as stop:
            page = stop.value
            self.steps = None
        try:
            self._store_page(page)
        except Exception as error:  # The next cursor is unknown, so the stream cannot continue.
            self.set_fatal_error(self.blame(error, f"page {self.page_count}"))

    def _store_page(self, page: Any) -> None:
        if type(page) is Failure:
            page.throw()
        if not isinstance(page, tuple | list) or len(page) != 2 or isinstance(page[1], str | bytes):
            raise TypeError(f"the function must return (next_cursor, items), got {page!r:.100}")
        cursor, items = page
        if type(items) is not list:
            if isinstance(items, AsyncIterable):  # An SDK's page, whose `iter` gives its fields.
                raise TypeError(
                    "the items in (next_cursor, items) must not be async, got a "
                    f"{type(items).__name__}; return a list of this page's items"
                )
            check_ordered_iterable("the items in (next_cursor, items)", items)
            items = list(items)
        self.items.extend(items)
        self.cursor = snapshot(cursor)
        self.page_count += 1

    def wake(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.worker_loop is None:
            self.spawn_on(loop, self._run_worker)
        self.notifier.notify_all()

    def ready(self) -> object:
        return self.awaitable is None

    async def _run_worker(self) -> None:
        while not self.closed:
            await self.notifier.wait_until(lambda: self.awaitable is not None)
            assert self.awaitable is not None
            self.outcome = await await_outcome(self.awaitable)
            self.awaitable = None
            # Under plain `for`, a sync function stays on the caller's thread.
            if not (self.context.blocking or self.closed):
                self._advance_call()
            self.notifier.notify_all()

    def get_buffered_elements(self) -> Collection[Any]:
        return self.items

    def get_source_state(self) -> SourceState:
        return _make_source_state(self.cursor, self.page_count)

    def describe_position(self) -> str:
        return f"element {self.position - 1} of {self.label}"

    def release(self) -> None:
        awaitable = self.awaitable
        if (
            inspect.iscoroutine(awaitable)
            and not awaitable.cr_suspended
            and not awaitable.cr_running
        ):
            awaitable.close()
