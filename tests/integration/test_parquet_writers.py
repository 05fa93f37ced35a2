"""Parquet files that pandas, polars and Hugging Face datasets write."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq

import aiopipe as ap


def read_in_new_process(path):
    """The rows' `repr` in a process where no library has registered its extension types."""
    code = "import sys, aiopipe; print(list(aiopipe.read_parquet(sys.argv[1])), end='')"
    return subprocess.check_output([sys.executable, "-c", code, path], text=True)


async def test_pandas_periods_are_text_and_are_written_back(tmp_path):
    frame = pd.DataFrame(
        {
            "month": pd.array(["2020-01", None], "period[M]"),
            "quarter": pd.array(["1969Q4", "2020Q1"], "period[Q]"),
        }
    )
    frame.to_parquet(path := tmp_path / "a.parquet")
    expected = [{"month": "2020-01", "quarter": "1969Q4"}, {"month": None, "quarter": "2020Q1"}]
    assert list(ap.read_parquet(path)) == expected
    assert read_in_new_process(path) == repr(expected)
    await ap.read_parquet(path).write_parquet(tmp_path / "output", schema=pq.read_schema(path))
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "output"), frame)


def test_datasets_arrays_keep_shape_type_and_nulls(tmp_path):
    features = {
        "fixed": datasets.Array2D((2, 2), "int64"),
        "dynamic": datasets.Array3D((None, 1, 2), "float32"),
        "nested": datasets.List(datasets.Array2D((1, 2), "int8")),
    }
    rows = [
        {"fixed": [[1, 2], [3, 2**60 + 1]], "dynamic": [[[0.5, 1.0]]], "nested": [[[1, 2]]]},
        {"fixed": None, "dynamic": None, "nested": None},
    ]
    dataset = datasets.Dataset.from_list(rows, datasets.Features(features))
    dataset.to_parquet(path := tmp_path / "a.parquet")
    assert repr(list(ap.read_parquet(path))) == read_in_new_process(path) == repr(rows)


async def test_polars_values_round_trip(tmp_path):
    frame = pl.DataFrame(
        {
            "array": np.arange(12).reshape(2, 2, 3),
            "enum": pl.Series(["a", None], dtype=pl.Enum(["a"])),
            "unsigned": pl.Series([2**64 - 1, None], dtype=pl.UInt64),
            "decimal": [Decimal("1.25"), None],
            "time": [dt.time(1, 2, 3, 4), None],
            "duration": [dt.timedelta(1), None],
            "timestamp": [dt.datetime(9999, 12, 31, tzinfo=dt.UTC), None],
            "struct": [{"a": [b"x", None]}, None],
        }
    )
    frame.write_parquet(path := tmp_path / "a.parquet")
    assert list(ap.read_parquet(path)) == frame.to_dicts()
    await ap.read_parquet(path).write_parquet(tmp_path / "output")
    assert pl.read_parquet(tmp_path / "output/*.parquet").to_dicts() == frame.to_dicts()
