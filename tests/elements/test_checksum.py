"""Checksums are equal for equal values in any process, and differ for different values."""

import dataclasses
import datetime
import decimal
import functools
import io
import ipaddress
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from aiopipe.elements import checksum
from aiopipe.elements.checksum import compute_checksum


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


class PlainObject:
    def __init__(self, value):
        self.value = value
        self._address = id(self)


def create_cycle(value):
    record = types.SimpleNamespace(value=value)
    record.neighbors = [record, record]
    return record


def create_samples(number):
    """Return values of many types, each of which depends on `number`."""
    words = {f"word{index}" for index in range(20 + number)}
    padded = np.empty(3, np.dtype([("flag", "u1"), ("value", "f8")], align=True))
    padded.view(np.uint8)[:] = os.getpid() % 256
    padded["flag"] = 1
    padded["value"] = number
    return [
        words,
        dict.fromkeys(words, 1),
        [{"counts": dict.fromkeys(words, 1), "score": float("nan")}],
        {"edges": {frozenset({word, "hub"}) for word in words}},
        {(word, 1): None for word in words} | {None: 0, 2**70: "\ud800"},
        {PlainObject(word) for word in words},
        Record(Record(frozenset(words))),
        PlainObject([number, object(), len]),
        create_cycle(number),
        padded,
        np.array([number, np.nan], np.longdouble),
        np.array([words, None], object),
        np.array(["a" * 40, str(number)], np.dtypes.StringDType()),
        np.ma.array([1, 2], mask=[number, 0]),
        np.datetime64(number, "s"),
        bytearray([number]),
        (datetime.date(2020, 1, 1 + number), decimal.Decimal(1)),
        Path(str(number), "data.json"),
    ]


@pytest.mark.slow
def test_checksums_do_not_depend_on_hash_seed_or_addresses():
    code = "from tests.elements.test_checksum import *\n"
    code += "print(list(map(compute_checksum, create_samples(0))))"
    expected = str(list(map(compute_checksum, create_samples(0))))
    for seed in "12":
        output = subprocess.check_output(
            [sys.executable, "-c", code],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONHASHSEED": seed},
            text=True,
        )
        assert output.strip() == expected


@pytest.mark.parametrize("index", range(len(create_samples(0))))
def test_different_values_have_different_checksums(index):
    assert compute_checksum(create_samples(0)[index]) != compute_checksum(create_samples(1)[index])


def test_array_checksum_does_not_depend_on_memory_layout():
    array = np.arange(24).reshape(4, 6)
    assert compute_checksum(np.asfortranarray(array)) == compute_checksum(array)
    assert compute_checksum(array[:, 1]) == compute_checksum(array[:, 1].copy())
    assert compute_checksum(array.reshape(6, 4)) != compute_checksum(array)


@pytest.mark.parametrize("convert", [np.array, np.ndarray.tolist])
def test_data_is_read_in_full_up_to_the_limit_and_sampled_beyond(convert, monkeypatch):
    def detects_edit(index):
        values = np.arange(200_000)
        original = compute_checksum(convert(values))
        values[index] = 7
        return compute_checksum(convert(values)) != original

    assert detects_edit(199_001)
    monkeypatch.setattr(checksum, "MAX_DATA_BYTES", 1000)
    assert not detects_edit(199_001)
    assert detects_edit(0)
    assert detects_edit(-1)


@pytest.mark.parametrize(
    "create_value",
    [
        ipaddress.IPv4Address,
        lambda number: io.BytesIO(bytes([number])),
        lambda number: io.StringIO(str(number)),
        lambda number: functools.partial(pow, exp=number),
    ],
    ids=["private_attributes", "bytes_io", "string_io", "partial"],
)
def test_checksum_covers_value_without_public_attributes(create_value):
    assert compute_checksum(create_value(1)) == compute_checksum(create_value(1))
    assert compute_checksum(create_value(1)) != compute_checksum(create_value(2))
