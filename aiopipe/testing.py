"""Contract checks for custom sources and operators. The built-in operators pass them too.

Each check takes a function that builds a new dataset on every call. The dataset must be small,
finite and deterministic. An error counts as an element.
"""

import asyncio
import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from aiopipe.dataset import Dataset, Window
from aiopipe.elements.records import get_attributes
from aiopipe.elements.redaction import redact_text
from aiopipe.iteration.iterator import DatasetIterator

__all__ = ["Raised", "check_cancellation", "check_closing", "check_resume", "outcomes"]

type DatasetFactory = Callable[[], Dataset[Any]]

_MAX_ELEMENTS = 1000
# How many event-loop iterations a pending `anext` may run before it is saved or cancelled.
_MAX_LOOP_ITERATIONS = 6


@dataclasses.dataclass(frozen=True)
class Raised:
    """The outcome of a failed element.

    Attributes:
        name: The name of the exception's class.
        message: The exception as a string.
    """

    name: str
    message: str


async def outcomes(iterator: DatasetIterator[Any], limit: int | None = None) -> list[Any]:
    """Read elements, and record each error instead of raising it.

    Args:
        iterator: The iterator to read.
        limit: The maximum number of outcomes. If `None`, reads to the end.

    Returns:
        The elements in order, with a `Raised` for each error.

    Raises:
        AssertionError: If `limit` is `None` and there are more than 1,000 outcomes.
    """
    results: list[Any] = []
    while len(results) != limit and (outcome := await _read_outcome(iterator)):
        results += outcome
        if len(results) > _MAX_ELEMENTS and limit is None:
            raise AssertionError(
                f"the stream has not ended after {_MAX_ELEMENTS} elements; "
                f"the last is {results[-1]!r}"
            )
    return results


async def check_resume(build: DatasetFactory, *, ordered: bool = True) -> None:
    """Check that the stream resumes exactly from a checkpoint at any position.

    It is saved before the first element, after each element, after the end, and while `anext` is
    pending. Each checkpoint is restored into a new dataset, then saved and restored once more.

    Args:
        build: Returns a new dataset on every call.
        ordered: If false, the order of the elements is not compared.

    Raises:
        AssertionError: If a restored stream differs from an uninterrupted run.

    >>> from aiopipe.testing import check_resume
    >>> await check_resume(lambda: ap.range(7).window(3, shift=2))
    """
    expected = await _run_uninterrupted(build)

    async def check_remainder(blob: bytes, prefix: list[Any], scenario: str) -> None:
        async with build().iterator(blob) as restored:
            resaved_blob = restored.checkpoint()
        async with build().iterator(resaved_blob) as restored:
            _assert_equal(prefix + await outcomes(restored), expected, ordered, scenario)

    actual: list[Any] = []
    async with build().iterator() as iterator:
        while True:
            blobs = [iterator.checkpoint()]
            read_task = asyncio.ensure_future(_read_outcome(iterator))
            for _ in range(_MAX_LOOP_ITERATIONS):
                await asyncio.sleep(0)
                if not read_task.done() and (blob := iterator.checkpoint()) not in blobs:
                    blobs.append(blob)
            outcome = await read_task
            for index, blob in enumerate(blobs):
                suffix = ", during a wait" if index else ""
                scenario = f"restored after {len(actual)} elements{suffix}"
                await check_remainder(blob, actual, scenario)
            if not outcome:
                break
            actual += outcome
        _assert_equal(actual, expected, ordered, "saved at every element")
        await check_remainder(iterator.checkpoint(), actual, "restored after the end")

    actual = []
    latest_blob = None
    for _ in range(len(expected) + 1):
        async with build().iterator(latest_blob) as iterator:
            actual += await outcomes(iterator, 1)
            latest_blob = iterator.checkpoint()
    _assert_equal(actual, expected, ordered, "restored again after every element")


async def check_cancellation(build: DatasetFactory, *, ordered: bool = True) -> None:
    """Check that cancelling a pending `anext` neither loses nor duplicates an element.

    Args:
        build: Returns a new dataset on every call.
        ordered: If false, the order of the elements is not compared.

    Raises:
        AssertionError: If the stream differs from an uninterrupted run.

    >>> from aiopipe.testing import check_cancellation
    >>> await check_cancellation(lambda: ap.range(7).prefetch(2))
    """
    expected = await _run_uninterrupted(build)
    for iteration_count in range(1, _MAX_LOOP_ITERATIONS):
        actual: list[Any] = []
        async with build().iterator() as iterator:
            while len(actual) <= len(expected):
                read_task = asyncio.ensure_future(_read_outcome(iterator))
                for _ in range(iteration_count):
                    await asyncio.sleep(0)
                read_task.cancel()
                await asyncio.wait([read_task])
                if read_task.cancelled():
                    outcome = await _read_outcome(iterator)
                else:
                    outcome = read_task.result()
                if not outcome:
                    break
                actual += outcome
        scenario = f"cancelled after {iteration_count} event-loop iterations"
        _assert_equal(actual, expected, ordered, scenario)


async def check_closing(build: DatasetFactory, *, ordered: bool = True) -> None:
    """Check that closing at any position leaks no task, and leaves a state that can be saved.

    Args:
        build: Returns a new dataset on every call.
        ordered: If false, the order of the elements is not compared.

    Raises:
        AssertionError: If a task outlives the iterator, the closed iterator yields an element, or
            its checkpoint does not resume exactly.

    >>> from aiopipe.testing import check_closing
    >>> await check_closing(lambda: ap.range(7).prefetch(2))
    """
    expected = await _run_uninterrupted(build)
    initial_tasks = asyncio.all_tasks()
    for position in range(len(expected) + 2):
        scenario = f"closed after {position} elements"
        async with build().iterator() as iterator:
            actual = await outcomes(iterator, position)
        leaked_tasks = asyncio.all_tasks() - initial_tasks
        if leaked_tasks:
            raise AssertionError(f"{scenario}, the iterator leaked tasks: {leaked_tasks}")
        _assert_equal(await outcomes(iterator), [], True, f"read when {scenario}")
        async with build().iterator(iterator.checkpoint()) as restored:
            actual += await outcomes(restored)
        _assert_equal(actual, expected, ordered, f"{scenario} and restored")


async def _read_outcome(iterator: DatasetIterator[Any]) -> list[Any]:
    """Return a list of the next outcome, or an empty list at the end of the stream."""
    try:
        return [await anext(iterator)]
    except StopAsyncIteration:
        return []
    except Exception as error:
        return [Raised(type(error).__name__, str(error))]


async def _run_uninterrupted(build: DatasetFactory) -> list[Any]:
    async with build().iterator() as iterator:
        return await outcomes(iterator)


def _assert_equal(actual: list[Any], expected: list[Any], ordered: bool, scenario: str) -> None:
    collection = list if ordered else collections.Counter
    if collection(map(_format_value, actual)) != collection(map(_format_value, expected)):
        raise AssertionError(
            f"{scenario}, the stream is\n  {actual!r}\nand the uninterrupted run is\n  {expected!r}"
        )


def _format_value(value: Any) -> str:
    """Return a canonical string that distinguishes values by both type and content."""
    if isinstance(value, Raised):  # A checkpoint stores the redacted message.
        return redact_text(repr(value))
    if isinstance(value, np.ndarray):
        return f"array({value.dtype}, {value.shape}, {_format_value(value.tolist())})"
    if isinstance(value, dict):
        return f"{type(value).__name__}({_format_value(list(value.items()))})"
    if isinstance(value, list | tuple | Window):
        return f"{type(value).__name__}({', '.join(map(_format_value, value))})"
    if isinstance(value, set | frozenset):
        return f"{type(value).__name__}({sorted(map(_format_value, value))})"
    if repr(value) == object.__repr__(value):
        return f"{type(value).__name__}({_format_value(get_attributes(value))})"
    return repr(value)
