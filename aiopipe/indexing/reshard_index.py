"""Index arithmetic for shards whose unread elements were reassigned to another number of ranks.

Elements are assigned round-robin, one to each rank in every round. The old ranks stop in different
rounds, and the new ranks start in different rounds because they take over buffered elements. The
order of assignment is part of the checkpoint format.
"""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from aiopipe.indexing.index_map import INT64_LIMIT, Indices

type Resharding = tuple[list[int], list[int]]
"""The round that each old rank had reached, and the round in which each new rank starts."""


def is_reshard_history(history: list[Any], count: int) -> bool:
    """Return whether `history` holds consecutive reshardings that end with `count` ranks."""
    for entry in reversed(history):
        match entry:
            case ([_, *_] as reached, [*starts]) if len(starts) == count and all(
                type(value) is int and 0 <= value < INT64_LIMIT for value in (*reached, *starts)
            ):
                count = len(reached)
            case _:
                return False
    return True


class RoundRobinIndex:
    """A numbering of (round, rank) pairs, round by round, from each rank's start round on.

    A segment is a range of rounds in which the same ranks are active.
    """

    def __init__(self, start_rounds: list[int]) -> None:
        self.start_rounds = start_rounds
        self._segment_rounds = np.unique(start_rounds)
        is_active = np.array(start_rounds) <= self._segment_rounds[:, None]
        self._active_counts = is_active.sum(1)
        segment_sizes = self._active_counts[:-1] * np.diff(self._segment_rounds)
        self._first_indices = np.append(0, np.cumsum(segment_sizes))
        self._offset_by_rank = is_active.cumsum(1) - 1
        self._rank_by_offset = np.argsort(~is_active, axis=1, kind="stable")

    def to_indices(self, rounds: Indices, ranks: Indices | int) -> Indices:
        segments = self._segment_rounds.searchsorted(rounds, "right") - 1
        skipped = (rounds - self._segment_rounds[segments]) * self._active_counts[segments]
        offsets = self._offset_by_rank[segments, ranks]
        indices: Indices = self._first_indices[segments] + skipped + offsets
        return indices

    def to_rounds_and_ranks(self, indices: Indices) -> tuple[Indices, Indices]:
        """Invert `to_indices`."""
        segments = self._first_indices.searchsorted(indices, "right") - 1
        local_indices = indices - self._first_indices[segments]
        rounds, offsets = np.divmod(local_indices, self._active_counts[segments])
        return self._segment_rounds[segments] + rounds, self._rank_by_offset[segments, offsets]

    def get_end_rounds(self, total: int) -> list[int]:
        """Return the first round in which each rank gets none of `total` elements."""
        segment = bisect.bisect(self._first_indices.tolist(), total) - 1
        local_total = total - self._first_indices.item(segment)
        rounds, remainder = divmod(local_total, self._active_counts.item(segment))
        last_round = self._segment_rounds.item(segment) + rounds
        offsets = self._offset_by_rank[segment].tolist()
        return [
            start if start > last_round else last_round + (offset < remainder)
            for start, offset in zip(self.start_rounds, offsets, strict=True)
        ]


class RemainingIndices:
    """The assignment to ranks of those of `length` elements that the last resharding left."""

    def __init__(self, length: int | None, history: Sequence[Resharding]) -> None:
        self._length = length
        self._remaining_count = length
        self._assignment = RoundRobinIndex([0] * len(history[0][0]))
        self._earlier: list[tuple[RoundRobinIndex, RoundRobinIndex]] = []
        for reached_rounds, start_rounds in history:
            if self._remaining_count is not None:
                end_rounds = self._assignment.get_end_rounds(self._remaining_count)
                # What a rank read past its end round was padding.
                reached_rounds = list(map(min, reached_rounds, end_rounds, strict=True))
                self._remaining_count -= sum(reached_rounds) - sum(self._assignment.start_rounds)
            self._earlier.insert(0, (RoundRobinIndex(reached_rounds), self._assignment))
            self._assignment = RoundRobinIndex(start_rounds)

    def get_end_round(self, rank: int, even: str | None) -> int | None:
        """Return the round in which `rank` stops, or `None` if the dataset is infinite."""
        if self._remaining_count is None:
            return None
        end_rounds = self._assignment.get_end_rounds(self._remaining_count)
        return {None: end_rounds[rank], "drop": min(end_rounds), "pad": max(end_rounds)}[even]

    def count_elements(self, rank: int, even: str | None) -> int | None:
        """Return the number of elements that `rank` reads, or `None` if it is infinite."""
        end_round = self.get_end_round(rank, even)
        if end_round is None:
            return None
        return max(0, end_round - self._assignment.start_rounds[rank])

    def to_input_indices(self, rank: int, indices: Indices) -> Indices:
        """Convert indices of `rank` to those of the dataset, whose first elements are padding."""
        assigned = self._assignment.to_indices(indices + self._assignment.start_rounds[rank], rank)
        input_indices = assigned
        for unread, assignment in self._earlier:
            input_indices = assignment.to_indices(*unread.to_rounds_and_ranks(input_indices))
        if self._remaining_count is not None:
            is_padding = assigned >= self._remaining_count
            if is_padding.any():
                padding_indices = assigned[is_padding] - self._remaining_count
                input_indices[is_padding] = padding_indices % self._length
        return input_indices
