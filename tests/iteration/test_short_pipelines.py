"""A finished iterator is freed by reference counting, which short pipelines rely on for speed."""

import gc
import weakref

import aiopipe as ap


async def test_finished_stages_need_no_garbage_collection():
    gc.disable()
    try:
        iterator = ap.range(4).map(abs).filter(bool).iterator()
        references = list(map(weakref.ref, iterator.root.walk()))
        assert [element async for element in iterator] == [1, 2, 3]
        del iterator
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
