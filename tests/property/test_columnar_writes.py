"""Writers store the same data, and raise the same errors, from columns as from single rows."""

import asyncio
import copy
import datetime
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiopipe as ap
from aiopipe.formats.parquet.chunk_builder import build_chunk_table
from aiopipe.formats.parquet.row_copy import copy_row
from aiopipe.formats.parquet.row_packing import RowPacker
from aiopipe.formats.parquet.table_builder import build_table
from aiopipe.jobs import job, sink_stage
from aiopipe.jobs.outputs.csv import CsvOutput
from aiopipe.jobs.outputs.jsonl import JsonlOutput
from aiopipe.jobs.outputs.parquet import ParquetOutput

NAMES = st.sampled_from(["a", "b", "0", "%s", "it's", "é\n"])
TEXT = st.text('a0,"\n=- %\\\0\x7f\u2028\ufeffé', max_size=3)
SCALARS = [
    st.integers(-3, 3),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.booleans(),
    TEXT,
    st.none() | TEXT,
    st.just(b"\xff") | st.none(),
    st.just(datetime.date(2020, 1, 2)),
]
ANY_VALUE = st.one_of(*SCALARS, st.just([]), st.just({}), st.just({"a": 1}), st.just(({"a": 1},)))


@st.composite
def value_strategies(draw, depth, is_row=False):
    """Draw a strategy for values that mostly have one layout."""
    kind = "dict" if is_row else draw(st.sampled_from(["scalar", "dict", "list"][: 1 + 2 * depth]))
    if kind == "scalar":
        strategy = draw(st.sampled_from(SCALARS))
    elif kind == "list":
        strategy = st.lists(draw(value_strategies(depth - 1)), max_size=2)
    else:
        fields = st.dictionaries(NAMES, value_strategies(depth - 1), min_size=1, max_size=3)
        strategy = st.fixed_dictionaries(draw(fields))
    return strategy | ANY_VALUE if not is_row and draw(st.integers(0, 9)) == 9 else strategy


def sort_keys(value):
    if type(value) is dict:
        return {key: sort_keys(value[key]) for key in sorted(value)}
    return list(map(sort_keys, value)) if type(value) is list else value


def get_outcome(function):
    try:
        return function()
    except (TypeError, ValueError) as error:
        return type(error), str(error)


def describe_table(table):
    return str(table.schema), repr(table.to_pylist())


@pytest.mark.slow
@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.data(), st.booleans())
def test_packed_rows_build_same_table_as_copied_rows(data, widen):
    rows = data.draw(st.lists(data.draw(value_strategies(3, True)), min_size=1, max_size=6))
    rows = sort_keys(rows)  # An error shows a packed dict in the key order of the first row.
    copies = [copy_row(row)[0] for row in rows]
    schema = pa.schema([])
    if not widen or data.draw(st.booleans()):
        first = get_outcome(lambda: build_table(copies[:1], schema, widen=True, row_offset=0))
        schema = first.schema if isinstance(first, pa.Table) else schema
    packer = RowPacker()
    records = [packer.pack_row(row)[0] for row in rows]
    options = {"widen": widen, "row_offset": 7}
    actual = get_outcome(lambda: describe_table(build_chunk_table(records, schema, **options)))
    assert actual == get_outcome(lambda: describe_table(build_table(copies, schema, **options)))


async def test_packed_rows_are_isolated_from_later_mutation(tmp_path):
    row = {"messages": [{"tags": []}], "usage": {"count": 0}}
    expected = []

    def mutate_row(index):
        row["messages"][0]["tags"].append(index)
        row["messages"].append({"tags": [index]})
        row["usage"]["count"] = index
        expected.append(copy.deepcopy(row))
        return row

    await ap.range(5).map(mutate_row).write_parquet(tmp_path / "out")
    assert pq.read_table(tmp_path / "out").to_pylist() == expected


@st.composite
def column_batches(draw):
    """Draw batches with the same names, whose columns are arrays, lists or dicts of those."""

    def draw_column(kind, length):
        if isinstance(kind, dict):
            return {name: draw_column(part, length) for name, part in kind.items()}
        if not isinstance(kind, str):
            return draw(st.lists(kind, min_size=length, max_size=length))
        values = {
            "f": st.floats(width=16) | st.sampled_from([2.0**-20, 0.5]),
            "U": TEXT,
        }.get(kind[0], st.integers(0, 127))
        return np.array(draw_column(values, length), kind)

    dtypes = st.sampled_from(["i1", "i8", "u8", "f2", "f4", "f8", "?", "U3", "M8[s]", "c8"])
    leaves = dtypes | st.sampled_from(SCALARS)
    kinds = st.one_of(
        dtypes, leaves, leaves, st.dictionaries(NAMES, leaves, min_size=1, max_size=2)
    )
    layout = draw(st.dictionaries(NAMES, kinds, min_size=1, max_size=3))
    batches = [draw_column(layout, draw(st.integers(1, 4))) for _ in range(2)]
    if draw(st.integers(0, 3)) == 3:
        batches.append(draw_column({name: draw(kinds) for name in layout}, 2))
    return batches


def write_and_read(ds, method, path, **options):
    row_count = asyncio.run(getattr(ds, method)(path, **options))
    return row_count, path.read_bytes() if path.is_file() else describe_table(pq.read_table(path))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["write_csv", "write_jsonl", "write_parquet"])
@settings(max_examples=100, deadline=None, derandomize=True)
@given(column_batches(), st.sampled_from(["unbatch", "from_arrays", "read_parquet"]))
def test_blocks_are_written_as_their_rows(method, batches, source):
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(job, "_MIN_COLUMNAR_ROWS", 1),
        mock.patch.multiple(sink_stage, _MIN_BLOCK_ROWS=2, _ROWS_PER_POLL=1),
    ):
        directory = Path(name)
        ds = ap.from_iterable(batches).unbatch()
        try:
            if source == "from_arrays":
                ds = ap.from_arrays(batches[0]).repeat(2)
            elif source == "read_parquet":
                asyncio.run(ds.write_parquet(directory / "input"))
                ds = ap.read_parquet(directory / "input")
        except TypeError, ValueError:
            pass  # The batches are not valid for that source, so they remain unbatched.
        rows = ds.filter(lambda row: True)
        actual = get_outcome(lambda: write_and_read(ds, method, directory / "blocks"))
        assert actual == get_outcome(lambda: write_and_read(rows, method, directory / "rows"))


OUTPUTS = {"csv": CsvOutput, "jsonl": JsonlOutput, "parquet": ParquetOutput}


@pytest.mark.parametrize("file_format", OUTPUTS)
async def test_only_first_row_of_arrays_is_encoded_alone(file_format, tmp_path):
    ds = ap.from_arrays({"id": np.arange(500), "text": np.arange(500).astype(str)})
    output = OUTPUTS[file_format]
    with mock.patch.object(output, "encode", autospec=True, side_effect=output.encode) as encode:
        assert await getattr(ds, f"write_{file_format}")(tmp_path / "out") == 500
    assert encode.call_count == 1


@pytest.mark.parametrize("file_format", OUTPUTS)
async def test_job_of_blocks_resumes_after_error(file_format, tmp_path):
    failing_indices = {6}

    async def load_batch(index):
        await asyncio.sleep(0.002)
        if index in failing_indices:
            raise OSError("unavailable")
        return {"id": np.arange(100 * index, 100 * index + 100)}

    path = tmp_path / "out"
    write = getattr(ap.range(10).map(load_batch).unbatch(), f"write_{file_format}")
    with pytest.raises(OSError, match="unavailable"):
        await write(path, checkpoint=tmp_path / "job.ckpt", every=0.001)
    failing_indices.clear()
    assert await write(path, checkpoint=tmp_path / "job.ckpt") == 1000
    rows = getattr(ap, f"read_{file_format}")(path)
    assert [int(row["id"]) async for row in rows] == list(range(1000))


async def test_rejected_row_of_block_is_located(tmp_path):
    rows = [{"data": None}] * 5 + [{"data": b"\xff"}] * 5
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    rows = ap.read_parquet(tmp_path / "in.parquet").skip(1).take(20)
    with pytest.raises(TypeError, match="JSON cannot hold") as caught:
        await rows.write_jsonl(tmp_path / "out")
    with pytest.raises(TypeError, match="JSON cannot hold") as expected:
        await rows.map(dict).write_jsonl(tmp_path / "out")
    assert caught.value.__notes__[0] == expected.value.__notes__[0]
    assert caught.value.__notes__[0].endswith("in.parquet, row 6")
    with pytest.raises(TypeError, match=r"offset -3 from .*in\.parquet, row 9"):
        await rows.take(8).write_jsonl(tmp_path / "out")


def test_window_error_in_block_names_its_line(tmp_path):
    (tmp_path / "in.csv").write_text("a,b\n" + "1,2\n" * 9 + ",2\n" + "1,2\n" * 20_000)
    rows = ap.read_csv(tmp_path / "in.csv", types={"a": int, "b": int}).skip(2).take(100)
    with pytest.raises(ValueError, match="cannot stack") as caught:
        list(rows.window(2, collate=ap.stack).batch(16))
    assert caught.value.__notes__[0].endswith("in.csv, line 11")
