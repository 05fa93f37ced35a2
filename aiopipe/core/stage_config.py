"""The configuration that a consumer passes to the stages that it opens."""

from collections.abc import Callable
from typing import Any, NamedTuple

from aiopipe.core.runtime import PollContext
from aiopipe.indexing.index_map import IDENTITY_INDEX_MAP, IndexMap

type PlanValidator = Callable[[Any, int], None]
"""Takes a plan and its epoch, and raises `ValueError` if the plan is not allowed."""


class StageConfig(NamedTuple):
    """The environment of a stage. A consumer passes its own to its inputs, with changes."""

    context: PollContext
    prefix: str
    """The consumer's prefix."""
    epoch: int
    base_seed: tuple[int, ...]
    """The seed of operators without one: drawn per iterator, saved, and extended for each inner
    dataset."""
    index_map: IndexMap = IDENTITY_INDEX_MAP
    """The indices of this stage's output to yield, in order. Only a plan with random access gets
    another value than the default. One that `preserves_indices` passes it on unchanged."""
    inner_validators: tuple[PlanValidator, ...] = ()
    """The requirements of consumers on each inner dataset of `flat_map` and `interleave`."""
    is_repeated: bool = False
    """Whether the stored elements of a source can be read again, so that it must yield copies."""
    shuffle_key: int | None = None
    """The random key by which a `list_files` stage orders its files, or `None` to sort them."""
    tee_stages: dict[Any, Any] | None = None
    """The shared stage of each `tee` whose branches a consumer joins, by `Plan.tee_identity`."""

    def derive_input_config(self, prefix: str, changes: dict[str, Any]) -> StageConfig:
        """Return `_replace(prefix=prefix, **changes)`, in a third of the time."""
        values = [*self]
        values[_FIELD_INDICES["prefix"]] = prefix
        for name in changes:
            values[_FIELD_INDICES[name]] = changes[name]
        return tuple.__new__(StageConfig, values)


_FIELD_INDICES = {name: index for index, name in enumerate(StageConfig._fields)}
