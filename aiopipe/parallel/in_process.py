"""`parallel(0)`: the partitions run on the consumer's thread, and nothing is read ahead.

Each partition has an iterator of its own, as in a worker, so the checkpoints are interchangeable.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import anyio.to_thread

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.driver import END, PENDING
from aiopipe.core.plan import Plan
from aiopipe.elements.failure import Failure
from aiopipe.iteration.iterator import DatasetIterator
from aiopipe.parallel.round_robin import PartitionQueue, Segment
from aiopipe.parallel.stage import ParallelStage
from aiopipe.parallel.task import PartitionPlanner

_planners: weakref.WeakKeyDictionary[Plan, PartitionPlanner] = weakref.WeakKeyDictionary()


class InProcessStage(ParallelStage):
    waits_on_loop = True

    def start(self) -> None:
        super().start()
        self.iterators: dict[int, _PartitionIterator] = {}
        self.is_open = False

    def get_state(self) -> dict[str, Any]:
        for index, iterator in self.iterators.items():
            queue = self.queues[index]
            writer = StateWriter()
            checkpoint = iterator.save_checkpoint(writer)
            queue.current = Segment(queue.current.elements, checkpoint, writer.failures)
        return super().get_state()

    def poll(self) -> Iterator[Any]:
        while self.rotation or not self.is_open:
            self.raise_if_failed()
            outcome = self._poll_partition() if self.is_open else PENDING
            if outcome is PENDING:
                yield self.mark_blocked()
            elif outcome is END:
                self.iterators[self.rotation.popleft()].close_stages()
            else:
                self.queues[self.rotation[0]].position += 1
                self.position += 1
                self.rotation.rotate(-1)
                if type(outcome) is Failure:
                    outcome.throw()
                yield outcome
        self.report_end()

    def _poll_partition(self) -> Any:
        """Return the next partition's outcome, `PENDING` or `END`."""
        index = self.rotation[0]
        if restored_elements := self.queues[index].current.elements:
            return restored_elements.popleft()
        iterator = self.iterators[index]
        if iterator.context.blocked is not None:  # The consumer has not waited yet.
            return PENDING
        iterator.context.blocking = self.context.blocking
        try:
            return iterator.step()
        except Exception as error:  # An element's error is a value, so this one is fatal.
            raise self.set_fatal_error(self.blame(error, f"partition {index}")) from None

    async def wait_for_data(self) -> None:
        if not self.is_open:
            try:
                iterators = await anyio.to_thread.run_sync(
                    self._open_iterators, abandon_on_cancel=True
                )
            except Exception as error:
                self.set_fatal_error(error)
                return
            if not self.closed:
                self.iterators = iterators
            self.is_open = True
        elif self.rotation and not self.closed:
            queue = self.queues[self.rotation[0]]
            iterator = self.iterators[queue.index]
            iterator.demand = (1, max(1, queue.max_position - queue.position))
            await iterator.wait_if_blocked()

    def _open_iterators(self) -> dict[int, _PartitionIterator]:
        plan = self.plan
        self.validate_step_counts()
        planner = _planners.setdefault(plan, PartitionPlanner(plan.input))
        listings = self.list_input_files()
        iterators = {}
        for queue in self.get_active_queues():
            partition = planner.create_plan(self.create_task(queue, listings))
            iterator = _PartitionIterator(partition, queue.get_restart_checkpoint())
            iterator.verify_state()
            iterators[queue.index] = iterator
        return iterators

    def request_chunks(self, queue: PartitionQueue) -> None:
        """Do nothing: `poll` reads each element when it is requested."""

    def release(self) -> None:
        runtime = self.context.runtime
        for iterator in self.iterators.values():
            iterator.close_stages()
            runtime.tasks |= iterator.runtime.tasks  # The consumer's `aclose` joins them.
            runtime.cleanup_errors += iterator.runtime.cleanup_errors


class _PartitionIterator(DatasetIterator[Any]):
    async def wait_if_blocked(self) -> None:
        if self.context.blocked is not None:
            await self._wait_for_blocked_stage()
