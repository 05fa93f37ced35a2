"""Rows that can be reordered before their Python objects are created.

Shuffling finished objects costs several cache misses for each, and the garbage collector scans
them while they wait.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Self

from aiopipe.files.reader import Sliceable
from aiopipe.indexing.index_map import Indices


class LazyRows:
    """A `Sliceable` that supports selection and concatenation without creating its items."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, part: slice, /) -> list[Any]:
        raise NotImplementedError

    def select_rows(self, indices: Indices) -> Self:
        raise NotImplementedError

    @classmethod
    def concatenate(cls, parts: Sequence[Any]) -> Self | None:
        """Join instances of this class from one reader, or return `None` if they differ."""
        raise NotImplementedError


def select_rows(rows: Sliceable, indices: Indices) -> Sliceable:
    if isinstance(rows, LazyRows):
        return rows.select_rows(indices)
    items = rows if isinstance(rows, list) else rows[:]
    return list(map(items.__getitem__, indices.tolist()))


def concatenate_rows(parts: Sequence[Sliceable]) -> Sliceable:
    first = parts[0]
    if isinstance(first, LazyRows) and all(type(part) is type(first) for part in parts):
        joined = first.concatenate(parts)
        if joined is not None:
            return joined
    return list(itertools.chain.from_iterable(part[:] for part in parts))
