"""The cases of stream processing: keyed state, windows, joins and lossy buffers."""

import collections
import functools
import heapq
import itertools
import operator

from common import (
    BATCH_SIZE,
    PYTHON_KINDS,
    Case,
    make_key_getter,
)

import aiopipe as ap

WINDOW_SIZE = 800
WINDOW_SHIFT = 200


def number_item(count, item):
    return count + 1, count


def increment_count(count, _):
    return count + 1


def get_window_count(window):
    return window.value


def scan_by_key(data, ttl=None):
    get_key = make_key_getter(data)
    states = {}
    last_times = {}
    for item in data.items:
        key = get_key(item)
        if ttl:
            time = data.get_index(item)
            if time - last_times.get(key, time) > ttl:
                del states[key]
            last_times[key] = time
        states[key], output = number_item(states.get(key, 0), item)
        yield output


def count_in_windows(data, **options):
    windows = data.ds.time_window(time=data.get_index, initial=0, reduce=increment_count, **options)
    return windows.map(get_window_count)


def count_tumbling_windows(data):
    get_key = make_key_getter(data, 4)
    get_time = data.get_index
    counts = {}
    end = WINDOW_SIZE
    for item in data.items:
        if get_time(item) >= end:
            yield from counts.values()
            counts = {}
            end += WINDOW_SIZE
        key = get_key(item)
        counts[key] = increment_count(counts.get(key, 0), item)
    yield from counts.values()


def count_tumbling_windows_with_polars(data):
    import polars

    times = polars.Series(list(map(data.get_index, data.items)))
    frame = polars.DataFrame({"window": times // WINDOW_SIZE, "key": times % 4})
    return frame.group_by("window", "key").len()["len"].to_list()


def count_sliding_windows(data):
    get_time = data.get_index
    pane_count = WINDOW_SIZE // WINDOW_SHIFT
    pane_totals = collections.deque(maxlen=pane_count)
    for _, pane in itertools.groupby(data.items, lambda item: get_time(item) // WINDOW_SHIFT):
        pane_totals.append(functools.reduce(increment_count, pane, 0))
        yield sum(pane_totals)
    for _ in range(pane_count - 1):
        pane_totals.append(0)
        yield sum(pane_totals)


def make_session_time_getter(data):
    """Return event times with a gap of 10 after every `BATCH_SIZE` items."""
    get_index = data.get_index
    return lambda item: (index := get_index(item)) + index // BATCH_SIZE * 10


def count_sessions(data):
    get_time = make_session_time_getter(data)
    count = 0
    last_time = 0
    for item in data.items:
        time = get_time(item)
        if time - last_time >= 5:
            yield count
            count = 0
        last_time = time
        count = increment_count(count, item)
    yield count


@functools.cache
def get_halves(data):
    return data.items[1::2], data.items[::2]


def join_latest(data):
    left, right = get_halves(data)
    get_time = data.get_index
    right_index = 0
    match = None
    for item in left:
        time = get_time(item)
        while right_index < len(right) and get_time(right[right_index]) <= time:
            match = right[right_index]
            right_index += 1
        yield item, match


def join_with_polars(data):
    import polars

    left, right = get_halves(data)
    left_frame, right_frame = (
        polars.DataFrame({"time": list(map(data.get_index, items))}) for items in (left, right)
    )
    matches = left_frame.join_asof(right_frame.with_row_index(), on="time")["index"]
    return zip(left, map(right.__getitem__, matches.to_list()), strict=True)


STREAM_CASES = [
    Case(
        "scan, keyed",
        lambda d: d.ds.scan(0, number_item, key=make_key_getter(d)),
        scan_by_key,
    ),
    Case(
        "scan, keyed, with ttl",
        lambda d: d.ds.scan(0, number_item, key=make_key_getter(d), ttl=500, time=d.get_index),
        functools.partial(scan_by_key, ttl=500),
        kinds=PYTHON_KINDS,
    ),
    Case(
        "time_window, keyed reduce",
        lambda d: count_in_windows(d, size=WINDOW_SIZE, key=make_key_getter(d, 4)),
        count_tumbling_windows,
        {"polars": count_tumbling_windows_with_polars},
        normalize=sorted,
    ),
    Case(
        "time_window, sliding reduce",
        lambda d: count_in_windows(d, size=WINDOW_SIZE, shift=WINDOW_SHIFT, combine=operator.add),
        count_sliding_windows,
        kinds=PYTHON_KINDS,
    ),
    Case(
        "time_window, session reduce",
        lambda d: d.ds.time_window(
            gap=5,
            time=make_session_time_getter(d),
            initial=0,
            reduce=increment_count,
            combine=operator.add,
        ).map(get_window_count),
        count_sessions,
        kinds=PYTHON_KINDS,
    ),
    Case(
        "merge, sorted",
        lambda d: ap.merge(*map(ap.from_iterable, get_halves(d)), order_by=d.get_index),
        lambda d: heapq.merge(*get_halves(d), key=d.get_index),
    ),
    Case(
        "join_asof",
        lambda d: ap.join_asof(*map(ap.from_iterable, get_halves(d)), time=d.get_index),
        join_latest,
        {"polars": join_with_polars},
    ),
    Case(
        "tee > zip",
        lambda d: ap.zip(*d.ds.tee()),
        lambda d: zip(*itertools.tee(d.items), strict=True),
    ),
    Case(
        "prefetch, drop_oldest",
        lambda d: d.ds.prefetch(64, overflow="drop_oldest"),
        lambda d: collections.deque(d.items, maxlen=64),
        normalize=lambda elements: elements[-64:],
    ),
]
