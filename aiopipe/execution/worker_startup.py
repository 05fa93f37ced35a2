"""Starting a worker process: its signals, intra-op threads and dependence on the parent."""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from loky.backend import get_context

from aiopipe.execution.pickler import is_being_imported

WORKER_NAME = "aiopipe worker"
_SERVER_NAME = "aiopipe fork server"
PARENT_CHECK_INTERVAL = 0.5
_PARENT_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)

_ancestor_imports: set[str] = set()
"""The modules that the ancestors of this worker were importing when they started their workers."""


def start_worker_process(
    target: Callable[..., object], *arguments: Any, is_fork_server: bool = False
) -> Any:
    """Run `target(*arguments)` in a new interpreter, which ends no later than this one.

    The worker ignores SIGTERM, so `terminate()` has no effect: use `kill_worker_process`. `target`
    must call `reseed_process` after it has unpickled the user's functions. With
    `is_fork_server` the process has a single thread, and `target` must detect the parent's death.

    Returns:
        The started `multiprocessing` process.

    Raises:
        RuntimeError: The interpreter is exiting, or workers would start workers recursively.
    """
    if multiprocessing.util.is_exiting():
        raise RuntimeError("the interpreter is exiting")
    imports = find_running_imports()
    if repeated_imports := imports & _ancestor_imports:
        raise RuntimeError(
            f"importing {min(repeated_imports)!r} starts worker processes that import it again; "
            "iterate over the dataset in a function that the import does not call"
        )
    monitored_pid = None if is_fork_server else os.getpid()
    process = get_context("loky").Process(
        target=_run_worker,
        args=(monitored_pid, imports | _ancestor_imports, target, arguments),
        name=_SERVER_NAME if is_fork_server else WORKER_NAME,
        daemon=True,
        env=_get_thread_count_variables(),
    )
    _register_exit_handler(os.getpid())
    with block_parent_signals():
        process.start()
    return process


def find_running_imports() -> set[str]:
    """Return the names of the modules whose import has begun and not finished."""
    return {name for name in list(sys.modules) if is_being_imported(name)}


def kill_worker_process(process: Any) -> None:
    """Kill `process` if it is alive, without waiting. loky does not implement `process.kill()`."""
    if process.is_alive():
        with contextlib.suppress(ProcessLookupError):  # Another thread has just joined it.
            os.kill(process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))


@functools.cache
def _register_exit_handler(pid: int) -> None:
    """Register it once for each `pid`, because a forked child does not inherit finalizers.

    At exit, `multiprocessing` runs these finalizers, then sends SIGTERM and joins its children.
    """
    multiprocessing.util.Finalize(None, _kill_all_workers, exitpriority=0)


def _kill_all_workers() -> None:
    for process in multiprocessing.active_children():
        if process.name in (WORKER_NAME, _SERVER_NAME):
            kill_worker_process(process)


def _get_thread_count_variables() -> dict[str, str]:
    """Return the unset variables. Libraries read them on load, so they must precede the exec.

    Most of them take precedence over `OMP_NUM_THREADS`, so they repeat the user's value of it.
    """
    thread_count = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or "1"
    return {name: thread_count for name in _THREAD_COUNT_VARIABLES if not os.environ.get(name)}


@contextlib.contextmanager
def block_parent_signals() -> Iterator[None]:
    """A child inherits the signal mask, which protects it until it has installed its handlers."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PARENT_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _run_worker(
    monitored_pid: int | None,
    ancestor_imports: set[str],
    target: Callable[..., object],
    arguments: tuple[Any, ...],
) -> None:
    _ancestor_imports.update(ancestor_imports)
    ignore_parent_signals()
    multiprocessing.current_process().daemon = False  # The function may start processes too.
    if monitored_pid is not None:
        threading.Thread(target=_exit_with_parent, args=(monitored_pid,), daemon=True).start()
    target(*arguments)


def ignore_parent_signals() -> None:
    """A terminal or a scheduler signals the whole process group, and the parent decides."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Subprocesses would inherit SIG_IGN, and the user's function could not terminate them.
    signal.signal(signal.SIGTERM, lambda signal_number, frame: None)
    if sys.platform != "win32":
        signal.siginterrupt(signal.SIGTERM, False)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _PARENT_SIGNALS)


def _exit_with_parent(parent_pid: int) -> None:
    if sys.platform == "win32":
        # `getppid` never changes on Windows. loky passes the parent's handle as its sentinel.
        multiprocessing.parent_process().join()
    else:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_CHECK_INTERVAL)
    os._exit(1)
