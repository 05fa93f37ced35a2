"""`from_arrays`: conversion, copies and block reads."""

import tracemalloc

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.sources.arrays import ArrayTable
from tests.support.helpers import (
    to_lists,
)


def make_streamed(dataset):
    return dataset.filter(lambda x: True)


@pytest.fixture
def memory_map(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(400_000.0).reshape(-1, 4))
    return np.load(tmp_path / "rows.npy", mmap_mode="r")


INTERMEDIATE_OPERATORS = {
    "nothing": lambda dataset: dataset,
    "skip": lambda dataset: dataset.skip(3),
    "take": lambda dataset: dataset.take(10_000),
    "shard": lambda dataset: dataset.shard(3, 1, even="pad"),
    "repeat": lambda dataset: dataset.take(11).repeat(),
    "shuffle": lambda dataset: dataset.shuffle(seed=0),
    "all": lambda dataset: dataset.shuffle(seed=0).repeat().shard(2, 1),
}


@pytest.mark.parametrize(
    "apply_operator", INTERMEDIATE_OPERATORS.values(), ids=INTERMEDIATE_OPERATORS
)
@pytest.mark.parametrize("windowed", [False, True])
def test_batches_create_no_rows_and_use_bounded_memory(
    memory_map, apply_operator, windowed, monkeypatch
):
    dataset = ap.from_arrays({"x": memory_map, "y": memory_map[:, 1]})
    dataset = apply_operator(dataset.window(5, 1, drop_remainder=True) if windowed else dataset)
    expected = to_lists(list(make_streamed(dataset).batch(8).take(3)))
    monkeypatch.delattr(ArrayTable, "read_rows")
    monkeypatch.delattr(ArrayTable, "read_window")
    list(dataset.batch(8).take(3))  # Excludes one-time allocations from the measurement.
    tracemalloc.start()
    try:
        assert to_lists(list(dataset.batch(8).take(3))) == expected
        assert tracemalloc.get_traced_memory()[1] < memory_map.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("source", [ap.from_arrays, ap.from_iterable])
@pytest.mark.parametrize(
    "read",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.batch(2),
        lambda dataset: dataset.window(2, 1).map(lambda window: window[0]),
        lambda dataset: dataset.window(2, 1, 1, True).batch(2),
    ],
)
def test_mutating_an_element_affects_neither_source_nor_other_elements(source, read):
    array = np.zeros((4, 2))
    for element in read(source(array)):
        assert not element.any()
        element += 1
    assert not array.any()


def test_object_rows_are_copied():
    rows = [[1], [2, 3]]
    for row in ap.from_arrays(rows):
        row.clear()
    assert rows == [[1], [2, 3]]


def test_lists_are_converted_only_if_lossless():
    dataset = ap.from_arrays({"n": [[1, 2], [3, 4]], "text": ["a\0", "b"], "any": [None, "c"]})
    (batch,) = dataset.batch(2)
    assert batch["n"].shape == (2, 2)
    assert (batch["text"], batch["any"]) == (["a\0", "b"], [None, "c"])


def test_data_frame_is_rejected_if_conversion_rounds_integers():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"id": [3, 2**60 + 1], "x": [0.5, 1e300]})
    assert to_lists(list(ap.from_arrays(frame[:1]))) == [[3, 0.5]]
    assert to_lists(list(ap.from_arrays(dict(frame))))[1] == {"id": 2**60 + 1, "x": 1e300}
    for rounded in (frame, pandas.Series([2**60 + 1, None], dtype="Int64")):
        with pytest.raises(ValueError, match="may not fit exactly in float64"):
            ap.from_arrays(rounded)


def test_stats_count_rows_of_blocks():
    with ap.from_arrays(np.arange(10)).skip(1).batch(4).iterator(stats=True) as iterator:
        list(iterator)
    assert [stage.elements for stage in iterator.stats()] == [3, 9, 9]


@pytest.mark.parametrize(
    ("build_dataset", "error", "message"),
    [
        (lambda: ap.from_arrays((np.ones(2), [1])), ValueError, r"2 for structure\[0\] and 1 for"),
        (lambda: ap.from_arrays({"x": 3}), TypeError, r"structure\['x'\] must be an array"),
        (lambda: ap.from_arrays({}), TypeError, "must be an array"),
        (lambda: ap.range(3).shard(2, 2), ValueError, r"below count \(2\), got 2"),
        (lambda: ap.range(3).shard(2, 0, even=True), ValueError, "'drop', 'pad'"),
        (lambda: ap.range(3).split([0.5, 0.4], seed=0), ValueError, "add up to 1"),
        (lambda: ap.range(3).split([1], seed=None), TypeError, "seed must be an integer"),
        (lambda: ap.zip(), ValueError, "at least one"),
        (lambda: ap.zip([1], ap.count()), TypeError, "must be a Dataset"),
    ],
)
def test_invalid_arguments_raise_at_build_time(build_dataset, error, message):
    with pytest.raises(error, match=message):
        build_dataset()
