from collections import deque

import pytest

import aiopipe as ap
from aiopipe.core.driver import FatalStreamError
from aiopipe.core.notifier import Notifier
from aiopipe.extend import BoundedBuffer, Failure, Plan, WorkerStage
from aiopipe.testing import Raised, outcomes


class Owner:
    """The part of a stage that an unsaved buffer uses."""

    fatal_error = None

    def __init__(self):
        self.notifier = Notifier()


def create_buffer(**options):
    return BoundedBuffer(Owner(), key=None, position_key=None, **options)


def test_put_reports_count_limit():
    buffer = create_buffer(max_count=3)
    assert [buffer.put(index) for index in range(3)] == [True, True, False]


def test_put_reports_demand_limit():
    buffer = create_buffer()
    assert buffer.put(0)
    buffer.set_demand(2)
    assert not buffer.put(1)


def test_byte_limit_counts_only_buffered_elements():
    buffer = create_buffer(max_bytes=100, elements=deque([bytes(50)]))
    assert buffer.put(bytes(10))
    assert buffer.get_capacity() == 4
    for _ in range(2000):
        buffer.elements.popleft()
        buffer.put(bytes(10))
    assert buffer.get_capacity() == 8


def test_empty_buffer_accepts_oversized_element():
    buffer = create_buffer(max_bytes=1)
    assert not buffer.put(bytes(10))
    buffer.elements.popleft()
    assert buffer.get_capacity() > 0


def test_fatal_error_is_raised_after_buffered_elements():
    buffer = create_buffer()
    buffer.put(0)
    buffer.fail(Failure(OSError("lost")))
    assert not buffer.is_exhausted()
    buffer.elements.popleft()
    with pytest.raises(FatalStreamError):
        buffer.is_exhausted()


async def test_worker_error_is_fatal_after_buffered_elements():
    class FailingStage(WorkerStage):
        async def run_worker(self):
            self.buffer.put(1)
            raise OSError("lost")

    class Failing(Plan):
        def stage(self):
            return FailingStage

    async with ap.Dataset(Failing()).ignore_errors().iterator() as iterator:
        assert await outcomes(iterator, 3) == [1, *[Raised("OSError", "lost")] * 2]
