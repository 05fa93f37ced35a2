import dataclasses

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.testing import check_resume


@dataclasses.dataclass
class Point:
    x: list


class Tensor:
    """Like torch's, it is hashed by its address."""

    def __init__(self, x):
        self.x = x

    def __array__(self, dtype=None, copy=None):
        return np.array([self.x])


def create_distinct_values():
    return [
        *(None, 1, 1.5, "1", b"1", float("nan"), (1,), [1], {1}, {1: 1}, {1: [2]}, ("list", 1)),
        *(np.array([1, 2]), np.array([[1, 2]]), np.array([1, 3]), np.array(["a"]), Point([1])),
        *(Point([2]), Tensor(7), Tensor(8), np.datetime64(1, "ns"), (float("nan"), 1)),
    ]


async def test_unique_compares_by_content_also_after_a_restore():
    def build():
        values = create_distinct_values() + create_distinct_values()
        return ap.range(len(values)).unique(values.__getitem__)

    assert await build().collect() == list(range(len(create_distinct_values())))
    await check_resume(build)


def test_unique_follows_equality_across_types_and_key_order():
    values = [1, 1.0, np.int8(1), {"a": 1, "b": 2}, {"b": 2, "a": 1}, "a", np.str_("a")]
    assert list(ap.from_iterable(values).unique()) == [1, {"a": 1, "b": 2}, "a"]


def test_unique_is_unaffected_by_later_mutation():
    rows = ap.range(4).map(lambda x: [x % 2]).unique()
    assert [row.pop() for row in rows] == [0, 1]


def test_unique_names_uncomparable_type():
    class Unhashable:
        __hash__ = None

    with pytest.raises(TypeError, match="type Unhashable; give it a key"):
        list(ap.range(1).map(lambda _: Unhashable()).unique())
