"""`read_parquet` and `write_parquet`."""

import datetime as dt
import gzip
import json
import random
import uuid
import zipfile
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiopipe as ap
from tests.support.binary_files import make_parquet, read_outcomes
from tests.support.helpers import collect_outcomes, save_checkpoint_after

NOON = dt.datetime(2020, 1, 2, 12, 0, 0, 5)
COLUMNS = {
    "int": pa.array([2**63 - 1, None, -1]),
    "uint": pa.array([2**64 - 1, 0, 1], pa.uint64()),
    "float": pa.array([0.1, 2.0, float("inf")], pa.float32()),
    "bool": pa.array([True, None, False]),
    "text": pa.array(["é", None, ""]),
    "category": pa.array(["a", None, "a"]).dictionary_encode(),
    "bytes": pa.array([b"\0", None, b""]),
    "decimal": pa.array([Decimal("1.10"), None, Decimal(2)]),
    "time": pa.array([NOON, None, NOON], pa.timestamp("us", "UTC")),
    "clock": pa.array([NOON.time(), None, None]),
    "lists": pa.array([[[1], None, []], None, [[2, None]]]),
    "pair": pa.array([[1, 2], [5, 6], [3, 4]], pa.list_(pa.int8(), 2)),
    "struct": pa.array([{"a": [{"b": 1}]}, None, {"a": None}]),
    "map": pa.array([[("k", 1)], None, []], pa.map_(pa.string(), pa.int64())),
    "a.b": pa.nulls(3),
}


@pytest.fixture
def save_file(tmp_path):
    def save(content, name="a.parquet"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


async def test_values_match_pyarrow_from_any_row(save_file):
    path = save_file(make_parquet(COLUMNS))
    dataset = ap.read_parquet(path)
    expected = pq.ParquetFile(path).read().to_pylist()
    for count in range(3):
        assert repr(
            await collect_outcomes(dataset, await save_checkpoint_after(dataset, count))
        ) == repr(expected[count:])


async def test_nanosecond_values_survive_checkpoint(save_file):
    times = pa.array([1, None], pa.timestamp("ns"))
    path = save_file(make_parquet({"t": times, "l": pa.ListArray.from_arrays([0, 2, 2], times)}))
    dataset = ap.read_parquet(path).window(2, 1, collate=list)
    first = np.datetime64(1, "ns")
    assert (await collect_outcomes(dataset))[0][0] == {"t": first, "l": [first, None]}
    assert await collect_outcomes(dataset, await save_checkpoint_after(dataset, 1)) == [
        [{"t": None, "l": []}]
    ]


async def test_restore_resumes_in_any_batch_of_any_row_group(save_file):
    dataset = ap.read_parquet(save_file(make_parquet({"n": range(12_000)}, row_group_size=5000)))
    for count in (4096, 4500, 5000, 9999):
        remaining = [
            row["n"] async for row in dataset.iterator(await save_checkpoint_after(dataset, count))
        ]
        assert remaining == list(range(count, 12_000))


def test_columns_keep_given_order_and_unknown_selection_raises(save_file):
    path = save_file(make_parquet(COLUMNS))
    assert list(next(iter(ap.read_parquet(path, columns=["a.b", "int"])))) == ["a.b", "int"]
    assert "got 'itn'" in str(read_outcomes(ap.read_parquet(path, columns=["itn"]))[1])
    assert "count 1, got 1" in str(read_outcomes(ap.read_parquet(path, row_groups=range(2)))[1])
    duplicated = save_file(make_parquet(pa.table([[1], [2], [3]], names=["a", "a", "b"])))
    assert "got 'a' twice" in str(read_outcomes(ap.read_parquet(duplicated))[1])
    assert list(ap.read_parquet(duplicated, columns=["b"])) == [{"b": 3}]


@pytest.mark.parametrize(
    "options", [{"columns": "a"}, {"columns": []}, {"columns": ["a", "a"]}, {"row_groups": [-1]}]
)
def test_invalid_argument_is_rejected_at_construction(options):
    with pytest.raises((TypeError, ValueError), match=f"read_parquet: {next(iter(options))}"):
        ap.read_parquet("a", **options)


def test_compression_suffix_applies_to_pages_or_file(save_file):
    content = make_parquet({"n": [1]}, compression="gzip")
    assert list(ap.read_parquet(save_file(content, "a.parquet.gzip"))) == [{"n": 1}]
    assert list(ap.read_parquet(save_file(gzip.compress(content), "a.parquet.gz"))) == [{"n": 1}]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.array([b"a", b"\xff", b"b"]).view(pa.string()), "cannot be converted to Python"),
        (pa.array([0, 2**62, 1], pa.timestamp("us")), "cannot be converted to Python"),
        (pa.array([b"a", bytes(1500), b"b"]), "max_record_size=1000"),
    ],
)
def test_invalid_row_is_element_error(save_file, column, message):
    path = save_file(make_parquet({"v": column}, write_statistics=False))
    actual, error = read_outcomes(ap.read_parquet(path, max_record_size=1000))
    assert [*map(type, actual), error] == [dict, ValueError, dict, None]
    assert message in str(actual[1]) and "a.parquet, row 2" in actual[1].__notes__[0]


def test_row_group_of_oversized_rows_is_not_read(save_file):
    content = make_parquet({"v": [random.randbytes(50_000), b"a"]}, row_group_size=1)
    corrupted = content[:4] + bytes(1000) + content[1004:]
    (rejection, after), error = read_outcomes(
        ap.read_parquet(save_file(corrupted), max_record_size=1000)
    )
    assert "max_record_size" in str(rejection) and (after, error) == ({"v": b"a"}, None)


def test_oversized_row_does_not_drop_valid_rows_of_its_group(save_file):
    path = save_file(make_parquet({"n": [1, 2], "v": [random.randbytes(50_000), b"a"]}))
    with pytest.raises(ValueError, match=r"row group 0.*max_record_size"):
        list(ap.read_parquet(path, max_record_size=1000).ignore_errors())
    assert list(ap.read_parquet(path, columns=["n"], max_record_size=1000)) == [{"n": 1}, {"n": 2}]


def test_truncated_or_corrupt_file_is_a_fatal_error(save_file):
    full_content = make_parquet({"n": range(100)}, write_page_checksum=True, compression=None)
    for cut in (0, 2, 4, 100, len(full_content) - 1):
        assert type(read_outcomes(ap.read_parquet(save_file(full_content[:cut])))[1]) is EOFError
    assert "must start with b'PAR1'" in str(
        read_outcomes(ap.read_parquet(save_file(b"a,b\n1,2\n")))[1]
    )
    assert "CRC" in str(
        read_outcomes(ap.read_parquet(save_file(full_content[:99] + b"\1" + full_content[100:])))[1]
    )


def test_fuzzed_files_raise_only_documented_errors(save_file):
    rng = random.Random(0)
    full_content = make_parquet(COLUMNS, store_schema=False)
    kinds = set()
    for _ in range(200):
        content = bytearray(full_content)
        content[rng.randrange(len(full_content))] = rng.randrange(256)
        actual, error = read_outcomes(ap.read_parquet(save_file(content)))
        kinds |= set(map(type, [*actual, error]))
    assert kinds - {EOFError} == {dict, ValueError, type(None)}


@pytest.fixture(params=["in one part", "in a part each", "in a row group each"])
def write_values(request, tmp_path, monkeypatch):
    """Write `values` as a column, and return what pyarrow reads."""

    async def write_column(values, **options):
        if request.param == "in a part each":
            options.update(checkpoint=tmp_path / "job", every=0)
        if request.param == "in a row group each":
            monkeypatch.setattr("aiopipe.jobs.outputs.parquet.ParquetOutput.chunk_bytes", 1)
        dataset = ap.from_iterable([{"v": value} for value in values])
        assert await dataset.write_parquet(tmp_path / "out", **options) == len(values)
        first, *others = map(pq.read_schema, (tmp_path / "out").iterdir())
        assert all(other == first for other in others)
        return pq.read_table(tmp_path / "out")["v"].to_pylist()

    return write_column


@pytest.mark.parametrize(
    "values",
    [
        [None, "é", None],
        [2**63 - 1, None, -(2**63)],
        [float("nan"), None, 0.1],
        [[], None, [None], [b"a"]],
        [{"a": None}, {"a": [1]}, None],
        [NOON, None],
        [NOON.date()],
        [NOON - dt.datetime(2020, 1, 1)],
        [Decimal("1.5"), Decimal("100.5")],
        [uuid.UUID(int=5)],
        [1, 2**64 - 1, None, 0],
        [{"a": [1], "b": -1}, {"a": [2**63], "b": -2}],
        [[], [("a", 1), ("b", None)], [("c", None)], None, []],
        [[("a", None)], [("b", 1)]],
        [{"a": [[("a", None)]]}, {"a": [[("b", 1)]]}],
        [[(1, [{"a": "x"}])], [(2, [])]],
    ],
    ids=repr,
)
async def test_values_round_trip_exactly(write_values, values):
    assert repr(await write_values(values)) == repr(values)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 1.5], [1.0, 1.5]),
        ([0, Decimal("1.25"), 10**15], [0, Decimal("1.25"), 10**15]),
        ([np.float32(0.5), 0.1], [0.5, 0.1]),
        ([np.int8(1), 1000], [1, 1000]),
        ([[("a", 1)], [("b", 0.5)]], [[("a", 1.0)], [("b", 0.5)]]),
        ([{}, {"a": 1}, {}], [{"a": None}, {"a": 1}, {"a": None}]),
        ([{"a": 1}, {"b": "x"}], [{"a": 1, "b": None}, {"a": None, "b": "x"}]),
        ([(1, 2), np.arange(1, dtype=">i4")], [[1, 2], [0]]),
        ([np.eye(2, dtype=np.float32)], [[[1, 0], [0, 1]]]),
        ([np.ma.array([1, 2], mask=[0, 1])], [[1, None]]),
        ([np.array(["a"]), [np.str_("b")]], [["a"], ["b"]]),
        ([np.float32([0.5]), None, np.float64([0.1])], [[0.5], None, [0.1]]),
        ([np.int8([1]), np.int64([2**40])], [[1], [2**40]]),
        ([np.uint64([2**64 - 1]), np.uint64([])], [[2**64 - 1], []]),
        ([[{"a": 1}], [None, {"a": 0.5}]], [[{"a": 1.0}], [None, {"a": 0.5}]]),
        ([NOON.replace(tzinfo=dt.UTC), None], [NOON.replace(tzinfo=dt.UTC), None]),
    ],
    ids=repr,
)
async def test_schema_fits_all_rows_at_any_commit_interval(write_values, values, expected):
    assert await write_values(values) == expected


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1, 1.5], pa.int64()),
        ([1, 300], pa.int8()),
        ([0.5, 0.1], pa.float32()),
        ([NOON.date(), NOON], pa.date32()),
        ([None, NOON], pa.timestamp("s")),
        ([None, 5], pa.timestamp("us")),
        ([{"a": 1}, {"a": 1, "b": 2}], pa.struct({"a": pa.int64()})),
        ([[1], [1.5]], pa.list_(pa.int64())),
        ([np.float32([0.5]), np.float64([0.1])], pa.list_(pa.float32())),
        ([np.int64([1, 2]), np.int64([1, 2, 3])], pa.list_(pa.int64(), 2)),
        ([[1, 2], [1]], pa.list_(pa.int64(), 2)),
        ([{"a": [1]}, {"a": [1.5]}], pa.struct({"a": pa.list_(pa.int64())})),
        ([{"a": 1}, {"a": True}], None),
        ([NOON.replace(tzinfo=dt.UTC), NOON], None),
        ([0.5, -(2**53) - 1], None),
        ([0.5, 2**64 + 1], None),
        ([np.datetime64(1, "ns"), np.float32(1)], None),
        ([{"a": np.array([1], "M8[ns]")}, {"a": np.zeros(1)}], None),
        ([0.5, 2**53 + 1], None),
        ([1, 2**64], None),
        ([2**63, -1], None),
        ([[("a", 1)], [("b", "text")]], None),
        ([[("a", 1)], ["bc"]], None),
        ([[("a", 1)], [None]], None),
        ([[("a", 1)], [(None, 1)]], None),
        ([None, {"a": [[None]]}], pa.struct({"a": pa.list_(pa.map_(pa.string(), pa.int8()))})),
        ([None, {"b": 1}], pa.struct({"a": pa.map_(pa.string(), pa.int8())})),
        ([np.datetime64(0, "us"), np.datetime64(1, "ns")], pa.timestamp("us")),
        ([[[1, 2]], [[1], [2]]], pa.fixed_shape_tensor(pa.int8(), [1, 2])),
        ([1.5, True], None),
        ([1, "1"], None),
        (["a", b"a"], None),
        ([["a"], "bc"], None),
        ([[1], {1}], None),
        ([NOON, NOON.replace(tzinfo=dt.UTC)], None),
        ([NOON.date(), NOON], None),
        (["a", "\ud800"], None),
        ([None, object()], None),
    ],
    ids=lambda value: ascii(value).split(" at ")[0],
)
async def test_lossy_conversion_is_rejected(write_values, values, kind):
    with pytest.raises(ValueError, match="row 2, column 'v': cannot store"):
        await write_values(values, schema=kind and {"v": kind})


async def test_schema_widens_for_late_value_in_row_group(tmp_path):
    rows = [{"a": 1, "b": {"x": None}}] * 500 + [{"a": 0.5, "b": {"x": [1]}, "c": "new"}]
    await ap.from_iterable(rows).write_parquet(tmp_path / "out")
    assert pq.read_table(tmp_path / "out").to_pylist() == [{"c": None, **row} for row in rows]


async def test_widening_never_changes_an_earlier_value(write_values):
    with pytest.raises(ValueError, match="column 'v': cannot store"):
        await write_values([2**53 + 1, 0.5])


@pytest.mark.parametrize("value", [{}, [{}], {"a": {}, "b": 1}], ids=repr)
async def test_empty_dict_round_trips(write_values, tmp_path, value):
    await write_values([value, None, value])
    assert [row["v"] for row in ap.read_parquet(tmp_path / "out")] == [value, None, value]


async def test_timestamps_read_from_int96_are_written_in_microseconds(write_values):
    values = [np.datetime64(NOON, "ns"), dt.datetime(9999, 12, 31)]
    assert await write_values(values, schema={"v": pa.timestamp("us")}) == [NOON, values[1]]


@pytest.mark.parametrize(
    ("wrap", "max_depth"), [(lambda value: [value], 49), (lambda value: {"a": value}, 98)]
)
async def test_nesting_is_written_only_if_it_reads_back(tmp_path, wrap, max_depth):
    value = 1
    for _ in range(max_depth):
        value = wrap(value)
    await ap.from_iterable([{"v": value}]).write_parquet(tmp_path / "readable")
    assert list(ap.read_parquet(tmp_path / "readable")) == [{"v": value}]
    too_deep = ap.from_iterable([{"v": wrap(value)}])
    for schema in (None, {"v": pa.infer_type([wrap(value)])}):
        with pytest.raises(ValueError, match="cannot be read back"):
            await too_deep.write_parquet(tmp_path / "unreadable", schema=schema)
    assert not (tmp_path / "unreadable").exists()


@pytest.mark.parametrize(
    "create_row",
    [
        lambda index: {f"word{index}": 1},
        lambda index: {"v": [{f"word{index}": 1}]},
        lambda index: {"v": {f"group{index % 50}": {f"word{index}": 1}}},
    ],
    ids=["top level", "in a list", "in many dicts"],
)
async def test_too_many_sparse_keys_raise(tmp_path, create_row):
    with pytest.raises(ValueError, match=r"distinct keys.*schema="):
        await ap.range(1100).map(create_row).write_parquet(tmp_path / "out")


async def test_many_keys_are_written_if_dense_or_declared_as_a_map(tmp_path):
    counts = {f"word{index}": index for index in range(1100)}
    await ap.from_iterable([{"v": counts}]).write_parquet(tmp_path / "dense")
    assert list(ap.read_parquet(tmp_path / "dense")) == [{"v": counts}]
    rows = ap.from_iterable([{"v": {word: count}} for word, count in counts.items()])
    await rows.write_parquet(tmp_path / "map", schema={"v": pa.map_(pa.string(), pa.int64())})
    assert list(ap.read_parquet(tmp_path / "map")) == [{"v": [pair]} for pair in counts.items()]


@pytest.mark.parametrize("name", ["000000_0", "2024/a.parquet"])
async def test_output_directory_with_other_parquet_files_is_rejected(tmp_path, name):
    (tmp_path / "out/2024").mkdir(parents=True)
    (tmp_path / "out" / name).write_bytes(make_parquet({"n": [1]}))
    with pytest.raises(FileExistsError, match=name):
        await ap.from_iterable([{"n": 2}]).write_parquet(tmp_path / "out", overwrite=True)


async def test_failed_widening_leaves_all_parts_unchanged(tmp_path):
    dataset = ap.from_iterable([{"v": 1}, {"v": -1}, {"v": 2**63}])
    options = {"path": tmp_path / "out", "checkpoint": tmp_path / "job", "every": 0}
    with pytest.raises(ValueError, match="cannot store -1"):
        await dataset.write_parquet(**options)
    await dataset.write_parquet(**options, convert=lambda row: {"v": row["v"] // 2})
    assert [row["v"] for row in ap.read_parquet(tmp_path / "out")] == [1, -1, 2**62]


async def test_keys_are_never_dropped(tmp_path):
    dataset = ap.from_iterable([{"a": 1}, {"b": 2}])
    path = tmp_path / "out"
    with pytest.raises(ValueError, match="row 2 has the key 'b'"):
        await dataset.write_parquet(path, schema={"a": pa.int64()})
    with pytest.raises(ValueError, match=r"row 2, column 'a'.*not nullable"):
        await dataset.write_parquet(
            path, schema=[pa.field("a", pa.int8(), False), ("b", pa.int8())]
        )
    for rows in ([{1: 1}], [{}], [5]):
        with pytest.raises((TypeError, ValueError), match=r"row 1|write_parquet"):
            await ap.from_iterable(rows).write_parquet(path)
    assert list(tmp_path.iterdir()) == []
    await dataset.write_parquet(path, checkpoint=tmp_path / "job", every=0)
    assert await ap.read_parquet(path).collect() == [{"a": 1, "b": None}, {"a": None, "b": 2}]


async def test_row_is_copied_on_arrival(tmp_path):
    row = {"list": [], "array": np.zeros(1)}

    def change(n):
        row["list"].append(n)
        row["array"] += 1
        return row

    await ap.range(2).map(change).write_parquet(tmp_path / "out")
    expected = [{"list": [0], "array": [1]}, {"list": [0, 1], "array": [2]}]
    assert await ap.read_parquet(tmp_path / "out").collect() == expected


async def test_nested_values_are_copied_in_every_row(tmp_path):
    shared = {"turns": [{"text": "a"}], "pair": ([1], [2])}

    def change(n):
        shared["turns"][0]["text"] += "a"
        shared["pair"][0].append(n)
        return {"v": shared if n == 1 else None}

    await ap.range(3).map(change).write_parquet(tmp_path / "out")
    written = {"turns": [{"text": "aaa"}], "pair": [[1, 0, 1], [2]]}
    assert pq.read_table(tmp_path / "out")["v"].to_pylist() == [None, written, None]


@pytest.mark.parametrize(
    "value",
    ["x" * 8000, bytes(8000), [0] * 1000, np.zeros((2, 500)), {"a": [{"b": ["x" * 8000]}]}],
    ids=lambda value: type(value).__name__,
)
async def test_row_group_is_bounded_by_size_of_any_column(tmp_path, monkeypatch, value):
    monkeypatch.setattr("aiopipe.jobs.outputs.parquet.ParquetOutput.chunk_bytes", 20_000)
    await ap.from_iterable([{"v": value}] * 9).write_parquet(tmp_path / "out")
    assert pq.read_metadata(*(tmp_path / "out").iterdir()).num_row_groups == 3


async def test_file_round_trips_with_its_own_schema(save_file, tmp_path):
    path = save_file(
        make_parquet({**COLUMNS, "ns": pa.array([1, None, 3], pa.timestamp("ns", "UTC"))})
    )
    await ap.read_parquet(path).write_parquet(tmp_path / "o[1]", schema=pq.read_schema(path))
    assert pq.read_table(tmp_path / "o[1]").equals(pq.read_table(path))
    assert len(await ap.read_parquet(tmp_path / "o[1]").collect()) == 3


async def test_empty_output_is_readable(write_values):
    assert await write_values([], schema={"v": pa.int8()}) == []


async def test_partition_directories_become_columns_for_any_paths_form(tmp_path):
    rows = [
        {"n": 1, "year": "2020", "code": "007"},
        {"n": 2, "year": "2020", "code": "a/b=c"},
        {"n": 3, "year": "2021", "code": None},
    ]
    root = tmp_path / "run=1" / "t[1]"
    pq.write_to_dataset(pa.Table.from_pylist(rows), root, partition_cols=["year", "code"])
    files = sorted(root.rglob("*.parquet"))
    (root / "_temporary").mkdir()
    (root / "_temporary" / "a.parquet").write_bytes(files[0].read_bytes())
    for dataset in (
        ap.read_parquet(root),
        ap.read_parquet(tmp_path / "*/*/year=*/*/*.parquet"),
        ap.list_files(files).flat_map(ap.read_parquet),
    ):
        assert await collect_outcomes(dataset) == rows
        assert await collect_outcomes(dataset, await save_checkpoint_after(dataset, 1)) == rows[1:]
    with pytest.raises(FileExistsError, match="year=202"):  # Its rows would be duplicated.
        await ap.read_parquet(root).write_parquet(root, overwrite=True)
    for columns in (["code"], ["year", "n"]):
        actual = await collect_outcomes(ap.read_parquet(root, columns=columns))
        assert repr(actual) == repr([{name: row[name] for name in columns} for row in rows])


async def test_partitions_are_found_below_a_url(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("t/n=9/k=a/0.parquet", make_parquet({"n": [1]}))
        archive.writestr("t/_other/0.parquet", make_parquet({"n": [2]}))
    dataset = ap.read_parquet("zip://t/", storage_options={"fo": str(tmp_path / "a.zip")})
    assert await collect_outcomes(dataset) == [{"n": 1, "k": "a"}]


async def test_named_pandas_range_index_becomes_column(tmp_path):
    index = {"kind": "range", "name": "id", "start": 10, "stop": 20, "step": 2}
    table = pa.table({"n": range(5)}, metadata={"pandas": json.dumps({"index_columns": [index]})})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2)
    dataset = ap.read_parquet(tmp_path)
    rows = [{"n": n, "id": 10 + 2 * n} for n in range(5)]
    assert await collect_outcomes(dataset) == rows
    assert await collect_outcomes(dataset, await save_checkpoint_after(dataset, 3)) == rows[3:]
