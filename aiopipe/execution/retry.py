"""The retry policy: error classification, exponential backoff and Retry-After parsing."""

import contextlib
import dataclasses
import datetime
import inspect
import math
import random
from collections.abc import Awaitable, Callable
from typing import Any

from aiopipe.core.introspection import get_function_name
from aiopipe.core.plan_arguments import DisplayedOptions
from aiopipe.core.validators import boolean, function, optional, positive, seconds
from aiopipe.elements.failure import add_note, is_stop_error

_RANDOM = random.SystemRandom()  # Independent of the user's global seed.
_MAX_CAUSE_DEPTH = 8
HTTP_TOO_MANY_REQUESTS = 429
_TRANSIENT_CLIENT_STATUSES = frozenset({408, 409, 425, 429})

type ErrorFilter = (
    type[Exception]
    | tuple[type[Exception], ...]
    | Callable[[Exception], Awaitable[object] | object]
)


@dataclasses.dataclass(frozen=True, repr=False)
class Retry(DisplayedOptions):
    """A retry policy with exponential backoff.

    A server's Retry-After takes precedence over a shorter backoff. It is read from the error's
    `headers` (aiohttp, urllib), `response` (httpx, requests, botocore, openai, anthropic) or
    `retry_after` attribute, or from those of its cause.

    Args:
        attempts: The maximum number of calls, including the first.
        on: The errors to retry: a class, a tuple of classes, or a predicate of the error. The
            default is every error except an HTTP 4xx other than 408, 409, 425 and 429.
        backoff: The first delay in seconds. It doubles after each attempt.
        max_backoff: The maximum backoff in seconds.
        jitter: Whether to shorten each delay by a random amount of up to half.
        max_retry_after: If Retry-After exceeds this many seconds, the error is raised immediately.
        delay: A sync function that reads a server's delay from an error, for APIs that do not send
            Retry-After. It returns seconds or a `timedelta`, which count as the Retry-After, or
            `None` to use the default.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `attempts` is below 1, or a duration is negative.

    >>> retry = ap.Retry(5, on=(ConnectionError, TimeoutError), backoff=0.1)
    >>> list(ap.range(3).map(str, retry=retry))
    ['0', '1', '2']
    """

    attempts: int = 3
    _: dataclasses.KW_ONLY
    on: ErrorFilter | None = None
    backoff: float = 0.5
    max_backoff: float = 60.0
    jitter: bool = True
    max_retry_after: float = 3600.0
    delay: Callable[[Any], float | datetime.timedelta | None] | None = None

    def __post_init__(self) -> None:
        for name, check in _VALIDATORS.items():
            object.__setattr__(self, name, check(f"Retry: {name}", getattr(self, name)))

    def __repr__(self) -> str:
        error_types = self.on if isinstance(self.on, tuple) else (self.on,)
        on = "" if self.on is None else f", on={' | '.join(map(get_function_name, error_types))}"
        return f"Retry({self.attempts}{on})"

    async def get_retry_delay(self, error: Exception, attempt: int) -> float | None:
        """Return the seconds to wait after the 1-based `attempt` failed, or `None` to stop."""
        if attempt >= self.attempts or is_stop_error(error):
            return None
        if not await self._should_retry(error):
            return None
        delay = min(self.backoff * 2.0 ** min(attempt - 1, 64), self.max_backoff)
        jitter_seconds = _RANDOM.uniform(0, delay / 2) if self.jitter else 0.0
        retry_after = self._read_retry_after(error)
        if retry_after is None:
            return delay - jitter_seconds
        if retry_after > self.max_retry_after:
            add_note(
                error, f"the server asked for a wait of {retry_after:g} s, above max_retry_after"
            )
            return None
        # Jitter keeps calls that were rejected together from being retried together.
        return max(delay - jitter_seconds, retry_after + jitter_seconds)

    def get_pause(self, error: Exception) -> float | None:
        """Return for how many seconds `error` pauses the rate limits of its call, if it does."""
        if get_http_status(error) != HTTP_TOO_MANY_REQUESTS:
            return None
        retry_after = self._read_retry_after(error)
        return retry_after if retry_after and retry_after <= self.max_retry_after else None

    def _read_retry_after(self, error: Exception) -> float | None:
        delay = self.delay(error) if self.delay else None
        if isinstance(delay, datetime.timedelta):
            delay = delay.total_seconds()
        if delay is None:
            return get_retry_after(error)
        # A delay that is computed from a reset time may be in the past.
        if isinstance(delay, int | float) and delay < 0:
            return 0.0
        return seconds("Retry: the result of delay", delay)

    async def _should_retry(self, error: Exception) -> object:
        if self.on is None:
            return not _is_permanent_http_error(error)
        if isinstance(self.on, type | tuple):
            return isinstance(error, self.on)
        should_retry = self.on(error)
        return await should_retry if inspect.isawaitable(should_retry) else should_retry


def check_retry(name: str, value: Any) -> Retry | None:
    """Validate `retry=`: `None`, a number of attempts or a `Retry`."""
    if value is None or isinstance(value, Retry):
        return value
    try:
        return Retry(positive(name, value))
    except TypeError:
        raise TypeError(
            f"{name} must be a number of attempts or a Retry, got {value!r:.100}"
        ) from None


def _is_permanent_http_error(error: Exception) -> bool:
    status = get_http_status(error)
    if status is None or status >= 500 or status in _TRANSIENT_CLIENT_STATUSES:
        return False
    add_note(error, f"HTTP {status} is not retried by default; choose errors with Retry(on=...)")
    return True


def get_http_status(error: BaseException | None) -> int | None:
    """Return the 4xx or 5xx status of `error`, or of the nearest cause that has one."""
    for _ in range(_MAX_CAUSE_DEPTH):
        if error is None:
            break
        for read_status in _STATUS_READERS:
            with contextlib.suppress(Exception):  # The attribute may be absent, or of any type.
                if isinstance(status := read_status(error), int) and 400 <= status < 600:
                    return int(status)
        error = error.__cause__
    return None


# botocore is omitted: AWS reports throttling as HTTP 400.
_STATUS_READERS: list[Callable[[Any], Any]] = [
    lambda error: error.status_code,  # openai, anthropic
    lambda error: error.status,  # aiohttp, urllib
    lambda error: error.response.status_code,  # httpx, requests
]


def get_retry_after(error: BaseException | None) -> float | None:
    """Return the Retry-After of `error`, or of the nearest cause that has one, in seconds."""
    for _ in range(_MAX_CAUSE_DEPTH):
        if error is None:
            break
        for read in _RETRY_AFTER_READERS:
            with contextlib.suppress(Exception):  # The attribute may be absent, or of any type.
                return _parse_retry_after(read(error))
        error = error.__cause__
    return None


def _read_retry_header(headers: Any) -> Any:
    headers = {name.lower(): value for name, value in headers.items()}
    with contextlib.suppress(KeyError, ValueError):  # OpenAI and Azure send milliseconds too.
        return float(headers["retry-after-ms"]) / 1000
    return headers["retry-after"]


_RETRY_AFTER_READERS: list[Callable[[Any], Any]] = [
    lambda error: error.retry_after,
    lambda error: _read_retry_header(error.headers),
    lambda error: _read_retry_header(error.response.headers),
    lambda error: _read_retry_header(error.response["ResponseMetadata"]["HTTPHeaders"]),  # botocore
]


def _parse_retry_after(value: Any) -> float:
    """Parse a Retry-After value, which is a number of seconds or an HTTP date."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    try:
        delay = float(value)
    except ValueError:
        from email.utils import parsedate_to_datetime  # Slow to import, and seldom needed.

        date = parsedate_to_datetime(value)
        date = date.replace(tzinfo=date.tzinfo or datetime.UTC)
        delay = (date - datetime.datetime.now(datetime.UTC)).total_seconds()
    if math.isnan(delay):
        raise ValueError(value)
    return max(0.0, delay)


def _check_error_filter(name: str, value: Any) -> Any:
    error_types = getattr(value, "__args__", value)  # `A | B`
    error_types = tuple(error_types) if isinstance(error_types, list | tuple) else (value,)
    if error_types and all(
        isinstance(error_type, type) and issubclass(error_type, Exception)
        for error_type in error_types
    ):
        return error_types[0] if len(error_types) == 1 else error_types
    if callable(value) and not isinstance(value, type):
        return value
    raise TypeError(
        f"{name} must be a subclass of Exception, a tuple of them or a predicate, "
        f"got {value!r:.100}"
    )


_VALIDATORS = {
    "attempts": positive,
    "on": optional(_check_error_filter),
    "backoff": seconds,
    "max_backoff": seconds,
    "jitter": boolean,
    "max_retry_after": seconds,
    "delay": optional(function),
}
