"""The consumer's side of partitions that run elsewhere, whatever the transport.

Each partition has a queue of chunks. The transport appends to it, on any thread, and the consumer
takes one element from each partition in turn. A checkpoint has the rest of each partition's current
chunk and the state that follows that chunk. The consumer owns both, so saving needs no lock, and
chunks that are still queued cost nothing.
"""

import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from aiopipe.checkpoint.state import StateReader, StateWriter
from aiopipe.core.driver import FatalStreamError
from aiopipe.core.stage import Stage, saved
from aiopipe.core.state_transfer import PartitionTransfer
from aiopipe.elements.failure import Failure
from aiopipe.errors import CheckpointError
from aiopipe.execution.backends.process import WorkerDied
from aiopipe.execution.remote_call import unwrap_outcome
from aiopipe.parallel.runner import Chunk

# Consecutive losses without an element, after which the partition is considered the cause.
_MAX_WORKER_LOSSES = 3
_PARTITION_FIELDS = ("buffer", "held_errors", "checkpoint", "seeds", "position")


class Segment(NamedTuple):
    """Consecutive elements of a partition, and its state after them."""

    elements: deque[Any]
    checkpoint: bytes | Failure | None
    held_errors: list[Failure]


class PartitionQueue:
    """The received chunks of one partition. Each attribute has one writer."""

    def __init__(self, stage: RoundRobinStage, index: int) -> None:
        self.index = index
        key = f"checkpoint[{index}]"
        checkpoint = stage.read_saved_field(key, None)
        stage.check_restored_state(isinstance(checkpoint, bytes | None), key, "bytes", checkpoint)
        self.seeds: list[int] = stage.read_optional_field(
            f"seeds[{index}]", stage.create_seeds(index)
        )
        """The seed on which the partitions agree, then the base seed. They move with the state."""

        # The consumer's attributes.
        self.current = Segment(
            stage.read_saved_field(f"buffer[{index}]", deque()),
            checkpoint,
            stage.read_saved_field(f"held_errors[{index}]", []),
        )
        self.position: int = stage.read_optional_field(f"position[{index}]", 0)
        """The number of elements that the consumer has taken."""
        self.max_position = math.inf
        """The position beyond which the consumer cannot request elements."""

        # The transport's attributes.
        self.segments: deque[Segment] = deque()
        self.latest = self.current._replace(elements=deque())
        """The state after the last element that was received."""
        self.received_position = self.position + len(self.current.elements)
        self.is_finished = index not in stage.rotation
        self.fatal_error: Failure | None = None
        self._loss_count = 0

    def get_state(self, *, includes_queued: bool) -> dict[str, Any]:
        """Return the saved fields. With `includes_queued`, the transport must be paused."""
        elements, checkpoint, held_errors = self.current
        if includes_queued:
            elements = deque(self.iter_elements())
            _, checkpoint, held_errors = self.latest
        if isinstance(checkpoint, Failure):
            checkpoint.throw()
        values = (elements, held_errors, checkpoint, self.seeds, self.position)
        keys = [f"{field}[{self.index}]" for field in _PARTITION_FIELDS]
        return dict(zip(keys, values, strict=True))

    def iter_elements(self) -> Iterator[Any]:
        for segment in [self.current, *list(self.segments)]:
            yield from list(segment.elements)

    def is_readable(self) -> bool:
        return bool(self.current.elements or self.segments or self.is_finished or self.fatal_error)

    def is_exhausted(self) -> bool:
        """Return whether no segment can follow `current`, or raise the fatal error that does."""
        # The transport appends before it finishes or fails, so read in the opposite order.
        is_finished = self.is_finished
        fatal_error = self.fatal_error
        if self.segments:
            return False
        if fatal_error:
            raise FatalStreamError(fatal_error)
        return is_finished

    def add_chunk(self, chunk: Chunk) -> None:
        elements = deque(map(unwrap_outcome, chunk.outcomes))
        held_errors = list(map(unwrap_outcome, chunk.held_errors))
        self.latest = Segment(deque(), unwrap_outcome(chunk.checkpoint), held_errors)
        self.received_position += len(elements)
        if elements:
            self._loss_count = 0
        if elements or chunk.ended:
            self.segments.append(self.latest._replace(elements=elements))
        self.is_finished |= chunk.ended

    def get_restart_checkpoint(self) -> bytes | None:
        """Return the checkpoint from which a new runner continues this queue."""
        checkpoint = self.latest.checkpoint
        assert not isinstance(checkpoint, Failure)
        return checkpoint

    def record_worker_loss(self, error: WorkerDied) -> bool:
        """Return whether the partition can resume on another worker, or else note why not."""
        self._loss_count += 1
        if isinstance(self.latest.checkpoint, Failure):
            error.add_note("the partition cannot be saved, so it cannot resume on another worker")
            error.__cause__ = self.latest.checkpoint.error
            return False
        if self._loss_count > _MAX_WORKER_LOSSES:
            error.add_note(f"the partition has lost its worker {self._loss_count} times in a row")
            return False
        return True


class RoundRobinStage(Stage):
    """Yields one element of each of this rank's partitions in turn.

    Its plan has `rank` and `world_size`. A subclass is a transport: it defines `wake` and
    `request_chunks`, and reports to `add_chunk` and `fail_partition`.
    """

    position: int = saved(0, key="position")
    uses_demand = True
    saves_queued_chunks = False
    """Whether a checkpoint has all received elements, so that none is computed again."""
    partition_noun = "partition"

    def open_inputs(self) -> None:
        """Open nothing: the runners open the partitions."""

    def get_partition_count(self) -> int:
        """Return the number of partitions of all ranks."""
        raise NotImplementedError

    def create_seeds(self, index: int) -> list[int]:
        """Return the `seeds` of partition `index` in a new run."""
        raise NotImplementedError

    def request_chunks(self, queue: PartitionQueue) -> None:
        """Called on the consumer's thread when `queue` has more capacity or demand."""
        raise NotImplementedError

    def start(self) -> None:
        self.partition_count = self.get_partition_count()
        indices = range(self.plan.rank, self.partition_count, self.plan.world_size)
        self.rotation: deque[int] = self.read_saved_field("turns", deque(indices))
        """The indices of the partitions that are not known to be exhausted, the next one first."""
        is_valid = all(index in indices for index in self.rotation)
        self.check_restored_state(is_valid, "turns", f"indices in {indices}", self.rotation)
        self.queues = {index: PartitionQueue(self, index) for index in indices}
        self.unverified_queues = {
            queue for queue in self.queues.values() if queue.current.checkpoint is not None
        }
        """No element is yielded until runners have accepted the checkpoints of these."""

    def get_state(self) -> dict[str, Any]:
        state = {**super().get_state(), "turns": self.rotation, "partitions": self.partition_count}
        for queue in self.queues.values():
            state |= queue.get_state(includes_queued=self.saves_queued_chunks)
        return state

    # The consumer's side.

    def poll(self) -> Iterator[Any]:
        rotation = self.rotation
        queues = self.queues
        while rotation or self.unverified_queues:
            self.raise_if_failed()
            if not (self.worker_loop and self.ready()):
                yield self.mark_blocked()
                continue
            for _ in range((yield from self.next_slice())):
                if not rotation:
                    break
                queue = queues[rotation[0]]
                elements = queue.current.elements or self._advance_queue(queue)
                if not elements:
                    break
                element = elements.popleft()
                rotation.rotate(-1)
                self.position += 1
                queue.position += 1
                if type(element) is Failure:
                    element.throw()
                yield element
        self.report_end()

    def report_end(self) -> None:
        """Called whenever a poll reaches the end of the stream."""

    def _advance_queue(self, queue: PartitionQueue) -> deque[Any]:
        """Make the next segment current, or remove an exhausted queue from the rotation."""
        if queue.segments:
            queue.current = queue.segments.popleft()
            self.request_chunks(queue)
        elif queue.is_exhausted():
            self.rotation.popleft()
        return queue.current.elements

    def ready(self) -> object:
        if self.unverified_queues:
            return False
        return not self.rotation or self.queues[self.rotation[0]].is_readable()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        for offset, index in enumerate(self.rotation):
            queue = self.queues[index]
            count = (max(1, max_count) - offset) / len(self.rotation)
            max_position = queue.position + (count if count == math.inf else math.ceil(count))
            has_increased = max_position > queue.max_position
            queue.max_position = max_position
            if has_increased:
                self.request_chunks(queue)

    def describe_position(self) -> str:
        return f"element {self.position - 1} of {self.label}"

    def get_buffered_elements(self) -> Collection[Any]:
        return [element for queue in self.queues.values() for element in queue.iter_elements()]

    # The transport's side.

    def needs_runner(self, queue: PartitionQueue) -> bool:
        is_active = not queue.is_finished or queue in self.unverified_queues
        return is_active and not queue.fatal_error and not self.closed

    def get_run_demand(self, queue: PartitionQueue, start_position: int) -> float:
        """Return `ChunkRequest.max_position` for a run that began at `start_position`."""
        return 0 if queue in self.unverified_queues else queue.max_position - start_position

    def add_chunk(self, queue: PartitionQueue, chunk: Chunk) -> None:
        queue.add_chunk(chunk)
        if chunk.fatal_error:
            error = chunk.fatal_error.error
            if not isinstance(error, Exception):
                error = RuntimeError(f"it raised {error!r}")
            self.fail_partition(queue, error)
            return
        self.unverified_queues.discard(queue)
        self.notifier.notify_all()

    def fail_partition(self, queue: PartitionQueue, error: Exception) -> None:
        """End the stream with `error` once the partition's received elements are consumed."""
        where = f"{self.partition_noun} {queue.index}"
        failure = Failure(self.blame(error.with_traceback(None), where))
        if queue in self.unverified_queues:
            self.set_fatal_error(FatalStreamError(failure))
        queue.fatal_error = failure
        self.notifier.notify_all()


@dataclasses.dataclass(frozen=True)
class RoundRobinTransfer(PartitionTransfer):
    """The saved fields of `RoundRobinStage`."""

    count_steps: Callable[[int], list[int] | None] = lambda partition_count: None
    """Returns the length of each rank's whole stream, if it is known."""

    def assign_partitions(
        self, writer: StateWriter, prefix: str, ranks: Sequence[StateReader]
    ) -> list[int] | None:
        if any(f"{prefix}:partitions" not in rank.state for rank in ranks):
            raise CheckpointError(
                "a version 1 checkpoint cannot move to another number of ranks; restore it with "
                "world_size=1, and save it again"
            )
        counts = {rank.read(prefix, "partitions", 0) for rank in ranks}
        if len(counts) > 1:
            raise CheckpointError(
                f"the checkpoints are not of one run: they have {sorted(counts)} partitions"
            )
        partition_count = counts.pop()
        if partition_count < self.count:
            raise CheckpointError(
                f"cannot resume on {self.count} ranks: world_size must be at most the "
                f"checkpoint's {partition_count} partitions"
            )
        for key in [key for key in writer.state if key.startswith(f"{prefix}:") and key[-1] == "]"]:
            del writer.state[key]
        for index in range(self.index, partition_count, self.count):
            rank = ranks[index % len(ranks)]
            for key in (f"{field}[{index}]" for field in _PARTITION_FIELDS):
                writer.write(prefix, key, rank.read(prefix, key))
        rotations = [rank.read(prefix, "turns", deque()) for rank in ranks]
        merged = itertools.chain.from_iterable(itertools.zip_longest(*rotations))
        own = [index for index in merged if index is not None and index % self.count == self.index]
        writer.write(prefix, "turns", deque(own))
        writer.write(prefix, "partitions", partition_count)
        step_counts = self.count_steps(partition_count)
        if step_counts is not None:
            for index in range(partition_count):
                position = ranks[index % len(ranks)].read(prefix, f"position[{index}]", 0)
                step_counts[index % self.count] -= position
        return step_counts
