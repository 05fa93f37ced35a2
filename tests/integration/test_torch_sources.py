"""The datasets and loaders of PyTorch and torchdata as sources."""

import pandas
import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import aiopipe as ap
from aiopipe.testing import check_resume
from tests.support.helpers import save_checkpoint_after

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def test_map_style_dataset_is_shuffled_sharded_and_resharded():
    rows = TensorDataset(torch.arange(12), torch.ones(12, 2))
    data = ap.from_iterable(ConcatDataset([Subset(rows, range(5)), Subset(rows, range(5, 12))]))
    seen = []
    blobs = []
    for index in range(3):
        with data.shuffle(seed=0).shard(3, index).batch(2).iterator() as iterator:
            seen += next(iterator)[0].tolist()
            blobs.append(iterator.checkpoint())
    for index in range(2):
        for labels, _ in data.shuffle(seed=0).shard(2, index).batch(2).iterator(blobs):
            seen += labels.tolist()
    assert sorted(seen) == list(range(12)) != seen


async def test_different_subset_is_rejected():
    blob = await save_checkpoint_after(ap.from_iterable(Subset(range(6), [4, 0, 2])), 1)
    assert list(ap.from_iterable(Subset(range(6), [4, 0, 2])).iterator(blob)) == [0, 2]
    with pytest.raises(ap.CheckpointError, match="content"):
        list(ap.from_iterable(Subset(range(6), [1, 3, 4])).iterator(blob))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nodes.Loader(nodes.IterableWrapper(range(3))),
        lambda: StatefulDataLoader(range(5), 2),
    ],
)
async def test_loader_saved_at_last_element_yields_no_extra_epoch(make):
    await check_resume(lambda: ap.from_iterable(make()).repeat(2))


async def test_loader_that_resumes_by_skipping_is_replayed():
    class Stateless(IterableDataset):
        def __iter__(self):
            return iter(range(7))

    def build(resume="replay"):
        return ap.from_iterable(StatefulDataLoader(Stateless(), 2), resume=resume)

    await check_resume(build)
    with pytest.raises(ap.ExternalStateError, match="torchdata miscounts"):
        await save_checkpoint_after(build(None), 1)


async def test_edit_of_tensor_source_is_rejected():
    values = torch.zeros(5000, dtype=torch.bfloat16)
    blob = await save_checkpoint_after(ap.from_iterable(values), 1)
    values[101] = 1
    with pytest.raises(ap.CheckpointError, match="checksum of its content"):
        ap.from_iterable(values).iterator(blob)


@pytest.mark.parametrize(
    "create_element",
    [
        torch.tensor,
        lambda value: torch.tensor([[value, 2.0]], requires_grad=True)[:, 0],
        lambda value: torch.tensor([value, 0.0]).to_sparse(),
        lambda value: torch.tensor([value * 1j]).conj(),
        lambda value: torch.full((300, 400), value),
        lambda value: pandas.DataFrame({"x": [value], "name": ["a"]}),
        lambda value: pandas.Series({"x": value, "name": "a"}),
    ],
)
def test_replay_of_tensors_and_frames_is_verified(create_element):
    def build(value):
        return ap.from_iterable(lambda: map(create_element, [value, 9.0]), resume="replay")

    with build(1.0).iterator() as iterator:
        next(iterator)
        blob = iterator.checkpoint()
    assert len(list(build(1.0).iterator(blob))) == 1
    with pytest.raises(ap.CheckpointError, match="first 1 elements differ"):
        list(build(2.0).iterator(blob))
