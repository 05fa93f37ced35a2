"""Tests of `parallel` that need no worker process: order, ranks, elastic resume and errors."""

import asyncio
import itertools
import threading

import numpy as np
import pytest

import aiopipe as ap
from aiopipe import testing
from tests.support.helpers import make_async, make_failing


def build_packed():
    corpora = [ap.range(0, 30).shuffle(seed=0), ap.range(30, 50).shuffle(4, seed=1)]
    return ap.mix(corpora, seed=0).map(lambda x: [x + 1] * (x % 3 + 1)).pack(4).batch(2)


PIPELINES = {
    "indexed": lambda: ap.range(48).shuffle(seed=0).map(lambda x: 2 * x).batch(2),
    "buffered": lambda: ap.range(50).filter(lambda x: x % 5).shuffle(4, seed=0).batch(2),
    "replicated": lambda: ap.range(48).scan(0, lambda total, x: (total + x, total + x)),
    "concurrent": lambda: ap.range(48).map(make_async(), concurrency=3),
    "packed": build_packed,
}


def read_ranks(build, world_size, checkpoints=None, step_count=None):
    """Return the elements of all ranks as text, and each rank's checkpoint after them."""
    elements = []
    new_checkpoints = []
    for rank in range(world_size):
        with build(rank, world_size).iterator(checkpoints) as iterator:
            elements += map(repr, itertools.islice(iterator, step_count))
            new_checkpoints.append(iterator.checkpoint())
    return elements, new_checkpoints


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("sizes", [(2, 3, 1), (1, 6, 4)], ids=str)
def test_elastic_resume_yields_each_element_once(name, sizes):
    def build(rank, world_size):
        partitions = 6 if world_size == sizes[0] else None  # Later runs use the checkpoint's.
        return PIPELINES[name]().parallel(
            0, partitions=partitions, rank=rank, world_size=world_size
        )

    expected, _ = read_ranks(build, sizes[0])
    first, checkpoints = read_ranks(build, sizes[0], step_count=2)
    second, checkpoints = read_ranks(build, sizes[1], checkpoints, step_count=1)
    rest, _ = read_ranks(build, sizes[2], checkpoints)
    assert rest
    assert sorted(first + second + rest) == sorted(expected)


@pytest.mark.parametrize("thread", [False, True])
def test_elastic_resume_moves_later_buffers_and_evens_out_steps(thread, caplog):
    def build(rank, world_size):
        rows = ap.range(36).parallel(0, partitions=6, rank=rank, world_size=world_size)
        return rows.map(str).prefetch(3, thread=thread)

    first, checkpoints = read_ranks(build, 2, step_count=3)
    rest = [list(map(repr, build(rank, 3).iterator(checkpoints))) for rank in range(3)]
    assert sorted(itertools.chain(first, *rest)) == sorted(repr(str(x)) for x in range(36))
    assert list(map(len, rest)) == [10, 10, 10]
    assert not caplog.records


def test_elastic_resume_within_a_pass_of_repeat():
    def build(rank, world_size):
        return ap.range(12).parallel(0, partitions=6, rank=rank, world_size=world_size).repeat(3)

    first, checkpoints = read_ranks(build, 2, step_count=9)
    rest, _ = read_ranks(build, 3, checkpoints)
    assert sorted(map(int, first + rest)) == sorted([*range(12)] * 3)


def build_range(rank, world_size, partitions=4):
    return ap.range(12).parallel(0, partitions=partitions, rank=rank, world_size=world_size)


def test_load_state_dict_resumes_unequal_ranks_with_warning(caplog):
    first, checkpoints = read_ranks(build_range, 2, step_count=2)
    state = {f"aiopipe_rank_{rank}": blob for rank, blob in enumerate(checkpoints)}
    rest = []
    for rank in range(3):
        iterator = build_range(rank, 3).iterator()
        iterator.load_state_dict(state)
        rest.append(list(iterator))
    assert rest == [[4, 7, 8, 11], [5, 9], [6, 10]]
    assert sorted(first) == ["0", "1", "2", "3"]
    assert "unequal numbers of elements, [4, 2, 2]" in caplog.text


def test_mismatched_checkpoints_are_rejected():
    _, checkpoints = read_ranks(build_range, 2, step_count=1)
    with pytest.raises(ap.CheckpointError, match="at most the checkpoint's 4 partitions"):
        build_range(0, 5, None).iterator(checkpoints)
    with pytest.raises(ap.CheckpointError, match="one from each of the old shards"):
        build_range(0, 3).iterator(checkpoints[:1])
    with pytest.raises(ap.CheckpointError, match="partitions was 4 when it was saved, and is 6"):
        build_range(0, 3, 6).iterator(checkpoints)
    _, others = read_ranks(lambda *rank: build_range(*rank, 6), 2, step_count=1)
    with pytest.raises(ap.CheckpointError, match=r"not of one run: they have \[4, 6\]"):
        build_range(0, 3, None).iterator([checkpoints[0], others[1]])


def test_prefetch_may_be_added_and_removed_on_either_side():
    rows = ap.range(20).shuffle(seed=0).map(str)
    variants = [
        rows.parallel(0, partitions=2),
        rows.prefetch(2).parallel(0, partitions=2),
        rows.parallel(0, partitions=2).prefetch(2),
    ]
    for old, new in itertools.permutations(variants, 2):
        with old.iterator() as iterator:
            first = next(iterator)
            blob = iterator.checkpoint()
        assert [first, *new.iterator(blob)] == list(rows)


def test_ranks_interleave_to_the_sequential_order():
    batches = ap.range(24).shuffle(seed=0).batch(2)
    ranks = [batches.parallel(0, partitions=6, rank=rank, world_size=3) for rank in range(3)]
    assert list(map(len, ranks)) == [4, 4, 4]
    steps = zip(*(rank.iterator(epoch=1) for rank in ranks), strict=True)
    np.testing.assert_equal([*itertools.chain(*steps)], list(batches.iterator(epoch=1)))


@pytest.mark.parametrize(
    ("partitions", "remedy"),
    [(None, r"take\(9\) before parallel"), (4, "make partitions=4 a multiple")],
)
def test_unequal_step_counts_raise_on_every_rank(partitions, remedy):
    for rank in range(3):
        with pytest.raises(ValueError, match=f"equal numbers of steps.*{remedy}"):
            list(ap.range(10).parallel(0, partitions=partitions, rank=rank, world_size=3))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ap.from_iterable(iter([1])), "from_iterable.* only once; use a sequence"),
        (lambda: ap.range(4).map(str, rate=5), "map.* rate limit.*apply it to the workers' output"),
        (lambda: ap.range(4).parallel(0), "parallel.* is partitioned already; use one"),
        (lambda: ap.range(4).shuffle(), "shuffle.* has no seed.*give shuffle a seed"),
        (
            lambda: ap.merge(ap.range(4), ap.range(4)).enumerate(),
            "merge.*put merge after enumerate",
        ),
    ],
)
def test_unpartitionable_pipeline_raises_when_built(build, message):
    source = build()
    with pytest.raises(ValueError, match=message):
        source.parallel(2, world_size=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": -1}, "workers must be at least 0"),
        ({"workers": 1, "rank": 2, "world_size": 2}, r"rank must be below world_size \(2\)"),
        ({"workers": 1, "partitions": 1, "world_size": 2}, r"at least world_size \(2\), got 1"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        ap.range(4).parallel(**options)


def test_building_lists_no_files(tmp_path):
    lines = ap.read_lines(tmp_path / "*.txt").parallel(0, partitions=2)
    (tmp_path / "a.txt").write_text("a\nb\n")
    (tmp_path / "b.txt").write_text("c\n")
    assert list(lines) == ["a", "c", "b"]


def test_no_workers_uses_the_calling_thread_and_reads_nothing_ahead():
    threads = []
    rows = ap.count().map(lambda _: threads.append(threading.current_thread()))
    with rows.parallel(0, partitions=3).iterator() as iterator:
        next(iterator)
    assert threads == [threading.current_thread()]


def test_cache_is_filled_once():
    calls = []
    rows = ap.range(6).map(lambda x: calls.append(x) or x).cache().parallel(0, partitions=2)
    assert list(rows) == list(rows) == [*range(6)]
    assert len(calls) == 6


@pytest.mark.parametrize("check", ["check_resume", "check_cancellation", "check_closing"])
async def test_guarantees_hold_over_background_stages(check):
    rows = ap.range(7).map(make_async(make_failing(0, 3)), concurrency=2).prefetch(2)
    tasks = asyncio.all_tasks()
    await getattr(testing, check)(lambda: rows.parallel(0, partitions=2))
    assert asyncio.all_tasks() == tasks
