"""Plain `for` reuses its event loop, without coupling pipelines to each other."""

import asyncio
import contextlib
import queue
import threading

import aiohttp
import httpx
import pytest

import aiopipe as ap
from tests.iteration.test_plain_for import posix, start_script, wait_for_output
from tests.support.helpers import make_async
from tests.support.servers import serve_http


async def get_loop(_):
    await asyncio.sleep(0)
    return asyncio.get_running_loop()


@pytest.mark.parametrize("library", ["aiohttp", "httpx"])
def test_async_client_serves_consecutive_loops(library):
    clients = []

    async def get_status(url):
        if library == "httpx":
            clients[:] = clients or [httpx.AsyncClient(trust_env=False, verify=False)]
            return (await clients[0].get(url)).status_code
        clients[:] = clients or [aiohttp.ClientSession()]
        async with clients[0].get(url) as response:
            await response.read()
            return response.status

    async def handle_request(url):
        if url:
            return await get_status(url)
        return await (clients[0].aclose() if library == "httpx" else clients[0].close())

    with serve_http() as server:
        urls = ap.from_iterable([server.put("file", b"content")] * 4)
        assert list(urls.map(handle_request, concurrency=2)) == [200] * 4
        assert list(urls.map(handle_request)) == [200] * 4
        assert list(urls.map(handle_request, concurrency=2).prefetch(2)) == [200] * 4
        list(ap.from_iterable([None]).map(handle_request))


@pytest.mark.parametrize("thread", [False, True])
def test_loop_is_reused_after_a_dropped_iterator(thread):
    dataset = ap.count().map(get_loop, concurrency=2).prefetch(2, thread=thread)
    assert len({next(iter(dataset)) for _ in range(20)}) == 1


def test_function_returns_to_its_loop_when_an_older_one_is_idle():
    async def get_inner_loop(_):
        return asyncio.get_running_loop()

    dataset = ap.range(1).map(get_inner_loop)
    [nested_loop] = [loop for _ in ap.range(1).prefetch(1) for loop in dataset]
    assert list(dataset) == [nested_loop]


def test_background_task_of_a_client_survives_between_loops():
    requests = asyncio.Queue()
    tasks = []

    async def serve_requests():
        while reply := await requests.get():
            reply.set_result("reply")

    async def send_request(is_last):
        tasks[:] = tasks or [asyncio.create_task(serve_requests())]
        reply = None if is_last else asyncio.get_running_loop().create_future()
        requests.put_nowait(reply)
        return await asyncio.wait_for(reply or tasks[0], 10)

    results = [list(ap.from_iterable([is_last]).map(send_request)) for is_last in (0, 0, 1)]
    assert results == [["reply"], ["reply"], [None]]


def test_async_generator_that_a_function_drops_is_finalized():
    events = []

    async def generate_tokens():
        try:
            yield "token"
        finally:
            await asyncio.sleep(0.02)
            events.append("closed")

    async def read_first_token(_):
        return await anext(generate_tokens())

    assert list(ap.range(1).map(read_first_token)) == ["token"]
    assert events == ["closed"]


def test_blocked_sync_call_does_not_stall_another_pipeline():
    values = queue.Queue()
    values.put(0)
    with ap.range(2).map(lambda _: values.get(timeout=20)).prefetch(2).iterator() as blocked:
        assert next(blocked) == 0
        values.put(sum(ap.range(4).map(make_async(), concurrency=2)))
        assert next(blocked) == 6


def test_concurrent_threads_never_share_a_loop():
    barrier = threading.Barrier(12)
    loops = []

    def hold_loop():
        with ap.range(2).map(get_loop).iterator() as iterator:
            loops.append(next(iterator))
            with contextlib.suppress(threading.BrokenBarrierError):
                barrier.wait(20)

    threads = [threading.Thread(target=hold_loop) for _ in range(12)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(loops)) == 12
    assert sum(not loop.is_closed() for loop in loops) <= 8


@posix
def test_exit_of_a_forked_child_leaves_the_idle_loop_usable():
    script = """
        dataset = ap.range(50).map(lambda x: asyncio.sleep(0.001, x))
        print(sum(dataset), threading.active_count())
        if (pid := os.fork()) == 0:
            print(sum(dataset))
            sys.exit(0)
        os.waitpid(pid, 0)
        print(sum(dataset))
    """
    assert wait_for_output(start_script(script)) == ["1225 1", "1225", "1225"]
