"""The order, errors and cancellation of `BackgroundWorker`."""

import asyncio

import pytest

import aiopipe as ap
from tests.support.helpers import run_pending_tasks


@pytest.mark.looptime
async def test_background_worker_runs_serially_and_drains_on_close():
    completed = []

    async def sleep_and_record(seconds):
        await asyncio.sleep(seconds)
        completed.append(asyncio.get_running_loop().time())

    async with ap.BackgroundWorker() as worker:
        for seconds in (3, 1, 2):
            worker.schedule(sleep_and_record, seconds)
    assert completed == [3, 4, 6]
    with pytest.raises(RuntimeError, match="closed"):
        worker.schedule(print)


@pytest.mark.parametrize("in_body", [True, False])
async def test_cancelling_background_worker_drops_its_queue(in_body):
    completed = []
    tasks = asyncio.all_tasks()

    async def use_worker():
        async with ap.BackgroundWorker() as worker:
            worker.schedule(asyncio.Event().wait)
            worker.schedule(completed.append, 1)
            if in_body:
                await asyncio.Event().wait()

    task = asyncio.create_task(use_worker())
    await run_pending_tasks()
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), completed, asyncio.all_tasks()) == (True, [], tasks)


async def test_background_worker_reports_error_and_continues():
    completed = []
    worker = ap.BackgroundWorker()
    worker.schedule(int, "x")
    worker.schedule(completed.append, 1)
    with pytest.raises(ValueError, match="invalid literal"):
        await worker.aclose()
    assert completed == [1]
