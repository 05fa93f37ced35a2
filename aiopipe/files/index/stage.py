"""The stage of a reader with `indexed=True`.

It reads its index map in windows of consecutive positions. The rows of a window are loaded in file
order on a thread, while the previous window is yielded. The only state is the position.
"""

import bisect
import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from aiopipe.core.blocking_reader import Feed
from aiopipe.core.stage import saved
from aiopipe.elements.failure import Failure
from aiopipe.elements.isolation import copy_element
from aiopipe.errors import CheckpointError
from aiopipe.files.file import FileChanged
from aiopipe.files.index.lazy_rows import select_rows
from aiopipe.files.index.row_reader import RowReader
from aiopipe.files.parallel_map import start_call
from aiopipe.files.reader import MAX_SLICE_LENGTH, ColumnarReaderStage, ColumnarRecords, Sliceable
from aiopipe.indexing.blocks import Block
from aiopipe.indexing.index_map import Indices

if TYPE_CHECKING:
    from aiopipe.files.index.plan import IndexableReader

_WINDOW_BYTES = 8 << 20
"""The size of a window that amortizes the latency of remote requests, or of a random order."""
_LOCAL_GROUP_WINDOW_BYTES = 1 << 20
_MAX_WINDOW_LENGTH = 1 << 16


class _Window(NamedTuple):
    next_positions: Sequence[int]
    """The position after each row."""
    records: Sliceable
    """The rows in file order."""
    order: Indices
    """The index in `records` of each row, in the order of the index map."""


class IndexedReaderStage(ColumnarReaderStage):
    plan: IndexableReader
    position: int = saved(0, key="position")
    """The next read position in the index map."""

    def start(self) -> None:
        self.index_map = self.config.index_map.bound_length(self.plan.get_known_length())
        self.storage = self.plan.create_storage()
        self.reader = RowReader(self.plan, self.storage)
        self.window = _Window((), [], np.arange(0))
        self.next_window: Future[_Window] | None = None
        self.sliced_count = 0
        self.pending_rows: Iterator[tuple[int, Any]] = iter(())
        self.feed = Feed(self, self._read_windows(self.position))

    def verify(self) -> None:
        try:
            self.reader.verify_files()
        except (FileChanged, FileNotFoundError) as error:
            raise CheckpointError(
                f"the checkpoint does not match {self.prefix}: {error}"
            ) from error

    def _get_window_length(self) -> int:
        """Return a multiple of the consumer's group length, so that no group is read twice."""
        group_length = self.index_map.group_length
        is_local_group = group_length > 1 and not self.reader.is_remote
        window_bytes = _LOCAL_GROUP_WINDOW_BYTES if is_local_group else _WINDOW_BYTES
        length = min(window_bytes // self.plan.dataset_index.mean_row_size, _MAX_WINDOW_LENGTH)
        return max(1, length // group_length) * group_length

    def _read_windows(self, position: int) -> Generator[_Window]:
        for listener in list(self.context.runtime.file_listeners):
            listener(self, [])
        window = self._load_window(position)
        while window.next_positions:
            self.next_window = start_call(self._load_window, window.next_positions[-1])
            yield window
            window = self.next_window.result()

    def _read_window_indices(self, position: int) -> tuple[Sequence[int], Indices]:
        """Return the result of `read_indices` for the next window that has rows of this source."""
        length = self._get_window_length()
        next_positions, indices = self.index_map.read_indices(position, length - position % length)
        if not next_positions or isinstance(next_positions, range):
            return next_positions, indices
        # Positions of other sources are interspersed, as in a shuffle after `concatenate`.
        start = next_positions[0] - 1
        window_indices = self.index_map.get_indices(start, length - start % length)
        offsets = np.flatnonzero(window_indices >= 0)
        return (offsets + start + 1).tolist(), window_indices[offsets]

    def _load_window(self, position: int) -> _Window:
        next_positions, indices = self._read_window_indices(position)
        if not next_positions:
            return _Window((), [], indices)
        rows, order = np.unique(np.asarray(indices, np.int64), return_inverse=True)
        records = self.reader.read_rows(rows)
        if len(rows) < len(order):  # A consumer may mutate a row that is then yielded again.
            records = list(map(copy_element, select_rows(records, order)[:]))
            order = np.arange(len(records))
        return _Window(next_positions, records, order)

    def poll(self) -> Iterator[Any]:
        self.raise_if_failed()
        while True:
            for self.position, row in self.pending_rows:  # noqa: B020
                if type(row) is Failure:
                    raise self.blame(row.error)  # type: ignore[arg-type]
                yield row
            try:
                if self.sliced_count < len(self.window.order):
                    self._load_slice((yield from self.next_slice()))
                elif not (yield from self.load_records()):
                    return
            except Exception as error:
                raise self.set_fatal_error(self.blame(error))

    def load_records(self) -> Generator[Any, None, bool]:
        if window := (yield from self.feed.next()):
            self.window = window
            self.sliced_count = 0
        return window is not None

    def has_records(self) -> bool:
        next_positions = self.window.next_positions
        return bool(next_positions) and self.position < next_positions[-1]

    def take_block(self, max_count: int) -> Block | None:
        next_positions, records, order = self.window
        if not isinstance(records, ColumnarRecords):
            return None
        start = bisect.bisect_right(next_positions, self.position)
        indices = order[start : start + max_count]
        self.pending_rows = iter(())
        self.sliced_count = start + len(indices)
        self.position = next_positions[self.sliced_count - 1]
        return records.create_block(indices)

    def _load_slice(self, size: int) -> None:
        if self.context.blocking and self.next_window and not self.next_window.done():
            # Otherwise the loading thread waits 5 ms for the GIL after each read or numpy call.
            time.sleep(0)
        window = self.window
        part = slice(self.sliced_count, self.sliced_count + min(size, MAX_SLICE_LENGTH))
        rows = select_rows(window.records, window.order[part])[:]
        self.sliced_count += len(rows)
        self.pending_rows = zip(window.next_positions[part], rows, strict=True)

    def describe_position(self) -> str | None:
        return self._format_position(self.position)

    def _format_position(self, position: int) -> str | None:
        if not position:
            return None
        return self.plan.dataset_index.format_location(self.index_map.get_previous_index(position))

    def get_position_tracker(self) -> tuple[Any, Any]:
        return lambda: self.position, self._format_position

    def release(self) -> None:
        self.storage.closed.set()
        self.feed.close()
        self.reader.close()
