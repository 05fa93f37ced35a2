import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import BrokenExecutor, InterpreterPoolExecutor, ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.execution.retry import get_retry_after
from aiopipe.execution.worker_startup import WORKER_NAME
from aiopipe.testing import Raised, outcomes
from tests.support.helpers import collect_outcomes

requires_posix = pytest.mark.skipif(os.name != "posix", reason="it looks at processes with ps")


def find_executor_workers():
    """Exclude the fork server of `parallel`, which an earlier test may have started."""
    return [child for child in multiprocessing.active_children() if child.name == WORKER_NAME]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


async def test_process_map_pickles_lambdas_async_functions_and_custom_errors():
    class RequestError(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.code = code
            self.lock = threading.Lock()
            self.headers = {"Retry-After": "7"}

    async def call(x):
        if x == 1:
            raise RequestError(code=429)
        return threading.Lock() if x == 2 else (x, os.getpid(), lambda: x)

    async with ap.range(4).map(call, executor="process").iterator() as iterator:
        _, pid, _ = await anext(iterator)
        with pytest.raises(RequestError, match="code 429") as caught:
            await anext(iterator)
        with pytest.raises(TypeError, match="cannot pickle"):
            await anext(iterator)
        assert (await anext(iterator))[2]() == 3
    assert (caught.value.code, get_retry_after(caught.value)) == (429, 7)
    assert "in call" in str(caught.value.__cause__)
    assert pid != os.getpid() and not find_executor_workers()


async def test_worker_crash_fails_only_its_element():
    dataset = ap.range(2000).map(
        lambda x: os._exit(3) if x == 1500 else x, concurrency=2, executor="process"
    )
    crash_error = Raised("WorkerDied", "a worker process died with exit code 3")
    async with dataset.iterator() as iterator:
        assert await outcomes(iterator, 2001) == [*range(1500), crash_error, *range(1501, 2000)]


async def test_timeout_kills_process_and_excludes_startup():
    dataset = ap.range(3).map(lambda x: time.sleep(99 * (x == 1)), executor="process", timeout=0.2)
    late = Raised("TimeoutError", "the call took longer than timeout=0.2 seconds")
    assert await collect_outcomes(dataset) == [None, late, None]
    assert not find_executor_workers()


async def test_close_kills_busy_workers_and_saves_their_inputs():
    dataset = ap.range(4).map(lambda x: time.sleep(99 * x), concurrency=2, executor="process")
    async with asyncio.timeout(30), dataset.iterator() as iterator:
        await anext(iterator)
    assert not find_executor_workers()
    assert await collect_outcomes(ap.range(4).map(str), iterator.checkpoint()) == ["1", "2", "3"]


async def test_unpicklable_function_is_fatal():
    lock = threading.Lock()
    async with ap.range(2).map(lambda _: lock, executor="process").iterator() as iterator:
        assert [outcome.name for outcome in await outcomes(iterator, 4)] == ["TypeError"] * 4


def test_large_array_is_received_without_copy():
    dataset = ap.range(2).map(lambda x: np.full(x * 5_000_000, 7.0), executor="process")
    with dataset.iterator() as iterator:
        next(iterator)
        tracemalloc.start()
        array = next(iterator)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1.1 * array.nbytes
    assert array.flags.writeable and array.flags.aligned and (array == 7).all()


async def test_any_executor_is_accepted_and_broken_executor_is_fatal():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        dataset = ap.from_iterable(["1", "x", *"2" * 99]).map(int, concurrency=2, executor=pool)
        first, failed, *remaining = await collect_outcomes(dataset)
        assert (first, failed.name, remaining) == (1, "ValueError", [2] * 99)
        async with ap.range(2).map(os._exit, executor=pool).iterator() as iterator:
            for _ in range(3):
                with pytest.raises(BrokenExecutor):
                    await anext(iterator)


SCRIPT_WITHOUT_MAIN_GUARD = """
import os, sys, time
import aiopipe as ap

def call(x):
    time.sleep(999 * x)
    return os.getpid()

threads = ap.count().map(call, concurrency=2).iterator()
processes = ap.count().map(call, concurrency=1, executor="process").iterator()
next(threads)
print(next(processes), flush=True)
sys.stdin.read()
"""


@requires_posix
@pytest.mark.parametrize("exit_mode", ["killed", "exits"])
@pytest.mark.slow
def test_workers_exit_with_parent_without_delaying_it(exit_mode, tmp_path):
    (script := tmp_path / "unguarded.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    environment = {**os.environ, "PYTHONPATH": str(Path(ap.__file__).parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, script], env=environment, **pipes) as parent:
        worker = int(parent.stdout.readline())
        assert is_running(worker)
        parent.kill() if exit_mode == "killed" else parent.stdin.close()
        assert parent.wait(20) == (-9 if exit_mode == "killed" else 0)
        assert exit_mode == "killed" or parent.stderr.read() == b""
    deadline = time.monotonic() + 5
    while is_running(worker):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@requires_posix
async def test_worker_crash_is_detected_while_its_child_runs(tmp_path):
    def crash_process(_):
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(0)
        (tmp_path / "child").write_text(str(child))
        os._exit(3)

    try:
        with pytest.raises(RuntimeError, match="died with exit code 3"):
            await asyncio.wait_for(ap.range(1).map(crash_process, executor="process").collect(), 20)
    finally:
        os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


def test_interpreter_pool_is_rejected():
    with InterpreterPoolExecutor(1) as pool, pytest.raises(ValueError, match="use 'process'"):
        ap.range(3).map(abs, executor=pool)
