"""A disk cache skips decoding only for blocks that hold no tagged value."""

import datetime as dt

import msgpack
import pytest

import aiopipe as ap
from aiopipe.checkpoint.codecs.core import Encoder, may_need_decoding

TAGGED_VALUES = [(1, 2), {"$": 1}, {1: 2}, 2**70, "\ud800", dt.date(2020, 1, 1), [{"id": 0}] * 8]
PLAIN_VALUES = [0, None, "$", b"\x00", [1, [2.5]], {"id": 1, "tags": ["a"]}]


@pytest.mark.parametrize("value", TAGGED_VALUES, ids=ascii)
def test_one_nested_tagged_value_is_decoded(value, tmp_path):
    elements = [*PLAIN_VALUES, {"rows": [value]}]
    dataset = ap.from_iterable(elements).cache(tmp_path)
    assert list(dataset) == elements
    assert list(dataset) == elements


def test_plain_values_are_read_without_decoding(tmp_path):
    assert not may_need_decoding(msgpack.packb(list(map(Encoder().encode, PLAIN_VALUES))))
    dataset = ap.from_iterable(PLAIN_VALUES).cache(tmp_path)
    assert list(dataset) == PLAIN_VALUES
    assert list(dataset) == PLAIN_VALUES
