"""A process that has imported aiopipe, and forks the workers of `parallel` on Linux.

A new interpreter spends about 0.4 s on imports, and forking the calling process is unsafe because
it has threads. The server pays for the imports once. It has one thread and runs no user code.

A worker must not differ from a new interpreter, so the server is replaced when a setting that a
new interpreter would inherit has changed. The old one exits after its last worker.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from aiopipe.execution.backends.process import WorkerDied
from aiopipe.execution.worker_startup import (
    PARENT_CHECK_INTERVAL,
    block_parent_signals,
    find_running_imports,
    ignore_parent_signals,
    start_worker_process,
)

type WorkerMain = Callable[[Connection], None]

_IS_SUPPORTED = sys.platform == "linux"  # On macOS, numpy's system libraries are not fork-safe.
_PR_SET_PDEATHSIG = 1

_server: _ForkServer | None = None
_server_lock = threading.Lock()


def start_process(main: WorkerMain, connection: Connection) -> Any:
    """Run `main(connection)` in a process, as `start_worker_process` does. It may block.

    Raises:
        WorkerDied: The fork server has died. The next call starts another.
    """
    if not _IS_SUPPORTED:
        return start_worker_process(main, connection)
    with _server_lock:
        server = _get_server(main)
        try:
            return server.fork_worker(connection)
        except (EOFError, ConnectionError) as error:
            _discard_server()
            raise WorkerDied("the fork server of the worker processes died") from error


def start_fork_server(main: WorkerMain) -> None:
    """Start the server for `main` without waiting, so that its imports overlap with other work."""
    if _IS_SUPPORTED:
        with _server_lock:
            _get_server(main)


def _get_server(main: WorkerMain) -> _ForkServer:
    global _server
    settings = [main, *_get_inherited_settings()]
    if _server and not (_server.settings == settings and _server.is_connected()):
        _discard_server()
    _server = _server or _ForkServer(main, settings)
    return _server


def _get_inherited_settings() -> list[Any]:
    output_files = []
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):  # A daemon may have closed it.
            status = os.fstat(descriptor)
            output_files.append((descriptor, status.st_dev, status.st_ino))
    return [
        dict(os.environ),
        os.getcwd(),
        os.geteuid(),
        os.sched_getaffinity(0),
        output_files,
        list(sys.path),
        list(sys.argv),
        find_running_imports(),
    ]


def _discard_server() -> None:
    global _server
    if _server:
        _server.requests.close()
    _server = None


def _reset_after_fork() -> None:
    global _server_lock
    _server_lock = threading.Lock()
    _discard_server()


if _IS_SUPPORTED:
    os.register_at_fork(after_in_child=_reset_after_fork)


class _ForkServer:
    """The client's side of one server."""

    def __init__(self, main: WorkerMain, settings: list[Any]) -> None:
        self.settings = settings
        self.requests, server_end = multiprocessing.Pipe()
        with server_end:
            start_worker_process(_run_server, main, server_end, os.getpid(), is_fork_server=True)

    def is_connected(self) -> bool:
        return not self.requests.poll()  # The server never writes, so only its exit is readable.

    def fork_worker(self, connection: Connection) -> _ForkedProcess:
        status_reader, status_writer = multiprocessing.Pipe(duplex=False)
        with status_writer, _open_socket(self.requests) as requests:
            socket.send_fds(requests, [b"\0"], [connection.fileno(), status_writer.fileno()])
        return _ForkedProcess(status_reader)


def _open_socket(connection: Connection) -> socket.socket:
    duplicate = socket.socket(fileno=os.dup(connection.fileno()))
    duplicate.setblocking(True)  # `socket.setdefaulttimeout` would apply to `connection` too.
    return duplicate


class _ForkedProcess:
    """A child of the server, with the methods of `multiprocessing.Process` that the pool calls."""

    def __init__(self, status_reader: Connection) -> None:
        self._status_reader = status_reader
        self._lock = threading.Lock()
        self.pid: int = status_reader.recv()
        self.exitcode: int | None = None

    def is_alive(self) -> bool:
        self.join(0)
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        if self._status_reader.poll(timeout):
            with self._lock:
                if self.exitcode is None:
                    self.exitcode = self._receive_exit_code()

    def _receive_exit_code(self) -> int:
        try:
            return int(self._status_reader.recv())
        except EOFError:  # The server has died, and the kernel kills its workers.
            return -signal.SIGKILL


def _run_server(main: WorkerMain, requests: Connection, parent_pid: int) -> None:
    """The main function of the server. Each worker continues in it, and exits normally."""
    server_pid = os.getpid()
    gc.freeze()  # Scanning these objects in a worker, as reseeding does, would copy their pages.
    if connection := _fork_on_request(requests, parent_pid):
        # Unlike a monitoring thread, this also ends a worker whose call holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() == server_pid:
            main(connection)


def _fork_on_request(requests: Connection, parent_pid: int) -> Connection | None:
    """Return its connection in each worker, and `None` in the server when it should exit."""
    status_writers: dict[int, Connection] = {}
    signal_reader, signal_writer = socket.socketpair()
    signal_writer.setblocking(False)
    signal.set_wakeup_fd(signal_writer.fileno())
    signal.signal(signal.SIGCHLD, lambda signal_number, frame: None)
    try:
        while os.getppid() == parent_pid and (status_writers or not requests.closed):
            readers: list[Any] = [signal_reader] if requests.closed else [signal_reader, requests]
            ready = wait(readers, PARENT_CHECK_INTERVAL)
            if signal_reader in ready:
                signal_reader.recv(4096)
            _report_exit_codes(status_writers)
            if requests in ready and (connection := _handle_request(requests, status_writers)):
                return connection
        return None
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        for endpoint in [requests, signal_reader, signal_writer, *status_writers.values()]:
            endpoint.close()  # type: ignore[attr-defined]


def _handle_request(
    requests: Connection, status_writers: dict[int, Connection]
) -> Connection | None:
    """Fork a worker, and return its connection in that process only."""
    with _open_socket(requests) as request_socket:
        descriptors = socket.recv_fds(request_socket, 1, 2)[1]
    if not descriptors:
        requests.close()
        return None
    connection: Connection = Connection(descriptors[0])
    status_writer: Connection = Connection(descriptors[1])
    with block_parent_signals():
        pid = os.fork()
        if pid == 0:
            ignore_parent_signals()  # A fork resets the handler of SIGTERM.
            status_writer.close()
            return connection
    connection.close()
    status_writers[pid] = status_writer
    with contextlib.suppress(BrokenPipeError):
        status_writer.send(pid)
    return None


def _report_exit_codes(status_writers: dict[int, Connection]) -> None:
    for pid in list(status_writers):
        exited_pid, status = os.waitpid(pid, os.WNOHANG)
        if exited_pid:
            with status_writers.pop(pid) as status_writer, contextlib.suppress(BrokenPipeError):
                status_writer.send(os.waitstatus_to_exitcode(status))
