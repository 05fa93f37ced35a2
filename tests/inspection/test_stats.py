"""Stats, traces, trees and diagrams, on a virtual clock."""

import asyncio
import itertools
import json
from xml.etree import ElementTree

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.testing import outcomes
from tests.support.helpers import SIMULATED_CPU_TIME, make_async, make_failing, run_pending_tasks

pytestmark = pytest.mark.looptime


async def fetch_value(x):
    await asyncio.sleep(0.01)
    return x


def compute_value(x):
    SIMULATED_CPU_TIME.seconds += 0.01
    return x


async def collect_stats(ds, body=None):
    async with ds.iterator(stats=True) as iterator:
        while await outcomes(iterator, 1):
            if body:
                await body(None)
    return iterator.stats()


async def test_processes_are_not_recommended_for_an_async_function():
    stats = await collect_stats(ap.range(20).map(fetch_value, concurrency=2))
    assert stats.bottleneck.advice == 'raise concurrency= from 2, or pass "auto"'


async def test_elements_and_errors_are_counted_at_their_stage():
    ds = (
        ap.range(6).map(make_failing(1, 2)).prefetch(2).flat_map(lambda x: ap.range(x).filter(bool))
    )
    stats = await collect_stats(ds.repeat(2))
    assert [(stage.label, stage.elements, stage.errors) for stage in stats] == [
        ("repeat(2)", 18, 0),
        ("flat_map(<lambda>)", 18, 0),
        ("prefetch(2)", 8, 0),
        ("map(fn)", 8, 4),
        ("range(6)", 12, 0),
        ("filter(bool)", 18, 0),
        ("range(0)", 24, 0),
    ]


@pytest.mark.parametrize(
    ("slow", "advice"), [(fetch_value, "one call at a time"), (compute_value, "process")]
)
@pytest.mark.parametrize("ending", [lambda ds: ds, lambda ds: ds.prefetch(2)])
async def test_own_time_excludes_input_waits_and_identifies_bottleneck(slow, advice, ending):
    stats = await collect_stats(ending(ap.range(10).map(slow).map(abs)))
    after = stats[-3]
    bottleneck_stage = stats[-2]
    assert (bottleneck_stage.own_seconds, after.input_seconds) == pytest.approx(
        (0.1, 0.1), abs=0.001
    )
    assert after.own_seconds < 0.001
    assert (stats.bottleneck.stage, stats.bottleneck.function) == (bottleneck_stage, slow.__name__)
    assert advice in stats.bottleneck.advice
    assert f"map({slow.__name__}), busy" in str(stats).splitlines()[-1]


def create_ten_elements(_=None):
    return ap.range(10)


def create_inner_dataset(_):
    return ap.range(3).map(fetch_value)


def map_sequentially():
    return ap.RateLimit(1, per=0.02)


@pytest.mark.parametrize(
    ("build", "label", "advice"),
    [
        (lambda: ap.range(5).flat_map(create_inner_dataset), "map(fetch_value)", "one call"),
        (lambda: ap.range(6).interleave(create_inner_dataset, 3), "map(fetch_value)", "one call"),
        (
            lambda: ap.range(9).interleave(create_inner_dataset, 3, concurrency=30),
            "map(fetch_value)",
            "one call",
        ),
        (
            lambda: create_ten_elements().interleave(
                lambda x: [compute_value(x)], 1, concurrency=1
            ),
            "interleave",
            "raise",
        ),
        (
            lambda: create_ten_elements().batch(2, max_wait=1, key=compute_value),
            "batch",
            "into a map",
        ),
        (
            lambda: create_ten_elements().map(abs).filter(compute_value).take(9),
            "filter",
            "into a map",
        ),
        (
            lambda: create_ten_elements().map(compute_value).map(fetch_value, concurrency=9),
            "map(compute_value)",
            "process",
        ),
        (lambda: create_ten_elements().map(fetch_value, rate=10**6), "map(fetch", "concurrency="),
        (
            lambda: create_ten_elements().map(make_async(), concurrency=4, rate=map_sequentially()),
            "map(call",
            "rate limit",
        ),
        (lambda: create_ten_elements().throttle(map_sequentially()), "throttle", "rate limit"),
    ],
)
async def test_bottleneck_has_largest_share_and_matching_advice(build, label, advice):
    bottleneck = (await collect_stats(build())).bottleneck
    assert bottleneck.stage.label.startswith(label)
    assert bottleneck.share > 0.5 and advice in bottleneck.advice


async def test_interleave_slots_share_their_rows():
    stats = await collect_stats(
        ap.range(5).interleave(
            lambda _: ap.zip(create_ten_elements(), create_ten_elements()).take(2), 3
        )
    )
    assert [stage.elements for stage in stats] == [10, 5, 10, 10, 10, 10]


@pytest.mark.parametrize("ending", [lambda ds: ds, lambda ds: ds.prefetch(2)])
async def test_active_and_cancelled_waits_are_counted(ending):
    ds = ending(ap.from_iterable([0, 99]).map(asyncio.sleep))
    async with ds.iterator(stats=True) as iterator:
        waiting = asyncio.create_task(outcomes(iterator))
        await run_pending_tasks()
        compute_value(compute_value(None))
        assert iterator.stats().bottleneck.function == "sleep"
        waiting.cancel()
        await asyncio.wait([waiting])
    assert iterator.stats()[-2].own_seconds > 0.02


async def test_loop_body_slower_than_every_stage_is_bottleneck():
    async def body(_):
        SIMULATED_CPU_TIME.seconds += 0.03

    bottleneck = (await collect_stats(ap.range(4).map(compute_value), body)).bottleneck
    assert bottleneck.stage is None and "prefetch()" in bottleneck.advice


async def test_slow_consumer_is_bottleneck():
    stats = await collect_stats(ap.range(20).map(abs).prefetch(2), body=fetch_value)
    assert stats.bottleneck.stage is None and "the loop's body" in str(stats)


async def test_stats_report_buffer_length_and_bytes():
    ds = ap.count().map(lambda _: np.zeros(1000, np.uint8)).prefetch(3)
    async with ds.iterator(stats=True) as iterator:
        assert iterator.stats()[0].elements == 0
        await anext(iterator)
        await run_pending_tasks()
        stats = iterator.stats()
    assert (stats[0].buffered, stats[0].buffered_bytes, stats[0].settings["size"]) == (3, 3000, 3)
    assert "3/3  3.0 kB" in str(stats)


def test_stats_require_opt_in():
    with pytest.raises(RuntimeError, match="stats=True"):
        ap.range(1).iterator().stats()


async def test_trace_spans_on_one_track_are_nested_or_disjoint(tmp_path):
    stats = await collect_stats(ap.range(4).map(fetch_value).prefetch(2).map(compute_value))
    stats.write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [
        (e["tid"], e["ts"], e["ts"] + e["dur"] - 1e-3, e["name"]) for e in events if e["ph"] == "X"
    ]
    assert {"map(compute_value)", "waiting for map(fetch_value)"} <= {span[3] for span in spans}
    assert len({span[0] for span in spans}) == 4
    for one, other in itertools.combinations(sorted(spans), 2):
        assert one[0] != other[0] or other[1] >= one[2] or other[2] <= one[2]


def test_names_are_escaped_in_tree_and_diagram():
    def named(x):
        return x

    named.__name__ = '<script>"&\x1b[2J\n'
    ds = ap.range(3).map(named).concatenate(ap.count()).take(2)
    assert str(ds).splitlines()[2] == r'├─ map(<script>"&\x1b[2J\n)'
    texts = [node.text for node in ElementTree.fromstring(ds._repr_html_()).findall(".//{*}text")]
    assert texts == ["take(2)", "concatenate()", r'map(<script>"&\x1b[2J\n)', "range(3)", "count()"]
    assert (str(ap.Window([1])), ap.Window([1])._repr_html_()) == ("Window([1])", None)


async def test_long_label_is_truncated_only_in_printed_table():
    rate = ap.RateLimit(90_000, per=60)
    stats = await collect_stats(ap.range(3).map(fetch_value, retry=5, timeout=120, rate=rate))
    label = stats[0].label
    assert label.endswith("rate=RateLimit(90000, per=60))")
    assert str(stats).count(f"{label[:59]}…") == 2


async def test_block_reads_from_unbatch_are_counted_and_timed():
    stats = await collect_stats(
        ap.from_arrays(np.zeros((3, 500))).map(compute_value).unbatch().batch(200)
    )
    assert [stage.elements for stage in stats] == [8, 1500, 3, 3]
    assert stats[1].own_seconds < 0.001 and stats[0].input_seconds > 0.03
    assert stats.bottleneck.function == "compute_value"
