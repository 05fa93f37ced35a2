"""Fixtures and hooks for all tests, including the examples in docstrings and in the manual."""

import asyncio
import gc
import os
import sys
import threading
import time
import types

import pytest

from aiopipe.core.notifier import get_running_loop_or_none
from tests.support.helpers import SIMULATED_CPU_TIME


def pytest_asyncio_loop_factories(config, item):
    """Select uvloop if `AIOPIPE_TEST_LOOP=uvloop`, except for tests on virtual time."""
    if os.environ.get("AIOPIPE_TEST_LOOP") == "uvloop" and not item.get_closest_marker("looptime"):
        import uvloop

        return {"uvloop": uvloop.new_event_loop}
    return {"asyncio": asyncio.new_event_loop}


@pytest.fixture(autouse=True)
def virtual_clock(request, monkeypatch):
    """Replace the package's `perf_counter` in tests on virtual time, to make them deterministic.

    It returns the loop's time plus `SIMULATED_CPU_TIME`, and advances by 1 µs on each call.
    """
    if not request.node.get_closest_marker("looptime"):
        return

    def get_virtual_time():
        SIMULATED_CPU_TIME.seconds += 1e-6
        loop = get_running_loop_or_none()
        return SIMULATED_CPU_TIME.seconds + (loop.time() if loop else 0)

    SIMULATED_CPU_TIME.seconds = 0.0  # The origin of `perf_counter` is arbitrary.
    virtual_time_module = types.SimpleNamespace(**vars(time) | {"perf_counter": get_virtual_time})
    for name, module in list(sys.modules.items()):
        if name.startswith("aiopipe.") and vars(module).get("time") is time:
            monkeypatch.setattr(module, "time", virtual_time_module)


@pytest.fixture(autouse=True)
def check_for_leaks(caplog):
    """Fail a test that leaks an aiopipe thread, or during which asyncio logs an error."""
    yield
    if any(thread.name == "aiopipe receiver" for thread in threading.enumerate()):
        gc.collect()  # The workers of `parallel` last while a reference cycle holds their dataset.
    deadline = time.monotonic() + 5
    while threads := [t for t in threading.enumerate() if t.name.startswith("aiopipe")]:
        assert time.monotonic() < deadline, f"leaked threads: {threads}"
        time.sleep(0.002)
    error_records = [
        r for r in caplog.get_records("call") if r.name == "asyncio" and r.levelno >= 40
    ]
    assert not [record.getMessage() for record in error_records]


def pytest_configure():
    # Otherwise pytest-asyncio makes a default loop, which `asyncio.run` then drops unclosed.
    asyncio.set_event_loop(None)
