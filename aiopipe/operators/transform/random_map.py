"""`random_map`: a `map` whose input pairs each element with the seed of its generator.

The seed is stored with the element, so it is the same in any thread or process, on a retry, and
after a restore.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import numpy as np

from aiopipe.core.cardinality import Cardinality
from aiopipe.core.driver import PENDING
from aiopipe.core.introspection import is_async
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Properties, Randomness
from aiopipe.core.randomness import check_seed, derive_instance_key
from aiopipe.core.stage import Stage, saved
from aiopipe.core.state_transfer import CounterTransfer
from aiopipe.core.validators import argument, boolean, dataset
from aiopipe.operators.transform.global_seeds import seed_global_generators
from aiopipe.operators.transform.map import Map, MapStage


class RandomMap(Map):
    name = graph_name = "RandomMap"

    seed: int | None = argument(check_seed, default=None)
    seed_globals: bool = argument(boolean, default=False)

    @classmethod
    def create_with_seeds(
        cls, source: Plan, fn: Any, seed: int | None, **options: Any
    ) -> RandomMap:
        return cls(AttachSeeds(source, seed), fn, seed=seed, **options)

    def validate_arguments(self) -> None:
        super().validate_arguments()
        if self.seed_globals and (conflict := self._find_seed_globals_conflict()):
            raise ValueError(
                f"random_map: seed_globals=True cannot be used with {conflict}, because concurrent "
                "calls would share the global generators; use a plain function, alone or with "
                "executor='process'"
            )

    def _find_seed_globals_conflict(self) -> str | None:
        if is_async(self.fn):
            return "an async function"
        if self.executor == "process" or isinstance(self.executor, futures.ProcessPoolExecutor):
            return None
        for name in ("executor", "concurrency", "timeout"):
            if value := self.get_arguments()[name]:
                return f"{name}={value!r:.100}, which runs calls on threads"
        return None

    def get_fingerprint(self) -> dict[str, Any]:
        fingerprint = super().get_fingerprint()
        if not self.seed_globals:  # Version 1 checkpoints and caches lack the key.
            del fingerprint["seed_globals"]
        return fingerprint

    def stage(self) -> type[Stage]:
        return _MainThreadMapStage if self.seed_globals and not self.executor else super().stage()

    def get_callable(self) -> Callable[[Any], Any]:
        return _WithGlobalSeeds(self.fn) if self.seed_globals else _WithGenerator(self.fn)

    def get_element(self, argument: Any) -> Any:
        return argument[1]

    def get_properties(self) -> Properties:
        return (
            super().get_properties()._replace(randomness=Randomness(self.seed, affects_order=False))
        )


class _WithGenerator(functools.partial[Any]):
    def __call__(self, seeded: tuple[int, Any], /) -> Any:
        seed, element = seeded
        # numpy guarantees the stream of PCG64, but may change the algorithm of `default_rng`.
        return super().__call__(element, np.random.Generator(np.random.PCG64(seed)))


class _WithGlobalSeeds(_WithGenerator):
    def __call__(self, seeded: tuple[int, Any], /) -> Any:
        with seed_global_generators(seeded[0]):
            return super().__call__(seeded)


class _MainThreadMapStage(MapStage):
    """Other threads would race with the main thread's use of the generators, as for dropout."""

    def poll(self) -> Iterator[Any]:
        thread = threading.current_thread()
        if thread is not threading.main_thread():
            # The error is fatal, because `ignore_errors` would otherwise drop every element.
            raise self.set_fatal_error(
                ValueError(
                    f"{self.label} must run on the main thread, but runs on {thread.name!r}, as "
                    "before a prefetch or a concurrent map under a plain for; pass "
                    "executor='process' to random_map, or apply parallel before that operator"
                )
            )
        yield from super().poll()


class AttachSeeds(Plan):
    name = graph_name = "Seeds"
    method = "random_map"

    input: Plan = argument(dataset)
    seed: int | None = argument(check_seed, default=None)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def __repr__(self) -> str:
        return repr(self.input)

    def get_properties(self) -> Properties:
        return Properties(
            randomness=Randomness(self.seed, affects_order=False),
            preserves_indices=True,
            state_transfer=CounterTransfer("turn"),
        )

    def stage(self) -> type[Stage]:
        return AttachSeedsStage


class AttachSeedsStage(Stage):
    plan: AttachSeeds
    read_index: int = saved(0, key="turn")

    def start(self) -> None:
        self.key = derive_instance_key(self.plan, self.config)

    def poll(self) -> Iterator[Any]:
        key = self.key
        step = self.config.index_map.read_index
        try:
            for element in self.input.poll():
                if element is PENDING:
                    yield PENDING
                else:
                    self.read_index, position = step(self.read_index)
                    yield position << 64 | key, element
        except Exception:
            self.read_index, _ = step(self.read_index)
            raise

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, max_count)
