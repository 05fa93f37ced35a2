"""`take`."""

import asyncio

import msgpack
import pytest

import aiopipe as ap
from aiopipe.testing import Raised, outcomes
from tests.support.helpers import (
    collect_outcomes,
    make_failing,
    run_pending_tasks,
    save_checkpoint_after,
)


async def test_take_zero_never_opens_its_input():
    opened = []
    assert await ap.from_iterable(lambda: opened.append(1)).take(0).collect() == []
    assert opened == []


async def test_take_reads_only_the_elements_that_it_yields():
    calls = []
    await ap.count().map(calls.append).take(3).collect()
    assert calls == [0, 1, 2]


async def test_take_does_not_count_errors():
    assert await collect_outcomes(ap.count().map(make_failing(1)).take(2)) == [
        0,
        Raised("ValueError", "bad 1"),
        2,
    ]


@pytest.mark.looptime
async def test_take_closes_its_input_without_delaying_the_last_element():
    events = []
    clock = asyncio.get_running_loop().time

    async def generate_with_slow_cleanup():
        try:
            while True:
                yield await asyncio.sleep(0, "x")
        finally:
            events.append("closing")
            await asyncio.sleep(60)
            events.append("closed")

    iterator = ap.from_iterable(generate_with_slow_cleanup).take(1).iterator()
    assert (await anext(iterator), clock()) == ("x", 0)
    await run_pending_tasks()
    assert events == ["closing"]
    assert await outcomes(iterator) == []
    assert events == ["closing", "closed"]


async def test_finished_take_saves_no_state_of_a_one_shot_input():
    dataset = ap.from_iterable(iter(range(9)), resume="replay").filter(bool).take(2)
    state = msgpack.unpackb(await save_checkpoint_after(dataset, 2))["state"]
    assert state["Iterator::Take:count"] == 2
    assert [key for key in state if "::Filter:buffer" in key] == []
