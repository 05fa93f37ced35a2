"""A position counter that runs no Python code per element.

A source's generator yields whole chunks, such as the iterator of a slice, and `flatten_chunks`
yields their elements. The position follows from the remaining length of the latest chunk.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from operator import length_hint
from typing import Any


class PositionCounter:
    """The number of elements that a source has emitted."""

    __slots__ = ("_chunk", "end_position")

    def __init__(self, position: int = 0) -> None:
        self.end_position = position
        """The position after the current chunk. Increment it for an element outside any chunk."""
        self._chunk: Iterator[Any] = iter(())

    @property
    def position(self) -> int:
        return self.end_position - length_hint(self._chunk)

    def count[T](self, chunk: Iterator[T]) -> Iterator[T]:
        """Track an iterator that has a length hint, and discard the rest of the previous one."""
        discarded_count = length_hint(self._chunk)
        if discarded_count:
            deque(self._chunk, maxlen=0)
        self.end_position += length_hint(chunk) - discarded_count
        self._chunk = chunk
        return chunk

    def take[T](self, buffer: deque[T], max_count: int) -> Iterator[T]:
        """Return a chunk that removes each element from `buffer` as it is emitted."""
        count = max_count if max_count < len(buffer) else len(buffer)
        return map(deque.popleft, self.count(itertools.repeat(buffer, count)))
