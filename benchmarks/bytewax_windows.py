"""The Bytewax side of bench_windows.py. It runs on Python 3.12, without aiopipe.

It prints the minimum seconds of a keyed tumbling sum, and the sorted sums, as JSON.
"""

import datetime as dt
import json
import sys
import time

ORIGIN = dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
WINDOW_SIZE = dt.timedelta(seconds=60)
EVENTS_PER_SECOND = 1000


def make_events(event_count, key_count):
    """Return `(time, key, value)` rows in order of time."""
    keys = [f"sensor-{index}" for index in range(key_count)]
    interval = dt.timedelta(seconds=1) / EVENTS_PER_SECOND
    return [
        (ORIGIN + index * interval, keys[index * 7919 % key_count], index % 97)
        for index in range(event_count)
    ]


def add_value(total, event):
    return total + event[2]


def run_bytewax(events, batch_size):
    from operator import add, itemgetter

    from bytewax import operators
    from bytewax.dataflow import Dataflow
    from bytewax.operators import windowing
    from bytewax.testing import TestingSink, TestingSource, run_main

    flow = Dataflow("sums")
    source = operators.input("events", flow, TestingSource(events, batch_size=batch_size))
    # A constant system time keeps the watermark in event time, and needs no wakeups.
    clock = windowing.EventClock(
        itemgetter(0), dt.timedelta(0), now_getter=lambda: ORIGIN, to_system_utc=lambda _: None
    )
    windower = windowing.TumblingWindower(WINDOW_SIZE, ORIGIN)
    keyed = operators.key_on("key", source, itemgetter(1))
    sums = windowing.fold_window("sum", keyed, clock, windower, int, add_value, add, ordered=False)
    results = []
    operators.output("results", sums.down, TestingSink(results))
    start_time = time.perf_counter()
    run_main(flow)
    seconds = time.perf_counter() - start_time
    return seconds, sorted((key, total) for key, (_, total) in results)


if __name__ == "__main__":
    events = make_events(int(sys.argv[1]), int(sys.argv[2]))
    json.dump(min(run_bytewax(events, size) for size in (1_000, 10_000, 100_000)), sys.stdout)
