"""The keyword options that the writers share. `Dataset.write` and `write_jsonl` document them."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from aiopipe.core.validators import at_least, boolean, function, optional, seconds
from aiopipe.iteration.commit_callback import OnCommit
from aiopipe.jobs.dead_letter import DeadLetter


class WriteOptions[T](TypedDict, total=False):
    every: float | None
    convert: Callable[[T], object] | None
    errors: DeadLetter | None
    stats: bool
    allow_changes: bool
    on_commit: OnCommit | None
    storage_options: Mapping[str, Any] | None


class FileWriteOptions[T](WriteOptions[T], total=False):
    checkpoint: str | os.PathLike[str] | None
    overwrite: bool
    max_file_bytes: int | None
    partition_by: str | Sequence[str] | None


def _check_converter(name: str, value: Any) -> Any:
    if inspect.iscoroutinefunction(function(name, value)):
        raise TypeError(f"{name} must not be async, got {value!r:.100}; use map")
    return value


def _check_dead_letter(name: str, value: Any) -> Any:
    if not isinstance(value, DeadLetter):
        raise TypeError(f"{name} must be an ap.DeadLetter, got {value!r:.100}")
    return value


def _check_storage_options(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):  # The value may contain credentials.
        raise TypeError(f"{name} must be a dict, got a {type(value).__name__}")
    return value


def _check_partition_columns(name: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(item, str) and item for item in names) or len(set(names)) < len(names):
        raise TypeError(f"{name} must be a column name or distinct names, got {value!r:.100}")
    return names


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "every": optional(seconds),
    "convert": optional(_check_converter),
    "errors": optional(_check_dead_letter),
    "stats": boolean,
    "allow_changes": boolean,
    "on_commit": optional(function),
    "storage_options": optional(_check_storage_options),
    "checkpoint": lambda name, value: value,  # `Output.set_checkpoint` validates it.
    "overwrite": boolean,
    "max_file_bytes": optional(at_least(1)),
    "partition_by": optional(_check_partition_columns),
}


class JobConfig(NamedTuple):
    """The validated options of a job."""

    every: float | None = None
    convert: Callable[[Any], Any] | None = None
    errors: DeadLetter | None = None
    stats: bool = False
    allow_changes: bool = False
    on_commit: OnCommit | None = None
    storage_options: Mapping[str, Any] | None = None
    checkpoint: Any = None
    overwrite: bool = False
    max_file_bytes: int | None = None
    partition_by: tuple[str, ...] | None = None


def parse_options(method: str, options: Mapping[str, Any], declared: Any) -> JobConfig:
    """Validate the `options` that `method` received against `declared`, a `TypedDict` above."""
    for name in options:
        if name not in declared.__optional_keys__:
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}")
    return JobConfig(
        **{name: _CHECKS[name](f"{method}: {name}", value) for name, value in options.items()}
    )
