"""`pack`."""

import math
import random

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.testing import Raised, check_resume
from tests.support.helpers import collect_outcomes, to_lists


def pack_rows(rows, *args, **options):
    return to_lists(list(ap.from_iterable(rows).pack(*args, **options)))


def test_split_continues_a_sequence_in_the_next_rows():
    rows = [[1], [], [2, 3, 4, 5, 6, 7], [8]]
    assert pack_rows(rows, 3, value=-1) == [
        {"values": [1, 2, 3], "segment_ids": [1, 2, 2], "positions": [0, 0, 1]},
        {"values": [4, 5, 6], "segment_ids": [1, 1, 1], "positions": [0, 1, 2]},
        {"values": [7, 8, -1], "segment_ids": [1, 2, 0], "positions": [0, 0, 0]},
    ]
    assert pack_rows(rows, 3, drop_remainder=True) == pack_rows(rows, 3)[:2]


def test_first_fit_emits_full_rows_immediately_and_otherwise_the_fullest():
    rows = [[1, 1], [2, 2, 2], [3, 3, 3], [4, 4], [5]]
    assert [row["values"] for row in pack_rows(rows, 4, "first_fit", bins=2)] == [
        [2, 2, 2, 0],
        [1, 1, 4, 4],
        [3, 3, 3, 5],
    ]


@pytest.mark.parametrize("strategy", ["split", "first_fit"])
@pytest.mark.parametrize("seed", range(10))
def test_every_element_is_recoverable_from_packed_rows(strategy, seed):
    randint = random.Random(seed).randint
    elements = [
        {"a": [randint(1, 99) for _ in range(randint(1, 9))], "b": [i] * randint(0, 5), "id": i}
        for i in range(80)
    ]
    recovered = [{"a": [], "b": [], "id": i} for i in range(80)]
    for row in pack_rows(elements, {"a": 12, "b": 5}, strategy, max_segments=3):
        assert (len(row["a"]), len(row["b"])) == (12, 5)
        assert 1 <= len(row["id"]) <= 3
        for segment_id, index in enumerate(row["id"], 1):
            for name in "ab":
                offsets = np.flatnonzero(np.equal(row[f"{name}_segment_ids"], segment_id))
                assert [row[f"{name}_positions"][offset] for offset in offsets] == list(
                    range(len(offsets))
                )
                assert strategy == "split" or not recovered[index][name]
                recovered[index][name] += [row[name][offset] for offset in offsets]
    assert recovered == elements


def test_pack_preserves_structure_dtypes_inner_axes_and_masks():
    element = (np.ones((1, 2), "float16"), {"m": np.ma.array([7], mask=True), "name": "a"})
    ((first, second),) = ap.from_iterable([element] * 2).pack(3, value=(0.5, {"m": 9}))
    assert first["values"].dtype == "float16"
    assert first["values"].tolist() == [[1, 1], [1, 1], [0.5, 0.5]]
    assert (second["m"].tolist(), second["name"]) == ([None, None, 9], ["a", "a"])


@pytest.mark.parametrize(
    ("invalid", "message"),
    [
        ({"x": [1] * 5}, "its length is 5, and a row's is 4; pass truncate=True"),
        ({"x": [300]}, "300 does not fit exactly in int8"),
        ({"x": [0.5]}, "0.5 does not fit exactly in int8"),
        ({"x": [[1]]}, "only the first axis may differ"),
        ({"x": "text"}, "not a sequence of numbers"),
        ({"y": [1]}, "this one has element['y']"),
    ],
)
async def test_invalid_element_affects_no_other_element(invalid, message):
    def build_dataset():
        return ap.from_iterable([{"x": np.ones(1, "int8")}, invalid, {"x": [2]}]).pack(
            4, "first_fit"
        )

    error, row = await collect_outcomes(build_dataset())
    assert isinstance(error, Raised) and message in error.message
    assert (row["x"].tolist(), row["x"].dtype) == ([1, 2, 0, 0], "int8")
    await check_resume(build_dataset)


def test_truncate_keeps_the_prefix():
    assert pack_rows([[1, 2, 3]], 2, "first_fit", truncate=True)[0]["values"] == [1, 2]


@pytest.mark.parametrize("strategy", ["split", "first_fit"])
async def test_initially_empty_leaf_gets_its_dtype_later_and_resumes(strategy):
    rows = [{"a": [1, 2], "b": [], "id": "p"}, {"a": [3], "b": [0.5], "id": None}] * 2
    await check_resume(lambda: ap.from_iterable(rows).pack(2, strategy, value={"b": math.nan}))
    assert pack_rows(rows, 3, strategy)[0]["b"] == [0.5, 0, 0]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([3], {}, "it has no array, list or Window"),
        ([{"x": [1], "x_positions": 0}], {}, "cannot add 'x_positions'"),
        ([{"x": [1]}], {"value": {"y": 1}}, r"value names element\['y'\]"),
        ([np.ones(1, "uint8")], {"value": -1}, "-1 does not fit in uint8"),
    ],
)
def test_unpackable_element_raises_with_the_reason(rows, options, message):
    with pytest.raises(ValueError, match=message):
        pack_rows(rows, 4, **options)
