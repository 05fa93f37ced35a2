"""Terminal operations, which consume a pipeline and return one result."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from aiopipe.core.plan import Plan
from aiopipe.core.validators import function
from aiopipe.elements.copying import snapshot
from aiopipe.iteration.pipeline_iterator import PipelineIterator


def _open_iterator(plan: Plan, demand: float) -> PipelineIterator:
    iterator = PipelineIterator(plan)
    iterator.open_stages()
    iterator.runtime.is_saveable = False  # The caller never receives the iterator.
    iterator.demand = (demand, demand)
    return iterator


async def collect(plan: Plan) -> list[Any]:
    elements: list[Any] = []

    def append_elements(element: Any, following_elements: Iterator[Any]) -> None:
        elements.append(element)
        elements.extend(following_elements)

    async with _open_iterator(plan, math.inf) as iterator:
        while await iterator.read_available(append_elements):
            pass
    return elements


async def first(plan: Plan) -> Any:
    async with _open_iterator(plan, 1) as iterator:
        async for element in iterator:
            return element
    raise ValueError(f"first: {plan!r} has no elements")


async def reduce(plan: Plan, initial: Any, fn: Callable[[Any, Any], Any]) -> Any:
    function("reduce: fn", fn)
    accumulator = snapshot(initial)
    sync_result_type = None  # Caches the type that was last found not to be awaitable.
    async with _open_iterator(plan, math.inf) as iterator:
        async for element in iterator:
            try:
                accumulator = fn(accumulator, element)
                if type(accumulator) is not sync_result_type:
                    if hasattr(type(accumulator), "__await__"):
                        accumulator = await accumulator
                    else:
                        sync_result_type = type(accumulator)
            except (StopIteration, StopAsyncIteration) as error:
                raise RuntimeError(f"the function raised {type(error).__name__}") from error
    return accumulator


async def for_each(plan: Plan, fn: Callable[[Any], Any]) -> None:
    function("for_each: fn", fn)
    await reduce(plan, None, lambda _, element: fn(element))
