"""`split`: one of several random parts of a dataset, the same in every epoch."""

import functools
import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from aiopipe.core.cardinality import UNKNOWN, Cardinality
from aiopipe.core.change_rules import ChangeRules, SavedOperator
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import AccessLevel, Plan, StageFactory
from aiopipe.core.properties import Properties, Subset
from aiopipe.core.randomness import Words, derive_key, iter_random_values, to_unit_floats
from aiopipe.core.stage import Stage, saved
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument, boolean, each, integer
from aiopipe.elements.failure import Failure
from aiopipe.indexing.index_map import IndexFunction, Indices
from aiopipe.operators.combine.mix import check_weight
from aiopipe.operators.select.index_selection import IndexSelection
from aiopipe.operators.select.permutation import Permutation
from aiopipe.operators.select.shuffle import can_permute
from aiopipe.planning import split_validation


def _check_fractions(name: str, values: Any) -> tuple[float, ...]:
    fractions: tuple[float, ...] = each(check_weight)(name, values)
    if not math.isclose(math.fsum(fractions), 1, abs_tol=1e-6):
        raise ValueError(f"{name} must add up to 1, got {list(fractions)}")
    return fractions


class _SplitRules(ChangeRules):
    def can_continue(self, operator: SavedOperator) -> bool:
        return (
            not operator.plan.get_access_level()
        )  # The permutation of an indexed input has a fixed length.


class Split(IndexSelection):
    name = graph_name = "Split"
    change_rules = _SplitRules(
        selects_indices=True, requires_fixed_indices=True, requires_fixed_access=True
    )

    fractions: tuple[float, ...] = argument(_check_fractions)
    seed: int = argument(integer)
    part: int = argument()
    allow_overlap: bool = argument(boolean, default=False, tuning=True)

    @classmethod
    def create_parts(
        cls, source: Plan, fractions: Any, seed: int, allow_overlap: bool
    ) -> list[Split]:
        fractions = _check_fractions("split: fractions", fractions)
        return [cls(source, fractions, seed, part, allow_overlap) for part in range(len(fractions))]

    def validate_arguments(self) -> None:
        split_validation.validate_stable_indices(
            self, self.input, checks_order=not self.allow_overlap
        )
        split_validation.validate_no_duplicates(self, self.input)

    def get_properties(self) -> Properties:
        subset = Subset((self.name, self.fractions, self.seed), self.part)
        return Properties(is_positional=True, subset=subset)

    def get_label(self) -> str:
        overlap = ", allow_overlap=True" if self.allow_overlap else ""
        return f"split({list(self.fractions)}, seed={self.seed}{overlap})[{self.part}]"

    def __repr__(self) -> str:
        return f"{self.input!r}.{self.get_label()}"

    def get_bounds(self) -> tuple[Fraction, Fraction]:
        """Return the start and end of this part in [0, 1], exactly, so that parts leave no gap."""
        sums = [Fraction(0), *itertools.accumulate(map(Fraction, self.fractions))]
        return sums[self.part] / sums[-1], sums[self.part + 1] / sums[-1]

    def _get_index_range(self) -> range:
        length = self.input.get_known_length() or 0
        return range(*(round(bound * length) for bound in self.get_bounds()))

    def cardinality(self) -> Cardinality:
        return len(self._get_index_range()) if self.get_access_level() else UNKNOWN

    def get_access_level(self) -> AccessLevel:
        if not can_permute(self.input):
            return AccessLevel.NONE
        return max(self.input.get_access_level(), AccessLevel.INDEXED)

    def derive_random_key(self) -> int:
        return derive_key(self.name, self.seed)

    def create_index_function(self, config: StageConfig) -> IndexFunction:
        return self._create_index_function()

    def get_sorting_indices(self) -> Indices:
        return self._sorting_indices

    @functools.cached_property
    def _sorting_indices(self) -> Indices:
        return np.argsort(self._create_index_function()(np.arange(self.get_known_length() or 0)))

    def _create_index_function(self) -> IndexFunction:
        permutation = Permutation(self.derive_random_key(), self.input.get_known_length() or 0)
        start = self._get_index_range().start
        return lambda indices: permutation(indices + start)

    def validate_epoch(self, epoch: int) -> None:
        if epoch and not self.allow_overlap:
            split_validation.validate_stable_epochs(self, self.input)

    def get_streaming_stage(self) -> StageFactory:
        return SplitStage


class SplitStage(Stage):
    """Assigns each index of a stream to a part by one random draw."""

    plan: Split
    position: int = saved(0, key="position")
    """The number of input elements that have been read."""

    def open_inputs(self) -> None:
        self.plan.validate_epoch(self.config.epoch)
        is_strict = not self.plan.allow_overlap
        validators = split_validation.create_inner_validators(
            self.plan, self.config, checks_order=is_strict, checks_epoch=is_strict
        )
        self.open(self.plan.input, inner_validators=validators)

    def start(self) -> None:
        low, high = map(float, self.plan.get_bounds())

        def is_in_part(words: Words) -> Any:
            values = to_unit_floats(words)
            return (low <= values) & (values < high)

        key = self.plan.derive_random_key()
        self.selection_mask = iter_random_values(key, self.position, is_in_part)

    def poll(self) -> Iterator[Any]:
        for item in self.input.outcomes():
            if item is not PENDING:
                self.position += 1
                if not next(self.selection_mask):
                    continue
                if type(item) is Failure:
                    item.throw()
            yield item
