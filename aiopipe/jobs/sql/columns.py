"""The column types of `write_sql`, and the conversion of values that a column stores exactly."""

import datetime
import decimal
import enum
import re
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa

from aiopipe.formats.jsonl.encoder import convert_to_json_value

type ColumnType = sa.types.TypeEngine[Any]

_COLUMN_TYPES: dict[type, ColumnType] = {
    bool: sa.Boolean(),
    int: sa.BigInteger(),
    float: sa.Double(),
    str: sa.Text(),
    bytes: sa.LargeBinary(),
    datetime.datetime: sa.DateTime(),
    datetime.date: sa.Date(),
    datetime.time: sa.Time(),
    decimal.Decimal: sa.Numeric(),
    uuid.UUID: sa.Uuid(),
    dict: sa.JSON(),
    list: sa.JSON(),
}
# A database would round or cast any other value without an error. The first match applies.
_ACCEPTED_CLASSES: list[tuple[Any, tuple[type, ...]]] = [
    (sa.Boolean, (bool,)),
    (sa.Integer, (int, bool)),
    (sa.Float | sa.Numeric, (float, int, decimal.Decimal)),
    (sa.String, (str,)),
    (sa.LargeBinary, (bytes,)),
    (sa.DateTime, (datetime.datetime,)),
    (sa.Date, (datetime.date,)),
    (sa.Time, (datetime.time,)),
    (sa.Uuid, (uuid.UUID,)),
]
_SURROGATE = re.compile(r"[\ud800-\udfff]")
PLAIN_CLASSES = frozenset({type(None), bool, int, float, str, bytes})
"""The classes whose values need no conversion in a column that accepts the class."""


class Column(NamedTuple):
    type: ColumnType | None
    """`None` while all the values of an inferred column are `None`."""
    is_required: bool = False


def parse_columns(columns: Any) -> dict[str, Column]:
    """Validate the `columns` parameter."""
    if not isinstance(columns, Mapping) or not columns:
        raise TypeError(f"write_sql: columns must be a dict of types, got {columns!r:.100}")
    return {name: Column(_parse_type(name, value)) for name, value in columns.items()}


def _parse_type(name: str, value: Any) -> ColumnType:
    if isinstance(value, sa.types.TypeEngine):
        return value
    if isinstance(value, type) and issubclass(value, sa.types.TypeEngine):
        return value()
    if isinstance(value, type) and value in _COLUMN_TYPES:
        return _COLUMN_TYPES[value]
    raise TypeError(
        f"write_sql: columns[{name!r}] must be a SQLAlchemy type or one of "
        f"{', '.join(cls.__name__ for cls in _COLUMN_TYPES)}, got {value!r:.100}"
    )


def get_columns(table: sa.Table) -> dict[str, Column]:
    """Describe the columns of a reflected table."""
    return {
        column.name: Column(
            column.type,
            not (column.nullable or column.server_default or column is table.autoincrement_column),
        )
        for column in table.columns
    }


def normalize_value(value: Any, name: str) -> Any:
    """Return an independent copy of `value` whose class is in `_COLUMN_TYPES`, or `None`."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.generic) and value.dtype.kind in "biufUS":
        value = value.item()
    if value is None or type(value) in _COLUMN_TYPES.keys() - {dict, list}:
        return value
    if isinstance(value, datetime.datetime) and not getattr(value, "nanosecond", 0):
        return datetime.datetime.combine(value.date(), value.timetz())  # A pandas Timestamp.
    return convert_to_json_value(value, f"element[{name!r}]")


def widen_type(column_type: ColumnType | None, value: Any) -> ColumnType | None:
    """Return the type of an inferred column after it has received the normalized `value`."""
    if value is None:
        return column_type
    if column_type is None and isinstance(value, datetime.datetime):
        return sa.DateTime(timezone=value.tzinfo is not None)
    if column_type is None or (isinstance(column_type, sa.Integer) and type(value) is float):
        return _COLUMN_TYPES.get(type(value), sa.JSON())
    return column_type


def get_accepted_classes(column_type: ColumnType | None) -> tuple[type, ...] | None:
    """Return the classes that a column stores, or `None` if the database is left to check."""
    matches = (classes for base, classes in _ACCEPTED_CLASSES if isinstance(column_type, base))
    return next(matches, None)


def check_value_fits(value: Any, name: str, column_type: ColumnType | None, dialect: Any) -> None:
    """Raise `ValueError` for a converted value that would fail its whole transaction."""
    is_postgresql = dialect.name == "postgresql"
    problem = None
    if type(value) is int and isinstance(column_type, sa.Integer):
        bit_count = 64
        if is_postgresql and not isinstance(column_type, sa.BigInteger):
            bit_count = 16 if isinstance(column_type, sa.SmallInteger) else 32
        limit = 1 << (bit_count - 1)
        if not -limit <= value < limit:
            problem = f"integers of {bit_count} bits"
    elif type(value) is str and isinstance(column_type, sa.String):
        if not value.isascii() and _SURROGATE.search(value):
            problem = "text without surrogates"
        elif is_postgresql and "\0" in value:
            problem = "text without NUL characters"
        elif is_postgresql and column_type.length and len(value) > column_type.length:
            problem = f"text of at most {column_type.length} characters"
    if problem:
        raise ValueError(f"the column {name!r} stores {problem}, got {value!r:.100}")


def convert_value(value: Any, name: str, column_type: ColumnType | None, dialect: Any) -> Any:
    """Return the normalized `value` as its column takes it, or raise if that would change it."""
    if value is None:
        return None
    if isinstance(column_type, sa.JSON):
        return convert_to_json_value(value, f"element[{name!r}]")
    classes = get_accepted_classes(column_type)
    if dialect.name == "sqlite" and classes == (str,) and isinstance(value, uuid.UUID):
        return value.hex  # SQLAlchemy declares a UUID column as CHAR(32) there.
    if classes and type(value) not in classes:
        raise TypeError(
            f"the column {name!r} has type {column_type!r}, got the {type(value).__name__} "
            f"{value!r:.100}; convert the value, or change the column's type"
        )
    if type(value) is bool and isinstance(column_type, sa.Integer):
        return value if dialect.name == "sqlite" else int(value)
    if isinstance(column_type, sa.DateTime):
        is_aware = value.tzinfo is not None
        if dialect.name == "postgresql" and is_aware != column_type.timezone:
            raise TypeError(  # The server would assume the session's time zone.
                f"the column {name!r} has timezone={column_type.timezone}, got {value!r}"
            )
        return value.astimezone(datetime.UTC) if is_aware else value
    return value
