"""The datasets of Grain as sources."""

import sys

import pytest

import aiopipe as ap
from aiopipe.testing import check_resume

if sys.version_info >= (3, 15):
    pytest.skip("Grain has no build for Python 3.15", allow_module_level=True)

import grain


async def test_map_dataset_is_indexed():
    dataset = ap.from_iterable(grain.MapDataset.range(6).shuffle(seed=0).map(str))
    assert len(dataset) == 6
    await check_resume(lambda: dataset.shuffle(seed=0))


async def test_filtered_positions_are_not_elements():
    odd_numbers = grain.MapDataset.range(6).filter(lambda number: number % 2).map(str)
    assert list(ap.from_iterable(odd_numbers)) == ["1", "3", "5"]
    await check_resume(lambda: ap.from_iterable(odd_numbers, resume="replay"))


def test_unused_positions_of_flat_map_are_not_elements():
    class RepeatNumber(grain.experimental.FlatMapTransform):
        max_fan_out = 3

        def flat_map(self, number):
            return [number] * number

    source = grain.experimental.FlatMapMapDataset(grain.MapDataset.range(3), RepeatNumber())
    assert list(ap.from_iterable(source)) == [1, 2, 2]


async def test_iter_dataset_is_replayed():
    source = grain.MapDataset.range(5).to_iter_dataset()
    await check_resume(lambda: ap.from_iterable(source, resume="replay"))
