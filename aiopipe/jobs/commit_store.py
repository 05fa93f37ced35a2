"""The checkpoint of a job: its format, and the blocking writes that replace it."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from aiopipe.checkpoint import blob
from aiopipe.checkpoint.state import StateReader, StateWriter
from aiopipe.execution.call_log import CallLog
from aiopipe.iteration.position import Position
from aiopipe.jobs.failure_log import FailureLog
from aiopipe.jobs.output_writer import OutputWriter

JOB_PREFIX = "Job"


class CommitPoint(NamedTuple):
    """An in-memory checkpoint: a position, and what had been encoded at that position."""

    position: Position
    record_count: int
    inferred_schema: Any
    call_count: int
    """The number of calls in the `CallLog` that the position covers."""
    failure_count: int
    """The number of dead letters in this run."""

    def is_same_as(self, other: CommitPoint | None) -> bool:
        return other is not None and self[1:] == other[1:] and self.position.is_same_as(other[0])


class DeadLetterState(NamedTuple):
    failure_count: int = 0
    output_state: Any = None
    """`None` if there is no dead letter yet."""
    location: str = ""


class _StoredCommit(NamedTuple):
    """The contents of the checkpoint, apart from the logged calls."""

    point: CommitPoint
    output_state: Any
    output_location: str
    dead_letters: DeadLetterState


class RestoredCommit(NamedTuple):
    checkpoint: bytes
    output_state: Any
    """`None` if the job has no output yet, or if the output at its path is not the job's."""
    owns_output: bool
    is_finished: bool


class CommitStore:
    """Reads and replaces the checkpoint. After `restore_commit`, only the writer thread uses it."""

    def __init__(
        self,
        writer: OutputWriter,
        call_log: CallLog,
        failures: FailureLog | None,
        on_commit: Callable[[bytes], object],
    ) -> None:
        self.dead_letters = DeadLetterState()
        """A run without `errors=` carries this state over unchanged."""
        self.is_stopping = False
        self._writer = writer
        self._sink = writer.sink
        self._call_log = call_log
        self._failures = failures
        self._on_commit = on_commit
        self._latest_commit: _StoredCommit | None = None
        self._stored_call_count = 0
        self._run_fields: dict[str, Any] = {}

    def restore_commit(self, data: bytes, *, has_converter: bool) -> RestoredCommit:
        """Parse `data`, and restore the record count, the schema and the call log."""
        contents = blob.unpack(data)
        blob.check_pipelines_match(contents.pipeline, self._describe_job())
        reader = StateReader(contents.state)
        checkpoint = reader.read(JOB_PREFIX, "position", b"")
        record_count = self._writer.submitted_count = reader.read(JOB_PREFIX, "records", 0)
        self._sink.inferred_schema = reader.read(JOB_PREFIX, "learned")
        self.dead_letters = DeadLetterState(
            reader.read(JOB_PREFIX, "failures", 0),
            reader.read(JOB_PREFIX, "dead_letter_output"),
            reader.read(JOB_PREFIX, "dead_letter_location", ""),
        )
        # Without `convert`, a rejected element is fixed in a function, which must be called again.
        if has_converter or not reader.read(JOB_PREFIX, "rejected", False):
            self._call_log.restore_calls(reader.read(JOB_PREFIX, "calls", []))
        # An output without records has no content to identify it, so its location does.
        location = reader.read(JOB_PREFIX, "place", "")
        owns_output = record_count > 0 or location == self._sink.get_location()
        output_state = reader.read(JOB_PREFIX, "output") if owns_output else None
        is_finished = reader.read(JOB_PREFIX, "finished", False)
        return RestoredCommit(checkpoint, output_state, owns_output, is_finished)

    def adopt_new_dead_letter_path(self) -> None:
        """Start an empty file if the path is new. Call it only if the job had finished, since the
        old file could otherwise have uncommitted failures."""
        if self._failures:
            output = self._failures.output
            if self.dead_letters.location != output.get_location() and not output.exists():
                self.dead_letters = self.dead_letters._replace(output_state=None)

    def rename_call_prefixes(self, rename_prefix: Callable[[str], str | None]) -> None:
        """Assign the restored calls to the stages of a changed pipeline."""
        self._call_log.restored_results = {
            prefix: results
            for saved_prefix, results in self._call_log.restored_results.items()
            if (prefix := rename_prefix(saved_prefix))
        }

    def store_first_commit(self, point: CommitPoint, output_state: Any) -> None:
        """Store the position at which this run starts, which fences off any earlier run."""
        self._run_fields = {
            "run_id": os.urandom(8).hex(),  # It changes the ETag of a remote checkpoint.
            "run_start_time": time.time(),
            "run_start_records": point.record_count,
        }
        if self._failures:
            location = self._failures.output.get_location()
            self.dead_letters = self.dead_letters._replace(location=location)
        self._write_commit(point, output_state, 0, finished=False)

    def store_commit(self, point: CommitPoint, output_state: Any, *, finished: bool) -> None:
        """Commit the records and dead letters before `point`. The former must be synced."""
        assert self._latest_commit
        new_record_count = point.record_count - self._latest_commit.point.record_count
        failures = self._failures
        new_failure_count = failures.append_failures(point.failure_count) if failures else 0
        if failures and new_failure_count:
            self.dead_letters = self.dead_letters._replace(
                failure_count=self.dead_letters.failure_count + new_failure_count,
                output_state=failures.output.sync(last=False),
            )
        self._write_commit(point, output_state, new_record_count, finished=finished)
        if output_state is not None:
            self._sink.publish(output_state)
        if failures and new_failure_count:
            failures.output.publish(self.dead_letters.output_state)
        self._on_commit(point.position.pack_checkpoint())

    def _write_commit(
        self, point: CommitPoint, output_state: Any, new_record_count: int, *, finished: bool
    ) -> None:
        location = "" if self._writer.has_old_output else self._sink.get_location()
        commit = _StoredCommit(point, output_state, location, self.dead_letters)
        # The calls that have completed since `point` was captured are left to the next commit.
        # Encoding them here would take longer than the calls themselves, if those are fast.
        call_count = max(point.call_count, self._stored_call_count)
        self._write_checkpoint(commit, new_record_count, call_count, finished=finished)
        self._latest_commit = None if finished else commit
        self._call_log.discard_calls(point.call_count)

    def store_new_calls(self) -> None:
        """Add the newly completed calls to the checkpoint, without advancing its position."""
        call_count = self._call_log.call_count
        if self._latest_commit and self._stored_call_count < call_count:
            self._write_checkpoint(self._latest_commit, 0, call_count, finished=False)

    def store_calls_at_stop(self) -> None:
        """Store the new calls, and that the job has stopped. It may follow a failed write."""
        self.is_stopping = True
        if self._latest_commit:
            # The error that stopped the job is the one to report. The stored commit remains valid.
            with contextlib.suppress(Exception):
                call_count = self._call_log.call_count
                self._write_checkpoint(self._latest_commit, 0, call_count, finished=False)

    def _describe_job(self) -> blob.PipelineDescription:
        method = self._sink.method
        identity = {"method": method, **self._sink.get_fingerprint()}
        return [{"stage": JOB_PREFIX, "label": f"{method}()", "identity": identity}]

    def _write_checkpoint(
        self, commit: _StoredCommit, new_record_count: int, call_count: int, *, finished: bool
    ) -> None:
        """Store `commit`, with the logged calls from its position up to `call_count`."""
        point = commit.point
        checkpoint = point.position.pack_checkpoint()
        fields = {
            "records": point.record_count,
            "learned": point.inferred_schema,
            "output": commit.output_state,
            "place": commit.output_location,
            "finished": finished,
            "calls": [] if finished else self._call_log.encode_calls(point.call_count, call_count),
            "rejected": self._writer.has_rejected_element,
            "failures": commit.dead_letters.failure_count,
            "dead_letter_output": commit.dead_letters.output_state,
            "dead_letter_location": commit.dead_letters.location,
            "stopped": self.is_stopping,
            "commit_time": time.time(),
            **self._run_fields,
        }
        writer = StateWriter()
        for key, value in fields.items():
            writer.write(JOB_PREFIX, key, value)
        writer.state[f"{JOB_PREFIX}:position"] = blob.wrap_bytes(checkpoint)
        contents = blob.CheckpointContents(self._describe_job(), writer.state)
        # If the write raises, it may still have taken effect, so no older commit may follow it.
        latest_commit = self._latest_commit
        if new_record_count and not self._sink.is_staged:
            self._latest_commit = None
        self._writer.commit_records(new_record_count, blob.pack_large(contents))
        self._latest_commit = latest_commit
        self._stored_call_count = call_count
