"""The execution backend with a dedicated worker process.

loky starts the process, so the main script needs no `__main__` guard. Messages use a socket instead
of a process pool. As a result, one process can crash or be killed without affecting the others,
interpreter exit does not wait for it, and large arrays are sent without extra copies.
"""

import asyncio
import contextlib
import pickle
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

import anyio
import numpy as np

from aiopipe.core.driver import FatalStreamError
from aiopipe.elements.failure import Failure
from aiopipe.elements.registry import stored_as
from aiopipe.execution.backends.base import RemoteBackend
from aiopipe.execution.remote_call import ChunkResult, PicklableError, dumps, run_chunk
from aiopipe.execution.reseeding import reseed_process

_OUT_OF_BAND_BYTES = 64 << 10  # A buffer of this size is sent separately from its pickle.
_SOCKET_BUFFER_BYTES = 4 << 20
_EXIT_TIMEOUT_SECONDS = 1.0
_LIVENESS_INTERVAL_SECONDS = 0.5


@stored_as("aiopipe.calling.processes.WorkerDied")
class WorkerDied(RuntimeError):
    """The process that was running a call exited, for example by a crash or an OOM kill."""


def count_usable_cores() -> int:
    """Return the number of cores that this process's affinity and container quota allow."""
    from loky import cpu_count

    return int(cpu_count())


class ProcessBackend(RemoteBackend):
    _process: Any = None
    _socket: socket.socket

    async def prepare(self) -> None:
        if self._process and not self._process.is_alive():
            self._kill_process()
        if self._process is None:
            try:
                message = _encode_message(self.fn)
                self._start_process()
                await self._send_request(message)
            except Exception as error:
                self._kill_process()
                error.add_note("the function could not be started in a worker process")
                raise FatalStreamError(Failure(error)) from None

    def _start_process(self) -> None:
        from aiopipe.execution.worker_startup import start_worker_process

        parent_socket, child_socket = socket.socketpair()
        with child_socket, contextlib.ExitStack() as on_error:
            on_error.enter_context(parent_socket)
            for endpoint in (parent_socket, child_socket):
                with contextlib.suppress(OSError):  # Some systems reject a large size.
                    endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
            parent_socket.setblocking(False)
            process = start_worker_process(_serve_requests, child_socket)
            on_error.pop_all()
        self._process = process
        self._socket = parent_socket

    async def send_chunk(self, arguments: list[Any]) -> ChunkResult:
        await self.prepare()
        reply: ChunkResult = await self._send_request(_encode_message(arguments))
        return reply

    async def _send_request(self, request: list[Any]) -> Any:
        loop = asyncio.get_running_loop()
        parts: list[Any] = []
        self._liveness_timer = loop.call_later(_LIVENESS_INTERVAL_SECONDS, self._check_liveness)
        try:
            for part in request:
                await loop.sock_sendall(self._socket, part)
            for view in _iter_receive_buffers(parts):
                while view:
                    count = await loop.sock_recv_into(self._socket, view)
                    if not count:
                        raise ConnectionResetError
                    view = view[count:]
        except ConnectionError:
            raise WorkerDied(
                f"a worker process died with exit code {self._kill_process()}"
            ) from None
        except BaseException:
            self._kill_process()
            raise
        finally:
            self._liveness_timer.cancel()
        reply = _decode_message(parts)
        if type(reply) is PicklableError:
            raise reply.error
        return reply

    def _check_liveness(self) -> None:
        """Detect a crash that leaves the socket open, because a child process inherited it."""
        if self._process.is_alive():
            self._liveness_timer = asyncio.get_running_loop().call_later(
                _LIVENESS_INTERVAL_SECONDS, self._check_liveness
            )
        else:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _kill_process(self) -> int | None:
        """Kill the process and return its exit code."""
        from aiopipe.execution.worker_startup import kill_worker_process

        if self._process is None:
            return None
        process = self._process
        self._process = None
        kill_worker_process(process)
        process.join()
        self._socket.close()
        return process.exitcode  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        """Let an idle process exit normally, so that it flushes its files, then kill it."""
        try:
            if self._process:
                with contextlib.suppress(OSError), anyio.move_on_after(_EXIT_TIMEOUT_SECONDS):
                    self._socket.shutdown(socket.SHUT_WR)
                    await asyncio.get_running_loop().sock_recv(self._socket, 1)
        finally:
            self._kill_process()


# A message consists of the part count, the part sizes, a pickle, and its out-of-band buffers.


def _encode_message(value: Any) -> list[Any]:
    buffers: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < _OUT_OF_BAND_BYTES:
            return True
        buffers.append(raw)
        return False

    pickled = dumps(value, is_in_band)
    header = np.array([1 + len(buffers), len(pickled), *map(len, buffers)], np.int64).tobytes()
    return (
        [header + pickled, *buffers]
        if len(pickled) < _OUT_OF_BAND_BYTES
        else [header, pickled, *buffers]
    )


def _iter_receive_buffers(parts: list[Any]) -> Iterator[memoryview]:
    """Yield the buffers to fill, in order, to receive one message into `parts`."""
    count = np.empty(1, np.int64)
    yield count.data.cast("B")
    sizes = np.empty(count[0], np.int64)
    yield sizes.data.cast("B")
    for size in sizes:
        parts.append(np.empty(size, np.uint8))
        yield parts[-1].data


def _decode_message(parts: list[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


# The functions below run in the worker process.


def _serve_requests(connection: socket.socket) -> None:
    functions: list[Callable[[Any], Any]] = []

    def prepare(fn: Callable[[Any], Any]) -> None:
        functions.append(fn)
        reseed_process()  # It scans the heap, which must not count toward the first `timeout`.

    with connection, contextlib.suppress(ConnectionError):
        connection.setblocking(True)
        _handle_request(connection, prepare)
        while True:
            reseed_process()  # Generators in the arguments are data, so reseed before they arrive.
            _handle_request(connection, lambda arguments: run_chunk(functions[0], arguments))


def _handle_request(connection: socket.socket, handle: Callable[[Any], Any]) -> None:
    parts: list[Any] = []
    for view in _iter_receive_buffers(parts):
        while view:
            count = connection.recv_into(view)
            if not count:
                raise ConnectionResetError
            view = view[count:]
    try:
        reply = _encode_message(handle(_decode_message(parts)))
    except Exception as error:
        error.add_note("raised while sending a value to or from a worker process")
        reply = _encode_message(PicklableError(error))
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    for part in reply:
        connection.sendall(part)
