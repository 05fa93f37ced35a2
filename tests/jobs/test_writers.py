"""The values that `write_jsonl` and `write_csv` write, and `progress`."""

import collections
import csv
import datetime
import decimal
import enum
import gzip
import io
import json
import math
import subprocess
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiopipe as ap
from aiopipe.jobs.outputs.csv import CsvOutput
from aiopipe.jobs.outputs.jsonl import JsonlOutput
from tests.support.helpers import collect_outcomes, make_failing, save_checkpoint_after

Point = collections.namedtuple("Point", "x y")
Sign = enum.StrEnum("Sign", {"EQUALS": "=x"})


@pytest.fixture
def write_jsonl(tmp_path):
    async def write(elements):
        await ap.from_iterable(elements).write_jsonl(tmp_path / "out")
        return (tmp_path / "out").read_text(encoding="utf-8")

    return write


@pytest.fixture
def write_csv(tmp_path):
    async def write(elements, name="out.csv", **options):
        assert await ap.from_iterable(elements).write_csv(tmp_path / name, **options) == len(
            elements
        )
        return (tmp_path / name).read_bytes().decode()

    return write


def parse_cells(text):
    return list(csv.reader(io.StringIO(text, newline="")))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda parts: st.lists(parts) | st.dictionaries(st.text(), parts),
    max_leaves=8,
)


@settings(max_examples=50, deadline=None, database=None)
@given(json_values)
def test_any_json_value_is_written_as_one_exact_line(value):
    (line,) = JsonlOutput("out").encode(value)[0].decode().splitlines()
    assert repr(json.loads(line)) == repr(value)


@pytest.mark.parametrize(
    ("value", "line"),
    [
        ([2**80 + 1, -0.0, 1.0, True], "[1208925819614629174706177,-0.0,1.0,true]"),
        ([math.nan, -math.inf], "[NaN,-Infinity]"),
        ("é\u2028\x85\n", r'"é\u2028\u0085\n"'),
        ("\\\ud800", r'"\\\ud800"'),
        ((np.uint64(2**64 - 1), np.bool_(True), np.str_("a")), '[18446744073709551615,true,"a"]'),
        ({"a": np.float32(0.1), "b": np.float64("nan")}, '{"a":0.10000000149011612,"b":NaN}'),
        (np.arange(4).reshape(2, 2), "[[0,1],[2,3]]"),
        (np.array([None, (1,)], object), "[null,[1]]"),
        (ap.Window([Point(1, Sign.EQUALS)]), '[[1,"=x"]]'),
    ],
)
async def test_write_jsonl_encodes_supported_types(write_jsonl, value, line):
    assert await write_jsonl([value]) == f"{line}\n"


@pytest.mark.parametrize(
    "value",
    [
        {1: "a"},
        {None: "a"},
        b"bytes",
        {1},
        datetime.timedelta(1),
        decimal.Decimal("0.1"),
        np.array([1], "M8[ns]"),
        np.complex64(1),
        object(),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_inexact_json_value_is_rejected(write_jsonl, value):
    with pytest.raises(TypeError, match=r"(?s)element\['a'\]\[1\] .*record 1"):
        await write_jsonl([0, {"a": [0, value]}])


async def test_element_is_encoded_on_arrival(tmp_path):
    row = {}
    await ap.range(3).map(lambda n: row.update(n=n) or row).write_jsonl(tmp_path / "out")
    assert (tmp_path / "out").read_text().split() == ['{"n":0}', '{"n":1}', '{"n":2}']


@settings(max_examples=50, deadline=None, database=None)
@given(
    st.lists(st.text() | st.text(',;"\r\n a') | st.floats() | st.integers() | st.none()),
    st.sampled_from(",;\t"),
)
def test_row_encoding_matches_csv_module(row, delimiter):
    row = [*row, True]
    expected = io.StringIO()
    csv.writer(expected, delimiter=delimiter).writerow(row)
    assert CsvOutput("out", None, delimiter, False).encode(row)[0].decode() == expected.getvalue()


@pytest.mark.parametrize("format_name", ["jsonl", "csv", "tfrecord"])
async def test_compression_parameter_replaces_the_suffix(tmp_path, format_name):
    write = getattr(ap.from_iterable([{"a": "x"}]), f"write_{format_name}")
    await write(tmp_path / "plain.gz", compression=None)
    await write(tmp_path / "compressed", compression="gzip", checkpoint=tmp_path / "job")
    content = gzip.decompress((tmp_path / "compressed").read_bytes())
    assert content == (tmp_path / "plain.gz").read_bytes()
    await write(tmp_path / "zstd", compression="zstd")
    read = getattr(ap, f"read_{format_name}")
    (expected,) = await read(tmp_path / "plain.gz", compression=None).collect()
    assert await read(tmp_path / "zstd", compression="zstd").collect() == [expected]
    with pytest.raises(ap.CheckpointError, match="compression"):
        await write(tmp_path / "compressed", checkpoint=tmp_path / "job")
    with pytest.raises(ValueError, match=f"write_{format_name}: compression must be one of"):
        await write(tmp_path / "invalid", compression="zip")


async def test_written_output_round_trips_through_readers(tmp_path):
    rows = [{"a": "", "b": ""}, {"a": 'x,"y"\r\n', "b": "-1"}, {"a": "\u2028é", "b": ";"}]
    for kind in ("csv", "jsonl"):
        await getattr(ap.from_iterable(rows), f"write_{kind}")(tmp_path / f"out.{kind}.gz")
        assert await getattr(ap, f"read_{kind}")(tmp_path / f"out.{kind}.gz").collect() == rows


@pytest.mark.parametrize(
    ("elements", "options", "expected"),
    [
        ([{"a": 1, "b": 2}, {"b": 4, "a": 3}, {"b": None}], {}, 'a,b|1,2|3,4|"",|'),
        ([{"a": 1}, {"b": 2}], {"columns": ("b", "a")}, "b,a|,1|2,|"),
        ([Point(1, 2), (3, 4)], {}, "x,y|1,2|3,4|"),
        ([(1, 2), [3, 4], np.array([5, 6])], {}, "1,2|3,4|5,6|"),
        ([(1, "a;b")], {"columns": ["n", "s"], "delimiter": ";"}, 'n;s|1;"a;b"|'),
        ([(1, 2)], {"name": "out.TSV"}, "1\t2|"),
        ([(None,)], {}, '""|'),
        ([], {"columns": ["a"]}, "a|"),
        ([], {}, ""),
        ([(np.float64(-0.5), np.int8(-1), np.bool_(1), 2**70)], {}, f"-0.5,-1,True,{2**70}|"),
        ([(datetime.date(2020, 1, 2), decimal.Decimal("-1.10"))], {}, "2020-01-02,-1.10|"),
        ([(np.arange(2), {"k": None})], {}, '"[0,1]","{""k"":null}"|'),
    ],
)
async def test_write_csv_encodes_supported_row_types(write_csv, elements, options, expected):
    assert await write_csv(elements, **options) == expected.replace("|", "\r\n")


async def test_formulas_are_kept_as_text_and_numbers_are_untouched(write_csv):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1", "-1\n=2"]
    formulas += [np.str_("=1"), Sign.EQUALS]
    numbers = [-1, -2.5e-30, -math.inf, np.float32("-inf"), "-1", "+.5", "-1,5", "-2E+3", "a=b"]
    rows = [{"=name": value} for value in formulas + numbers]
    expected = ["'=name", *(f"'{text}" for text in formulas), *map(str, numbers)]
    assert parse_cells(await write_csv(rows)) == [[cell] for cell in expected]
    raw = await write_csv(rows, "raw.csv", escape_formulas=False)
    assert parse_cells(raw) == [[cell.removeprefix("'")] for cell in expected]


@pytest.mark.parametrize(
    ("elements", "options", "error", "message"),
    [
        ([{"a": 1}, {"a": 1, "b": 2}], {}, ValueError, r"\['b'\].*`columns`"),
        ([(1, 2), (3,)], {}, ValueError, "must have 2 values.*got 1"),
        ([(1,), {"a": 1}], {}, TypeError, "no header"),
        (["text"], {}, TypeError, "must be a dict, tuple or list"),
        ([()], {}, ValueError, "empty"),
        ([{1: 2}], {}, TypeError, "keys must be a list of strings"),
        ([(1, b"x")], {}, TypeError, "cell 1 is of type .*bytes"),
        ([], {"columns": "ab"}, TypeError, "columns must be a list"),
        ([], {"columns": ["a", "a"]}, ValueError, "different names"),
        ([], {"delimiter": "::"}, ValueError, "delimiter must be one character"),
    ],
)
async def test_write_csv_rejects_invalid_rows_and_options(
    write_csv, elements, options, error, message
):
    with pytest.raises(error, match=message):
        await write_csv(elements, **options)


@pytest.mark.parametrize("every", [0, 1000])
@pytest.mark.parametrize("invalid", range(3))
async def test_resumed_csv_keeps_one_header_and_column_order(tmp_path, invalid, every):
    def job(*invalid, **options):
        rows = [{"a": 0, "b": 1}, {"b": 3, "a": 2}, {"b": 5, "a": 4}]
        dataset = ap.range(3).map(make_failing(*invalid)).map(rows.__getitem__)
        return dataset.write_csv(
            tmp_path / "out", checkpoint=tmp_path / "job", every=every, **options
        )

    with pytest.raises(ValueError, match="bad"):
        await job(invalid)
    with pytest.raises(ap.CheckpointError, match="delimiter"):
        await job(delimiter=";")
    assert await job() == 3
    assert (tmp_path / "out").read_text().split() == ["a,b", "0,1", "2,3", "4,5"]


def create_progress_bar(dataset, terminal, **options):
    return dataset.progress(
        "rows", file=terminal, mininterval=0, bar_format="{n}/{total} ", **options
    )


def get_displayed_text(terminal):
    return list(dict.fromkeys(terminal.getvalue().split()))


@pytest.mark.parametrize(
    ("dataset", "options", "expected"),
    [
        (ap.range(2), {}, ["0/2", "1/2", "2/2"]),
        (ap.range(2).map(make_failing(0)), {}, ["0/2", "1/2", "2/2"]),
        (ap.range(2).filter(bool), {}, ["0/None", "1/None"]),
        (ap.range(2).filter(bool), {"total": 1}, ["0/1", "1/1"]),
    ],
)
async def test_progress_shows_count_and_total(dataset, options, expected):
    terminal = io.StringIO()
    await collect_outcomes(create_progress_bar(dataset, terminal, **options))
    assert get_displayed_text(terminal) == expected


async def test_progress_resumes_from_saved_count():
    checkpoint = await save_checkpoint_after(create_progress_bar(ap.range(5), io.StringIO()), 3)
    terminal = io.StringIO()
    await collect_outcomes(create_progress_bar(ap.range(5), terminal), checkpoint)
    assert get_displayed_text(terminal) == ["3/5", "4/5", "5/5"]


def test_progress_is_lazy_and_leaks_no_threads():
    terminal = io.StringIO()
    threads = set(threading.enumerate())
    with create_progress_bar(ap.count(), terminal).iterator() as iterator:
        assert terminal.getvalue() == ""
        next(iterator)
    assert terminal.getvalue().endswith("1/None \n")
    assert set(threading.enumerate()) <= threads


def test_progress_leaks_no_semaphore_when_process_exits_abruptly():
    script = (
        "import multiprocessing, os, aiopipe as ap\n"
        "multiprocessing.set_start_method('spawn')\n"
        "list(ap.range(3).progress())\n"
        "os._exit(0)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"3/3" in result.stderr
    assert b"leaked" not in result.stderr


def test_progress_rejects_invalid_options():
    with pytest.raises(TypeError, match="initial"):
        ap.range(1).progress(initial=3)
    with pytest.raises(TypeError, match="description must be a string"):
        ap.range(1).progress(100)
    with pytest.raises(KeyError, match="colr"):
        list(ap.range(1).progress(colr="red"))
