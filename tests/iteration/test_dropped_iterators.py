"""A dropped iterator closes without a garbage collection, whatever holds its errors."""

import asyncio
import gc
import socket
import threading

import pytest
import uvicorn
from aiohttp import web
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

import aiopipe as ap
from tests.support.helpers import make_async, make_failing

PIPELINES = {
    "source": lambda dataset: dataset,
    "call": lambda dataset: dataset.map(make_async()),
    "workers": lambda dataset: dataset.map(make_async(), concurrency=2).prefetch(2),
}
each_pipeline = pytest.mark.parametrize("extend_pipeline", PIPELINES.values(), ids=PIPELINES)


@pytest.fixture(autouse=True)
def disable_garbage_collection():
    gc.disable()
    yield
    gc.enable()


def create_source(closed):
    """Return a dataset that yields three chunks and then waits. Its source sets `closed`."""

    async def generate_chunks():
        try:
            for chunk in b"first", b"second", b"third":
                yield chunk
            await asyncio.Event().wait()
        finally:
            closed.set()

    return ap.from_iterable(generate_chunks)


async def disconnect_after_first_chunk(listener):
    reader, writer = await asyncio.open_connection(*listener.getsockname())
    writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
    await reader.readuntil(b"first")
    writer.close()
    await writer.wait_closed()


@each_pipeline
@pytest.mark.parametrize("create_body", [lambda dataset: dataset, aiter], ids=["dataset", "aiter"])
async def test_starlette_disconnect_closes_the_source(extend_pipeline, create_body):
    closed = asyncio.Event()

    async def stream_chunks(request):
        return StreamingResponse(create_body(extend_pipeline(create_source(closed))))

    application = Starlette(routes=[Route("/", stream_chunks)])
    server = uvicorn.Server(uvicorn.Config(application, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await disconnect_after_first_chunk(listener)
            await asyncio.wait_for(closed.wait(), 10)
        finally:
            server.should_exit = True
            await serving


@each_pipeline
async def test_aiohttp_disconnect_closes_the_source(extend_pipeline):
    closed = asyncio.Event()

    async def stream_chunks(request):
        response = web.StreamResponse()
        await response.prepare(request)
        async for chunk in extend_pipeline(create_source(closed)):
            await response.write(chunk)

    application = web.Application()
    application.router.add_get("/", stream_chunks)
    runner = web.AppRunner(application, handler_cancellation=True)
    await runner.setup()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        await web.SockSite(runner, listener).start()
        try:
            await disconnect_after_first_chunk(listener)
            await asyncio.wait_for(closed.wait(), 10)
        finally:
            await runner.cleanup()


@each_pipeline
async def test_stored_timeout_error_does_not_hold_the_iterator(extend_pipeline):
    closed = asyncio.Event()
    with pytest.raises(TimeoutError) as stored:
        async with asyncio.timeout(None) as scope:
            async for _ in extend_pipeline(create_source(closed)):
                scope.reschedule(0)
    await asyncio.wait_for(closed.wait(), 10)
    assert stored.value.__cause__.__traceback__


@each_pipeline
@pytest.mark.parametrize("failing_chunk", [b"first", b"third"])
async def test_stored_element_error_does_not_hold_the_iterator(extend_pipeline, failing_chunk):
    closed = asyncio.Event()
    with pytest.raises(ValueError) as stored:
        async for _ in extend_pipeline(create_source(closed).map(make_failing(failing_chunk))):
            pass
    await asyncio.wait_for(closed.wait(), 10)
    assert stored.value.__traceback__


@each_pipeline
@pytest.mark.parametrize("failing_chunk", [b"first", b"third"])
def test_failed_list_stops_the_loop_thread(extend_pipeline, failing_chunk):
    closed = threading.Event()
    with pytest.raises(ValueError) as stored:
        list(extend_pipeline(create_source(closed).map(make_failing(failing_chunk))))
    assert closed.wait(10)  # The autouse fixture checks that the thread ends too.
    assert stored.value.__traceback__
