"""Arrow's tables and arrays as sources. The tests of larger libraries are in `integration`."""

import pyarrow as pa
import pytest

import aiopipe as ap
from tests.support.helpers import save_checkpoint_after


def test_arrow_table_is_rejected():
    table = pa.table({"x": [1, 2]})
    with pytest.raises(TypeError, match="read by column; pass it to from_dataframe"):
        ap.from_iterable(table)
    with pytest.raises(TypeError, match="read by column"):
        list(ap.range(1).flat_map(lambda _: table))


async def test_edit_of_arrow_array_is_rejected():
    blob = await save_checkpoint_after(ap.from_iterable(pa.array(["a", None, "c"])), 2)
    assert list(ap.from_iterable(pa.array(["a", None, "c"])).iterator(blob)) == [pa.scalar("c")]
    with pytest.raises(ap.CheckpointError, match="checksum of its content"):
        ap.from_iterable(pa.array(["a", "b", "c"])).iterator(blob)


def test_array_without_length_error_suggests_workaround():
    class Array:
        __getitem__ = staticmethod(abs)

    with pytest.raises(TypeError, match=r"ap.range\(length\).map"):
        ap.from_iterable(Array())
