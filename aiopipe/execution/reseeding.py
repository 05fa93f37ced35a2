"""Giving the random generators of a worker process distinct state.

Seeds come from the operating system. Elements reach workers in no fixed order, so derived seeds
would not make a run reproducible; `random_map` does.
"""

import gc
import os
import pkgutil
import random
import sys
from collections.abc import Container, Iterable
from types import ModuleType
from typing import Any

_GENERATOR_TYPES = (
    ("random", "Random"),
    ("numpy.random", "BitGenerator"),
    ("numpy.random", "RandomState"),
    ("torch", "Generator"),
)
_GLOBAL_GENERATOR_PATHS = (
    "random:random.__self__",
    "numpy.random.mtrand:_rand",
    "torch:default_generator",
)

_last_reseeded = (0, 0)
"""The process ID and the number of imported modules at the last `reseed_process`."""


def get_generator_types() -> tuple[type, ...]:
    """Return the generator classes of the libraries that are imported."""
    types = (getattr(sys.modules.get(module), name, None) for module, name in _GENERATOR_TYPES)
    return tuple(filter(None, types))


def get_global_generator_path(generator: Any) -> str | None:
    """Return the name for `pkgutil.resolve_name`, if `generator` is a library's global one."""
    for path in _GLOBAL_GENERATOR_PATHS:
        if path.partition(":")[0] in sys.modules and pkgutil.resolve_name(path) is generator:
            return path
    return None


def reseed_generator(generator: Any, seed: int | None = None) -> None:
    """Reseed an instance of one of `get_generator_types()` with a 64-bit `seed`, or at random."""
    if seed is None:
        seed = int.from_bytes(os.urandom(8))
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    elif hasattr(generator, "random_raw"):
        # The pickled state includes the seed sequence, from which `spawn` derives children.
        generator.__setstate__(type(generator)(seed).__getstate__())
    else:  # A `RandomState` caches one normal variate, apart from its bit generator.
        reseed_generator(generator._bit_generator, seed)
        generator.set_state(generator.get_state(legacy=False) | {"has_gauss": 0})


def reseed_global_generators() -> None:
    """Reseed the global generator of each library that is imported."""
    for path in _GLOBAL_GENERATOR_PATHS:
        if path.partition(":")[0] in sys.modules:
            reseed_generator(pkgutil.resolve_name(path))


def reseed_process(excluded_ids: Container[int] = ()) -> None:
    """Reseed this process's generators, unless no module has been imported since the last call.

    Call it after unpickling functions and before unpickling elements, or pass the IDs of the
    elements' generators as `excluded_ids`.
    """
    global _last_reseeded
    if _last_reseeded == (os.getpid(), len(sys.modules)):
        return
    for generator in _find_generators():
        if id(generator) not in excluded_ids:
            reseed_generator(generator)
    if seed_all_devices := getattr(sys.modules.get("torch"), "seed", None):
        seed_all_devices()
    _last_reseeded = (os.getpid(), len(sys.modules))


def _find_generators() -> Iterable[Any]:
    containers: list[Any]
    if _is_dask_worker():  # Its heap holds the generators of unrelated tasks, as of `dask.array`.
        modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
        containers = list(map(vars, modules))
    else:
        containers = gc.get_objects()
    objects = gc.get_referents(*containers)  # The collector does not track `torch.Generator`.
    wrapper_type = getattr(sys.modules.get("numpy.random"), "Generator", ())
    base_types = (wrapper_type, get_generator_types())
    types = {kind for kind in set(map(type, objects)) if issubclass(kind, base_types)}
    matches = {id(value): value for value in objects if type(value) in types}
    return [getattr(value, "bit_generator", value) for value in matches.values()]


def _is_dask_worker() -> bool:
    distributed = sys.modules.get("distributed")
    return distributed is not None and bool(distributed.Worker._instances)
