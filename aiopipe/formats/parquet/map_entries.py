"""The entries of Arrow maps, in the one form that pyarrow converts safely.

`pyarrow.array` rejects an entry that is a list, and aborts the process on one that is `None`.
"""

from collections.abc import Callable
from typing import Any

from aiopipe.formats.parquet.arrow_values import import_arrow

type Normalizer = Callable[[Any], Any]


def create_map_normalizer(data_type: Any) -> Normalizer | None:
    """Return a function that converts each map in a value of `data_type` to a list of tuples.

    It raises `ValueError` for an invalid entry. The result is `None` if `data_type` has no map.
    """
    types = import_arrow().types
    if types.is_map(data_type):
        normalize_key = create_map_normalizer(data_type.key_type)
        normalize_item = create_map_normalizer(data_type.item_type)
        return lambda value: _normalize_map(value, normalize_key, normalize_item)
    fields = map(data_type.field, range(data_type.num_fields))
    normalizers = {field.name: create_map_normalizer(field.type) for field in fields}
    if not any(normalizers.values()):
        return None
    if types.is_struct(data_type):
        return lambda value: _normalize_struct(value, normalizers)
    (normalize_element,) = filter(None, normalizers.values())
    return lambda value: None if value is None else list(map(normalize_element, value))


def _normalize_map(
    value: Any, normalize_key: Normalizer | None, normalize_item: Normalizer | None
) -> list[tuple[Any, Any]] | None:
    if value is None:
        return None
    entries = []
    for entry in value.items() if isinstance(value, dict) else value:
        if not isinstance(entry, list | tuple) or len(entry) != 2 or entry[0] is None:
            raise ValueError(f"expected a (key, value) pair with a key, got {entry!r:.100}")
        key = normalize_key(entry[0]) if normalize_key else entry[0]
        item = normalize_item(entry[1]) if normalize_item else entry[1]
        entries.append((key, item))
    return entries


def _normalize_struct(value: Any, normalizers: dict[str, Normalizer | None]) -> Any:
    if value is None:
        return None
    if not isinstance(value, dict):
        raise ValueError(f"expected a dict, got {value!r:.100}")
    return {
        name: normalize(value.get(name)) if normalize else value.get(name)
        for name, normalize in normalizers.items()
    }
