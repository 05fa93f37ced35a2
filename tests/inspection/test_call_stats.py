"""What maps tell `iterator(stats=True)`. Time is real here, and only lower bounds are tested."""

import asyncio
import json
import time

import pytest

import aiopipe as ap
from aiopipe.testing import outcomes
from tests.support.helpers import make_async, make_failing, run_pending_tasks

SECONDS = 0.02
RETRY_WITHOUT_BACKOFF = ap.Retry(3, backoff=0)


async def wait_and_return(x):
    await asyncio.sleep(SECONDS)
    return x


async def collect_stats(ds):
    async with ds.iterator(stats=True) as iterator:
        await outcomes(iterator)
    return iterator.stats()


def spans_of_calls(stats, path):
    stats.write_trace(path)
    return [e for e in json.loads(path.read_text())["traceEvents"] if e.get("cat") == "call"]


@pytest.mark.parametrize("retry", [None, 2])
@pytest.mark.parametrize("where", ["loop", "thread", "process", "thread, then loop"])
async def test_concurrent_calls_are_timed_and_traced_side_by_side(where, retry, tmp_path):
    def blocks(x):
        # Until both processes have started, there is nothing to overlap with.
        (tmp_path / f"began {x}").touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.001)
        time.sleep(SECONDS)

    fn = {"loop": wait_and_return, "thread, then loop": lambda x: wait_and_return(x)}.get(
        where, blocks
    )
    executor = where if fn is blocks else None
    stats = await collect_stats(ap.range(6).map(fn, concurrency=2, executor=executor, retry=retry))
    spans = spans_of_calls(stats, tmp_path / "trace.json")
    assert (len(spans), len({span["tid"] for span in spans})) == (6, 2)
    assert min(span["dur"] for span in spans) > 0.9e6 * SECONDS
    in_calls = sum(span["dur"] for span in spans) / 1e6
    assert 0.99 * in_calls < stats[0].own_seconds < in_calls + stats.seconds
    assert stats[0].settings == {"concurrency": 2}
    assert stats.bottleneck.stage == stats[0] and "from 2" in stats.bottleneck.advice


@pytest.mark.parametrize("where", ["plain", "loop", "thread", "process"])
async def test_retries_and_errors_are_counted(where, tmp_path):
    fn = make_async(make_failing(1, 3)) if where == "loop" else make_failing(1, 3)
    options = {
        "concurrency": None if where == "plain" else 1,
        "executor": "process" if where == "process" else None,
    }
    stats = await collect_stats(
        ap.range(5).map(make_failing(4)).map(fn, retry=RETRY_WITHOUT_BACKOFF, **options)
    )
    assert [(s.elements, s.errors, s.retries) for s in stats] == [(2, 2, 4), (4, 1, 0), (5, 0, 0)]
    assert len(spans_of_calls(stats, tmp_path / "trace.json")) == (0 if where == "plain" else 8)


async def test_the_retries_of_unfold_are_counted():
    answers = iter([None, None, (None, ["a"])])
    stats = await collect_stats(
        ap.unfold(0, lambda _: tuple(next(answers)), retry=RETRY_WITHOUT_BACKOFF)
    )
    assert (stats[0].elements, stats[0].retries) == (1, 2)


async def test_a_map_shows_the_inputs_and_results_that_it_holds():
    async def call(x):
        await (asyncio.Event().wait() if x == 1 else asyncio.sleep(0))
        return bytes(1000)

    async with ap.range(4).map(call, concurrency=4).iterator(stats=True) as iterator:
        await anext(iterator)
        await run_pending_tasks()
        stage = iterator.stats()[0]
    assert (stage.buffered, stage.buffered_bytes) == (3, 2008)


async def test_interleave_shows_what_it_has_read_ahead():
    ds = ap.range(2).interleave(lambda _: ap.range(3), 2, concurrency=2)
    async with ds.iterator(stats=True) as iterator:
        await anext(iterator)
        await run_pending_tasks()
        assert iterator.stats()[0].buffered == 5
