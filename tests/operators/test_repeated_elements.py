"""Mutating an element cannot affect a later occurrence of it."""

import asyncio
import collections
import dataclasses
import datetime as dt
import itertools
import threading

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.operators.batch import window_copies
from tests.support.helpers import save_checkpoint_after


def create_rows(row_count=4):
    return [{"id": index, "visits": []} for index in range(row_count)]


def count_visit(row):
    row["visits"].append(1)
    return len(row["visits"])


class LazyRows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


SOURCES = {
    "list": ap.from_iterable,
    "tuple": lambda rows: ap.from_iterable(tuple(rows)),
    "deque": lambda rows: ap.from_iterable(collections.deque(rows)),
    "getitem": lambda rows: ap.from_iterable(LazyRows(rows)),
    "dict values": lambda rows: ap.from_iterable(dict(enumerate(rows)).values()),
    "function": lambda rows: ap.from_iterable(lambda: rows),
    "object array": lambda rows: ap.from_iterable(np.array(rows, object)),
    "shuffled": lambda rows: ap.from_iterable(rows).shuffle(seed=0),
    "cache": lambda rows: ap.from_iterable(rows).cache(),
    "nested lists": lambda rows: ap.from_iterable([rows]).flat_map(list),
}
REPETITIONS = {
    "repeat": lambda dataset: dataset.repeat(2),
    "infinite repeat": lambda dataset: dataset.repeat().take(8),
    "repeat and shard": lambda dataset: dataset.repeat(4).shard(2, 0),
    "concatenate": lambda dataset: dataset.concatenate(dataset),
    "mix": lambda dataset: ap.mix([dataset, dataset], seed=0),
    "choose": lambda dataset: ap.choose([dataset, dataset], ap.range(2).repeat(4)),
    "merge": lambda dataset: ap.merge(dataset, dataset),
    "zip": lambda dataset: ap.zip(dataset, dataset).flat_map(list),
    "flat_map": lambda dataset: ap.range(2).flat_map(lambda _: dataset),
    "interleave": lambda dataset: ap.range(2).interleave(lambda _: dataset, 2),
}
each_source = pytest.mark.parametrize("create_source", SOURCES.values(), ids=SOURCES)


@each_source
@pytest.mark.parametrize("repeat", REPETITIONS.values(), ids=REPETITIONS)
def test_each_occurrence_is_independent(create_source, repeat):
    assert list(repeat(create_source(create_rows())).map(count_visit)) == [1] * 8
    assert list(repeat(create_source(create_rows()).map(count_visit))) == [1] * 8


@each_source
def test_each_epoch_is_independent(create_source, tmp_path):
    dataset = create_source(create_rows()).map(count_visit)
    assert [list(dataset.iterator(epoch=epoch)) for epoch in range(3)] == [[1] * 4] * 3


def test_restored_first_epoch_does_not_affect_the_second():
    dataset = ap.from_iterable(create_rows()).map(count_visit)
    with dataset.iterator(epoch=0) as iterator:
        next(iterator)
        checkpoint = iterator.checkpoint()
    assert list(dataset.iterator(checkpoint)) == [1] * 3
    assert list(dataset.iterator(epoch=1)) == [1] * 4


def test_resumable_epochs_are_independent(tmp_path):
    dataset = ap.from_iterable(create_rows()).map(count_visit)
    for epoch in range(2):
        with dataset.resumable(tmp_path / "checkpoint", epoch=epoch) as iterator:
            assert list(iterator) == [1] * 4


def test_two_datasets_over_one_list_are_independent():
    rows = create_rows()
    dataset = ap.from_iterable(rows).concatenate(ap.from_iterable(rows)).shuffle(seed=0)
    assert list(dataset.map(count_visit)) == [1] * 8


async def test_single_pass_yields_the_original_items(tmp_path):
    rows = create_rows()
    expected = list(map(id, rows))
    source = ap.from_iterable(rows)
    joined = source.concatenate(ap.from_iterable([]))
    for dataset in (source, source.repeat(1), joined, source.window(2, collate=list).unbatch()):
        assert list(map(id, dataset)) == expected
    assert list(map(id, source.iterator(await save_checkpoint_after(source, 1)))) == expected[1:]
    with source.resumable(tmp_path / "checkpoint") as iterator:
        assert list(map(id, iterator)) == expected


class PlainRow:
    def __init__(self):
        self.value = 0


@dataclasses.dataclass
class RecordRow:
    value: int = 0


@pytest.mark.parametrize("create_source", [ap.from_iterable, ap.from_arrays])
@pytest.mark.parametrize("row_type", [PlainRow, RecordRow])
def test_objects_are_copied(create_source, row_type):
    def increment_value(row):
        row.value += 1
        return row.value

    assert list(create_source([row_type()]).map(increment_value).repeat(3)) == [1, 1, 1]


def test_arrays_and_flat_dicts_are_copied():
    def increment_first(row):
        row[0] += 1
        return int(row[0])

    for rows in ([np.zeros(2)], [{0: 0}], np.zeros((1, 2))):
        assert list(ap.from_iterable(rows).repeat(3).map(increment_first)) == [1, 1, 1]


def test_immutable_values_and_resources_are_shared():
    read_only = np.zeros(2)
    read_only.flags.writeable = False
    locked = PlainRow()
    locked.value = threading.Lock()
    resources = [asyncio.Semaphore(), asyncio.Queue(), locked, create_rows, object()]
    for item in [("a", (1.5, dt.date(2020, 1, 1))), read_only, *resources]:
        assert all(element is item for element in ap.from_iterable([item]).repeat(2))


def count_list_visits(lists):
    return [count_visit({"visits": visits}) for visits in lists]


WINDOWS = {
    "list": lambda rows: rows.window(2, 1, collate=list).flat_map(list).map(count_visit),
    "collate": lambda rows: rows.window(2, 1, collate=lambda w: [*map(count_visit, w)]).unbatch(),
    "default": lambda rows: rows.window(2, 1).flat_map(lambda w: count_list_visits(w["visits"])),
    "stack": lambda rows: rows.window(2, 1, collate=ap.stack).flat_map(
        lambda window: count_list_visits(window["visits"])
    ),
    "keyed": lambda rows: (
        rows.window(2, 1, collate=list, key=lambda _: 0).flat_map(list).map(count_visit)
    ),
    "indexed": lambda rows: (
        rows.window(2, 1, collate=list).shuffle(seed=0).flat_map(list).map(count_visit)
    ),
    "time": lambda rows: (
        rows.time_window(2, 1, time=lambda row: row["id"])
        .flat_map(lambda window: window.elements)
        .map(count_visit)
    ),
}


@pytest.mark.parametrize("count_visits", WINDOWS.values(), ids=WINDOWS)
def test_overlapping_windows_are_independent(count_visits):
    counts = list(count_visits(ap.from_iterable(create_rows())))
    assert len(counts) >= 7
    assert set(counts) == {1}


@pytest.mark.parametrize("immutable", [(), 0])
def test_sliding_time_window_detects_a_later_mutable_element(immutable):
    rows = [(time, [] if time == 5 else immutable) for time in range(9)]
    windows = ap.from_iterable(rows).time_window(3, 1, time=lambda row: row[0])
    lists = [row[1] for window in windows for row in window.elements if row[0] == 5]
    assert count_list_visits(lists) == [1, 1, 1]


def test_overlapping_windows_copy_flat_dicts_among_other_elements():
    def increment_values(window):
        rows = [row for row in window if row is not None]
        for row in rows:
            row["count"] += 1
        return [row["count"] for row in rows]

    rows = [None if index == 4 else {"count": 0} for index in range(9)]
    windows = ap.from_iterable(rows).window(3, 1, drop_remainder=True, collate=increment_values)
    assert list(windows.flat_map(list)) == [1] * 18


@pytest.mark.parametrize(
    ("create_row", "collate", "shift"),
    [
        (lambda index: (index, np.float32(1), "text"), list, 1),
        (lambda index: {"id": index, "visits": []}, list, 2),
        (lambda index: {"id": index}, ap.stack, 1),
        (lambda index: {"vector": np.full(2, index)}, ap.stack, 1),
        (lambda index: {"vector": np.ones(index)}, ap.pad(), 1),
    ],
    ids=["immutable", "no overlap", "stack of scalars", "stack of arrays", "pad"],
)
def test_windows_copy_no_unexposed_element(create_row, collate, shift, monkeypatch):
    def reject_copy(elements):
        pytest.fail(f"{elements} was copied")

    monkeypatch.setattr(window_copies, "copy_elements", reject_copy)
    monkeypatch.setattr(window_copies, "_copy_flat_dicts", reject_copy)
    rows = ap.range(4).map(create_row)
    times = itertools.count()
    assert len(list(rows.window(2, shift, collate=collate))) == 4 // shift
    time_windows = rows.time_window(2, shift, time=lambda _: next(times), collate=collate)
    assert len(list(time_windows)) == (5 if shift == 1 else 2)


@pytest.mark.parametrize(
    "repeat", [lambda dataset: dataset.repeat(2), lambda dataset: dataset.concatenate(dataset)]
)
def test_forwarded_chunks_resume_at_every_position(repeat):
    dataset = repeat(ap.from_iterable(create_rows(3))).map(lambda row: row["id"]).filter(bool)
    expected = [1, 2, 1, 2]
    for count in range(len(expected) + 1):
        with dataset.iterator() as iterator:
            consumed = list(itertools.islice(iterator, count))
            assert consumed + list(dataset.iterator(iterator.checkpoint())) == expected
