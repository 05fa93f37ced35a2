"""Minimal regression tests for the bugs that the random pipelines found."""

import asyncio
import gc

import pytest

import aiopipe as ap
from aiopipe.testing import outcomes
from tests.contract.table import INPUT_FACTORIES, get_all_cases, remove_data_files
from tests.support.helpers import collect_outcomes, make_failing, run_pending_tasks, to_lists

for_each_case = pytest.mark.parametrize("case", get_all_cases(), ids=str)


@pytest.fixture(scope="module", autouse=True)
def clean_up_data_files():
    yield
    remove_data_files()


@for_each_case
async def test_ended_stage_tolerates_demand(case):
    def build():
        """The second input suspends, so demand is also signalled to the first."""
        suspending = ap.count().map(lambda x: x, concurrency=2).map(lambda _: "later")
        selector = ap.from_iterable([0] * len(case.expected) + [1, 1])
        return ap.choose([case.build(INPUT_FACTORIES["ready"]()), suspending], selector)

    async with build().iterator() as iterator:
        await outcomes(iterator, len(case.expected))
        blob = iterator.checkpoint()
        assert await outcomes(iterator) == ["later"] * 2
    assert await collect_outcomes(build(), blob) == ["later"] * 2


@pytest.mark.parametrize(
    "empty",
    [ap.range(3).take(0), ap.range(3).repeat(0), ap.range(3).filter(bool).take(0)],
    ids=repr,
)
async def test_stage_without_open_input_tolerates_demand(empty):
    suspending = ap.range(2).prefetch()
    assert await collect_outcomes(ap.choose([empty, suspending], ap.from_iterable([1, 1]))) == [
        0,
        1,
    ]


async def test_stats_support_pending_file_read(tmp_path):
    (tmp_path / "lines").write_text("a\nb\n")
    async with ap.read_lines(tmp_path / "lines").iterator(stats=True) as iterator:
        assert to_lists(await outcomes(iterator)) == ["a", "b"]


@pytest.mark.parametrize("n", [-1, 9])
def test_batch_is_empty_when_skip_exceeds_input(n):
    ds = ap.range(3).filter(bool).repeat(0).skip(n).batch(2)
    assert list(ds) == []


PUBLIC_ERRORS = [
    error_type
    for error_type in map(vars(ap).get, ap.__all__)
    if isinstance(error_type, type) and issubclass(error_type, Exception)
    if error_type not in (ap.SavedError, ap.EndOfStream)
]


@pytest.mark.parametrize("error_type", PUBLIC_ERRORS)
def test_package_errors_keep_class_in_checkpoint(error_type):
    ds = ap.range(3).map(make_failing(1, error=error_type)).window(2, shift=1)
    with ds.iterator() as iterator:
        with pytest.raises(error_type):
            next(iterator)
        blob = iterator.checkpoint()
    with ds.iterator(blob) as restored, pytest.raises(error_type):
        next(restored)


async def test_merge_yields_nothing_after_fatal_error():
    unblocked = asyncio.Event()

    def raise_connection_error():
        raise ConnectionError

    async def wait_and_return(x):
        await unblocked.wait()
        return x

    ds = ap.merge(
        ap.range(1).map(wait_and_return), ap.from_iterable(raise_connection_error, resume="replay")
    )
    async with ds.iterator() as iterator:
        first = await outcomes(iterator, 1)
        unblocked.set()
        await run_pending_tasks()
        assert await outcomes(iterator, 2) == first * 2


async def test_shard_pads_stream_whose_first_element_fails():
    stream = ap.from_iterable(iter(range(3))).map(lambda x: x / x and x)
    assert await stream.shard(2, 1, even="pad").collect() == [1, 1]


async def test_iterator_collected_in_cycle_closes_source():
    closed = []

    async def generate_numbers():
        try:
            for x in range(10**6):
                yield x
        finally:
            closed.append(await asyncio.sleep(0))

    cycle = [ap.from_iterable(generate_numbers).prefetch(2).iterator()]
    cycle.append(cycle)
    await anext(cycle[0])
    await run_pending_tasks()
    del cycle
    gc.collect()
    await run_pending_tasks()
    assert len(closed) == 1


async def test_source_that_returns_on_cancellation_is_not_saved_as_ended():
    def build(delay):
        async def generate_numbers():
            yield 0
            try:
                await asyncio.sleep(delay)
            except asyncio.CancelledError:
                return
            yield 1

        return ap.from_iterable(generate_numbers, resume="replay")

    async with build(999).iterator() as iterator:
        await anext(iterator)
        await run_pending_tasks()
    assert await collect_outcomes(build(0), iterator.checkpoint()) == [1]


@pytest.mark.parametrize("concurrency", [1, 2, 5])
async def test_unseeded_inner_shuffle_is_independent_of_concurrency(concurrency):
    def build(**options):
        return ap.range(9).interleave(lambda x: ap.range(x % 4 * 5).shuffle(), 2, **options)

    blob = build().iterator().checkpoint()
    assert await collect_outcomes(build(concurrency=concurrency), blob) == await collect_outcomes(
        build(), blob
    )
