"""Plans that have the structure or the access levels of a checkpoint's pipeline.

Adding or removing a stage can change whether a later operator reads by index, and with that the
meaning of its saved position. A checkpoint has no functions, so placeholders stand for removed
operators.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from aiopipe.core.plan import Plan
from aiopipe.planning.alignment import Match, SavedNode, find_removable_classes


def create_placeholder(node: SavedNode, source: Plan) -> Plan:
    """Return a plan with the properties of a removed operator."""
    plan_class = find_removable_classes()[node.name]
    rules = plan_class.change_rules
    arguments = {**(rules.placeholder_arguments or {}), **rules.get_saved_arguments(node.identity)}
    return plan_class(source, **arguments)


def rebuild_operator(plan: Plan, first_inputs: Iterable[Plan], changes: Mapping[str, Any]) -> Plan:
    """Return `plan` with other first inputs and arguments, or `plan` itself if none differs."""
    inputs = list(first_inputs)
    inputs += plan.get_inputs()[len(inputs) :]
    if inputs == plan.get_inputs() and changes.items() <= plan.get_arguments().items():
        return plan
    return plan.replace_inputs(inputs, **changes)


def restore_saved_structure(match: Match) -> Plan:
    """Return the current pipeline without its added operators, and with the removed ones."""
    plan = rebuild_operator(
        match.plan, map(restore_saved_structure, match.inputs), _get_access_arguments(match)
    )
    for node in reversed(match.removed):
        plan = create_placeholder(node, plan)
    return plan


def restore_saved_access(match: Match) -> Plan:
    """Return the current pipeline with the access levels that it had in the checkpoint.

    This concerns only stages that preserve the sequence. A removed one remains as a placeholder
    without effect, and an added one forwards the indices that its consumer pushes down.

    Raises:
        ValueError: If the result could yield other elements than the current pipeline.
    """
    plan = rebuild_operator(
        match.plan, map(restore_saved_access, match.inputs), _get_access_arguments(match)
    )
    if plan.change_rules.requires_fixed_access and bool(plan.get_access_level()) != bool(
        match.plan.get_access_level()
    ):
        raise ValueError(f"the elements of {plan.get_label()} depend on its access level")
    for node in reversed(match.removed):
        placeholder = create_placeholder(node, plan)
        if placeholder.get_properties().preserves_sequence:
            plan = placeholder
    for _, added in reversed(match.added):
        key = added.change_rules.index_forwarding_key
        plan = rebuild_operator(
            added, [plan], {key: True} if key and plan.get_access_level() else {}
        )
    return plan


def _get_access_arguments(match: Match) -> dict[str, Any]:
    rules = match.plan.change_rules
    return rules.get_saved_arguments(match.saved.identity) if rules.index_forwarding_key else {}
