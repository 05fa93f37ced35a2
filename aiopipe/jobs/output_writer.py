"""The writer-thread side of a job's output, and the record buffer that feeds it."""

from collections.abc import Callable
from typing import Any

from aiopipe.iteration.write_queue import WriteQueue
from aiopipe.jobs.sink import Sink


class OutputWriter:
    """Buffers encoded records on the event loop, and passes them to `sink` through `writes`."""

    def __init__(self, sink: Sink[Any], writes: WriteQueue) -> None:
        self.sink = sink
        self.buffer: list[Any] = []
        """The records that are not submitted yet. The list is never replaced."""
        self.buffer_size_bytes = 0
        self.submitted_count = 0
        """The number of records that are written or queued, including those of earlier runs."""
        self.has_rejected_element = False
        """Whether an element could not be encoded or appended."""
        self.has_old_output = False
        """Whether an output of another job is still to be replaced, in place."""
        self._writes = writes
        self._has_failed = False
        self._pending_records: list[Any] = []  # Only for a sink that does not stage them.

    # On the event loop.

    def get_record_count(self) -> int:
        return self.submitted_count + len(self.buffer)

    def submit_records(self, count: int | None = None) -> None:
        """Queue the first `count` buffered records for appending. The default is all."""
        if records := self.buffer[:count]:
            del self.buffer[:count]
            self.submitted_count += len(records)
            self.buffer_size_bytes = 0
            self.schedule(self._append_records, records)

    def schedule(self, write: Callable[..., object], *arguments: Any) -> None:
        """Queue `write(*arguments)`, to be skipped if an earlier write fails."""
        self._writes.schedule(self.run_unless_failed, write, *arguments)

    async def run(self, write: Callable[..., object], *arguments: Any) -> None:
        """Call `schedule`, and flush the queue."""
        self.schedule(write, *arguments)
        await self._writes.flush()

    # On the writer thread.

    def run_unless_failed(self, write: Callable[..., object], *arguments: Any) -> None:
        """After a failed write the output may have a gap, so nothing more may be committed."""
        if not self._has_failed:
            self._has_failed = True
            write(*arguments)
            self._has_failed = False

    def remove_old_output(self) -> None:
        if self.has_old_output:
            self.sink.recover(None)
            self.has_old_output = False

    def sync_output(self, *, last: bool = False) -> Any:
        """Make the appended records durable. Return the output's state, or `None` if it is old."""
        return None if self.has_old_output else self.sink.sync(last=last)

    def commit_records(self, count: int, checkpoint: bytes) -> None:
        """Commit the next `count` submitted records, together with `checkpoint`."""
        self.sink.commit(self._pending_records[:count], checkpoint)
        del self._pending_records[:count]

    def _append_records(self, records: list[Any]) -> None:
        self.remove_old_output()
        if not self.sink.is_staged:
            self._pending_records += records
            return
        try:
            self.sink.append(records)
        except TypeError, ValueError:
            self.has_rejected_element = True
            raise
