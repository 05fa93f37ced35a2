"""`ignore_errors`: drops the elements that fail, and optionally reports their errors."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from aiopipe.core.call import Call
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.driver import PENDING
from aiopipe.core.introspection import accepts_arg_count, get_function_name, is_async
from aiopipe.core.plan import Plan
from aiopipe.core.properties import ElementErrors, Order, Partitioning, Properties
from aiopipe.core.stage import END_OF_STREAM_ERRORS, Stage
from aiopipe.core.validators import argument, boolean, dataset, each, function, optional, positive
from aiopipe.elements.failure import (
    Failure,
    add_note,
    chain_error,
    get_failed_input,
    is_error_instance,
    is_stop_error,
)
from aiopipe.errors import LateError

type ErrorMatcher = type[Exception] | Callable[[Exception], object]
"""An exception class, or a sync predicate of the error."""

_logger = logging.getLogger("aiopipe")


def check_error_matcher(name: str, value: Any) -> Any:
    if isinstance(value, type):
        is_valid = issubclass(value, Exception)
    else:
        is_valid = callable(value) and accepts_arg_count(value, 1) and not is_async(value)
    if not is_valid:
        is_handler = callable(value) and accepts_arg_count(value, 2)
        raise TypeError(
            f"{name} must be a subclass of Exception or a sync predicate of the error, "
            f"got {value!r:.100}" + ("; pass a handler as on_error=" if is_handler else "")
        )
    return value


def _check_handler(name: str, value: Any) -> Any:
    if not accepts_arg_count(function(name, value), 2):
        raise TypeError(f"{name} must take (error, element), got {value!r:.100}")
    return value


class IgnoreErrors(Plan):
    name = graph_name = "IgnoreErrors"
    change_rules = ChangeRules(
        placeholder_arguments={"types": (), "deterministic": True},
        buffer_keys=("call", "streak", "next"),
        drops_elements=True,
    )

    input: Plan = argument(dataset)
    # A tuning argument, so that a job that a new error type stopped can ignore it and resume.
    types: tuple[ErrorMatcher, ...] = argument(each(check_error_matcher), tuning=True)
    on_error: Callable[..., Any] | None = argument(
        optional(_check_handler), default=None, tuning=True
    )
    deterministic: bool = argument(boolean, default=False, tuning=True)
    max_consecutive: int | None = argument(optional(positive), default=None, tuning=True)

    def element_spec(self) -> Any:
        return self.input.element_spec()

    def get_label(self) -> str:
        arguments = [get_function_name(error_type) for error_type in self.types]
        if self.on_error is not None:
            arguments.append(f"on_error={get_function_name(self.on_error)}")
        if self.deterministic:
            arguments.append("deterministic=True")
        if self.max_consecutive:
            arguments.append(f"max_consecutive={self.max_consecutive}")
        return f"ignore_errors({', '.join(arguments)})"

    def __repr__(self) -> str:
        return f"{self.input!r}.{self.get_label()}"

    def get_properties(self) -> Properties:
        # LateError depends only on the order of the input.
        is_deterministic = self.deterministic or self.types == (LateError,)
        drops_all_errors = not self.types and self.on_error is None
        return Properties(
            partitioning=Partitioning.PUSH_DOWN,
            order=Order.DETERMINISTIC if is_deterministic else Order.ERRORS,
            is_elementwise=True,
            element_errors=ElementErrors.SUPPRESSED
            if drops_all_errors
            else ElementErrors.FROM_FUNCTIONS,
        )

    def stage(self) -> type[Stage]:
        return IgnoreErrorsStage


class IgnoreErrorsStage(Stage):
    plan: IgnoreErrors

    def start(self) -> None:
        self.handler_call = Call(self, self._call_handler)
        self.dropped_count: int = self.read_optional_field("dropped", 0)
        """The total over all runs."""
        self.streak: deque[Failure] = self.read_optional_field("streak", deque())
        """The consecutive failures, until an element or the end shows that they are no outage.

        They are saved as buffered errors, so no job commits a position that is past them.
        """
        self.next_elements: list[Any] = self.read_optional_field("next", [])
        """The element that ended `streak`, while the failures before it are reported."""
        for failure in (*self.handler_call.pending_args, *self.streak):
            self.check_restored_state(type(failure) is Failure, "call", "an error", failure)
        matchers = self.plan.types or (Exception,)
        self._error_classes = tuple(item for item in matchers if isinstance(item, type))
        self._predicates = [item for item in self.plan.types if not isinstance(item, type)]
        self._is_silent = self.plan.on_error is None and not self.plan.max_consecutive
        self._latest_error_name = ""
        if self.plan.max_consecutive:
            self.context.runtime.orders_failures = True

    def get_state(self) -> dict[str, Any]:
        fields = {"dropped": self.dropped_count, "streak": self.streak, "next": self.next_elements}
        return super().get_state() | {key: value for key, value in fields.items() if value}

    def _call_handler(self, failure: Failure) -> Any:
        assert self.plan.on_error is not None
        return self.plan.on_error(failure.error, get_failed_input(failure.error))

    def suppresses_error(self, error: BaseException) -> bool:
        return self._is_silent and self._matches_classes(error)

    def _matches_classes(self, error: BaseException) -> bool:
        return is_error_instance(error, self._error_classes) and not is_stop_error(error)

    def _drop_silently(self, error: Exception) -> bool:
        """Count `error` as dropped, if that is certain before `blame` has seen it."""
        if isinstance(error, END_OF_STREAM_ERRORS) or not self._matches_classes(error):
            return False
        self._count_dropped(error)
        return True

    def _count_dropped(self, error: BaseException) -> None:
        self.dropped_count += 1
        self._latest_error_name = type(error).__name__

    def _should_drop(self, error: Exception) -> bool:
        if self._matches_classes(error):
            return True
        if is_stop_error(error):
            return False
        try:
            return any(predicate(error) for predicate in self._predicates)
        except Exception as predicate_error:
            raise self.blame(predicate_error, element=get_failed_input(error))

    def poll(self) -> Iterator[Any]:
        self.raise_if_failed()
        if self.handler_call.pending_args:
            yield from self._drop_failure(self.handler_call.pending_args.pop())
        if self.next_elements or not self.plan.max_consecutive:
            yield from self._end_streak()
        if self._is_silent:
            self.input.set_error_filter(self._drop_silently)
        while True:
            try:
                elements = iter(self.poll_input())
                if self.streak:
                    yield from self._read_next_element(elements)
                    has_ended = not self.next_elements
                else:
                    yield from elements
                    return
            except Exception as error:
                if not self._should_drop(error):
                    raise
                failure = Failure(error)
            else:
                yield from self._end_streak()
                if has_ended:
                    return
                continue
            if self.plan.max_consecutive:
                self._extend_streak(failure, self.plan.max_consecutive)
                yield from self.next_slice()
            else:
                yield from self._drop_failure(failure)

    def poll_input(self) -> Iterator[Any]:
        return self.input.poll()

    def _read_next_element(self, elements: Iterator[Any]) -> Iterator[Any]:
        for element in elements:
            if element is not PENDING:
                self.next_elements.append(element)
                return
            yield PENDING

    def _extend_streak(self, failure: Failure, max_count: int) -> None:
        self.streak.append(failure)
        if len(self.streak) >= max_count:
            add_note(
                failure.error,
                f"{len(self.streak)} consecutive elements failed, which reaches "
                f"max_consecutive={max_count}. None of them was dropped.",
            )
            raise self.set_fatal_error(failure.error)

    def _end_streak(self) -> Iterator[Any]:
        while self.streak:
            yield from self._drop_failure(self.streak.popleft())
        if self.next_elements:
            yield self.next_elements.pop()

    def _drop_failure(self, failure: Failure) -> Iterator[Any]:
        handler_call = self.handler_call
        try:
            if self.plan.on_error is not None:
                yield from handler_call.settle(handler_call.start(failure), failure)
        except Exception as error:
            handler_call.pending_args.clear()
            chain_error(error, failure.error)
            raise self.blame(error, element=get_failed_input(failure.error))
        self._count_dropped(failure.error)
        yield from self.next_slice()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, max_count)

    def release(self) -> None:
        if self._latest_error_name:
            # An error's message may contain user data or credentials, so only its type is logged.
            _logger.log(
                logging.INFO if self.plan.on_error else logging.WARNING,
                "%s dropped %d failed elements in total; the last raised %s",
                self.label,
                self.dropped_count,
                self._latest_error_name,
            )
