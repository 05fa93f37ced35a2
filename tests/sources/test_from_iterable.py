import asyncio
import io

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.testing import Raised, check_resume, outcomes
from tests.support.helpers import (
    collect_outcomes,
    make_failing,
    run_pending_tasks,
    save_checkpoint_after,
)


def create_recording_source(read_values, count=10_000, page=None):
    """An async generator function that records what is read, and waits before each page."""

    async def numbers():
        for x in range(count):
            if page and x % page == 0:
                await asyncio.sleep(0)
            read_values.append(x)
            yield x

    return numbers


@pytest.mark.parametrize(
    "make",
    [lambda: iter([1, 2]), lambda: (x for x in [1, 2]), lambda: create_recording_source([], 2)()],
)
async def test_second_pass_over_exhausted_iterator_raises(make):
    ds = ap.from_iterable(make())
    assert len(await ds.collect()) == 2
    with pytest.raises(RuntimeError, match="only once, and is exhausted"):
        await ds.collect()
    with pytest.raises(RuntimeError, match="exhausted"):
        await ap.from_iterable(make()).repeat(2).collect()


@pytest.mark.parametrize("read_ahead", [None, 100])
async def test_partly_read_iterator_continues_from_its_position(read_ahead):
    ds = ap.from_iterable(create_recording_source([], 6)(), read_ahead=read_ahead)
    async with ds.iterator() as iterator:
        assert await outcomes(iterator, 2) == [0, 1]
    assert await ds.collect() == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("transform", "expected_read_count"),
    [
        (lambda ds: ds, 1),
        (lambda ds: ds.batch(5), 5),
        (lambda ds: ds.filter(lambda x: x % 2).batch(3), 6),
        (lambda ds: ds.take(3).batch(5), 3),
        (lambda ds: ds.skip(2).window(3, 1), 5),
        (lambda ds: ds.flat_map(lambda x: [x] * 4).batch(5), 2),
        (lambda ds: ds.prefetch(4), 5),
    ],
)
async def test_one_shot_async_iterator_is_read_only_on_demand(transform, expected_read_count):
    read_values = []
    async with transform(
        ap.from_iterable(create_recording_source(read_values)())
    ).iterator() as iterator:
        await anext(iterator)
        await run_pending_tasks()
        assert len(read_values) == expected_read_count


@pytest.mark.parametrize(
    ("page", "read_ahead", "max_read_count"),
    [(None, None, 1024), (10, None, 11), (1, None, 2), (None, 0, 1), (None, 7, 7)],
)
async def test_source_that_can_be_reopened_is_at_most_one_fetch_ahead(
    page, read_ahead, max_read_count
):
    read_values = []
    async with ap.from_iterable(
        create_recording_source(read_values, page=page), read_ahead=read_ahead
    ).iterator() as iterator:
        await anext(iterator)
        await run_pending_tasks()
        assert len(read_values) <= max_read_count


async def test_reading_ahead_is_bounded_in_bytes():
    created = []
    block = np.zeros(10 << 20, np.uint8)

    async def blocks():
        while True:
            created.append(1)
            yield block

    async with ap.from_iterable(blocks).iterator() as iterator:
        await anext(iterator)
        await run_pending_tasks()
    assert len(created) == 1


async def test_live_source_restores_buffer_and_continues_from_current_position():
    feed = iter(range(8))

    async def live():
        for x in feed:
            yield x

    ds = ap.from_iterable(live, resume="live", read_ahead=4)
    async with ds.iterator() as iterator:
        first = await anext(iterator)
        blob = iterator.checkpoint()
    missed = next(feed)
    assert [first, *await collect_outcomes(ds, blob)] == [x for x in range(8) if x != missed]


async def test_replay_rejects_shortened_source():
    blob = await save_checkpoint_after(ap.from_iterable(iter(range(9)), resume="replay"), 5)
    async with ap.from_iterable(iter(range(3)), resume="replay").iterator(blob) as iterator:
        for _ in range(2):
            with pytest.raises(ap.CheckpointError, match="now ends after 3"):
                await anext(iterator)


async def test_replay_counts_elements_already_read_from_one_shot_iterator():
    ds = ap.from_iterable(iter(range(6)), resume="replay")
    blob = await save_checkpoint_after(ds, 2)
    assert await collect_outcomes(ds, blob) == [2, 3, 4, 5]
    with pytest.raises(ap.CheckpointError, match="already given 6"):
        ds.iterator(blob)


def test_only_owned_streams_are_closed():
    owned = io.StringIO("a\nb\n")
    borrowed = io.StringIO("a\nb\n")
    assert list(ap.from_iterable(lambda: owned).take(1)) == list(ap.from_iterable(borrowed).take(1))
    assert (owned.closed, borrowed.closed) == (True, False)


async def test_close_error_loses_no_element():
    def numbers():
        try:
            yield from range(5)
        finally:
            raise OSError("cannot close")

    assert await collect_outcomes(ap.from_iterable(numbers).take(2)) == [
        0,
        1,
        Raised("OSError", "cannot close"),
    ]


async def test_indexed_source_seeks_and_an_item_that_fails_is_one_error():
    class Table:
        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            read_values.append(index)
            return make_failing(3)(index)

    read_values = []
    ds = ap.from_iterable(Table()).take(4)
    assert await collect_outcomes(ds, await save_checkpoint_after(ds, 2)) == [
        2,
        Raised("ValueError", "bad 3"),
        4,
    ]
    assert read_values == [0, 1, 2, 3, 4]


def test_class_that_overrides_only_iter_is_iterated():
    class Base:
        def __getitem__(self, index):
            raise NotImplementedError

    class Stream(Base):
        def __len__(self):
            return 2

        def __iter__(self):
            return iter("ab")

    assert list(ap.from_iterable(Stream())) == ["a", "b"]


async def test_mutated_rows_do_not_invalidate_checkpoint():
    def build():
        return ap.from_iterable([{"x": x} for x in range(4)]).map(lambda row: row.pop("x"))

    assert await collect_outcomes(build(), await save_checkpoint_after(build(), 2)) == [2, 3]


async def test_cancellation_never_reaches_a_source():
    arrived = asyncio.Event()

    async def idle():
        await arrived.wait()
        yield "late"

    async with ap.from_iterable(idle()).iterator() as iterator:
        for _ in range(3):
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0):
                    await anext(iterator)
        arrived.set()
        assert await outcomes(iterator) == ["late"]


class StatefulCounter:
    def __init__(self, count=0):
        self.count = count

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_iterator_state_is_captured_before_first_element():
    blob = ap.from_iterable(StatefulCounter(3)).iterator().checkpoint()
    assert next(ap.from_iterable(StatefulCounter()).iterator(blob)) == 4


async def count_async():
    for x in range(9):
        yield x


@pytest.mark.parametrize(
    "source",
    [
        lambda: ap.from_iterable(StatefulCounter()),
        lambda: ap.from_iterable(iter(range(9)), resume="replay"),
        lambda: ap.from_iterable(count_async(), resume="replay"),
    ],
)
@pytest.mark.parametrize(
    "passes",
    [
        lambda ds: ds.take(2).repeat(3),
        lambda ds: ds.take(2).concatenate(ap.range(2)).concatenate(ds.take(2)),
    ],
)
async def test_one_shot_iterator_preserves_position_between_passes(source, passes):
    await check_resume(lambda: passes(source()))


def test_between_passes_a_one_shot_iterator_still_needs_resume():
    iterator = ap.from_iterable(iter(range(9))).take(1).repeat().iterator()
    next(iterator)
    with pytest.raises(ap.ExternalStateError, match="resume="):
        iterator.checkpoint()


@pytest.mark.parametrize(("saved", "other"), [({1: "a"}, {1: "b"}), ({1, 2}, {3, 4})])
def test_list_checksum_covers_sets_and_non_string_keys(saved, other):
    blob = ap.from_iterable([saved]).iterator().checkpoint()
    assert list(ap.from_iterable([saved.copy()]).iterator(blob)) == [saved]
    with pytest.raises(ap.CheckpointError, match="content"):
        ap.from_iterable([other]).iterator(blob)
