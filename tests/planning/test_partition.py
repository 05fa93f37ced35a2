"""A pipeline that is partitioned yields each element once, or is rejected."""

import asyncio
import collections
import itertools
import pickle
import random

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.dataset import Dataset
from aiopipe.planning.partition import partition_plan
from tests.support.helpers import make_async, make_failing, to_lists


def create_partitions(dataset, count, entropy=7):
    return [Dataset(partition_plan(dataset._plan, count, index, entropy)) for index in range(count)]


def read_round_robin(streams):
    """Read one element of each stream per round, as a DataLoader reads its workers."""
    rounds = itertools.zip_longest(*streams, fillvalue=...)
    return [to_lists(x) for x in itertools.chain.from_iterable(rounds) if x is not ...]


def create_stream(count):
    """Return a stream that is not indexed."""
    return ap.from_iterable(lambda: iter(range(count)), resume="replay")


def identity(x):
    return x


def write_files(directory, sizes):
    values = itertools.count()
    for index, size in enumerate(sizes):
        lines = [f"{value}\n" for value in itertools.islice(values, size)]
        (directory / f"{index}.jsonl").write_text("".join(lines))
    return str(directory / "*.jsonl")


SAME_STREAM = {
    "range": lambda: ap.range(23),
    "empty": lambda: ap.range(0).repeat(),
    "arrays": lambda: ap.from_arrays(np.arange(23)).shuffle(seed=1).batch(4),
    "rank": lambda: (
        ap.range(47).shuffle(seed=1).shard(2, 1).map(identity).batch(4, True).prefetch()
    ),
    "random_map": lambda: ap.range(23).random_map(lambda x, rng: rng.random(), seed=0).batch(4),
    "batches of batches": lambda: ap.range(47).map(identity).batch(2).batch(3, collate=list),
    "rebatch": lambda: ap.range(23).batch(3).unbatch().batch(4),
    "rebatch, take": lambda: ap.range(23).batch(3).map(identity).unbatch().batch(4).take(5),
    "repeat": lambda: ap.range(7).shuffle(seed=1).map(identity).repeat(5).batch(3),
    "batch, repeat": lambda: ap.range(7).map(identity).batch(3).repeat(3),
    "steps": lambda: ap.range(2).shuffle(seed=1).repeat().map(identity).batch(5).take(11),
    "count": lambda: ap.count().map(identity).batch(3).take(7),
    "zip": lambda: ap.zip(create_stream(23).filter(bool), ap.count()).batch(2),
    "scan": lambda: create_stream(23).scan(0, lambda total, x: (total + x, total)).batch(4),
    "window": lambda: ap.range(23).window(3, 2),
    "unique": lambda: ap.range(23).map(lambda x: x // 2).unique(),
    "filter, take": lambda: ap.range(23).filter(lambda x: x % 3).take(9),
    "stream rank": lambda: create_stream(23).shard(2, 0, even="pad").enumerate().skip(1).batch(4),
    "cache": lambda: ap.range(7).map(identity).cache().repeat(3).batch(2),
}


@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.parametrize("name", SAME_STREAM)
def test_round_robin_over_partitions_equals_the_stream(name, count):
    dataset = SAME_STREAM[name]()
    split = create_partitions(dataset, count)
    assert read_round_robin(part.iterator(epoch=2) for part in split) == to_lists(
        list(dataset.iterator(epoch=2))
    )
    for part in split:
        assert part.cardinality() in (ap.UNKNOWN, len([*iter(part)]))


SAME_ELEMENTS = {
    "files": lambda files: ap.read_jsonl(files).shuffle(5),
    "listed": lambda files: ap.list_files(files).shuffle().interleave(ap.read_jsonl, 2),
    "repeated files": lambda files: ap.read_jsonl(files).repeat(3),
    "repeated list": lambda files: ap.list_files(files).repeat(2).flat_map(ap.read_jsonl),
    "rank of files": lambda files: ap.read_jsonl(files).shard(2, 1),
    "unseeded": lambda _: ap.range(23).shuffle().map(identity, concurrency=2, ordered=False),
    "unseeded, replicated": lambda _: create_stream(23).shuffle(9).enumerate().map(lambda x: x[1]),
    "unseeded inside": lambda _: ap.range(3).flat_map(lambda n: ap.range(9).shuffle()).take(99),
    "filter": lambda _: ap.range(23).filter(lambda x: x % 3).cache(),
    "disk": lambda files: ap.range(23).shuffle().cache(files.replace("*.jsonl", "cache")),
    "errors": lambda _: create_stream(23).map(make_failing(3, 4)).ignore_errors(ValueError),
    "mix": lambda files: ap.mix([ap.read_jsonl(files), ap.range(100, 103)]),
    "merge": lambda _: ap.merge(create_stream(5), ap.range(100, 109)),
    "concatenate": lambda _: ap.range(5).shuffle(3).concatenate(ap.range(5, 14)),
    "unbatch": lambda _: ap.range(23).map(identity).batch(3).unbatch(),
}


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("name", SAME_ELEMENTS)
def test_partitions_yield_each_element_once_and_resume(name, count, tmp_path):
    dataset = SAME_ELEMENTS[name](write_files(tmp_path, [9, 0, 14])).batch(4, collate=list)
    batches = []
    for part, restored in zip(
        create_partitions(dataset, count),
        create_partitions(pickle.loads(pickle.dumps(dataset)), count),
        strict=True,
    ):
        with part.iterator() as iterator:
            batches += itertools.islice(iterator, 2)
            checkpoint = iterator.checkpoint()
        batches += restored.iterator(checkpoint)
    assert sorted(itertools.chain(*batches)) == sorted(itertools.chain(*dataset))
    assert dataset.cardinality() in (ap.UNKNOWN, len(batches))


STEPS = [
    lambda dataset: dataset.map(lambda x: x + 1),
    lambda dataset: dataset.map(identity, concurrency=2).prefetch(2),
    lambda dataset: dataset.filter(lambda x: x % 3),
    lambda dataset: dataset.flat_map(lambda x: [x] * (x % 3)),
    lambda dataset: dataset.batch(3).unbatch(),
    lambda dataset: dataset.shuffle(4, seed=0, reshuffle=True),
    lambda dataset: dataset.repeat(2),
    lambda dataset: dataset.repeat().take(17),
    lambda dataset: dataset.take(7),
    lambda dataset: (
        dataset if "mix(" in repr(dataset) else dataset.skip(2)
    ),  # A later epoch would be rejected.
    lambda dataset: dataset.shard(2, 1, even="pad"),
    lambda dataset: dataset.cache(),
    lambda dataset: dataset.concatenate(ap.range(100, 105)),
    lambda dataset: ap.mix([dataset, create_stream(4)], seed=0),
    lambda dataset: ap.zip(dataset, ap.count()).starmap(lambda x, n: x + 1000 * n),
    lambda dataset: dataset.enumerate().starmap(lambda n, x: x + 1000 * n),
]


@pytest.mark.parametrize("seed", range(150))
def test_random_pipeline_is_partitioned_correctly(seed, tmp_path):
    rng = random.Random(seed)
    files = write_files(tmp_path, [rng.randrange(9) for _ in range(rng.randint(1, 4))])
    dataset = rng.choice(
        [ap.range(rng.randrange(20)).shuffle(seed=0, reshuffle=True), create_stream(11)]
    )
    dataset = rng.choice([dataset, ap.read_jsonl(files)])
    for step in rng.choices(STEPS, k=4):
        dataset = step(dataset)
    dataset = dataset.batch(rng.randint(1, 4), collate=list)
    batches = []
    for part in create_partitions(dataset, rng.randint(2, 5)):
        with part.iterator(epoch=1) as iterator:
            batches += itertools.islice(iterator, 1)
            batches += part.iterator(iterator.checkpoint())
    assert sorted(itertools.chain(*batches)) == sorted(
        itertools.chain(*dataset.iterator(epoch=1))
    ), dataset
    assert dataset.cardinality() in (ap.UNKNOWN, len(batches)), dataset


@pytest.mark.parametrize(
    "build",
    [
        lambda function, files: ap.range(24).map(function).shuffle().batch(2),
        lambda function, files: ap.range(12).map(function).repeat().batch(2).take(12),
        lambda function, files: ap.range(24).map(function).filter(bool).shuffle(4).cache(),
        lambda function, files: ap.read_jsonl(files).map(function).shuffle(4).batch(2).prefetch(),
        lambda function, files: ap.read_jsonl(files).enumerate().map(function),
    ],
)
def test_partitions_do_not_duplicate_work(build, tmp_path):
    calls = []
    for part in create_partitions(
        build(lambda x: calls.append(x) or x, write_files(tmp_path, [8, 8, 8])), 3
    ):
        calls.clear()
        list(iter(part))
        assert len(calls) == 8


def test_partition_opens_only_its_own_files(tmp_path):
    first, _ = create_partitions(ap.read_jsonl(write_files(tmp_path, [2, 2, 2])), 2)
    (tmp_path / "1.jsonl").unlink()
    assert list(first) == [0, 1, 4, 5]


def test_infinite_repeat_weights_files_equally(tmp_path):
    dataset = ap.read_jsonl(write_files(tmp_path, [1, 0, 5])).repeat()
    elements = read_round_robin(
        itertools.islice(part, 24) for part in create_partitions(dataset, 3)
    )
    assert collections.Counter(elements) == dict.fromkeys(range(6), 12)


@pytest.mark.parametrize("seed", [0, None])
def test_partitions_draw_different_numbers(seed):
    dataset = create_stream(12).random_map(lambda x, rng: rng.random(), seed=seed)
    assert len(set(read_round_robin(create_partitions(dataset, 3)))) == 12


def test_error_is_raised_in_one_partition():
    first, second = create_partitions(create_stream(4).map(make_failing(1)).enumerate(), 2)
    assert list(first) == [(0, 0), (2, 2)]
    with pytest.raises(ValueError, match="bad 1"):
        list(second)


def test_partition_rejects_validation_leak():
    with pytest.raises(ValueError, match="reshuffle"):
        create_partitions(create_stream(9).shuffle(4, seed=0).take(5), 2)[0].iterator(epoch=1)


@pytest.mark.parametrize("seed", range(60))
def test_even_shards_have_equal_step_counts_for_any_worker_count(seed, tmp_path):
    rng = random.Random(seed)
    dataset = ap.read_jsonl(write_files(tmp_path, [rng.randrange(20) for _ in range(4)]))
    for step in rng.choices(STEPS, k=2):
        dataset = step(dataset)
    even = rng.choice(["drop", "pad"])
    count = rng.randint(2, 5)
    suffix = rng.choice(
        [identity, STEPS[0], STEPS[5], STEPS[6], lambda dataset: dataset.flat_map(lambda x: "ab")]
    )
    ranks = [suffix(dataset.shard(3, rank, even=even)).batch(3, seed % 2 == 0) for rank in range(3)]
    assert len({len(read_round_robin(create_partitions(rank, count))) for rank in ranks}) == 1, (
        ranks[0]
    )


EXPANSIONS = [
    lambda inner: ap.range(4).flat_map(lambda _: inner),
    lambda inner: ap.range(4).flat_map(make_async(lambda _: inner)),
    lambda inner: ap.range(4).interleave(lambda _: inner, 2, concurrency=2),
    lambda inner: ap.range(4).interleave(lambda _: ap.range(1).flat_map(lambda _: inner), 2),
]


@pytest.mark.parametrize("expand", EXPANSIONS)
def test_inner_datasets_are_validated(expand):
    unordered = expand(ap.range(2).map(identity, concurrency=2, ordered=False))
    for dataset, reason in [
        (expand(ap.range(2).map(identity, rate=100)).ignore_errors(ValueError), "rate limit"),
        (expand(ap.range(2).map(ap.stateful(identity))), "stateful"),
        (unordered.enumerate(), "as they arrive"),
    ]:
        with create_partitions(dataset, 2)[0].iterator() as iterator:
            for _ in range(2):
                with pytest.raises(ValueError, match=f"cannot split.*{reason}"):
                    next(iterator)
    assert sorted(read_round_robin(create_partitions(unordered, 2))) == [0] * 4 + [1] * 4


def test_checkpoint_of_another_partition_is_rejected():
    first, second = create_partitions(ap.range(9), 2)
    for other in (
        second,
        create_partitions(ap.range(9), 3)[0],
        create_partitions(ap.range(9), 2, entropy=8)[0],
    ):
        with pytest.raises(ap.CheckpointError):
            other.iterator(first.iterator().checkpoint())


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        (ap.from_iterable(iter([1]), resume="replay"), "only once"),
        (ap.from_queue(asyncio.Queue()), "only once"),
        (ap.from_iterable(lambda: [1], resume="live"), 'resume="replay"'),
        (ap.range(9).map(ap.stateful(lambda x: x)), "stateful"),
        (ap.range(9).map(identity, rate=ap.RateLimit(5, per=1)), "rate limit"),
        (ap.range(9).throttle(ap.RateLimit(5, per=1)), "rate limit"),
        (ap.range(9).map(identity, concurrency=2, ordered=False).take(3), "as they arrive"),
        (ap.merge(ap.range(2), ap.range(3)).enumerate(), "as they arrive"),
        (ap.range(9).batch(2, max_wait=1).enumerate(), "clock"),
        (ap.range(9).map(identity).ignore_errors(ValueError).enumerate(), "may drop"),
    ],
)
def test_unpartitionable_pipeline_is_rejected_with_reason(dataset, reason):
    with pytest.raises(ValueError, match=f"cannot split.*{reason}"):
        create_partitions(dataset, 2)
    assert create_partitions(dataset, 1)[0]._plan is dataset._plan
