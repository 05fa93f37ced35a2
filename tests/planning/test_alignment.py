"""Which operators of a changed pipeline are paired with those in its checkpoint."""

import asyncio

import aiopipe as ap
from tests.support.helpers import run_pending_tasks


def accept_element(element):
    return True


async def test_retuned_map_keeps_its_pending_calls_when_a_filter_moves_past_it():
    is_released = asyncio.Event()

    async def negate(element):
        if element > 1:
            await is_released.wait()
        return -element

    saved = ap.range(1, 5).filter(accept_element).map(negate, concurrency=3)
    async with saved.iterator() as iterator:
        assert await anext(iterator) == -1
        await run_pending_tasks()
        checkpoint = iterator.checkpoint()
    is_released.set()
    changed = ap.range(1, 5).map(negate).filter(accept_element)
    async with changed.iterator(checkpoint, allow_changes=True) as iterator:
        assert [element async for element in iterator] == [-2, -3, -4]
