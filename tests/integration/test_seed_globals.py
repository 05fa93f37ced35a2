"""Tests of `random_map(seed_globals=True)` with torchvision's transforms."""

import torch
from torchvision.transforms import v2

import aiopipe as ap
from aiopipe.torch import prefetch_to_device

IMAGE = torch.arange(3 * 16 * 16).reshape(3, 16, 16) / 768
TRANSFORM = v2.Compose([v2.RandomResizedCrop(4), v2.RandomHorizontalFlip(), v2.ColorJitter(0.5)])


def augment_image(index, generator):
    return tuple(TRANSFORM(IMAGE).flatten().tolist())


def test_transforms_are_reproducible_and_leave_the_generator_unchanged():
    dataset = ap.range(8).random_map(augment_image, seed=0, seed_globals=True)
    state = torch.get_rng_state()
    expected = list(dataset)
    assert torch.equal(torch.get_rng_state(), state)
    assert len({*expected, *dataset.iterator(epoch=1)}) == 16
    torch.manual_seed(1)
    with dataset.iterator() as iterator:
        next(iterator)
        assert list(dataset.iterator(iterator.checkpoint())) == expected[1:]


def test_parallel_worker_yields_the_same_values():
    dataset = ap.range(8).random_map(augment_image, seed=0, seed_globals=True)
    expected = list(dataset.parallel(0, partitions=2))
    assert len(set(expected)) == 8
    assert list(prefetch_to_device(dataset.parallel(1, partitions=2), "cpu")) == expected
