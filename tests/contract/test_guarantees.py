"""The guarantees of every operator. A test's number identifies the guarantee that it checks."""

import ast
import asyncio
import collections
import contextlib
import gc
import pickle
import subprocess
import sys
import threading
import time
import traceback
import weakref
from pathlib import Path

import anyio
import msgpack
import pytest

import aiopipe as ap
from aiopipe import testing
from aiopipe.serialization.graph import _GraphWriter
from aiopipe.testing import Raised, outcomes
from tests.contract.table import INPUT_FACTORIES, INPUT_LENGTH, get_all_cases, remove_data_files
from tests.support.helpers import (
    collect_outcomes,
    get_dataset_factory_names,
    make_failing,
    run_pending_tasks,
    to_lists,
)

CASES = get_all_cases()
OPERATORS = [case for case in CASES if not case.source]
QUICK_INPUTS = ("ready", "prefetched")
"""The inputs of a default run. The second one waits and has failing elements."""
CASES_WITH_INPUTS = [
    pytest.param(case, input_name, marks=() if input_name in QUICK_INPUTS else pytest.mark.slow)
    for case in CASES
    for input_name in INPUT_FACTORIES
    if input_name == "ready" or not case.source
]

for_each_case = pytest.mark.parametrize("case", CASES, ids=str)
for_each_operator = pytest.mark.parametrize("case", OPERATORS, ids=str)
for_each_input = pytest.mark.parametrize(("case", "input_name"), CASES_WITH_INPUTS, ids=str)


@pytest.fixture(scope="module", autouse=True)
def clean_up_data_files():
    yield
    remove_data_files()


def make_factory(case, input_name="suspending"):
    return lambda: case.build(INPUT_FACTORIES[input_name]())


def normalize(case, elements):
    elements = to_lists(list(elements))
    return elements if case.ordered else sorted(elements, key=repr)


def assert_complete(case, elements):
    assert normalize(case, elements) == normalize(case, case.expected)


async def wait_until(condition):
    deadline = time.monotonic() + 5
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.001)


def test_every_dataset_factory_has_a_case():
    factory_names = get_dataset_factory_names()
    assert {"map", "range"} <= factory_names
    assert factory_names - {case.name.split()[0] for case in CASES} == set()


@for_each_input
async def test_dataset_yields_expected_elements(case, input_name):
    elements = await collect_outcomes(make_factory(case, input_name)())
    if input_name in ("failing", "prefetched"):
        errors = [element for element in elements if isinstance(element, Raised)]
        assert case.error_count in (len(errors), None)
        assert {error.name for error in errors} <= {"ValueError"}
    else:
        assert_complete(case, elements)
        assert_complete(case, await make_factory(case, input_name)().collect())
        assert make_factory(case, input_name)().cardinality() in (len(elements), ap.UNKNOWN)


@for_each_input
async def test_1_and_2_checkpoint_resumes_exactly_even_during_pending_read(case, input_name):
    await testing.check_resume(make_factory(case, input_name), ordered=case.ordered)


@for_each_input
def test_1_sync_iteration_matches_async_and_resumes(case, input_name):
    def read_outcomes(iterator, limit=None):
        results = []
        while len(results) != limit:
            try:
                results.append(next(iterator))
            except StopIteration:
                break
            except ValueError as error:
                results.append(Raised("ValueError", str(error)))
        return results

    build = make_factory(case, input_name)
    expected = asyncio.run(collect_outcomes(build()))
    for position in range(len(expected) + 2):
        with build().iterator() as iterator:
            prefix = read_outcomes(iterator, position)
            blob = iterator.checkpoint()
            assert normalize(case, prefix + read_outcomes(iterator)) == normalize(case, expected)
        with build().iterator(blob) as restored:
            assert normalize(case, prefix + read_outcomes(restored)) == normalize(case, expected)


RESTORE_SCRIPT = """
import sys, msgpack
from tests.contract.table import INPUT_FACTORIES, get_all_cases, remove_data_files
from tests.support.helpers import to_lists
blobs = msgpack.unpackb(sys.stdin.buffer.read())
feed = INPUT_FACTORIES["suspending"]
rest = [to_lists(list(c.build(feed()).iterator(blobs[c.name]))) for c in get_all_cases()]
remove_data_files()
sys.stdout.write("\\n".join(repr([repr(element) for element in elements]) for elements in rest))
"""


@pytest.mark.slow
async def test_1_checkpoint_resumes_in_new_process():
    blobs = {}
    prefixes = []
    for case in CASES:
        async with make_factory(case)().iterator() as iterator:
            prefixes.append(to_lists(await outcomes(iterator, 2)))
            blobs[case.name] = iterator.checkpoint()
    command = [sys.executable, "-c", RESTORE_SCRIPT]
    root = Path(__file__).parents[2]
    child = subprocess.run(command, input=msgpack.packb(blobs), cwd=root, capture_output=True)
    assert child.returncode == 0, child.stderr.decode()
    for case, prefix, line in zip(CASES, prefixes, child.stdout.decode().splitlines(), strict=True):
        actual = [*map(repr, prefix), *ast.literal_eval(line)]
        expected = [
            repr(element) for element in to_lists(await collect_outcomes(make_factory(case)()))
        ]
        assert normalize(case, actual) == normalize(case, expected), case.name


@for_each_case
async def test_3_restore_rejects_other_pipeline_and_accepts_other_tuning(case):
    async with make_factory(case)().iterator() as iterator:
        prefix = await outcomes(iterator, 1)
        blob = iterator.checkpoint()
    assert all(key.startswith("Iterator:") for key in msgpack.unpackb(blob)["state"])
    incompatible_datasets = [make_factory(case)().take(99)]
    if case.incompatible:
        incompatible_datasets.append(case.incompatible(INPUT_FACTORIES["suspending"]()))
    for ds in incompatible_datasets:
        with pytest.raises(ap.CheckpointError, match="Iterator::"):
            await anext(ds.iterator(blob))
    if case.retuned:
        assert_complete(
            case,
            prefix + await collect_outcomes(case.retuned(INPUT_FACTORIES["suspending"]()), blob),
        )


@for_each_case
async def test_3_pipeline_rebuilt_from_graph_accepts_checkpoints(case):
    async with make_factory(case)().iterator() as iterator:
        prefix = await outcomes(iterator, 1)
        blob = iterator.checkpoint()
    ds = make_factory(case)()
    writer = _GraphWriter(strict=False)
    writer.add(ds._plan)
    graph = msgpack.unpackb(msgpack.packb(ds.to_graph()))
    rebuilt = ap.from_graph(graph, writer.functions, writer.placeholders)
    assert rebuilt.to_graph() == graph
    assert_complete(case, prefix + await collect_outcomes(rebuilt, blob))


@for_each_operator
async def test_3_unpickled_pipeline_yields_same_elements(case):
    assert_complete(case, await collect_outcomes(pickle.loads(pickle.dumps(make_factory(case)()))))


@for_each_case
async def test_7_stats_do_not_change_output(case):
    async with make_factory(case)().iterator(stats=True) as iterator:
        assert_complete(case, await outcomes(iterator))
    stats = iterator.stats()
    assert stats[0].elements == len(case.expected)
    assert stats[0].label[:50] in str(stats)  # The table truncates long labels.


@for_each_operator
async def test_4_unseekable_source_rejects_checkpoint_and_continues(case):
    ds = case.build(ap.from_iterable(lambda: iter(range(INPUT_LENGTH))))
    with pytest.raises(ap.ExternalStateError, match="resume="):
        ds.check_external_state()
    async with ds.iterator() as iterator:
        if case.expected:
            with pytest.raises(ap.ExternalStateError, match="resume="):
                iterator.checkpoint()
        assert_complete(case, await outcomes(iterator))


@for_each_input
async def test_5_cancellation_loses_no_element(case, input_name):
    await testing.check_cancellation(make_factory(case, input_name), ordered=case.ordered)


@for_each_case
async def test_5_cancelled_anyio_scope_loses_no_element_and_closes_iterator(case):
    tasks = asyncio.all_tasks()
    elements = []
    with anyio.CancelScope() as outer:
        async with make_factory(case)().iterator() as iterator:
            for _ in case.expected:
                with anyio.CancelScope() as scope:
                    scope.cancel()
                    elements.append(await anext(iterator))
                if scope.cancelled_caught:
                    elements.append(await anext(iterator))
            outer.cancel()
    assert_complete(case, elements)
    assert asyncio.all_tasks() <= tasks


@for_each_case
async def test_5_concurrent_consumers_receive_each_element_once(case):
    elements = []

    async def consume(iterator):
        async for element in iterator:
            elements.append(element)
            await asyncio.sleep(0)

    async with make_factory(case)().iterator() as iterator, anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(consume, iterator)
    assert_complete(case, elements)


@for_each_operator
async def test_6_error_keeps_type_traceback_and_position(case):
    def raise_key_error(x):
        raise KeyError(x)

    errors = []
    async with case.build(ap.range(INPUT_LENGTH).map(raise_key_error)).iterator() as iterator:
        with contextlib.suppress(StopAsyncIteration):
            for _ in range(INPUT_LENGTH):
                try:
                    await anext(iterator)
                except KeyError as error:
                    errors.append(error)
    assert errors or not case.error_count
    for error in errors:
        assert "raise_key_error" in [
            frame.name for frame in traceback.extract_tb(error.__traceback__)
        ]
        assert "in map(raise_key_error) [Iterator::" in error.__notes__[0]
        assert f"element {error.args[0]} of range({INPUT_LENGTH})" in error.__notes__[0]


@pytest.mark.parametrize("case", [case for case in OPERATORS if case.reads_all], ids=str)
@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_6_fatal_source_error_repeats_and_is_not_saved(case, kind):
    def build_dataset(fails):
        def generate_numbers():
            for x in range(INPUT_LENGTH):
                if fails and x == 3:
                    raise ConnectionError("lost")
                yield x

        async def generate_numbers_async():
            for x in generate_numbers():
                await asyncio.sleep(0)
                yield x

        return case.build(
            ap.from_iterable(
                generate_numbers if kind == "sync" else generate_numbers_async, resume="replay"
            )
        )

    async with build_dataset(fails=True).iterator() as iterator:
        results = await outcomes(iterator, len(case.expected) + 3)
        blob = iterator.checkpoint()
    connection_error = Raised("ConnectionError", "lost")
    assert [outcome == connection_error for outcome in map(to_lists, results[-3:])] == [True] * 3
    prefix = [element for element in results if not isinstance(element, Raised)]
    assert_complete(case, prefix + await collect_outcomes(build_dataset(fails=False), blob))


@for_each_operator
async def test_7_construction_and_inspection_are_lazy(case):
    calls = []
    ds = case.build(
        ap.from_iterable(lambda: calls.append("open"), resume="replay").map(calls.append)
    )
    tasks = asyncio.all_tasks()
    iterator = ds.iterator()
    assert repr(ds) and ds and ds.element_spec is not None and ds.cardinality() is not None
    iterator.checkpoint()
    await run_pending_tasks()
    assert (calls, asyncio.all_tasks()) == ([], tasks)


@for_each_operator
async def test_2_and_8_stalled_source_blocks_neither_ready_elements_nor_checkpoint(case):
    unblocked = threading.Event()

    async def generate_then_stall():
        for x in range(INPUT_LENGTH):
            while x == INPUT_LENGTH - 1 and not unblocked.is_set():
                await asyncio.sleep(0.001)
            yield x

    def build():
        return case.build(ap.from_iterable(generate_then_stall, resume="replay"))

    async with build().iterator() as iterator:
        async with asyncio.timeout(10):
            prefix = await outcomes(iterator, case.min_output_count)
        blob = iterator.checkpoint()
    unblocked.set()
    assert len(prefix) == case.min_output_count
    assert_complete(case, prefix + await collect_outcomes(build(), blob))


@for_each_operator
async def test_8_sync_functions_do_not_starve_event_loop(case):
    loop_iterations = []
    iteration_indices = []

    def block_briefly(x):
        time.sleep(0.002)
        iteration_indices.append(len(loop_iterations))
        return x

    async def count_loop_iterations():
        while True:
            loop_iterations.append(await asyncio.sleep(0))

    ds = case.build(ap.range(INPUT_LENGTH).map(block_briefly))
    counter = asyncio.create_task(count_loop_iterations())
    await ds.collect()
    counter.cancel()
    assert max(collections.Counter(iteration_indices).values(), default=0) <= 4


@for_each_input
async def test_9_closing_at_any_position_leaks_no_task(case, input_name):
    await testing.check_closing(make_factory(case, input_name), ordered=case.ordered)


@for_each_operator
@pytest.mark.parametrize("termination", ["end", "close", "drop"])
async def test_9_sources_are_closed_once(case, termination):
    opened = []
    closed = []

    async def generate_numbers():
        opened.append(1)
        try:
            for x in range(INPUT_LENGTH):
                await asyncio.sleep(0)
                yield x
        finally:
            await asyncio.sleep(0)
            closed.append(1)

    tasks = asyncio.all_tasks()
    iterator = case.build(ap.from_iterable(generate_numbers).map(make_failing(0))).iterator()
    await outcomes(iterator, None if termination == "end" else 1)
    if termination == "close":
        await iterator.aclose()
    if termination == "drop":
        gc.disable()  # Reference counting alone must close the iterator.
        try:
            reference = weakref.ref(iterator)
            iterator = None
            await wait_until(lambda: opened == closed and asyncio.all_tasks() <= tasks)
            assert reference() is None
        finally:
            gc.enable()
    assert opened == closed
    assert asyncio.all_tasks() <= tasks


@for_each_case
async def test_10_resumable_skips_no_element_when_consumer_fails(case, tmp_path):
    done = []
    for _ in range(len(case.expected) + 1):
        with contextlib.suppress(ZeroDivisionError):
            async with make_factory(case)().resumable(tmp_path / "job", every=0) as iterator:
                done_count = len(done)
                async for element in iterator:
                    if len(done) > done_count:
                        raise ZeroDivisionError
                    done.append(element)
    assert_complete(case, done)
