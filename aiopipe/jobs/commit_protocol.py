"""The commit protocol of a job, which keeps its output and its position consistent.

A commit makes the output durable, and then replaces the checkpoint, which records how much of the
output is valid. A rerun removes the rest. The protocol does not depend on the kind of sink.

After an error is raised, the position is past the failed element and must not be saved. A job
therefore also captures commit points in memory, and commits the latest one when it stops. The
concurrent calls that completed after that point are stored with it, from the `CallLog`.

A commit point that contains buffered errors is stored only after `on_error` has accepted them all.
The latest consecutive dead letters count as such errors, since a rerun must retry an outage.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

from aiopipe.core.plan import has_live_source
from aiopipe.errors import CheckpointError
from aiopipe.execution.call_log import CallLog
from aiopipe.iteration.pipeline_iterator import PipelineIterator
from aiopipe.iteration.position import capture_position
from aiopipe.iteration.write_queue import Write
from aiopipe.jobs.commit_store import CommitPoint, CommitStore
from aiopipe.jobs.failure_log import FailureLog
from aiopipe.jobs.output_writer import OutputWriter

_CAPTURE_TIME_FRACTION = 0.01  # The share of elapsed time that may be spent on commit points.
_CAPTURE_BURST_SECONDS = 1.0  # How long that budget accumulates. Calls tend to complete in bursts.
_STRICT_RECORD_COUNT = 100


class CommitProtocol:
    """The `SavePolicy` of a job. It chooses commit points, and queues their writes."""

    def __init__(
        self,
        iterator: PipelineIterator,
        writer: OutputWriter,
        store: CommitStore,
        call_log: CallLog,
        failures: FailureLog | None,
        clock: Callable[[], float],
    ) -> None:
        self._iterator = iterator
        self._writer = writer
        self._store = store
        self._call_log = call_log
        self._failures = failures
        self._clock = clock
        self._latest_point: CommitPoint | None = None  # It contains no errors.
        self._committed_point: CommitPoint | None = None
        self._unconfirmed_point: CommitPoint | None = None  # It contains errors.
        self._unconfirmed_output_state: Any = None  # Only the writer thread uses it.
        self._has_large_buffers = False
        self._next_capture_time = -math.inf
        self._strict_until_record = 0

    def begin(self) -> CommitPoint:
        """Start logging calls, and return the initial commit point. The caller must store it."""
        self._iterator.runtime.call_log = self._call_log
        self._latest_point = self._committed_point = self._capture_point()
        self._strict_until_record = self._writer.submitted_count + _STRICT_RECORD_COUNT
        return self._latest_point

    def update_latest_point(self) -> CommitPoint:
        """Capture a commit point, and keep it for a stop unless it contains errors."""
        point = self._capture_point()
        if not point.position.errors:
            self._latest_point = point
        return point

    def discard_latest_point(self) -> None:
        self._latest_point = None

    def on_wait_finished(self) -> None:
        """Update the latest commit point, within a time budget.

        Directly after a wait, a failed call is still saved as an input, among the completed ones.
        """
        now = self._clock()
        # A point with large buffers would have to copy each element that leaves them.
        if self._has_large_buffers or now < self._next_capture_time:
            return
        start_time = time.perf_counter()
        try:
            self.update_latest_point()
        except CheckpointError:
            # Within the first records, treat the error as systematic, and raise it before a commit
            # does, perhaps hours later. Afterwards, the unserializable value may leave the buffers
            # before the next commit.
            if self._writer.get_record_count() < self._strict_until_record:
                raise
        delay = (time.perf_counter() - start_time) / _CAPTURE_TIME_FRACTION
        self._next_capture_time = max(self._next_capture_time, now - _CAPTURE_BURST_SECONDS) + delay

    def prepare_save(self) -> Write | None:
        point = self.update_latest_point()
        if not point.position.errors:
            self._unconfirmed_point = None
            commit = self._prepare_commit(point)
            return commit and functools.partial(self._writer.run_unless_failed, commit)
        earlier = self._unconfirmed_point
        if earlier is None or earlier.position.is_confirmed_by(point.position):
            if earlier:
                self._committed_point = earlier
                self._writer.schedule(self._store_confirmed_point, earlier)
            self.commit_latest_point()
            self._latest_point = None
            self._unconfirmed_point = point
            self._writer.submit_records()
            self._writer.schedule(self._sync_unconfirmed_output)
        return functools.partial(self._writer.run_unless_failed, self._store.store_new_calls)

    def commit_latest_point(self) -> None:
        """Queue the commit of the latest point that contains no errors."""
        if commit := self._prepare_commit(self._latest_point):
            self._writer.schedule(commit)

    async def commit_end(self) -> None:
        """Commit all records at the end of the stream, and wait for the write."""
        # An error that is still buffered was never requested, so it does not prevent the commit.
        point = self._committed_point = self._capture_point()
        self._latest_point = None
        self._writer.submit_records()
        await self._writer.run(self._commit_end, point, has_live_source(self._iterator.plan))

    def _capture_point(self) -> CommitPoint:
        position = capture_position(self._iterator)
        self._has_large_buffers = position.has_large_buffers
        if self._failures:
            position.add_errors(self._failures.get_consecutive_errors())
        writer = self._writer
        return CommitPoint(
            position,
            writer.get_record_count(),
            writer.sink.inferred_schema,
            self._call_log.call_count,
            self._failures.failure_count if self._failures else 0,
        )

    def _prepare_commit(self, point: CommitPoint | None) -> Write | None:
        """Submit the records before `point`, unless later ones have been submitted already."""
        if point is None or point.is_same_as(self._committed_point):
            return None
        unsubmitted_count = point.record_count - self._writer.submitted_count
        if unsubmitted_count < 0:
            return None
        self._committed_point = point
        self._writer.submit_records(unsubmitted_count)
        return functools.partial(self._commit_point, point)

    # On the writer thread.

    def _commit_point(self, point: CommitPoint, *, finished: bool = False) -> None:
        output_state = self._writer.sync_output(last=finished)
        self._store.store_commit(point, output_state, finished=finished)

    def _commit_end(self, point: CommitPoint, is_live: bool) -> None:
        self._store.is_stopping = True
        self._writer.remove_old_output()
        self._commit_point(point, finished=not is_live)
        if is_live:  # Leave a readable output, whose header or empty part a rerun may replace.
            self._writer.sync_output(last=True)

    def _sync_unconfirmed_output(self) -> None:
        self._unconfirmed_output_state = self._writer.sync_output()

    def _store_confirmed_point(self, point: CommitPoint) -> None:
        self._store.store_commit(point, self._unconfirmed_output_state, finished=False)
