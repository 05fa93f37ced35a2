"""The plans of `time_window`, which keep either the elements of each window or an aggregate."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

from aiopipe.core.change_rules import NO_EFFECT, ChangeRules, Effect, SavedOperator
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Order, Properties
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, dataset, function, one_of, optional, seconds
from aiopipe.errors import CheckpointError
from aiopipe.operators.batch.aggregate_windows import AggregateWindowStage
from aiopipe.operators.batch.element_windows import ElementWindowStage
from aiopipe.operators.batch.event_time import (
    Duration,
    check_event_duration,
    to_exact_duration,
    to_time_point,
)
from aiopipe.operators.batch.time_window import NO_INITIAL
from aiopipe.operators.transform.scan import copy_initial_state


def make_time_window_plan(
    *arguments: Any, initial: Any, reduce: Any, combine: Any, **options: Any
) -> Plan:
    """Return a `TimeWindows`, or an `AggregatedTimeWindows` if there is an aggregation."""
    if initial is NO_INITIAL and reduce is None and combine is None:
        return TimeWindows(*arguments, **options)
    if initial is NO_INITIAL or reduce is None:
        missing = "reduce" if reduce is None else "initial"
        raise TypeError(f"time_window: an aggregation needs initial and reduce, got no {missing}")
    options |= {"initial": initial, "reduce": reduce, "combine": combine}
    return AggregatedTimeWindows(*arguments, **options)


def _check_time(name: str, value: Any) -> Any:
    try:
        to_time_point(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
    return value


class _LatenessRules(ChangeRules):
    def adapt_state(self, operator: SavedOperator) -> Effect:
        if not operator.has_other_identity:
            return NO_EFFECT
        if "lateness" not in operator.saved_identity:
            raise CheckpointError(f"the checkpoint is corrupt: {operator.prefix} has no lateness")
        if not operator.has_field("previous_lateness"):
            operator.write_field("previous_lateness", operator.saved_identity["lateness"])
        return Effect(shifts_indices=True)


class TimeWindows(Plan):
    name = "TimeWindow"
    graph_name = "TimeWindows"
    change_rules = _LatenessRules(changeable_keys=("lateness",))

    input: Plan = argument(dataset)
    time: Callable[[Any], Any] = argument(function)
    size: Duration | None = argument(optional(check_event_duration), default=None)
    shift: Duration | None = argument(optional(check_event_duration), default=None)
    gap: Duration | None = argument(optional(check_event_duration), default=None)
    key: Callable[[Any], Any] | None = argument(optional(function), default=None)
    lateness: Duration = argument(check_event_duration, default=0)
    origin: Any = argument(optional(_check_time), default=None)
    collate: Callable[[list[Any]], Any] = argument(function, default=list)
    watermark: str = argument(one_of("global", "key"), default="global")
    idle_timeout: float | None = argument(optional(seconds), default=None, tuning=True)
    max_skew: Duration | None = argument(optional(check_event_duration), default=None)

    def validate_arguments(self) -> None:
        if (self.size is None) == (self.gap is None):
            raise TypeError(
                "time_window: give either size, for tumbling or sliding windows, or gap, for "
                f"sessions; got size={self.size!r} and gap={self.gap!r}"
            )
        for name in ("shift", "origin"):
            if self.gap is not None and (value := getattr(self, name)) is not None:
                raise TypeError(f"time_window: sessions take no {name}, got {value!r}")
        for name, duration in self.get_durations().items():
            if not duration and name not in ("lateness", "max_skew"):
                raise ValueError(f"time_window: {name} must be above 0, got {getattr(self, name)}")
        if self.idle_timeout == 0:
            raise ValueError("time_window: idle_timeout must be above 0, got 0")
        if self.max_skew is not None and self.watermark != "key":
            raise TypeError(
                f'time_window: max_skew={self.max_skew!r} requires watermark="key", '
                f"got watermark={self.watermark!r}"
            )

    def get_duration_arguments(self) -> dict[str, Duration]:
        names = ("size", "shift", "gap", "lateness", "max_skew")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def get_durations(self) -> dict[str, Fraction]:
        arguments = self.get_duration_arguments()
        durations = {name: to_exact_duration(value) for name, value in arguments.items()}
        if "size" in durations:
            durations.setdefault("shift", durations["size"])
        return durations

    def get_fingerprint(self) -> dict[str, Any]:
        durations = {name: str(duration) for name, duration in self.get_durations().items()}
        origin = None if self.origin is None else list(to_time_point(self.origin))
        fingerprint = {**super().get_fingerprint(), **durations, "origin": origin}
        if self.watermark == "global":
            del fingerprint["watermark"]  # Version 1 has no such entry.
        if self.max_skew is None:
            del fingerprint["max_skew"]
        if self.idle_timeout is not None:
            fingerprint["idle_timeout"] = "given"  # The worker's buffer is saved.
        return fingerprint

    def get_properties(self) -> Properties:
        return Properties(order=Order.DETERMINISTIC if self.idle_timeout is None else Order.CLOCK)

    def stage(self) -> type[Stage]:
        return ElementWindowStage


class AggregatedTimeWindows(TimeWindows):
    name = "TimeWindow"
    graph_name = "AggregatedTimeWindows"

    initial: Any = argument(copy_initial_state, default=None)
    reduce: Any = argument(function, default=None)
    combine: Callable[[Any, Any], Any] | None = argument(optional(function), default=None)

    def validate_arguments(self) -> None:
        super().validate_arguments()
        if self.collate is not list:
            raise TypeError(
                f"time_window: give either collate or reduce, got both: {self.collate!r:.100}"
            )
        durations = self.get_durations()
        if self.combine is None and ("gap" in durations or durations["shift"] < durations["size"]):
            raise TypeError(
                "time_window: sliding and session windows need combine, a function that merges "
                "two accumulators, got None"
            )

    def stage(self) -> type[Stage]:
        return AggregateWindowStage
