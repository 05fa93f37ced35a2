"""The functions of `reduce`, `for_each` and `first`."""

import asyncio
import functools

import pytest

import aiopipe as ap


async def test_terminals_accept_sync_and_async_functions():
    async def append(results, x):
        await asyncio.sleep(0)
        results.append(x)
        return results

    initial = []
    elements = []
    assert (await ap.range(3).reduce(initial, append), initial) == ([0, 1, 2], [])
    await ap.range(3).for_each(functools.partial(append, elements))
    assert elements == [0, 1, 2]
    with pytest.raises(ValueError, match="has no elements"):
        await ap.range(0).first()
