"""Tests of `aiopipe.training.Loader` on one rank. The integration tests cover frameworks."""

import itertools

import pytest

import aiopipe as ap
from aiopipe.training import Loader

DATASET = ap.range(8).shuffle(seed=0).prefetch(2)


def read_epoch(epoch):
    return list(DATASET.iterator(epoch=epoch))


@pytest.mark.parametrize("batch_count", [0, 3, 8])
def test_resumes_the_saved_epoch(batch_count):
    loader = Loader(DATASET)
    loader.set_epoch(4)
    batches = list(itertools.islice(loader, batch_count))
    loader.close()
    restored = Loader(DATASET)
    restored.load_state_dict(loader.state_dict())
    restored.set_epoch(4)
    assert [*batches, *restored] == read_epoch(4)
    assert list(restored) == read_epoch(5)


def test_new_pass_is_the_next_epoch_and_invalidates_the_old_one():
    loader = Loader(DATASET)
    old_pass = iter(loader)
    next(old_pass)
    assert list(loader) == read_epoch(1)
    with pytest.raises(RuntimeError, match="this pass was replaced"):
        next(old_pass)


def test_one_rank_resumes_the_state_of_two():
    def make_loader(rank, world_size):
        return Loader(ap.range(8).parallel(0, rank=rank, world_size=world_size))

    states = []
    for rank in range(2):
        loader = make_loader(rank, 2)
        next(iter(loader))
        states += loader.state_dict()["ranks"]
    loader = make_loader(0, 1)
    loader.load_state_dict({"ranks": states})
    assert sorted(loader) == list(range(2, 8))
    with pytest.raises(ap.CheckpointError, match="only some of them had finished an epoch"):
        loader.load_state_dict({"ranks": [states[0], {"epoch": 1}]})
