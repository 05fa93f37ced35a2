"""The Dask worker side of `distribute`: the transport around a `PartitionRunner`.

Each shard runs on a dedicated thread, and an `aiopipe_read` task returns its next chunk. A shard
stops when its `Lease` is released. The lease is the result of a task, so Dask releases it when the
client does, or when the client dies.
"""

import asyncio
import contextlib
import queue
from collections.abc import Container
from typing import Any, NamedTuple, cast

from aiopipe.core.loop_thread import LoopThread
from aiopipe.core.notifier import call_soon
from aiopipe.execution.remote_call import dumps
from aiopipe.parallel.runner import Chunk, ChunkRequest, PartitionRunner, PrefixedPlan, pickle_chunk
from aiopipe.planning.partition_reseeding import reseed_partition
from aiopipe.serialization.pickling import load_plan

_READ_TIMEOUT_SECONDS = 0.5  # A read holds the lease, so it must return even if the shard is idle.
_LIVENESS_INTERVAL_SECONDS = 0.1


class Lease(NamedTuple):
    """The initial state of a shard's run, which lasts while the worker stores it under `key`."""

    key: Any
    plan: bytes
    checkpoint: bytes | None


_runs: dict[Any, _LeasedRun] = {}


def aiopipe_open(plan: bytes, checkpoint: bytes | None) -> Lease:
    from distributed import get_worker

    return Lease(get_worker().get_current_task(), plan, checkpoint)


def aiopipe_read(
    lease: Lease, sequence_number: int, max_count: int, max_bytes: int, max_position: float
) -> bytes | None:
    """Return a pickled `Chunk`, or `None` if this process did not produce the previous chunks.

    `sequence_number` is the number of chunks that the client has received from this run. The other
    arguments are those of a `ChunkRequest`.
    """
    from distributed import get_worker, secede

    # This task only waits, so it must not occupy one of the worker's threads.
    secede()
    if sequence_number == 0 and lease.key not in _runs:
        _runs[lease.key] = _LeasedRun(lease, get_worker().data)
    run = _runs.get(lease.key)
    if run is None or run.sequence_number != sequence_number:
        return None
    request = ChunkRequest(max_count, max_bytes, max_position, _READ_TIMEOUT_SECONDS)
    return pickle_chunk(run.read_chunk(request), dumps)


class _LeasedRun:
    """A runner on its own thread. Every method but `read_chunk` runs on that thread."""

    def __init__(self, lease: Lease, leases: Container[Any]) -> None:
        self.sequence_number = 0
        plan = cast("PrefixedPlan", load_plan(lease.plan))
        reseed_partition(plan)
        self._chunks: queue.SimpleQueue[Chunk] = queue.SimpleQueue()
        self._runner = PartitionRunner(lambda: plan, lease.checkpoint, self._chunks.put)
        self._task: asyncio.Task[None] | None = None
        self._thread = LoopThread(self._cancel_task)
        self._key = lease.key
        self._leases = leases

    def read_chunk(self, request: ChunkRequest) -> Chunk:
        self.sequence_number += 1
        call_soon(self._thread.loop, lambda: self._handle_request(request))
        while not self._thread.finished:
            with contextlib.suppress(queue.Empty):
                return self._chunks.get(timeout=_LIVENESS_INTERVAL_SECONDS)
        raise RuntimeError("the shard's thread has ended")

    def _handle_request(self, request: ChunkRequest) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._runner.run())
            self._check_lease()
        self._runner.request_chunk(request)

    def _check_lease(self) -> None:
        if self._key in self._leases:
            self._thread.loop.call_later(_LIVENESS_INTERVAL_SECONDS, self._check_lease)
        else:
            del _runs[self._key]
            self._thread.stop()

    async def _cancel_task(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
