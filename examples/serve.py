"""Serve HTTP requests in micro-batches: python examples/serve.py

Requires aiohttp. It starts a server on loopback and sends it a burst of requests. With `--port`, it
serves until Ctrl-C instead: POST a JSON number to /predict.

A request waits at most `MAX_WAIT_SECONDS` for its batch to fill. Requests of disconnected clients
are dropped, an input that makes the model raise does not fail the rest of its batch, and a full
queue responds with 503.
"""

import argparse
import asyncio
import collections
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import aiohttp
from aiohttp import web

import aiopipe as ap

BATCH_SIZE = 16
MAX_WAIT_SECONDS = 0.01
MAX_QUEUED = 256

Model = Callable[[list[float]], list[float]]


class PendingRequest(NamedTuple):
    value: float
    future: asyncio.Future[float]
    """Cancelled together with the handler that awaits it, when the client disconnects."""


def compute_square_roots(values: list[float]) -> list[float]:
    """Simulate a model: the call blocks, and its duration is independent of the batch size."""
    time.sleep(0.02)
    return [math.sqrt(value) for value in values]


async def process_batch(model: Model, batch: list[PendingRequest]) -> None:
    """Resolve the future of every pending request with its own result or error."""
    batch = [request for request in batch if not request.future.done()]
    if not batch:
        return
    try:
        results = await asyncio.to_thread(model, [request.value for request in batch])
        pairs = list(zip(batch, results, strict=True))
    except Exception as error:
        if len(batch) > 1:  # Bisection isolates the failing input in few calls.
            await process_batch(model, batch[: len(batch) // 2])
            await process_batch(model, batch[len(batch) // 2 :])
        elif not batch[0].future.done():
            batch[0].future.set_exception(error)
        return
    for request, result in pairs:
        if not request.future.done():
            request.future.set_result(result)


def make_app(model: Model) -> web.Application:
    queue: asyncio.Queue[PendingRequest] = asyncio.Queue(MAX_QUEUED)
    batches = ap.from_queue(queue).batch(BATCH_SIZE, max_wait=MAX_WAIT_SECONDS, collate=list)

    async def run_batcher(app: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(batches.for_each(lambda batch: process_batch(model, batch)))
        yield
        task.cancel()  # aiohttp has already waited for the requests in progress.
        await asyncio.wait([task])

    async def predict(request: web.Request) -> web.Response:
        try:
            value = float(await request.json())
        except TypeError, ValueError, OverflowError:
            raise web.HTTPBadRequest(text="the body must be a JSON number") from None
        if queue.full():
            raise web.HTTPServiceUnavailable(headers={"Retry-After": "1"})
        future = asyncio.get_running_loop().create_future()
        queue.put_nowait(PendingRequest(value, future))
        try:
            return web.json_response(await future)
        except Exception as error:
            raise web.HTTPInternalServerError(text=f"the model failed: {error}") from None

    app = web.Application()
    app.cleanup_ctx.append(run_batcher)
    app.router.add_post("/predict", predict)
    return app


@contextlib.asynccontextmanager
async def run_server(model: Model, port: int = 0) -> AsyncIterator[str]:
    """Run the server on loopback, and yield the endpoint's URL."""
    runner = web.AppRunner(make_app(model), handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/predict"
    finally:
        await runner.cleanup()


async def serve(port: int) -> None:
    async with run_server(compute_square_roots, port) as url:
        print(f"Serving {url}", flush=True)
        await asyncio.Event().wait()


async def run_demo() -> None:
    batch_sizes = []

    def model(values: list[float]) -> list[float]:
        batch_sizes.append(len(values))
        return compute_square_roots(values)

    async with run_server(model) as url, aiohttp.ClientSession() as session:

        async def send_request(value: int) -> int:
            async with session.post(url, json=value) as response:
                await response.read()
                return response.status

        statuses = collections.Counter(
            await ap.range(-1, 199).map(send_request, concurrency=64).collect()
        )
    print(f"{statuses[200]} results and {statuses[500]} failure (the root of -1)")
    print(f"{len(batch_sizes)} calls to the model, of up to {max(batch_sizes)} inputs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, help="serve on this port until Ctrl-C")
    port = parser.parse_args().port
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(run_demo() if port is None else serve(port))
