"""Remote procedure calls: running a chunk in another process, and serializing its errors."""

import asyncio
import contextlib
import functools
import io
import os
import pickle
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from aiopipe.elements.failure import Failure
from aiopipe.elements.registry import get_error_state, get_qualified_name, make_error
from aiopipe.elements.size import allocated_bytes
from aiopipe.execution.outcomes import await_outcome, call_catching_errors, is_awaitable
from aiopipe.execution.reseeding import get_global_generator_path, reseed_generator, reseed_process
from aiopipe.execution.retry import get_http_status, get_retry_after

MAX_CHUNK_SECONDS = 0.03
"""A chunk stops early after this time, because its results are sent only when it ends."""
MAX_CHUNK_BYTES = 8 << 20


class ChunkResult(NamedTuple):
    outcomes: list[Any]
    """The outcomes of a non-empty prefix of the arguments."""
    seconds: float


class RemoteTraceback(Exception):
    """The cause of an error from another process. Its message is the remote traceback."""


def run_chunk(
    fn: Callable[[Any], Any], arguments: list[Any], max_seconds: float = MAX_CHUNK_SECONDS
) -> ChunkResult:
    outcomes = []
    size_bytes = 0
    start_time = time.perf_counter()
    for argument in arguments:
        outcome = call_catching_errors(fn, argument)
        if is_awaitable(outcome):
            outcome = asyncio.run(await_outcome(outcome))
        size_bytes += allocated_bytes(outcome)
        outcomes.append(wrap_outcome(outcome))
        if size_bytes > MAX_CHUNK_BYTES or time.perf_counter() - start_time > max_seconds:
            break
    return ChunkResult(outcomes, time.perf_counter() - start_time)


class RemoteFunction:
    """Wraps a function that is pickled again for each chunk, by an executor that we do not own.

    Every copy would repeat the same random numbers, so unpickling reseeds its generators.
    """

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self._fn = fn

    def __call__(self, argument: Any) -> Any:
        return self._fn(argument)

    @functools.cached_property
    def _inspector(self) -> Any:
        return inspect_by_pickling(self._fn)

    def __reduce__(self) -> tuple[Any, ...]:
        # The executor's pickler is preferred: by name, a function sees its initializer's globals.
        arguments = (self._fn, self._inspector.generators, os.getpid())
        if self._inspector.has_unfinished_import:
            return _load_function, (dumps(arguments),)
        return _reseed_function, arguments


def inspect_by_pickling(value: Any) -> Any:
    """Return an `Inspector` that has recorded what `value` holds."""
    from aiopipe.execution.pickler import Inspector

    with open(os.devnull, "wb") as file:
        inspector = Inspector(file, protocol=5)
        with contextlib.suppress(Exception):  # The sender of `value` reports the error.
            inspector.dump(value)
    inspector.clear_memo()
    return inspector


def _load_function(pickled_arguments: bytes) -> Callable[[Any], Any]:
    return _reseed_function(*pickle.loads(pickled_arguments))


def _reseed_function(
    fn: Callable[[Any], Any], generators: list[Any], sender_pid: int
) -> Callable[[Any], Any]:
    if os.getpid() != sender_pid:
        reseed_process()
    for generator in generators:
        if not get_global_generator_path(generator):
            reseed_generator(generator)
    return fn


class PicklableError:
    """A picklable wrapper for an error with any constructor and any attributes."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        traceback_text = "".join(traceback.format_exception(self.error))
        status = get_http_status(self.error)
        return _unpickle_error, (
            _pickle_error(self.error),
            traceback_text,
            get_retry_after(self.error),
            status,
        )


def wrap_outcome(outcome: Any) -> Any:
    """Convert a `Failure` to a `PicklableError`, and return any other value unchanged."""
    return PicklableError(outcome.error) if type(outcome) is Failure else outcome


def unwrap_outcome(value: Any) -> Any:
    """Invert `wrap_outcome`."""
    return Failure(value.error) if type(value) is PicklableError else value


def _unpickle_error(
    pickled: bytes, traceback_text: str, retry_after: float | None, status: int | None
) -> PicklableError:
    error = pickle.loads(pickled)
    cause = RemoteTraceback(f"\n{traceback_text}")
    # The response may not be picklable.
    vars(cause).update(retry_after=retry_after, status_code=status)
    error.__cause__ = cause
    return PicklableError(error)


class _ErrorState:
    """Pickles an error without calling its constructor, and omits unpicklable attributes."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        args, attributes = get_error_state(self.error)
        return make_error, (
            type(self.error),
            tuple(value if _is_picklable(value) else repr(value) for value in args),
            {name: value for name, value in attributes.items() if _is_picklable(value)},
        )


def _pickle_error(error: BaseException) -> bytes:
    with contextlib.suppress(Exception):
        pickled = dumps(error)
        restored = pickle.loads(pickled)
        if type(restored) is type(error) and str(restored) == str(error):
            return pickled
    with contextlib.suppress(Exception):
        pickled = dumps(_ErrorState(error))
        str(pickle.loads(pickled))
        return pickled
    return dumps(RuntimeError(f"{get_qualified_name(type(error))}: {error}"))


def _is_picklable(value: Any) -> bool:
    try:
        pickle.loads(dumps(value))
    except Exception:
        return False
    return True


def dumps(
    value: Any, buffer_callback: Callable[[pickle.PickleBuffer], bool] | None = None
) -> bytes:
    """Pickle `value`, which may contain lambdas and classes of the main script."""
    from aiopipe.execution.pickler import FunctionPickler

    with io.BytesIO() as file:
        FunctionPickler(file, protocol=5, buffer_callback=buffer_callback).dump(value)
        return file.getvalue()
