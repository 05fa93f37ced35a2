"""Resuming on another number of ranks."""

import asyncio
import collections
import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiopipe as ap
from aiopipe.testing import Raised, check_resume, outcomes
from tests.support.helpers import (
    collect_outcomes,
    make_async,
    make_failing,
    run_pending_tasks,
    to_lists,
)


def create_shards(count, length=24, even=None):
    return [ap.range(length).shard(count, index, even=even) for index in range(count)]


def save_checkpoints(datasets, read_count, checkpoints=None, **options):
    checkpoints_by_rank = []
    for dataset in datasets:
        with dataset.iterator(checkpoints, **options) as iterator:
            assert len(list(itertools.islice(iterator, read_count))) == read_count
            checkpoints_by_rank.append(iterator.checkpoint())
    return checkpoints_by_rank


def test_four_ranks_reshard_to_three():
    checkpoints_by_rank = save_checkpoints(create_shards(4), 3)
    assert [list(dataset.iterator(checkpoints_by_rank[::-1])) for dataset in create_shards(3)] == [
        [12, 15, 18, 21],
        [13, 16, 19, 22],
        [14, 17, 20, 23],
    ]


def test_assignment_order_is_stable():
    """Stored checkpoints depend on it."""
    old = create_shards(3, 16)
    checkpoints_by_rank = [
        save_checkpoints([dataset], read_count)[0]
        for dataset, read_count in zip(old, (3, 0, 1), strict=True)
    ]
    assert [list(dataset.iterator(checkpoints_by_rank)) for dataset in create_shards(2, 16)] == [
        [1, 5, 8, 10, 12, 14],
        [4, 7, 9, 11, 13, 15],
    ]


def test_same_rank_count_resumes_any_pipeline():
    datasets = [dataset.shuffle(3, seed=0) for dataset in create_shards(3)]
    checkpoints_by_rank = save_checkpoints(datasets, 2)
    assert [list(dataset.iterator(checkpoints_by_rank)) for dataset in datasets] == [
        list(dataset)[2:] for dataset in datasets
    ]


def test_merged_state_dicts_keep_epoch_and_rank_0_user_state():
    shuffled = ap.range(24).shuffle(seed=0)
    state = {}
    for index in range(2):
        with shuffled.shard(2, index).iterator(epoch=5) as iterator:
            next(iterator)
            iterator.user_state["rank"] = index
            state[f"aiopipe_rank_{index}"] = iterator.checkpoint()
    for index in range(3):
        with shuffled.shard(3, index).iterator() as iterator:
            iterator.load_state_dict(state)
            assert iterator.user_state == {"rank": 0}
            assert list(iterator) == list(shuffled.iterator(epoch=5))[2:][index::3]


@pytest.mark.parametrize("source", [ap.count(), ap.range(10**30)], ids=repr)
def test_state_size_is_independent_of_length(source):
    checkpoints_by_rank = save_checkpoints([source.shard(2, index) for index in range(2)], 5)
    with source.shard(3, 1).iterator(checkpoints_by_rank) as iterator:
        assert [next(iterator), next(iterator)] == [11, 14]
        assert len(iterator.checkpoint()) < 1000


async def test_resharding_keeps_finished_calls_and_draws_distinct_numbers():
    calls = []
    checkpoints_by_rank = []
    elements = []

    def build(count):
        draw = make_async(lambda x, rng: calls.append(x) or rng.random())
        return [
            dataset.random_map(draw, concurrency=2).prefetch(2) for dataset in create_shards(count)
        ]

    for dataset in build(2):
        async with dataset.iterator() as iterator:
            elements.append(await anext(iterator))
            await run_pending_tasks(100)
            checkpoints_by_rank.append(iterator.checkpoint())
    assert len(calls) > 6
    for dataset in build(3):
        elements += await collect_outcomes(dataset, checkpoints_by_rank)
    assert sorted(calls) == list(range(24))
    assert len(set(elements)) == 24


async def test_one_rank_resumes_unfinished_calls_of_all_ranks():
    async def wait_forever(x):
        await asyncio.Event().wait()

    for step in (
        lambda dataset, fn: dataset.filter(fn),
        lambda dataset, fn: dataset.batch(2, collate=fn),
    ):
        checkpoints_by_rank = []
        for dataset in create_shards(4):
            async with step(dataset, wait_forever).iterator() as iterator:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(iterator), 1e-3)
                checkpoints_by_rank.append(iterator.checkpoint())
        remainder = await collect_outcomes(
            step(create_shards(1)[0], lambda x: [x]), checkpoints_by_rank
        )
        assert sorted(flatten_values(remainder)) == list(range(24))


def test_shards_of_repeat_load_only_their_elements_and_reshard():
    loaded = []
    unsharded = ap.range(7).map(lambda x: loaded.append(x) or x).shuffle(seed=0).repeat()
    expected = list(itertools.islice(unsharded, 40))
    loaded.clear()
    checkpoints_by_rank = save_checkpoints([unsharded.shard(2, index) for index in range(2)], 5)
    remainders = [
        list(itertools.islice(unsharded.shard(3, i).iterator(checkpoints_by_rank), 10))
        for i in range(3)
    ]
    assert remainders == [expected[10 + index :: 3] for index in range(3)]
    assert sorted(loaded) == sorted(expected)


@pytest.mark.parametrize(
    "select",
    [
        lambda dataset: dataset.skip(8),
        lambda dataset: dataset.shard(4, 3, even="pad"),
        lambda dataset: dataset.shuffle(seed=1),
        lambda dataset: ap.range(-4, 0).concatenate(dataset).shuffle(seed=1).shard(2, 1),
    ],
)
async def test_selection_from_repeated_map_matches_stored_data(select):
    stored = ap.range(7).shuffle(seed=0)
    called = stored.map(make_async(), concurrency=2)
    assert await collect_outcomes(select(called.repeat(3))) == await collect_outcomes(
        select(stored.repeat(3))
    )
    await check_resume(lambda: select(called.repeat(3)))


def flatten_values(values):
    for value in to_lists(values):
        if isinstance(value, list):
            yield from flatten_values(value)
        else:
            yield int(value.message.split()[1]) if isinstance(value, Raised) else value


SOURCES = {
    "range": ap.range,
    "arrays": lambda n: ap.from_arrays(np.arange(n)).shuffle(seed=0),
    "buffers": lambda n: ap.range(n).map(make_async(), concurrency=2).prefetch(2).shuffle(seed=0),
}
EVEN_STEPS = {
    "map": lambda dataset: dataset.map(make_async()),
    "concurrent": lambda dataset: dataset.map(make_async(), concurrency=2),
    "unordered": lambda dataset: dataset.map(make_async(), concurrency=2, ordered=False),
    "random": lambda dataset: dataset.random_map(
        make_async(lambda x, rng: x), seed=0, concurrency=2
    ),
    "prefetch": lambda dataset: dataset.prefetch(2),
    "batch": lambda dataset: dataset.batch(3, collate=make_async(list)),
}
STEPS = {
    **EVEN_STEPS,
    "filter": lambda dataset: dataset.filter(make_async(lambda x: True)),
    "failing": lambda dataset: dataset.map(
        lambda x: make_failing(2, 7, 8)(x) if np.isscalar(x) else x
    ),
}
REPEAT = {"repeat": lambda dataset: dataset.repeat(3)}
GENERATIONS = st.lists(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=1, max_size=5),
    min_size=1,
    max_size=3,
)


async def run_generations(build, generations, last):
    """Return the elements before the last resharding, and those of each rank after it."""
    checkpoints_by_rank = None
    elements = []
    for ranks in generations:
        saved = []
        for index, (read_count, loop_iterations) in enumerate(ranks):
            async with build(len(ranks), index).iterator(checkpoints_by_rank) as iterator:
                elements += await outcomes(iterator, read_count)
                waiting = asyncio.ensure_future(outcomes(iterator, 1))
                await run_pending_tasks(loop_iterations)
                saved.append(iterator.checkpoint())
                if waiting.done():
                    elements += waiting.result()
                waiting.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await waiting
        checkpoints_by_rank = saved
    return elements, [
        await collect_outcomes(build(last, index), checkpoints_by_rank) for index in range(last)
    ]


def create_builder(source, length, steps, even=None):
    def build(count, index):
        dataset = SOURCES[source](length).shard(count, index, even=even)
        for step in steps:
            dataset = dataset.batch(2) if step == "stack" else {**STEPS, **REPEAT}[step](dataset)
        return dataset

    return build


def create_chain_strategy(steps):
    """Up to four steps, perhaps with a `repeat` among them."""
    half = st.lists(st.sampled_from(sorted(steps)), max_size=2)
    return st.builds(lambda a, b, c: a + b + c, half, st.sampled_from([[], ["repeat"]]), half)


LENGTHS = st.integers(0, 12) | st.integers(0, 70)


@settings(max_examples=120, deadline=None)
@given(
    st.sampled_from(sorted(SOURCES)),
    LENGTHS,
    st.booleans(),
    create_chain_strategy(STEPS),
    GENERATIONS,
    st.integers(1, 6),
)
def test_each_element_is_yielded_exactly_once(source, length, stacked, steps, generations, last):
    build = create_builder(source, length, ["stack"] * stacked + steps)
    elements, remainders = asyncio.run(run_generations(build, generations, last))
    passes = 3 if "repeat" in steps else 1
    assert sorted(flatten_values([elements, remainders])) == sorted([*range(length)] * passes)


@settings(max_examples=120, deadline=None)
@given(
    st.sampled_from(["drop", "pad"]),
    LENGTHS,
    create_chain_strategy(EVEN_STEPS),
    GENERATIONS,
    st.integers(1, 6),
)
@pytest.mark.slow
def test_even_shards_stay_even(even, length, steps, generations, last):
    if last == len(generations[-1]):  # With the same count, ranks resume at uneven indices.
        last += 1
    elements, remainders = asyncio.run(
        run_generations(create_builder("range", length, steps, even), generations, last)
    )
    assert len(set(map(len, remainders))) == 1
    counts = collections.Counter(flatten_values([elements, remainders]))
    passes = 3 if "repeat" in steps else 1
    if even == "pad":
        assert all(counts[x] >= passes for x in range(length))
    else:
        assert all(count <= passes for count in counts.values())
        assert length - counts.total() / passes < 15 * 3 ** steps.count("batch")


def test_ranks_in_different_passes_of_infinite_repeat_reshard_each_pass():
    def build(count, index):
        draw = ap.range(6).shard(count, index).random_map(lambda x, rng: (x, rng.random()), seed=0)
        return draw.repeat()

    read_count = [2, 7]  # One is in its first pass, and the other in its third.
    checkpoints_by_rank = [
        save_checkpoints([build(2, index)], count)[0] for index, count in enumerate(read_count)
    ]
    elements = [
        row for index, count in enumerate(read_count) for row in build(2, index).take(count)
    ]
    remainders = [
        list(itertools.islice(build(3, index).iterator(checkpoints_by_rank), 6))
        for index in range(3)
    ]
    assert [[x for x, _ in remainder] for remainder in remainders] == [
        [4, 0, 0, 4, 0, 3],
        [2, 2, 5, 1, 4, 1],
        [4, 3, 2, 5, 2, 5],
    ]
    assert len({number for _, number in itertools.chain(elements, *remainders)}) == 27


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda shard: shard(ap.range(9)).repeat(3).repeat(2), r"repeat\(2\) .* one repeat"),
        (lambda shard: shard(ap.range(9)).shuffle(2), r"shuffle\(2\) .* comes after shard"),
        (lambda shard: shard(ap.range(9)).batch(1, max_wait=1), "without key or max_wait"),
        (
            lambda shard: shard(ap.range(9).filter(bool).map(int)),
            r"filter\(bool\) is read in order; .* use parallel",
        ),
        (lambda shard: shard(ap.range(9).map(int).take(8)), r"take\(8\) is read in order"),
    ],
)
def test_unsupported_pipeline_is_rejected_with_reason(build, reason):
    checkpoints_by_rank = save_checkpoints(
        [build(lambda dataset, i=i: dataset.shard(2, i)) for i in range(2)], 1
    )
    with pytest.raises(ap.CheckpointError, match=reason):
        build(lambda dataset: dataset.shard(3, 0)).iterator(checkpoints_by_rank)


def test_checkpoints_not_from_each_rank_of_one_run_are_rejected():
    checkpoints_by_rank = save_checkpoints(create_shards(3), 1)
    dataset = create_shards(2)[0]
    other_run = save_checkpoints(create_shards(3), 1, save_checkpoints(create_shards(4), 1))
    for invalid_checkpoints, reason in [
        ([], "0 of the 0"),
        (
            checkpoints_by_rank[:2],
            r"one from each of the old shards, got shard\(3, 0\), shard\(3, 1\)",
        ),
        ([*checkpoints_by_rank[:2], checkpoints_by_rank[0]], "one from each"),
        ([*checkpoints_by_rank, save_checkpoints(create_shards(4), 1)[3]], "one from each"),
        (
            [*checkpoints_by_rank[:2], save_checkpoints(create_shards(3), 1, epoch=1)[2]],
            "epoch .* 0 on rank 0 and 1 on",
        ),
        ([*checkpoints_by_rank[:2], other_run[2]], "not of one run"),
        (save_checkpoints(create_shards(3, 25), 1), "stop was 25"),
        (save_checkpoints(create_shards(3, even="pad"), 1), "even was 'pad'"),
        (save_checkpoints([dataset, dataset], 1), "2 of the 2"),
        (checkpoints_by_rank[0], "count was 3"),
    ]:
        with pytest.raises(ap.CheckpointError, match=reason):
            dataset.iterator(invalid_checkpoints)
    with pytest.raises(TypeError, match="a list of bytes"):
        dataset.iterator([checkpoints_by_rank[0], None])
