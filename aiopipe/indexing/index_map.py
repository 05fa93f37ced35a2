"""Index push-down: which indices of a dataset its consumer reads, and in what order.

An index map is a function from *positions* (0, 1, 2 and so on, the order of reading) to *indices*
of the dataset. It is computed on demand, a chunk at a time, and is never saved: a stage that reads
through one saves only its next position.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

type Indices = np.ndarray[Any, Any]
"""An array of int64, or of Python integers if int64 would overflow."""
type IndexFunction = Callable[[Indices], Indices]

INT64_LIMIT = 2**63
INDEX_CHUNK_SIZE = 1 << 13
"""Large enough to amortize the overhead of numpy calls, and small enough for the CPU cache."""
NO_INDICES = np.empty(0, np.int64)
_NOT_SELECTED = -1


def make_index_range(start: int, stop: int, step: int = 1) -> Indices:
    """Return the integers of an increasing `range` as an array."""
    if max(stop, step) < INT64_LIMIT:
        return np.arange(start, stop, step, dtype=np.int64)
    return np.array(range(start, stop, step), object)


@dataclass(frozen=True, slots=True)
class Affine:
    """The index function `offset + step * index`."""

    offset: int
    step: int = 1

    def __call__(self, indices: Indices) -> Indices:
        if abs(self.offset) + abs(self.step) * int(indices.max(initial=1)) >= INT64_LIMIT:
            indices = indices.astype(object)
        mapped: Indices = indices * self.step + self.offset
        return mapped


class IndexMap:
    """Maps read positions to dataset indices.

    A source calls `read_indices`. An operator derives its input's map with `compose` or
    `restrict_to_range`.
    """

    __slots__ = ("_chunk", "_mapping", "_min_position", "_outer", "group_length", "read_count")

    def __init__(
        self,
        read_count: int | None = None,
        mapping: IndexFunction | None = None,
        outer: IndexMap | None = None,
        min_position: list[int] | None = None,
    ) -> None:
        self.read_count = read_count
        """The number of positions, or `None` for as many as the dataset has elements."""
        self.group_length: int = outer.group_length if outer else 1
        """A hint for read-ahead: each aligned run of this many positions reads few blocks."""
        self._mapping = mapping
        self._outer = outer
        self._min_position = min_position
        self._chunk = (0, NO_INDICES)  # One attribute, because two threads can read it.

    def compose(self, mapping: IndexFunction, length: int | None) -> IndexMap:
        """Return the map for the input of an operator whose output `i` is input `mapping(i)`.

        `length` is the number of outputs.
        """
        if self is IDENTITY_INDEX_MAP:
            return IndexMap(length, mapping)
        return IndexMap(self.read_count, mapping, self, self._min_position)

    def restrict_to_range(self, start: int, stop: int, min_position: list[int]) -> IndexMap:
        """Return the map for the input that holds indices `start` to `stop`. It skips the others.

        The consumer keeps in `min_position[0]` a position before which everything has been read,
        so that the input does not search through the positions of the other inputs.
        """

        def map_to_input(indices: Indices) -> Indices:
            is_inside = (start <= indices) & (indices < stop)
            return np.where(is_inside, Affine(-start)(indices), _NOT_SELECTED)

        return IndexMap(self.read_count, map_to_input, self, min_position)

    def bound_length(self, length: int | None) -> IndexMap:
        """Return a map that ends, for a source of `length` elements."""
        return IndexMap(length) if self is IDENTITY_INDEX_MAP else self

    def get_indices(self, position: int, max_count: int) -> Indices:
        """Return the indices of at most `max_count` positions. The caller must not modify them."""
        stop = position + max_count
        if self.read_count is not None and stop > self.read_count:
            stop = self.read_count
        chunk_start, chunk = self._chunk
        if not chunk_start <= position <= stop <= chunk_start + len(chunk):
            if self._mapping is None or stop <= position:
                return make_index_range(position, stop)
            chunk_start = position - position % INDEX_CHUNK_SIZE
            if stop > chunk_start + INDEX_CHUNK_SIZE:
                chunk_start = position
            chunk = self._compute_chunk(chunk_start, max(stop, chunk_start + INDEX_CHUNK_SIZE))
            self._chunk = (chunk_start, chunk)
        return chunk[position - chunk_start : stop - chunk_start]

    def _compute_chunk(self, start: int, stop: int) -> Indices:
        assert self._mapping
        if self.read_count is not None:
            stop = min(stop, self.read_count)
        if self._outer is None:
            return self._mapping(make_index_range(start, stop))
        outer_indices = self._outer.get_indices(start, stop - start)
        if self._outer._min_position is None:
            return self._mapping(outer_indices)
        is_selected = outer_indices != _NOT_SELECTED
        mapped = self._mapping(outer_indices[is_selected])
        chunk = np.full(len(outer_indices), _NOT_SELECTED, mapped.dtype)
        chunk[is_selected] = mapped
        return chunk

    def read_indices(self, position: int, max_count: int) -> tuple[Sequence[int], Indices]:
        """Return the position after each of at most `max_count` reads, and the index of each.

        Both are empty only at the end of the map.
        """
        if self._min_position is None:
            indices = self.get_indices(position, max_count)
            return range(position + 1, position + 1 + len(indices)), indices
        position = max(position, self._min_position[0])
        while True:
            indices = self.get_indices(position, INDEX_CHUNK_SIZE - position % INDEX_CHUNK_SIZE)
            offsets = np.flatnonzero(indices != _NOT_SELECTED)[:max_count]
            if len(offsets) or not len(indices):
                return (offsets + (position + 1)).tolist(), indices[offsets]
            position += len(indices)

    def read_index(self, position: int) -> tuple[int, int]:
        """Return the position after the next read, and the index of that read.

        A stage that needs the input index of each element saves a `position`, and advances it with
        this method for each element or error that it receives.
        """
        if self is IDENTITY_INDEX_MAP:
            return position + 1, position
        chunk_start, chunk = self._chunk
        if 0 <= position - chunk_start < len(chunk):
            index = chunk.item(position - chunk_start)
            if index >= 0:
                return position + 1, index
        next_positions, indices = self.read_indices(position, 1)
        return next_positions[0], indices.item(0)

    def get_previous_index(self, position: int) -> int:
        """Return the index that was read immediately before `position`."""
        if self._mapping is None or position == 0:
            return position - 1
        index: int = self.get_indices(position - 1, 1).item()
        return index


IDENTITY_INDEX_MAP = IndexMap()
"""Reads every element in order. A dataset that is not indexed receives no other map."""
