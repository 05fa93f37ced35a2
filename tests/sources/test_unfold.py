import asyncio
import threading

import pytest

import aiopipe as ap
from aiopipe.testing import Raised, outcomes
from tests.support.helpers import (
    collect_outcomes,
    save_checkpoint_after,
)

virtual_time = pytest.mark.looptime


def get_loop_time():
    return round(asyncio.get_running_loop().time(), 3)


def create_page_fetcher(calls, latency=0, failures=()):
    async def fetch(cursor):
        calls.append(cursor)
        await asyncio.sleep(latency)
        if len(calls) in failures:
            raise ConnectionError("reset")
        return cursor + 1 if cursor < 2 else None, [f"{cursor}a", f"{cursor}b"]

    return fetch


ITEMS = ["0a", "0b", "1a", "1b", "2a", "2b"]


async def test_unfold_fetches_a_page_when_it_is_needed_and_never_twice():
    calls = []
    ds = ap.unfold(0, create_page_fetcher(calls))
    blob = await save_checkpoint_after(ds, 2)
    assert calls == [0]
    assert (await collect_outcomes(ds, blob), calls) == (ITEMS[2:], [0, 1, 2])


@virtual_time
async def test_unfold_continues_fetch_after_timeout_and_saves_page():
    calls = []
    ds = ap.unfold(0, create_page_fetcher(calls, latency=10))
    async with ds.iterator() as iterator:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(iterator), 1)
        await asyncio.sleep(100)
        assert (await collect_outcomes(ds, iterator.checkpoint()), calls) == (ITEMS, [0, 1, 2])


@virtual_time
async def test_unfold_retries_with_backoff():
    calls = []
    ds = ap.unfold(
        0, create_page_fetcher(calls, failures=(2, 3)), retry=ap.Retry(3, backoff=1, jitter=False)
    )
    assert (await ds.collect(), calls, get_loop_time()) == (ITEMS, [0, 1, 1, 1, 2], 3)


async def test_failed_page_is_fatal_and_retried_after_restore():
    ds = ap.unfold(0, create_page_fetcher([], failures=(2,))).ignore_errors()
    async with ds.iterator() as iterator:
        assert await outcomes(iterator, 4) == [
            *ITEMS[:2],
            *[Raised("ConnectionError", "reset")] * 2,
        ]
        assert await collect_outcomes(ds, iterator.checkpoint()) == ITEMS[2:]


def test_under_plain_for_a_sync_function_is_retried_on_the_callers_thread():
    threads = []

    def fetch(cursor):
        threads.append(threading.current_thread())
        return None, [1 // (len(threads) - 1)]

    assert list(ap.unfold(None, fetch, retry=ap.Retry(2, backoff=0))) == [1]
    assert threads == [threading.current_thread()] * 2


@pytest.mark.parametrize("page", [None, [1, 2, 3], ([1], "next"), ([1], None), (1, {"a": 1})])
def test_malformed_page_is_rejected(page):
    with pytest.raises(TypeError, match=r"\(next_cursor, items\)"):
        list(ap.unfold(0, lambda _: page))


async def test_infinite_empty_pages_yield_to_event_loop():
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ap.unfold(0, lambda n: (n + 1, [])).collect(), 0.01)
