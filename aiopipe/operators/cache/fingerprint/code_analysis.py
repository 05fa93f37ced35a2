"""Reads a function's bytecode to list its instructions and the variables that it names."""

import contextlib
import dis
import functools
import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from aiopipe.core.introspection import get_referenced_names, iter_nested_code, resolve_imports

_INSTALL_DIRECTORY = re.compile(r"[/\\](site|dist)-packages[/\\]")
_LOAD_GLOBAL_OPNAMES = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_ENVIRONMENT_NAMES = frozenset({"environ", "getenv"})
_STDLIB_DIRECTORY = os.path.dirname(os.__file__)


def get_package_name(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_library(module_name: object, path: object) -> bool:
    """Whether the module at `path` belongs to Python, to aiopipe or to an installed package."""
    return _is_library(str(module_name), str(path))


@functools.cache
def _is_library(module_name: str, path: str) -> bool:
    package_name = get_package_name(module_name)
    if package_name == "aiopipe" or _INSTALL_DIRECTORY.search(path):
        return True
    # A project may have a module of its own with a standard name, such as `token`.
    is_project_file = path.endswith(".py") and not path.startswith(_STDLIB_DIRECTORY)
    return package_name in sys.stdlib_module_names and not is_project_file


@functools.cache
def hash_installed_source(module_name: str) -> bytes:
    """Return the digest of an installed module's source file, or `b""` for any other module."""
    path = str(getattr(sys.modules.get(module_name), "__file__", ""))
    if path.endswith(".py") and _INSTALL_DIRECTORY.search(path):
        with contextlib.suppress(OSError):
            return hashlib.sha256(Path(path).read_bytes()).digest()
    return b""


def describe_code(code: CodeType) -> list[Any]:
    """Return what decides the behavior of `code`, without its file name and line numbers."""
    instructions: list[Any] = []
    for instruction in _get_instructions(code):
        if instruction.opname == "STORE_NAME" and instruction.argval == "__firstlineno__":
            instructions.pop()  # A class body stores its line number.
        elif instruction.opcode in dis.hasconst:
            instructions.append((instruction.opname, instruction.argval))
        else:
            instructions.append((instruction.opname, instruction.arg))
    argument_counts = [code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount]
    names = [code.co_names, code.co_varnames, code.co_freevars]
    return [instructions, argument_counts, names, code.co_flags, code.co_exceptiontable]


def _get_instructions(code: CodeType) -> list[dis.Instruction]:
    return [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]


def get_closure_variables(fn: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is still empty.
            variables[name] = cell.cell_contents
    return variables


def get_default_arguments(fn: FunctionType) -> dict[str, Any]:
    names = fn.__code__.co_varnames[: fn.__code__.co_argcount]
    positional = zip(reversed(names), reversed(fn.__defaults__ or ()), strict=False)
    return dict(positional) | (fn.__kwdefaults__ or {})


def find_global_variables(fn: FunctionType) -> dict[str, Any]:
    """Return the globals that `fn` reads or imports. A module's attribute is `module.name`."""
    resolve_imports(fn.__globals__, get_referenced_names(fn))
    variables: dict[str, Any] = {}
    for code in iter_nested_code(fn.__code__):
        instructions = _get_instructions(code)
        for index, instruction in enumerate(instructions):
            if instruction.opname in _LOAD_GLOBAL_OPNAMES and instruction.argval in fn.__globals__:
                name, value = _follow_module_attributes(fn, instructions, index)
                variables[name] = value
            elif instruction.opname == "IMPORT_NAME":
                level, imported_names = (item.argval for item in instructions[index - 2 : index])
                with contextlib.suppress(Exception):  # The function reports it when it runs.
                    module_name = "." * level + instruction.argval
                    variables.update(_import_variables(fn, module_name, imported_names))
    return variables


def _follow_module_attributes(
    fn: FunctionType, instructions: list[dis.Instruction], index: int
) -> tuple[str, Any]:
    name = instructions[index].argval
    value = fn.__globals__[name]
    while isinstance(value, ModuleType) and instructions[index + 1].opname == "LOAD_ATTR":
        index += 1
        name = f"{name}.{instructions[index].argval}"
        try:
            value = getattr(value, instructions[index].argval)
        except Exception:  # A module's `__getattr__` may raise anything.
            value = None
    return name, value


def _import_variables(
    fn: FunctionType, module_name: str, imported_names: object
) -> Iterator[tuple[str, Any]]:
    """Yield what an import statement in `fn` binds. A library is not imported for this."""
    module_name = importlib.util.resolve_name(module_name, fn.__globals__.get("__package__"))
    package_name = get_package_name(module_name)
    path: object
    if package_name not in sys.modules:
        spec = importlib.util.find_spec(package_name)
        path = spec and (spec.origin or spec.submodule_search_locations)
    else:
        path = get_module_path(sys.modules[package_name])
    if is_library(package_name, path):
        return
    if isinstance(imported_names, tuple):
        module = importlib.__import__(module_name, fromlist=imported_names)
        for name in imported_names:
            yield f"{module_name}.{name}", getattr(module, name)
    else:
        yield module_name, importlib.import_module(module_name)


def get_module_path(module: object) -> object:
    """Return a module's file, or the directories of a namespace package."""
    namespace = getattr(module, "__dict__", {})
    return namespace.get("__file__") or namespace.get("__path__")


def find_environment_variables(fn: FunctionType, variables: dict[str, Any]) -> dict[str, str]:
    """Return the environment variables whose names are among the constants or `variables`."""
    if _ENVIRONMENT_NAMES.isdisjoint(get_referenced_names(fn)):
        return {}
    constants = [constant for code in iter_nested_code(fn.__code__) for constant in code.co_consts]
    names = {value for value in (*constants, *variables.values()) if type(value) is str}
    return {name: os.environ[name] for name in sorted(names.intersection(os.environ))}
