"""Tests of `random_map(seed_globals=True)` that need no torch."""

import random
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiopipe as ap


def draw_values(element, generator):
    return random.random(), np.random.random(), np.random.normal(), generator.random()


async def draw_async(element, generator):
    return random.random()


def make_dataset(seed=0, **options):
    return ap.range(6).random_map(draw_values, seed=seed, seed_globals=True, **options)


def test_values_depend_only_on_seed_epoch_and_index():
    expected = list(make_dataset())
    assert list(make_dataset().skip(4)) == expected[4:]
    assert list(make_dataset(executor="process", concurrency=1)) == expected
    rows = [*expected, *make_dataset(seed=1), *make_dataset().iterator(epoch=1)]
    assert len({value for row in rows for value in row}) == 4 * 18


def test_restores_the_callers_generators():
    def draw_between_elements(dataset):
        random.seed(1)
        np.random.seed(1)
        return [(random.random(), np.random.normal()) for _ in dataset]

    assert draw_between_elements(make_dataset()) == draw_between_elements(range(6))


@pytest.mark.parametrize(
    "options",
    [
        {"executor": "thread"},
        {"executor": ThreadPoolExecutor()},
        {"concurrency": 2},
        {"timeout": 1},
    ],
)
def test_rejects_threads(options):
    with pytest.raises(ValueError, match=rf"seed_globals=True .* {next(iter(options))}="):
        make_dataset(**options)


def test_rejects_async_function():
    with pytest.raises(ValueError, match="an async function"):
        ap.range(1).random_map(draw_async, seed_globals=True)


def test_background_thread_is_a_fatal_error():
    with pytest.raises(ValueError, match="must run on the main thread"):
        list(make_dataset().ignore_errors().prefetch(2))


def test_rejects_import_of_torch_during_the_call(monkeypatch):
    def import_torch(element, generator):
        monkeypatch.setitem(sys.modules, "torch", types.ModuleType("torch"))

    monkeypatch.delitem(sys.modules, "torch", raising=False)
    with pytest.raises(RuntimeError, match="could not seed torch"):
        list(ap.range(1).random_map(import_torch, seed_globals=True))


def test_checkpoint_records_the_option():
    checkpoint = ap.range(6).random_map(draw_values, seed=0).iterator().checkpoint()
    with pytest.raises(ap.CheckpointError, match="seed_globals"):
        make_dataset().iterator(checkpoint)
