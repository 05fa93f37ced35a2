"""Codecs for pandas scalars and third-party time zones. This module does not import pandas."""

import contextlib
import datetime as dt
import sys
import zoneinfo
from typing import Any

from aiopipe.elements.registry import encodings_by_class
from aiopipe.errors import CheckpointError


def convert_to_stdlib_timezone(time: Any) -> Any:
    """Replace a pydantic, dateutil or pytz time zone with its standard library equivalent."""
    zone = time.tzinfo
    if (
        zone is None
        or type(zone) in (dt.timezone, zoneinfo.ZoneInfo)
        or type(zone) in encodings_by_class
    ):
        return time
    if zone.utcoffset(None) is None:  # The offset depends on the date.
        if not (hasattr(zone, "zone") and isinstance(time, dt.datetime)):
            raise _make_unnamed_zone_error(zone)
        with contextlib.suppress(OverflowError, zoneinfo.ZoneInfoNotFoundError):
            converted = time.astimezone(zoneinfo.ZoneInfo(zone.zone))
            if converted.utcoffset() == time.utcoffset():
                return converted
    return time.replace(tzinfo=dt.timezone(time.utcoffset()))


def get_timezone_name(zone: zoneinfo.ZoneInfo) -> str:
    if zone.key is None:
        raise _make_unnamed_zone_error(zone)
    return zone.key


def _make_unnamed_zone_error(zone: dt.tzinfo) -> CheckpointError:
    return CheckpointError(
        f"it holds a time in {zone!r:.100}, a zone without a name; convert it first, with "
        "astimezone(datetime.UTC) or astimezone(ZoneInfo(name))"
    )


def encode_pandas_value(value: Any) -> list[Any] | None:
    """Return the payload of a pandas time or missing value, or `None` for any other value."""
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return None
    if type(value) is pandas.Timestamp:
        return ["Timestamp", value.asm8, convert_to_stdlib_timezone(value).tzinfo]
    if type(value) is pandas.Timedelta:
        return ["Timedelta", value.asm8]
    if value is pandas.NaT:
        return ["NaT"]
    return ["NA"] if value is pandas.NA else None


def decode_pandas_value(type_name: str, time: Any = None, zone: dt.tzinfo | None = None) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas is None:
        raise CheckpointError("it holds a value of pandas; import pandas before restoring")
    if type_name == "Timestamp":
        timestamp = pandas.Timestamp(time)
        return timestamp.tz_localize(dt.UTC).tz_convert(zone) if zone else timestamp
    if type_name == "Timedelta":
        return pandas.Timedelta(time)
    return {"NaT": pandas.NaT, "NA": pandas.NA}[type_name]
