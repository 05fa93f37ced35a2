"""Decoding of a local Parquet file's numeric columns on threads, ahead of the consumer.

Each thread decodes a share of the columns, so memory does not depend on the size of a row group.
It reads through its own file descriptor and records the bytes. They enter the input checksum when
their batch is consumed, so a checkpoint does not depend on the timing of the threads.

The decoder reports no error. It stops, and the sequential path reads the remaining rows and raises
any error at its row. pyarrow's own threads are not used: they would call the Python stream, which
can abort the process during its exit.
"""

import contextlib
import functools
import io
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from aiopipe.files.file import File
from aiopipe.files.integrity.checksums import ChecksumStream
from aiopipe.formats.parquet.arrow_values import import_arrow

_MAX_THREAD_COUNT = 4
_READ_AHEAD_BATCHES = 4
"""Enough to cover the first batch of a row group, which also reads it and its dictionaries."""
_MAX_UNBUFFERED_GROUP_BYTES = 16 << 20
"""Up to this size of row group, each column chunk is read whole, which saves a copy."""
_MIN_GROUP_VALUES = 1 << 16
"""A shorter row group takes less time to decode than to pass between threads."""
_MIN_FILE_VALUES = 1 << 19
"""A shorter file takes less time to decode than the threads take to start."""


class _Read(NamedTuple):
    offset: int
    data: memoryview


class _RecordingFile(io.RawIOBase):
    """A raw stream that keeps the offset and bytes of each read until `take_reads`."""

    def __init__(self, raw: io.FileIO) -> None:
        self._raw = raw
        self._reads: list[_Read] = []

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._raw.tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._raw.seek(offset, whence)

    def read(self, size: int = -1) -> Any:
        offset = self._raw.tell()
        # pyarrow's pool reuses its pages. `bytes` would fault in new ones, which triples the time.
        buffer = memoryview(import_arrow().allocate_buffer(size))
        data = buffer[: self._raw.readinto(buffer)]
        self._reads.append(_Read(offset, data))
        return data

    def take_reads(self) -> list[_Read]:
        reads = self._reads
        self._reads = []
        return reads


class _PartialBatch(NamedTuple):
    """One thread's columns of a batch, and the reads since its previous batch."""

    group_index: int
    batch: Any
    reads: list[_Read]


class _ColumnWorker:
    """A thread that decodes up to `_READ_AHEAD_BATCHES` of `batches`. It closes `raw`."""

    def __init__(self, raw: io.FileIO, batches: Generator[_PartialBatch]) -> None:
        self.raw = raw
        self._batches = batches
        # It is joined at exit: a daemon thread could be decoding while pyarrow is unloaded.
        self._executor = ThreadPoolExecutor(1, "aiopipe parquet decoder")
        self._futures: deque[Future[_PartialBatch | None]] = deque()

    def submit_batches(self) -> None:
        while len(self._futures) < _READ_AHEAD_BATCHES:
            self._futures.append(self._executor.submit(lambda: next(self._batches, None)))

    def take_batch(self) -> _PartialBatch | None:
        """Wait for the next batch, or return `None` at the end."""
        batch = self._futures[0].result()
        self._futures.popleft()
        if batch:
            self.submit_batches()
        return batch

    def close(self) -> None:
        """Close without waiting, since the caller may be the event loop."""
        self._executor.shutdown(wait=False, cancel_futures=True)
        if running := [future for future in self._futures if not future.done()]:
            running[-1].add_done_callback(lambda _: self._release_file())
        else:
            self._release_file()
        self._futures.clear()

    def _release_file(self) -> None:
        self._batches.close()
        self.raw.close()


class ParallelDecoder:
    """Decodes the row groups of one file in order. It yields nothing until `start` is called."""

    def __init__(self, file: File, stream: ChecksumStream) -> None:
        self._file = file
        self._stream = stream
        self._workers: list[_ColumnWorker] = []
        self._initial_status = (0, 0)

    def start(
        self,
        open_source: Callable[..., Any],
        footer: Any,
        group_indices: Sequence[int],
        names: list[str],
        batch_size: int,
    ) -> None:
        """Start the threads, unless the sequential path would be faster.

        Args:
            open_source: Creates a `ParquetFile` from keyword arguments, such as `source`.
            footer: The file's metadata.
            group_indices: The row groups, in the order of the calls of `read_batches`.
            names: The columns, all of them numeric.
            batch_size: The maximum row count of a batch.
        """
        groups = [footer.row_group(index) for index in group_indices]
        value_count = len(names) * sum(group.num_rows for group in groups)
        min_value_count = max(_MIN_FILE_VALUES, _MIN_GROUP_VALUES * len(groups))
        cpu_count = import_arrow().cpu_count()
        if cpu_count == 1 or value_count < min_value_count:
            return
        if all(group.total_byte_size <= _MAX_UNBUFFERED_GROUP_BYTES for group in groups):
            open_source = functools.partial(open_source, buffer_size=0)

        def decode_columns(raw: io.FileIO, columns: list[str]) -> Generator[_PartialBatch]:
            recorder = _RecordingFile(raw)
            source = open_source(source=recorder, metadata=footer)
            for index in group_indices:
                for batch in source.iter_batches(batch_size, [index], columns, use_threads=False):
                    yield _PartialBatch(index, batch, recorder.take_reads())

        thread_count = min(len(names), cpu_count, _MAX_THREAD_COUNT)
        with self._close_on_error():
            for thread_index in range(thread_count):
                raw = self._file.open_raw()
                batches = decode_columns(raw, names[thread_index::thread_count])
                self._workers.append(_ColumnWorker(raw, batches))
                if not self._stream.is_same_file(raw):  # A rename has replaced the open file.
                    self.close()
                    return
            self._initial_status = self._get_file_status()
            for worker in self._workers:
                worker.submit_batches()

    def read_batches(self, group_index: int, row_count: int) -> Iterator[Any]:
        """Yield the `row_count` rows of the next row group, or fewer if the decoder stops."""
        while row_count > 0 and self._workers:
            batch = None
            with self._close_on_error():
                batch = self._take_batch(group_index)
            if batch is None:
                self.close()
                return
            row_count -= len(batch)
            yield batch

    def _take_batch(self, group_index: int) -> Any:
        """Return the next batch, or `None` if the sequential path must read it."""
        parts = []
        for worker in self._workers:
            part = worker.take_batch()
            if part is None or part.group_index != group_index:
                return None
            parts.append(part)
        # An edit of bytes that were read ahead would not be detected: they are in no checksum yet.
        if self._get_file_status() != self._initial_status:
            return None
        reads = [read for part in parts for read in part.reads]
        for offset, data in sorted(reads, key=lambda read: read.offset):
            self._stream.add_read(offset, data)
        pa = import_arrow()
        columns = [column for part in parts for column in part.batch.columns]
        schema = pa.schema([field for part in parts for field in part.batch.schema])
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    def _get_file_status(self) -> tuple[int, int]:
        status = os.fstat(self._workers[0].raw.fileno())
        return status.st_size, status.st_mtime_ns

    @contextlib.contextmanager
    def _close_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # The sequential path raises it again, unless only the threads caused it.
            self.close()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()
