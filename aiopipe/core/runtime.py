"""The tasks, threads and other state that the stages of one iterator share.

Workers reference all of this, so it must not reference the iterator or a stage downstream of a
worker. Otherwise an abandoned iterator would never be finalized.
"""

import asyncio
import contextlib
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, Protocol

import anyio

from aiopipe.core.call_tracker import CallTracker
from aiopipe.core.loop_thread import LoopThread
from aiopipe.core.notifier import call_soon, get_running_loop_or_none

if TYPE_CHECKING:
    from aiopipe.core.metrics import PipelineMetrics
    from aiopipe.core.plan import Plan
    from aiopipe.core.source_state import SourceState
    from aiopipe.execution.call_log import CallLog
    from aiopipe.files.file import File
    from aiopipe.files.integrity.consumed_files import ConsumedFiles, FileListing
    from aiopipe.files.integrity.fingerprint import InputFiles

THREAD_JOIN_TIMEOUT_SECONDS = 1.0
"""How long closing waits for a thread in a sync call. The thread exits when the call returns."""

_RUNNING_TASKS: set[asyncio.Task[Any]] = set()
"""Strong references: idle tasks would be collected with an iterator in a reference cycle."""


class Runtime:
    """The tasks and threads of one iterator."""

    def __init__(self, plan: Plan | None = None) -> None:
        self.plan = plan
        """The root of the pipeline."""
        self.tasks: set[asyncio.Task[Any]] = set()
        self.threads: list[LoopThread] = []
        self.cleanup_errors: list[BaseException] = []
        """Errors from closing stages. They are raised at the end, so that no element is lost."""
        self.metrics: PipelineMetrics | None = None
        """`None` unless the iterator collects statistics."""
        self.is_saveable = True
        """False if no caller can reach `checkpoint`, so that replay checksums may be skipped."""
        self.read_logs: dict[Any, Any] = {}
        """The `ReadLog` of each list source, by a weak reference to its plan."""
        self.call_tracker = CallTracker()
        self.call_log: CallLog | None = None
        """Where concurrent maps log their completed calls, in a job with a checkpoint."""
        self.keeps_failed_inputs = False
        """Whether failed inputs are stored, so that a sync map must copy what it may mutate."""
        self.orders_failures = False
        """Whether a stage counts consecutive failures, which then must not overtake results."""
        self.reopens_live_sources = False
        """Whether a live source is read again although it had ended in the checkpoint."""
        self._weak_maps: dict[str, MutableMapping[Plan, Any]] = {}
        self.closed_sources: dict[str, SourceState] = {}
        """The final state of each closed source by prefix, which is saved for `on_commit`."""
        self.path_list_checksums: dict[Plan, ConsumedFiles] = {}
        self.has_indexed_path_lists = False
        self.file_listeners: list[Callable[[Any, list[File]], None]] = []
        """Called, on any thread, with each stage that has found its files, and those files."""
        self.original_prefixes: dict[str, str] = {}
        """The prefixes that unseeded operators had before the pipeline was changed."""
        self.interrupted = False
        """Whether a step was aborted, as by Ctrl-C, which may lose an element between stages."""
        self.dropped = False
        """Whether the finalizer is closing the iterator, possibly in the middle of a step."""

    @property
    def input_files(self) -> MutableMapping[Plan, InputFiles]:
        """The record of each file source's latest stage, which is saved even once that closes."""
        return self._get_weak_map("input_files")

    @property
    def file_listings(self) -> MutableMapping[Plan, FileListing]:
        """For each `list_files` or list of paths, its files' indices and their checksums."""
        return self._get_weak_map("file_listings")

    def _get_weak_map(self, name: str) -> MutableMapping[Plan, Any]:
        """Create the map on first use. Unlike `cached_property`, `setdefault` is thread-safe."""
        if name in self._weak_maps:
            return self._weak_maps[name]
        return self._weak_maps.setdefault(name, weakref.WeakKeyDictionary())

    def spawn(self, work: Coroutine[Any, Any, Any], name: str) -> asyncio.Task[Any]:
        """Start a task that `join` waits for."""
        task = asyncio.create_task(work, name=name)
        self.tasks.add(task)
        _RUNNING_TASKS.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        _RUNNING_TASKS.discard(task)

    def start_thread(self, *, may_block: bool = False) -> LoopThread:
        """Start an event loop on a thread. The caller must stop it.

        With `may_block`, or outside an event loop, it may wait for a closing iterator's loop.
        """
        may_block = may_block or get_running_loop_or_none() is None
        function_code = self.plan.collect_function_code() if self.plan else set()
        thread = LoopThread(self._join_tasks, function_code, may_block=may_block)
        for finished_thread in [other for other in self.threads if other.finished]:
            with contextlib.suppress(ValueError):  # Another thread has just removed it.
                self.threads.remove(finished_thread)
        self.threads.append(thread)
        return thread

    @contextlib.contextmanager
    def pause_threads(self) -> Iterator[None]:
        """Pause every other thread between two steps, so that this thread can read all state."""
        with contextlib.ExitStack() as stack:
            paused_threads: list[LoopThread] = []
            while unpaused := [
                thread for thread in list(self.threads) if thread not in paused_threads
            ]:
                stack.enter_context(unpaused[0].paused())
                paused_threads.append(unpaused[0])
            yield

    async def join(self) -> None:
        """Wait for the tasks and threads of stages that have been closed."""
        if self.tasks or self.threads:
            # Inside a cancelled anyio scope, every unshielded `await` raises again.
            with anyio.CancelScope(shield=True):
                await self._join_tasks()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(THREAD_JOIN_TIMEOUT_SECONDS):
                        for thread in list(self.threads):
                            await thread.notifier.wait_until(lambda thread=thread: thread.finished)  # type: ignore[misc]

    async def _join_tasks(self) -> None:
        loop = asyncio.get_running_loop()
        current_task = asyncio.current_task()
        while tasks := [
            task
            for task in self.tasks.copy()
            if task.get_loop() is loop and task is not current_task and not task.done()
        ]:
            await asyncio.wait(tasks)

    def on_loop(self, loop: asyncio.AbstractEventLoop, action: Callable[[], object]) -> None:
        """Call `action` on `loop`: immediately if that is the running loop, or is closed."""
        if (get_running_loop_or_none() is loop and not self.dropped) or not call_soon(loop, action):
            action()


class Waitable(Protocol):
    """What a poll can be blocked on."""

    plan: Any
    uses_demand: bool

    @property
    def lock(self) -> asyncio.Lock: ...

    def wait_for_data(self) -> Awaitable[None]: ...


class PollContext:
    """The state shared by the stages that one task polls. At most one of them is blocked."""

    __slots__ = ("awaited", "blocked", "blocking", "has_ended", "next_yield_time", "runtime")

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.blocked: Waitable | None = None
        self.awaited: Waitable | None = None
        """What the task is waiting for, once it has reset `blocked`."""
        self.has_ended = False
        """Whether a worker has read the stages to their end."""
        self.blocking = False
        """Whether polls come from a plain `for`, and not from a task."""
        self.next_yield_time = 0.0
        """When the time slice expires, by `time.perf_counter`."""
