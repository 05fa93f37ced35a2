import numpy as np
import pytest

import aiopipe as ap
from aiopipe import testing
from aiopipe.testing import Raised, outcomes
from tests.support.helpers import collect_outcomes, make_async, make_failing, save_checkpoint_after


def create_generator_function(count, failing_value=None):
    def generate(x):
        yield from map(make_failing(failing_value), range(count))

    return generate


def create_async_generator_function(count, failing_value=None):
    async def generate(x):
        for item in create_generator_function(count, failing_value)(x):
            yield await make_async()(item)

    return generate


GENERATORS = [create_generator_function, create_async_generator_function]


INNER_FUNCTIONS = {
    "list": lambda x: [0, 1, 2],
    "tuple": lambda x: (0, 1, 2),
    "array": lambda x: np.arange(3),
    "window": lambda x: ap.Window([0, 1, 2]),
    "iterator": lambda x: iter([0, 1, 2]),
    "short range": lambda x: ap.range(3),
    "short sequence": lambda x: ap.from_iterable([0, 1, 2]),
    "dataset": lambda x: ap.count().take(3),
    "generator": create_generator_function(3),
    "async generator": create_async_generator_function(3),
}


@pytest.mark.parametrize("kind", INNER_FUNCTIONS)
async def test_checkpoint_immediately_after_restore_preserves_position(kind):
    ds = ap.range(2).flat_map(INNER_FUNCTIONS[kind])
    blob = await save_checkpoint_after(ds, 2)
    for _ in range(3):
        blob = ds.iterator(blob).checkpoint()
    assert await collect_outcomes(ds, blob) == [2, 0, 1, 2]


@pytest.mark.parametrize(
    ("saved_function", "restored_function"),
    [
        (lambda x: ap.range(5000), lambda x: ap.range(5001)),
        (lambda x: ap.range(5000), lambda x: ap.range(5)),
        (lambda x: ap.range(5).map(str), lambda x: ap.range(5).filter(str)),
        (lambda x: ap.range(5).map(str), lambda x: [1, 2, 3, 4]),
        (lambda x: ap.range(5).map(str), create_generator_function(5)),
        (create_generator_function(5), lambda x: [1, 2, 3, 4]),
        (create_generator_function(5), create_generator_function(2)),
        (create_async_generator_function(5), create_async_generator_function(2)),
    ],
)
async def test_changed_inner_stream_is_rejected(saved_function, restored_function):
    blob = await save_checkpoint_after(ap.range(2).flat_map(saved_function), 3)
    async with (
        ap.range(2)
        .flat_map(restored_function)
        .ignore_errors()
        .iterator(
            await save_checkpoint_after(ap.range(2).flat_map(saved_function).ignore_errors(), 3)
        ) as iterator
    ):
        assert [error.name for error in await outcomes(iterator, 2)] == ["CheckpointError"] * 2
    async with ap.range(2).flat_map(restored_function).iterator(blob) as iterator:
        with pytest.raises(ap.CheckpointError, match=r"FlatMap\[0\]"):
            await anext(iterator)
        second_checkpoint = iterator.checkpoint()
    original = ap.range(2).flat_map(saved_function)
    async with original.iterator(second_checkpoint) as iterator:
        assert int(await anext(iterator)) == 3


@pytest.mark.parametrize("generator", GENERATORS)
async def test_failure_while_replaying_does_not_lose_the_rest(generator):
    def build(fn):
        return ap.range(1).flat_map(fn).ignore_errors()

    blob = await save_checkpoint_after(build(generator(5)), 3)
    for fn in (generator(5, failing_value=1), make_failing(0)):
        async with build(fn).iterator(blob) as iterator:
            assert [error.name for error in await outcomes(iterator, 2)] == ["ValueError"] * 2
            assert await collect_outcomes(build(generator(5)), iterator.checkpoint()) == [3, 4]


@pytest.mark.parametrize("generator", GENERATORS)
async def test_generator_error_is_attributed_to_input_element(generator):
    def build():
        return ap.from_iterable("ab").flat_map(generator(3, failing_value=1))

    assert await collect_outcomes(build()) == [0, Raised("ValueError", "bad 1")] * 2
    await testing.check_resume(build)
    failed = []
    assert await collect_outcomes(
        build().ignore_errors(on_error=lambda _, x: failed.append(x))
    ) == [0, 0]
    assert failed == ["a", "b"]


async def test_list_is_saved_and_dataset_of_objects_is_recreated():
    blob = await save_checkpoint_after(ap.range(1).flat_map(lambda x: ["a", "b"]), 1)
    assert await collect_outcomes(ap.range(1).flat_map(make_failing(0)), blob) == ["b"]
    functions = ap.range(1).flat_map(lambda x: ap.from_iterable([min, max]))
    assert await collect_outcomes(functions, await save_checkpoint_after(functions, 1)) == [max]


@pytest.mark.parametrize("result", [None, 3, {1, 2}, {"a": 1}])
async def test_result_without_an_order_of_elements_is_an_error(result):
    ds = ap.range(2).flat_map(lambda x: [x] if x else result)
    error, element = await collect_outcomes(ds)
    assert (error.name, element) == ("TypeError", 1)


def test_closing_closes_the_generator():
    closed = []

    def generate(x):
        try:
            yield from range(9)
        finally:
            closed.append(x)

    with ap.range(3).flat_map(generate).iterator() as iterator:
        next(iterator)
    assert closed == [0]
