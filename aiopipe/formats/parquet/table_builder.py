"""Lossless conversion of rows to Arrow tables.

pyarrow truncates 1.5 in an integer column, drops unknown keys and splits a string in a list column
into characters. Values whose types do not prove an exact conversion are therefore read back and
compared.
"""

import datetime
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from aiopipe.formats.parquet.arrow_values import EMPTY_STRUCT_FIELD, convert_field, import_arrow
from aiopipe.formats.parquet.extension_types import encode_value, is_encoded
from aiopipe.formats.parquet.map_entries import create_map_normalizer

_NONE_TYPE = type(None)
_ZERO_OFFSET = datetime.timedelta()
_OTHER_INTEGERS = ("int8", "int16", "int32", "uint8", "uint16", "uint32", "uint64")
_EXACT_TYPES: dict[str, set[type]] = {
    **{name: {np.dtype(name).type} for name in _OTHER_INTEGERS},
    "int64": {int, np.int64},
    "float": {np.float32},
    "double": {float, np.float64, int},
    "bool": {bool, np.bool_},
    "string": {str},
    "binary": {bytes},
    "date32[day]": {datetime.date},
}
"""For each Arrow type name, the Python types that pyarrow either stores exactly or rejects."""
_EXACT_TIME_ZONES = {"timestamp[us]": None, "timestamp[us, tz=UTC]": datetime.UTC}
_MAX_SPARSE_KEYS = 1000


class _SparseKeysError(ValueError):
    """Every row stores every inferred field, so keys that are data would take quadratic time."""


def build_table(rows: list[dict[str, Any]], schema: Any, *, widen: bool, row_offset: int) -> Any:
    """Return a table of `schema`, or with `widen`, of the narrowest wider schema that fits.

    `row_offset` is the number of preceding rows in the output, for error messages.
    """
    pa = import_arrow()
    fields = {field.name: field for field in schema}
    names = _collect_keys(rows)
    if widen and not fields.keys() >= set(names):
        _check_key_count(len(fields.keys() | names), rows, len)
    for name in names:
        if name in fields:
            continue
        if not (widen and isinstance(name, str)):
            row = row_offset + next(index for index, row in enumerate(rows, 1) if name in row)
            reason = "schema= has no such column" if isinstance(name, str) else "is not a string"
            raise ValueError(f"row {row} has the key {name!r:.100}, which {reason}")
        fields[name] = pa.field(name, pa.null())
    if not fields:
        raise ValueError(
            f"row {row_offset + 1} has no keys, and Parquet needs a column; pass schema="
        )
    arrays = []
    for name, field in fields.items():
        arrays.append(_build_column(_get_column_values(name, rows), field, widen, row_offset))
        fields[name] = field.with_type(arrays[-1].type)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields.values(), schema.metadata))


def convert_table(table: Any, schema: Any, row_offset: int) -> Any:
    """Return `table`, which was written with another schema, converted to `schema`."""
    pa = import_arrow()
    if dropped := [name for name in table.schema.names if name not in schema.names]:
        raise ValueError(f"schema= must have the column {dropped[0]!r} of the rows written so far")
    arrays = []
    for field in schema:
        is_stored = field.name in table.schema.names
        stored_array = table[field.name].combine_chunks() if is_stored else pa.nulls(len(table))
        is_compatible = stored_array.type == field.type and (
            field.nullable or not stored_array.null_count
        )
        if is_compatible:
            arrays.append(stored_array)
            continue
        values = convert_field(stored_array, table.field(field.name) if is_stored else field)[:]
        arrays.append(_build_column(values, field, False, row_offset))
    return pa.Table.from_arrays(arrays, schema=schema)


def widen_type(left: Any, right: Any) -> Any:
    """Return a type that represents the values of both types, or `left` if there is none."""
    pa = import_arrow()
    types = pa.types
    if types.is_null(left):
        return right
    if types.is_list(left) and types.is_list(right):
        return pa.list_(widen_type(left.value_type, right.value_type))
    if types.is_struct(left) and types.is_struct(right):
        fields = [pair for pair in widen_fields(left, right) if pair[0] != EMPTY_STRUCT_FIELD]
        return pa.struct(fields) if fields else left
    if types.is_map(left) or types.is_map(right):
        return _widen_to_map(left, right)
    if types.is_integer(left) and types.is_integer(right) and pa.uint64() in (left, right):
        return pa.uint64()
    try:
        pair = [pa.schema([("value", data_type)]) for data_type in (left, right)]
        unified_type = pa.unify_schemas(pair, promote_options="permissive")[0].type
    except pa.ArrowException:
        return left
    for is_fraction in (types.is_floating, types.is_decimal):
        if all(
            types.is_integer(data_type) or is_fraction(data_type) for data_type in (left, right)
        ):
            return unified_type
    return unified_type if left.id == right.id else left


def _widen_to_map(left: Any, right: Any) -> Any:
    """Merge a map with a map or a list of lists, which is inferred for homogeneous pairs."""
    pa = import_arrow()
    key_types = []
    item_types = []
    for data_type in (left, right):
        if pa.types.is_map(data_type):
            key_types.append(data_type.key_type)
            item_types.append(data_type.item_type)
        elif not pa.types.is_list(data_type):
            return left
        elif pa.types.is_list(data_type.value_type):
            key_types.append(data_type.value_type.value_type)
    return pa.map_(
        functools.reduce(widen_type, key_types), functools.reduce(widen_type, item_types)
    )


def check_schema_readable(schema: Any) -> None:
    """Raise `ValueError` unless a file of `schema` can be written and opened again.

    pyarrow writes nesting of any depth, but reads at most 49 levels of lists or 98 of structs.
    """
    pa = import_arrow()
    parquet = import_arrow("pyarrow.parquet")
    buffer = pa.BufferOutputStream()
    try:
        parquet.ParquetWriter(buffer, schema).close()
        parquet.ParquetFile(buffer.getvalue()).close()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"a Parquet file of this type cannot be read back: {error}") from None


def widen_fields(left: Any, right: Any) -> list[tuple[str, Any]]:
    types_by_name = {field.name: field.type for field in left}
    for field in right:
        types_by_name[field.name] = widen_type(
            types_by_name.get(field.name, field.type), field.type
        )
    return list(types_by_name.items())


def _collect_keys(rows: list[dict[str, Any]]) -> list[str]:
    first_has_all = len(rows[0]) == len(set().union(*rows))
    return list(rows[0] if first_has_all else dict.fromkeys(itertools.chain.from_iterable(rows)))


def _check_key_count(key_count: int, values: list[Any], count_keys: Callable[[Any], int]) -> None:
    """Raise if there are far more distinct keys than any one of `values` has."""
    if key_count <= _MAX_SPARSE_KEYS:
        return
    max_key_count = max(map(count_keys, values))
    if key_count > max_key_count + _MAX_SPARSE_KEYS:
        raise _SparseKeysError(
            f"the dicts have {key_count} distinct keys, but at most {max_key_count} each; "
            f"Parquet stores a column for each key, and at most {_MAX_SPARSE_KEYS} more are "
            "inferred; declare the columns with schema=, with a pyarrow.map_ for such dicts"
        )


def _count_fields(data_type: Any) -> int:
    """Return the number of struct fields at any depth."""
    children = [data_type.field(index).type for index in range(data_type.num_fields)]
    own_count = len(children) if import_arrow().types.is_struct(data_type) else 0
    return own_count + sum(map(_count_fields, children))


def _count_keys(value: Any) -> int:
    """Return the number of dict keys at any depth."""
    if isinstance(value, dict):
        return len(value) + sum(map(_count_keys, value.values()))
    return sum(map(_count_keys, value)) if isinstance(value, list | tuple) else 0


def _get_column_values(name: str, rows: list[dict[str, Any]]) -> list[Any]:
    return list(map(dict.get, rows, itertools.repeat(name)))


def _build_column(values: list[Any], field: Any, widen: bool, row_offset: int) -> Any:
    try:
        return build_exact_array(values, field, widen)
    except _SparseKeysError as error:
        raise ValueError(f"column {field.name!r}: {error}") from None
    except ValueError as error:
        last_error = error
    # Bisect for the shortest failing prefix, whose last row is the one to report.
    valid_count = 0
    invalid_count = len(values)
    while invalid_count - valid_count > 1:
        middle = (valid_count + invalid_count) // 2
        try:
            build_exact_array(values[:middle], field, widen)
            valid_count = middle
        except ValueError as error:
            invalid_count = middle
            last_error = error
    raise ValueError(
        f"row {row_offset + invalid_count}, column {field.name!r}: cannot store "
        f"{values[invalid_count - 1]!r:.100} "
        f"exactly: {last_error}; convert the value, or pass a schema= that holds it"
    )


def build_exact_array(values: list[Any], field: Any, widen: bool) -> Any:
    """Return the array of `field` that holds exactly `values`, or raise `ValueError`."""
    pa = import_arrow()
    data_type = field.type
    try:
        is_exact = _has_exact_types(values, data_type)
        if widen and not is_exact:
            data_type = widen_type(data_type, _infer_type(values))
            if data_type != field.type:
                _check_key_count(_count_fields(data_type), values, _count_keys)
            is_exact = _has_exact_types(values, data_type)
        if is_encoded(field):
            values = [encode_value(value, field) for value in values]
        try:
            array = _build_array(values, data_type)
        except OverflowError:
            if not widen:
                raise
            data_type = widen_type(data_type, _infer_type(values, check_range=True))
            array = _build_array(values, data_type)
        if data_type != field.type and data_type.num_fields:
            check_schema_readable(pa.schema([field.with_type(data_type)]))
        stored = [] if is_exact else convert_field(array, field)[:]
        if is_encoded(field):
            stored = [encode_value(value, field) for value in stored]
    except _SparseKeysError:
        raise
    except (pa.ArrowException, ArithmeticError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"the column is {data_type!s:.200} ({error})") from None
    if array.null_count and not field.nullable:
        raise ValueError("the column is not nullable")
    for value, decoded in zip(values, stored, strict=False):
        if not _is_equal(value, decoded):
            raise ValueError(
                f"as {data_type}, {value!r:.100} would be read back as {decoded!r:.100}"
            )
    return array


def _build_array(values: list[Any], data_type: Any) -> Any:
    pa = import_arrow()
    if isinstance(data_type, pa.BaseExtensionType) and data_type.storage_type.num_fields:
        return data_type.wrap_array(_build_array(values, data_type.storage_type))
    if normalize_maps := create_map_normalizer(data_type):
        values = list(map(normalize_maps, values))
    if pa.types.is_timestamp(data_type) and np.datetime64 in map(type, values):
        # pyarrow accepts numpy times, which are UTC, only in the column's unit and without a zone.
        dtype = np.dtype(f"M8[{data_type.unit}]")
        values = [
            value.astype(dtype) if type(value) is np.datetime64 else value for value in values
        ]
        array = pa.array(values, pa.timestamp(data_type.unit), from_pandas=False).cast(data_type)
    else:
        array = pa.array(values, data_type, from_pandas=False)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _infer_type(values: list[Any], check_range: bool = False) -> Any:
    """Return a candidate type. Each Python type is inferred separately.

    pyarrow crashes on numpy times mixed with numbers. With `check_range`, which takes another pass
    over the values, integers beyond int64 are inferred as uint64.
    """
    pa = import_arrow()
    infer = functools.partial(_infer_type, check_range=check_range)
    data_types: list[Any] = []
    for value_type in dict.fromkeys(map(type, values)):
        typed_values: list[Any] = [value for value in values if type(value) is value_type]
        if value_type is dict:
            names = _collect_keys(typed_values)
            _check_key_count(len(names), typed_values, len)
            fields = [(name, infer(_get_column_values(name, typed_values))) for name in names]
            data_types.append(pa.struct(fields or [(EMPTY_STRUCT_FIELD, pa.null())]))
        elif issubclass(value_type, list | tuple | set):
            items = list(itertools.chain.from_iterable(typed_values))
            data_types.append(_infer_map(items, infer) or pa.list_(infer(items)))
        elif value_type is int and check_range and max(typed_values) >= 2**63:
            data_types.append(pa.uint64())
        elif value_type is np.ndarray:
            data_types += [
                pa.infer_type([array])
                for array in {array.dtype: array for array in typed_values}.values()
            ]
        else:
            data_types.append(pa.infer_type(typed_values))
    return functools.reduce(widen_type, data_types, pa.null())


def _infer_map(items: list[Any], infer: Callable[[list[Any]], Any]) -> Any:
    """Return the map type for pairs, or `None` if a list type can represent each pair."""
    if not (items and all(type(item) is tuple and len(item) == 2 for item in items)):
        return None
    keys, values = map(list, zip(*items, strict=True))
    if any(key is None for key in keys):
        return None
    key_type = infer(keys)
    value_type = infer(values)
    if widen_type(key_type, value_type).id == widen_type(value_type, key_type).id:
        return None
    return import_arrow().map_(key_type, value_type)


def _has_exact_types(values: list[Any], data_type: Any) -> bool:
    """Return whether the types alone prove that pyarrow stores `values` exactly or raises."""
    types = set(map(type, values))
    if _NONE_TYPE in types:
        types = types - {_NONE_TYPE}
        values = [value for value in values if value is not None]
    is_list = import_arrow().types.is_list(data_type) or import_arrow().types.is_fixed_size_list(
        data_type
    )
    if types == {list} and is_list:
        return _has_exact_types(list(itertools.chain.from_iterable(values)), data_type.value_type)
    if types == {np.ndarray} and is_list:
        return {array.dtype.type for array in values} <= _EXACT_TYPES.get(
            str(data_type.value_type), set()
        )
    if types == {dict} and import_arrow().types.is_struct(data_type):
        return set().union(*values) <= {field.name for field in data_type} and all(
            _has_exact_types(_get_column_values(field.name, values), field.type)
            for field in data_type
        )
    if types == {datetime.datetime} and str(data_type) in _EXACT_TIME_ZONES:
        zone = _EXACT_TIME_ZONES[str(data_type)]
        return all(value.tzinfo is zone for value in values)
    return types <= _EXACT_TYPES.get(str(data_type), set())


def _is_equal(value: Any, decoded: Any) -> bool:
    if isinstance(value, Mapping):
        if isinstance(decoded, list):
            return _is_equal(list(value.items()), decoded)
        return (
            isinstance(decoded, dict)
            and value.keys() <= decoded.keys()
            and all(_is_equal(value.get(key), part) for key, part in decoded.items())
        )
    if isinstance(value, np.ndarray) and (value.dtype.kind not in "mM" or np.ma.is_masked(value)):
        value = value.tolist()
    if isinstance(value, list | tuple | np.ndarray):
        is_sequence = isinstance(decoded, list | tuple)
        return (
            is_sequence
            and len(value) == len(decoded)
            and all(map(_is_equal, value, decoded, strict=True))
        )
    if isinstance(value, np.datetime64 | np.timedelta64):
        return decoded is None if np.isnat(value) else bool(value == type(value)(decoded))
    if isinstance(decoded, np.datetime64 | np.timedelta64):
        return bool(decoded == _to_numpy_time(value))
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool) != isinstance(decoded, bool):
        return False
    return bool(value == decoded or (value != value and decoded != decoded))


def _to_numpy_time(value: Any) -> Any:
    if hasattr(value, "to_numpy"):  # pandas keeps nanoseconds.
        return value.to_numpy()
    if isinstance(value, datetime.datetime):
        return np.datetime64((value - (value.utcoffset() or _ZERO_OFFSET)).replace(tzinfo=None))
    return np.timedelta64(value) if isinstance(value, datetime.timedelta) else None
