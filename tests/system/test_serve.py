"""The micro-batching server, over real connections on loopback."""

import asyncio
import contextlib
import threading

import aiohttp
import pytest

from examples import serve
from tests.system.test_examples import run_example


class Model:
    """Doubles its inputs, raises for a negative one, and blocks until `unblocked` is set."""

    def __init__(self):
        self.calls = []
        self.unblocked = threading.Event()

    def __call__(self, values):
        self.calls.append(values)
        self.unblocked.wait()
        if min(values) < 0:
            raise ValueError("negative")
        return [2 * value for value in values]


async def wait_until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.002)


@pytest.fixture
def queued_requests(monkeypatch):
    """Records every request that the server has queued."""
    requests = []
    request_class = serve.PendingRequest

    def record_request(*arguments):
        requests.append(request_class(*arguments))
        return requests[-1]

    monkeypatch.setattr(serve, "PendingRequest", record_request)
    return requests


@contextlib.asynccontextmanager
async def run_blocked_server():
    """Start a server whose model is blocked on a request for 0, so that later requests queue."""
    model = Model()
    async with serve.run_server(model) as url, aiohttp.ClientSession() as session:

        async def post(value):
            async with session.post(url, json=value) as response:
                return await response.json() if response.ok else f"status {response.status}"

        def send_requests(*values):
            return [asyncio.create_task(post(value)) for value in values]

        try:
            [first] = send_requests(0)
            await wait_until(lambda: model.calls)
            yield model, first, send_requests
        finally:
            model.unblocked.set()


async def test_requests_are_batched_and_failures_are_isolated(queued_requests):
    async with run_blocked_server() as (model, first, send_requests):
        later = send_requests(1, 2, -3, 4, 5, "text")
        await wait_until(lambda: len(queued_requests) == 6)
        model.unblocked.set()
        assert await asyncio.gather(first, *later) == [0, 2, 4, "status 500", 8, 10, "status 400"]
        assert sorted(model.calls[1]) == [-3, 1, 2, 4, 5]
        assert await send_requests(6)[0] == 12


async def test_server_tolerates_disconnects_of_queued_and_running_requests(queued_requests):
    async with run_blocked_server() as (model, first, send_requests):
        cancelled, remaining = send_requests(1, 2)
        await wait_until(lambda: len(queued_requests) == 3)
        first.cancel()
        cancelled.cancel()
        await wait_until(
            lambda: sum(request.future.cancelled() for request in queued_requests) == 2
        )
        model.unblocked.set()
        assert await remaining == 4
        assert model.calls == [[0], [2]]


async def test_full_queue_rejects_requests_with_503(monkeypatch):
    monkeypatch.setattr(serve, "MAX_QUEUED", 2)
    async with run_blocked_server() as (model, first, send_requests):
        later = send_requests(*[1] * 30)
        await wait_until(lambda: any(task.done() for task in later))
        model.unblocked.set()
        assert set(await asyncio.gather(first, *later)) == {0, 2, "status 503"}


def test_demo_batches_requests_and_reports_one_failure():
    outcome, calls = run_example("serve.py")
    assert outcome.startswith("199 results and 1 failure")
    assert int(calls.split()[0]) < 100
