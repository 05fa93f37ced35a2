"""cloudpickle, extended for deferred annotations, lazy imports and modules in mid-import.

Importing this module imports cloudpickle.
"""

import contextlib
import functools
import pickle
import pkgutil
import sys
import threading
from annotationlib import Format, ForwardRef, get_annotations
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from aiopipe.core.introspection import get_referenced_names, resolve_imports
from aiopipe.elements.tensors import is_tensor
from aiopipe.execution.reseeding import get_generator_types, get_global_generator_path

_registry_lock = threading.RLock()


class FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._generator_types = get_generator_types()

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), self._generator_types):
            # `from random import random` must stay bound to the state that `random.seed` sets.
            path = get_global_generator_path(value)
            return (pkgutil.resolve_name, (path,)) if path else NotImplemented
        if package := _find_unfinished_import(value):
            return self._reduce_by_value(value, package)
        return self._reduce_value(value)

    def _reduce_by_value(self, value: Any, package: ModuleType) -> Any:
        """Pickling by name would wait for the import lock, and make a worker repeat the import."""
        if not isinstance(value, FunctionType | ModuleType | type):
            if isinstance(name := value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str):
                raise pickle.PicklingError(
                    f"{name} can be pickled only by name, but {package.__name__!r} is still being "
                    "imported; define it in another module, or iterate after the import"
                )
            return NotImplemented
        with _registry_lock, contextlib.ExitStack() as stack:
            if package.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(package)
                stack.callback(cloudpickle.unregister_pickle_by_value, package)
            if isinstance(value, ModuleType):
                return self.dispatch_table[ModuleType](value)
            return self._reduce_value(value)

    def _reduce_value(self, value: Any) -> Any:
        if type(value) is FunctionType:
            return self._reduce_function(value)
        if type(value) is ForwardRef:  # As in a dataclass's field. It holds its module's globals.
            create_reference = functools.partial(ForwardRef, module=value.__forward_module__)
            return create_reference, (value.__forward_arg__,)
        return super().reducer_override(value)

    def _reduce_function(self, fn: FunctionType) -> Any:
        try:
            reduced = super().reducer_override(fn)
        except Exception:  # Its annotations reference undefined names.
            fn = _copy_with_string_annotations(fn)
            reduced = super().reducer_override(fn)
        if reduced is not NotImplemented and resolve_imports(
            fn.__globals__, get_referenced_names(fn)
        ):
            return super().reducer_override(fn)
        return reduced


class Inspector(FunctionPickler):
    """Records what a value holds. It skips array data, and the objects that cannot be pickled."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.generators: list[Any] = []
        self.has_unfinished_import = False
        """Whether the value references a definition in a module that is still being imported."""

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
            return object, ()
        if _find_unfinished_import(value):
            self.has_unfinished_import = True
        try:
            reduced = super().reducer_override(value)
            is_builtin = (
                isinstance(value, type | FunctionType) or type(value) in self.dispatch_table
            )
            if reduced is NotImplemented and not is_builtin:
                reduced = value.__reduce_ex__(5)
        except Exception:
            return object, ()
        if isinstance(value, self._generator_types):
            self.generators.append(value)
        return reduced


def is_being_imported(module_name: str) -> bool:
    """Return whether the module's top-level code is running, as `importlib` records it."""
    try:  # `getattr` would load a lazy module.
        spec = object.__getattribute__(sys.modules[module_name], "__spec__")
    except KeyError, AttributeError:
        return False
    return getattr(spec, "_initializing", False) is True


def _find_unfinished_import(value: Any) -> ModuleType | None:
    """Return the module that defines `value`, or a package above it, if it is being imported."""
    if isinstance(value, ModuleType):
        name = value.__name__
    elif callable(value):
        name = getattr(value, "__module__", "")
    else:
        return None
    while isinstance(name, str) and name:
        if is_being_imported(name):
            return sys.modules[name]
        name = name.rpartition(".")[0]
    return None


def _copy_with_string_annotations(fn: FunctionType) -> FunctionType:
    function_copy = FunctionType(
        fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__
    )
    for name in "__module__", "__qualname__", "__doc__", "__kwdefaults__", "__dict__":
        setattr(function_copy, name, getattr(fn, name))
    function_copy.__annotations__ = get_annotations(fn, format=Format.STRING)
    return function_copy
