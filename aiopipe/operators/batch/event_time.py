"""Conversion between event times of several kinds and points on one numeric axis.

Numbers are their own points. Datetimes are whole nanoseconds since 1970, so sums are exact.
"""

import datetime as dt
import math
import numbers
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

type Duration = float | dt.timedelta | np.timedelta64
type TimePoint = int | float

# Checkpoints store these strings.
NUMBER = "number"
NAIVE = "naive datetime"
AWARE = "aware datetime"
NUMPY = "datetime64"
TIME_KINDS = (NUMBER, NAIVE, AWARE, NUMPY)
NANOSECONDS_PER_SECOND = 10**9
DAY = 86_400 * NANOSECONDS_PER_SECOND

EPOCHS = {NAIVE: dt.datetime(1970, 1, 1), AWARE: dt.datetime(1970, 1, 1, tzinfo=dt.UTC)}
_MICROSECOND = dt.timedelta(microseconds=1)
_NANOSECONDS_PER_UNIT = {"s": NANOSECONDS_PER_SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
_VARIABLE_LENGTH_UNITS = ("Y", "M", "generic")


def is_timedelta(value: Any) -> bool:
    return isinstance(value, dt.timedelta | np.timedelta64)


def to_exact_duration(duration: Any) -> Fraction:
    """Return the seconds of a timedelta, or a number's decimal value: 0.1 is exactly 1/10."""
    if isinstance(duration, dt.timedelta):
        return Fraction(duration // _MICROSECOND, 10**6)
    if isinstance(duration, np.timedelta64):
        return Fraction(_to_nanoseconds(duration), NANOSECONDS_PER_SECOND)
    return Fraction(str(duration))


def to_axis_duration(name: str, duration: Any, kind: str) -> Fraction:
    """Return the argument `name` in the unit of the time points of `kind`."""
    if kind != NUMBER:
        return Fraction(math.ceil(to_exact_duration(duration) * NANOSECONDS_PER_SECOND))
    if is_timedelta(duration):
        raise TypeError(f"{name} must be a number like the times, got a timedelta: {duration!r}")
    return to_exact_duration(duration)


def check_event_duration(name: str, value: Any) -> Any:
    """Validate that `value` is a finite, nonnegative number or timedelta."""
    if isinstance(value, bool) or not (is_timedelta(value) or isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number or a timedelta, got {value!r:.100}")
    is_variable = (
        isinstance(value, np.timedelta64)
        and np.datetime_data(value.dtype)[0] in _VARIABLE_LENGTH_UNITS
    )
    is_infinite = not is_timedelta(value) and math.isinf(value)
    if is_variable or is_infinite or value != value or to_exact_duration(value) < 0:
        raise ValueError(f"{name} must be a fixed, finite length, at least 0, got {value!r}")
    return value


def to_time_point(time: Any) -> tuple[str, TimePoint]:
    """Return the kind of `time` and its point."""
    if isinstance(time, dt.datetime):
        if time == time:  # Not pandas' NaT.
            kind = NAIVE if time.utcoffset() is None else AWARE
            microseconds = (time - EPOCHS[kind]) // _MICROSECOND
            return kind, microseconds * 1000 + getattr(time, "nanosecond", 0)
    elif isinstance(time, np.datetime64):
        if not np.isnat(time):
            return NUMPY, _to_nanoseconds(time)
    elif isinstance(time, dt.date):
        return to_time_point(dt.datetime.combine(time, dt.time()))
    elif isinstance(time, bool | np.timedelta64) or not isinstance(time, numbers.Real | Decimal):
        raise TypeError(
            f"a time must be a number, a datetime or a numpy datetime64, got {time!r:.100}"
        )
    elif isinstance(time, numbers.Integral):
        return NUMBER, int(time)
    elif math.isfinite(time):
        return NUMBER, float(time)
    raise ValueError(f"a time must be finite and not missing, got {time!r}")


def from_time_point(point: Any, kind: str, zone: dt.tzinfo | None) -> Any:
    """Invert `to_time_point`. A numpy time gets the coarsest exact unit, up to seconds."""
    if kind == NUMBER:
        return point
    if kind == NUMPY:
        unit: Any = next(
            unit for unit, unit_size in _NANOSECONDS_PER_UNIT.items() if not point % unit_size
        )
        return np.datetime64(point // _NANOSECONDS_PER_UNIT[unit], unit)
    time = EPOCHS[kind] + point // 1000 * _MICROSECOND
    return time.astimezone(zone) if zone else time


def add_local_days(point: int, zone: dt.tzinfo, day_count: int) -> int:
    """Return the point `day_count` calendar days after `point`, at the same local time in `zone`.

    A local time that occurs twice means its first occurrence. One that a clock change skips has
    the UTC offset from before the change. Datetime arithmetic would ignore a pytz zone's rules.
    """
    if day_count == 0:
        return point
    local_point = point + _get_utc_offset(point, zone) + day_count * DAY
    offsets = [_get_utc_offset(local_point + distance, zone) for distance in (-DAY, DAY)]
    for offset in offsets:
        if _get_utc_offset(local_point - offset, zone) == offset:
            return local_point - offset
    return local_point - offsets[0]


def _get_utc_offset(point: int, zone: dt.tzinfo) -> int:
    offset: dt.timedelta = from_time_point(point, AWARE, zone).utcoffset()
    return offset // _MICROSECOND * 1000


def _to_nanoseconds(value: Any) -> int:
    """Return a Python integer, since numpy's nanoseconds overflow silently after the year 2262."""
    unit, multiplier = np.datetime_data(value.dtype)
    if unit not in _NANOSECONDS_PER_UNIT:
        unit = "ns" if unit in ("ps", "fs", "as") else "s"
        multiplier = 1
        value = value.astype(f"{value.dtype.char}8[{unit}]")
    return int(value.astype(np.int64)) * multiplier * _NANOSECONDS_PER_UNIT[unit]
