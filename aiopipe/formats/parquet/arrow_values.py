"""Conversion of Arrow arrays to Python values."""

import functools
from typing import Any

import numpy as np

from aiopipe.core.optional_imports import import_optional
from aiopipe.elements.lossless_cast import Array
from aiopipe.files.reader import Sliceable
from aiopipe.formats.columnar import ColumnarRows, ListColumn, create_number_column
from aiopipe.formats.parquet.extension_types import decode_values, is_encoded

EMPTY_STRUCT_FIELD = "__aiopipe_empty__"
"""Parquet has no struct without fields, so a column of empty dicts has this field of nulls."""


@functools.cache
def import_arrow(module: str = "pyarrow") -> Any:
    return import_optional(module, "parquet", "Parquet")


def convert_field(array: Any, field: Any) -> Sliceable:
    """Like `convert_to_python`, and also decodes the extension type that `field` declares."""
    values = convert_to_python(array)
    return decode_values(values[:], field) if is_encoded(field) else values


def is_number_type(data_type: Any) -> bool:
    """Return whether the values of `data_type` are read as `int`, `float` or `bool`."""
    types = import_arrow().types
    return bool(
        types.is_integer(data_type) or types.is_floating(data_type) or types.is_boolean(data_type)
    )


def convert_to_python(array: Any) -> Sliceable:
    """Like `to_pylist`, but faster, and independent of whether pandas is installed.

    Nanosecond times, which `datetime` cannot represent, become numpy scalars.
    """
    values: Sliceable
    types = import_arrow().types
    data_type = array.type
    if is_number_type(data_type) and not array.null_count:
        return create_number_column(_convert_to_numpy(array))
    if types.is_dictionary(data_type):
        return convert_to_python(array.dictionary_decode())
    if isinstance(data_type, import_arrow().BaseExtensionType) and _is_read_as_storage(data_type):
        return convert_to_python(array.storage)
    if types.is_struct(data_type) and data_type.names == [EMPTY_STRUCT_FIELD]:
        values = ColumnarRows([], [], len(array))
    elif types.is_struct(data_type):
        values = ColumnarRows(
            data_type.names,
            list(map(convert_field, array.flatten(), data_type, strict=True)),
            len(array),
        )
    elif types.is_list(data_type) or types.is_large_list(data_type) or types.is_map(data_type):
        offsets = array.offsets.to_numpy()
        flat_values = array.values[offsets[0] : offsets[-1]]
        if types.is_map(data_type):
            keys, map_values = map(
                convert_field, flat_values.flatten(), flat_values.type, strict=True
            )
            items: list[Any] = list(zip(keys[:], map_values[:], strict=True))
        else:
            items = convert_field(flat_values, data_type.value_field)[:]
        values = ListColumn(items, (offsets - offsets[0]).tolist())
    elif types.is_fixed_size_list(data_type):
        return convert_to_python(array.cast(import_arrow().large_list(data_type.value_field)))
    elif types.is_list_view(data_type) or types.is_large_list_view(data_type):
        offsets = array.value_lengths().fill_null(0).to_numpy().cumsum()
        values = ListColumn(
            convert_field(array.flatten(), data_type.value_field)[:], [0, *offsets.tolist()]
        )
    elif (types.is_timestamp(data_type) or types.is_duration(data_type)) and data_type.unit == "ns":
        values = list(array.to_numpy(zero_copy_only=False))
    elif types.is_time64(data_type):
        # The cast raises if it would truncate.
        return list(array.cast(import_arrow().time64("us")).to_pylist())
    else:
        return list(array.to_pylist())
    if not array.null_count:
        return values
    null_mask = array.is_null().to_pylist()
    return [None if is_null else value for is_null, value in zip(null_mask, values[:], strict=True)]


def _convert_to_numpy(array: Any) -> Array:
    """Convert numbers or booleans without nulls. `to_numpy` would spend 0.3 s importing pandas."""
    if not import_arrow().types.is_boolean(array.type):
        return np.from_dlpack(array)
    bits = np.unpackbits(np.frombuffer(array.buffers()[1] or b"", np.uint8), bitorder="little")
    return bits[array.offset : array.offset + len(array)].view(bool)


def _is_read_as_storage(extension_type: Any) -> bool:
    """Whether no scalar class defines the values of an extension type, as one does for UUIDs.

    Then the values do not depend on whether the library that registers the type is imported.
    """
    if isinstance(extension_type, import_arrow().ExtensionType):
        return extension_type.__arrow_ext_scalar_class__() is import_arrow().ExtensionScalar
    return bool(extension_type.storage_type.num_fields)
