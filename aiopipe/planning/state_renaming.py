"""Moving saved state to the prefixes of a changed pipeline."""

import re
from collections import deque
from typing import Any

from aiopipe.checkpoint.state import ADDED_FIELD, StateReader, StateWriter
from aiopipe.core.change_rules import CARRYOVER_FIELD, BufferedElement, SavedOperator
from aiopipe.core.plan import Plan
from aiopipe.core.randomness import find_original_prefix
from aiopipe.planning.alignment import Match

ORIGINAL_PREFIXES_FIELD = "original_prefixes"
"""The iterator's field for `Runtime.original_prefixes`."""

_LAST_COMPONENT = re.compile(r"(\[\d+]|::[^:\[]*)\Z")

type PrefixMap = dict[str, str | None]
"""The current prefix of each saved operator, or `None` if it was removed."""


def create_prefix_map(root: Match) -> PrefixMap:
    prefixes: PrefixMap = {}
    for match in root.walk():
        prefixes[match.saved.prefix] = match.prefix
        prefixes.update(dict.fromkeys(node.prefix for node in match.removed))
    return prefixes


def rename_prefix(prefixes: PrefixMap, saved_prefix: str) -> str | None:
    """Return the current prefix of a saved stage, which may be a substage or an inner one."""
    owner = saved_prefix
    while owner not in prefixes:
        if not (component := _LAST_COMPONENT.search(owner)):
            return saved_prefix
        owner = owner[: component.start()]
    prefix = prefixes[owner]
    return prefix and prefix + saved_prefix.removeprefix(owner)


def rename_state(root: Match, state: dict[str, Any]) -> dict[str, Any]:
    """Return the state under the current prefixes, without that of the removed operators."""
    prefixes = create_prefix_map(root)
    renamed_state = {}
    for key, value in state.items():
        saved_prefix, _, field = key.rpartition(":")
        if prefix := rename_prefix(prefixes, saved_prefix):
            renamed_state[f"{prefix}:{field}"] = value
    references = {
        match.saved.prefix: match.prefix
        for match in root.walk()
        if match.plan.change_rules.is_named_in_values and match.saved.prefix != match.prefix
    }
    if references:
        renamed_state = _replace_strings(renamed_state, references)
    for match in root.walk():
        renamed_state.update({f"{node.prefix}:{ADDED_FIELD}": True for node in match.added})
    return renamed_state


def _replace_strings(value: Any, replacements: dict[str, str]) -> Any:
    if type(value) is str:
        return replacements.get(value, value)
    if type(value) is list:
        return [_replace_strings(item, replacements) for item in value]
    if type(value) is dict:
        return {key: _replace_strings(item, replacements) for key, item in value.items()}
    return value


def export_buffer(operator: SavedOperator) -> list[BufferedElement]:
    """Return every element that a stage would yield before it reads its input again."""
    carryover = operator.read_field(CARRYOVER_FIELD) if operator.has_field(CARRYOVER_FIELD) else ()
    own_elements = operator.plan.change_rules.export_elements(operator)
    return [*map(BufferedElement, carryover), *own_elements]


def import_buffers(match: Match, removed: list[SavedOperator], state: dict[str, Any]) -> None:
    """Have the buffered elements of the `removed` consumers of `match` yielded first.

    Operators that were added in their position process those that no function has transformed.
    """
    has_added_function = any(
        not node.plan.get_properties().preserves_sequence for node in match.added
    )
    results = []
    inputs = []
    for index, operator in enumerate(removed):
        follows_function = any(_transforms_values(other.plan) for other in removed[index + 1 :])
        for element in export_buffer(operator):
            if has_added_function and (element.is_result or follows_function):
                results.append(element.value)
            else:
                inputs.append(element.value)
    if results:
        _prepend_carryover(match.added[0].prefix, results, state)
    if inputs:
        _prepend_carryover(match.prefix, inputs, state)


def _transforms_values(plan: Plan) -> bool:
    properties = plan.get_properties()
    return not properties.preserves_sequence and not plan.change_rules.drops_elements


def _prepend_carryover(prefix: str, elements: list[Any], state: dict[str, Any]) -> None:
    if f"{prefix}:{CARRYOVER_FIELD}" in state:
        elements += StateReader(state).read(prefix, CARRYOVER_FIELD, deque())
    writer = StateWriter()
    writer.write(prefix, CARRYOVER_FIELD, deque(elements))
    state.update(writer.state)


def read_original_prefixes(state: dict[str, Any], consumer: str) -> dict[str, str]:
    if f"{consumer}:{ORIGINAL_PREFIXES_FIELD}" not in state:
        return {}
    prefixes: dict[str, str] = StateReader(state).read(consumer, ORIGINAL_PREFIXES_FIELD, {})
    return prefixes


def write_original_prefixes(state: dict[str, Any], consumer: str, prefixes: dict[str, str]) -> None:
    writer = StateWriter()
    writer.write(consumer, ORIGINAL_PREFIXES_FIELD, prefixes)
    state.update(writer.state)


def update_original_prefixes(root: Match, saved_prefixes: dict[str, str]) -> dict[str, str]:
    """Return the prefixes from which the unseeded operators derive the streams that they had."""
    prefix_map = create_prefix_map(root)
    prefixes = {
        prefix: original_prefix
        for saved_prefix, original_prefix in saved_prefixes.items()
        if (prefix := rename_prefix(prefix_map, saved_prefix))
    }
    for match in root.walk():
        properties = match.plan.get_properties()
        if properties.inner_function_field or _is_unseeded(match.plan):
            prefixes[match.prefix] = find_original_prefix(saved_prefixes, match.saved.prefix)
    return prefixes if any(key != value for key, value in prefixes.items()) else {}


def _is_unseeded(plan: Plan) -> bool:
    randomness = plan.get_properties().randomness
    return randomness is not None and randomness.seed is None
