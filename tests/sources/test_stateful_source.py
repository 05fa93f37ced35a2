"""Re-iterable sources with `state_dict`, for each behavior at the start of an epoch."""

import asyncio

import pytest

import aiopipe as ap
from aiopipe.testing import check_closing, check_resume
from tests.support.helpers import save_checkpoint_after

LENGTH = 3


class ContinuingSource:
    length = 8

    def __init__(self):
        self.position = self.epoch = 0
        self.loaded = None

    def __iter__(self):
        self.begin()
        while self.position < self.length:
            self.position += 1
            yield 10 * self.epoch + self.position
        self.end()

    def begin(self):
        pass

    def end(self):
        pass

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state, loaded=state)


class RestartingSource(ContinuingSource):
    length = LENGTH

    def begin(self):
        if not self.loaded:
            self.position = 0
        self.loaded = None


class EpochCountingSource(RestartingSource):
    def begin(self):
        self.epoch += not self.loaded
        super().begin()


class RewindingSource(ContinuingSource):
    length = LENGTH

    def end(self):
        self.position = 0
        self.epoch = self.epoch + 1


class DeferredStateSource(RestartingSource):
    def begin(self):
        self.position = self.loaded["position"] if self.loaded else 0
        self.loaded = None

    def load_state_dict(self, state):
        self.loaded = state


class StickyStateSource(DeferredStateSource):
    def begin(self):
        self.position = self.loaded["position"] if self.loaded else 0


class LatestEpochSource:
    """Its epochs are independent, but its state is that of the latest one."""

    loaded = None

    def __iter__(self):
        self.latest = position = self.loaded or {"position": 0}
        self.loaded = None
        while position["position"] < 5:
            position["position"] += 1
            yield position["position"]

    def state_dict(self):
        return self.latest

    def load_state_dict(self, state):
        self.loaded = state


class AsyncSource:
    def __init__(self, source):
        self.source = source
        self.state_dict = source.state_dict
        self.load_state_dict = source.load_state_dict

    async def __aiter__(self):
        await asyncio.sleep(0)
        for element in self.source:
            await asyncio.sleep(0)
            yield element


def identity(source):
    return source


@pytest.mark.parametrize("wrap_source", [identity, AsyncSource])
@pytest.mark.parametrize(
    "source_class",
    [ContinuingSource, RestartingSource, EpochCountingSource, RewindingSource, DeferredStateSource],
)
@pytest.mark.parametrize(
    "passes",
    [
        lambda dataset: dataset.repeat(3),
        lambda dataset: dataset.take(1).repeat(3),
        lambda dataset: dataset.take(2).repeat(5),
        lambda dataset: dataset.take(LENGTH).repeat(3),
        lambda dataset: dataset.concatenate(ap.range(2)).repeat(3),
        lambda dataset: dataset.take(2).concatenate(ap.range(2)).concatenate(dataset),
    ],
    ids=["whole", "one", "two", "to the last", "with a gap", "cut, then whole"],
)
async def test_epochs_after_restore_match_uninterrupted_run(source_class, wrap_source, passes):
    await check_resume(lambda: passes(ap.from_iterable(wrap_source(source_class()))))
    await check_closing(lambda: passes(ap.from_iterable(wrap_source(source_class()))))


@pytest.mark.parametrize(
    ("wrap_source", "count"), [(identity, 1), (identity, LENGTH), (AsyncSource, 1)]
)
async def test_source_that_would_skip_elements_in_later_epochs_is_rejected(wrap_source, count):
    def build():
        return ap.from_iterable(wrap_source(StickyStateSource())).repeat(2).ignore_errors()

    with pytest.raises(ap.CheckpointError, match="for one pass only"):
        [x async for x in build().iterator(await save_checkpoint_after(build(), count))]


@pytest.mark.parametrize("source_class", [ContinuingSource, EpochCountingSource])
def test_iterator_restores_to_epoch_boundary(source_class):
    iterator = ap.from_iterable(source_class()).take(2).repeat(5).iterator()
    next(iterator), next(iterator)
    state = iterator.state_dict()
    remaining = list(iterator)
    iterator.load_state_dict(state)
    assert list(iterator) == remaining


@pytest.mark.parametrize("wrap_source", [identity, AsyncSource])
async def test_concurrent_epochs_are_replayed_or_rejected(wrap_source):
    def build(resume="replay"):
        source = wrap_source(LatestEpochSource())
        one, other = (ap.from_iterable(source, resume=resume, read_ahead=0) for _ in "ab")
        return ap.zip(one, other.skip(1))

    await check_resume(build)
    async with build(None).iterator() as iterator:
        assert [await anext(iterator), await anext(iterator)] == [(1, 2), (2, 3)]
        with pytest.raises(ap.ExternalStateError, match="another pass has read it"):
            iterator.checkpoint()
        assert await anext(iterator) == (3, 4)


def test_second_reader_invalidates_only_epoch_in_progress():
    dataset = ap.from_iterable(LatestEpochSource())
    other_iterator = dataset.iterator()
    iterator = dataset.iterator()
    assert [next(other_iterator), next(iterator), next(iterator)] == [1, 1, 2]
    blob = iterator.checkpoint()
    with pytest.raises(ap.ExternalStateError, match="another pass"):
        other_iterator.checkpoint()
    assert list(dataset.iterator(blob)) == [3, 4, 5]


async def test_source_may_have_no_state_before_iteration():
    await check_resume(lambda: ap.from_iterable(LatestEpochSource()).repeat(2))


async def test_empty_source_is_not_reported_as_skipping():
    class Empty(DeferredStateSource):
        length = 0

        def state_dict(self):
            return {**super().state_dict(), "is_waiting": bool(self.loaded)}

    await check_resume(lambda: ap.from_iterable(Empty()).concatenate(ap.range(1)).repeat(4))


async def test_state_dict_with_required_arguments_is_not_called():
    class Streaming(RestartingSource):
        def state_dict(self, num_samples):
            raise AssertionError

    await check_resume(lambda: ap.from_iterable(Streaming(), resume="replay").repeat(2))


class Rotated:
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return ({"id": (self.start + index) % 4} for index in range(4))


@pytest.mark.parametrize("restores", [0, 1])
async def test_replay_in_different_order_is_rejected(restores):
    def build(source):
        return ap.from_iterable(source, resume="replay").ignore_errors()

    blob = await save_checkpoint_after(build(Rotated(0)), 2)
    for _ in range(restores):
        blob = build(Rotated(1)).iterator(blob).checkpoint()
    assert list(build(Rotated(0)).iterator(blob)) == [{"id": 2}, {"id": 3}]
    with pytest.raises(ap.CheckpointError, match="verify=False"):
        list(build(lambda: iter(Rotated(1))).iterator(blob))
    iterator = build(Rotated(1)).iterator(blob)
    for _ in range(2):
        with pytest.raises(ap.CheckpointError, match="first 2 elements differ"):
            next(iterator)
