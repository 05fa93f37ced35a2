import asyncio
import logging

import pytest

import aiopipe as ap
from aiopipe import testing
from aiopipe.testing import Raised, outcomes
from tests.support.helpers import collect_outcomes, make_async, make_failing, run_pending_tasks


class RequestError(Exception):
    pass


async def test_only_selected_types_are_dropped():
    dataset = (
        ap.range(4)
        .map(make_failing(0, error=KeyError))
        .map(make_failing(2))
        .ignore_errors(LookupError)
    )
    assert await collect_outcomes(dataset) == [1, Raised("ValueError", "bad 2"), 3]
    assert repr(dataset).endswith(".ignore_errors(LookupError)")


@pytest.mark.parametrize("wrap", [lambda fn: fn, make_async])
async def test_on_error_receives_error_and_input(wrap):
    failed = []
    report = wrap(lambda error, element: failed.append((str(error), element)))
    dataset = ap.range(4).map(make_failing(0, 2)).prefetch(4).ignore_errors(on_error=report)
    assert (await dataset.collect(), failed) == ([1, 3], [("bad 0", 0), ("bad 2", 2)])


async def test_restored_error_keeps_its_class_and_input():
    failed = []

    def build(*types):
        dataset = ap.range(4).map(make_failing(2, error=RequestError)).prefetch(4)
        return dataset.ignore_errors(*types, on_error=lambda error, x: failed.append((error, x)))

    async with build(OSError).iterator() as iterator:
        await anext(iterator)
        await run_pending_tasks()
        assert await collect_outcomes(build(RequestError), iterator.checkpoint()) == [1, 3]
    [(error, element)] = failed
    assert (isinstance(error, ap.SavedError), element) == (True, 2)


@pytest.mark.looptime
async def test_interrupted_on_error_call_is_repeated():
    failed = []

    async def report(error, element):
        await asyncio.sleep(10)
        failed.append(element)

    dataset = ap.range(2).map(make_failing(0)).ignore_errors(on_error=report)
    async with dataset.iterator() as iterator:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(iterator), 1)
        assert (await collect_outcomes(dataset, iterator.checkpoint()), failed) == ([1], [0])
        assert (await outcomes(iterator), failed) == ([1], [0, 0])


@pytest.mark.parametrize("wrap", [lambda fn: fn, make_async])
async def test_on_error_exception_reaches_consumer(wrap):
    def build():
        report = wrap(lambda error, x: make_failing(1, error=OSError)(x))
        return ap.range(3).map(make_failing(0, 1)).ignore_errors(on_error=report)

    assert await collect_outcomes(build()) == [Raised("OSError", "bad 1"), 2]
    await testing.check_resume(build)


async def test_infinite_errors_yield_to_event_loop():
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ap.count().map(lambda x: x / 0).ignore_errors().collect(), 0.01)


async def test_job_checkpoints_past_buffered_error_that_will_be_ignored(tmp_path):
    done = []
    dataset = ap.range(6).map(make_failing(5)).prefetch(8).ignore_errors(ValueError)
    for stop in (2, None):
        async with dataset.resumable(tmp_path / "job", every=0) as iterator:
            async for element in iterator:
                if element == stop:
                    break
                done.append(element)
    assert done == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("types", "options", "message"),
    [
        ([lambda error, element: None], {}, "on_error="),
        ([KeyboardInterrupt], {}, "subclass of Exception"),
        ([], {"on_error": lambda error: None}, r"\(error, element\)"),
    ],
)
def test_invalid_arguments_are_rejected(types, options, message):
    with pytest.raises(TypeError, match=message):
        ap.range(1).ignore_errors(*types, **options)


async def test_predicate_selects_errors():
    dataset = ap.range(4).map(make_failing(0, 2)).ignore_errors(lambda error: "0" in str(error))
    assert await collect_outcomes(dataset) == [1, Raised("ValueError", "bad 2"), 3]


def test_async_predicate_is_rejected():
    with pytest.raises(TypeError, match="sync predicate"):
        ap.range(1).ignore_errors(make_async(bool))


def test_outage_is_fatal_and_reports_none_of_its_failures():
    reported = []
    dataset = (
        ap.range(9)
        .map(make_failing(0, 1, 3, 4, 5))
        .ignore_errors(on_error=lambda _, element: reported.append(element), max_consecutive=3)
        .ignore_errors()
    )
    with dataset.iterator() as iterator:
        assert next(iterator) == 2
        for _ in range(2):
            with pytest.raises(ValueError, match=r"(?s)bad 5.*max_consecutive=3"):
                next(iterator)
    assert reported == [0, 1]


@pytest.mark.parametrize("step_count", range(30))
async def test_streak_survives_a_restore(step_count):
    reported = []
    outputs = []

    async def report(_, element):
        await asyncio.sleep(0)
        reported.append(element)

    async def consume(iterator):
        async for element in iterator:
            outputs.append(element)

    dataset = ap.range(8).map(make_failing(0, 1, 3, 6, 7), concurrency=2)
    dataset = dataset.ignore_errors(on_error=report, max_consecutive=3)
    async with dataset.iterator() as iterator:
        task = asyncio.create_task(consume(iterator))
        for _ in range(step_count):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        checkpoint = iterator.checkpoint()
    await consume(dataset.iterator(checkpoint))
    assert (outputs, reported) == ([2, 4, 5], [0, 1, 3, 6, 7])


def test_total_over_all_runs_is_logged(caplog):
    dataset = ap.range(5).map(make_failing(0, 2, 3)).ignore_errors()
    with dataset.iterator() as iterator:
        next(iterator)
    assert list(dataset.iterator(iterator.checkpoint())) == [4]
    message = "ignore_errors() dropped 3 failed elements in total; the last raised ValueError"
    assert caplog.record_tuples[-1] == ("aiopipe", logging.WARNING, message)
