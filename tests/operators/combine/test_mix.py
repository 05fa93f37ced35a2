import collections
import itertools

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.testing import Raised, outcomes
from tests.support.helpers import collect_outcomes, make_async, save_checkpoint_after

EMPTY = ap.range(0)


def create_tagged_datasets(*lengths):
    return [ap.range(n).map(lambda x, tag=tag: (tag, x)) for tag, n in enumerate(lengths)]


def count_shares(elements):
    counts = collections.Counter(tag for tag, _ in elements)
    return [counts[tag] / len(elements) for tag in sorted(counts)]


def test_mix_follows_its_weights():
    ds = ap.mix(create_tagged_datasets(10**6, 10**6, 10**6), np.array([6, 3, 1]), seed=0).take(
        20_000
    )
    assert count_shares(list(ds)) == pytest.approx([0.6, 0.3, 0.1], abs=0.012)


def test_mix_redraws_without_bias_after_input_ends():
    firsts = [
        next(iter(ap.mix(create_tagged_datasets(0, 1, 1), [2, 1, 1], seed=seed)))
        for seed in range(600)
    ]
    assert count_shares(firsts) == pytest.approx([0.5, 0.5], abs=0.07)


@pytest.mark.parametrize("weights", [(1, 9, 1), (0, 1, 1), (1, 0, 0)])
async def test_weights_may_change_at_a_restore(weights):
    async with ap.mix(create_tagged_datasets(30, 30, 30), [3, 1, 0], seed=0).iterator() as iterator:
        before = await outcomes(iterator, 20)
        blob = iterator.checkpoint()
    after = await collect_outcomes(
        ap.mix(create_tagged_datasets(30, 30, 30), weights, seed=0), blob
    )
    for tag, weight in enumerate(weights):
        whole = [x for t, x in before + after if t == tag]
        assert whole == (list(range(30)) if weight else [x for t, x in before if t == tag])


async def test_mix_preserves_position_of_input_with_zero_weight():
    seen = []
    blob = None
    for weights in ([1, 1], [1, 0], [0, 1]):
        async with ap.mix(create_tagged_datasets(9, 9), weights, seed=0).iterator(blob) as iterator:
            seen += await outcomes(iterator, None if blob else 8)
            blob = iterator.checkpoint()
    assert sorted(seen) == list(itertools.product(range(2), range(9)))


async def test_empty_inputs_end_cleanly():
    assert (
        await collect_outcomes(ap.mix([]))
        == await collect_outcomes(ap.mix([EMPTY, EMPTY]).repeat())
        == []
    )
    assert await collect_outcomes(ap.mix([EMPTY, ap.range(3), EMPTY])) == [0, 1, 2]
    assert await collect_outcomes(ap.mix([ap.count(), EMPTY], [0, 1])) == []
    assert (
        await collect_outcomes(ap.choose([], ap.count()))
        == await collect_outcomes(ap.choose([ap.count()], EMPTY))
        == []
    )
    assert (
        await collect_outcomes(ap.choose([EMPTY], ap.range(1).repeat(), stop_on_empty=False)) == []
    )


FILTERED_TO_EMPTY = ap.range(3).map(make_async()).filter(lambda _: False)


@pytest.mark.parametrize("empty", [EMPTY, FILTERED_TO_EMPTY], ids=["known", "found out"])
async def test_empty_inputs_end_cleanly_in_any_combination(empty):
    endings = [
        empty.repeat(),
        empty.shuffle(5).repeat(),
        ap.zip(ap.count(), empty).repeat(),
        ap.zip(empty.repeat(), ap.count()),
        ap.mix([empty.repeat(2), empty]).repeat(),
        empty.interleave(lambda _: ap.count(), 2).repeat(),
        ap.range(3).interleave(lambda _: empty.repeat(), 2).repeat(),
        ap.range(3).interleave(lambda _: empty, 2, concurrency=2).repeat(),
    ]
    for ds in endings:
        assert await collect_outcomes(ds) == list(ds) == [], ds


def test_cardinalities():
    three = ap.range(3)
    endless = ap.count()
    unknown = ap.range(3).filter(bool)
    assert ap.mix([three, three, endless], [1, 1, 0]).cardinality() == 6
    assert ap.mix([unknown, endless]).cardinality() is ap.INFINITE
    assert ap.mix([unknown, three]).cardinality() is ap.UNKNOWN
    assert ap.mix([three, endless], stop_on_empty=True).cardinality() is ap.UNKNOWN
    assert ap.mix([endless, endless], stop_on_empty=True).cardinality() is ap.INFINITE
    assert ap.choose([endless] * 3, three).cardinality() == 3
    assert ap.choose([endless, three], three).cardinality() is ap.UNKNOWN


async def test_mix_limits_calls_to_demand():
    calls = []
    source = ap.count().map(make_async(calls.append), concurrency=8)
    await ap.mix([source], seed=0).take(3).collect()
    assert calls == [0, 1, 2]


async def test_choose_raises_element_error_for_invalid_index():
    results = await collect_outcomes(
        ap.choose([ap.count()], ap.from_iterable([0, 1, -1, "0", np.int8(0)]))
    )
    assert results == [
        0,
        Raised("ValueError", "choose: selector must give 0 to 0, got 1"),
        Raised("ValueError", "choose: selector must give 0 to 0, got -1"),
        Raised("TypeError", "choose: each element of selector must be an integer, got '0'"),
        1,
    ]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ap.mix(EMPTY), TypeError, "mix: datasets must be a list"),
        (lambda: ap.mix([[1]]), TypeError, r"datasets\[0\] must be a Dataset"),
        (lambda: ap.mix([EMPTY], [1, 2]), ValueError, "each of the 1 datasets, got 2"),
        (lambda: ap.mix([EMPTY], [-1]), ValueError, r"weights\[0\] must be finite and at least 0"),
        (lambda: ap.mix([EMPTY], [np.nan]), ValueError, "got nan"),
        (lambda: ap.mix([EMPTY], [0]), ValueError, "sum above 0"),
        (lambda: ap.mix([EMPTY], seed=0.5), TypeError, "mix: seed must be an integer"),
        (lambda: ap.choose([EMPTY], [0]), TypeError, "choose: selector must be a Dataset"),
        (lambda: EMPTY.unique("id"), TypeError, "unique: key must be a function"),
        (lambda: EMPTY.random_map(max, seed="1"), TypeError, "random_map: seed must be an integer"),
        (lambda: EMPTY.cache(""), ValueError, "cache: path must be the path of a local directory"),
        (lambda: EMPTY.cache("s3://bucket/a"), ValueError, "local directory"),
        (lambda: EMPTY.cache(True), TypeError, "cache: path must be"),
    ],
)
def test_wrong_arguments_fail_at_build_time(build, error, message):
    with pytest.raises(error, match=message):
        build()


async def test_checkpoint_of_different_inputs_is_rejected():
    blob = await save_checkpoint_after(ap.mix(create_tagged_datasets(3, 3), seed=0), 2)
    with pytest.raises(ap.CheckpointError, match=r"Mix\[1\]"):
        ap.mix(create_tagged_datasets(3, 4), seed=0).iterator(blob)


def create_empty_stream():
    return ap.range(3).filter(lambda _: False)


EMPTY_INFINITE_INPUTS = {
    "empty shard": ap.range(1).shard(2, 1).repeat(),
    "empty stream": create_empty_stream().repeat(),
    "after operators": create_empty_stream().repeat().shuffle(4, seed=0).map(abs).batch(2),
    "zip": ap.zip(ap.count(), create_empty_stream().repeat()),
}


@pytest.mark.parametrize("empty", EMPTY_INFINITE_INPUTS.values(), ids=EMPTY_INFINITE_INPUTS)
@pytest.mark.parametrize("stop_on_empty", [False, True])
def test_empty_infinite_input_is_a_fatal_error(empty, stop_on_empty):
    def create_mix(weights):
        return ap.mix([ap.count(), empty], weights, seed=0, stop_on_empty=stop_on_empty)

    with create_mix([1, 0]).ignore_errors().iterator() as iterator:
        assert next(iterator) == 0
        checkpoint = iterator.checkpoint()
    for start in (None, checkpoint):
        with create_mix([1, 1e9]).ignore_errors().iterator(start) as iterator:
            for _ in range(2):
                with pytest.raises(ValueError, match=r"datasets\[1\] has weight.*no element"):
                    next(iterator)


@pytest.mark.parametrize(
    "empty",
    [ap.range(0), ap.range(0).repeat(2), ap.count().take(0), ap.count().take_while(bool)],
    ids=repr,
)
def test_empty_finite_input_is_allowed(empty):
    assert list(ap.mix([empty, ap.range(3)], seed=0)) == [0, 1, 2]


def test_repeated_input_may_end_after_it_has_yielded():
    pages = [[], [1]]
    draining = ap.range(1).flat_map(lambda _: pages.pop()).repeat()
    dataset = ap.mix([draining], seed=0)
    with dataset.iterator() as iterator:
        assert next(iterator) == 1
        checkpoint = iterator.checkpoint()
    assert list(dataset.iterator(checkpoint)) == []
