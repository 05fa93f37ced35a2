"""Converting a call or an awaitable to an outcome: its result, or a `Failure` with its error."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiopipe.core.call import is_cancelling, wrap_unexpected_cancellation
from aiopipe.elements.failure import Failure


def call_catching_errors(fn: Callable[[Any], Any], argument: Any) -> Any:
    """Return `fn(argument)`, or a `Failure` if it raises."""
    try:
        return fn(argument)
    except Exception as error:
        return Failure(error)
    except asyncio.CancelledError as cancelled:
        return Failure(wrap_unexpected_cancellation(cancelled))


def is_awaitable(value: Any) -> bool:
    return hasattr(type(value), "__await__")


async def await_outcome(awaitable: Awaitable[Any]) -> Any:
    """Return the result of `awaitable`, or a `Failure`. Cancellation of this task propagates."""
    try:
        return await awaitable
    except Exception as error:
        return Failure(error)
    except asyncio.CancelledError as cancelled:
        if is_cancelling():
            raise
        return Failure(wrap_unexpected_cancellation(cancelled))
