"""A subclass of a supported type is restored as that subclass, or saving raises."""

import collections
import datetime
import decimal
import pathlib

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.elements.copying import snapshot

Point = collections.namedtuple("Point", "x y")


def restore_value(value):
    with ap.range(1).iterator() as iterator:
        iterator.user_state["value"] = value
        checkpoint = iterator.checkpoint()
    with ap.range(1).iterator(checkpoint) as iterator:
        return iterator.user_state["value"]


def create_subclass_instance(base, *arguments):
    subclass = type("Subclass", (base,), {})
    value = np.arange(2).view(subclass) if base is np.ndarray else subclass(*arguments)
    value.tags = ["a"]
    return value


VALUES = {
    base.__name__: create_subclass_instance(base, *arguments)
    for base, *arguments in [
        (str, "a"),
        (bytes, b"a"),
        (int, 1),
        (float, 1.5),
        (list, [1]),
        (tuple, [1]),
        (set, [1]),
        (dict, {"a": 1}),
        (collections.Counter, "a"),
        (collections.defaultdict, list),
        (collections.deque, [1]),
        (datetime.datetime, 2020, 1, 1),
        (decimal.Decimal, "1.5"),
        (pathlib.Path, "a"),
        (np.ndarray,),
        (np.float64, 1.5),
        (np.ma.MaskedArray, [1, 2]),
    ]
}
RECORDS = np.rec.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")])
NUMPY_VALUES = {"recarray": RECORDS, "record": RECORDS[0], "matrix": np.eye(2).view(np.matrix)}


@pytest.mark.parametrize("count", [1, 20], ids=["single", "columnar"])
@pytest.mark.parametrize("name", VALUES | NUMPY_VALUES)
def test_unregistered_subclass_is_rejected(name, count):
    with pytest.raises(ap.CheckpointError, match="register"):
        restore_value([(VALUES | NUMPY_VALUES)[name]] * count)


@pytest.mark.parametrize("name", VALUES)
def test_snapshot_keeps_class_and_attributes(name):
    copied = snapshot(VALUES[name])
    assert type(copied) is type(VALUES[name])
    assert copied.tags == ["a"]


@pytest.mark.parametrize("is_registered", [False, True])
@pytest.mark.parametrize("copy_value", [restore_value, snapshot])
def test_named_tuple_subclass_keeps_its_attributes(copy_value, is_registered):
    value = create_subclass_instance(Point, 1, 2)
    if is_registered:
        ap.register(type(value))
    copied = copy_value(value)
    assert (type(copied), copied, copied.tags) == (type(value), (1, 2), ["a"])


def test_masked_array_keeps_its_hard_mask():
    restored = restore_value(np.ma.array([1, 2], mask=[True, False], hard_mask=True))
    restored[0] = 5
    assert restored.tolist() == [None, 2]
