"""An event loop on a dedicated thread."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from types import CodeType

from aiopipe.core.loop_pool import acquire_loop, release_loop
from aiopipe.core.notifier import Notifier, call_soon, get_running_loop_or_none

HELD_LOOPS: ContextVar[tuple[object, ...]] = ContextVar("aiopipe held loops", default=())
"""The loops that are blocked until the current task has finished."""


@contextlib.contextmanager
def holding_own_loop() -> Iterator[None]:
    """Add the running loop to `HELD_LOOPS`. Tasks started on other threads inherit the value."""
    token = HELD_LOOPS.set((*HELD_LOOPS.get(), get_running_loop_or_none()))
    try:
        yield
    finally:
        HELD_LOOPS.reset(token)


class LoopThread:
    """Runs a pooled loop until `stop`, then awaits `join_tasks()` on it. It never blocks exit.

    `functions` and `may_block` choose the loop, as for `acquire_loop`.
    """

    def __init__(
        self,
        join_tasks: Callable[[], Awaitable[None]],
        functions: Set[CodeType] = frozenset(),
        *,
        may_block: bool = False,
    ) -> None:
        self._pooled_loop = acquire_loop(functions, may_block=may_block)
        self.loop = self._pooled_loop.loop
        self.stopping = False
        self.finished = False
        self.notifier = Notifier()
        self._join_tasks = join_tasks
        self._thread = threading.Thread(target=self._run_thread, name="aiopipe loop", daemon=True)
        self._thread.start()

    def announce_stop(self) -> None:
        """Declare that `stop` will follow, so that the next iterator waits for this loop."""
        if not self.finished:
            self._pooled_loop.announce_release()

    def stop(self) -> None:
        self.stopping = True
        self.notifier.notify_all()

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pause the loop between two steps. This waits for its current step."""
        is_paused = threading.Event()
        is_resumed = threading.Event()

        def block_loop() -> None:
            if not self.finished:  # Otherwise the loop belongs to another iterator.
                is_paused.set()
                is_resumed.wait()

        try:
            is_other_thread = threading.current_thread() is not self._thread
            if is_other_thread and not self.finished and call_soon(self.loop, block_loop):
                while not is_paused.wait(0.05) and self._thread.is_alive():
                    pass
            yield
        finally:
            is_resumed.set()

    def _run_thread(self) -> None:
        executor = ThreadPoolExecutor(thread_name_prefix="asyncio")
        self.loop.set_default_executor(executor)
        try:
            self.loop.run_until_complete(self._run_until_stopped())
        except BaseException:  # A task has raised SystemExit, and left its iterator's tasks behind.
            self._pooled_loop.close()
            raise
        finally:
            executor.shutdown(wait=False)
            del self._join_tasks  # The cycle would keep the plan, and its worker processes.
            self.finished = True
            release_loop(self._pooled_loop)
            self.notifier.notify_all()

    async def _run_until_stopped(self) -> None:
        await self.notifier.wait_until(lambda: self.stopping)
        await self._join_tasks()
        # Other tasks belong to the user's clients, which need them when the loop next runs.
        while tasks := [task for task in asyncio.all_tasks() if _is_own_task(task)]:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks)
        await _finalize_dropped_generators()


def _is_own_task(task: asyncio.Task[object]) -> bool:
    return task.get_name().startswith("aiopipe ")


async def _finalize_dropped_generators() -> None:
    """The loop closes a dropped async generator in a task, which would otherwise stay suspended."""
    while True:
        await asyncio.sleep(0)
        tasks = [
            task
            for task in asyncio.all_tasks()
            if type(task.get_coro()).__name__ == "async_generator_athrow"
        ]
        if not tasks:
            return
        await asyncio.wait(tasks)
