"""Lines that are parsed only when they are yielded."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiopipe.files.index.lazy_rows import LazyRows
from aiopipe.indexing.index_map import Indices

type LineParser = Callable[[list[bytes]], list[Any]]


class UnparsedLines(LazyRows):
    """A slice is the result of `parse` for its lines."""

    def __init__(self, lines: NDArray[np.object_], parse: LineParser) -> None:
        self._lines = lines
        """Unlike a list, an array is indexed in one call, and the collector does not scan it."""
        self._parse = parse

    @classmethod
    def from_lines(cls, lines: list[bytes], parse: LineParser) -> Self:
        return cls(np.fromiter(lines, object, len(lines)), parse)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, part: slice) -> list[Any]:
        lines = self._lines[part].tolist()
        # Shuffled lines miss the CPU cache. A copy overlaps those misses, and the parser cannot.
        b"".join(lines)
        return self._parse(lines)

    def select_rows(self, indices: Indices) -> Self:
        return type(self)(self._lines.take(indices), self._parse)

    @classmethod
    def concatenate(cls, parts: Sequence[Any]) -> Self:
        return cls(np.concatenate([part._lines for part in parts]), parts[0]._parse)
