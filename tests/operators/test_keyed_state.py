"""A deferred save of keyed state is unaffected by what the stage does before it is encoded."""

import pytest

import aiopipe as ap
from aiopipe.checkpoint import buffer_snapshot
from aiopipe.iteration.position import capture_position
from aiopipe.operators import keyed_snapshot


def get_key(row):
    return row[0] % 5


def get_time(row):
    return row[0]


def append_row(rows, row):
    rows.append(row)
    return rows


def clear_rows(rows):
    times = [row[0] for row in rows]
    for row in rows:
        row.clear()
    return times


WINDOW_OPTIONS = {"time": get_time, "key": get_key}
AGGREGATION = {"initial": [], "reduce": append_row, "combine": list.__iadd__}
OPERATORS = {
    "scan": lambda ds: ds.scan(
        [], lambda rows, row: (append_row(rows, row), len(rows)), ttl=9, **WINDOW_OPTIONS
    ),
    "batch": lambda ds: ds.batch(4, key=get_key, collate=clear_rows),
    "window": lambda ds: ds.window(4, 2, key=get_key, collate=clear_rows),
    "elements": lambda ds: ds.time_window(30, 10, collate=clear_rows, **WINDOW_OPTIONS),
    "aggregates": lambda ds: ds.time_window(30, 10, **WINDOW_OPTIONS, **AGGREGATION),
    "key watermarks": lambda ds: ds.time_window(
        30, 2, watermark="key", **WINDOW_OPTIONS, **AGGREGATION
    ),
}


@pytest.mark.parametrize("saved_count", [1, 7, 18])
@pytest.mark.parametrize("name", OPERATORS)
def test_position_is_unaffected_by_later_updates(name, saved_count, monkeypatch):
    monkeypatch.setattr(buffer_snapshot, "MIN_LENGTH", 1)
    monkeypatch.setattr(keyed_snapshot, "_MAX_LIST_LENGTH", 2)
    dataset = OPERATORS[name](ap.range(100).map(lambda x: [x]))
    with dataset.iterator() as iterator:
        for _ in range(saved_count):
            next(iterator)
        position = capture_position(iterator)
        expected = list(iterator)
    assert position.has_large_buffers
    assert list(dataset.iterator(position.pack_checkpoint())) == expected


def test_unencodable_state_fails_the_save_and_not_the_stream(monkeypatch):
    monkeypatch.setattr(buffer_snapshot, "MIN_LENGTH", 1)
    with ap.range(4).scan(0, lambda _, x: (object(), x), key=bool).iterator() as iterator:
        next(iterator)
        next(iterator)
        position = capture_position(iterator)
        assert list(iterator) == [2, 3]
    with pytest.raises(ap.CheckpointError, match="has no encoding"):
        position.pack_checkpoint()
