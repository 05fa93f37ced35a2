"""Block reads of Parquet and CSV give the elements, errors and checkpoints of the row path."""

import asyncio
import contextlib
import datetime
import itertools
import random
import struct
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiopipe as ap
from aiopipe.checkpoint import blob, buffer_snapshot
from aiopipe.formats.columnar import ColumnarRows
from aiopipe.formats.csv import reader as csv_reader
from aiopipe.formats.csv import typed_columns
from aiopipe.formats.parquet import parallel_decoder
from aiopipe.formats.parquet import reader as parquet_reader
from aiopipe.iteration.position import capture_position
from aiopipe.testing import check_cancellation, check_resume

MAX_BATCH_COUNT = 12
ARROW_COLUMNS = {
    "int8": (pa.int8(), lambda rng: rng.randrange(-128, 128)),
    "int64": (pa.int64(), lambda rng: rng.randrange(-(2**63), 2**63)),
    "uint64": (pa.uint64(), lambda rng: 2**63 if rng.random() < 0.01 else rng.randrange(9)),
    "float16": (pa.float16(), lambda rng: np.float16(rng.random())),
    "float32": (pa.float32(), lambda rng: rng.choice([rng.random(), -0.0, float("nan")])),
    "float64": (pa.float64(), lambda rng: rng.random()),
    "bool": (pa.bool_(), lambda rng: rng.random() < 0.5),
    "nullable": (pa.int32(), lambda rng: None if rng.random() < 0.01 else 1),
    "string": (pa.string(), lambda rng: rng.choice(["a", "", "é", None])),
    "category": (pa.dictionary(pa.int8(), pa.string()), lambda rng: rng.choice("abc")),
    "binary": (pa.binary(), lambda rng: rng.randbytes(2)),
    "date": (pa.date32(), lambda rng: datetime.date(2020, 1, rng.randint(1, 28))),
    "nanoseconds": (pa.timestamp("ns"), lambda rng: rng.randrange(2**60)),
    "list": (pa.list_(pa.int16()), lambda rng: list(range(rng.randrange(3)))),
    "struct": (
        pa.struct({"x": pa.int16(), "y": pa.string()}),
        lambda rng: None if rng.random() < 0.005 else {"x": rng.randrange(9), "y": "y"},
    ),
}
REGULAR_CELLS = {
    int: lambda rng: str(rng.randrange(-1000, 1000)),
    float: lambda rng: rng.choice([repr(rng.random()), "1e-3", "7", "-0.0", "nan", "-inf"]),
    bool: lambda rng: rng.choice(["true", "False", "1", "0", "TRUE"]),
    str: lambda rng: rng.choice(["a", "é b", '"a,b"', '"a ""b"""', "NA", "", '""', " 1 "]),
}
IRREGULAR_CELLS = [
    *["", " ", '""', "+1", " 1\t", "1_0", "0x1f", "0X1", "1.0", "9" * 19, "0" * 5000, '"1"'],
    *["nan(1)", "-nan", "Infinity", "1e999", "1e-999", "1e", ".5", "tRUE", " true", "null"],
    *['"a"b', 'a"b', '"a\nb"', '"1" ', "a,b", "\0", "a\0b", "\udcff", "\ufeff1", "#1", "\u0661"],
]


def write_parquet_file(path, rng, names):
    row_count = rng.choice([0, 5, 90, 300])
    columns = {}
    for name in names:
        data_type, draw_value = ARROW_COLUMNS[name]
        columns[name] = pa.array([draw_value(rng) for _ in range(row_count)], data_type)
    pq.write_table(pa.table(columns), path, row_group_size=rng.choice([70, 1000]))


def create_parquet_source(directory, rng):
    names = rng.sample(sorted(ARROW_COLUMNS), rng.randint(1, 4))
    paths = [directory / f"{index}.parquet" for index in range(rng.randint(1, 3))]
    for path in paths:
        write_parquet_file(path, rng, names if rng.random() < 0.9 else names[::-1][:2])
    if rng.random() < 0.6:
        if rng.random() < 0.2:
            paths[-1].write_bytes(b"PAR1 truncated")
        return ap.read_parquet(paths, file_errors=rng.choice(["raise", "element"]))
    ds = ap.read_parquet(paths, indexed=True, index_directory=directory / "index")
    return rng.choice([ds, ds.shuffle(seed=1), ds.shuffle(seed=1, block_size=64)])


def create_csv_source(directory, rng):
    types = {f"c{index}": rng.choice([*REGULAR_CELLS]) for index in range(rng.randint(1, 4))}
    header = ",".join(types)
    error_rate = rng.choice([0, 0.003, 0.02])
    paths = [directory / f"{index}.csv" for index in range(rng.randint(1, 2))]
    for path in paths:
        lines = [header]
        for _ in range(rng.choice([0, 5, 90, 300])):
            cells = [REGULAR_CELLS[converter](rng) for converter in types.values()]
            if rng.random() < error_rate:
                cells[rng.randrange(len(cells))] = rng.choice(IRREGULAR_CELLS)
            lines.append(",".join(cells))
            if rng.random() < error_rate / 2:
                lines.append(rng.choice(["", "," * (len(types) - 1), header, f"\ufeff{header}"]))
        ending = rng.choice(["\n", "\r\n", "\r"])
        text = ending.join(lines) + rng.choice(["", ending])
        path.write_bytes(text.encode(errors="surrogateescape"))
    return ap.read_csv(paths, types=types, delimiter=",", comment=rng.choice([None, "#"]))


def add_random_steps(ds, rng):
    steps = [
        lambda ds: ds.take(rng.choice([0, 40, 250])),
        lambda ds: ds.skip(rng.choice([1, 50])),
        lambda ds: ds.shard(3, rng.randrange(3)),
        lambda ds: ds.repeat(2),
        lambda ds: ds.concatenate(ds),
        lambda ds: ds.concatenate(ap.from_arrays({"c0": np.arange(20)})),
        *[lambda ds: ds.shuffle(rng.choice([1, 2, 30, 100, 1000]), seed=rng.randrange(9))] * 3,
    ]
    for step in rng.choices(steps, k=rng.randint(0, 3)):
        with contextlib.suppress(ValueError):  # Some orders of `shuffle` and `shard` are rejected.
            ds = step(ds)
    return ds.batch(rng.choice([3, 16, 37, 100]), drop_remainder=rng.random() < 0.2)


def to_comparable(value):
    """Return a value that compares types, dtypes, key order and the bits of floats."""
    if isinstance(value, Exception):
        return type(value), str(value), getattr(value, "__notes__", None)
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.flags.writeable, value.tobytes()
    if isinstance(value, dict):
        return [(key, to_comparable(part)) for key, part in value.items()]
    if isinstance(value, list):
        return list(map(to_comparable, value))
    return type(value), struct.pack("d", value) if type(value) is float else value


def get_comparable_state(checkpoint):
    state = blob.unpack(checkpoint).state
    return {key: repr(value) for key, value in state.items() if "entropy" not in key}


def read_outcomes(ds, checkpoint=None, count=MAX_BATCH_COUNT):
    """Return each batch or error, and the checkpoint after it, which a broken stream lacks."""
    outcomes = []
    checkpoints = []
    with ds.iterator(checkpoint) as iterator:
        for _ in range(count):
            try:
                outcomes.append(to_comparable(next(iterator, None)))
            except Exception as error:
                outcomes.append(to_comparable(error))
            try:
                checkpoints.append(iterator.checkpoint())
            except ap.CheckpointError:
                break
            if outcomes[-1] == to_comparable(None):
                break
    return outcomes, checkpoints


async def read_outcomes_async(ds, count):
    outcomes = []
    async with ds.iterator() as iterator:
        for _ in range(count):
            try:
                outcomes.append(to_comparable(await anext(iterator, None)))
            except Exception as error:
                outcomes.append(to_comparable(error))
    return outcomes


@contextlib.contextmanager
def use_row_path():
    with pytest.MonkeyPatch.context() as patch:
        for plan_class in (csv_reader.ReadCsv, parquet_reader.ReadParquet):
            patch.setattr(plan_class, "is_columnar", lambda plan: False)
        yield


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr("aiopipe.formats.text.BLOCK_SIZE", 500)
    monkeypatch.setattr(csv_reader, "_MIN_ARROW_BYTES", 1)
    monkeypatch.setattr(parquet_reader, "_BATCH_ROWS", 25)
    # Short inputs are decoded on threads too.
    monkeypatch.setattr(pa, "cpu_count", lambda: 3)
    monkeypatch.setattr(typed_columns, "_MIN_THREAD_BYTES", 100)
    monkeypatch.setattr(parallel_decoder, "_MIN_FILE_VALUES", 100)
    monkeypatch.setattr(parallel_decoder, "_MIN_GROUP_VALUES", 1)
    # A checkpoint omits the version of a file that was written within the current clock tick.
    monkeypatch.setattr("aiopipe.files.file._CLOCK_TICK_NS", 0)


@pytest.mark.parametrize("create_source", [create_parquet_source, create_csv_source])
@pytest.mark.parametrize("seed", range(60))
def test_block_reads_match_row_path(tmp_path, short_blocks, create_source, seed):
    rng = random.Random(seed)
    ds = add_random_steps(create_source(tmp_path, rng), rng)
    with use_row_path():
        expected, expected_checkpoints = read_outcomes(ds)
    actual, checkpoints = read_outcomes(ds)
    assert actual == expected
    for checkpoint, expected_checkpoint in zip(checkpoints, expected_checkpoints, strict=True):
        assert get_comparable_state(checkpoint) == get_comparable_state(expected_checkpoint)
    assert asyncio.run(read_outcomes_async(ds, len(expected))) == expected
    if len(checkpoints) > 1:
        count = rng.randrange(1, len(checkpoints))
        resumed, _ = read_outcomes(ds, checkpoints[count - 1], len(expected) - count)
        with use_row_path():
            assert resumed == read_outcomes(ds, checkpoints[count - 1], len(expected) - count)[0]


@pytest.mark.parametrize("converter", [int, float, bool, str])
@pytest.mark.parametrize("has_pyarrow", [True, False])
def test_irregular_cells_match_row_path(
    tmp_path, short_blocks, monkeypatch, converter, has_pyarrow
):
    if not has_pyarrow:
        monkeypatch.setitem(sys.modules, "pyarrow.csv", None)
        monkeypatch.setattr(
            typed_columns, "import_arrow_csv", typed_columns.import_arrow_csv.__wrapped__
        )
    path = tmp_path / "cells.csv"
    for cell in IRREGULAR_CELLS:
        path.write_bytes(f"a,b\n{cell},1\n1,1\n".encode(errors="surrogateescape"))
        ds = ap.read_csv(path, types={"a": converter}, delimiter=",", comment="#").batch(1)
        with use_row_path():
            expected, _ = read_outcomes(ds, count=3)
        assert read_outcomes(ds, count=3)[0] == expected, cell


@pytest.mark.parametrize(("converter", "alphabet"), [(int, "01-+ x_"), (float, "1.e-+ f")])
def test_pyarrow_accepts_only_numbers_that_python_does(converter, alphabet):
    parser = typed_columns.ArrowParser(["a"], [converter], ",", '"', None)
    accepted_count = 0
    for characters in itertools.product(alphabet, repeat=4):
        cell = "".join(characters)
        if columns := parser.parse_columns(f"{cell}\n".encode()):
            assert to_comparable(columns[0][:]) == to_comparable([converter(cell)])
            accepted_count += 1
    assert accepted_count > 50


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_pyarrow_threads_split_lines_at_any_offset(short_blocks, ending):
    parser = typed_columns.ArrowParser(["a"], [int], ",", '"', None)
    for row_count in range(60, 130):
        values = list(range(row_count))
        columns = parser.parse_columns("".join(f"{value}{ending}" for value in values).encode())
        assert columns[0][:] == values


def create_numeric_source(directory, format_name, row_count=3000):
    table = pa.table({"a": np.arange(row_count), "b": np.arange(row_count) / 4})
    path = directory / "numbers"
    if format_name == "csv":
        path.write_text("a,b\n" + "".join(f"{n},{n / 4}\n" for n in range(row_count)))
        return ap.read_csv(path, types={"a": int, "b": float})
    pq.write_table(table, path, row_group_size=700)
    if format_name == "parquet":
        return ap.read_parquet(path)
    return ap.read_parquet(path, indexed=True).shuffle(seed=0, reshuffle=False, block_size=500)


@pytest.mark.parametrize("format_name", ["csv", "parquet", "indexed parquet"])
def test_block_reads_create_no_rows(tmp_path, monkeypatch, format_name):
    source = create_numeric_source(tmp_path, format_name)
    ds = source.skip(10).concatenate(source).take(5000).shard(2, 1).shuffle(300, seed=0)
    monkeypatch.delattr(ColumnarRows, "__getitem__")
    assert [len(batch["a"]) for batch in ds.repeat(2).batch(1024)] == [1024] * 4 + [904]


def test_deferred_save_of_columnar_shuffle_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(buffer_snapshot, "MIN_LENGTH", 10)
    monkeypatch.setattr(buffer_snapshot.BufferSnapshot, "chunk_length", 64)
    ds = create_numeric_source(tmp_path, "parquet").shuffle(500, seed=0).batch(100)
    checkpoint = None
    for _ in range(2):  # After a restore, the buffer has both objects and columns.
        with ds.iterator(checkpoint) as iterator:
            next(iterator)
            position = capture_position(iterator)
            expected = to_comparable(list(iterator))
        assert position.has_large_buffers
        checkpoint = position.pack_checkpoint()
        assert to_comparable(list(ds.iterator(checkpoint))) == expected


def test_rows_before_corrupt_page_are_read(tmp_path):
    path = tmp_path / "corrupt.parquet"
    options = {"use_dictionary": False, "compression": None, "data_page_size": 1000}
    pq.write_table(pa.table({"a": np.arange(20_000)}), path, write_page_checksum=True, **options)
    path.write_bytes(path.read_bytes().replace(struct.pack("2q", 15_000, 15_001), bytes(16)))
    with ap.read_parquet(path).batch(4096).iterator() as iterator:
        assert [next(iterator)["a"][-1] for _ in range(3)] == [4095, 8191, 12287]
        with pytest.raises(ValueError, match="cannot be decoded"):
            next(iterator)


@pytest.mark.parametrize("check", [check_resume, check_cancellation])
async def test_block_reads_satisfy_iterator_contract(tmp_path, short_blocks, check):
    source = create_numeric_source(tmp_path, "csv", row_count=150)
    await check(lambda: source.skip(3).shuffle(40, seed=0).batch(32))
