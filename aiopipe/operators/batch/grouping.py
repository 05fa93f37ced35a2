"""The stages of `batch` with `key` or `max_wait`, and of `bucket_by_length`.

`GroupByKeyStage` sorts the input into groups, and its owner collates the complete ones. With
`max_wait`, a worker polls `GroupByKeyStage`, so that the owner can stop waiting and take a partial
group. The worker and the timer share one event loop. The consumer may be on another thread, and
only pops complete groups.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.background_reader import BackgroundReader
from aiopipe.core.bounded_buffer import BoundedBuffer
from aiopipe.core.call import Call
from aiopipe.core.driver import LOOP_YIELD_INTERVAL_SECONDS, PENDING
from aiopipe.core.plan import Plan
from aiopipe.core.runtime import PollContext
from aiopipe.core.stage import Stage, saved
from aiopipe.core.worker_stage import WorkerStage
from aiopipe.elements.failure import Failure
from aiopipe.operators.keyed_state import KeyedEntry, KeyedState
from aiopipe.operators.keys import normalize_key

_GRACE_LOOP_ITERATIONS = 6  # Enough for an available element to pass through a few workers.


class Grouping(Protocol):
    """What these stages need of a plan."""

    input: Plan
    drop_remainder: bool
    max_wait: float | None
    key_function: Callable[[Any], Any] | None
    """The user's function of an element. Without one, all elements have the key `None`."""
    min_batch_size: int

    def compute_key(self, key_result: Any) -> Any: ...
    def get_batch_size(self, key: Any) -> int: ...
    def collate_group(self, group: tuple[Any, list[Any]]) -> Any:
        """Return the batch for a key and its rows, or an awaitable of it."""


class _Group(KeyedEntry):
    __slots__ = ("deadline", "rows", "size")

    def __init__(self, key: Any, rows: list[Any], size: int) -> None:
        self.key = key
        self.rows = rows
        self.size = size
        self.deadline = math.inf

    def get_saved_row(self) -> tuple[Any, ...]:
        return self.key, self.rows[:]


class GroupByKeyStage(Stage):
    """A substage that yields `(key, rows)`."""

    plan: Grouping

    def open_inputs(self) -> None:
        self.open(self.plan.input, under=self.prefix.removesuffix("[0]"))

    def start(self) -> None:
        self.store = KeyedState(self, "groups", self._restore_group, is_fifo=True)
        self.groups = self.store.entries
        """The incomplete groups, oldest first."""
        self.row_count = sum(len(group.rows) for group in self.groups.values())
        self.call = None if self.plan.key_function is None else Call(self, self.plan.key_function)
        self.on_group_created: Callable[[_Group], None] | None = None
        self.is_paused = False
        """While it is set, `poll` yields `None` after each element, so that a worker can stop."""

    def _restore_group(self, key: Any, rows: Any) -> _Group:
        size = self.plan.get_batch_size(key)
        is_valid = type(rows) is list and 0 < len(rows) < size
        self.check_restored_state(is_valid, "groups", f"lists of 1 to {size - 1} rows", rows)
        return _Group(key, rows, size)

    def save(self, writer: StateWriter) -> None:
        self.store.save(writer, self.row_count)
        super().save(writer)

    def poll(self) -> Iterator[Any]:
        groups = self.groups
        snapshots = self.store.snapshots
        call = self.call
        compute_key = self.plan.compute_key
        key = None
        elements = self.input.poll()
        for element in call.resume(elements) if call else elements:
            if element is PENDING:
                yield PENDING
                continue
            if call:
                try:
                    key_result = call.start(element)
                    if type(key_result) is not call.plain:
                        key_result = yield from call.settle(key_result, element)
                except Exception as error:
                    raise call.blame(error, element)
            try:
                if call:
                    key = compute_key(key_result)
                group = groups.get(key) or self._get_or_create_group(normalize_key(key))
            except Exception as error:
                raise self.blame(error)
            if snapshots:
                self.store.preserve_row(group)
            group.rows.append(element)
            self.row_count += 1
            if len(group.rows) == group.size:
                yield self._pop_group(group)
            elif self.is_paused:
                yield None
        if self.plan.drop_remainder:
            groups.clear()
        while groups:
            yield from self.next_slice()
            if groups:  # The timer may have taken the last.
                yield self.pop_oldest_group()

    def _get_or_create_group(self, key: Any) -> _Group:
        group = self.groups.get(key)
        if group is None:
            group = self.store.add(_Group(key, [], self.plan.get_batch_size(key)))
            if self.on_group_created:
                self.on_group_created(group)
        return group

    def _pop_group(self, group: _Group) -> tuple[Any, list[Any]]:
        self.store.remove(group)
        self.row_count -= len(group.rows)
        return group.key, group.rows

    def pop_oldest_group(self) -> tuple[Any, list[Any]]:
        return self._pop_group(self.store.get_oldest())

    def get_earliest_deadline(self) -> float:
        return self.store.get_oldest().deadline if self.groups else math.inf

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        size = self.plan.min_batch_size
        min_row_count = min_count * size - self.row_count
        max_row_count = math.inf if self.call else max_count * size - self.row_count
        self.input.propagate_demand(max(1, min_row_count), max(1, max_row_count))


class GroupStage(Stage):
    plan: Grouping
    complete_groups: deque[Any] = saved(deque(), key="finished")
    """Groups and errors from the worker. A stage without a worker may have restored some."""

    def open_inputs(self) -> None:
        config = self.config._replace(context=self._create_input_context())
        plan: Any = self.plan
        self.grouper = GroupByKeyStage(plan, config, self.restoring, f"{self.prefix}[0]")
        self.inputs.append(self.grouper)

    def _create_input_context(self) -> PollContext:
        return self.context

    def start(self) -> None:
        super().start()
        self.collate = Call(self, self.plan.collate_group)
        for group in (*self.complete_groups, *self.collate.pending_args):
            is_pair = type(group) is tuple and len(group) == 2 and type(group[1]) is list
            is_valid = is_pair or type(group) is Failure
            self.check_restored_state(is_valid, "finished", "(key, rows) pairs or errors", group)

    def poll(self) -> Iterator[Any]:
        return self.collate.over(self._poll_groups())

    def _poll_groups(self) -> Iterator[Any]:
        for group in self.drain(self.complete_groups):
            if type(group) is Failure:
                group.throw()
            yield group
        yield from self.grouper.poll()

    def describe_position(self) -> str | None:
        return self.grouper.describe_position()

    def get_buffered_elements(self) -> Collection[Any]:
        return ()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.grouper.propagate_demand(min_count, max_count)


class TimedGroupStage(GroupStage, WorkerStage):
    waits_on_loop = True
    expired_deadline = -math.inf
    """The deadline of the latest timer, which may fire before the clock reaches it."""

    def _create_input_context(self) -> PollContext:
        return PollContext(self.context.runtime)

    def create_buffer(self) -> BoundedBuffer:
        return BoundedBuffer(
            self, max_bytes=None, key=None, position_key=None, elements=self.complete_groups
        )

    def _poll_groups(self) -> Iterator[Any]:
        return self.buffer.poll()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.buffer.set_demand(max_count)

    def start_workers(self, loop: asyncio.AbstractEventLoop) -> None:
        self.spawn_on(loop, _GroupReader(self.grouper, self.buffer).run)
        self.grouper.on_group_created = self._set_deadline
        for group in self.grouper.groups.values():
            self._set_deadline(group)

    async def wait_for_data(self) -> None:
        grouper = self.grouper
        loop = asyncio.get_running_loop()
        grouper.is_paused = bool(self.complete_groups)
        self.wake(loop)
        try:
            await self.wait_until(lambda: grouper.groups or self.buffer.is_readable())
            if grouper.groups and not self.complete_groups:
                await self._wait_for_deadline(loop, grouper.get_earliest_deadline())
            now = max(self.expired_deadline, loop.time())
            while grouper.get_earliest_deadline() <= now:
                self.buffer.put(grouper.pop_oldest_group())
        finally:
            grouper.is_paused = True

    async def _wait_for_deadline(self, loop: asyncio.AbstractEventLoop, deadline: float) -> None:
        """Wait until a group is complete or `deadline` has passed."""
        if deadline > loop.time():
            timer = loop.call_at(deadline, self._on_timeout, deadline)
            try:
                await self.wait_until(
                    lambda: self.complete_groups or self.expired_deadline >= deadline
                )
            finally:
                timer.cancel()
            return
        # The deadline passed while the worker was paused, so queued input may complete the group.
        grace_deadline = loop.time() + LOOP_YIELD_INTERVAL_SECONDS
        for _ in range(_GRACE_LOOP_ITERATIONS):
            if not self.complete_groups and loop.time() < grace_deadline:
                await asyncio.sleep(0)

    def _set_deadline(self, group: _Group) -> None:
        assert self.worker_loop and self.plan.max_wait is not None
        group.deadline = self.worker_loop.time() + self.plan.max_wait
        if len(self.grouper.groups) == 1:
            self.notifier.notify_all()

    def _on_timeout(self, deadline: float) -> None:
        self.expired_deadline = deadline
        self.grouper.is_paused = True
        self.notifier.notify_all()


class _GroupReader(BackgroundReader):
    """Reads only while the consumer waits, and pauses after each complete group."""

    source: GroupByKeyStage

    async def wait_for_capacity(self) -> None:
        await self.buffer.not_full.wait_until(lambda: not self.source.is_paused)

    def get_demand(self) -> tuple[float, float]:
        return 1, max(1, self.buffer.get_unmet_demand())

    def store(self, element: Any) -> bool:
        if element is not None:
            self.source.is_paused = True
            self.buffer.put(element)
        return not self.source.is_paused
