"""Reseeding the generators of one part of a partitioned pipeline.

Every part receives a copy of the same generators. Stages that all parts run in full must keep
drawing the same numbers, or the parts would disagree on which elements exist.
"""

import random
from collections.abc import Iterable
from typing import Any

from aiopipe.core.introspection import get_referenced_names
from aiopipe.core.plan import Plan, iter_plans
from aiopipe.execution.remote_call import inspect_by_pickling
from aiopipe.execution.reseeding import (
    get_global_generator_path,
    reseed_generator,
    reseed_global_generators,
    reseed_process,
)
from aiopipe.planning.partition_stage import Partition


def reseed_partition(plan: Plan, seed: int | None = None) -> None:
    """Reseed the generators of the functions that see only this part's elements.

    Args:
        plan: This process's copy of a part. A pipeline that is not partitioned is left unchanged.
        seed: A value that differs between parts, or `None` to seed from the operating system.
    """
    steps = list(iter_plans(plan))
    if not any(isinstance(step, Partition) for step in steps):
        return
    replicated = _find_replicated_plans(plan)
    operators = [step for step in steps if step.get_inputs() and step not in replicated]
    generators = _find_generators(filter(callable, _get_arguments(operators)))
    if not generators:
        return
    shared = _find_generators(_get_arguments(replicated))
    seeds = random.Random(seed)
    for key, generator in generators.items():
        if key not in shared and not get_global_generator_path(generator):
            reseed_generator(generator, seeds.getrandbits(64))


def reseed_worker(plan: Plan) -> None:
    """Reseed a process that runs nothing but partitions like `plan`, including its modules."""
    reseed_global_generators()  # `reseed_process` cannot find those that a fork server has frozen.
    if any(map(callable, _get_arguments(_find_replicated_plans(plan)))):
        # A replicated function may reach any module's generator, and must keep its sequence.
        reseed_partition(plan)
        return
    sources = [step for step in iter_plans(plan) if not step.get_inputs()]
    elements = [value for value in _get_arguments(sources) if isinstance(value, list | tuple)]
    reseed_process(excluded_ids=_find_generators(elements))


def _find_replicated_plans(plan: Plan) -> set[Plan]:
    """Return the operators that every part runs in full."""
    return {
        step
        for partition in iter_plans(plan)
        if isinstance(partition, Partition) and not partition.input.get_access_level()
        for step in iter_plans(partition)
    }


def _get_arguments(steps: Iterable[Plan]) -> list[Any]:
    return [value for step in steps for value in step.get_arguments().values()]


def _find_generators(values: Iterable[Any]) -> dict[int, Any]:
    """Return, by ID, the generators in `values` and in the globals that their code names."""
    generators: dict[int, Any] = {}
    for value in values:
        namespace = getattr(value, "__globals__", {})
        named = [
            namespace[name] for name in sorted(get_referenced_names(value)) if name in namespace
        ]
        for root in value, *named:
            generators |= {id(found): found for found in inspect_by_pickling(root).generators}
    return generators
