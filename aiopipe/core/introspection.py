"""Introspection of user callables."""

import contextlib
import functools
import importlib
import inspect
import sys
import types
from annotationlib import Format
from collections.abc import Callable, Iterator
from typing import Any, cast

from aiopipe.core import validators

_LAZY_IMPORT = getattr(types, "LazyImportType", None)  # From Python 3.15.


class Stateful(functools.partial[Any]):
    """A function that `stateful` has marked."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        # An instance attribute stops an outer `partial` from flattening this one.
        self.is_marked = True


def stateful[F: Callable[..., Any]](fn: F) -> F:
    """Mark a function that keeps state of its own, such as a counter or a random generator.

    A checkpoint cannot hold that state, so `checkpoint()` raises `ExternalStateError`. The function
    is called for every element, even one that a later `skip` drops. `scan` carries state that can
    be saved.

    Args:
        fn: The function to mark.

    Returns:
        A callable that behaves like `fn`.

    Raises:
        TypeError: `fn` is not callable.

    >>> ap.range(3).map(ap.stateful(print)).check_external_state()
    Traceback (most recent call last):
    aiopipe.errors.ExternalStateError: map(print) cannot be saved: its function is marked stateful
    """
    return cast(F, Stateful(validators.function("stateful: fn", fn)))


def is_stateful(fn: object) -> bool:
    if isinstance(fn, types.MethodType):
        return is_stateful(fn.__func__)
    return isinstance(fn, Stateful) or (isinstance(fn, functools.partial) and is_stateful(fn.func))


def is_async(fn: Callable[..., Any]) -> bool:
    """Return whether calling `fn` is known to return a coroutine without running its body."""
    if isinstance(fn, functools.partial):
        return is_async(fn.func)
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def is_sync(fn: Callable[..., Any]) -> bool:
    """Return whether `fn` is a class or is declared with `declare_sync` to return no awaitable."""
    if isinstance(fn, type):
        return not hasattr(fn, "__await__")
    return getattr(fn, "__aiopipe_sync__", False) is True


def accepts_arg_count(fn: Callable[..., Any], count: int) -> bool:
    """Return whether `fn` accepts `count` positional arguments, without evaluating annotations."""
    try:
        inspect.signature(fn, annotation_format=Format.FORWARDREF).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def get_function_name(fn: object) -> str:
    if isinstance(fn, types.MethodType) and isinstance(fn.__func__, functools.partial):
        fn = fn.__func__
    if isinstance(fn, functools.partial):
        return get_function_name(fn.func)
    return str(getattr(fn, "__name__", type(fn).__name__))


def get_referenced_names(fn: Any) -> frozenset[str]:
    """Return the global and attribute names that the code of `fn` references."""
    codes = iter_nested_code(fn.__code__) if hasattr(fn, "__code__") else ()
    return frozenset(name for code in codes for name in code.co_names)


def iter_nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from iter_nested_code(constant)


def resolve_imports(namespace: dict[str, Any], names: frozenset[str]) -> bool:
    """Resolve the lazy imports among `names`, and return whether there were any."""
    lazy_names = [name for name in names if type(namespace.get(name)) is _LAZY_IMPORT]
    for name in lazy_names:
        # The error is raised again when the code uses the import.
        with contextlib.suppress(Exception):
            namespace[name] = namespace[name].resolve()
    # After `lazy import a.b`, `b` stays pending even after `a` is imported.
    pending = tuple(getattr(sys, "lazy_modules", ()))
    submodules = [name for name in pending if "." in name and names.issuperset(name.split("."))]
    for name in submodules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    return bool(lazy_names or submodules)
