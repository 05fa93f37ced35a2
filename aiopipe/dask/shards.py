"""The client side of `distribute`: the Dask transport of a `RoundRobinStage`.

One task per shard fetches its chunks. Each chunk comes with the checkpoint that follows it, so all
state on the cluster can be recomputed.
"""

import asyncio
import collections
import functools
import pickle
from collections.abc import Sequence
from typing import Any

import anyio.to_thread

from aiopipe.core.bounded_buffer import DEFAULT_MAX_BYTES
from aiopipe.core.cardinality import UNKNOWN, Cardinality
from aiopipe.core.change_rules import ChangeRules, SavedOperator
from aiopipe.core.notifier import Notifier
from aiopipe.core.plan import Plan, iter_plans, make_input_prefix
from aiopipe.core.properties import Properties
from aiopipe.core.randomness import derive_key
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, dataset, each, natural, optional, positive
from aiopipe.dask.worker import aiopipe_open, aiopipe_read
from aiopipe.execution.backends.dask import (
    WORKER_POLL_INTERVAL_SECONDS,
    DaskCluster,
    is_dask_client,
)
from aiopipe.execution.backends.process import WorkerDied
from aiopipe.execution.rate_limit import RateLimit, RateLimitGroup
from aiopipe.operators.combine.merge import Merge
from aiopipe.parallel.plan import validate_rank
from aiopipe.parallel.round_robin import PartitionQueue, RoundRobinStage, RoundRobinTransfer
from aiopipe.parallel.runner import Chunk, PrefixedPlan
from aiopipe.planning.partition import partition_plan, preview_partition
from aiopipe.serialization.pickling import dump_plan

DEFAULT_CHUNK_SIZE = 16_384
_INITIAL_CHUNK_SIZE = 8
_CHUNKS_PER_SHARD = 3  # Two on the client, and one that the worker is producing.


def _check_client(name: str, value: Any) -> Any:
    if not is_dask_client(value):
        raise TypeError(f"{name} must be a distributed.Client, got {value!r:.100}")
    return value


def _check_location(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a host or a worker's address, got {value!r:.100}")
    return value


def _get_rate_limits(plan: Plan) -> set[RateLimit]:
    rates = (node.get_properties().rate_limits for node in iter_plans(plan))
    return {limit for rate in rates if isinstance(rate, RateLimitGroup) for limit in rate.limits}


class _DistributeRules(ChangeRules):
    def stores_prefixes(self, operator: SavedOperator) -> bool:
        return True


class Distribute(Plan):
    name = graph_name = "Distribute"
    change_rules = _DistributeRules()

    client: Any = argument(_check_client, tuning=True)
    datasets: tuple[Plan, ...] = argument(each(dataset))
    parts: int = argument(positive, default=1)
    near: Sequence[str | None] | None = argument(
        optional(each(optional(_check_location))), default=None, tuning=True
    )
    chunk_size: int = argument(positive, default=DEFAULT_CHUNK_SIZE, tuning=True)
    max_bytes: int = argument(positive, default=DEFAULT_MAX_BYTES, tuning=True)
    rank: int = argument(natural, default=0, key="index")
    world_size: int = argument(positive, default=1, key="count")

    def validate_arguments(self) -> None:
        if self.near is not None and len(self.near) != len(self.datasets):
            raise ValueError(
                f"{self.method}: near must have one entry for each of the {len(self.datasets)} "
                f"datasets, got {len(self.near)}"
            )
        shard_count = max(1, len(self.datasets) * self.parts)
        validate_rank(self.method, self.rank, self.world_size, shard_count)
        for plan in self.datasets:
            preview_partition(plan, self.parts, requires_seeds=self.world_size > 1)
        use_counts = collections.Counter(
            limit for plan in self.datasets for limit in _get_rate_limits(plan)
        )
        shared = [limit for limit, count in use_counts.items() if count > 1]
        if shared:
            raise ValueError(
                f"{self.method}: {shared[0]!r} is in several shards, and each would use the whole "
                "of it; give each a limit of its own"
            )

    def get_fingerprint(self) -> dict[str, Any]:
        fingerprint = super().get_fingerprint()
        if self.world_size == 1:  # Version 1 checkpoints lack these.
            del fingerprint["index"], fingerprint["count"]
        return fingerprint

    def cardinality(self) -> Cardinality:
        if self.world_size > 1:
            return UNKNOWN
        # Each partition forms its own batches, so the total count may differ from the dataset's.
        preserves_count = self.parts == 1 or all(plan.get_access_level() for plan in self.datasets)
        return Merge(self.datasets).cardinality() if preserves_count else UNKNOWN

    def element_spec(self) -> Any:
        return Merge(self.datasets).element_spec()

    def get_properties(self) -> Properties:
        return Properties(
            shard_index=self.rank if self.world_size > 1 else None,
            partitions_input=True,
            uses_processes=True,
            state_transfer=RoundRobinTransfer(self.world_size, self.rank),
        )

    def stage(self) -> type[Stage]:
        return DistributeStage


class _Shard:
    """The client's connection to the runner of one shard."""

    def __init__(self, queue: PartitionQueue, parts: int) -> None:
        self.queue = queue
        self.dataset_index, self.partition_index = divmod(queue.index, parts)
        self.plan: PrefixedPlan | None = None
        self.not_full = Notifier()
        self.was_awaited = False
        self.worker: str | None = None
        self.lease: Any = None
        self.sequence_number = 0
        self.start_position = 0
        """The number of elements that had been received when the current run began."""

    def needs_chunk(self) -> bool:
        return not self.queue.segments and self.queue.received_position < self.queue.max_position

    def release_worker(self) -> None:
        if self.lease is not None:
            self.lease.release()
        self.worker = None
        self.lease = None
        self.sequence_number = 0


class DistributeStage(RoundRobinStage):
    plan: Distribute
    saves_queued_chunks = True
    partition_noun = "shard"

    def get_partition_count(self) -> int:
        return len(self.plan.datasets) * self.plan.parts

    def create_seeds(self, index: int) -> list[int]:
        base_seed = self.config.base_seed
        return [derive_key(*base_seed, self._get_input_prefix(index)), *base_seed]

    def _get_input_prefix(self, index: int) -> str:
        return make_input_prefix(self.prefix, index // self.plan.parts, len(self.plan.datasets))

    def start(self) -> None:
        super().start()
        self.shards = {
            index: _Shard(queue, self.plan.parts) for index, queue in self.queues.items()
        }
        self.cluster = DaskCluster(self.plan.client)
        self.chunk_size = min(_INITIAL_CHUNK_SIZE, self.plan.chunk_size)

    def request_chunks(self, queue: PartitionQueue) -> None:
        self.shards[queue.index].not_full.notify_all()

    def wake(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.rotation:
            self.shards[self.rotation[0]].was_awaited = True
        if self.worker_loop is None and not self.closed:
            for shard in self.shards.values():
                self.spawn_on(loop, functools.partial(self._fetch_chunks, shard))

    async def _fetch_chunks(self, shard: _Shard) -> None:
        queue = shard.queue
        try:
            while self.needs_runner(queue):
                if queue not in self.unverified_queues:
                    await shard.not_full.wait_until(shard.needs_chunk)
                try:
                    chunk = await self._read_chunk(shard)
                except WorkerDied as error:
                    shard.release_worker()
                    if not queue.record_worker_loss(error):
                        raise
                    continue
                if shard.was_awaited and len(chunk.outcomes) >= self.chunk_size:
                    self.chunk_size = min(4 * self.chunk_size, self.plan.chunk_size)
                shard.was_awaited = False
                self.add_chunk(queue, chunk)
                del chunk  # A raised error references the iterator, and would keep it open.
        except Exception as error:
            self.fail_partition(queue, error)
        finally:
            shard.release_worker()

    async def _read_chunk(self, shard: _Shard) -> Chunk:
        if shard.lease is None:
            await self._open_shard(shard)
        max_bytes = max(1, self.plan.max_bytes // (_CHUNKS_PER_SHARD * len(self.shards)))
        max_position = self.get_run_demand(shard.queue, shard.start_position)
        arguments = (shard.lease, shard.sequence_number, self.chunk_size, max_bytes, max_position)
        reply = await self.cluster.call(aiopipe_read, *arguments, worker=shard.worker)
        if reply is None:
            raise WorkerDied(f"the worker at {shard.worker} was restarted")
        shard.sequence_number += 1
        chunk: Chunk = pickle.loads(reply)
        return chunk

    async def _open_shard(self, shard: _Shard) -> None:
        """Pin the shard to a worker. Otherwise Dask could move it, and restore it, per chunk."""
        from distributed.comm.addressing import get_address_host

        shard.plan = shard.plan or await anyio.to_thread.run_sync(
            self._create_shard_plan, shard, abandon_on_cancel=True
        )
        while not (thread_counts := await self.cluster.get_thread_counts()):
            await asyncio.sleep(WORKER_POLL_INTERVAL_SECONDS)
        near = self.plan.near[shard.dataset_index] if self.plan.near else None
        preferred = [
            worker for worker in thread_counts if near in (worker, get_address_host(worker))
        ]
        shard_counts = collections.Counter(other.worker for other in self.shards.values())
        shard.worker = min(
            preferred or thread_counts,
            key=lambda worker: (shard_counts[worker] + 1) / thread_counts[worker],
        )
        shard.start_position = shard.queue.received_position
        checkpoint = shard.queue.get_restart_checkpoint()
        shard.lease = self.cluster.submit(
            aiopipe_open, dump_plan(shard.plan), checkpoint, worker=shard.worker
        )

    def _create_shard_plan(self, shard: _Shard) -> PrefixedPlan:
        """Partition on the client, because workers that list different files would disagree."""
        plan = self.plan
        config = self.config
        shared_seed, *base_seed = shard.queue.seeds
        partition = partition_plan(
            plan.datasets[shard.dataset_index],
            plan.parts,
            shard.partition_index,
            shared_seed,
            requires_seeds=plan.world_size > 1,
        )
        return PrefixedPlan(
            partition,
            self._get_input_prefix(shard.queue.index),
            config.epoch,
            (*base_seed, shard.partition_index),
            config.inner_validators,
            config.is_repeated,
        )
