"""`from_dataframe` with pandas, polars and Arrow."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import aiopipe as ap

TIME = datetime.datetime(2024, 1, 2, 3, 4, 5)
ROWS = [
    {"id": 2**60 + 1, "score": 0.5, "text": "a", "time": TIME, "tags": ["x"], "flag": True},
    {"id": None, "score": None, "text": None, "time": None, "tags": None, "flag": None},
    {"id": 3, "score": 1.5, "text": "", "time": TIME, "tags": [], "flag": False},
]


def create_pandas_frame(rows):
    frame = pd.DataFrame(rows)
    if "id" in frame:
        frame["id"] = pd.array([row["id"] for row in rows], "Int64")
    return frame


def create_chunked_table(rows):
    return pa.Table.from_batches(pa.Table.from_pylist(rows).to_batches(max_chunksize=2))


@pytest.fixture(
    params=[create_pandas_frame, pl.DataFrame, create_chunked_table, pa.RecordBatch.from_pylist]
)
def create_frame(request):
    return request.param


def test_missing_values_are_none(create_frame):
    dataset = ap.from_dataframe(create_frame(ROWS))
    assert list(dataset) == ROWS
    assert list(pickle.loads(pickle.dumps(dataset))) == ROWS
    assert [type(next(iter(dataset))[key]) for key in ("id", "score")] == [int, float]


async def test_shuffled_rows_resume(create_frame):
    def build_dataset():
        frame = create_frame([{"n": n} for n in range(700)])
        return ap.from_dataframe(frame).shuffle(seed=0).shard(2, 1)

    with build_dataset().iterator() as iterator:
        rows = [next(iterator) for _ in range(5)]
    rows += [row async for row in build_dataset().iterator(iterator.checkpoint())]
    assert rows == [{"n": n} for n in ap.range(700).shuffle(seed=0).shard(2, 1)]


def test_appended_rows_are_accepted_and_edits_rejected(create_frame):
    rows = [{"n": n} for n in range(500)]
    with ap.from_dataframe(create_frame(rows[:400])).iterator() as iterator:
        assert list(iterator) == rows[:400]
    checkpoint = iterator.checkpoint()
    dataset = ap.from_dataframe(create_frame(rows))
    assert list(dataset.iterator(checkpoint, allow_changes=True)) == rows[400:]
    rows[101] = {"n": -1}
    with pytest.raises(ap.CheckpointError, match="other values in its first 400 rows"):
        ap.from_dataframe(create_frame(rows)).iterator(checkpoint, allow_changes=True)


def test_mutation_affects_neither_rows_nor_frame():
    frame = create_pandas_frame(ROWS)
    dataset = ap.from_dataframe(frame)
    next(iter(dataset))["tags"].append("y")
    frame.loc[0, "score"] = 9.0
    assert next(iter(dataset)) == {**ROWS[0], "tags": ["x"]}


def test_named_pandas_index_is_a_column():
    frame = pd.DataFrame({"key": pd.Categorical(["a", "a", "b"]), "n": [1, 2, 4]})
    dataset = ap.from_dataframe(frame.groupby("key").sum())
    assert list(dataset) == [{"key": "a", "n": 3}, {"key": "b", "n": 4}]


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_nanoseconds_are_kept(create_frame):
    times = np.array([1_000_000_001, "NaT"], "datetime64[ns]")
    first, second = ap.from_dataframe(create_frame({"time": times}))
    assert (first["time"], second["time"]) == (times[0], None)


@pytest.mark.parametrize(
    ("frame", "error", "message"),
    [
        (pl.LazyFrame({"a": [1]}), TypeError, r"collect\(\)"),
        ({"a": [1]}, TypeError, "type dict"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), ValueError, "'a' twice"),
    ],
)
def test_invalid_frame_is_rejected(frame, error, message):
    with pytest.raises(error, match=message):
        ap.from_dataframe(frame)


BLOCK_PIPELINES = {
    "batch": lambda dataset: dataset.batch(100),
    "permutation": lambda dataset: dataset.shuffle(seed=0).batch(700),
    "buffer": lambda dataset: dataset.shuffle(50, seed=0).batch(33),
    "selection": lambda dataset: dataset.skip(5).shard(3, 1).take(300).batch(7),
    "window": lambda dataset: dataset.window(5, 3),
    "epochs": lambda dataset: dataset.repeat(2).batch(256),
}


@pytest.mark.parametrize("names", [("id", "score", "flag"), ("id", "text"), ("id", "optional")])
@pytest.mark.parametrize("extend_pipeline", BLOCK_PIPELINES.values(), ids=BLOCK_PIPELINES)
def test_block_reads_equal_the_row_path(create_frame, extend_pipeline, names):
    rows = [
        {
            "id": n,
            "score": n / 4,
            "flag": n % 3 == 0,
            "text": str(n),
            "optional": None if n == 600 else n / 2,
        }
        for n in range(1100)
    ]
    rows = [{name: row[name] for name in names} for row in rows]

    def describe_next(iterator):
        try:
            batch = next(iterator)
        except StopIteration:
            return None
        except (TypeError, ValueError) as error:
            return type(error)
        if isinstance(batch, ap.Window):
            return list(batch)
        return {
            name: (getattr(column, "dtype", None), list(column)) for name, column in batch.items()
        }

    with extend_pipeline(ap.from_iterable(rows)).iterator() as iterator:
        expected = list(iter(lambda: describe_next(iterator), None))
    dataset = extend_pipeline(ap.from_dataframe(create_frame(rows)))
    with dataset.iterator() as iterator:
        actual = [describe_next(iterator)]
    with dataset.iterator(iterator.checkpoint()) as iterator:
        actual += iter(lambda: describe_next(iterator), None)
    assert actual == expected
