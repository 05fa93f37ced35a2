"""The signature of a cached pipeline: its operators, functions and in-memory data.

A checkpoint lets a function's code change. A cache cannot, since it holds that code's results.
"""

import functools
from collections.abc import Collection, Iterator
from types import CellType, FunctionType
from typing import Any, TypedDict

import numpy as np

from aiopipe.checkpoint.blob import PipelineDescription, check_pipelines_match
from aiopipe.core.introspection import get_function_name
from aiopipe.core.plan import Plan, describe_plan, walk_plan
from aiopipe.elements.nested import WindowItems
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.errors import CheckpointError
from aiopipe.operators.cache.fingerprint.functions import (
    FunctionFingerprint,
    find_changed_component,
    fingerprint_function,
    get_builtin_name,
    hash_data,
)
from aiopipe.operators.cache.fingerprint.value_hasher import is_library_module
from aiopipe.sources.protocols import InMemorySource, IterableSource

ROOT_PREFIX = "Cache"


class Fingerprints(TypedDict):
    """The part of a signature that running the pipeline may change, by prefix and parameter."""

    functions: dict[str, dict[str, FunctionFingerprint]]
    data: dict[str, dict[str, str]]


def describe_pipeline(source: Plan, version: str | None) -> PipelineDescription:
    """Return the checkpoint's description, with the settings that only a cache compares."""
    pipeline = describe_plan(source, ROOT_PREFIX)
    for entry, (_, plan, is_versioned) in zip(
        pipeline, _walk_with_versions(source, version), strict=True
    ):
        identity = entry["identity"]
        del entry["label"]  # It names directories, which may move.
        identity.update(plan.get_cache_identity())
        identity.update(_get_function_names(plan, is_versioned))
    return pipeline


def compute_fingerprints(source: Plan, version: str | None) -> Fingerprints:
    """Fingerprint the data, and the functions that no `version` replaces. It may block."""
    fingerprints = Fingerprints(functions={}, data={})
    for prefix, plan, is_versioned in _walk_with_versions(source, version):
        functions = {} if is_versioned else _get_functions(plan)
        fingerprints["functions"][prefix] = {
            name: fingerprint_function(fn) for name, fn in functions.items()
        }
        fingerprints["data"][prefix] = {
            name: hash_data(value) for name, value in _get_data(plan).items()
        }
    return fingerprints


def hash_functions(source: Plan) -> str:
    """Return one digest of the pipeline's operators and functions."""
    functions = [_get_functions(plan).values() for _, plan, _ in _walk_with_versions(source, None)]
    fingerprints = [fingerprint_function(fn) for group in functions for fn in group]
    return hash_data([describe_pipeline(source, None), fingerprints])


def find_pipeline_difference(
    stored: PipelineDescription, current: PipelineDescription
) -> str | None:
    try:
        check_pipelines_match(stored, current)
    except CheckpointError as error:
        return str(error).removeprefix("the checkpoint ")
    return None


def find_fingerprint_difference(stored: list[Fingerprints], current: Fingerprints) -> str | None:
    """Describe the first part of `current` that matches none of the `stored` fingerprints."""
    for prefix, digests in current["data"].items():
        for name, digest in digests.items():
            if all(other["data"][prefix].get(name) != digest for other in stored):
                return f"does not match {prefix}: the data in {name} has changed"
    for prefix, functions in current["functions"].items():
        for name, fingerprint in functions.items():
            candidates = [other["functions"][prefix].get(name, {}) for other in stored]
            if component := find_changed_component(fingerprint, candidates):
                return (
                    f"does not match {prefix}: {component}, used by {name}, has changed "
                    "(with version=, a cache compares that string in place of its functions)"
                )
    return None


def _walk_with_versions(source: Plan, version: str | None) -> Iterator[tuple[str, Plan, bool]]:
    """Yield each plan with its prefix, and whether a downstream cache has a version."""
    versioned_prefixes = [] if version is None else [ROOT_PREFIX]
    for prefix, plan in walk_plan(source, ROOT_PREFIX):
        yield prefix, plan, any(prefix.startswith(f"{other}::") for other in versioned_prefixes)
        if "version" in plan.get_cache_identity():
            versioned_prefixes.append(prefix)


def _get_settings(plan: Plan) -> dict[str, Any]:
    """Return the arguments that are not tuning, and not scalars, by stored key."""
    tuning = {field.name for field in plan.fields if field.metadata.get("tuning")}
    arguments = plan.get_arguments().items()
    return {
        plan.stored_keys[name]: value
        for name, value in arguments
        if name not in tuning and type(value) not in SCALAR_TYPES
    }


def _get_functions(plan: Plan) -> dict[str, Any]:
    """Return the arguments that may hold code."""
    if isinstance(plan, IterableSource):
        is_plain = type(plan.items) in (list, tuple, str, bytes)
        if is_plain or isinstance(plan.items, np.ndarray | WindowItems):
            return {}
        return {"items": _get_generator_call(plan.items) or plan.items}
    return {} if isinstance(plan, InMemorySource) else _get_settings(plan)


def _get_data(plan: Plan) -> dict[str, Any]:
    """Return the arguments that are compared regardless of the version."""
    if isinstance(plan, IterableSource):
        items = plan.items
        is_collection = isinstance(items, Collection) and is_library_module(type(items).__module__)
        return {"items": items} if is_collection or isinstance(items, list | tuple) else {}
    return {name: value for name, value in _get_settings(plan).items() if not callable(value)}


def _get_generator_call(items: Any) -> functools.partial[Any] | None:
    """Return a call with the code and variables of a generator, which pickle cannot reach."""
    frame = getattr(items, "gi_frame", None) or getattr(items, "ag_frame", None)
    if frame is None:
        return None
    cells = tuple(CellType() for _ in frame.f_code.co_freevars)
    fn = FunctionType(frame.f_code, frame.f_globals, closure=cells)
    return functools.partial(fn, **frame.f_locals)


def _get_function_names(plan: Plan, is_versioned: bool) -> dict[str, str]:
    """Return the stored name of each function. A version replaces all but the built-in ones."""
    if isinstance(plan, IterableSource):
        name = None if is_versioned else plan.get_reader_name()
        return {"items": name} if name else {}
    names = {}
    identity = plan.get_fingerprint()
    for field_name, fn in plan.get_arguments().items():
        parameter = plan.stored_keys[field_name]
        if callable(fn) and parameter in identity:
            if name := get_builtin_name(fn):
                names[parameter] = name
            elif not is_versioned:
                names[parameter] = get_function_name(fn)
    return names
