"""The queue of blocking writes."""

import asyncio
import time

from aiopipe.iteration.write_queue import WriteQueue


def test_close_that_the_end_of_the_event_loop_cancels_finishes_its_writes():
    written = []

    async def close_queue():
        queue = WriteQueue()
        queue.schedule(time.sleep, 0.05)
        queue.schedule(written.append, "last")
        await queue.aclose()

    async def exit_during_close():
        task = asyncio.create_task(close_queue())
        await asyncio.sleep(0.005)
        return task

    asyncio.run(exit_during_close())
    assert written == ["last"]
