"""Weighted choice among indices, with removal in logarithmic time."""

import itertools
from bisect import bisect_right

_MANTISSA_BITS = 53
_WEIGHTS_PER_SEARCH = 32
"""One tree search costs about as much as accumulating this many weights."""


class WeightedSampler:
    """Maps a uniform fraction to an index, in proportion to the weights that remain.

    The result is defined by a bisection of the cumulative float sums, and seeded streams depend on
    their rounding. A removal invalidates the sums. Until enough choices have been made to amortize
    recomputing them, a Fenwick tree of exact sums gives the same result.
    """

    def __init__(self, weights: dict[int, float]) -> None:
        self.weights = weights
        """The positive weight of each remaining index, in ascending order of index."""
        self._index_limit = max(weights, default=-1) + 1
        self._tree: _FenwickTree | None = None
        self._remaining_searches = 0
        self._indices: list[int] = []
        self._bounds: list[float] = []
        self._total = 0.0  # Zero while `_indices` and `_bounds` are invalid.

    def choose_index(self, fraction: float) -> int:
        """Return the index for `fraction`, a multiple of 2**-53 in [0, 1)."""
        if not self._total:
            if self._remaining_searches:
                self._remaining_searches -= 1
                self._tree = self._tree or _FenwickTree(self.weights, self._index_limit)
                index = self._tree.find_index(fraction)
                if index is not None:
                    return index
            self._accumulate_weights()
        return self._indices[bisect_right(self._bounds, fraction * self._total)]

    def get_table(self) -> tuple[list[int], list[float], float]:
        """Return the indices, the bounds between them, and the total, or 0 if they are invalid."""
        return self._indices, self._bounds, self._total

    def remove_index(self, index: int) -> None:
        del self.weights[index]
        if self._tree:
            self._tree.remove_index(index)
        self._total = 0.0
        self._remaining_searches = self._index_limit // _WEIGHTS_PER_SEARCH

    def _accumulate_weights(self) -> None:
        self._indices = list(self.weights)
        self._bounds = list(itertools.accumulate(self.weights.values()))
        self._total = self._bounds.pop()


class _FenwickTree:
    """Prefix sums of weights that are scaled to integers, so that a removal leaves no error."""

    def __init__(self, weights: dict[int, float], size: int) -> None:
        ratios = {index: weight.as_integer_ratio() for index, weight in weights.items()}
        # Each denominator is a power of two. The shift makes a fraction of the total an integer.
        scale = max(denominator for _, denominator in ratios.values()) << _MANTISSA_BITS
        self._weights = [0] * size
        for index, (numerator, denominator) in ratios.items():
            self._weights[index] = numerator * (scale // denominator)
        self._total = sum(self._weights)
        self._nodes = [0, *self._weights]
        for node in range(1, size + 1):
            parent = node + (node & -node)
            if parent <= size:
                self._nodes[parent] += self._nodes[node]

    def remove_index(self, index: int) -> None:
        weight = self._weights[index]
        self._total -= weight
        node = index + 1
        while node < len(self._nodes):
            self._nodes[node] -= weight
            node += node & -node

    def find_index(self, fraction: float) -> int | None:
        """Return the index for `fraction`, or `None` if float rounding could give a neighbour."""
        nodes = self._nodes
        size = len(self._weights)
        unit = self._total >> _MANTISSA_BITS
        offset = int(fraction * 2**_MANTISSA_BITS) * unit
        index = 0
        step = 1 << size.bit_length()
        while step := step >> 1:
            if index + step <= size and nodes[index + step] <= offset:
                index += step
                offset -= nodes[index]
        # Each addition in a bound or in the total, and the product, rounds by at most one unit.
        margin = 4 * (size + 1) * unit
        return index if margin < offset < self._weights[index] - margin else None
