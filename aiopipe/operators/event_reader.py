"""The input of a stage as events: each element with its time point and its normalized key."""

import datetime as dt
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from aiopipe.core.call import Call
from aiopipe.core.driver import PENDING
from aiopipe.core.stage import Stage
from aiopipe.operators.batch.event_time import (
    EPOCHS,
    NANOSECONDS_PER_SECOND,
    NUMBER,
    TIME_KINDS,
    TimePoint,
    to_time_point,
)
from aiopipe.operators.keys import normalize_key

type Event = tuple[Any, Any, Any]
"""An element, its time point and its key. Without their functions, the last two are `None`."""


class EventReader:
    """Calls the `time` and `key` functions of a stage, and saves an unfinished call.

    Args:
        stage: The stage that is starting. It must save the result of `get_state`.
        time: Returns the time of an element.
        key: Returns the key of an element.
        on_kind: Called with the kind of the first time, which all others must share. It may
            reject that kind with `TypeError`.
    """

    def __init__(
        self,
        stage: Stage,
        time: Callable[[Any], Any] | None,
        key: Callable[[Any], Any] | None,
        on_kind: Callable[[str], None],
    ) -> None:
        self._stage = stage
        self._has_time = time is not None
        self._has_key = key is not None
        self.time_call = Call(stage, time or _get_none)
        self.key_call = Call(stage, key or _get_none, "key")
        self._on_kind = on_kind
        self._pending_time: TimePoint | None = stage.read_saved_field("timed", None)
        """The time of the element whose key is being computed."""
        self.plain_key_type: type | None = None
        """A type of the results of `key_call.start` that need no `settle_key`."""
        self.kind: str = stage.read_saved_field("kind", "")
        if self.kind:
            stage.check_restored_state(self.kind in TIME_KINDS, "kind", "a kind of time", self.kind)
            on_kind(self.kind)

    def get_state(self) -> dict[str, Any]:
        return {"kind": self.kind, "timed": self._pending_time}

    def has_unfinished_call(self) -> bool:
        return bool(self.time_call.pending_args or self.key_call.pending_args)

    def resume_input(self) -> tuple[TimePoint | None, Iterable[Any]]:
        """Return the time of the first element if it is already known, and the elements."""
        time = self._pending_time
        self._pending_time = None
        return time, self.key_call.resume(self.time_call.resume(self._stage.input.poll()))

    def poll(self) -> Iterator[Any]:
        """Yield an `Event` for each input element, and `PENDING` for each wait."""
        time_call = self.time_call
        key_call = self.key_call
        has_time = self._has_time
        has_key = self._has_key
        key = None
        time, elements = self.resume_input()
        for element in elements:
            if element is PENDING:
                yield PENDING
                continue
            call = time_call
            try:
                if time is None and has_time:
                    time = time_call.start(element)
                    if type(time) is not time_call.plain:
                        time = yield from time_call.settle(time, element)
                    time = self.convert_time(time)
                if has_key:
                    call = key_call
                    key = key_call.start(element)
                    if type(key) is not self.plain_key_type:
                        key = yield from self.settle_key(key, element, time)
            except Exception as error:
                raise call.blame(error, element)
            yield element, time, key
            time = None

    def settle_key(
        self, key: Any, element: Any, time: TimePoint | None
    ) -> Generator[Any, None, Any]:
        """Return the normalized key for a result of `key_call.start`."""
        if type(key) is not self.key_call.plain:
            self._pending_time = time
            try:
                key = yield from self.key_call.settle(key, element)
            except Exception:
                self._pending_time = None
                raise
            self._pending_time = None
        if type(key) in (int, str):
            self.plain_key_type = type(key)
            return key
        key = normalize_key(key)
        hash(key)  # An unhashable key is this element's error.
        return key

    def convert_time(self, time: Any) -> TimePoint:
        """Return the point of `time`, which must have the same kind as all other times."""
        time_type = type(time)
        if self.kind == NUMBER:
            if time_type is int or (time_type is float and math.isfinite(time)):
                return time  # type: ignore[no-any-return]
        elif time_type is dt.datetime:
            try:
                elapsed: dt.timedelta = time - EPOCHS[self.kind]
            except KeyError, TypeError:
                pass  # It is the first time, or has another kind.
            else:
                seconds = elapsed.days * 86_400 + elapsed.seconds
                return seconds * NANOSECONDS_PER_SECOND + elapsed.microseconds * 1000
        kind, point = to_time_point(time)
        if not self.kind:
            self._on_kind(kind)
            self.kind = kind
        elif kind != self.kind:
            raise TypeError(f"{time!r} is a {kind}, but the first time was a {self.kind}")
        return point


def read_pending_event(stage: Stage) -> Event | None:
    """Return the saved field `"event"`: the event whose processing was waiting for a call."""
    event = stage.read_saved_field("event", None)
    if event is None:
        return None
    is_valid = type(event) is tuple and len(event) == 3
    stage.check_restored_state(is_valid, "event", "an element, a time and a key", event)
    element, time, key = event
    return element, time, normalize_key(key)


def _get_none(element: Any) -> None:
    return None
