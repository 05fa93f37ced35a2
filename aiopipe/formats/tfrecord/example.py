"""Conversion between `tf.train.Example` and dicts, without TensorFlow."""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from aiopipe.core.optional_imports import import_optional
from aiopipe.elements.failure import Failure
from aiopipe.elements.spec import Spec
from aiopipe.errors import SpecError
from aiopipe.files.reader import Sliceable
from aiopipe.formats.columnar import ColumnarRows, ListColumn
from aiopipe.formats.tfrecord.example_columns import FeatureColumn, parse_feature_columns

_INT64 = np.dtype(np.int64)
_FLOAT32 = np.dtype(np.float32)
_MAX_SHORT_LIST = 48
_FEATURE_KINDS: dict[Any, str] = {
    np.dtype(bytes): "bytes_list",
    np.dtype(str): "bytes_list",
    _FLOAT32: "float_list",
    _INT64: "int64_list",
}


@functools.cache
def get_example_class() -> Any:
    """Return the message class. A private descriptor pool avoids conflicts with TensorFlow."""
    descriptors, pools, factory = (
        import_optional(f"google.protobuf.{module}", "tfrecord", "tf.train.Example")
        for module in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )

    def create_field(name: str, number: int, kind: str, **options: Any) -> dict[str, Any]:
        type_option = {"type": kind} if kind.startswith("TYPE_") else {"type_name": kind}
        return {"name": name, "number": number, **type_option, **options}

    def create_repeated_field(name: str, kind: str) -> list[dict[str, Any]]:
        return [create_field(name, 1, kind, label="LABEL_REPEATED")]

    list_types = {
        "bytes_list": "TYPE_BYTES",
        "float_list": "TYPE_FLOAT",
        "int64_list": "TYPE_INT64",
    }
    entry = {
        "name": "FeatureEntry",
        "field": [create_field("key", 1, "TYPE_STRING"), create_field("value", 2, ".Feature")],
        "options": {"map_entry": True},
    }
    choices = [
        create_field(name, i, f".{name}", oneof_index=0) for i, name in enumerate(list_types, 1)
    ]
    messages = [
        *(
            {"name": name, "field": create_repeated_field("value", kind)}
            for name, kind in list_types.items()
        ),
        {"name": "Feature", "field": choices, "oneof_decl": [{"name": "kind"}]},
        {
            "name": "Features",
            "field": create_repeated_field("feature", "FeatureEntry"),
            "nested_type": [entry],
        },
        # Field 2 belongs to SequenceExample, and would otherwise be dropped silently.
        {
            "name": "Example",
            "field": [
                create_field("features", 1, ".Features"),
                create_field("feature_lists", 2, "TYPE_BYTES"),
            ],
        },
    ]
    pool = pools.DescriptorPool()
    pool.Add(descriptors.FileDescriptorProto(name="e", syntax="proto3", message_type=messages))
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def parse_examples(records: list[Any], specs: dict[str, Spec] | None) -> Sliceable:
    """Return a dict or a `Failure` for each record. An existing `Failure` is unchanged."""
    get_example_class()
    if Failure not in map(type, records) and (columns := parse_feature_columns(records)):
        with contextlib.suppress(SpecError, KeyError):
            names = list(specs or columns)
            feature_columns = [
                _split_column(name, columns[name], specs[name] if specs else None) for name in names
            ]
            return ColumnarRows(names, feature_columns, len(records))
    return [
        record if type(record) is Failure else _parse_or_fail(record, specs) for record in records
    ]


def _split_column(name: str, column: FeatureColumn, spec: Spec | None) -> Sliceable:
    """Return a feature's value per record. Arrays are copied, as a view would retain the block."""
    values, counts = column
    if spec and spec.shape == () and (counts == 1).all():
        return list(_apply_spec(name, values, Spec(spec.dtype, (None,))))
    has_equal_counts = (counts == counts[0]).all()
    parts: Sliceable = ListColumn(values, [0, *counts.cumsum().tolist()])
    if not isinstance(values, list):
        views = values.reshape(len(counts), counts[0]) if has_equal_counts else parts[:]
        parts = list(map(np.ndarray.copy, views))
    if spec is None:
        return parts
    (first,) = parts[:1]
    if (has_equal_counts or spec.shape in (None, (None,))) and _apply_spec(
        name, first, spec
    ) is first:
        return parts
    return [_apply_spec(name, part, spec) for part in parts[:]]


def _parse_or_fail(record: bytes, specs: dict[str, Spec] | None) -> Any:
    try:
        features = parse_example(record)
        if specs is None:
            return features
        return {name: _apply_spec(name, features.get(name), spec) for name, spec in specs.items()}
    except ValueError as error:
        return Failure(error.with_traceback(None))


def parse_example(record: bytes) -> dict[str, Any]:
    """Return the features sorted by name: int64 arrays, float32 arrays and lists of bytes."""
    example = get_example_class()()
    try:
        example.ParseFromString(record)
    except Exception as error:  # The exception class depends on protobuf's backend.
        raise ValueError(f"the record is not a tf.train.Example: {error}") from None
    if example.feature_lists:
        raise ValueError("the record is a SequenceExample; read it as bytes, without example=")
    size = example.ByteSize()
    example.DiscardUnknownFields()
    if example.ByteSize() != size:
        raise ValueError("the record is not a tf.train.Example: it has fields of another message")
    features = example.features.feature
    return {name: _get_feature_values(features[name]) for name in sorted(features)}


def _get_feature_values(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind == "int64_list":
        return _copy_numbers(feature.int64_list.value, _INT64)
    if kind == "float_list":
        return _copy_numbers(feature.float_list.value, _FLOAT32)
    return feature.bytes_list.value[:] if kind else None


def _copy_numbers(numbers: Any, dtype: Any) -> Any:
    """Copy to an array. protobuf's `__array__` has a fixed cost that only long lists amortize."""
    return np.array(numbers if len(numbers) > _MAX_SHORT_LIST else numbers[:], dtype)


def check_feature_specs(name: str, value: Any) -> bool | dict[str, Spec]:
    """Validate the `example` parameter: a bool, or a dict of feature specs."""
    if isinstance(value, bool):
        return value
    if not (
        isinstance(value, Mapping)
        and value
        and all(isinstance(key, str) and isinstance(spec, Spec) for key, spec in value.items())
    ):
        raise TypeError(f"{name} must be True, False or a dict of Specs, got {value!r:.100}")
    for key, spec in value.items():
        shape = spec.shape or ()
        if spec.dtype not in _FEATURE_KINDS:
            raise ValueError(
                f"{name}[{key!r}] must have the dtype int64, float32, bytes or str, got {spec!r}"
            )
        if shape.count(None) > 1 or (spec.dtype.kind in "SU" and len(shape) > 1):
            raise ValueError(
                f"{name}[{key!r}] must have at most one unknown size, and for bytes or str "
                f"at most one axis, got {spec!r}"
            )
    return dict(value)


def _apply_spec(name: str, values: Any, spec: Any) -> Any:
    shape = (None,) if spec.shape is None else spec.shape
    expected_kind = _FEATURE_KINDS[spec.dtype]
    if values is None:
        if None not in shape:
            raise SpecError(f"feature {name!r}: expected {spec!r}, but the record has none")
        values = [] if expected_kind == "bytes_list" else np.empty(0, spec.dtype)
    kind = "bytes_list" if isinstance(values, list) else _FEATURE_KINDS[values.dtype]
    known_size = math.prod(size for size in shape if size is not None)
    inferred_size = len(values) // known_size if None in shape and known_size else 1
    if kind != expected_kind or len(values) != known_size * inferred_size:
        raise SpecError(f"feature {name!r}: expected {spec!r}, got {len(values)} in a {kind}")
    if expected_kind != "bytes_list":
        if len(shape) > 1:
            return values.reshape([inferred_size if size is None else size for size in shape])
    elif spec.dtype.kind == "U":
        try:
            values = [value.decode() for value in values]
        except UnicodeDecodeError:
            raise SpecError(f"feature {name!r} is not UTF-8; give it the dtype bytes") from None
    return values if shape else values[0]


def encode_example(row: Mapping[Any, Any], feature_kinds: dict[str, str]) -> bytes:
    """Serialize a dict as an Example. Equal dicts and `feature_kinds` give equal bytes.

    `feature_kinds` has the kind of each feature in earlier records, and gains those of `row`.
    TensorFlow cannot parse a file in which a feature has two kinds.
    """
    example = get_example_class()()
    new_kinds = {}
    for name, value in row.items():
        if not isinstance(name, str):
            raise TypeError(f"the name of a feature must be a string, got {name!r:.100}")
        feature = example.features.feature[name]
        if hasattr(value, "__array__") and not isinstance(value, str | bytes):
            kind, values = _encode_array(name, np.asanyarray(value))
        elif value is not None:
            kind, values = _encode_items(
                name, value if isinstance(value, list | tuple) else [value]
            )
        else:
            continue
        expected_kind = feature_kinds.get(name)
        if kind != expected_kind:
            if expected_kind:
                values = _convert_kind(name, values, kind, expected_kind)
                kind = expected_kind
            elif kind:
                new_kinds[name] = kind
        if kind:
            value_list = getattr(feature, kind)
            value_list.SetInParent()
            value_list.value.extend(values)
    if new_kinds:
        feature_kinds.update(new_kinds)
    serialized: bytes = example.SerializeToString(deterministic=True)
    return serialized


def _convert_kind(name: str, values: list[Any], kind: str | None, expected_kind: str) -> list[Any]:
    if not values or (kind, expected_kind) == ("int64_list", "float_list"):
        return [_check_float32(name, value) for value in values]
    raise TypeError(
        f"feature {name!r} must have one kind in all records: expected {expected_kind}, as in "
        f"earlier records, got {kind} {values!r:.100}; give its values one type with convert="
    )


def _encode_array(name: str, array: Any) -> tuple[str | None, list[Any]]:
    if array.dtype.kind not in "biufSUTO" or np.ma.is_masked(array):
        raise TypeError(
            f"feature {name!r} must be an unmasked array of real numbers, strings or bytes, "
            f"got {array!r:.100}"
        )
    kind, values = _encode_items(name, array.ravel().tolist())
    empty_kinds = {"f": "float_list", "O": None, **dict.fromkeys("biu", "int64_list")}
    return kind or empty_kinds.get(array.dtype.kind, "bytes_list"), values


def _encode_items(name: str, items: Any) -> tuple[str | None, list[Any]]:
    types = set(map(type, items))
    if not types:
        return None, []

    def all_are(*expected_types: type) -> bool:
        return all(issubclass(item_type, expected_types) for item_type in types)

    if all_are(str, bytes, bytearray):
        return "bytes_list", [
            item.encode() if isinstance(item, str) else bytes(item) for item in items
        ]
    if all_are(int, np.integer, np.bool_) and np.timedelta64 not in types:
        values = list(map(int, items))
        if min(values) < -(2**63) or max(values) >= 2**63:
            raise ValueError(f"feature {name!r}: {max(values, key=abs)} does not fit in int64")
        return "int64_list", values
    if all_are(int, float, np.integer, np.floating) and np.timedelta64 not in types:
        return "float_list", [_check_float32(name, item) for item in items]
    raise TypeError(
        f"feature {name!r} must be a number, string or bytes, or an array or flat list of one of "
        f"these, got {' and '.join(sorted(item_type.__name__ for item_type in types))}"
    )


_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _check_float32(name: str, number: Any) -> float:
    """Check that `number` fits float32. A float may be rounded, but an integer must be exact."""
    is_integer = isinstance(number, int | np.integer)
    number = int(number) if is_integer else float(number)
    if _FLOAT32_MAX < abs(number) < math.inf or (
        is_integer and float(np.float32(number)) != number
    ):
        raise ValueError(f"feature {name!r}: {number} does not fit in float32")
    return float(number)
