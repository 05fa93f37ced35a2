"""`allocated_bytes` finds the payload of every kind of element."""

import array
import dataclasses
import io
import mmap
import types

import numpy as np
import pyarrow as pa
import pytest

import aiopipe as ap

PAYLOAD_BYTES = 80_000


class Wrapper:
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass(slots=True)
class Record:
    value: object


def create_array():
    return np.zeros(PAYLOAD_BYTES // 8)


def create_nested(wrap, depth):
    value = create_array()
    for _ in range(depth):
        value = wrap(value)
    return value


def assert_counts_payload(value):
    assert PAYLOAD_BYTES <= ap.allocated_bytes({"value": value}) < 1.1 * PAYLOAD_BYTES


PAYLOADS = {
    "arrow table": lambda: pa.table({"x": create_array()}),
    "array.array": lambda: array.array("d", create_array()),
    "mmap": lambda: mmap.mmap(-1, PAYLOAD_BYTES),
    "BytesIO": lambda: io.BytesIO(bytearray(PAYLOAD_BYTES)),
    "string array": lambda: np.array(["x" * PAYLOAD_BYTES], np.dtypes.StringDType()),
    "structured array": lambda: np.array([(1, create_array())], [("a", int), ("b", object)]),
    "mapping proxy": lambda: types.MappingProxyType({"x": create_array()}),
    "dict view": lambda: {"x": create_array()}.values(),
    "exception": lambda: ValueError(create_array()),
    "objects": lambda: create_nested(Wrapper, 4),
    "deep records": lambda: create_nested(Record, 3000),
    "deep lists": lambda: create_nested(lambda value: [value], 3000),
    "shared lists": lambda: create_nested(lambda value: [[value]] * 2, 60),
    "long list": lambda: [*[None] * 100_000, create_array()],
}


@pytest.mark.parametrize("create_payload", PAYLOADS.values(), ids=PAYLOADS)
def test_payload_is_counted(create_payload):
    assert_counts_payload(create_payload())


def test_code_and_its_globals_are_not_counted():
    assert ap.allocated_bytes(Wrapper([np, create_array, Wrapper, create_array().sum])) == 0


def test_failing_size_method_does_not_raise():
    class Unsized:
        def __sizeof__(self):
            raise OSError

    assert ap.allocated_bytes([Unsized(), b"x" * 1000]) >= 1000
