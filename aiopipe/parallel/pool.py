"""The parent's side of the worker processes of one dataset.

One thread for each worker receives its chunks, so the workers depend on no event loop: they serve
consecutive and concurrent iterators, and deliver while the consumer blocks.
"""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Collection
from multiprocessing.reduction import send_handle
from typing import Any, NamedTuple

from aiopipe.core.plan import Plan
from aiopipe.execution.backends.process import WorkerDied
from aiopipe.execution.worker_startup import kill_worker_process
from aiopipe.parallel.fork_server import start_process
from aiopipe.parallel.protocol import CloseRun, OpenRun, RequestChunk
from aiopipe.parallel.runner import Chunk, ChunkRequest
from aiopipe.parallel.shared_memory import ArenaReader, BlockAddress, create_arena_file
from aiopipe.parallel.task import PartitionTask
from aiopipe.parallel.worker import serve_parent
from aiopipe.serialization.pickling import dump_plan, dumps

_EXIT_TIMEOUT_SECONDS = 1.0


class RunListener(NamedTuple):
    """The callbacks of one run. They are called on the worker's receiving thread."""

    on_chunk: Callable[[Chunk], None]
    on_error: Callable[[Exception], None]
    """The run has ended: `WorkerDied`, or a chunk could not be unpickled."""


class WorkerProcess:
    """One process, its connection and its arena. Any thread may call its methods."""

    def __init__(self) -> None:
        self.is_alive = True
        self._listeners: dict[int, RunListener] = {}
        self._run_ids = itertools.count()
        self._lock = threading.RLock()  # A finalizer may close a run on a thread that holds it.
        self._commands: deque[object] = deque()
        self._is_sending = False
        self._connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            self._process = start_process(serve_parent, child_connection)
        self._arena_file = create_arena_file()
        self._arena = None if self._arena_file is None else ArenaReader(self._arena_file)

    def connect(self, pickled_plan: bytes) -> None:
        """Send the arena and the plan. For a large plan, it blocks until the worker has started."""
        with contextlib.suppress(OSError):  # The receiving thread reports a dead worker.
            self._connection.send(self._arena_file is not None)
            if self._arena_file is not None:
                send_handle(self._connection, self._arena_file, self._process.pid)
            self._connection.send_bytes(pickled_plan)
        threading.Thread(target=self._receive_chunks, name="aiopipe receiver", daemon=True).start()

    def open_run(self, task: PartitionTask, checkpoint: bytes | None, listener: RunListener) -> int:
        """Start a partition, and return the ID of its run.

        Raises:
            WorkerDied: The process has died, and `listener` will not be called.
        """
        pickled_task = dumps(task)
        with self._lock:
            if not self.is_alive:
                raise self._create_death_error()
            run_id = next(self._run_ids)
            self._listeners[run_id] = listener
            self._send_command(OpenRun(run_id, pickled_task, checkpoint))
        return run_id

    def request_chunk(self, run_id: int, request: ChunkRequest) -> None:
        with self._lock:
            if run_id in self._listeners:
                self._send_command(RequestChunk(run_id, request, self._take_dropped_blocks()))

    def close_run(self, run_id: int) -> None:
        with self._lock:
            if self._listeners.pop(run_id, None):
                self._send_command(CloseRun(run_id, self._take_dropped_blocks()))

    def stop(self) -> None:
        """Let the process close its partitions and exit, or else kill it. It does not wait."""
        with self._lock:
            self._send_command(None)
        timer = threading.Timer(_EXIT_TIMEOUT_SECONDS, kill_worker_process, (self._process,))
        timer.daemon = True
        timer.start()

    def _take_dropped_blocks(self) -> list[BlockAddress]:
        return self._arena.take_dropped_blocks() if self._arena else []

    def _send_command(self, command: object) -> None:
        """A command from a finalizer that interrupts this method is sent after the current one."""
        self._commands.append(command)
        if self._is_sending:
            return
        self._is_sending = True
        try:
            with contextlib.suppress(OSError):  # The receiving thread reports a dead worker.
                while self._commands:
                    self._connection.send(self._commands.popleft())
        finally:
            self._is_sending = False

    def _receive_chunks(self) -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._receive_chunk()
        finally:  # After any other error too, or the consumer would wait forever.
            self._end_runs()

    def _end_runs(self) -> None:
        self._process.join(_EXIT_TIMEOUT_SECONDS)  # The connection closes before `atexit` has run.
        kill_worker_process(self._process)
        self._process.join()
        with self._lock:
            self.is_alive = False
            listeners = self._listeners
            self._listeners = {}
            self._connection.close()
            if self._arena:
                self._arena.close()
        for listener in listeners.values():
            listener.on_error(self._create_death_error())

    def _receive_chunk(self) -> None:
        run_id, pickled, locations = self._connection.recv()
        # The blocks of a closed run also get views, since dropping a view frees its block.
        buffers = list(
            map(self._arena.create_view if self._arena else self._read_buffer, locations)
        )
        listener = self._listeners.get(run_id)
        if listener is None:
            return
        try:
            chunk = pickle.loads(pickled, buffers=buffers)
        except Exception as error:
            error.add_note("raised while receiving an element from a worker")
            self.close_run(run_id)
            listener.on_error(error)
        else:
            listener.on_chunk(chunk)

    def _read_buffer(self, size: Any) -> Any:
        buffer = bytearray(size)
        self._connection.recv_bytes_into(buffer)
        return buffer

    def _create_death_error(self) -> WorkerDied:
        return WorkerDied(f"a worker process died with exit code {self._process.exitcode}")


class ProcessPool:
    """The workers that run the partitions of `plan`. Each starts when it is first needed."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._workers: dict[int, WorkerProcess] = {}
        self._lock = threading.Lock()
        self.owner_pid = os.getpid()

    def has_workers(self, slots: Collection[int]) -> bool:
        return all(slot in self._workers and self._workers[slot].is_alive for slot in slots)

    def get_workers(self, slots: Collection[int]) -> dict[int, WorkerProcess]:
        """Return the worker in each of `slots`, after replacing dead ones. It may block."""
        with self._lock:
            if missing := [slot for slot in slots if not self.has_workers([slot])]:
                self._start_workers(missing)
            return {slot: self._workers[slot] for slot in slots}

    def _start_workers(self, slots: list[int]) -> None:
        try:
            pickled_plan = dump_plan(self._plan)
        except Exception as error:
            error.add_note("the pipeline could not be pickled for a worker process")
            raise
        started = {}
        try:
            for slot in slots:  # All interpreters start before the first blocking send.
                started[slot] = WorkerProcess()
        finally:
            for worker in started.values():
                worker.connect(pickled_plan)
            self._workers.update(started)

    def stop(self) -> None:
        if self.owner_pid == os.getpid():  # After a fork, the workers are still the parent's.
            for worker in list(self._workers.values()):
                worker.stop()
