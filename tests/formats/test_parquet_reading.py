"""Parquet files and directories as other programs write them."""

import datetime as dt
import errno
import os
import struct
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiopipe as ap
from tests.support.binary_files import make_parquet, read_outcomes
from tests.support.helpers import save_checkpoint_after
from tests.support.servers import s3  # noqa: F401

INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}
END_OF_TIME = dt.datetime(9999, 12, 31, 23, 59, 59, 999_999)


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def read_column(paths, **options):
    return [row["x"] for row in ap.read_parquet(paths, **options)]


def read_array(directory, array, **options):
    write_files(directory, {"a.parquet": make_parquet({"x": array}, **options)})
    return read_column(directory)


def test_int96_outside_nanosecond_range_is_datetime(tmp_path):
    values = [dt.datetime(1, 1, 1), dt.datetime(2020, 1, 1), None, END_OF_TIME]
    expected = [values[0], np.datetime64("2020-01-01", "ns"), None, END_OF_TIME]
    assert repr(read_array(tmp_path, values, **INT96)) == repr(expected)


def test_nested_int96_keeps_its_value(tmp_path):
    map_type = pa.map_(pa.string(), pa.timestamp("us"))
    data_type = pa.struct({"list": pa.list_(pa.timestamp("us")), "map": map_type, "n": pa.int8()})
    values = [{"list": [END_OF_TIME, None], "map": [("k", END_OF_TIME)], "n": 1}, None]
    assert read_array(tmp_path, pa.array(values, data_type), **INT96) == values


def test_int96_keeps_nanoseconds(tmp_path):
    values = np.array([-1, 1, 2**63 - 1, 1 - 2**63], "M8[ns]")
    assert repr(read_array(tmp_path, values, **INT96)) == repr(list(values))


def test_int96_with_nanoseconds_outside_their_range_is_an_element_error(tmp_path):
    values = [END_OF_TIME.replace(microsecond=0), END_OF_TIME]
    content = make_parquet({"x": values}, compression=None, use_dictionary=False, **INT96)
    nanoseconds = 86_399 * 10**9
    content = content.replace(struct.pack("<q", nanoseconds), struct.pack("<q", nanoseconds + 7))
    write_files(tmp_path, {"a.parquet": content})
    (element_error, row), stream_error = read_outcomes(ap.read_parquet(tmp_path))
    assert "plus 7 ns" in str(element_error)
    assert (row, stream_error) == ({"x": END_OF_TIME}, None)


async def test_int96_resumes_inside_a_row_group(tmp_path):
    rows = [{"x": END_OF_TIME - dt.timedelta(n), "n": n} for n in range(12_000)]
    table = pa.Table.from_pylist(rows)
    write_files(tmp_path, {"a.parquet": make_parquet(table, row_group_size=10_000, **INT96)})
    dataset = ap.read_parquet(tmp_path)
    checkpoint = await save_checkpoint_after(dataset, 9000)
    assert [row async for row in dataset.iterator(checkpoint)] == rows[9000:]


@pytest.mark.parametrize("permutation", [None, [2, 0, 1]])
async def test_fixed_shape_tensor_keeps_its_shape_and_is_written_back(tmp_path, permutation):
    tensor_type = pa.fixed_shape_tensor(pa.int32(), [2, 3, 4], permutation=permutation)
    array = tensor_type.wrap_array(pa.array([range(24), None], tensor_type.storage_type))
    expected = np.arange(24).reshape(2, 3, 4).transpose(permutation or [0, 1, 2]).tolist()
    table = pa.table({"x": array, "nested": pa.ListArray.from_arrays([0, 2, 2], array)})
    pq.write_table(table, tmp_path / "a.parquet")
    dataset = ap.read_parquet(tmp_path / "a.parquet")
    assert list(dataset) == [{"x": expected, "nested": [expected, None]}, {"x": None, "nested": []}]
    tensors = ap.read_parquet(tmp_path / "a.parquet", columns=["x"])
    await tensors.write_parquet(tmp_path / "output", schema={"x": tensor_type})
    assert pq.read_table(tmp_path / "output").equals(table.select(["x"]))


async def test_variable_shape_tensor_keeps_its_shape_and_is_written_back(tmp_path):
    storage_type = pa.struct({"data": pa.list_(pa.int8()), "shape": pa.list_(pa.int32(), 2)})
    metadata = {
        "ARROW:extension:name": "arrow.variable_shape_tensor",
        "ARROW:extension:metadata": '{"permutation": [1, 0]}',
    }
    schema = pa.schema([pa.field("x", storage_type, metadata=metadata)])
    table = pa.table({"x": [{"data": range(6), "shape": [2, 3]}]}, schema)
    pq.write_table(table, path := tmp_path / "a.parquet")
    await ap.read_parquet(path).write_parquet(tmp_path / "output", schema=pq.read_schema(path))
    assert read_column(path) == read_column(tmp_path / "output") == [[[0, 3], [1, 4], [2, 5]]]


@pytest.mark.parametrize("list_type", [pa.list_view, pa.large_list_view, pa.large_list])
def test_nanoseconds_are_numpy_values_in_every_list_type(tmp_path, list_type):
    array = pa.array([[1, 2], None, [], [3]], list_type(pa.timestamp("ns")))
    one, two, three = np.array([1, 2, 3], "M8[ns]")
    assert repr(read_array(tmp_path, array)) == repr([[one, two], None, [], [three]])


def test_directory_has_the_files_that_pyarrow_reads(tmp_path):
    names = ["000000_0", "2024/a.parquet", "b.PARQUET", "c.parq", "d.parquet.gzip"]
    hidden_names = ["_a.parquet", ".a.parquet", "_temporary/a.parquet", "2024/.a/a.parquet"]
    contents = {name: make_parquet({"x": [name]}) for name in names + hidden_names}
    write_files(tmp_path / "_root", contents | {"_SUCCESS": b""})
    assert read_column(tmp_path / "_root") == pq.read_table(tmp_path / "_root")["x"].to_pylist()
    assert read_column(tmp_path / "_root") == names


def test_partition_above_a_plain_subdirectory_is_a_column(tmp_path):
    write_files(tmp_path, {"year=2020/batch/a.parquet": make_parquet({"x": [1]})})
    assert list(ap.read_parquet(tmp_path)) == [{"x": 1, "year": "2020"}]


def test_other_file_in_directory_raises_before_the_first_row(tmp_path):
    write_files(tmp_path, {"a.parquet": make_parquet({"x": [1]}), "z.csv": b"x\n2\n"})
    with pytest.raises(ValueError, match=r"z\.csv is in the directory but is not a Parquet file"):
        next(iter(ap.read_parquet(tmp_path)))
    assert read_column(tmp_path / "**/*.parquet") == [1]


@pytest.mark.parametrize("pattern", ["", "**/*.parquet", "[ab]/*.parquet"])
def test_unreadable_subdirectory_raises(tmp_path, monkeypatch, pattern):
    def scan_directory(path, scan=os.scandir):
        if os.path.basename(os.path.normpath(path)) == unreadable_name:
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scan(path)

    write_files(tmp_path, {f"{name}/a.parquet": make_parquet({"x": [name]}) for name in "ab_"})
    monkeypatch.setattr(os, "scandir", scan_directory)  # File modes do not restrict root.
    unreadable_name = "b"
    with pytest.raises(PermissionError):
        read_column(tmp_path / pattern)
    unreadable_name = "_"
    assert read_column(tmp_path) == ["a", "b"]


TABLE_MARKERS = {
    "Delta Lake": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00000-a.metadata.json",
}


@pytest.mark.parametrize("table_format", TABLE_MARKERS)
@pytest.mark.parametrize("pattern", ["", "table", "table/data/k=1", "table/**/*.parquet"])
def test_table_with_transaction_log_is_rejected(tmp_path, table_format, pattern):
    contents = {"data/k=1/a.parquet": make_parquet({"x": [1]}), TABLE_MARKERS[table_format]: b"{}"}
    write_files(tmp_path / "table", contents)
    with pytest.raises(ValueError, match=f"{table_format} table, whose .* deleted"):
        read_column(tmp_path / pattern)
    assert read_column([tmp_path / "table/data/k=1/a.parquet"]) == [1]


@pytest.mark.parametrize("table_format", TABLE_MARKERS)
def test_table_on_s3_is_rejected(s3, table_format):  # noqa: F811
    table = table_format.split()[0]
    s3.put(f"{table}/k=1/a.parquet", make_parquet({"x": [1]}))
    assert read_column(s3.url(f"{table}/"), storage_options=s3.options) == [1]
    s3.put(f"{table}/{TABLE_MARKERS[table_format]}", b"{}")
    for prefix in (f"{table}/", f"{table}/k=1/"):
        with pytest.raises(ValueError, match=f"{table_format} table"):
            read_column(s3.url(prefix), storage_options=s3.options)


def test_remote_directory_follows_the_same_rule(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("t/000000_0", "t/k=1/batch/a.parquet", "t/_a.parquet"):
            archive.writestr(name, make_parquet({"x": [name]}))
    rows = list(ap.read_parquet("zip://t/", storage_options={"fo": str(tmp_path / "a.zip")}))
    assert rows == [{"x": "t/000000_0"}, {"x": "t/k=1/batch/a.parquet", "k": "1"}]
