import collections
import datetime
import decimal
import enum
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiopipe as ap
from tests.support.helpers import to_lists

Point = collections.namedtuple("Point", "x y")


class Color(enum.IntEnum):
    RED = 1


def assert_array(actual, values, dtype):
    assert (type(actual), actual.dtype, actual.tolist()) == (np.ndarray, np.dtype(dtype), values)


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        ([1, -(2**63)], "int64"),
        ([2**63, 1], "uint64"),
        ([0.1, math.inf], "float64"),
        ([True, False], "bool"),
        ([1j, 2j], "complex128"),
        ([1, 2.5], "float64"),
        ([2**60, 0.5], "float64"),
        ([True, 2], "int64"),
        ([np.float32(0.1), np.float32(2)], "float32"),
        ([np.float32(0.1), 0.1], "float64"),
        ([np.int8(-1), np.uint8(255)], "int16"),
        ([np.uint64(2**53 + 1), np.int64(-1)], "int64"),
        ([np.uint64(2**64 - 1), 1], "uint64"),
        ([np.array(1, "int8"), np.array(2, "int8")], "int8"),
        ([np.ones(2, "float16"), np.ones(2, "int16")], "float32"),
        ([np.array([2**53 + 1], "uint64"), np.array([-1])], "int64"),
        ([np.array(["a"]), np.array(["long"])], "U4"),
        ([np.zeros((0, 2)), np.zeros((0, 2))], "float64"),
        ([np.array([None, [1]], object)] * 2, "object"),
        ([np.array(None), np.array(None)], "object"),
        ([np.zeros((), "i1,f4")[()]] * 2, "i1,f4"),
        ([ap.Window([1, 2]), np.array([3, 4])], "int64"),
    ],
    ids=str,
)
def test_stack_preserves_numeric_values(rows, dtype):
    assert_array(ap.stack(rows), to_lists(rows), dtype)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([2**64, 1], "18446744073709551616 does not fit"),
        ([2**63, -1], "does not fit"),
        ([2**53 + 1, 0.5], "9007199254740993 does not fit exactly in float64"),
        ([10**400, 0.5], "does not fit"),
        ([2**53 + 1, 1j], "does not fit exactly in complex128"),
        ([np.int64(2**63 - 1), np.float32(1)], "does not fit"),
        ([np.array([2**53 + 1]), np.array([0.5])], "does not fit"),
        ([ap.Window([2**53 + 1]), ap.Window([0.5])], "does not fit"),
        ([ap.Window([2**53 + 1, 0.5]), np.zeros(2)], "does not fit"),
        ([np.datetime64("9999-01-01"), np.datetime64(1, "ns")], "9999-01-01 does not fit"),
        ([np.timedelta64(1, "M"), np.timedelta64(1, "D")], "mixes"),
        ([np.datetime64(1, "D"), np.timedelta64(1, "D")], "mixes"),
        ([np.array([1], "m8[s]"), np.array([1])], "mixes"),
        ([np.zeros(1, [("a", "i8")]), np.zeros(1, [("a", "f8")])], "mixes"),
        ([1, None], "mixes NoneType and int"),
        ([1, "1"], "mixes int and str"),
        ([np.array([1]), np.array(["1"])], "mixes"),
        ([np.array([b"a"]), np.array(["a"])], "mixes"),
        ([np.zeros(1), [0.0]], "mixes list and ndarray"),
        ([np.zeros(2), np.zeros(2), np.zeros(1)], r"shape \(2,\) but row 2 has \(1,\).*ap.pad"),
        ([np.zeros(1), np.zeros(())], "shape"),
        ([np.zeros((0, 2)), np.zeros((0, 3))], "shape"),
        ([np.zeros(1, object), np.zeros(2, object)], "shape"),
        ([ap.Window([1, 2]), ap.Window([3])], "drop_remainder=True"),
    ],
    ids=lambda value: f"{value!s:.40}",
)
def test_stack_error_names_leaf_and_remedy_for_ragged_or_lossy_rows(rows, message):
    with pytest.raises(ValueError, match=rf"element\['a'\]\[1\]: .*{message}.*collate=list"):
        ap.stack([{"a": (0, row)} for row in rows])


NUMBERS = st.one_of(
    st.integers(-(2**65), 2**65),
    st.floats(allow_nan=False),
    st.booleans(),
    st.floats(allow_nan=False, width=32).map(np.float32),
    st.integers(0, 2**64 - 1).map(np.uint64),
    st.integers(-(2**63), 2**63 - 1).map(np.int64),
    st.integers(-128, 127).map(np.int8),
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(NUMBERS, min_size=1, max_size=3), st.booleans())
def test_stack_preserves_arbitrary_numbers_or_raises(numbers, in_arrays):
    rows = [np.array([number]) for number in numbers] if in_arrays else numbers
    try:
        stacked = ap.stack(rows)
    except ValueError:
        assert any(isinstance(n, int) and abs(n) > 2**53 for n in to_lists(numbers))
    else:
        assert stacked.tolist() == to_lists(rows)


@pytest.mark.parametrize(
    "value",
    [
        "a\0",
        b"a\0",
        np.str_("a"),
        None,
        [1, 2],
        {1},
        Color.RED,
        decimal.Decimal("0.1"),
        datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
        ap.Window(["a", "b"]),
        ap.range(3),
    ],
    ids=repr,
)
def test_stack_collects_non_numeric_objects_in_list(value):
    stacked = ap.stack([value, value])
    assert type(stacked) is list
    assert [item is value for item in stacked] == [True, True]


def test_stack_promotes_datetimes_to_finest_unit():
    rows = [
        np.datetime64("2020-01-01"),
        np.datetime64("2020-01-01T01:02"),
        np.datetime64("NaT", "D"),
    ]
    assert list(map(str, ap.stack(rows))) == ["2020-01-01T00:00", "2020-01-01T01:02", "NaT"]


def test_stack_preserves_nan_and_negative_zero():
    assert str(ap.stack([1, math.nan, -0.0]).tolist()) == "[1.0, nan, -0.0]"


def test_stack_preserves_mask_and_fill_value():
    masked = np.ma.array([1, 2], mask=[True, False], fill_value=-7)
    stacked = ap.stack([np.array([3, 4]), masked])
    assert (stacked.tolist(), stacked.fill_value) == ([[3, 4], [None, 2]], -7)
    items = ap.stack(list(masked))
    assert (items.tolist(), items.dtype) == ([None, 2], masked.dtype)


def test_stack_shares_no_memory_with_rows(tmp_path):
    mapped = np.memmap(tmp_path / "rows", "int8", "w+", shape=(1, 2))
    for row in (np.zeros(2, "int8"), mapped[0]):
        stacked = ap.stack([row])
        stacked += 1
        assert_array(stacked, [[1, 1]], "int8")
        assert row.tolist() == [0, 0]


def test_stack_preserves_subclass_with_array_function():
    class Meters(np.ndarray):
        def __array_function__(self, function, types, args, keywords):
            return super().__array_function__(function, types, args, keywords).view(Meters)

    assert type(ap.stack([np.ones(2).view(Meters)] * 2)) is Meters


def test_stack_converts_tensors_or_raises():
    torch = pytest.importorskip("torch")
    assert_array(ap.stack([torch.ones(1), torch.zeros(1)]), [[1], [0]], "float32")
    for tensor in (torch.ones(1, dtype=torch.bfloat16), torch.ones(1, requires_grad=True)):
        with pytest.raises(ValueError, match=r"element\['x'\]: numpy cannot read this Tensor"):
            ap.stack([{"x": tensor}])


def test_stack_adds_axis_for_windows():
    windows = ap.range(4).map(lambda x: {"x": x, "s": str(x)}).window(2)
    assert to_lists(ap.stack(list(windows))) == {
        "x": [[0, 1], [2, 3]],
        "s": [["0", "1"], ["2", "3"]],
    }
    record_windows = [ap.Window([{"x": x, "s": "a"}, {"x": -x, "s": "b"}]) for x in (1, 2)]
    assert to_lists(ap.stack(record_windows)) == {"x": [[1, -1], [2, -2]], "s": [["a", "b"]] * 2}
    assert ap.stack(list(ap.range(8).window(2).window(2))).shape == (2, 2, 2)


@pytest.mark.parametrize(
    "create_row",
    [
        lambda x, y: (x, y),
        Point,
        lambda x, y: {0: x, None: {"deep": (y,), "empty": ()}},
        lambda x, y: collections.OrderedDict(x=x, y=y),
        lambda x, y: collections.defaultdict(list, x=x, y=y),
    ],
)
def test_stack_preserves_structure_and_its_type(create_row):
    rows = [create_row(1, "a"), create_row(2, "b")]
    stacked = ap.stack(rows)
    assert type(stacked) is type(rows[0])
    assert to_lists(stacked) == to_lists(create_row([1, 2], ["a", "b"]))
    assert rows == [create_row(1, "a"), create_row(2, "b")]


def test_stack_matches_dicts_by_key_regardless_of_order_and_class():
    rows = [{"a": 1, "b": 2}, {"b": 4, "a": 3}, collections.OrderedDict(b=6, a=5)]
    assert to_lists(ap.stack(rows)) == {"a": [1, 3, 5], "b": [2, 4, 6]}


@pytest.mark.parametrize(
    "rows",
    [
        [{"a": 1}, {"a": 1, "b": 2}],
        [{"a": 1, "b": 2}, {"a": 1}],
        [{"a": 1, "b": 2}, {"a": 1}, {"a": 1, "b": 2, "c": 3}],
        [{"a": 1}, collections.defaultdict(int, b=1)],
        [(1, 2), (1,), (1, 2, 3)],
        [(1, 2), Point(1, 2)],
        [Point(1, 2), collections.namedtuple("Point", "y x")(1, 2)],
        [{0: 1}, (1,)],
        ["text", {"a": 1}],
        [(1,), None],
    ],
    ids=str,
)
def test_stack_rejects_rows_of_different_structures(rows):
    with pytest.raises(ValueError, match=r"element\[0\] is .* in row 0 but .* in row 1.*=list"):
        ap.stack([(row,) for row in rows])
