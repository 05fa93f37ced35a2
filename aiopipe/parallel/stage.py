"""What the stages of `parallel` share: the partition count, the seeds and the tasks."""

import contextlib
import logging
import os
import weakref
from typing import TYPE_CHECKING, Any

from aiopipe.core.plan import Plan, has_live_source, iter_plans
from aiopipe.core.randomness import derive_key
from aiopipe.errors import CheckpointError
from aiopipe.files.discovery import FilePlan, find_files
from aiopipe.files.integrity.fingerprint import InputFiles
from aiopipe.parallel.round_robin import PartitionQueue, RoundRobinStage
from aiopipe.parallel.task import PartitionTask, has_cache, list_source_files

if TYPE_CHECKING:
    from aiopipe.parallel.plan import Parallel

_shared_seeds: weakref.WeakKeyDictionary[Plan, int] = weakref.WeakKeyDictionary()
"""For each dataset with a cache, whose partitions must keep their elements between iterators."""
_reported_plans: weakref.WeakSet[Plan] = weakref.WeakSet()
_logger = logging.getLogger("aiopipe.parallel")


class ParallelStage(RoundRobinStage):
    plan: Parallel

    def get_partition_count(self) -> int:
        plan = self.plan
        count: int = self.read_saved_field("partitions", plan.get_partition_count())
        if plan.partitions not in (None, count):
            raise CheckpointError(
                f"the checkpoint does not match {self.prefix}: partitions was {count} when it was "
                f"saved, and is {plan.partitions} now; leave it out to use the checkpoint's count"
            )
        is_valid = count >= plan.world_size
        self.check_restored_state(is_valid, "partitions", "at least world_size", count)
        return count

    def create_seeds(self, index: int) -> list[int]:
        seed = derive_key(*self.config.base_seed)
        if has_cache(self.plan.input):
            return [_shared_seeds.setdefault(self.plan, int.from_bytes(os.urandom(8))), seed]
        return [seed, seed]

    def validate_step_counts(self) -> None:
        """Call it on the first poll. Until then, `load_state_dict` may replace this stage."""
        if not any(queue.current.checkpoint for queue in self.queues.values()):
            self.plan.validate_step_counts(self.partition_count)

    def report_end(self) -> None:
        """Warn if other ranks may continue, since a collective operation would then hang."""
        plan = self.plan
        if plan.world_size > 1 and plan.get_known_length() is None and plan not in _reported_plans:
            _reported_plans.add(plan)
            _logger.warning(
                "parallel: rank %d of %d has ended after %d elements. The length is unknown, so "
                "other ranks may have more, and hang in a collective operation; put repeat() "
                "before parallel, or pad the last steps",
                plan.rank,
                plan.world_size,
                self.position,
            )

    def list_input_files(self) -> dict[int, list[str]]:
        """Return the `listings` of the tasks. It blocks.

        The files are also recorded for the consumer's checkpoint. A job that has finished starts
        no runner, and would otherwise miss appended input.
        """
        for source in iter_plans(self.plan.input):
            if isinstance(source, FilePlan) and not has_live_source(source):
                with contextlib.suppress(OSError):  # A runner reports it, if it reads the source.
                    files = [match.file for match in find_files(source, source.create_storage())]
                    self.context.runtime.input_files[source] = InputFiles.create(files)
        return list_source_files(self.plan.input, self.partition_count)

    def get_active_queues(self) -> list[PartitionQueue]:
        """Return the queues that need a runner, in the order in which they are needed."""
        indices = dict.fromkeys([*list(self.rotation), *self.queues])
        return list(filter(self.needs_runner, map(self.queues.__getitem__, indices)))

    def create_task(self, queue: PartitionQueue, listings: dict[int, list[str]]) -> PartitionTask:
        config = self.config
        return PartitionTask(
            self.partition_count,
            queue.index,
            queue.seeds,
            self.plan.world_size > 1,
            listings,
            config.epoch,
            config.inner_validators,
            config.is_repeated,
        )

    def get_runtime_settings(self) -> dict[str, Any]:
        return {"concurrency": max(1, self.plan.workers)}
