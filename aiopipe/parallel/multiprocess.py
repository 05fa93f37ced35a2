"""`parallel` with workers: the transport to the dataset's worker processes."""

import asyncio
import functools
import logging
import os
import threading
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

import anyio.to_thread

from aiopipe.core.lease import Lease, acquire_lease
from aiopipe.core.plan import iter_plans
from aiopipe.core.snapshot_stage import SnapshotStage
from aiopipe.elements.failure import Failure
from aiopipe.execution.backends.process import WorkerDied
from aiopipe.files.discovery import FilePlan
from aiopipe.parallel.fork_server import start_fork_server
from aiopipe.parallel.pool import ProcessPool, RunListener, WorkerProcess
from aiopipe.parallel.round_robin import PartitionQueue
from aiopipe.parallel.runner import Chunk, ChunkRequest
from aiopipe.parallel.stage import ParallelStage
from aiopipe.parallel.worker import serve_parent

if TYPE_CHECKING:
    from aiopipe.parallel.plan import Parallel

_logger = logging.getLogger("aiopipe")

# A checkpoint can hold the rest of one chunk for each partition. A larger batch is sent alone.
_CHUNK_BYTES = 16 << 10
_MAX_CHUNK_COUNT = 1 << 20
_REQUESTS_PER_WORKER = 2

_pools: weakref.WeakKeyDictionary[Lease, ProcessPool] = weakref.WeakKeyDictionary()
"""The workers of each dataset. They stop when the lease of its `Parallel` plan is dropped."""


def _get_pool(plan: Parallel, lease: Lease) -> ProcessPool:
    new_pool = ProcessPool(plan.input)
    pool = _pools.setdefault(lease, new_pool)
    if pool.owner_pid != os.getpid():
        pool = _pools[lease] = new_pool
    if pool is new_pool:
        # At exit no thread can start, and `start_worker_process` has the workers killed.
        weakref.finalize(lease, pool.stop).atexit = False
    return pool


class _Run:
    """One run of a partition on one worker."""

    def __init__(self, worker: WorkerProcess, run_id: int, start_position: int) -> None:
        self.worker = worker
        self.run_id = run_id
        self.start_position = start_position
        self.pending_request_count = 0


class MultiprocessStage(ParallelStage, SnapshotStage):
    """Keeps a fixed number of chunks requested or queued for each partition.

    The consumer and the workers' receiving threads both send requests, under `runs_lock`.
    """

    def start(self) -> None:
        super().start()
        self.lease: Lease | None = acquire_lease(self.plan)
        """The iterator's leases omit an inner dataset, as in `flat_map`."""
        self.runs: dict[int, _Run] = {}
        self.runs_lock = threading.RLock()
        self.listings: dict[int, list[str]] = {}
        has_few_partitions = len(self.queues) < _REQUESTS_PER_WORKER * self.plan.workers
        self.queue_depth = _REQUESTS_PER_WORKER if has_few_partitions else 1

    def take_snapshot(self) -> dict[str, Any] | None:
        if any(type(queue.current.checkpoint) is Failure for queue in self.queues.values()):
            return None
        state = self.get_state()
        return {
            key: deque(value) if type(value) is deque else value for key, value in state.items()
        }

    def wake(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.worker_loop is None and not self.closed:
            self.spawn_on(loop, self._open_runs)

    async def _open_runs(self) -> None:
        plan = self.plan
        assert self.lease  # Closing the stage cancels this task.
        self.pool = _get_pool(plan, self.lease)
        queues = self.get_active_queues()
        slots = set(map(self._get_slot, queues))
        if not self.pool.has_workers(slots):
            await anyio.to_thread.run_sync(start_fork_server, serve_parent, abandon_on_cancel=True)
        self.validate_step_counts()
        if any(isinstance(source, FilePlan) for source in iter_plans(plan.input)):
            self.listings = await anyio.to_thread.run_sync(
                self.list_input_files, abandon_on_cancel=True
            )
        if not self.pool.has_workers(slots):
            await anyio.to_thread.run_sync(self.pool.get_workers, slots, abandon_on_cancel=True)
        for queue in queues:
            self._open_run(queue)

    def _get_slot(self, queue: PartitionQueue) -> int:
        return queue.index // self.plan.world_size % self.plan.workers

    def _open_run(self, queue: PartitionQueue) -> None:
        listener = RunListener(
            functools.partial(self.add_chunk, queue), functools.partial(self._recover_run, queue)
        )
        task = self.create_task(queue, self.listings)
        slot = self._get_slot(queue)
        try:
            worker = self.pool.get_workers([slot])[slot]
            with self.runs_lock:
                if not self.closed:
                    run_id = worker.open_run(task, queue.get_restart_checkpoint(), listener)
                    self.runs[queue.index] = _Run(worker, run_id, queue.received_position)
                    self.request_chunks(queue)
        except Exception as error:
            self._recover_run(queue, error)

    def _recover_run(self, queue: PartitionQueue, error: Exception) -> None:
        """Resume the partition on a new worker if its worker died, or else fail it."""
        if not self.needs_runner(queue):
            return
        if isinstance(error, WorkerDied) and queue.record_worker_loss(error):
            _logger.warning("%s: %s; resuming partition %d", self.label, error, queue.index)
            self._open_run(queue)
        else:
            self.fail_partition(queue, error)

    def request_chunks(self, queue: PartitionQueue) -> None:
        with self.runs_lock:
            run = self.runs.get(queue.index)
            while run and self._needs_request(queue, run):
                max_position = self.get_run_demand(queue, run.start_position)
                run.pending_request_count += 1
                request = ChunkRequest(_MAX_CHUNK_COUNT, _CHUNK_BYTES, max_position)
                run.worker.request_chunk(run.run_id, request)

    def _needs_request(self, queue: PartitionQueue, run: _Run) -> bool:
        if not self.needs_runner(queue):
            return False
        if queue in self.unverified_queues:
            return not run.pending_request_count
        has_capacity = run.pending_request_count + len(queue.segments) < self.queue_depth
        return has_capacity and queue.received_position < queue.max_position

    def add_chunk(self, queue: PartitionQueue, chunk: Chunk) -> None:
        with self.runs_lock:
            self.runs[queue.index].pending_request_count -= 1
            if self.needs_runner(queue):
                super().add_chunk(queue, chunk)
                self.request_chunks(queue)

    def release(self) -> None:
        with self.runs_lock:
            for run in self.runs.values():
                run.worker.close_run(run.run_id)
        self.lease = None
