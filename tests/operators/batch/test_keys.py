"""`batch` and `window` with `key`."""

import random

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.testing import Raised, check_resume
from tests.support.helpers import (
    collect_outcomes,
    make_failing,
    save_checkpoint_after,
    to_lists,
)


def get_parity(x):
    return x % 2


@pytest.mark.parametrize("seed", range(40))
def test_each_key_is_grouped_independently(seed):
    randint = random.Random(seed).randint
    items = [(randint(0, 3), index) for index in range(randint(0, 40))]
    size = randint(1, 4)
    shift = randint(1, 6)
    stride = randint(1, 3)
    drop = randint(0, 1) == 1
    for group in (
        lambda dataset, key: dataset.window(size, shift, stride, drop, collate=list, key=key),
        lambda dataset, key: dataset.batch(size, drop, collate=list, key=key),
    ):
        groups = list(group(ap.from_iterable(items), lambda item: item[0]))
        for key in range(4):
            single_key = ap.from_iterable([item for item in items if item[0] == key])
            assert [g for g in groups if g[0][0] == key] == list(group(single_key, None))


each_keyed_method = pytest.mark.parametrize("method", ["batch", "window"])


@each_keyed_method
async def test_input_or_key_error_drops_one_element(method):
    def key(x):
        return [] if x == 3 else get_parity(make_failing(2)(x))

    dataset = getattr(ap.range(6).map(make_failing(1)), method)(2, key=key, collate=list)
    assert await collect_outcomes(dataset) == [
        Raised("ValueError", "bad 1"),
        Raised("ValueError", "bad 2"),
        Raised("TypeError", "cannot use 'list' as a dict key (unhashable type: 'list')"),
        [0, 4],
        [5],
    ]


@each_keyed_method
async def test_nan_values_are_one_key(method):
    def build_dataset():
        return getattr(ap.range(4), method)(3, key=lambda x: ("a", float("nan")), collate=list)

    assert list(build_dataset()) == [[0, 1, 2], [3]]
    await check_resume(build_dataset)


@each_keyed_method
def test_tensor_is_rejected_as_key(method):
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match=r"key cannot be a Tensor.*item\(\)"):
        list(getattr(ap.range(4), method)(2, key=torch.tensor))


@each_keyed_method
async def test_key_without_buffered_elements_is_removed(method):
    dataset = getattr(ap.count(), method)(2, key=lambda x: x // 2)
    assert (
        len(await save_checkpoint_after(dataset, 500))
        < len(await save_checkpoint_after(dataset, 1)) + 20
    )


def test_numpy_scalar_is_accepted_as_key():
    dataset = ap.from_arrays(np.arange(4)).batch(2, key=lambda x: x % 2)
    assert to_lists(list(dataset)) == [[0, 2], [1, 3]]
