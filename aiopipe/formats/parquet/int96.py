"""Parquet's INT96 timestamps, which Spark, Hive and Impala write.

They have nanosecond precision in any year. pyarrow decodes them to int64, which silently wraps
outside 1677 to 2262 in nanoseconds and silently truncates in microseconds. So they are decoded in
both units, and the two are compared.
"""

import datetime
from typing import Any

import numpy as np

from aiopipe.files.reader import Sliceable
from aiopipe.formats.parquet.arrow_values import convert_to_python, import_arrow

_SKIP_BATCH_SIZE = 4096
_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)


def find_int96_columns(source: Any) -> set[str]:
    """Return the columns of a `ParquetFile` that have INT96 values at any depth."""
    schema = source.schema
    return {
        path[0]
        for index, path in enumerate(source.reader.column_paths)
        if schema.column(index).physical_type == "INT96"
    }


class MicrosecondReader:
    """Reads the INT96 columns `names` of one row group in microseconds, from `first_row`."""

    def __init__(
        self, open_source: Any, footer: Any, row_group: int, names: list[str], first_row: int
    ) -> None:
        self._names = names
        if not names:
            return
        self._source = open_source(metadata=footer, coerce_int96_timestamp_unit="us")
        self._row_group = row_group
        self._batches: Any = None
        for start in range(0, first_row, _SKIP_BATCH_SIZE):
            self.read(min(_SKIP_BATCH_SIZE, first_row - start))

    def read(self, row_count: int) -> dict[str, Any]:
        """Return the next `row_count` rows as an array for each column."""
        if not (self._names and row_count):
            return {}
        if self._batches is None:
            self._batches = self._source.iter_batches(
                row_count, [self._row_group], self._names, use_threads=False
            )
        self._source.reader.set_batch_size(row_count)
        batch: Any = next(self._batches, [])
        if len(batch) != row_count:
            raise ValueError(f"expected {row_count} rows of {self._names}, got {len(batch)}")
        return {name: batch[name] for name in self._names}


def convert_int96_column(nanosecond_array: Any, microsecond_array: Any) -> Sliceable:
    """Python values, with a `datetime` for each timestamp that `datetime64[ns]` cannot hold.

    A `datetime64[us]` would wrap silently in `np.array` beside the column's other values.
    """
    values = convert_to_python(nanosecond_array)
    try:
        if nanosecond_array.cast(microsecond_array.type).equals(microsecond_array):
            return values
    except import_arrow().ArrowException:
        pass  # The cast would truncate, so the values are compared individually.
    return list(_merge_values(values[:], convert_to_python(microsecond_array)[:]))


def _merge_values(in_nanoseconds: Any, in_microseconds: Any) -> Any:
    if isinstance(in_nanoseconds, dict):
        return {
            key: _merge_values(value, in_microseconds[key]) for key, value in in_nanoseconds.items()
        }
    if isinstance(in_nanoseconds, list | tuple):
        return type(in_nanoseconds)(
            map(_merge_values, in_nanoseconds, in_microseconds, strict=True)
        )
    if isinstance(in_nanoseconds, np.datetime64) and isinstance(in_microseconds, datetime.datetime):
        return _select_exact_timestamp(in_nanoseconds, in_microseconds)
    return in_nanoseconds


def _select_exact_timestamp(in_nanoseconds: Any, in_microseconds: datetime.datetime) -> Any:
    microseconds = (in_microseconds - _EPOCH) // _MICROSECOND
    difference = int(in_nanoseconds.astype(np.int64)) - 1000 * microseconds
    if 0 <= difference < 1000:
        return in_nanoseconds
    if nanoseconds := difference % 2**64:
        raise ValueError(
            f"the INT96 timestamp {in_microseconds} plus {nanoseconds} ns is too precise for "
            "datetime and out of range for datetime64[ns]"
        )
    return in_microseconds
