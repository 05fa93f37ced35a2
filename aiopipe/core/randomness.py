"""Random streams that are the same on every platform and numpy version.

A stream is counter-based: its word at any index is a hash of a 64-bit key and that index, so a
stage saves only its index. The inputs of both hashes are part of the checkpoint format: a change
would resume stored checkpoints into another stream.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiopipe.core.plan import Plan, iter_plans
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import integer, optional

type Words = NDArray[np.uint64]

check_seed = optional(integer)
"""The check of a `seed` argument: any integer, or `None` to draw one for each iterator."""

_MIN_BLOCK_SIZE = 32
_MAX_BLOCK_SIZE = 2048
_timing_dependent_slots: list[re.Pattern[str]] = []
# Zero-dimensional arrays, which numpy converts faster than scalars.
_SHIFTS = [np.array(bits, np.uint64) for bits in (30, 27, 31)]
_FACTORS = [np.array(odd, np.uint64) for odd in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]


def declare_timing_dependent_slots[P: Plan](plan_class: type[P]) -> type[P]:
    """Omit `[slot]` after this operator from stream keys: timing selects an input's slot."""
    _timing_dependent_slots.append(re.compile(rf"(?<=::{re.escape(plan_class.name)})\[\d+]"))
    return plan_class


def derive_key(*parts: int | str) -> int:
    """Return a 64-bit key. Other parts, or the same in another order, give an unrelated key."""
    text = ",".join(ascii(part) if isinstance(part, str) else hex(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big")


def derive_stream_key(plan: Plan, config: StageConfig, *, per_shard: bool = False) -> int:
    """Return the stream key of a plan that declares `randomness`. Operators never share a key.

    Without a seed, the key is derived from the iterator's entropy, which checkpoints store, and
    from the plan's prefix. With `per_shard`, each shard of the input has its own stream.
    """
    randomness = plan.get_properties().randomness
    if randomness is None:
        raise TypeError(f"{plan.method}: get_properties must declare randomness, got None")
    parts: list[int | str]
    if randomness.seed is None:
        consumer = config.prefix
        if original_prefixes := config.context.runtime.original_prefixes:
            prefix = find_original_prefix(original_prefixes, f"{consumer}::{plan.name}")
            consumer = prefix.rpartition("::")[0]
        for slot_pattern in _timing_dependent_slots:
            consumer = slot_pattern.sub("", consumer)
        parts = [*config.base_seed, consumer, plan.name]
    else:
        parts = [randomness.seed]
    epoch = 0 if randomness.reshuffle is False else config.epoch
    shard_indices = _get_shard_indices(plan) if per_shard else []
    return derive_key(plan.name, *parts, epoch, *shard_indices)


def derive_instance_key(plan: Plan, config: StageConfig) -> int:
    """Return a per-shard stream key that also differs between chained operators with one seed."""
    # Stream keys hash the stored name, so only operators with that name can collide.
    upstream_count = sum(step.name == plan.name for step in iter_plans(plan)) - 1
    return derive_key(derive_stream_key(plan, config, per_shard=True), upstream_count)


def find_original_prefix(original_prefixes: dict[str, str], prefix: str) -> str:
    """Look up `prefix`, or else the operator in whose inner dataset it is."""
    owner = prefix
    while owner and owner not in original_prefixes:
        owner = owner.rpartition("[")[0]
    return original_prefixes.get(owner, "") + prefix.removeprefix(owner)


def _get_shard_indices(plan: Plan) -> list[int]:
    """Return the indices of the shards that feed `plan`, or nothing if all are 0."""
    declared = (step.get_properties().shard_index for step in iter_plans(plan))
    indices = [index for index in declared if index is not None]
    return indices if any(indices) else []


def mix64(words: Words) -> Words:
    """Return a bijective hash of each word: the output function of SplitMix64."""
    words = words ^ (words >> _SHIFTS[0])
    words *= _FACTORS[0]
    words ^= words >> _SHIFTS[1]
    words *= _FACTORS[1]
    words ^= words >> _SHIFTS[2]
    return words


def generate_words(key: int, indices: NDArray[np.integer[Any]]) -> Words:
    """Return the uniform 64-bit word of stream `key` at each of `indices`, a non-scalar array."""
    # The key is mixed in twice, or two streams would be permutations of each other.
    word = np.uint64(key)
    spaced = indices.astype(np.uint64, copy=False) * np.uint64(0x9E3779B97F4A7C15)
    return mix64(mix64(spaced ^ word) + word)


def to_unit_floats(words: Words) -> NDArray[np.float64]:
    """Convert words to uniform numbers in [0, 1). Each step is exact, so all platforms agree."""
    return (words >> np.uint64(11)).astype(np.float64) * 2.0**-53


def iter_random_values(
    key: int, start: int, convert: Callable[[Words], NDArray[Any]]
) -> Iterator[Any]:
    """Yield the stream's words from index `start` on, as Python values of `convert`."""

    def iter_blocks(start: int) -> Iterator[list[Any]]:
        size = _MIN_BLOCK_SIZE  # Most streams inside a `flat_map` are short.
        while True:
            indices = np.arange(start, start + size, dtype=np.uint64)
            yield convert(generate_words(key, indices)).tolist()
            start += size
            size = min(2 * size, _MAX_BLOCK_SIZE)

    return chain.from_iterable(iter_blocks(start))
