"""The checkpoint blob and its value codecs."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import pathlib
import sys
import types
import typing
import uuid

import ml_dtypes
import msgpack
import numpy as np
import pytest

import aiopipe as ap
from aiopipe.elements.registry import stored_as
from aiopipe.testing import _format_value, outcomes
from tests.support.helpers import (
    collect_outcomes,
    make_failing,
    pack_with_checksum,
    save_checkpoint_after,
)


class Point(typing.NamedTuple):
    x: int
    y: object


@ap.register
@stored_as("tests.test_checkpoints.Colour")
class Colour(enum.IntEnum):
    RED = 1


@ap.register
@stored_as("tests.test_checkpoints.Sample")
@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    name: str
    parts: tuple


@ap.register
@stored_as("tests.test_checkpoints.Plain")
class Plain:
    def __init__(self, value):
        self.value = value


@ap.register
class StatusError(OSError):
    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status = status


def round_trip_value(value):
    iterator = ap.range(1).iterator()
    iterator.user_state["value"] = value
    blob = iterator.checkpoint()
    assert isinstance(msgpack.unpackb(blob), dict)
    return ap.range(1).iterator(blob).user_state["value"]


def edit_checkpoint(blob, edit):
    content = msgpack.unpackb(blob)
    edit(content)
    return pack_with_checksum(content)


VALUES = [
    *(
        None,
        True,
        -(2**63) - 1,
        2**64,
        10**50,
        float("nan"),
        -0.0,
        1 + 2j,
        "é\ud800",
        b"",
        bytearray(b"a"),
    ),
    *((), (1, (2,)), [[], {}], {1, 2}, frozenset({(1,)}), range(1, 9, 2), slice(1, None)),
    *(
        {1: "a", (2, 3): None},
        {"$": "tuple", "v": [1]},
        {"\ud800": 1},
        {b"k": 1},
        {"a": 1, "b": (2.0,)},
    ),
    *(collections.OrderedDict(b=1, a=2), collections.Counter("aab"), collections.deque([1], 3)),
    collections.defaultdict(list, a=[1]),
    *(
        dt.date(2020, 1, 2),
        dt.time(1, 2, 3, 4),
        dt.timedelta(-1, 2, 3),
        dt.datetime(2020, 1, 2, fold=1),
    ),
    *(dt.datetime(2020, 1, 2, tzinfo=dt.UTC), dt.timezone(dt.timedelta(hours=2), "EET")),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=5), pathlib.Path("a/b")),
    *(
        np.float32(1.5),
        np.float64(2),
        np.bool_(True),
        np.str_("ab"),
        np.str_(""),
        np.datetime64("2020-01", "M"),
    ),
    *(
        np.array(3),
        np.zeros((0, 2)),
        np.arange(6, dtype=">u2").reshape(2, 3).T,
        np.array(["a", "bc"]),
    ),
    *(
        np.array([(1, 2.0)], [("a", "i1"), ("b", "f4")]),
        np.array([{"k": (1,)}, None]),
        np.dtype("f2"),
    ),
    *(np.array(["a"], np.dtypes.StringDType()), np.ma.array([1, 2], mask=[0, 1])),
    *(
        Point(1, (2,)),
        Colour.RED,
        Sample("s", (Colour.RED,)),
        Plain({1}),
        ap.Window([(1, 2), ap.Window([3])]),
    ),
    *(
        KeyError("k"),
        FileNotFoundError(2, "gone", "a.txt"),
        ap.SpecError("x"),
        ExceptionGroup("g", [OSError()]),
    ),
    *(types.SimpleNamespace(a=(1,)), np.ones(2, ml_dtypes.bfloat16)),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("copies", [1, 9])
def test_round_trip_preserves_exact_type(value, copies):
    restored = round_trip_value([value] * copies)
    assert _format_value(restored) == _format_value([value] * copies)
    assert {type(item) for item in restored} == {type(value)}


@pytest.mark.parametrize(
    "rows",
    [
        [np.arange(n) for n in range(9)],
        [np.arange(2, dtype=dtype) for dtype in "bhilfdBHI"],
        [{"a": 1, "b": 2}] * 8 + [{"b": 2, "a": 1}],
        [{"a": n, "b": (np.float32(n), [n])} for n in range(9)],
        [(1, 2)] * 8 + [(1,)],
        [np.str_("a" * n) for n in range(9)],
        [1] * 8 + [True, 1.0, 2**70],
    ],
)
def test_columnar_encoding_preserves_heterogeneous_rows(rows):
    assert _format_value(round_trip_value(rows)) == _format_value(rows)


def test_restored_arrays_are_writable_and_independent():
    rows = round_trip_value([np.zeros(2)] * 9)
    rows[0] += 1
    round_trip_value(np.zeros(2))[0] = 1
    assert rows[1].tolist() == [0, 0] and rows[1].base is None


def test_random_generator_resumes_its_sequence():
    generator = np.random.default_rng(1)
    assert round_trip_value(generator).random() == generator.random()


def test_registered_error_keeps_class_and_attributes():
    error = round_trip_value(StatusError(status=429))
    assert (type(error), str(error), error.status) == (StatusError, "status 429", 429)


def test_unregistered_error_is_restored_as_saved_error():
    class Throttled(ConnectionError):
        pass

    error = round_trip_value(round_trip_value(Throttled("slow down")))
    assert (type(error).__name__, str(error)) == ("Throttled", "slow down")
    assert isinstance(error, ap.SavedError) and isinstance(error, ConnectionError)
    assert not isinstance(error, Throttled)


@pytest.mark.parametrize(
    "value",
    [
        {"$": "registered", "v": ["this.Zen", []]},
        {"$": "namedtuple", "v": [["this.Zen", "a"], [1]]},
        {"$": "error", "v": [["this.Zen"], "message", [], None, None, {}]},
        {"$": "error", "v": [["builtins.SystemExit"], "", [], [1], None, {}]},
    ],
)
def test_restore_imports_no_module_named_in_blob(value):
    def insert_value(content):
        content["state"]["Iterator:user_state"] = {"value": value}

    try:
        user_state = (
            ap.range(1)
            .iterator(edit_checkpoint(ap.range(1).iterator().checkpoint(), insert_value))
            .user_state
        )
    except ap.CheckpointError:
        user_state = {}
    assert not isinstance(user_state.get("value"), SystemExit)
    assert "this" not in sys.modules


async def test_encoding_error_names_type_and_leaves_iterator_usable():
    class Unregistered:
        pass

    async with ap.range(3).map(lambda x: Unregistered()).window(2, 1).iterator() as iterator:
        await anext(iterator)
        with pytest.raises(ap.CheckpointError, match=r"Iterator::Window.*Unregistered.*register"):
            iterator.checkpoint()
        ap.register(Unregistered)
        iterator.checkpoint()
        assert len(await outcomes(iterator)) == 2


def test_cyclic_value_is_rejected():
    cyclic_list = []
    cyclic_list.append(cyclic_list)
    with pytest.raises(ap.CheckpointError, match="contains itself"):
        round_trip_value(cyclic_list)


def test_register_requires_codec_for_subclass_of_builtin():
    class Tagged(list):
        pass

    class Number(int):
        pass

    for cls in (Tagged, Number):
        with pytest.raises(TypeError, match="give encode and decode"):
            ap.register(cls)
    ap.register(Tagged, list, Tagged)
    restored = round_trip_value(Tagged([1]))
    assert (type(restored), restored) == (Tagged, [1])


PIPELINE = ap.range(30).map(make_failing(3)).window(4, 1).batch(2, collate=list).take(9)


async def test_corrupt_blob_is_rejected():
    blob = await save_checkpoint_after(PIPELINE, 2)
    truncated = [blob[:length] for length in range(len(blob))]
    flipped = [blob[:i] + bytes([blob[i] ^ 1 << i % 8]) + blob[i + 1 :] for i in range(len(blob))]
    other_formats = [
        msgpack.packb({"version": 1}),
        msgpack.packb([1]),
        b"\x80\x04K\x01.",
        blob + b"\0",
    ]
    for corrupt_blob in truncated + flipped + other_formats:
        with pytest.raises(ap.CheckpointError):
            PIPELINE.iterator(corrupt_blob)


async def test_newer_blob_version_is_reported():
    blob = edit_checkpoint(
        await save_checkpoint_after(PIPELINE, 2), lambda content: content.update(version=99)
    )
    with pytest.raises(ap.CheckpointError, match="version 99, which is newer"):
        PIPELINE.iterator(blob)


@pytest.mark.parametrize(
    ("saved", "restored", "message"),
    [
        (ap.range(9).batch(2), ap.range(9).batch(3), "Iterator::Batch: size was 2 .* is 3 now"),
        (
            ap.range(9).map(abs),
            ap.range(9).filter(abs),
            "Iterator::Map was removed",
        ),
        (ap.from_iterable([1, 2]), ap.from_iterable([1, 2, 3]), "length was 2"),
        (ap.from_iterable([{"a": "x"}]), ap.from_iterable([{"a": "y"}]), "content was"),
        (ap.from_iterable(np.zeros(9999)), ap.from_iterable(np.ones(9999)), "content was"),
    ],
)
def test_pipeline_mismatch_names_stage_and_difference(saved, restored, message):
    with pytest.raises(ap.CheckpointError, match=message):
        restored.iterator(saved.iterator().checkpoint())


def test_checkpoint_stores_epoch():
    blob = ap.range(3).iterator(epoch=2).checkpoint()
    assert (
        ap.range(3).iterator(blob).checkpoint()
        == blob
        == ap.range(3).iterator(blob, epoch=2).checkpoint()
    )
    with pytest.raises(ap.CheckpointError, match="of epoch 2, not 3"):
        ap.range(3).iterator(blob, epoch=3)
    with pytest.raises(ap.CheckpointError, match="of epoch 2, not 0"):
        ap.range(3).iterator(blob, epoch=0)


async def test_restore_repeats_no_function_call():
    calls = []
    dataset = ap.range(100).map(lambda x: calls.append(x) or x).window(5, 1).take(51)
    blob = await save_checkpoint_after(dataset, 50)
    calls.clear()
    assert (await collect_outcomes(dataset, blob), calls) == ([[50, 51, 52, 53, 54]], [54])
