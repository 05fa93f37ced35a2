"""The partition runner: it reads one partition ahead, and cuts the stream into chunks.

A chunk is a run of elements with the checkpoint that follows them. An element leaves the runner
only in a chunk, so a partition can always resume after the last element that was delivered. Nothing
is replayed, and so nothing depends on the user's functions being deterministic.

The runner does not know its transport. It runs in a worker process or on a Dask worker.
"""

import asyncio
import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.notifier import Notifier
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Properties
from aiopipe.core.stage import Stage
from aiopipe.core.stage_config import PlanValidator
from aiopipe.core.validators import argument
from aiopipe.elements.size import allocated_bytes
from aiopipe.execution.remote_call import PicklableError, wrap_outcome
from aiopipe.iteration.iterator import DatasetIterator

# The minimum interval between partial chunks. After an idle period, an element is sent immediately.
_CHUNK_INTERVAL_SECONDS = 0.05
_WORK_TO_SAVE_RATIO = 20  # A partition with a slow checkpoint sends fewer partial chunks.


class PrefixedPlan(Plan):
    """A partition with its prefix and configuration in the consumer's pipeline. It yields errors
    as values.
    """

    name = graph_name = "Placed"

    input: Plan = argument()
    prefix: str = argument(key="under")
    epoch: int = argument()
    base_seed: tuple[int, ...] = argument(key="entropy")
    # Version 1 checkpoints lack these two, so they must stay out of the stored identity.
    inner_validators: tuple[PlanValidator, ...] = argument(tuning=True)
    is_repeated: bool = argument(tuning=True)

    def get_properties(self) -> Properties:
        return Properties(delegates_data_checksums=True)

    def stage(self) -> type[Stage]:
        return PrefixedStage


class PrefixedStage(Stage):
    plan: PrefixedPlan

    def open_inputs(self) -> None:
        plan = self.plan
        self.open(
            plan.input,
            plan.prefix,
            epoch=plan.epoch,
            base_seed=plan.base_seed,
            inner_validators=plan.inner_validators,
            is_repeated=plan.is_repeated,
        )

    def poll(self) -> Iterator[Any]:
        return self.input.outcomes()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, max_count)


class ChunkRequest(NamedTuple):
    """A request for one chunk. Its limits also apply to the chunk that is then read ahead.

    Attributes:
        max_count: The maximum number of elements.
        max_bytes: The size at which the chunk is full. If the previous checkpoint was larger, its
            size applies, so that a large buffer is not saved and sent with every element.
        max_position: The number of elements of this run beyond which the consumer has no demand.
            With 0, the partition is only opened.
        timeout: The number of seconds after which an idle partition replies with an empty chunk.
    """

    max_count: int
    max_bytes: int
    max_position: float
    timeout: float | None = None


class Chunk(NamedTuple):
    outcomes: list[Any]
    """Elements, and `PicklableError` for their errors."""
    checkpoint: bytes | PicklableError | None
    """The position after `outcomes`, or the error from saving it."""
    held_errors: list[PicklableError]
    """The errors in the checkpoint's buffers, which a job must not commit."""
    ended: bool
    fatal_error: PicklableError | None


class PartitionRunner:
    """One run of a partition. Call its methods on the event loop on which `run` is awaited.

    Args:
        create_plan: Returns the plan of the partition. Its error is the partition's fatal error.
        checkpoint: The checkpoint from which to resume, if any.
        send_chunk: Called with the reply to each request, in order.
    """

    def __init__(
        self,
        create_plan: Callable[[], PrefixedPlan],
        checkpoint: bytes | None,
        send_chunk: Callable[[Chunk], None],
    ) -> None:
        self._create_plan = create_plan
        self._initial_checkpoint = checkpoint
        self._send_chunk = send_chunk
        self._iterator: DatasetIterator[Any] | None = None
        self._outcomes: list[Any] = []
        self._size_bytes = 0
        self._checkpoint_bytes = len(checkpoint or b"")
        self._position = 0
        self._limits = ChunkRequest(0, 0, 0)
        self._deadlines: deque[float | None] = deque()
        """For each pending request, the time at which even an empty chunk is due."""
        self._partial_chunk_time = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._ended = False
        self._fatal_error: PicklableError | None = None
        self._notifier = Notifier()

    def request_chunk(self, request: ChunkRequest) -> None:
        """Queue `request`. Several may be pending, and the latest one's limits apply."""
        self._limits = request
        timeout = request.timeout
        self._deadlines.append(None if timeout is None else time.perf_counter() + timeout)
        self._send_due_chunks()
        self._notifier.notify_all()

    async def run(self) -> None:
        """Read the partition to its end. Later requests are still answered."""
        try:
            plan = self._create_plan()
            async with DatasetIterator[Any](plan, self._initial_checkpoint) as iterator:
                self._iterator = iterator
                await self._read_elements(iterator)
            self._ended = True
        except asyncio.CancelledError, GeneratorExit:
            self._deadlines.clear()
            self._cancel_timer()
            raise
        except BaseException as error:
            self._fatal_error = PicklableError(error)
        self._send_due_chunks()

    async def _read_elements(self, iterator: DatasetIterator[Any]) -> None:
        self._send_due_chunks()
        while True:
            capacity = self._get_capacity()
            if not capacity:
                await self._notifier.wait_until(self._get_capacity)
                continue
            iterator.demand = (capacity, self._limits.max_position - self._position)
            if not await iterator.read_available(self._add_outcomes):
                return
            if self._send_due_chunks():
                await asyncio.sleep(0)  # The consumer needs the loop's other partitions next.

    def _add_outcomes(self, first: Any, following: Iterator[Any]) -> None:
        """Append outcomes until the chunk is full or a partial chunk is due."""
        outcomes = self._outcomes
        stop = len(outcomes) + self._get_capacity()
        max_bytes = self._get_max_bytes()
        due_time = self._partial_chunk_time if self._deadlines else math.inf
        for outcome in itertools.chain((first,), following):
            outcomes.append(wrap_outcome(outcome))
            self._position += 1
            self._size_bytes += allocated_bytes(outcome)
            is_full = len(outcomes) >= stop or self._size_bytes >= max_bytes
            if is_full or time.perf_counter() >= due_time:
                return

    def _get_max_bytes(self) -> int:
        return max(self._limits.max_bytes, self._checkpoint_bytes)

    def _get_capacity(self) -> float:
        """Return how many more elements the current chunk accepts."""
        if self._size_bytes >= self._get_max_bytes():
            return 0
        limits = self._limits
        free_count = limits.max_count - len(self._outcomes)
        return max(0, min(free_count, limits.max_position - self._position))

    def _send_due_chunks(self) -> bool:
        """Answer the requests that are due, set a timer for the next, and return if any was."""
        self._cancel_timer()
        has_sent = False
        while self._deadlines and (self._iterator or self._fatal_error):
            delay = self._get_due_time() - time.perf_counter()
            if delay > 0:
                if delay < math.inf:
                    loop = asyncio.get_running_loop()
                    self._timer = loop.call_later(delay, self._send_due_chunks)
                break
            self._deadlines.popleft()
            self._send_chunk(self._take_chunk())
            self._notifier.notify_all()
            has_sent = True
        return has_sent

    def _get_due_time(self) -> float:
        if self._ended or self._fatal_error or not self._get_capacity():
            return 0
        if self._outcomes:
            return self._partial_chunk_time
        deadline = self._deadlines[0]
        return math.inf if deadline is None else max(deadline, self._partial_chunk_time)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _take_chunk(self) -> Chunk:
        start_time = time.perf_counter()
        chunk = Chunk(self._outcomes, *self._save_checkpoint(), self._ended, self._fatal_error)
        save_seconds = time.perf_counter() - start_time
        interval = max(_CHUNK_INTERVAL_SECONDS, _WORK_TO_SAVE_RATIO * save_seconds)
        self._partial_chunk_time = start_time + interval
        self._outcomes = []
        self._size_bytes = 0
        return chunk

    def _save_checkpoint(self) -> tuple[bytes | PicklableError | None, list[PicklableError]]:
        if self._iterator is None:
            return self._initial_checkpoint, []
        writer = StateWriter()
        try:
            checkpoint = self._iterator.save_checkpoint(writer)
        except Exception as error:
            return PicklableError(error), []
        self._checkpoint_bytes = len(checkpoint)
        return checkpoint, [PicklableError(failure.error) for failure in writer.failures]


def pickle_chunk[T](chunk: Chunk, dumps: Callable[[Any], T]) -> T:
    """Return `dumps(chunk)`, in which an element that cannot be pickled is a failed element."""
    with contextlib.suppress(Exception):
        return dumps(chunk)

    def replace_unpicklable(element: Any) -> Any:
        try:
            dumps(element)
        except Exception as error:
            error.add_note("raised while sending an element from a worker")
            return PicklableError(error)
        return element

    return dumps(chunk._replace(outcomes=list(map(replace_unpicklable, chunk.outcomes))))
