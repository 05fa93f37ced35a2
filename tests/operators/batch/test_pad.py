"""`pad`."""

import math
import pickle

import numpy as np
import pytest

import aiopipe as ap
from tests.support.helpers import to_lists


@pytest.mark.parametrize("create_row", [list, np.array, ap.Window])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1, 2, 3], [4, 0, 0], [0, 0, 0]]),
        ({"value": -1, "side": "left"}, [[1, 2, 3], [-1, -1, 4], [-1, -1, -1]]),
        ({"length": 4}, [[1, 2, 3, 0], [4, 0, 0, 0], [0, 0, 0, 0]]),
        ({"multiple_of": 2}, [[1, 2, 3, 0], [4, 0, 0, 0], [0, 0, 0, 0]]),
        ({"length": 2, "truncate": True, "side": "left"}, [[1, 2], [0, 4], [0, 0]]),
    ],
)
def test_pad_honors_each_option(create_row, options, expected):
    padded = ap.pad(**options)([create_row([1, 2, 3]), create_row([4]), create_row([])])
    assert (padded.tolist(), padded.dtype) == (expected, "int64")


@pytest.mark.parametrize(
    ("rows", "expected", "dtype"),
    [
        ([[1, -100], [2]], [[1, -100], [2, 0]], "int64"),
        ([[1, 2**63], [2]], [[1, 2**63], [2, 0]], "uint64"),
        ([[1, 2], [0.5]], [[1, 2], [0.5, 0]], "float64"),
        ([[True, False], [True]], [[True, False], [True, False]], "bool"),
        ([np.int8([1, 2]), np.uint8([200])], [[1, 2], [200, 0]], "int16"),
        ([np.int32([1, 2]), np.float32([0.5])], [[1, 2], [0.5, 0]], "float64"),
        ([np.int32([1, 2]), np.array([3], ">i4")], [[1, 2], [3, 0]], "int32"),
        ([np.float16([1, 2]), np.float16([3])], [[1, 2], [3, 0]], "float16"),
        ([np.int8([1, 2, 3])[::-2], np.int8([4])], [[3, 1], [4, 0]], "int8"),
        ([np.int8([]), np.int8([])], [[], []], "int8"),
    ],
)
def test_pad_selects_a_dtype_from_all_rows(rows, expected, dtype):
    padded = ap.pad()(rows)
    assert (padded.tolist(), padded.dtype) == (expected, dtype)


def test_pad_stacks_the_other_leaves():
    rows = [{"x": [0.5], "y": 1, "s": "ab", "l": ["a"], "d": [{"a": 1}, {"b": 2}]}] * 2
    assert to_lists(ap.pad()(rows)) == {key: [value] * 2 for key, value in rows[0].items()}


def test_pad_keeps_dtypes_and_masks():
    assert ap.pad()([np.ones(1, "uint8"), np.ones(2, "uint8")]).dtype == "uint8"
    assert ap.pad()([[True], []]).dtype == bool
    assert ap.pad()([[1, 0.5], [2]]).tolist() == [[1, 0.5], [2, 0]]
    assert ap.pad()([np.array(["a"]), np.array(["bc", "d"])]).tolist() == [["a", ""], ["bc", "d"]]
    assert ap.pad()([np.ma.array([1], mask=True), np.ones(2, int)]).tolist() == [[None, 0], [1, 1]]


def test_every_axis_is_padded():
    expected = [[[1, 9], [2, 3]], [[4, 9], [9, 9]], [[9, 9], [9, 9]]]
    assert ap.pad(value=9)([[[1], [2, 3]], [[4]], []]).tolist() == expected
    assert ap.pad([None, 5])([np.ones((2, 1, 3)), np.ones((1, 4, 3))]).shape == (2, 2, 5, 3)


def test_pad_options_apply_per_leaf():
    collate = ap.pad({"a": 3}, value={"b": (0, -100)}, mask={"a": True})
    collate = pickle.loads(pickle.dumps(collate))
    assert to_lists(collate([{"a": [1], "b": ([1], [1])}, {"a": [2, 2], "b": ([], [])}])) == {
        "a": [[1, 0, 0], [2, 2, 0]],
        "a_mask": [[True, False, False], [True, True, False]],
        "b": ([[1], [0]], [[1], [-100]]),
    }


def test_mask_matches_the_padding_side():
    assert to_lists(ap.pad(side="left", mask=True)([[0], [1, 2]])) == {
        "values": [[0, 0], [1, 2]],
        "mask": [[False, True], [True, True]],
    }


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"length": 1}, [[1], [1, 2]], r"to 1: row 1 has shape \(2,\).*truncate=True"),
        ({"length": [1, 1]}, [[1]], "only 1 axes"),
        ({"length": {"y": 1}}, [[1]], r"names element\['y'\], but the leaves are element\['x'\]"),
        ({"value": -1}, [np.ones(1, "uint8"), []], "-1 does not fit in uint8"),
        ({"value": -1}, [np.ones(1, "uint64"), []], "-1 does not fit in uint64"),
        ({"value": 0.5}, [[1], []], "0.5 does not fit in int64"),
        ({"value": math.nan}, [[1], []], "nan does not fit in int64"),
        ({"value": 2}, [[True], []], "2 does not fit in bool"),
        ({"value": -1e9}, [np.ones(1, "float16"), []], "does not fit in float16"),
        ({"value": "<pad>"}, [np.array(["a"]), []], "does not fit in <U1"),
        ({}, [[2**53 + 1], [0.5]], "does not fit exactly"),
        ({}, [[1], None], "mixes NoneType and list"),
        ({}, [np.ones(1), np.ones((1, 1))], "1 and 2 axes"),
    ],
)
def test_pad_rejects_lossy_conversions(options, rows, message):
    with pytest.raises(ValueError, match=message):
        ap.pad(**options)([{"x": row} for row in rows])


def test_mask_does_not_overwrite_an_existing_key():
    with pytest.raises(ValueError, match="cannot add 'x_mask'"):
        ap.pad(mask=True)([{"x": [1], "x_mask": 7}])


def test_specs_match_padded_and_packed_elements():
    rows = ap.from_iterable([{"x": np.ones((n, 2), "int8"), "y": n} for n in (1, 3)])
    rows = rows.ensure_spec({"x": ap.Spec("int8", (None, 2)), "y": ap.Spec(int, ())})
    padded = rows.batch(2, True, collate=ap.pad(4, mask=True))
    packed = rows.pack(4)
    assert padded.element_spec["x"] == ap.Spec("int8", (2, 4, 2))
    assert packed.element_spec["x"] == ap.Spec("int8", (4, 2))
    for dataset in (padded, packed):
        assert len(list(dataset.ensure_spec(dataset.element_spec))) == 1
    assert repr(padded).endswith("collate=pad(length=4, mask=True))")


@pytest.mark.parametrize(
    ("build_dataset", "message"),
    [
        (lambda: ap.pad(0), "pad: length must be at least 1, got 0"),
        (lambda: ap.pad({"x": [2, "3"]}), r"pad: length\['x'\]\[1\] must be an integer"),
        (lambda: ap.pad(value=None), "pad: value must be a number or a string, got None"),
        (lambda: ap.pad(side="top"), "pad: side must be one of"),
        (lambda: ap.range(1).pack({"x": 0}), r"pack: length\['x'\] must be at least 1"),
        (lambda: ap.range(1).pack(4, "best"), "pack: strategy must be one of"),
        (lambda: ap.range(1).pack(4, bins=2), "pack: bins has no meaning"),
        (lambda: ap.range(1).pack(4, "first_fit", drop_remainder=True), "has no meaning"),
    ],
)
def test_invalid_arguments_raise_at_build_time(build_dataset, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_dataset()
