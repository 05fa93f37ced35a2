"""The stage that the branches of a `tee` share: one reader, and a bounded queue for each branch.

All queues hold the same objects, and a branch copies each as it removes it. Every queue is thus a
suffix of the longest one, which is the only one that is saved.
"""

import asyncio
import math
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from aiopipe.core.background_reader import BackgroundReader
from aiopipe.core.bounded_buffer import BoundedBuffer
from aiopipe.core.notifier import Notifier
from aiopipe.core.runtime import PollContext
from aiopipe.core.stage import Stage, saved
from aiopipe.elements.failure import Failure
from aiopipe.elements.isolation import copy_element
from aiopipe.operators.flow.deadlock import is_starved_by

_MAX_READ_AHEAD = 256
_DEADLOCK_CHECK_INTERVAL_SECONDS = 0.05


class TeeStage(Stage):
    read_count: int = saved(0, key="position")
    """The number of elements and errors that have been read from the input."""
    is_closing = False
    """Whether the whole join is closing. Its branches must then keep their queues."""

    def open_inputs(self) -> None:
        self.open(self.plan.input, context=PollContext(self.context.runtime))

    def set_consumers(self, scope: Stage, branch_indices: list[int]) -> None:
        """Create the queues of the branches that are upstream of `scope`, before they open."""
        self.scope = weakref.ref(scope)
        self.queue_changed = Notifier()
        elements = self.read_saved_field("buffer", [])
        lengths = self.read_saved_field("lengths", dict.fromkeys(branch_indices, 0))
        is_valid = all(
            index in branch_indices and length in range(len(elements) + 1)
            for index, length in lengths.items()
        )
        self.check_restored_state(is_valid, "lengths", f"at most {len(elements)}", lengths)
        self.queues = {
            index: BranchQueue(self, index, deque(elements[len(elements) - length :]))
            for index, length in lengths.items()
        }
        """By branch index. A branch that was closed before the checkpoint has none."""

    def open_queue(self, index: int, branch: Stage) -> BranchQueue:
        queue = self.queues.get(index)
        if queue is None or queue.branch is not None:
            raise ValueError(
                f"tee: branch {index} is opened again or by an inner dataset, but it must be read "
                "exactly once, as an input of the operator that joins the branches"
            )
        queue.branch = weakref.ref(branch)
        return queue

    def start_workers(self, loop: asyncio.AbstractEventLoop) -> None:
        self.spawn_on(loop, _TeeReader(self).run)

    def get_open_queues(self) -> list[BranchQueue]:
        return [queue for queue in self.queues.values() if not queue.is_closed]

    def get_buffered_elements(self) -> list[Any]:
        queues = self.get_open_queues()
        return list(max((queue.buffer.elements for queue in queues), key=len, default=()))

    def get_state(self) -> dict[str, Any]:
        lengths = {queue.index: len(queue.buffer.elements) for queue in self.get_open_queues()}
        return {**super().get_state(), "buffer": self.get_buffered_elements(), "lengths": lengths}

    def get_runtime_settings(self) -> dict[str, Any]:
        return {"size": self.plan.max_buffer}


class BranchQueue:
    """The elements that one branch has not read yet. The branch may be on another thread."""

    def __init__(self, tee: TeeStage, index: int, elements: deque[Any]) -> None:
        self.index = index
        self.buffer = BoundedBuffer(
            tee, max_bytes=None, key=None, position_key=None, elements=elements
        )
        self.buffer.position = tee.read_count - len(elements)
        self.branch: weakref.ref[Stage] | None = None
        self.is_closed = False
        self.max_demand = math.inf
        self.requested_count: float = 0
        """The `read_count` up to which the reader is to read for this branch."""
        self._tee = tee

    def poll(self, branch: Stage) -> Iterator[Any]:
        buffer = self.buffer
        elements = buffer.elements
        queue_changed = self._tee.queue_changed
        while not buffer.is_exhausted():
            if not elements:
                yield branch.mark_blocked()
                continue
            slice_size = yield from branch.next_slice()
            for _ in range(min(slice_size, len(elements))):
                element = elements.popleft()
                buffer.position += 1
                if queue_changed.waiters:
                    queue_changed.notify_all()
                if type(element) is Failure:
                    element.throw()
                yield copy_element(element)

    def is_readable(self) -> bool:
        return bool(self.buffer.is_readable() or self._tee.fatal_error)

    def request_elements(self) -> None:
        count = max(1, min(self.max_demand, _MAX_READ_AHEAD))
        self.requested_count = self.buffer.position + count
        self._tee.queue_changed.notify_all()

    def close(self) -> None:
        """Stop buffering for a branch whose consumer has ended early."""
        if not self._tee.is_closing:
            self.is_closed = True
            self.buffer.elements = deque()
            self._tee.queue_changed.notify_all()


class _TeeReader(BackgroundReader):
    """Reads while a branch has requested elements and no queue is full."""

    def __init__(self, tee: TeeStage) -> None:
        super().__init__(tee.input, BoundedBuffer(tee, key=None, position_key=None))
        self._tee = tee
        self._buffers: list[BoundedBuffer] = []
        self._end_count: float = 0

    def store(self, element: Any) -> bool:
        tee = self._tee
        for buffer in self._buffers:
            buffer.elements.append(element)
        tee.read_count += 1
        if tee.metrics and type(element) is not Failure:
            tee.metrics.elements += 1
        if tee.notifier.waiters:
            tee.notifier.notify_all()
        return tee.read_count < self._end_count

    def finish(self) -> None:
        for queue in self._tee.queues.values():
            queue.buffer.finish()

    def get_demand(self) -> tuple[float, float]:
        queues = self._tee.get_open_queues()
        return 1, max([1, *(queue.max_demand for queue in queues)])

    async def wait_for_capacity(self) -> None:
        tee = self._tee
        while not self._can_read():
            await tee.queue_changed.wait_until(lambda: self._can_read() or self._is_starving())
            try:
                async with asyncio.timeout(_DEADLOCK_CHECK_INTERVAL_SECONDS):
                    await tee.queue_changed.wait_until(self._can_read)
            except TimeoutError:
                self._check_deadlock()
        self._buffers = [queue.buffer for queue in tee.get_open_queues()]
        self._end_count = self._get_end_count()

    def _get_end_count(self) -> float:
        """Return the `read_count` at which all requests are met or a queue is full."""
        queues = self._tee.get_open_queues()
        requested_count = max((queue.requested_count for queue in queues), default=0)
        slowest_position = min((queue.buffer.position for queue in queues), default=0)
        return min(requested_count, slowest_position + int(self._tee.plan.max_buffer))

    def _can_read(self) -> bool:
        return self._tee.read_count < self._get_end_count()

    def _is_starving(self) -> bool:
        """Return whether a branch has read its whole queue, and has requested more."""
        read_count = self._tee.read_count
        queues = self._tee.get_open_queues()
        return any(queue.buffer.position == read_count < queue.requested_count for queue in queues)

    def _check_deadlock(self) -> None:
        if queue := _find_deadlocked_queue(self._tee, frozenset()):
            raise RuntimeError(
                f"tee: branch {queue.index} has max_buffer={self._tee.plan.max_buffer} unread "
                "elements, and its consumer is waiting for a branch that needs more, which is a "
                "deadlock; increase max_buffer, or join the branches with merge"
            ) from None


def _find_deadlocked_queue(tee: TeeStage, blocked_tees: frozenset[TeeStage]) -> BranchQueue | None:
    """Return a full queue of `tee` that cannot be read unless `tee` or `blocked_tees` continue."""
    scope = tee.scope()
    max_buffer = tee.plan.max_buffer
    full_queues = [q for q in tee.get_open_queues() if len(q.buffer.elements) >= max_buffer]
    if scope is None or not full_queues:
        return None
    blocked_tees |= {tee}
    outer_tees = (scope.config.tee_stages or {}).values()
    # The cycle can pass through the full queues of several tees.
    empty_branches = [
        queue.branch()
        for other in (*outer_tees, *scope.walk())
        if isinstance(other, TeeStage)
        and (other in blocked_tees or _find_deadlocked_queue(other, blocked_tees))
        for queue in other.get_open_queues()
        if queue.branch and not queue.is_readable()
    ]
    for queue in full_queues:
        # A branch that has not been opened depends on the progress of the whole join.
        branch = (queue.branch() if queue.branch else None) or scope
        if is_starved_by(empty_branches, branch, scope):
            return queue
    return None
