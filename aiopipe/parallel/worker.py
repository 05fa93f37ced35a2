"""The main function of a worker process. It runs any number of partitions on one event loop."""

import asyncio
import contextlib
import functools
import os
import pickle
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

import numpy as np

from aiopipe.core.notifier import call_soon
from aiopipe.elements.stacking import set_batch_allocator
from aiopipe.parallel.protocol import CloseRun, OpenRun, RequestChunk, pickle_out_of_band
from aiopipe.parallel.runner import Chunk, PartitionRunner, PrefixedPlan, pickle_chunk
from aiopipe.parallel.shared_memory import ArenaWriter
from aiopipe.parallel.task import PartitionPlanner
from aiopipe.planning.partition_reseeding import reseed_worker
from aiopipe.serialization.pickling import load_plan

_HEAP_RESERVE_BYTES = 31 << 20  # glibc adapts its thresholds only to blocks below 32 MiB.


def serve_parent(connection: Connection) -> None:
    """Receive the arena and the pickled plan, then handle commands until `None` or a disconnect."""
    if sys.platform != "win32":
        # A process that the user's code starts would hide this one's death from the parent.
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
    # After it frees a block this large, glibc keeps twice as much free heap. Otherwise it would
    # return the rows of each batch to the system, and fault their pages in again for the next.
    np.empty(_HEAP_RESERVE_BYTES, np.uint8)
    with contextlib.suppress(EOFError, ConnectionError):
        has_arena = connection.recv()
        arena = ArenaWriter(recv_handle(connection)) if has_arena else None
        if arena:
            set_batch_allocator(arena.allocate_bytes)
            os.register_at_fork(after_in_child=lambda: set_batch_allocator(None))
        asyncio.run(_Worker(connection, arena, connection.recv_bytes()).serve())


class _Worker:
    def __init__(
        self, connection: Connection, arena: ArenaWriter | None, pickled_plan: bytes
    ) -> None:
        self._connection = connection
        self._arena = arena
        self._pickled_plan = pickled_plan
        self._planner: PartitionPlanner | None = None
        self._runs: dict[int, tuple[PartitionRunner, asyncio.Task[None]]] = {}
        self._disconnected = asyncio.Event()

    async def serve(self) -> None:
        loop = asyncio.get_running_loop()
        # A thread receives, so that the parent never blocks on a worker that is in a long call.
        threading.Thread(target=self._receive_commands, args=(loop,), daemon=True).start()
        await self._disconnected.wait()

    def _receive_commands(self, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(EOFError, OSError):
            for command in iter(self._connection.recv, None):
                call_soon(loop, functools.partial(self._handle_command, command))
        call_soon(loop, self._disconnected.set)

    def _handle_command(self, command: OpenRun | RequestChunk | CloseRun) -> None:
        if self._arena and not isinstance(command, OpenRun):
            self._arena.release_blocks(command.dropped_blocks)
        match command:
            case OpenRun(run_id, pickled_task, checkpoint):
                create_plan = functools.partial(self._create_plan, pickled_task)
                send_chunk = functools.partial(self._send_chunk, run_id)
                runner = PartitionRunner(create_plan, checkpoint, send_chunk)
                self._runs[run_id] = (runner, asyncio.create_task(runner.run()))
            case RequestChunk(run_id, request):
                self._runs[run_id][0].request_chunk(request)
            case CloseRun(run_id):
                self._runs.pop(run_id)[1].cancel()

    def _create_plan(self, pickled_task: bytes) -> PrefixedPlan:
        if self._planner:
            return self._planner.create_plan(pickle.loads(pickled_task))
        planner = PartitionPlanner(load_plan(self._pickled_plan))
        plan = planner.create_plan(pickle.loads(pickled_task))
        self._planner = planner
        self._pickled_plan = b""
        # All of this worker's partitions share the generators, so once is enough.
        reseed_worker(plan)
        return plan

    def _send_chunk(self, run_id: int, chunk: Chunk) -> None:
        """Send a header, and without an arena, the buffers."""
        try:
            pickled, buffers = pickle_chunk(chunk, pickle_out_of_band)
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            if self._arena:
                self._connection.send(
                    (run_id, pickled, list(map(self._arena.share_buffer, buffers)))
                )
                return
            self._connection.send((run_id, pickled, [buffer.nbytes for buffer in buffers]))
            for buffer in buffers:
                self._connection.send_bytes(buffer)
        except ConnectionError:
            self._disconnected.set()
        except BaseException:  # The chunk is lost, so only a replacement worker can continue.
            traceback.print_exc()
            os._exit(1)
