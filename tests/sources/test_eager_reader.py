"""Reads of an async iterator that start in the consumer's task behave as if a worker made them."""

import asyncio
import contextvars

import anyio
import pytest

import aiopipe as ap


async def test_reads_that_do_not_suspend_take_no_loop_iteration_and_do_not_read_ahead():
    produced = []
    iteration_count = 0

    async def generate():
        for x in range(2000):
            produced.append(x)
            yield x

    async def count_iterations():
        nonlocal iteration_count
        while True:
            await asyncio.sleep(0)
            iteration_count += 1

    counter = asyncio.create_task(count_iterations())
    async for x in ap.from_iterable(generate()):
        assert produced[-1] == x
    counter.cancel()
    assert len(produced) == 2000
    assert iteration_count < 1000


async def test_iterator_sees_one_task_and_one_context():
    variable = contextvars.ContextVar("variable", default="consumer")

    async def generate():
        token = variable.set("source")
        with anyio.CancelScope():  # It must be exited by the task that entered it.
            for x in range(9):
                if x % 3 == 2:
                    await asyncio.sleep(0)
                yield asyncio.current_task(), variable.get()
        variable.reset(token)

    consumer = asyncio.current_task()
    observed = []
    async for element in ap.from_iterable(generate()):
        assert (asyncio.current_task(), variable.get()) == (consumer, "consumer")
        observed.append(element)
    assert observed == [(observed[0][0], "source")] * 9
    assert observed[0][0] is not consumer


@pytest.mark.parametrize("timeout", [0, 0.001])
@pytest.mark.parametrize("delay", [0, 60])
async def test_timeout_inside_iterator_cancels_only_its_own_wait(timeout, delay):
    async def generate():
        for x in range(4):
            try:
                async with asyncio.timeout(timeout):
                    while True:
                        await asyncio.sleep(delay)
            except TimeoutError:
                yield x

    assert [x async for x in ap.from_iterable(generate())] == [0, 1, 2, 3]


async def test_cancelled_consumer_loses_no_element_of_a_future_that_another_task_awaits():
    future = asyncio.get_running_loop().create_future()

    async def wait_for_future():
        return await future

    async def generate():
        yield 0
        yield await future
        yield 2

    async with ap.from_iterable(generate()).iterator() as iterator:
        assert await anext(iterator) == 0
        other = asyncio.create_task(wait_for_future())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(iterator), 0.001)
        future.set_result(1)
        assert [x async for x in iterator] == [await other, 2]


async def test_closing_cancels_a_read_that_the_worker_has_not_resumed():
    events = []

    async def generate():
        yield 0
        try:
            await asyncio.sleep(60)
        finally:
            events.append("cancelled")
        yield 1

    iterator = ap.from_iterable(generate()).iterator()
    assert await anext(iterator) == 0
    consumer = asyncio.create_task(anext(iterator, None), eager_start=True)
    await iterator.aclose()
    assert (await consumer, events) == (None, ["cancelled"])


async def test_error_of_an_eager_read_is_fatal_and_names_its_position():
    async def generate():
        yield 0
        yield 1
        raise OSError("connection lost")

    async with ap.from_iterable(generate()).ignore_errors().iterator() as iterator:
        assert [await anext(iterator), await anext(iterator)] == [0, 1]
        with pytest.raises(OSError, match="element 2"):
            await anext(iterator)


async def test_suspending_reads_take_one_loop_iteration_each():
    iteration_count = 0

    async def generate():
        for x in range(500):
            await asyncio.sleep(0)
            yield x

    async def count_iterations():
        nonlocal iteration_count
        while True:
            await asyncio.sleep(0)
            iteration_count += 1

    counter = asyncio.create_task(count_iterations())
    assert [x async for x in ap.from_iterable(generate())] == list(range(500))
    counter.cancel()
    assert iteration_count < 1000


async def test_read_continues_after_its_consumer_is_cancelled():
    semaphore = asyncio.Semaphore(0)
    is_released = asyncio.Event()

    async def generate():
        yield 0
        async with semaphore:
            await asyncio.sleep(0)
        is_released.set()
        yield 1

    async with ap.from_iterable(generate()).iterator() as iterator:
        assert await anext(iterator) == 0
        consumer = asyncio.create_task(anext(iterator), eager_start=True)
        consumer.cancel()
        semaphore.release()
        await is_released.wait()
        assert consumer.cancelled()
        assert [x async for x in iterator] == [1]


@pytest.mark.parametrize("iteration_count", range(8))
async def test_cancellation_at_any_loop_iteration_loses_no_element(iteration_count):
    async def generate():
        loop = asyncio.get_running_loop()
        for x in range(6):
            await asyncio.sleep(0)
            future = loop.create_future()
            loop.call_soon(future.set_result, x)
            yield await future

    async def append_elements():
        async for x in iterator:
            elements.append(x)

    elements = []
    async with ap.from_iterable(generate()).iterator() as iterator:
        elements.append(await anext(iterator))
        consumer = asyncio.create_task(append_elements())
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        consumer.cancel()
        await asyncio.wait([consumer])
        await append_elements()
    assert elements == list(range(6))


async def test_error_of_an_awaited_future_is_raised_inside_the_iterator():
    async def fail():
        await asyncio.sleep(0)
        raise OSError("connection lost")

    async def generate():
        yield "first"
        try:
            await asyncio.create_task(fail())
        except OSError as error:
            yield str(error)

    assert [x async for x in ap.from_iterable(generate())] == ["first", "connection lost"]


def test_plain_for_reads_in_one_task_and_does_not_read_ahead():
    tasks = []

    async def generate():
        for x in range(6):
            await asyncio.sleep(0.001 * (x % 2))
            tasks.append(asyncio.current_task())
            yield x

    assert [(x, len(tasks)) for x in ap.from_iterable(generate())] == [(x, x + 1) for x in range(6)]
    assert len(set(tasks)) == 1
