"""`DeadLetter`: the policy for the elements that fail in a job."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from aiopipe.core.validators import at_least, optional
from aiopipe.elements.failure import is_error_instance, is_stop_error
from aiopipe.files.urls import redact_url


class DeadLetter:
    """A JSON Lines file of the elements that failed, for the `errors` option of a writer.

    Each line has `input`, `error` and `stage`. The file is committed with the output, so each
    element is in exactly one of them.

    Args:
        path: The file. An fsspec URL names a directory of parts.
        on: An exception class, a tuple of them, or a predicate. Any other error stops the job.
        max_consecutive: This many failures without a record between them are an outage: the job
            raises the last error, and a rerun retries all of them. A `LateError` does not count.
            `None` sets no limit.

    Raises:
        TypeError: If `path` or `on` has another type.
        ValueError: If `max_consecutive` is below 1.

    >>> numbers = ap.from_iterable(["1", "one"]).map(int)
    >>> await numbers.write_jsonl("numbers.jsonl", errors=ap.DeadLetter("failed.jsonl"))
    1
    >>> [(failure["input"], failure["stage"]) for failure in ap.read_jsonl("failed.jsonl")]
    [('one', 'map(int)')]
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        on: type[Exception] | tuple[type[Exception], ...] | Callable[[Any], object] = Exception,
        max_consecutive: int | None = 100,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"DeadLetter: path must be a path, got {path!r:.100}")
        self.path = path
        self.max_consecutive: int | None = optional(at_least(1))(
            "DeadLetter: max_consecutive", max_consecutive
        )
        self._predicate = _make_predicate(on)

    def __repr__(self) -> str:
        return f"DeadLetter({redact_url(self.path)!r})"

    def matches_error(self, error: Exception) -> bool:
        """Test an error against `on`.

        Args:
            error: The error of an element.

        Returns:
            Whether the element belongs in the file.
        """
        return not is_stop_error(error) and bool(self._predicate(error))


def _make_predicate(on: Any) -> Callable[[Exception], object]:
    if callable(on) and not isinstance(on, type) and not inspect.iscoroutinefunction(on):
        return on  # type: ignore[no-any-return]
    classes = on if isinstance(on, tuple) else (on,)
    if not all(isinstance(cls, type) and issubclass(cls, Exception) for cls in classes):
        raise TypeError(
            "DeadLetter: on must be a subclass of Exception, a tuple of them or a sync "
            f"predicate, got {on!r:.100}"
        )
    return lambda error: is_error_instance(error, classes)
