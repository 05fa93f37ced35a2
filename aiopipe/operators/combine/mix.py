"""`mix` and `choose`: each element comes from one of several inputs."""

import functools
import itertools
import math
import numbers
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

from aiopipe.core.cardinality import INFINITE, UNKNOWN, Cardinality
from aiopipe.core.change_rules import NO_EFFECT, ChangeRules, Effect, SavedOperator
from aiopipe.core.driver import END, PENDING, FatalStreamError
from aiopipe.core.plan import Plan, has_live_source, make_input_prefix
from aiopipe.core.properties import Partitioning, Properties, Randomness, Termination
from aiopipe.core.randomness import (
    check_seed,
    derive_stream_key,
    iter_random_values,
    to_unit_floats,
)
from aiopipe.core.retained_inputs import RetainingStage
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, boolean, dataset, each, integer, optional
from aiopipe.elements.spec import merge_specs
from aiopipe.operators.combine.branching_stage import BranchingStage
from aiopipe.operators.combine.concatenate import sum_cardinalities
from aiopipe.operators.combine.weighted_sampler import WeightedSampler
from aiopipe.planning.analysis import is_declared_infinite


def check_weight(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r:.100}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, got {value}")
    return float(value)


class _MixRules(ChangeRules):
    def adapt_state(self, operator: SavedOperator) -> Effect:
        new_indices = range(operator.saved_input_count, len(operator.plan.datasets))
        if not new_indices:
            return NO_EFFECT
        operator.write_field("unread", [*operator.require_field("unread", []), *new_indices])
        has_ended_input = bool(operator.read_field("ended", set()))
        return Effect(shifts_indices=True, is_extended=True, may_have_ended=has_ended_input)

    def extend_input(self, operator: SavedOperator, index: int, effect: Effect) -> Effect:
        operator.write_field("ended", operator.require_field("ended", set()) - {index})
        return effect._replace(shifts_indices=effect.shifts_indices or effect.may_have_ended)


class Mix(Plan):
    name = graph_name = "Mix"
    change_rules = _MixRules(accepts_new_inputs=True)

    datasets: tuple[Plan, ...] = argument(each(dataset))
    weights: tuple[float, ...] | None = argument(
        optional(each(check_weight)), default=None, tuning=True
    )
    seed: int | None = argument(check_seed, default=None)
    stop_on_empty: bool = argument(boolean, default=False)

    def get_cache_identity(self) -> dict[str, Any]:
        return {"weights": list(self.weights or ())}

    def validate_arguments(self) -> None:
        if self.weights is None:
            return
        if len(self.weights) != len(self.datasets):
            raise ValueError(
                f"mix: weights must have one number for each of the {len(self.datasets)} datasets, "
                f"got {len(self.weights)}"
            )
        if self.weights and not 0 < sum(self.weights) < math.inf:
            raise ValueError(f"mix: weights must have a finite sum above 0, got {self.weights}")

    def get_positive_weights(self) -> dict[int, float]:
        """Return the positive weights, by input index."""
        weights = self.weights or [1.0] * len(self.datasets)
        return {index: weight for index, weight in enumerate(weights) if weight}

    def cardinality(self) -> Cardinality:
        counts = [self.datasets[index].cardinality() for index in self.get_positive_weights()]
        if self.stop_on_empty and len(counts) > 1:
            return INFINITE if set(counts) == {INFINITE} else UNKNOWN
        return sum_cardinalities(counts)

    def element_spec(self) -> Any:
        return merge_specs(plan.element_spec() for plan in self.datasets)

    @functools.cached_property
    def _weighted_inputs(self) -> tuple[Plan, ...]:
        """Cached, because the properties are read once for each input."""
        return tuple(self.datasets[index] for index in self.get_positive_weights())

    def get_properties(self) -> Properties:
        return Properties(
            partitioning=Partitioning.REPLICATE if self.stop_on_empty else Partitioning.PUSH_DOWN,
            randomness=Randomness(self.seed, leak_remedy="split each dataset, and mix the parts"),
            element_inputs=self._weighted_inputs,
            termination=Termination.ANY_INPUT if self.stop_on_empty else Termination.ALL_INPUTS,
        )

    def stage(self) -> type[Stage]:
        return MixStage


class Choose(Plan):
    name = graph_name = "Choose"

    datasets: tuple[Plan, ...] = argument(each(dataset))
    selector: Plan = argument(dataset)
    stop_on_empty: bool = argument(boolean, default=True)

    def cardinality(self) -> Cardinality:
        are_infinite = all(plan.cardinality() is INFINITE for plan in self.datasets)
        return self.selector.cardinality() if self.datasets and are_infinite else UNKNOWN

    def element_spec(self) -> Any:
        return merge_specs(plan.element_spec() for plan in self.datasets)

    def get_properties(self) -> Properties:
        return Properties(element_inputs=self.datasets, termination=Termination.ANY_INPUT)

    def stage(self) -> type[Stage]:
        return ChooseStage


class SwitchStage(BranchingStage):
    """The base class of stages that select one of `plan.datasets` for each element."""

    ended_indices: set[int] = saved(set(), key="ended")
    """The indices of the inputs that have ended and are closed."""

    def open_inputs(self) -> None:
        plans = self.plan.get_inputs()
        is_valid = self.ended_indices <= set(range(len(self.plan.datasets)))
        self.check_restored_state(is_valid, "ended", "a set of input indices", self.ended_indices)
        self.open_stages = {
            index: self.open(plan, make_input_prefix(self.prefix, index, len(plans)))
            for index, plan in enumerate(plans)
            if index not in self.ended_indices
        }
        self.input_indices = list(self.open_stages)
        """The index of each stage in `inputs`, so that removing one needs no linear search."""
        self.latest_stage: Stage | None = None
        self.ended_live_indices: set[int] = set()
        """The ended inputs that a later run reads again."""

    def end_input(self, index: int) -> None:
        self.ended_indices.add(index)
        if has_live_source(self.open_stages[index].plan):
            self.ended_live_indices.add(index)  # Its stage stays in checkpoints.
        else:
            position = bisect_left(self.input_indices, index)
            del self.input_indices[position]
            del self.inputs[position]
        self.open_stages.pop(index).close()

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "ended": self.ended_indices - self.ended_live_indices}

    def describe_position(self) -> str | None:
        return self.latest_stage.describe_position() if self.latest_stage else None


class MixStage(SwitchStage, RetainingStage):
    """The choice is derived from `draw_count`, so a restore with other weights has no stale one."""

    plan: Mix
    draw_count: int = saved(0, key="turn")
    """How many choices have led to an element, an error or the end of an input."""

    def start(self) -> None:
        self.fractions = iter_random_values(
            derive_stream_key(self.plan, self.config), self.draw_count, to_unit_floats
        )
        self.restore_closed_inputs(self.ended_indices)
        self.pending_fractions: list[float] = []
        """The draw whose input is blocked, which a recreated generator must use again."""
        unread = self.read_saved_field("unread", list(self.open_stages))
        is_valid = all(type(index) is int for index in unread)
        self.check_restored_state(is_valid, "unread", "a list of input indices", unread)
        self.unread_indices = set(unread)
        """The inputs that have yielded no element or error."""
        weights = self.plan.get_positive_weights()
        self.sampler = WeightedSampler({i: weights[i] for i in weights if i in self.open_stages})
        self.is_stopped = self.plan.stop_on_empty and len(self.sampler.weights) < len(weights)

    def get_state(self) -> dict[str, Any]:
        return {"unread": sorted(self.unread_indices), **super().get_state()}

    def poll(self) -> Iterator[Any]:
        self.raise_if_failed()
        if self.is_stopped or not self.sampler.weights:
            return
        streams: dict[int, Iterator[Any]] = {}
        open_stages = self.open_stages
        unread = self.unread_indices
        sampler = self.sampler
        indices, bounds, total_weight = sampler.get_table()
        fractions = itertools.chain(self.pending_fractions, self.fractions)
        self.pending_fractions = []
        for fraction in fractions:
            if total_weight:  # The usual branch of `choose_index`, without the cost of a call.
                index = indices[bisect_right(bounds, fraction * total_weight)]
            else:
                index = sampler.choose_index(fraction)
                indices, bounds, total_weight = sampler.get_table()
            self.latest_stage = open_stages[index]
            try:
                if index not in streams:
                    streams[index] = iter(self.latest_stage.poll())
                while (element := next(streams[index], END)) is PENDING:
                    self.pending_fractions = [fraction]
                    yield PENDING
                    self.pending_fractions = []
            except FatalStreamError:
                self.pending_fractions = [fraction]
                raise
            except Exception:
                unread.discard(index)
                self.draw_count += 1
                raise
            if element is END:
                del streams[index]
                self._remove_input(index)
                if self.is_stopped or not sampler.weights:
                    return
                total_weight = 0.0
                continue
            self.draw_count += 1
            if unread:
                unread.discard(index)
            yield element

    def _remove_input(self, index: int) -> None:
        source = self.plan.datasets[index]
        if index in self.unread_indices and is_declared_infinite(source):
            raise self.set_fatal_error(
                ValueError(
                    f"mix: datasets[{index}] has weight {self.sampler.weights[index]} and repeats "
                    "forever, but yielded no element, so the other datasets would take its "
                    f"share; give it data (in every shard) or weight 0. It is {source!r:.200}"
                )
            )
        self.draw_count += 1
        self.unread_indices.discard(index)
        if not has_live_source(source):
            self.retain_input(self.open_stages[index])
        self.end_input(index)
        self.sampler.remove_index(index)
        self.is_stopped = self.plan.stop_on_empty

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        reads_all = min_count == math.inf and not self.plan.stop_on_empty
        # Only the latest input can be blocked. Notifying all would make each wait cost O(inputs).
        for stage in [self.latest_stage] if self.latest_stage else self.inputs:
            stage.propagate_demand(min_count if reads_all else 1, max_count)


class ChooseStage(SwitchStage):
    plan: Choose
    chosen: list[int] = saved([], key="chosen")
    """The index that the selector gave, until its input has yielded."""

    def start(self) -> None:
        count = len(self.plan.datasets)
        is_valid = not self.chosen or self.chosen in ([i] for i in self.open_stages if i < count)
        self.check_restored_state(is_valid, "chosen", "at most one open input's index", self.chosen)
        self.selector = self.open_stages[count]

    def poll(self) -> Iterator[Any]:
        count = len(self.plan.datasets)
        chosen = self.chosen
        ended = self.ended_indices
        open_stages = self.open_stages
        stop_count = min(1, count) if self.plan.stop_on_empty else count
        if len(ended) >= stop_count:
            return
        streams: dict[int, Iterator[Any]] = {}
        self.latest_stage = self.selector
        for index in itertools.chain(chosen[:], self.selector.poll()):
            if index is PENDING:
                yield PENDING
                continue
            if type(index) is not int or not 0 <= index < count:
                index = self._validate_index(index)
            if index in ended:
                continue
            self.latest_stage = open_stages[index]
            try:
                if index not in streams:
                    streams[index] = iter(self.latest_stage.poll())
                while (element := next(streams[index], END)) is PENDING:
                    chosen[:] = (index,)
                    yield PENDING
            except FatalStreamError:
                chosen[:] = (index,)
                raise
            except Exception:
                chosen.clear()
                raise
            if chosen:
                chosen.clear()
            if element is END:
                self.end_input(index)
                if len(ended) >= stop_count:
                    return
            else:
                yield element
            self.latest_stage = self.selector

    def _validate_index(self, choice: Any) -> int:
        count = len(self.plan.datasets)
        try:
            index = integer("choose: each element of selector", choice)
            if not 0 <= index < count:
                raise ValueError(f"choose: selector must give 0 to {count - 1}, got {index}")
        except (TypeError, ValueError) as error:
            raise self.blame(error, element=choice)
        return index

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        for stage in [self.latest_stage] if self.latest_stage else self.inputs:
            skips_indices = stage is self.selector and not self.plan.stop_on_empty
            stage.propagate_demand(1, math.inf if skips_indices else max_count)
