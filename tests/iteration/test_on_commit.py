"""Tests of `resumable(on_commit=)`."""

import asyncio

import pytest

import aiopipe as ap


class Consumer:
    """An async iterator whose state is the offset of its next message."""

    def __init__(self, message_count):
        self.offset = 0
        self.message_count = message_count

    def __aiter__(self):
        return self

    async def __anext__(self):
        await asyncio.sleep(0)
        if self.offset == self.message_count:
            raise StopAsyncIteration
        self.offset += 1
        return self.offset - 1

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"]


@pytest.mark.parametrize("stop_element", range(6))
async def test_acknowledged_messages_are_exactly_those_that_a_rerun_does_not_read(
    tmp_path, stop_element
):
    path = tmp_path / "job"
    offsets = []

    async def acknowledge(commit):
        await asyncio.sleep(0)
        assert commit.checkpoint == path.read_bytes()
        offsets.append(commit.source_states[0]["offset"])

    dataset = ap.from_iterable(Consumer(9)).prefetch(3)
    async with dataset.resumable(path, every=0, on_commit=acknowledge) as iterator:
        async for element in iterator:
            if element == stop_element:
                break
    last_offset = offsets[-1]
    offsets.clear()
    consumer = Consumer(9)
    dataset = ap.from_iterable(consumer).prefetch(3)
    async with dataset.resumable(path, on_commit=acknowledge) as iterator:
        assert offsets == [last_offset]
        assert [element async for element in iterator] == list(range(stop_element, 9))
    assert offsets[-1] == 9


def test_commit_has_one_state_per_source_and_the_user_state(tmp_path):
    commits = []
    pages = ap.unfold(0, lambda cursor: (cursor + 2, [cursor, cursor + 1]))
    dataset = ap.zip(pages, ap.range(3), ap.from_iterable(lambda: iter("abc"), resume="replay"))
    with dataset.resumable(tmp_path / "job", every=0, on_commit=commits.append) as iterator:
        for number, _, _ in iterator:
            iterator.user_state["latest"] = number
    assert [commit.source_states for commit in commits[:3]] == [[None, None], [2, None], [2, None]]
    assert [commit.user_state for commit in commits[:3]] == [{}, {"latest": 0}, {"latest": 1}]


@pytest.mark.parametrize(
    ("close_source", "expected_offset", "has_ended"),
    [
        (lambda ds: ds.take(3), 3, False),
        (lambda ds: ds.take_while(lambda x: x < 3), 4, False),
        (lambda ds: ap.zip(ds, ap.range(3)), 3, False),
        (lambda ds: ds.prefetch(2).shuffle(20, seed=0), 9, True),
        (lambda ds: ds.concatenate(ap.range(3)), 9, True),
        (lambda ds: ds.repeat(1), 9, True),
    ],
    ids=["take", "take_while", "zip", "shuffle", "concatenate", "repeat"],
)
async def test_closed_source_keeps_its_final_state(
    tmp_path, close_source, expected_offset, has_ended
):
    for stop_element in (20, 30):  # The second run restores the state, and saves it again.
        commits = []
        dataset = close_source(ap.from_iterable(Consumer(9))).concatenate(ap.count())
        job = dataset.resumable(tmp_path / "job", every=0, on_commit=commits.append)
        async with job as iterator:
            async for element in iterator:
                if element == stop_element:
                    break
        assert commits[-1].source_states == [{"offset": expected_offset}]
        assert commits[-1].sources_ended == [has_ended]


@pytest.mark.parametrize("shuffles", [False, True])
def test_finished_unfold_has_ended(tmp_path, shuffles):
    commits = []
    pages = ap.unfold(0, lambda cursor: (None if cursor else 2, [cursor, cursor + 1]))
    dataset = pages.shuffle(2, seed=0) if shuffles else pages
    with dataset.resumable(tmp_path / "job", every=0, on_commit=commits.append) as iterator:
        assert sorted(iterator) == [0, 1, 2, 3]
    assert [commits[0].sources_ended, commits[-1].sources_ended] == [[False], [True]]


def test_discarded_elements_are_not_acknowledged(tmp_path):
    commits = []
    pages = ap.unfold(0, lambda cursor: (cursor + 5, range(cursor, cursor + 5)))
    dataset = pages.take_while(lambda x: x < 2)
    with dataset.resumable(tmp_path / "job", every=60, on_commit=commits.append) as iterator:
        assert list(iterator) == [0, 1]
    assert commits[-1].source_states == [None]


async def test_callback_error_is_raised_after_the_checkpoint_is_stored(tmp_path):
    def acknowledge(commit):
        if commit.user_state:
            raise ConnectionError("lost")

    with pytest.raises(ConnectionError, match="lost"):
        async with ap.range(3).resumable(tmp_path / "job", every=0, on_commit=acknowledge) as it:
            async for element in it:
                it.user_state["latest"] = element
    async with ap.range(3).resumable(tmp_path / "job") as iterator:
        assert [element async for element in iterator] == [1, 2]


def test_invalid_callback_is_rejected(tmp_path):
    with pytest.raises(TypeError, match="on_commit must be a function"):
        ap.range(3).resumable(tmp_path / "job", on_commit=1)
    with pytest.raises(TypeError, match="on_commit must be a sync function"):
        ap.range(3).resumable(tmp_path / "job", on_commit=asyncio.sleep).__enter__()
