"""`CallCache`: the options of a persistent memoization table for `map`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from aiopipe.core.introspection import get_function_name, is_async
from aiopipe.core.plan_arguments import DisplayedOptions
from aiopipe.core.validators import function, optional


class CallCache(DisplayedOptions):
    """A SQLite file of the results of `map`'s calls, for `map(..., cache=)`.

    A result is stored when its call completes, and an error is never stored. A hit makes no call
    and is not charged to a rate limit. Equal requests that are in flight on one event loop share a
    call. Stages, threads and processes on one machine can share the file.

    A result belongs to one function and one request. The function is identified by its code and
    the values that it reaches, as for `Dataset.cache`, so editing a prompt causes misses.

    Args:
        path: The local file. It is opened, or created, when an iterator starts.
        version: Identifies the function by its name and this string, instead of by value. Change it
            whenever the results would change.
        key: A sync function that returns the part of an element that determines its result. The
            default is the whole element.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `path` is empty or is a URL.

    >>> cache = ap.CallCache("calls.sqlite")
    >>> list(ap.from_iterable(["a", "b", "a"]).map(str.upper, cache=cache))
    ['A', 'B', 'A']
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        version: str | None = None,
        key: Callable[[Any], object] | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"CallCache: path must be a path, got {path!r:.100}")
        text = os.fsdecode(path)
        if not text or "://" in text:
            actual = "a URL" if text else "''"
            raise ValueError(f"CallCache: path must be a local file, got {actual}")
        if not isinstance(version, str | None):
            raise TypeError(f"CallCache: version must be a string, got {version!r:.100}")
        self.path = Path(text).expanduser().resolve()
        self.version = version
        self.key: Callable[[Any], object] | None = optional(check_key_function)(
            "CallCache: key", key
        )

    def __repr__(self) -> str:
        version = "" if self.version is None else f", version={self.version!r}"
        key = f", key={get_function_name(self.key)}" if self.key else ""
        return f"CallCache({self.path.name!r}{version}{key})"


def check_call_cache(name: str, value: Any) -> CallCache:
    if not isinstance(value, CallCache):
        raise TypeError(f"{name} must be a CallCache(path), got {value!r:.100}")
    return value


def check_key_function(name: str, value: Any) -> Any:
    if is_async(function(name, value)):
        raise TypeError(f"{name} must not be async, got {value!r:.100}")
    return value
