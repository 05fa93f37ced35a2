"""Call a rate-limited HTTP API: python examples/rate_limited_api.py

Requires aiohttp, and starts its own server on loopback. The same job runs twice. With retries
alone, it completes by honoring `Retry-After`. With a rate limit, it receives almost no 429.
"""

import asyncio
import collections
import random

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

import aiopipe as ap

REQUESTS_PER_SECOND = 40
ROW_COUNT = 70


def make_api(statuses: collections.Counter[int]) -> web.Application:
    request_times: collections.deque[float] = collections.deque(maxlen=REQUESTS_PER_SECOND)

    async def handle_square(request: web.Request) -> web.Response:
        now = asyncio.get_running_loop().time()
        if len(request_times) == REQUESTS_PER_SECOND and now - request_times[0] < 1:
            statuses[429] += 1
            return web.Response(status=429, headers={"Retry-After": "1"})
        request_times.append(now)
        await asyncio.sleep(random.uniform(0.02, 0.1))
        statuses[200] += 1
        return web.json_response(int(request.match_info["number"]) ** 2)

    api = web.Application()
    api.router.add_get("/square/{number}", handle_square)
    return api


def is_transient(error: Exception) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status == 429 or error.status >= 500
    return isinstance(error, aiohttp.ClientConnectionError | TimeoutError)


async def run_job(rate: ap.RateLimit | None) -> None:
    statuses: collections.Counter[int] = collections.Counter()
    async with (
        TestServer(make_api(statuses), host="127.0.0.1") as server,
        aiohttp.ClientSession(server.make_url("/"), raise_for_status=True) as session,
    ):

        async def fetch_square(number: int) -> int:
            async with session.get(f"/square/{number}") as response:
                return int(await response.json())

        retry = ap.Retry(6, on=is_transient)
        results = ap.range(ROW_COUNT).map(
            fetch_square, concurrency=20, retry=retry, timeout=5, rate=rate
        )
        total = sum(await results.collect())
    print(f"rate={rate}: {statuses[200]} results that sum to {total}, {statuses[429]} rejections")


async def main() -> None:
    await run_job(None)
    # Slightly below the server's limit, because request latency varies.
    await run_job(ap.RateLimit(REQUESTS_PER_SECOND, per=1.1))


if __name__ == "__main__":
    asyncio.run(main())
