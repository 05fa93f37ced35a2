"""A buffered error that occupies the position of the element that failed."""

import contextlib
from typing import Any, NoReturn

from aiopipe.elements.records import get_attributes, set_attributes
from aiopipe.elements.registry import get_error_state, get_qualified_name, make_error
from aiopipe.errors import SavedError, StopJob

INPUT_ATTRIBUTE = "_aiopipe_input"
"""The attribute that holds an error's failed input. Checkpoints store this name."""


class Failure:
    """Marks an error as one to raise, since an exception can also be an ordinary element."""

    __slots__ = ("error",)

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def throw(self) -> NoReturn:
        """Raise the error. It can be called repeatedly.

        The traceback of a raised error references the consumer's frames, and through them the
        iterator, whose finalizer could then never run. The failure therefore keeps a copy.
        """
        raise self._replace_with_copy()

    def take(self) -> Any:
        """Remove and return the error, since frames of its traceback may reference this failure."""
        error = self.error
        del self.error
        return error

    def _replace_with_copy(self) -> BaseException:
        error = self.error
        # An extension type may not support `make_error`.
        with contextlib.suppress(TypeError):
            self.error = _copy_exception(error)
        return error


def get_failed_input(error: BaseException) -> Any:
    """Return the element that a stage was processing when `error` was raised, or `None`."""
    return getattr(error, INPUT_ATTRIBUTE, None)


def set_failed_input(error: BaseException, element: Any) -> None:
    if element is not None:
        object.__setattr__(error, INPUT_ATTRIBUTE, element)


def add_note(error: BaseException, note: str) -> None:
    """Add `note` unless it is present. Frozen dataclass errors are supported."""
    notes = getattr(error, "__notes__", ())
    if note not in notes:
        object.__setattr__(error, "__notes__", [*notes, note])


def chain_error(error: BaseException, original: BaseException) -> None:
    """Put `original` at the end of the context of `error`, as raising in an `except` block does."""
    seen_ids = {id(error)}
    while error.__context__ is not None and id(error.__context__) not in seen_ids:
        error = error.__context__
        seen_ids.add(id(error))
    if id(original) not in seen_ids:
        object.__setattr__(error, "__context__", original)


def is_error_instance(error: BaseException, error_types: tuple[type[BaseException], ...]) -> bool:
    """Return `isinstance(error, error_types)`, where a `SavedError` matches its saved classes."""
    if isinstance(error, SavedError) and any(
        get_qualified_name(cls) in error.lineage for cls in error_types
    ):
        return True
    return isinstance(error, error_types)


def is_stop_error(error: BaseException) -> bool:
    """Return whether `error` is a `StopJob`, or a group that has one, as from a `TaskGroup`."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_stop_error, error.exceptions))
    return is_error_instance(error, (StopJob,))


def _copy_exception(error: BaseException) -> BaseException:
    duplicate: BaseException = make_error(type(error), *get_error_state(error))
    set_attributes(duplicate, get_attributes(error))  # `get_error_state` omits slots.
    for name in ("__cause__", "__context__", "__suppress_context__"):
        object.__setattr__(duplicate, name, getattr(error, name))
    if hasattr(error, "__notes__"):
        vars(duplicate)["__notes__"] = list(error.__notes__)
    return duplicate.with_traceback(error.__traceback__)
