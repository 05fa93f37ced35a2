"""Pickling of pipelines for other processes: lambdas by value, and memory maps by file name."""

import contextlib
import functools
import io
import mmap
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiopipe.core.plan import Plan, iter_plans
from aiopipe.elements import registry

_script_classes: dict[str, type] = {}
"""Unpickled copies of another process's `__main__` classes, by their qualified names."""


def dumps(value: Any, script_classes: dict[str, type] | None = None) -> bytes:
    """Pickle `value`, and add each `__main__` class that it references to `script_classes`."""
    with io.BytesIO() as file:
        pickler = _get_pickler_class()(file)
        pickler.script_classes = {} if script_classes is None else script_classes
        pickler.dump(value)
        return file.getvalue()


def dump_plan(plan: Plan) -> bytes:
    """Pickle `plan` with its inputs first, so that a deep pipeline causes no deep recursion."""
    plans = list(iter_plans(plan))[::-1]
    classes: dict[str, type] = {}  # `dumps` fills it before it pickles this last item.
    return dumps((plans, list(_dump_registrations()), classes), classes)


def load_plan(pickled: bytes) -> Plan:
    plans, registrations, classes = pickle.loads(pickled)
    _script_classes.update(classes)
    for registration in registrations:
        # Saving an instance reports the missing registration.
        with contextlib.suppress(Exception):
            cls, encoding = pickle.loads(registration)
            if cls not in registry.encodings_by_class:
                registry.encodings_by_class[cls] = encoding
                registry.encodings_by_name[encoding.name] = encoding
    return plans[-1]  # type: ignore[no-any-return]


def adopt_script_classes() -> None:
    """Add the copied classes to `__main__`, so that plain pickle can find them by name."""
    for name, cls in _script_classes.items():
        *parent_names, class_name = name.split(".")
        with contextlib.suppress(AttributeError):  # It is local to a function.
            setattr(
                functools.reduce(getattr, parent_names, sys.modules["__main__"]), class_name, cls
            )
            cls.__qualname__ = name


def _dump_registrations() -> Iterator[bytes]:
    """Yield the pickled registrations, since `__main__` classes arrive as unregistered copies."""
    for cls, encoding in list(registry.encodings_by_class.items()):
        if not cls.__module__.startswith("aiopipe."):
            with contextlib.suppress(Exception):
                yield dumps((cls, encoding))


@functools.cache
def _get_pickler_class() -> Any:
    from aiopipe.execution import pickler

    class PlanPickler(pickler.FunctionPickler):
        script_classes: dict[str, type]

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type) and value.__module__ == "__main__":
                self.script_classes[value.__qualname__] = value
            return _reduce_memmap(value) or super().reducer_override(value)

    return PlanPickler


def _reduce_memmap(array: Any) -> Any:
    """Reduce a view of a shared memory map. In mode "c" the file may lack in-memory changes."""
    base_array = array
    while isinstance(base_array, np.ndarray) and not isinstance(base_array.base, mmap.mmap):
        base_array = base_array.base
    if not isinstance(base_array, np.memmap) or base_array.mode == "c" or not base_array.filename:
        return None
    offset = base_array.offset + array.ctypes.data - base_array.ctypes.data
    return _reopen_memmap, (
        str(base_array.filename),
        array.shape,
        array.dtype,
        offset,
        array.strides,
    )


def _reopen_memmap(path: str, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return np.ndarray.__new__(np.memmap, shape, dtype, np.memmap(path, mode="r"), offset, strides)
