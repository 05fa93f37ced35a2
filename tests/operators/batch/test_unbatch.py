"""`unbatch`, alone and before `batch`."""

import collections
import random

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.testing import check_resume
from tests.support.helpers import (
    collect_outcomes,
    save_checkpoint_after,
    to_lists,
)

Point = collections.namedtuple("Point", "x y")


def test_unbatch_inverts_batch():
    rows = [
        {"x": np.full(2, i, "int8"), "p": Point(np.float32(i), str(i)), "l": [i], "none": ()}
        for i in range(5)
    ]
    restored = list(ap.from_iterable(rows).batch(2).unbatch())
    assert repr(restored) == repr(rows)


LEAF_FACTORIES = [
    lambda n: np.arange(n),
    lambda n: np.arange(n, dtype=">i4"),
    lambda n: np.arange(n) + 2**60 + 1,
    lambda n: np.arange(n) / 2,
    lambda n: np.arange(2 * n, dtype="int8").reshape(2, n).T,
    lambda n: np.ma.array(np.arange(n), mask=np.arange(n) % 2),
    lambda n: np.arange(n).astype(str),
    lambda n: list(map(str, range(n))),
    lambda n: list(range(n)),
    lambda n: ap.Window(range(n)),
    lambda n: (np.arange(n), ()),
    lambda n: Point(np.arange(n), [b""] * n),
    lambda n: None,
]


@pytest.mark.parametrize("seed", range(60))
async def test_batch_after_unbatch_equals_the_row_path(seed):
    rng = random.Random(seed)
    factories = rng.sample(LEAF_FACTORIES, rng.choice([1, 2]))
    batches = [{"x": rng.choice(factories)(rng.randrange(7))} for _ in range(8)]
    rows = ap.from_iterable(batches).unbatch()
    options = (rng.randint(1, 5), seed % 2 == 0)
    assert repr(await collect_outcomes(rows.batch(*options))) == repr(
        await collect_outcomes(rows.filter(lambda row: True).batch(*options))
    )
    await check_resume(lambda: rows.batch(*options))


def test_batch_after_unbatch_shares_no_memory_with_its_input():
    def generate_into_one_array():
        array = np.zeros(3, int)
        for start in (0, 3):
            array[:] = range(start, start + 3)
            yield array

    batches = list(ap.from_iterable(generate_into_one_array).unbatch().batch(2))
    assert to_lists(batches) == [[0, 1], [2, 3], [4, 5]]


def test_stats_count_the_rows_between_unbatch_and_batch():
    with ap.range(7).batch(3).unbatch().batch(2).iterator(stats=True) as iterator:
        list(iterator)
    assert [stage.elements for stage in iterator.stats()][:3] == [4, 7, 3]


def test_row_is_a_copy_that_does_not_reference_its_batch():
    batch = (np.zeros((2, 2)), np.zeros(2, [("a", int)]))
    for array, record in ap.from_iterable([batch]).unbatch():
        array[0] = record["a"] = 1
        assert array.base is None
    assert to_lists(batch) == ([[0, 0]] * 2, [(0,)] * 2)


def test_masked_values_survive_unbatch_and_batch():
    masked = np.ma.array([1, 2, 3], "int8", mask=[True, True, False])
    batches = list(ap.from_iterable([masked]).unbatch().batch(2))
    assert [(b.tolist(), b.dtype) for b in batches] == [([None, None], "int8"), ([3], "int8")]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"a": [1], "b": [1, 2]}, "element['a'] has 1 rows but element['b'] has 2"),
        ({"a": [1], "b": "x"}, "element['b']: this str has no rows"),
        (np.array(1), "this ndarray has no rows"),
        ({}, "no leaves"),
    ],
)
async def test_invalid_batch_raises_one_element_error(batch, message):
    first, error, last = await collect_outcomes(ap.from_iterable([[1], batch, [], [2]]).unbatch())
    assert (first, last) == (1, 2)
    assert message in error.message


async def test_checkpoint_holds_only_remaining_rows():
    dataset = ap.range(1).map(lambda _: np.zeros((100, 1000), "int8")).unbatch()
    assert len(await save_checkpoint_after(dataset, 98)) < 4000


def test_unbatch_infers_cardinality_and_spec():
    assert len(ap.range(7).batch(3).unbatch()) == 7
    assert len(ap.range(7).map(str).batch(3, True).unbatch()) == 6
    pairs = ap.range(7).map(lambda x: np.zeros((2, 3))).ensure_spec(ap.Spec(float, (2, 3)))
    assert (len(pairs.unbatch()), pairs.unbatch().element_spec) == (14, ap.Spec(float, (3,)))
    assert ap.range(7).batch(3, collate=set).unbatch().cardinality() is ap.UNKNOWN
