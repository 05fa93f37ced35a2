"""Hashes objects by value through the pickle protocol, with the same result in every process.

The bytes of a pickle cannot be hashed: they depend on set order, on which equal strings are one
object, and on memory addresses. Caches store these digests, so the tags here are a stored format.
"""

import argparse
import contextvars
import copyreg
import dataclasses
import enum
import functools
import gc
import hashlib
import io
import itertools
import marshal
import operator
import os
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from aiopipe.elements.checksum import MARSHAL_VERSION
from aiopipe.elements.fingerprint import get_sample_indices
from aiopipe.elements.records import get_attributes, is_record
from aiopipe.elements.structure import FROZEN_DICT_TYPES, SCALAR_TYPES
from aiopipe.elements.tensors import get_tensor_buffer, is_tensor
from aiopipe.operators.cache.fingerprint.code_analysis import (
    get_module_path,
    get_package_name,
    is_library,
)

MAX_DEPTH = 1_000_000
"""A `__reduce__` that keeps returning new objects would otherwise never end."""
MAX_FULL_MEMMAP_BYTES = 1 << 30

_PICKLE_PROTOCOL = 4  # Protocol 5 returns out-of-band buffers.
_PLAIN_TYPES = SCALAR_TYPES | {list, tuple, dict}
_MAX_PLAIN_DEPTH = 8
_MAX_PLAIN_SIZE = 1 << 22
_CHUNK_LENGTH = 1024
_ARRAY_CHUNK_BYTES = 1 << 20
_MEMMAP_SAMPLE_COUNT = 256
_HUGGING_FACE_PROCESS_STATE = "_IterableDataset__hffs_cache"
"""A stream pickles its process's file system cache, whose keys depend on the process id."""
_MAPPING_TYPES = (dict, types.MappingProxyType, *FROZEN_DICT_TYPES)
_VIEW_TYPES: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_WRAPPER_TYPES = (Collection, argparse.Namespace, functools.partial)


class Role(enum.Enum):
    """How a node is hashed when one of its descendants cannot be pickled."""

    CONTAINER = enum.auto()
    """Hash the other children, and mark the parent as unpicklable too."""
    LIBRARY_OBJECT = enum.auto()
    """Hash only the type. The object is a client or similar, whose state differs by process."""
    PROJECT_OBJECT = enum.auto()
    """Hash the other children, so that a lock does not hide the settings next to it."""


@dataclasses.dataclass(slots=True)
class Node:
    """One object in the traversal. Its digest covers its `tag` and its children."""

    tag: str
    children: Iterable[Any] = ()
    role: Role = Role.CONTAINER
    is_ordered: bool = True
    is_unpicklable: bool = False


@dataclasses.dataclass(slots=True)
class _Frame:
    value: Any
    node: Node
    children: Iterator[Any]
    parts: list[bytes]


class ValueHasher:
    """Hashes each reachable object once. A subclass defines how code is hashed."""

    def __init__(self) -> None:
        # Each entry keeps its object alive, or the id could be reused.
        self._memo: dict[int, tuple[bytes, bool, Any]] = {}

    def expand_code(self, value: Any) -> Node | None:
        """Return the node of a function, class or module, or `None` for any other value."""
        raise NotImplementedError

    def is_library_class(self, cls: type) -> bool:
        return is_library_module(cls.__module__)

    def hash_value(self, value: Any, *, is_root: bool = False) -> bytes:
        """Return the digest of `value`. With `is_root` it is never hashed by its type alone."""
        stack = [_Frame(None, Node("value"), iter([value]), [])]
        depths: dict[int, int] = {}
        while True:
            frame = stack[-1]
            for child in frame.children:
                if type(child) in SCALAR_TYPES:
                    frame.parts.append(marshal.dumps(child, MARSHAL_VERSION))
                elif id(child) in self._memo:
                    self._add_child(frame, child)
                elif id(child) in depths:
                    frame.parts.append(b"^%d;" % (len(stack) - depths[id(child)]))
                else:
                    node = self._expand_value(child)
                    if is_root and len(stack) == 1:
                        node.role = Role.PROJECT_OBJECT
                    depths[id(child)] = len(stack)
                    stack.append(_Frame(child, node, iter(node.children), []))
                    break
            else:
                digest = _hash_frame(stack.pop())
                if not stack:
                    return digest
                del depths[id(frame.value)]
                self._memo[id(frame.value)] = (digest, frame.node.is_unpicklable, frame.value)
                self._add_child(stack[-1], frame.value)
            if len(stack) > MAX_DEPTH:
                raise RecursionError(
                    f"cannot fingerprint a {type(value).__name__} that nests deeper than "
                    f"{MAX_DEPTH:,} levels; pass version="
                )

    def _add_child(self, frame: _Frame, child: Any) -> None:
        digest, is_unpicklable, _ = self._memo[id(child)]
        frame.parts.append(b"#" + digest)
        if is_unpicklable and frame.node.role is not Role.PROJECT_OBJECT:
            frame.node.is_unpicklable = True

    def _expand_value(self, value: Any) -> Node:
        cls = type(value)
        if cls is list or cls is tuple:
            return Node("list" if cls is list else "tuple", _encode_items(value))
        if cls in _MAPPING_TYPES:
            mapping = dict(value)
            keys = _encode_items(list(mapping))
            return Node("dict", itertools.chain(keys, _encode_items(list(mapping.values()))))
        if cls is set or cls is frozenset:
            return _expand_set(value)
        if cls in _VIEW_TYPES:
            return Node("view", [list(value)])
        if cls is bytearray or cls is memoryview:
            return Node("buffer", [bytes(value)])
        if cls is np.ndarray or cls is np.memmap:
            return Node("array", _encode_array(value))
        if cls is contextvars.ContextVar:
            return _expand_context_variable(value)
        if value is os.environ:  # Most of it differs between shells; named variables count.
            return Node("environment")
        if issubclass(cls, io.IOBase) and (path := _get_input_path(value)):
            status = os.stat(path)
            return Node("file", [os.path.basename(path), status.st_size, status.st_mtime_ns])
        return self.expand_code(value) or self._expand_object(value)

    def _expand_object(self, value: Any) -> Node:
        cls = type(value)
        is_library_object = self.is_library_class(cls)
        try:
            children = _reduce_value(value)
        except Exception:  # `__reduce__` and `__getstate__` may raise anything.
            if is_library_object:
                return Node("unpicklable", [cls], is_unpicklable=True)
            children = [get_attributes(value)]
        if not is_library_object:
            role = Role.PROJECT_OBJECT
        elif (issubclass(cls, _WRAPPER_TYPES) and _is_stdlib_class(cls)) or is_record(cls):
            role = Role.CONTAINER
        else:
            role = Role.LIBRARY_OBJECT
        return Node("object", [cls, *children], role)


def _hash_frame(frame: _Frame) -> bytes:
    node = frame.node
    parts = frame.parts if node.is_ordered else sorted(frame.parts)
    if node.is_unpicklable and node.role is Role.LIBRARY_OBJECT:
        parts = parts[:1]  # The first child of an object is its type.
    return hashlib.sha256(b"".join([node.tag.encode(), b":", *parts])).digest()


def is_library_module(module_name: str) -> bool:
    return is_library(module_name, get_module_path(sys.modules.get(module_name)))


def _is_stdlib_class(cls: type) -> bool:
    return get_package_name(cls.__module__) in sys.stdlib_module_names


def _get_input_path(file: Any) -> str | None:
    """Return the path of a regular file that was opened only for reading."""
    try:
        raw = getattr(file, "buffer", file)
        path = os.fsdecode(raw.name)
        return path if raw.mode == "rb" and os.path.isfile(path) else None
    except AttributeError, TypeError, ValueError:  # It has no name, or is detached.
        return None


def _reduce_value(value: Any) -> list[Any]:
    """Return the values from which pickle would rebuild `value`."""
    if is_tensor(value):  # Its pickle contains the address of its storage.
        return [str(value.dtype), tuple(value.shape), _encode_tensor(value), vars(value)]
    if isinstance(value, set | frozenset):  # Its pickle lists the items in hash order.
        return [set(value), get_attributes(value)]
    reducer: Any = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(reduced, str):  # A global, such as a function under `functools.cache`.
        return [reduced, getattr(value, "__wrapped__", None)]
    padded: list[Any] = [*reduced, None, None, None]
    constructor, arguments, state, items, pairs = padded[:5]
    if type(state) is dict and _HUGGING_FACE_PROCESS_STATE in state:
        state = state | {_HUGGING_FACE_PROCESS_STATE: None}
    return [constructor, *arguments, state, items and list(items), pairs and list(pairs)]


def _encode_items(items: list[Any] | tuple[Any, ...]) -> Iterator[Any]:
    """Yield the children of a sequence, with each chunk of plain data as one digest."""
    yield len(items)
    for start in range(0, len(items), _CHUNK_LENGTH):
        chunk = items[start : start + _CHUNK_LENGTH]
        is_plain = _is_plain(chunk)
        yield is_plain
        if is_plain:
            yield hashlib.sha256(marshal.dumps(chunk, MARSHAL_VERSION)).digest()
        else:
            yield from chunk


def _is_plain(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether `items` holds only a bounded amount of scalars, lists, tuples and dicts."""
    for _ in range(_MAX_PLAIN_DEPTH):
        item_types = set(map(type, items))
        if item_types <= SCALAR_TYPES:
            return True
        if (
            not item_types <= _PLAIN_TYPES
            or sum(map(operator.length_hint, items)) > _MAX_PLAIN_SIZE
        ):
            return False
        items = gc.get_referents(*items)  # The next level of nesting, without a Python loop.
    return False


def _expand_context_variable(variable: contextvars.ContextVar[Any]) -> Node:
    try:
        current = [variable.get()]
    except LookupError:
        current = []
    return Node("context variable", current, is_unpicklable=True)


def _expand_set(value: set[Any] | frozenset[Any]) -> Node:
    item_types = set(map(type, value))
    if item_types in ({str}, {int}, {bytes}):
        return Node("sorted set", _encode_items(sorted(value)))
    # The digest of an object in a cycle depends on where the traversal enters the cycle.
    return Node("set", sorted(value, key=_get_sort_key), is_ordered=False)


def _get_sort_key(value: Any) -> str:
    if type(value) in SCALAR_TYPES:
        return ""
    if isinstance(value, tuple):
        fields = list(value)
    elif isinstance(value, type | types.FunctionType):
        fields = [value.__qualname__]
    else:
        fields = list(getattr(value, "__dict__", {}).values())
    return ascii([type(value).__name__, *(item for item in fields if type(item) in SCALAR_TYPES)])


def _encode_array(array: np.ndarray[Any, Any]) -> list[Any]:
    if array.dtype.hasobject:
        return [str(array.dtype), array.shape, array.ravel().tolist()]
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    length = max(1, _ARRAY_CHUNK_BYTES // max(1, array.itemsize))
    starts: Iterable[int] = range(0, array.size, length)
    if isinstance(array, np.memmap) and array.nbytes > MAX_FULL_MEMMAP_BYTES:
        starts = get_sample_indices(array.size - length + 1, _MEMMAP_SAMPLE_COUNT)
    digest = xxhash.xxh3_128()  # SHA-256 would take as long as reading the cache.
    for start in starts:
        digest.update(flat[start : start + length].tobytes())
    return [_format_dtype(array.dtype), str(array.shape), digest.digest()]


@functools.lru_cache(maxsize=256)
def _format_dtype(dtype: np.dtype[Any]) -> str:
    return str(dtype)  # numpy formats it in Python, which costs more than hashing a small array.


def _encode_tensor(tensor: Any) -> list[Any]:
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout is not torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return [entries.indices(), entries.values()]
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    return _encode_array(get_tensor_buffer(tensor)) if tensor.numel() else []
