"""Buffered rows as tuples of their values, for rows whose dicts have the same keys throughout.

Copying a nested row creates containers that the garbage collector must traverse, and that must be
taken apart again for each column. Packing verifies the keys and collects the values in one pass,
with a function that is generated for the layout.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from aiopipe.formats.parquet.row_copy import OVERHEAD_BYTES, SMALL_TYPES, copy_row, copy_value

type Layout = dict[str, Layout] | list[Layout] | None
"""A dict with these keys, a list whose items have the one layout in it, or `None` for any value."""

_MAX_DEPTH = 8  # Deeper values are copied whole. Python compiles at most 20 nested blocks.
_MAX_KEY_COUNT = 256  # Bounds the size of the generated function.
_VALUE_BYTES = 40  # A reference and a small object.


@dataclass(frozen=True, slots=True)
class ListColumns:
    """A column of lists: their lengths, and the column of all their items."""

    lengths: list[int]
    items: Any


class RowPacker:
    """Encodes elements as records. A record is a dict, or a tuple that begins with its layout.

    The layout is that of the first row. Each part in which a later row differs becomes `None`.
    """

    def __init__(self) -> None:
        self._layout: Layout = None
        self.pack_row: Callable[[Any], tuple[Any, int]] = self._pack_first_row
        """Return the record of an element, and its approximate size in bytes."""

    def _pack_first_row(self, element: Any) -> tuple[Any, int]:
        row, size = copy_row(element)
        self._set_layout(_infer_layout(row, 0))
        return self.pack_row(row) if self._layout else (row, size)

    def _pack_other_row(self, element: Any) -> tuple[Any, int]:
        row, size = copy_row(element)
        self._set_layout(_generalize_layout(self._layout, element))
        return row, size

    def _set_layout(self, layout: Layout) -> None:
        self._layout = layout
        self.pack_row = _compile_packer(layout, self._pack_other_row) if layout else copy_row


def _infer_layout(value: Any, depth: int) -> Layout:
    if depth >= _MAX_DEPTH or type(value) not in (dict, list) or not value:
        return None
    if type(value) is list:
        item_layout = _infer_layout(value[0], depth + 1)
        item_layout = _generalize_for_items(item_layout, value)
        return [item_layout] if item_layout else None
    if len(value) > _MAX_KEY_COUNT or any(type(key) is not str for key in value):
        return None
    return {key: _infer_layout(item, depth + 1) for key, item in value.items()}


def _generalize_layout(layout: Any, value: Any) -> Layout:
    """Return the most specific generalization of `layout` that `value` has."""
    if layout is None or type(value) is not type(layout):
        return None
    if type(layout) is list:
        item_layout = _generalize_for_items(layout[0], value)
        return [item_layout] if item_layout else None
    if value.keys() != layout.keys():
        return None
    return {key: _generalize_layout(layout[key], value[key]) for key in layout}


def _generalize_for_items(layout: Layout, items: list[Any]) -> Layout:
    for item in items:
        layout = _generalize_layout(layout, item)
    return layout


def _compile_packer(layout: Layout, pack_other: Callable[[Any], Any]) -> Any:
    namespace = {
        "layout": layout,
        "pack_other": pack_other,
        "copy_value": copy_value,
        "SMALL_TYPES": SMALL_TYPES,
    }
    lines = ["def pack_row(row):", f"    size = {OVERHEAD_BYTES}"]
    variables = map("value_{}".format, itertools.count())

    def add_statements(layout: Layout, variable: str, indent: str) -> list[str]:
        """Add the code that packs `variable`, and return the variables of its packed values."""

        def add_lines(*statements: str) -> None:
            lines.extend(indent + statement for statement in statements)

        if layout is None:
            add_lines(
                f"if type({variable}) is str: size += len({variable})",
                f"elif type({variable}) not in SMALL_TYPES:",
                f"    {variable}, value_size = copy_value({variable})",
                "    size += value_size",
            )
            return [variable]
        if isinstance(layout, list):
            item = next(variables)
            add_lines(
                f"if type({variable}) is not list: return pack_other(row)",
                f"{variable}_items = []",
                f"for {item} in {variable}:",
            )
            item_values = add_statements(layout[0], item, indent + "    ")
            add_lines(
                f"    {variable}_items += ({', '.join(item_values)},)",
                f"{variable} = tuple({variable}_items)",
                f"size += {OVERHEAD_BYTES} + {_VALUE_BYTES} * len({variable})",
            )
            return [variable]
        fields = {key: next(variables) for key in layout}
        add_lines(
            f"if type({variable}) is not dict or len({variable}) != {len(layout)}:",
            "    return pack_other(row)",
            "try:",
            *(f"    {field} = {variable}[{key!r}]" for key, field in fields.items()),
            "except KeyError: return pack_other(row)",
        )
        return [name for key in layout for name in add_statements(layout[key], fields[key], indent)]

    values = add_statements(layout, "row", "    ")
    lines.append(f"    return (layout, {', '.join(values)}), size + {_VALUE_BYTES * len(values)}")
    exec(compile("\n".join(lines), "<aiopipe: pack_row>", "exec"), namespace)
    return namespace["pack_row"]


def unpack_columns(records: list[tuple[Any, ...]]) -> dict[str, Any]:
    """Return the records of one layout as a dict of lists, `ListColumns` and such dicts."""
    values = list(itertools.chain.from_iterable(records))
    width = len(records[0])
    columns = (values[index::width] for index in range(1, width))
    return _arrange_columns(records[0][0], columns)  # type: ignore[no-any-return]


def _arrange_columns(layout: Layout, columns: Iterator[list[Any]]) -> Any:
    if layout is None:
        return next(columns)
    if isinstance(layout, dict):
        return {key: _arrange_columns(part, columns) for key, part in layout.items()}
    packed_lists = next(columns)
    values = list(itertools.chain.from_iterable(packed_lists))
    width = _count_values(layout[0])
    item_columns = (values[index::width] for index in range(width))
    lengths = [len(packed_list) // width for packed_list in packed_lists]
    return ListColumns(lengths, _arrange_columns(layout[0], item_columns))


def _count_values(layout: Layout) -> int:
    return sum(map(_count_values, layout.values())) if isinstance(layout, dict) else 1
