"""Jobs, which run a pipeline into a `Sink`: startup, the encoding loop and shutdown."""

import asyncio
import contextlib
import itertools
import math
import sys
import time
from collections.abc import Iterator
from typing import Any, cast

from aiopipe.core.plan import Plan, check_external_state, has_live_source
from aiopipe.errors import CheckpointError
from aiopipe.execution.call_log import CallLog
from aiopipe.execution.graceful_stop import get_grace_period, handle_stop_requests, stop_calls
from aiopipe.formats.block_columns import read_named_columns
from aiopipe.indexing.blocks import Block
from aiopipe.inspection.stats import Stats
from aiopipe.iteration.commit_callback import CommitCallback
from aiopipe.iteration.periodic_checkpoint import PeriodicCheckpointer
from aiopipe.iteration.pipeline_iterator import PipelineIterator
from aiopipe.iteration.write_queue import WriteQueue
from aiopipe.jobs.commit_protocol import CommitProtocol
from aiopipe.jobs.commit_store import CommitPoint, CommitStore
from aiopipe.jobs.failure_log import FailureLog
from aiopipe.jobs.options import JobConfig
from aiopipe.jobs.output import Output
from aiopipe.jobs.output_writer import OutputWriter
from aiopipe.jobs.path_conflicts import check_path_conflicts
from aiopipe.jobs.sink import DestinationMismatchError, Sink
from aiopipe.jobs.sink_stage import BlockElement, append_sink_stage

_MIN_COLUMNAR_ROWS = 64  # A smaller block is encoded faster row by row.


async def run_job(job: Job) -> int:
    """Run and close `job`, and return the record count of its sink."""
    async with contextlib.aclosing(job):
        await job.run()
    return job.writer.submitted_count


class Job:
    """Owns an iterator, encodes its elements, and submits the records in chunks."""

    def __init__(
        self, plan: Plan, sink: Sink[Any], dead_letter_output: Output | None, config: JobConfig
    ) -> None:
        # After a failed write, the results of further calls could not be stored.
        self._writes = WriteQueue(on_error=lambda: self._iterator.close_stages())
        self.writer = OutputWriter(sink, self._writes)
        self._failures = None
        if config.errors and dead_letter_output:
            self._failures = FailureLog(
                config.errors, dead_letter_output, self.writer.get_record_count
            )
        # `convert` and `every=0` act on each element, so they exclude block reads.
        reads_rows = config.convert or config.every == 0
        max_block_rows = (
            sink.max_block_rows if isinstance(sink, Output) and not reads_rows else None
        )
        plan = append_sink_stage(plan, self._failures, max_block_rows)
        self._iterator = PipelineIterator(
            plan, stats=config.stats, allow_changes=config.allow_changes
        )
        self._iterator.open_stages()
        self._sink = sink
        self._outputs = [
            output for output in (sink, dead_letter_output) if isinstance(output, Output)
        ]
        self._config = config
        self._chunk_size_bytes = sink.chunk_bytes
        self._resources = contextlib.ExitStack()  # Closed on the writer thread.
        self._start_time: float | None = None
        """When the first element was requested. A rejected or finished job requests none."""

    async def run(self) -> None:
        raise NotImplementedError

    async def aclose(self) -> None:
        """Stop the pipeline, finish the queued writes, and release the locks."""
        self._writes.schedule(self._resources.close)
        try:
            await self._iterator.aclose()
        finally:
            await self._writes.aclose()
        metrics = self._iterator.runtime.metrics
        if metrics and self._start_time is not None:
            stats = Stats(metrics, self._iterator.root, self._start_time, time.perf_counter())
            print(stats, file=sys.stderr)

    def _open_sinks(self, *, is_temporary: bool) -> bytes | None:
        """Open the sink and the dead letters, and return the sink's checkpoint."""
        check_path_conflicts(self._iterator.plan, self._outputs, is_temporary=is_temporary)
        self._resources.callback(self._sink.close)
        data = self._sink.open()
        if not isinstance(data, bytes | None):
            raise TypeError(f"Sink.open must return bytes or None, got {data!r:.100}")
        if self._failures:
            self._resources.callback(self._failures.output.close)
            self._failures.output.open()
        return data

    def _check_existing_output(self) -> bool:
        """Return whether the output exists. If it does, `overwrite` is required."""
        exists = self._sink.exists()
        if exists and not self._config.overwrite:
            raise FileExistsError(
                f"{self._sink.method}: {self._sink} exists, and no checkpoint says that "
                "it is this job's; pass overwrite=True to replace it"
            )
        return exists

    def _check_existing_dead_letters(self, output: Output) -> None:
        if output.exists() and not output.is_empty() and not self._config.overwrite:
            raise FileExistsError(
                f"{output.method}: {output} exists, and no checkpoint says that it is this job's; "
                "move or delete it"
            )

    async def _encode_all(self) -> None:
        """Encode every element. At each `await`, all the yielded elements have been encoded."""
        self._start_time = time.perf_counter()
        self._iterator.demand = (math.inf, math.inf)
        self._iterator.runtime.keeps_failed_inputs = self._failures is not None
        while await self._iterator.read_available(self._encode_chunk):
            if self.writer.buffer_size_bytes >= self._chunk_size_bytes:
                await self._submit_chunk()
        self._writes.raise_error()  # A failed write also ends the stream.

    def _encode_chunk(self, first_element: Any, following_elements: Iterator[Any]) -> None:
        encode = self._sink.encode
        convert = self._config.convert
        records = self.writer.buffer
        max_size_bytes = self._chunk_size_bytes
        size_bytes = self.writer.buffer_size_bytes
        try:
            for element in itertools.chain((first_element,), following_elements):
                if type(element) is BlockElement:
                    size_bytes += self._encode_block(element.block)
                    if size_bytes >= max_size_bytes:
                        break
                    continue
                try:
                    record, record_size = encode(convert(element) if convert else element)
                except Exception as error:
                    if self._add_encoding_failure(error, element):
                        continue
                    raise self._reject_element(error)
                records.append(record)
                size_bytes += record_size
                if size_bytes >= max_size_bytes:
                    break
        finally:
            self.writer.buffer_size_bytes = size_bytes

    def _encode_block(self, block: Block) -> int:
        """Buffer the records of all rows, since the position is past them. Return their size."""
        records = self.writer.buffer
        columns = read_named_columns(block) if block.row_count >= _MIN_COLUMNAR_ROWS else None
        output = cast(Output, self._sink)
        if columns and (encoded := output.encode_columns(columns, block.row_count)):
            block_records, size_bytes = encoded
            records += block_records
            return size_bytes
        size_bytes = 0
        for row_number, row in enumerate(block.iter_rows(), 1):
            try:
                record, record_size = output.encode(row)
            except Exception as error:
                later_count = 0 if block.has_one_position else block.row_count - row_number
                raise self._reject_element(error, later_count)
            records.append(record)
            size_bytes += record_size
        return size_bytes

    async def _submit_chunk(self) -> None:
        await self._writes.flush()  # This bounds the queue to one chunk.
        self.writer.submit_records()

    def _add_encoding_failure(self, error: Exception, element: Any) -> bool:
        failures = self._failures
        if failures is None or isinstance(error, DestinationMismatchError):
            return False
        return failures.add_failure(error, element, self._sink.method)

    def _reject_element(self, error: Exception, later_count: int = 0) -> Exception:
        """Return the error to raise for an element that cannot be encoded.

        `later_count` is the number of elements after it that the same block read has taken.
        """
        root = self._iterator.root
        if self._iterator.runtime.call_tracker.report_error(error):
            return error
        self.writer.has_rejected_element = True
        if isinstance(error, StopIteration | StopAsyncIteration):
            error = root.blame(error)
        note = f"in {self._sink.method}, record {self.writer.get_record_count()}"
        position = root.describe_earlier_position(later_count)
        error.add_note(f"{note}, at {position}" if position else note)
        return error


class AtomicJob(Job):
    """A job without a checkpoint. It writes a temporary output, and renames that at the end."""

    async def run(self) -> None:
        await self.writer.run(self._open_temporary_outputs)
        async with handle_stop_requests(self._iterator.runtime.call_tracker):
            await self._encode_all()
        self.writer.submit_records()
        await self.writer.run(self._publish_temporary_outputs)

    async def _submit_chunk(self) -> None:
        await super()._submit_chunk()
        if failures := self._failures:
            self.writer.schedule(failures.append_failures, failures.failure_count)

    def _open_temporary_outputs(self) -> None:
        self._open_sinks(is_temporary=True)
        self._check_existing_output()
        if self._failures:
            self._check_existing_dead_letters(self._failures.output)
        for output in self._outputs:
            output.open_temporary()

    def _publish_temporary_outputs(self) -> None:
        if self._failures:
            self._failures.append_failures(self._failures.failure_count)
        for output in self._outputs:
            output.sync(last=True)
        self._check_existing_output()
        for output in reversed(self._outputs):  # The output's existence marks the job as complete.
            output.publish_temporary()


class CheckpointedJob(Job):
    """A job that commits every `interval` seconds, and resumes from its last commit.

    The checkpoint is stored before the output is created. An output that is to be overwritten
    is kept until there is a record to replace it, or the job has finished.
    """

    def __init__(
        self, plan: Plan, sink: Sink[Any], dead_letter_output: Output | None, config: JobConfig
    ) -> None:
        super().__init__(plan, sink, dead_letter_output, config)
        clock = asyncio.get_running_loop().time
        call_log = self._call_log = CallLog()
        self._callback = CommitCallback(
            f"{sink.method}: on_commit", config.on_commit, self._iterator.plan
        )
        self._callback.loop = asyncio.get_running_loop()
        self._store = CommitStore(self.writer, call_log, self._failures, self._callback.notify)
        self._protocol = CommitProtocol(
            self._iterator, self.writer, self._store, call_log, self._failures, clock
        )
        self._checkpointer = PeriodicCheckpointer(
            self._iterator, self._protocol, self._writes, config.every, sink.min_commit_interval
        )
        self._checkpointer.clock = clock
        if config.every == 0:
            self._chunk_size_bytes = 0

    async def run(self) -> None:
        if not await self._restore_last_commit():
            return
        tracker = self._call_log.tracker = self._iterator.runtime.call_tracker
        async with handle_stop_requests(tracker):
            await self._encode_and_commit()

    async def _encode_and_commit(self) -> None:
        try:
            await self._encode_all()
            await self._protocol.commit_end()
        except Exception:
            await self._stop_gracefully()
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):  # It interrupted a wait, and not a step.
                with contextlib.suppress(CheckpointError):
                    self._protocol.update_latest_point()
            self._schedule_last_commit()
            raise

    async def _restore_last_commit(self) -> bool:
        """Restore the pipeline and the output to the last commit. Return False if finished."""
        plan = self._iterator.plan
        check_external_state(plan, running=True)
        data = await self._writes.run(lambda: self._open_sinks(is_temporary=False))
        output_state = None
        owns_output = False
        if data is not None:
            with self._add_restart_hint():
                has_converter = bool(self._config.convert)
                restored = self._store.restore_commit(data, has_converter=has_converter)
                await self._iterator.restore_checkpoint(restored.checkpoint)
                self._store.rename_call_prefixes(self._iterator.rename_prefix)
                output_state = restored.output_state
                owns_output = restored.owns_output
                if restored.is_finished:
                    await self.writer.run(self._store.adopt_new_dead_letter_path)
                await self.writer.run(self._verify_outputs, output_state)
                await self.writer.run(self._callback.notify, restored.checkpoint)
                can_continue = self._iterator.is_extended or has_live_source(plan)
                if output_state is not None and restored.is_finished and not can_continue:
                    return False
        await self.writer.run(self._open_output, self._protocol.begin(), output_state, owns_output)
        self._checkpointer.restart_interval()
        return True

    @contextlib.contextmanager
    def _add_restart_hint(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            checkpoint = self._sink.describe_checkpoint()
            error.add_note(f"to start again from the beginning, delete {checkpoint}")
            raise

    def _verify_outputs(self, output_state: Any) -> None:
        """Verify the latest commit, and complete it if a crash interrupted its publication."""
        states = [(self._sink, output_state)]
        if self._failures:
            states.append((self._failures.output, self._store.dead_letters.output_state))
        for sink, state in states:
            if state is not None:
                sink.verify(state)
                sink.publish(state)

    def _open_output(self, point: CommitPoint, output_state: Any, owns_output: bool) -> None:
        if output_state is None:
            self.writer.has_old_output = not owns_output and self._check_existing_output()
        dead_letters = self._store.dead_letters
        if self._failures and dead_letters.output_state is None:
            output = self._failures.output
            if dead_letters.location != output.get_location():
                self._check_existing_dead_letters(output)
        self._store.store_first_commit(point, output_state)
        if not self.writer.has_old_output:
            self._sink.recover(output_state)
        if self._failures:
            self._failures.output.recover(dead_letters.output_state)

    async def _submit_chunk(self) -> None:
        if not self._checkpointer.interval:
            await self._checkpointer.save()
            return
        await self._writes.flush()
        # A sink that does not stage its records would otherwise accumulate them in memory.
        if self._checkpointer.is_due() or not self._sink.is_staged:
            self._checkpointer.start_save()
        self.writer.submit_records()
        self._protocol.on_wait_finished()

    def _reject_element(self, error: Exception, later_count: int = 0) -> Exception:
        # The point may contain the element, which a fixed function must compute again.
        self._protocol.discard_latest_point()
        error = super()._reject_element(error, later_count)
        if not self.writer.has_rejected_element:
            return error
        error.add_note(
            "If this error persists after you fix the function that produced the record, the "
            f"invalid element is buffered in {self._sink.describe_checkpoint()}. Pass convert= to "
            f"{self._sink.method} to transform it; that does not invalidate the checkpoint."
        )
        return error

    async def _stop_gracefully(self) -> None:
        """Start no call, wait for the calls in flight, and queue the commit that stores them."""
        try:
            await stop_calls([self._iterator.runtime.call_tracker], get_grace_period())
        finally:
            self._schedule_last_commit()

    def _schedule_last_commit(self) -> None:
        self._protocol.commit_latest_point()
        self._writes.schedule(self._store.store_calls_at_stop)
