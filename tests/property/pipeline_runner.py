"""Reads a pipeline in segments, each restored from the checkpoint of the previous one."""

import asyncio
import random
from pathlib import Path

import aiopipe as ap
from aiopipe.inspection.formatting import truncate_label
from tests.property.functions import format_value
from tests.property.model import MAX_OUTCOMES, FailedElement
from tests.property.pipeline_builder import SourceError, yield_to_loop
from tests.property.pipeline_changes import EXPECTED_REJECTION, insert_random_stages

TIMEOUT_SECONDS = 20
"""A segment that takes longer is assumed to be deadlocked."""


class PipelineRunner:
    """Runs a random schedule. `outputs` has the outcomes so far, and `log` the actions."""

    def __init__(self, builder, epoch, seed):
        self.builder = builder
        self.epoch = epoch
        self.rng = random.Random(seed)
        self.change_rng = random.Random(f"changes {seed}")
        self.change_seed = None
        """Selects the stages that were inserted into the pipeline of the latest checkpoint."""
        self.outputs = []
        self.log = []
        self.initial_checkpoint = None
        """The checkpoint before the first element, if one was saved."""
        self.checkpoint_blob = None
        self.checkpoint_position = 0
        self.dataset = None
        self.stats = False
        self.has_ended = False
        self.source_error_count = 0
        """How many times the current iterator has raised `SourceError`."""

    def draw_boolean(self, probability):
        return self.rng.random() < probability

    def draw_segment_lengths(self):
        """Yield the number of elements to read in each segment. The last segment reads all."""
        if self.draw_boolean(0.2):
            read_count = self.rng.randrange(8)
            self.builder.fail_after(read_count)
            self.log.append(f"sources fail after {read_count} items")
        for _ in range(self.rng.randint(0, 3)):
            yield self.rng.choice([0, 0, 1, 1, 1, 2, 2, 3, 3, 5, 8, 70])
        yield MAX_OUTCOMES + 1
        if self.source_error_count:
            yield MAX_OUTCOMES + 1

    def open_iterator(self):
        """Restore the latest checkpoint, and discard the outputs recorded after it."""
        self._truncate_outputs(self.checkpoint_position)
        if not self.dataset or self.builder.is_one_shot or self.draw_boolean(0.8):
            self.dataset = self.builder.build()
        self.stats = self.draw_boolean(0.1)
        self.log.append(f"open at {self.checkpoint_position}" + " with stats" * self.stats)
        iterator = self._try_changed_pipeline() or self._restore_pipeline(self.change_seed)
        self.initial_checkpoint = self.initial_checkpoint or iterator.checkpoint()
        return iterator

    def _restore_pipeline(self, change_seed):
        return insert_random_stages(self.dataset, change_seed).iterator(
            self.checkpoint_blob,
            epoch=self.epoch,
            stats=self.stats,
            allow_changes=change_seed != self.change_seed,
        )

    def _try_changed_pipeline(self):
        """Restore into a pipeline with other inserted stages, unless that is rejected."""
        if not (self.checkpoint_blob and self.builder.can_change) or self.change_rng.random() < 0.5:
            return None
        change_seed = self.change_rng.choice([None, self.change_rng.getrandbits(32)])
        try:
            insert_random_stages(self.dataset, change_seed)
        except ValueError:
            return None
        try:
            iterator = self._restore_pipeline(change_seed)
        except ap.CheckpointError as error:
            assert EXPECTED_REJECTION.search(str(error)), error
            return None
        self.change_seed = change_seed
        self.log.append(f"change to {iterator!r}")
        return iterator

    def _truncate_outputs(self, count):
        del self.outputs[count:]
        if self.source_error_count:
            self.builder.fail_after(None)
        self.has_ended = False
        self.source_error_count = 0

    def save(self, iterator, description):
        self.checkpoint_blob = iterator.checkpoint()
        self.checkpoint_position = len(self.outputs)
        self.log.append(f"save at {self.checkpoint_position} {description}")
        if self.stats:
            assert truncate_label(iterator.stats()[0].label) in str(iterator.stats())

    def record_outcome(self, outcome):
        assert not self.has_ended, f"{outcome!r} was yielded after the end"
        assert len(self.outputs) <= MAX_OUTCOMES, "the stream does not end"
        if isinstance(outcome, SourceError):
            self.source_error_count += 1
            return
        assert not self.source_error_count, f"{outcome!r} was yielded after a fatal error"
        if isinstance(outcome, Exception):
            self.log.append(f"{len(self.outputs)}: {outcome!r:.300}")
            outcome = FailedElement.create(outcome)
        self.outputs.append(format_value(outcome))

    def record_end(self):
        assert not self.source_error_count, "the stream ended normally after a fatal error"
        self.has_ended = True

    def should_read(self, target_count):
        return (
            len(self.outputs) < target_count and not self.has_ended and self.source_error_count < 2
        )

    # Sync iteration.

    def read_sync(self):
        for count in self.draw_segment_lengths():
            with self.open_iterator() as iterator:
                self._next_until(iterator, self.checkpoint_position + count)
                self.save(iterator, "in sync iteration")
                self._next_until(iterator, self.checkpoint_position + self.rng.choice([0, 0, 2]))
                if self.draw_boolean(0.2):
                    iterator.close()
                    self.save(iterator, "after closing")

    def _next_until(self, iterator, target_count):
        while self.should_read(target_count):
            try:
                element = next(iterator)
            except StopIteration:
                return self.record_end()
            except Exception as error:
                element = error
            self.record_outcome(element)

    # Async iteration.

    async def read_async(self):
        for count in self.draw_segment_lengths():
            async with asyncio.timeout(TIMEOUT_SECONDS), self.open_iterator() as iterator:
                target_count = self.checkpoint_position + count
                if self.draw_boolean(0.3):
                    await self._anext_until(iterator, target_count, 0)
                    await yield_to_loop(self.rng.choice([0, 0, 2, 10]))
                    self.save(iterator, "between elements")
                else:
                    await self._read_in_tasks(iterator, target_count)
                if self.draw_boolean(0.2):
                    await iterator.aclose()
                    self.save(iterator, "after closing")
                elif (
                    target_count <= MAX_OUTCOMES
                    and not self.builder.is_one_shot
                    and self.draw_boolean(0.15)
                ):
                    await self._rewind(iterator)

    async def _rewind(self, iterator):
        state = iterator.state_dict()
        count = len(self.outputs)
        await self._anext_until(iterator, count + 2, 0)
        iterator.load_state_dict(state)
        self._truncate_outputs(count)
        await self._anext_until(iterator, count + 1, 0)
        self.save(iterator, f"after rewinding to {count}")

    async def collect(self):
        self.dataset = self.builder.build()
        async with asyncio.timeout(TIMEOUT_SECONDS):
            self.outputs = list(map(format_value, await self.dataset.collect()))
        self.record_end()

    async def run_job(self):
        """Stop a `resumable` while it processes an element, which must then be yielded again."""
        path = Path(self.builder.get_directory("job"), "checkpoint")
        for element_count in (self.rng.randrange(4), self.rng.randrange(4), MAX_OUTCOMES + 1):
            self.dataset = self.builder.build()
            target_count = len(self.outputs) + element_count
            self.log.append(f"run a job from {len(self.outputs)} to {target_count}")
            commits = []
            job = self.dataset.resumable(path, every=0, epoch=self.epoch, on_commit=commits.append)
            async with asyncio.timeout(TIMEOUT_SECONDS), job as iterator:
                async for element in iterator:
                    if len(self.outputs) == target_count:
                        break
                    self.record_outcome(element)
            assert commits[-1].checkpoint == path.read_bytes()
            assert len({len(commit.source_states) for commit in commits}) == 1
        self.record_end()

    async def _anext_until(self, iterator, target_count, yield_count):
        while self.should_read(target_count):
            try:
                element = await anext(iterator)
            except StopAsyncIteration:
                return self.record_end()
            except Exception as error:
                element = error
            self.record_outcome(element)
            await yield_to_loop(yield_count)

    async def _read_in_tasks(self, iterator, target_count):
        """Cancel concurrent consumers at random, and save while their reads are pending."""

        def start_consumer():
            consumer = self._anext_until(iterator, MAX_OUTCOMES + 1, self.rng.choice([0, 1, 1, 3]))
            all_tasks.append(asyncio.create_task(consumer))
            return all_tasks[-1]

        all_tasks = []
        cancellation_count = self.rng.choice([0, 3, 20])
        consumers = [start_consumer() for _ in range(self.rng.choice([1, 1, 2, 3]))]
        self.log.append(f"{len(consumers)} consumers, {cancellation_count} cancellations")
        try:
            for _ in range(200):
                if not self.should_read(target_count):
                    break
                await yield_to_loop(1)
                if cancellation_count and self.draw_boolean(0.4):
                    cancellation_count -= 1
                    consumers.pop(self.rng.randrange(len(consumers))).cancel()
                    consumers.append(start_consumer())
            if target_count > MAX_OUTCOMES:
                await asyncio.wait(consumers)
            await yield_to_loop(self.rng.randrange(4))
            self.save(iterator, "among consumers")
            await yield_to_loop(self.rng.choice([0, 0, 5]))
        finally:
            for task in all_tasks:
                task.cancel()
            await asyncio.wait(all_tasks)
        for task in all_tasks:
            if not task.cancelled():
                task.result()

    async def run_uninterrupted(self):
        """Return the outputs of a single consumer that starts at the initial checkpoint."""
        self.builder.fail_after(None)
        runner = PipelineRunner(self.builder, self.epoch, 0)
        async with self.builder.build().iterator(self.initial_checkpoint) as iterator:
            await runner._anext_until(iterator, MAX_OUTCOMES + 1, 0)
        return runner.outputs
