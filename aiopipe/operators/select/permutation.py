"""A pseudorandom permutation of any length, computed index by index.

Its values are part of the checkpoint format: a change would resume stored checkpoints in another
order.
"""

from functools import cached_property, partial

import numpy as np

from aiopipe.core.randomness import derive_key, generate_words
from aiopipe.indexing.index_map import IndexFunction, Indices

_MAX_SORTED_BITS = 16
_ROUND_COUNT = 6
_MAX_LOOKUP_TABLE_SIZE = 1 << 14


class Permutation:
    """A bijection on the indices below `length`.

    A short permutation sorts random words, which makes every order equally likely; a Feistel
    network on so few indices would be biased. A long one applies a Feistel network to the high and
    low digits of an index, and repeats that while the result is out of range (cycle walking).
    """

    def __init__(self, key: int, length: int) -> None:
        self._key = key
        self._length = length
        self._low_bit_count = length.bit_length() // 2
        self._high_radix = ((length - 1) >> self._low_bit_count) + 1

    def __call__(self, indices: Indices) -> Indices:
        indices = np.asarray(indices, np.int64)
        if self._length <= 1 << _MAX_SORTED_BITS:
            permuted: Indices = self._sorted_order.take(indices)
            return permuted
        permuted = self._apply_network(indices)
        while (is_out_of_range := permuted >= self._length).any():
            permuted[is_out_of_range] = self._apply_network(permuted[is_out_of_range])
        return permuted

    @cached_property
    def _sorted_order(self) -> Indices:
        # The index in the low bits makes each word unique, so every sort gives the same order.
        indices = np.arange(self._length, dtype=np.uint64)
        words = np.sort(generate_words(self._key, indices) << _MAX_SORTED_BITS | indices)
        return (words & ((1 << _MAX_SORTED_BITS) - 1)).astype(np.int64)

    def _apply_network(self, indices: Indices) -> Indices:
        low_mask = (1 << self._low_bit_count) - 1
        high = indices >> self._low_bit_count
        low = indices & low_mask
        for hash_high, hash_low in self._round_functions:
            low += hash_high(high)
            low &= low_mask
            high += hash_low(low)
            # A negative difference wraps around, so this is `%` at a tenth of the cost.
            unsigned_high = high.view(np.uint64)
            np.minimum(unsigned_high, unsigned_high - self._high_radix, out=unsigned_high)
        high <<= self._low_bit_count
        high |= low
        return high

    @cached_property
    def _round_functions(self) -> list[tuple[IndexFunction, IndexFunction]]:
        low_radix = 1 << self._low_bit_count
        return [
            (
                self._create_round_function(round_index, self._high_radix, low_radix),
                self._create_round_function(round_index + 1, low_radix, self._high_radix),
            )
            for round_index in range(0, _ROUND_COUNT, 2)
        ]

    def _create_round_function(
        self, round_index: int, input_radix: int, output_radix: int
    ) -> IndexFunction:
        """Return a random function from `range(input_radix)` to `range(output_radix)`."""
        key = derive_key(self._key, round_index)

        def hash_digits(digits: Indices) -> Indices:
            return (generate_words(key, digits) % np.uint64(output_radix)).view(np.int64)

        if input_radix > _MAX_LOOKUP_TABLE_SIZE:
            return hash_digits
        return partial(hash_digits(np.arange(input_radix)).take, mode="wrap")
