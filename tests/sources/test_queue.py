import asyncio
import queue as thread_queue

import anyio
import numpy as np
import pytest
from anyio.streams.text import TextReceiveStream

import aiopipe as ap
from aiopipe.testing import outcomes
from tests.contract.cases_streams import make_queue
from tests.support.helpers import (
    collect_outcomes,
    run_pending_tasks,
    save_checkpoint_after,
)

virtual_time = pytest.mark.looptime


@pytest.fixture(params=["queue", "stream"])
def channel(request):
    """The queue or stream, a function that puts an item, and one that counts the unread items."""
    if request.param == "queue":
        queue = asyncio.Queue()
        yield queue, queue.put_nowait, queue.qsize
    else:
        send, receive = anyio.create_memory_object_stream(1000)
        with send, receive:
            yield receive, send.send_nowait, lambda: receive.statistics().current_buffer_used


async def test_from_queue_removes_only_yielded_items(channel):
    queue, put, count_remaining = channel
    for item in range(10):
        put(item)
    assert await ap.from_queue(queue).take(3).collect() == [0, 1, 2]
    async with ap.from_queue(queue).iterator() as iterator:
        assert await anext(iterator) == 3
        await run_pending_tasks()
    assert count_remaining() == 6


@virtual_time
async def test_after_a_timeout_nothing_is_taken_from_the_queue(channel):
    queue, put, count_remaining = channel
    async with ap.from_queue(queue).iterator() as iterator:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(iterator), 1)
        put("late")
        await run_pending_tasks()
        assert count_remaining() == 1
        assert await anext(iterator) == "late"


@pytest.mark.parametrize("loop_iteration_count", range(5))
@pytest.mark.parametrize("item", ["item", "STOP"])
async def test_cancellation_racing_with_item_loses_nothing(channel, loop_iteration_count, item):
    queue, put, _ = channel
    ds = ap.from_queue(queue, end="STOP", resume="live")
    async with ds.iterator() as iterator:
        call = asyncio.create_task(outcomes(iterator, 1))
        await run_pending_tasks()
        put(item)
        await run_pending_tasks(loop_iteration_count)
        call.cancel()
        await run_pending_tasks()
        results = [] if call.cancelled() else call.result()
        blob = iterator.checkpoint()
    put("next")
    put("".join(["ST", "OP"]))
    assert results + await collect_outcomes(ds, blob) == (
        ["item", "next"] if item == "item" else []
    )


async def test_closing_ends_a_wait_in_another_task(channel):
    queue, put, count_remaining = channel
    iterator = ap.from_queue(queue).iterator()
    read_task = asyncio.create_task(outcomes(iterator))
    await run_pending_tasks()
    await iterator.aclose()
    put("kept")
    assert (await asyncio.wait_for(read_task, 5), count_remaining()) == ([], 1)


async def test_from_queue_requires_resume_and_rejects_short_replay():
    with pytest.raises(ap.ExternalStateError, match='resume="live"'):
        ap.from_queue(make_queue([])).iterator().checkpoint()

    def build(items):
        return ap.from_queue(make_queue([*items, None]), end=None, resume="replay")

    async with build("a").iterator(await save_checkpoint_after(build("abc"), 2)) as iterator:
        assert [error.name for error in await outcomes(iterator, 2)] == ["CheckpointError"] * 2


async def test_join_waits_for_the_consumer_and_not_for_the_marker():
    queue = make_queue([np.zeros(2), None])
    assert len(await ap.from_queue(queue, end=None).collect()) == 1
    join_task = asyncio.create_task(queue.join())
    await run_pending_tasks()
    assert not join_task.done()
    queue.task_done()
    await asyncio.wait_for(join_task, 5)


@pytest.mark.parametrize("waiting", [False, True])
async def test_queue_that_is_shut_down_ends_after_its_items(waiting):
    queue = make_queue("ab")
    read_task = asyncio.create_task(ap.from_queue(queue).collect())
    await run_pending_tasks(20 * waiting)
    queue.shutdown()
    assert await read_task == ["a", "b"]


@virtual_time
async def test_any_receive_stream_is_read_until_its_sender_closes():
    send, receive = anyio.create_memory_object_stream()

    async def produce():
        async with send:
            for part in (b"a", b"\xc3", b"\xa9"):
                await asyncio.sleep(1)
                await send.send(part)

    results = []
    producer = asyncio.create_task(produce())
    async with receive, ap.from_queue(TextReceiveStream(receive)).iterator() as iterator:
        while not producer.done():
            with anyio.move_on_after(0.3):
                results += await outcomes(iterator, 1)
        assert results + await outcomes(iterator) == ["a", "é"]


async def test_externally_closed_stream_raises():
    send, receive = anyio.create_memory_object_stream()
    with send, receive:
        pass
    async with ap.from_queue(receive).ignore_errors().iterator() as iterator:
        assert [e.name for e in await outcomes(iterator, 2)] == ["ClosedResourceError"] * 2


def test_waiting_on_private_loop_raises():
    with pytest.raises(RuntimeError, match="async for"):
        list(ap.from_queue(make_queue("ab")))
    with pytest.raises(TypeError, match=r"from_queue: queue must be an asyncio\.Queue"):
        ap.from_queue(thread_queue.Queue())
