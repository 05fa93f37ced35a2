"""Validation of pipelines whose branches would compete for one queue or iterator."""

from collections.abc import Iterable, MutableSet
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from aiopipe.core.plan import Plan
from aiopipe.planning.tee_analysis import walk_unique


def require_independent_inputs(plan: Plan) -> None:
    """Raise `ValueError` if two inputs of `plan`, which reads them concurrently, share a source.

    `concatenate` needs no check: it reads one input at a time, so the second continues the source.
    """
    input_index_by_source: dict[int, int] = {}
    visited_tees: set[Any] = set()
    for index, branch in enumerate(plan.get_inputs()):
        for source_id, source in _find_one_shot_sources(branch, visited_tees).items():
            first_index = input_index_by_source.setdefault(source_id, index)
            if first_index != index:
                raise _create_error(plan.method, f"inputs {first_index} and {index}", source)


def require_independent_stream(owner: Plan, stream: Plan, open_streams: Iterable[Plan]) -> None:
    """Raise `ValueError` if an inner dataset of `owner` shares a source with one that is open."""
    if sources := _find_one_shot_sources(stream):
        for other in open_streams:
            if shared_ids := sources.keys() & _find_one_shot_sources(other):
                raise _create_error(owner.method, "two inner datasets", sources[shared_ids.pop()])


class BranchSources:
    """Tracks which input of `method` reads each one-shot source, including in inner datasets."""

    def __init__(self, method: str) -> None:
        self._method = method
        # Weak, since each element can have an inner dataset. A plan keeps its source's id valid.
        self._plan_by_source_id: WeakValueDictionary[int, Plan] = WeakValueDictionary()
        self._input_index_by_plan: WeakKeyDictionary[Plan, int] = WeakKeyDictionary()
        self._visited_tees: WeakSet[Any] = WeakSet()

    def __reduce__(self) -> tuple[type[BranchSources], tuple[str]]:
        """Pickle as empty: `distribute` sends validators to workers, where the ids mean nothing."""
        return BranchSources, (self._method,)

    def register_plan(self, input_index: int, plan: Plan, epoch: int = 0) -> None:
        """Raise `ValueError` if `plan` reads a one-shot source that another input reads.

        With `input_index` bound, this is a `PlanValidator`. It does not depend on `epoch`.
        """
        for source_id, source in _find_one_shot_sources(plan, self._visited_tees).items():
            first_plan = self._plan_by_source_id.setdefault(source_id, source)
            first_index = self._input_index_by_plan.setdefault(first_plan, input_index)
            if first_index != input_index:
                raise _create_error(self._method, f"inputs {first_index} and {input_index}", source)


def _create_error(method: str, branches: str, source: Plan) -> ValueError:
    return ValueError(
        f"{method}: {branches} both read {source.get_label()}, which yields each element "
        "only once, so each would miss the elements that the other takes; branch it with tee, or "
        "pass from_iterable a function that opens a separate stream for each"
    )


def _find_one_shot_sources(
    root: Plan, visited_tees: MutableSet[Any] | None = None
) -> dict[int, Plan]:
    """Return the sources that read a one-shot object, by the `id` of that object."""
    sources: dict[int, Plan] = {}
    for _, plan in walk_unique(root, visited_tees=visited_tees):
        if plan.get_inputs():
            continue
        source = plan.get_properties().one_shot_source
        if source is not None:
            sources[id(source)] = plan
    return sources
