"""Validation of pipelines that could put an element in two subsets of a dataset, or in none.

A selector is a plan that keeps one subset by index: `split`, `shard`, `skip` or `take`. An inner
dataset of `flat_map` or `interleave` does not exist until the pipeline runs, so the selector's
stage passes a validator down in its `StageConfig`.
"""

import functools
from typing import Any

from aiopipe.core.plan import Plan, iter_plans
from aiopipe.core.properties import Order, Properties
from aiopipe.core.stage_config import PlanValidator, StageConfig
from aiopipe.planning.analysis import get_element_inputs, get_nondeterminism_reason
from aiopipe.planning.tee_analysis import walk_unique

_OVERLAP_REMEDY = "or pass allow_overlap=True to accept that"


class _SelectorLabel:
    """Pickles a selector as its label, because a Dask client in its input cannot be pickled."""

    def __init__(self, selector: Plan | str) -> None:
        self._selector = selector

    def get_label(self) -> str:
        return self._selector if isinstance(self._selector, str) else self._selector.get_label()

    def __reduce__(self) -> tuple[Any, ...]:
        return _SelectorLabel, (self.get_label(),)


type _Selector = Plan | _SelectorLabel


def validate_stable_indices(selector: _Selector, source: Plan, *, checks_order: bool) -> None:
    """Raise `ValueError` if an element of `source` can have another index in another iteration.

    Without `checks_order`, only a missing seed is an error.
    """
    for plan in iter_plans(source):
        properties = plan.get_properties()
        if _is_unseeded(properties):
            label = selector.get_label()
            raise ValueError(
                f"{label} comes after {plan.get_label()}, which has no seed and differs between "
                "iterators, so the parts that two iterators keep could overlap and miss elements; "
                f"give {plan.method} a seed, or put it after {label}"
            )
        if not checks_order or properties.order is Order.DETERMINISTIC:
            continue
        if reason := get_nondeterminism_reason(plan, properties.order):
            label = selector.get_label()
            remedy = "" if properties.order is Order.ERRORS else f", {_OVERLAP_REMEDY}"
            raise ValueError(
                f"{label} comes after {plan.get_label()}, which {reason}, so the parts that two "
                f"iterators keep could overlap and miss elements; put {label} before it{remedy}"
            )


def create_inner_validators(
    selector: Plan, config: StageConfig, *, checks_order: bool, checks_epoch: bool
) -> tuple[PlanValidator, ...]:
    """Return the `inner_validators` for the input of `selector`, whose stage has `config`.

    With `checks_epoch`, the selector must keep the same elements in every epoch.
    """
    checks_epoch = checks_epoch and config.epoch > 0
    label = _SelectorLabel(selector)
    validator = functools.partial(_validate_inner_plan, label, checks_order, checks_epoch)
    return (*config.inner_validators, validator)


def _validate_inner_plan(
    selector: _Selector, checks_order: bool, checks_epoch: bool, plan: Plan, epoch: int
) -> None:
    validate_stable_indices(selector, plan, checks_order=checks_order)
    if checks_epoch and epoch > 0:  # The input of a cache runs as epoch 0.
        validate_stable_epochs(selector, plan)


def validate_stable_epochs(selector: _Selector, source: Plan, *, uses_values: bool = False) -> None:
    """Raise `ValueError` if an element of `source` can have another index in a later epoch.

    With `uses_values`, a consumer such as `filter` can select by the values that `source` draws.
    """
    properties = source.get_properties()
    randomness = properties.randomness
    if randomness and (randomness.leak_remedy or (uses_values and not randomness.affects_order)):
        remedy = randomness.leak_remedy or f"put {source.method} after it"
        if randomness.reshuffle is not None:  # Otherwise the remedy names `reshuffle`.
            remedy = f"{remedy}, {_OVERLAP_REMEDY}"
        raise _create_leak_error(selector, source, remedy)
    if properties.forwards_epoch:
        is_positional = properties.is_positional or properties.preserves_indices
        for plan in source.get_inputs():
            validate_stable_epochs(selector, plan, uses_values=uses_values or not is_positional)


def validate_stable_prefix(selector: Plan, source: Plan) -> None:
    """Raise `ValueError` if `source` is a shuffle without `reshuffle`, or a map of one.

    After another operator, such as `batch`, `take` is a limit on steps. The `skip` of a split by
    `take` and `skip` is rejected in either case.
    """
    while source.get_properties().preserves_indices:
        (source,) = source.get_inputs()
    randomness = source.get_properties().randomness
    if randomness and randomness.reshuffle is None:
        raise _create_leak_error(selector, source, randomness.leak_remedy)


def _create_leak_error(selector: _Selector, plan: Plan, remedy: str | None) -> ValueError:
    return ValueError(
        f"{selector.get_label()} after {plan.get_label()} would keep other elements in each epoch, "
        f"so rows held out for validation would leak into training; {remedy}"
    )


def validate_no_duplicates(selector: Plan, source: Plan) -> None:
    """Raise `ValueError` if `source` yields several copies of an element."""
    if source.get_properties().repeats_input:
        raise ValueError(
            f"{selector.get_label()} comes after {source.get_label()}, so copies of one row would "
            f"be in several parts; put {source.method} after it"
        )
    for plan in get_element_inputs(source):
        validate_no_duplicates(selector, plan)


def validate_aligned_inputs(consumer: Plan) -> None:
    """Raise `ValueError` if two inputs of `consumer` would read one plan in different orders."""
    input_index_by_plan: dict[Plan, int] = {}
    visited_tees: set[Any] = set()
    for index, source in enumerate(consumer.get_inputs()):
        for _, plan in walk_unique(source, visited_tees=visited_tees):
            properties = plan.get_properties()
            randomness = properties.randomness
            needs_seed = randomness and randomness.seed is None and randomness.affects_order
            if not needs_seed and properties.order is not Order.ARRIVAL:
                continue
            if input_index_by_plan.setdefault(plan, index) != index:
                remedy = "give it a seed" if needs_seed else "make the pairs in one map"
                raise ValueError(
                    f"{consumer.method} reads {plan.get_label()} once for each of its datasets, "
                    "and each time in another order, so their elements would not belong together; "
                    f"{remedy}, or call {plan.method} for each dataset if you want any pairs"
                )


def _is_unseeded(properties: Properties) -> bool:
    return properties.randomness is not None and properties.randomness.seed is None
