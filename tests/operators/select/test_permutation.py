"""Full shuffles of indexed datasets."""

import collections
import itertools
import tracemalloc

import numpy as np
import pytest

import aiopipe as ap
from tests.support.helpers import (
    collect_outcomes,
    save_checkpoint_after,
    to_lists,
)


def make_streamed(dataset):
    return dataset.filter(lambda x: True)


def collect_array(dataset):
    return np.concatenate(list(dataset.batch(50_000)))


def compute_chi_squared(counts):
    expected = np.mean(counts)
    return ((np.asarray(counts) - expected) ** 2 / expected).sum()


PINNED_STREAMS = {
    "short": (lambda: ap.range(10).shuffle(seed=7), [[2, 9, 3, 7], [6, 0, 4, 9]]),
    "longest that is sorted": (
        lambda: ap.range(2**16).shuffle(seed=7),
        [[23263, 39913, 43994, 30026], [12694, 1591, 28652, 2668]],
    ),
    "shortest through the network": (
        lambda: ap.range(2**16 + 1).shuffle(seed=-7),
        [[3507, 16982, 50007, 21705], [18769, 13442, 45300, 58696]],
    ),
    "huge": (
        lambda: ap.range(10**11).shuffle(seed=2**70),
        [
            [35305544381, 23823497064, 77590695718, 7399249812],
            [52880076226, 7607584733, 96161384260, 95210443446],
        ],
    ),
    "split": (lambda: ap.range(20).split([0.5, 0.5], seed=7)[1], [[5, 2, 1, 17], [5, 2, 1, 17]]),
    "split of a stream": (
        lambda: make_streamed(ap.range(20)).split([0.5, 0.5], seed=7)[1],
        [[1, 2, 3, 5], [1, 2, 3, 5]],
    ),
}


@pytest.mark.parametrize("name", PINNED_STREAMS)
def test_seeded_streams_equal_pinned_values(name):
    """Stored checkpoints, and results that people have published, depend on these."""
    build_dataset, by_epoch = PINNED_STREAMS[name]
    assert [
        list(itertools.islice(build_dataset().iterator(epoch=e), 4)) for e in range(2)
    ] == by_epoch


@pytest.mark.parametrize("length", [1, 2, 3, 1000, 2**16, 2**16 + 1, 100_003, 2**17, 300_000])
def test_shuffle_is_a_permutation(length):
    assert np.array_equal(
        np.sort(collect_array(ap.range(length).shuffle(seed=0))), np.arange(length)
    )


def test_short_shuffle_is_uniform_over_orders():
    counts = collections.Counter(ap.range(4).shuffle(seed=0).repeat(2400).batch(4, collate=tuple))
    assert len(counts) == 24
    assert (
        compute_chi_squared(list(counts.values())) < 49.7
    )  # At p = 0.001, as are the bounds below.


@pytest.mark.parametrize("length", [2**16 + 1, 10**6, 10**11])
def test_long_shuffle_is_independent_of_index_and_adjacent_elements(length):
    order = collect_array(ap.range(length).shuffle(seed=0).take(60_000))
    high = order * 10 // length
    low = order % 10
    radix = 1 << length.bit_length() // 2
    pairs = [(high[::2], high[1::2]), (low[::2], low[1::2]), (np.arange(len(order)) % 10, low)]
    if radix < 1000:  # Indices that differ in only the network's high digit.
        pairs.append((order[:-radix] % 8, order[radix:] % 8))
    for first, second in pairs:
        assert compute_chi_squared(np.unique(first * 10 + second, return_counts=True)[1]) < 148.2


def test_long_shuffle_has_uniform_first_element():
    first_elements = ap.range(10**11).shuffle(seed=0, reshuffle=True).take(1).repeat(200)
    assert (
        compute_chi_squared(np.bincount([x // 10**10 for x in first_elements], minlength=10)) < 27.9
    )


async def test_huge_shuffle_uses_constant_memory_and_saves_only_its_position():
    dataset = ap.range(10**11).shuffle(seed=0).skip(10**10)
    tracemalloc.start()
    try:
        checkpoint = await save_checkpoint_after(dataset, 5)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()
    assert len(checkpoint) < 1000
    assert next(dataset.iterator(checkpoint)) == await dataset.skip(5).first()


def test_each_seed_and_epoch_pair_has_a_distinct_order():
    cases = itertools.product(range(3), repeat=2)
    assert len({tuple(ap.range(30).shuffle(seed=s).iterator(epoch=e)) for s, e in cases}) == 9


@pytest.mark.parametrize("seed", [3, None])
async def test_each_epoch_has_a_distinct_order_and_resumes_exactly(seed):
    dataset = ap.range(30).shuffle(seed=seed).repeat(3)
    for position in (0, 29, 30, 45, 90):
        with dataset.iterator() as iterator:
            before = list(itertools.islice(iterator, position))
            checkpoint = iterator.checkpoint()
            remaining = list(iterator)
        assert await collect_outcomes(dataset, checkpoint) == remaining
        assert len({tuple(order) for order in np.reshape(before + remaining, (3, 30))}) == 3
    assert (list(dataset) == list(dataset)) is (seed is not None)


@pytest.mark.parametrize("length", [10, 9000])
def test_selection_from_repeated_shuffle_preserves_each_epoch_order(length):
    dataset = ap.from_arrays(np.arange(length)).shuffle(seed=0).repeat(3)
    all_elements = to_lists(list(dataset))
    assert np.concatenate(list(dataset.skip(2).shard(2, 1).batch(7))).tolist() == all_elements[3::2]
    order = collect_array(ap.range(3 * length).shuffle(seed=1))
    assert collect_array(dataset.shuffle(seed=1)).tolist() == [
        all_elements[index] for index in order
    ]


async def test_shuffle_of_concatenation_spans_several_index_chunks():
    parts = [ap.range(3), ap.range(3, 20_000), ap.range(20_000, 20_002)]
    first, second, third = (part.map(abs).enumerate(next(iter(part))) for part in parts)
    dataset = first.concatenate(second).concatenate(third).shuffle(seed=0)
    expected = [(x, x) for x in ap.range(20_002).shuffle(seed=0)]
    assert list(dataset) == expected
    assert list(dataset.iterator(await save_checkpoint_after(dataset, 9000))) == expected[9000:]


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (ap.range(9).filter(bool).map(abs), r"filter\(bool\) is read in order"),
        (ap.range(9).map(abs, concurrency=2, ordered=False), "is read in order"),
        (ap.count(), "got INFINITE"),
        (ap.range(2**63), r"at most 2\*\*62"),
    ],
    ids=repr,
)
def test_full_shuffle_error_explains_why_a_buffer_is_required(dataset, reason):
    with pytest.raises(ValueError, match=f"{reason}.*pass a buffer_size"):
        dataset.shuffle()


@pytest.mark.parametrize("buffer_size", [None, 50])
def test_ranks_shuffle_their_shards_independently(buffer_size):
    """Otherwise adjacent rows would share a global batch in every epoch."""
    ranks = [ap.range(400).shard(4, rank).shuffle(buffer_size, seed=0) for rank in range(4)]
    assert len({tuple(x // 4 for x in rank) for rank in ranks}) == 4
