"""Fingerprints of functions by value, for stores that keep their results between runs.

A fingerprint covers the code, defaults, closures and named globals of a function, the same for each
function of the project that it reaches, and the whole state of the objects among them. Library code
counts by its name and source file. Only digests are kept, since a variable may hold a secret.
"""

import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from aiopipe.core.introspection import get_function_name, resolve_imports
from aiopipe.core.plan import walk_plan
from aiopipe.elements.nested import DatasetBase, WindowItems
from aiopipe.elements.padding import Padder
from aiopipe.elements.records import get_attributes, is_record
from aiopipe.elements.sequences import sequence_length
from aiopipe.elements.stacking import as_windows, stack
from aiopipe.operators.cache.fingerprint import code_analysis
from aiopipe.operators.cache.fingerprint.code_analysis import (
    get_module_path,
    get_package_name,
    is_library,
)
from aiopipe.operators.cache.fingerprint.value_hasher import (
    Node,
    Role,
    ValueHasher,
    is_library_module,
)

type FunctionFingerprint = dict[str, str]
"""A digest for each component. A key is `kind:name`, with a kind from `_COMPONENT_DESCRIPTIONS`."""

_COMPONENT_DESCRIPTIONS = {
    "python": "the Python version",
    "function": "the function",
    "code": "the code of {}",
    "variable": "the variable {}",
    "environment": "the environment variable {}",
}
_STORED_NAMES = (
    (stack, "stack"),
    (as_windows, "as_windows"),
    (sequence_length, "sequence_length"),
)
"""Caches store these literals, so they stay the same when a function is renamed."""
_PAD_PARAMETERS = ("length", "value", "multiple_of", "side", "truncate", "mask")
_METHOD_TYPES = (types.MethodType, types.BuiltinMethodType)
_DIGEST_LENGTH = 32


def fingerprint_function(fn: Any) -> FunctionFingerprint:
    """Return the fingerprint of `fn`. It reads every object that `fn` reaches, so it may block."""
    return _FunctionHasher().compute_fingerprint(fn)


def hash_data(value: Any) -> str:
    """Return a digest of all of `value`, in which classes and functions count by name."""
    return _DataHasher().hash_value(value, is_root=True).hex()[:_DIGEST_LENGTH]


def find_changed_component(
    current: FunctionFingerprint, stored: Sequence[FunctionFingerprint]
) -> str | None:
    """Describe the first component of `current` that matches none of the `stored` fingerprints."""
    for key in {**current, **stored[0]}:
        if all(fingerprint.get(key) != current.get(key) for fingerprint in stored):
            component, _, name = key.partition(":")
            return _COMPONENT_DESCRIPTIONS[component].format(name)
    return None


def get_builtin_name(fn: Any) -> str | None:
    """Return the stored name of one of aiopipe's own collate and length functions."""
    if isinstance(fn, Padder):
        values = ((name, getattr(fn, name)) for name in _PAD_PARAMETERS)
        arguments = (
            f"{name}={value!r}" for name, value in values if value != getattr(Padder, name)
        )
        return f"pad({', '.join(arguments)})"
    return next((name for builtin, name in _STORED_NAMES if fn is builtin), None)


class _DataHasher(ValueHasher):
    """Hashes functions, classes and modules by name."""

    def expand_code(self, value: Any) -> Node | None:
        cls = type(value)
        if issubclass(cls, type | types.FunctionType):
            return self._expand_definition(value)
        if issubclass(cls, types.ModuleType):
            return self._expand_module(value)
        if cls in _METHOD_TYPES:
            return _expand_method(value)
        if cls is types.CodeType:
            return Node("code", code_analysis.describe_code(value))
        if cls is staticmethod or cls is classmethod:
            return Node("method", [value.__func__])
        if cls is property:
            return Node("property", [value.fget, value.fset])
        if issubclass(cls, functools.partial):  # `stateful` returns a subclass.
            return Node("partial", [value.func, value.args, sorted(value.keywords.items())])
        if _is_aiopipe_definition(cls):
            return _expand_aiopipe_object(value)
        return None

    def _expand_definition(self, value: Any) -> Node:
        return Node("name", [get_builtin_name(value) or value.__qualname__])

    def _expand_module(self, module: types.ModuleType) -> Node:
        return Node("module", [module.__name__])


class _FunctionHasher(_DataHasher):
    """Hashes the project's functions, classes and modules by value."""

    def __init__(self) -> None:
        super().__init__()
        self._functions: list[types.FunctionType] = []
        self._root_module: str | None = None

    def compute_fingerprint(self, fn: Any) -> FunctionFingerprint:
        digests: dict[str, bytes] = {}
        for key, digest in self._hash_components(fn):
            # Several functions may have a variable of one name.
            digests[key] = hashlib.sha256(digests.get(key, b"") + digest).digest()
        if self._functions:  # Bytecode differs between Python versions.
            digests = {"python:": self.hash_value(sys.implementation.cache_tag)} | digests
        return {key: digest.hex()[:_DIGEST_LENGTH] for key, digest in digests.items()}

    def _hash_components(self, root: Any) -> Iterator[tuple[str, bytes]]:
        fn = root
        while isinstance(fn, functools.partial):
            fn = fn.func
        if isinstance(fn, types.FunctionType):
            package_name = get_package_name(fn.__module__)
            if package_name != "aiopipe" and package_name not in sys.stdlib_module_names:
                self._root_module = fn.__module__  # The project itself may be installed.
        else:
            owner = fn.__self__ if type(fn) in _METHOD_TYPES and not _is_global(fn) else fn
            yield "variable:self", self.hash_value(owner, is_root=True)
        if isinstance(root, functools.partial):
            for name, value in root.keywords.items():
                yield f"variable:{name}", self.hash_value(value)
        yield "function:", self.hash_value(root)
        for function in self._functions:  # Hashing a function appends those that it reaches.
            code = [function.__code__, function.__doc__]
            yield f"code:{function.__name__}", self.hash_value(code)
            variables = {
                **code_analysis.find_global_variables(function),
                **code_analysis.get_closure_variables(function),
                **code_analysis.get_default_arguments(function),
                **{f"{function.__name__}.{name}": item for name, item in vars(function).items()},
            }
            for name, value in variables.items():
                yield f"variable:{name}", self.hash_value(value)
            environment = code_analysis.find_environment_variables(function, variables)
            for name, value in environment.items():
                yield f"environment:{name}", self.hash_value(value)

    def _is_library(self, module_name: object, path: object) -> bool:
        return module_name != self._root_module and is_library(module_name, path)

    def is_library_class(self, cls: type) -> bool:
        return self._is_library(cls.__module__, get_module_path(sys.modules.get(cls.__module__)))

    def _expand_definition(self, value: Any) -> Node:
        if isinstance(value, type):
            return (
                _expand_reference(value) if self.is_library_class(value) else _expand_class(value)
            )
        # `functools.wraps` overwrites `__module__`, so only the globals identify the code's module.
        if not self._is_library(
            value.__globals__.get("__name__"), value.__globals__.get("__file__")
        ):
            self._functions.append(value)
            return Node("function", [len(self._functions), value.__name__])
        if _is_global(value) and self.is_library_class(value):
            return _expand_reference(value)
        # A library made it at run time, as a decorator does.
        closure = list(code_analysis.get_closure_variables(value).values())
        children = [value.__code__.co_qualname, closure, value.__defaults__, value.__kwdefaults__]
        return Node("closure", [*children, vars(value).get("__wrapped__")], Role.PROJECT_OBJECT)

    def _expand_module(self, module: types.ModuleType) -> Node:
        if self._is_library(module.__name__, get_module_path(module)):
            return super()._expand_module(module)
        resolve_imports(vars(module), frozenset(vars(module)))
        variables = [item for item in vars(module).items() if not item[0].startswith("__")]
        return Node("module", sorted(variables), Role.PROJECT_OBJECT)


def _is_aiopipe_definition(value: Any) -> bool:
    return get_package_name(value.__module__) == "aiopipe"


def _is_global(fn: Any) -> bool:
    """Whether a module exports `fn`, as `random` exports the methods of a hidden generator."""
    owner = getattr(fn, "__self__", None)
    if isinstance(owner, types.ModuleType):
        return True
    value = sys.modules.get(fn.__module__ if owner is None else type(owner).__module__)
    for name in (fn.__qualname__ if owner is None else get_function_name(fn)).split("."):
        value = getattr(value, name, None)
    return value is fn


def _expand_reference(value: Any) -> Node:
    if _is_aiopipe_definition(value):  # Public names are fixed, but module paths are not.
        return Node("aiopipe", [get_builtin_name(value) or value.__qualname__])
    source_digest = code_analysis.hash_installed_source(value.__module__)
    return Node("reference", [value.__module__, value.__qualname__, source_digest])


def _expand_method(method: Any) -> Node:
    owner = method.__self__
    if isinstance(owner, types.ModuleType | None):
        return Node("builtin", [method.__module__, method.__qualname__])
    is_shared = _is_global(method) and is_library_module(type(owner).__module__)
    function = getattr(method, "__func__", None) or method.__name__
    return Node("method", [function, type(owner) if is_shared else owner])


def _expand_class(cls: type) -> Node:
    members = [item for item in vars(cls).items() if _affects_behavior(*item)]
    # A docstring may be a prompt. The one that `dataclass` generates may contain addresses.
    is_generated = str(cls.__doc__).startswith(f"{cls.__name__}(")
    docstring = None if is_generated else cls.__doc__
    children = [cls.__name__, cls.__bases__, docstring, *sorted(members)]
    return Node("class", children, Role.PROJECT_OBJECT)


def _affects_behavior(name: str, member: Any) -> bool:
    """Dunder attributes other than methods are bookkeeping, with line numbers, ids and caches."""
    if not (name.startswith("__") and name.endswith("__")) or name == "__pydantic_fields__":
        return True
    if name == "__hash__" or name.startswith("__annotate"):  # attrs salts the hash per process.
        return False
    return isinstance(member, types.FunctionType | staticmethod | classmethod | functools.partial)


def _expand_aiopipe_object(value: Any) -> Node | None:
    """Return a node without the names of aiopipe's private classes and attributes."""
    if name := get_builtin_name(value):
        return Node("aiopipe", [name])
    if isinstance(value, WindowItems):
        return Node("window", [list(value)])
    if isinstance(value, DatasetBase):
        stages = []
        for prefix, plan in walk_plan(value._plan):
            defaults = {field.name: field.default for field in plan.fields}
            arguments = [
                (plan.stored_keys[name], argument)
                for name, argument in plan.get_arguments().items()
                if argument is not defaults[name]
            ]
            stages.append([prefix, sorted(arguments)])
        return Node("dataset", stages, Role.PROJECT_OBJECT)
    if isinstance(value, str):
        return Node("text", [str(value)])
    if isinstance(value, tuple | BaseException):
        return None
    if is_record(type(value)) or callable(value):
        return Node("aiopipe object", list(get_attributes(value).values()))
    return Node("aiopipe object")  # A rate limit or an iterator: its state decides no result.
