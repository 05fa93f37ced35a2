"""Static analysis of the branches of `tee`: a plan is a tree, in which each repeats the input."""

from collections.abc import Container, Iterator, MutableSet
from typing import Any, NamedTuple

from aiopipe.core.plan import Plan, make_input_prefix


def walk_unique(
    root: Plan, consumer: str = "", visited_tees: MutableSet[Any] | None = None
) -> Iterator[tuple[str, Plan]]:
    """Like `walk_plan`, but visit the input of each `tee` only under its first branch.

    Args:
        root: The last operator of the pipeline.
        consumer: The prefix of its consumer.
        visited_tees: The identities of the tees whose inputs to skip. It is updated.
    """
    if visited_tees is None:
        visited_tees = set()
    unvisited = [(consumer, root)]
    while unvisited:
        consumer, plan = unvisited.pop()
        prefix = f"{consumer}::{plan.name}"
        yield prefix, plan
        if plan.tee_identity is not None:
            if plan.tee_identity in visited_tees:
                continue
            visited_tees.add(plan.tee_identity)
        inputs = plan.get_inputs()
        for index in reversed(range(len(inputs))):
            unvisited.append((make_input_prefix(prefix, index, len(inputs)), inputs[index]))


def find_joined_tees(join: Plan, outer_tees: Container[Any] = ()) -> dict[Any, list[Plan]]:
    """Return the branches of each tee that needs one stage for all the inputs of `join`.

    Those are the tees whose branches are in several inputs of `join`, or of another such tee.

    Args:
        join: An operator with several inputs.
        outer_tees: The identities of the tees that already have a stage.

    Returns:
        The plans that read each tee, by its identity.

    Raises:
        ValueError: If a branch would not be read exactly once.
    """
    joined: dict[Any, Plan] = {}
    while True:
        roots = join.get_inputs() + [tee.get_inputs()[0] for tee in joined.values()]
        uses: dict[Any, list[_BranchUse]] = {}
        for root_index, root in enumerate(roots):
            for use in _find_branch_uses(root, root_index, joined, outer_tees):
                uses.setdefault(use.tee.tee_identity, []).append(use)
        candidates = [
            tee_uses[0].tee
            for identity, tee_uses in uses.items()
            if identity not in joined and len({use.root_index for use in tee_uses}) > 1
        ]
        if not candidates:
            return {identity: _validate_uses(join, uses[identity]) for identity in joined}
        # A tee that is upstream of this one may appear in several inputs only through it.
        last_tee = max(candidates, key=lambda tee: tee._depth)
        joined[last_tee.tee_identity] = last_tee


class _BranchUse(NamedTuple):
    tee: Plan
    branch: Plan
    root_index: int
    rereader: Plan | None
    """An operator after the branch that reads its input several times, elsewhere or not at all."""


def _find_branch_uses(
    root: Plan, root_index: int, joined_tees: Container[Any], outer_tees: Container[Any]
) -> Iterator[_BranchUse]:
    visited_tees = set()
    unvisited: list[tuple[Plan, Plan | None]] = [(root, None)]
    while unvisited:
        plan, rereader = unvisited.pop()
        properties = plan.get_properties()
        if properties.repeats_input or properties.partitions_input or not properties.forwards_epoch:
            rereader = plan
        for source in plan.get_inputs():
            identity = source.tee_identity
            if identity is not None:
                if identity in outer_tees:
                    continue
                yield _BranchUse(source, plan, root_index, rereader)
                if identity in joined_tees or identity in visited_tees:
                    continue
                visited_tees.add(identity)
            unvisited.append((source, rereader))


def _validate_uses(join: Plan, uses: list[_BranchUse]) -> list[Plan]:
    labels = set()
    for use in uses:
        label = use.branch.get_label()
        if label in labels:
            raise ValueError(
                f"{join.method}: {label} is read twice, but a branch has one consumer; "
                "increase the count of tee"
            )
        labels.add(label)
        if use.rereader:
            raise ValueError(
                f"{join.method}: {use.rereader.get_label()} comes after {label}, which must be "
                f"read exactly once; put {use.rereader.method} before tee or after {join.method}"
            )
    return [use.branch for use in uses]
