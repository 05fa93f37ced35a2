"""Random streams: the shuffle buffer, `random_map`, and the values that pin them."""

import collections
import itertools

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.core import randomness
from aiopipe.testing import Raised, outcomes
from tests.support.helpers import collect_outcomes, make_async, make_failing, save_checkpoint_after


def draw_raw_word(x, rng):
    return rng.bit_generator.random_raw()


def test_mix64_matches_splitmix64():
    # The first outputs of SplitMix64 from the seed 0.
    states = np.array([0x9E3779B97F4A7C15, 0x3C6EF372FE94F82A], np.uint64)
    assert randomness.mix64(states).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


PINNED = {
    "shuffle": (
        lambda: ap.range(10).shuffle(4, seed=7),
        [[2, 1, 5, 6, 3, 0, 7, 9, 8, 4], [0, 2, 5, 4, 7, 3, 1, 8, 9, 6]],
    ),
    "shuffle at a large index": (
        lambda: ap.count().shuffle(100, seed=-(2**70)).skip(9000).take(3),
        [[9094, 9082, 9001]],
    ),
    "mix": (
        lambda: ap.mix([ap.count(), ap.count(50)], [0.7, 0.3], seed=7).take(10),
        [[0, 1, 2, 50, 3, 4, 51, 5, 52, 53], [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]],
    ),
    "random_map": (
        lambda: ap.range(2).random_map(draw_raw_word, seed=7),
        [[13274563217982925566, 12289080124748496639], [8226236856479023323, 3251899167376793949]],
    ),
}


@pytest.mark.parametrize("name", PINNED)
def test_seeded_streams_are_stable(name):
    """Stored checkpoints, and results that people have published, depend on these."""
    build, by_epoch = PINNED[name]
    assert [list(build().iterator(epoch=epoch)) for epoch in range(len(by_epoch))] == by_epoch


RANDOM = {
    "shuffle": lambda seed: ap.range(30).shuffle(10, seed=seed),
    "mix": lambda seed: ap.mix([ap.range(10 * n, 10 * n + 10) for n in range(3)], seed=seed),
    "random_map": lambda seed: ap.range(30).random_map(draw_raw_word, seed=seed),
}
each_operator = pytest.mark.parametrize("build", RANDOM.values(), ids=RANDOM)


@each_operator
def test_each_seed_and_epoch_pair_has_a_distinct_stream(build):
    streams = {tuple(build(s).iterator(epoch=e)) for s, e in itertools.product(range(3), repeat=2)}
    assert len(streams) == 9


@each_operator
def test_repeat_pass_is_an_epoch(build):
    assert list(build(1).repeat(2)) == [*build(1), *build(1).iterator(epoch=1)]


@each_operator
def test_unseeded_stream_differs_per_iterator_and_use(build):
    dataset = build(None)
    assert list(dataset) != list(dataset)
    for twice in (
        dataset.concatenate(dataset),
        ap.range(2).flat_map(lambda _: dataset),
        dataset.repeat(2),
    ):
        elements = list(twice)
        assert elements[:30] != elements[30:]


@each_operator
@pytest.mark.parametrize("seed", [3, None])
async def test_restore_near_epoch_boundary_continues_the_stream(build, seed):
    for position in (0, 29, 30, 31, 45, 60, 90):
        async with build(seed).repeat(3).iterator() as iterator:
            await outcomes(iterator, position)
            checkpoint = iterator.checkpoint()
            assert await collect_outcomes(build(seed).repeat(3), checkpoint) == await outcomes(
                iterator
            )


def test_shuffle_buffer_restores_at_any_position():
    expected = list(ap.range(200).shuffle(50, seed=1))
    assert sorted(expected) == list(range(200)) != expected
    with ap.range(200).shuffle(50, seed=1).iterator() as iterator:
        for position in range(201):
            restored = ap.range(200).shuffle(50, seed=1).iterator(iterator.checkpoint())
            assert list(restored) == expected[position:]
            next(iterator, None)


@pytest.mark.parametrize("size", [4, 100])
def test_full_shuffle_buffer_is_uniform(size):
    dataset = ap.range(4).shuffle(size, seed=0).repeat(2400).batch(4, collate=tuple)
    counts = collections.Counter(dataset)
    assert len(counts) == 24
    assert sum((n - 100) ** 2 / 100 for n in counts.values()) < 49.7  # Chi-squared at p = 0.001.


def test_shuffle_buffer_advances_an_element_by_less_than_its_size():
    assert max(x - index for index, x in enumerate(ap.range(500).shuffle(8, seed=0))) == 7
    assert list(ap.range(9).shuffle(1)) == list(range(9))


async def test_shuffle_buffer_reads_only_demanded_elements():
    calls = []
    await (
        ap.count().map(make_async(calls.append), concurrency=8).shuffle(5, seed=0).take(2).collect()
    )
    assert calls == list(range(6))


def test_reshuffle_false_repeats_one_order():
    elements = list(ap.range(30).shuffle(10, reshuffle=False).repeat(2))
    assert elements[:30] == elements[30:] != list(range(30))


@pytest.mark.parametrize(
    "options",
    [{"concurrency": 3}, {"executor": "thread"}, {"concurrency": 2, "executor": "process"}],
    ids=str,
)
@pytest.mark.slow
async def test_random_map_is_independent_of_executor(options):
    def fn(x, rng):
        return rng.random()

    inline = await ap.range(20).random_map(fn, seed=5).repeat(2).collect()
    assert len(set(inline)) == 40
    assert await ap.range(20).random_map(fn, seed=5, **options).repeat(2).collect() == inline


async def test_retry_starts_from_the_same_generator():
    drawn = []

    async def fail_once(x, rng):
        drawn.append(rng.random())
        if len(drawn) == 1:
            raise ConnectionError
        return drawn[-1]

    assert await ap.range(1).random_map(fail_once, retry=2).collect() * 2 == drawn


def test_selection_after_random_map_keeps_drawn_values():
    calls = []
    dataset = ap.range(40).random_map(lambda x, rng: calls.append(x) or (x, rng.random()), seed=2)
    expected = list(dataset)
    calls.clear()
    assert list(dataset.skip(37)) == expected[37:]
    assert calls == [37, 38, 39]
    assert list(dataset.shard(3, 1).skip(2)) == expected[1::3][2:]
    assert sorted(dataset.shuffle(seed=0)) == expected
    assert sorted(ap.range(0).concatenate(dataset).concatenate(dataset).shuffle(seed=0)) == sorted(
        expected * 2
    )


async def test_failed_input_keeps_its_index():
    expected = list(ap.range(5).random_map(draw_raw_word, seed=2))
    dataset = ap.range(5).map(make_failing(1)).random_map(draw_raw_word, seed=2)
    assert await collect_outcomes(dataset) == [
        expected[0],
        Raised("ValueError", "bad 1"),
        *expected[2:],
    ]
    assert await collect_outcomes(dataset, await save_checkpoint_after(dataset, 2)) == expected[2:]


def test_two_random_maps_with_one_seed_draw_different_numbers():
    dataset = (
        ap.range(5)
        .random_map(draw_raw_word, seed=0)
        .random_map(lambda x, rng: x == draw_raw_word(x, rng), seed=0)
    )
    assert not any(dataset)


@pytest.mark.parametrize("source", [ap.range(12), ap.range(12).filter(lambda _: True)], ids=repr)
def test_shards_draw_distinct_numbers(source):
    drawn = {
        x for rank in range(3) for x in source.shard(3, rank).random_map(draw_raw_word, seed=0)
    }
    assert len(drawn) == 12
