"""Real HTTP clients in `map`, against a loopback server."""

import asyncio
import collections
import contextlib
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import aiohttp
import httpx
import pytest
from aiohttp import test_utils, web

import aiopipe as ap
from aiopipe.testing import outcomes

RETRY_AFTER_SECONDS = 0.15


@pytest.fixture
async def server():
    """The server rejects request 1 once, stalls on request 2 once, and has no resource 404."""
    request_times = collections.defaultdict(list)
    shutdown_event = asyncio.Event()

    async def echo(request):
        number = int(request.match_info["number"])
        request_times[number].append(time.monotonic())
        first = len(request_times[number]) == 1
        if number == 1 and first:
            return web.Response(status=429, headers={"Retry-After": str(RETRY_AFTER_SECONDS)})
        if number == 2 and first:
            await shutdown_event.wait()
        return web.Response(text=str(number), status=404 if number == 404 else 200)

    app = web.Application()
    app.router.add_get("/{number}", echo)
    async with test_utils.TestServer(app, host="127.0.0.1") as running:
        yield running.make_url("/"), request_times
        shutdown_event.set()


@contextlib.asynccontextmanager
async def open_aiohttp(url):
    async def get(number):
        async with session.get(f"{url}{number}", raise_for_status=True) as response:
            return int(await response.text())

    async with aiohttp.ClientSession() as session:
        yield get


@contextlib.asynccontextmanager
async def open_httpx(url):
    async def get(number):
        return int((await client.get(f"{url}{number}")).raise_for_status().text)

    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        yield get


@contextlib.asynccontextmanager
async def open_urllib(url):
    def get(number):
        try:
            with opener.open(f"{url}{number}", timeout=10) as response:
                return int(response.read())
        except urllib.error.HTTPError as error:
            error.close()
            raise

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    yield get


@pytest.mark.parametrize(
    ("client", "concurrency"),
    [
        (open_aiohttp, 4),
        (open_aiohttp, None),
        (open_httpx, 4),
        (open_httpx, None),
        (open_urllib, 4),
    ],
)
async def test_map_honors_retry_after_and_times_out_stalled_request(server, client, concurrency):
    url, request_times = server
    options = {"retry": ap.Retry(4, backoff=0), "timeout": 0.4, "concurrency": concurrency}
    async with client(url) as get:
        assert await ap.range(8).map(get, **options).collect() == list(range(8))
    assert (
        request_times[1][1] - request_times[1][0] >= RETRY_AFTER_SECONDS - 0.002
    )  # Timers have millisecond resolution.
    assert len(request_times[2]) >= 2


@pytest.mark.parametrize("client", [open_aiohttp, open_httpx])
async def test_restore_repeats_pending_and_failed_requests(server, client):
    url, request_times = server
    async with client(url) as get:
        dataset = ap.from_iterable([0, 2, 404, 3]).map(get, concurrency=4)
        async with dataset.iterator() as iterator:
            assert await anext(iterator) == 0
            while len(request_times) < 4:
                await asyncio.sleep(0.005)
        async with dataset.iterator(iterator.checkpoint()) as iterator:
            two, missing, three = await outcomes(iterator)
    assert (two, three) == (2, 3) and "404" in missing.message
    assert [len(request_times[number]) for number in (0, 2, 404)] == [1, 2, 2]


@pytest.mark.slow
def test_example_completes_with_and_without_rate_limit():
    command = [sys.executable, "-m", "examples.rate_limited_api"]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert child.stdout.count("70 results that sum to 111895") == 2, child.stderr
