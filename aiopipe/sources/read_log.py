"""A log of the list items that one iterator has yielded, which its consumers can have mutated."""

from collections.abc import Iterator
from operator import length_hint
from typing import Any

import numpy as np

from aiopipe.indexing.index_map import Indices
from aiopipe.sources.position_counter import PositionCounter

_MAX_OPEN_SLICES = 32


class ReadLog:
    """Records reads per slice, so that no Python code runs per item."""

    __slots__ = ("_is_read", "_open_slices", "_prefix_length", "counters", "is_first_read")

    def __init__(self, is_first_read: bool) -> None:
        self.is_first_read = is_first_read
        """Whether no other iterator had opened the dataset before."""
        self.counters: set[PositionCounter] = set()
        """The positions of the open stages that read the list in order."""
        self._prefix_length = 0
        self._open_slices: list[tuple[Indices, Iterator[int]]] = []
        self._is_read: Any = None

    def close_counter(self, counter: PositionCounter) -> None:
        if counter.end_position > self._prefix_length and counter.position > self._prefix_length:
            self._prefix_length = counter.position
        self.counters.discard(counter)

    def track_indices(self, indices: Indices, item_count: int) -> Iterator[int]:
        """Iterate over `indices`. Each counts as read once the iterator has returned it."""
        if len(self._open_slices) == 2 * _MAX_OPEN_SLICES:
            # Older slices count as read in full, which at worst leaves more items unverified.
            oldest = [older for older, _ in self._open_slices[:_MAX_OPEN_SLICES]]
            del self._open_slices[:_MAX_OPEN_SLICES]
            self._mark_read(np.concatenate(oldest), item_count)
        remaining: Iterator[int] = iter(indices.tolist())
        self._open_slices.append((indices, remaining))
        return remaining

    def _mark_read(self, indices: Any, item_count: int) -> None:
        if self._is_read is None:
            self._is_read = np.zeros(item_count, bool)
        elif len(self._is_read) < item_count:  # The list has grown.
            self._is_read = np.pad(self._is_read, (0, item_count - len(self._is_read)))
        indices = np.asarray(indices, np.intp)
        self._is_read[indices[indices < item_count]] = True

    def get_read_mask(self, item_count: int) -> list[bool]:
        """Return, for each index below `item_count`, whether that item has been read."""
        prefix_length = max([self._prefix_length, *(counter.position for counter in self.counters)])
        self._mark_read(np.arange(min(prefix_length, item_count)), item_count)
        for indices, remaining in self._open_slices:
            self._mark_read(indices[: len(indices) - length_hint(remaining)], item_count)
        return self._is_read[:item_count].tolist()  # type: ignore[no-any-return]
