"""Adapting a checkpoint to a pipeline that has changed since it was saved.

The result is a checkpoint of the current pipeline, which is then restored and verified like any
other. State is rewritten only through the `ChangeRules` that each operator declares:

1. `alignment` pairs the saved operators with the current ones.
2. Each pair must have the same identity, and run the same kind of stage. `saved_plan` arranges
   that where a sequence-preserving stage is the only obstacle.
3. `state_renaming` moves the state to the current prefixes, and keeps the removed buffers.
4. Each change has an `Effect`, which every operator downstream accepts or rejects.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from aiopipe.checkpoint import blob
from aiopipe.checkpoint.state import StateReader
from aiopipe.core.change_rules import (
    NEW_INPUT_FIELD,
    NO_EFFECT,
    Effect,
    RejectedChangeError,
    SavedOperator,
)
from aiopipe.core.plan import Plan, SelectionSwitch, describe_plan, make_input_prefix
from aiopipe.core.runtime import Runtime
from aiopipe.errors import CheckpointError
from aiopipe.planning import state_renaming
from aiopipe.planning.alignment import (
    Match,
    StructureMismatchError,
    align_pipelines,
)
from aiopipe.planning.pipeline_diff import format_pipeline_diff
from aiopipe.planning.saved_plan import create_placeholder, rebuild_operator, restore_saved_access

ALLOW_CHANGES_HINT = "To continue from this checkpoint with the change, pass allow_changes=True."


class AdaptedCheckpoint(NamedTuple):
    """A checkpoint of the current pipeline.

    Attributes:
        plan: The pipeline to run: the current one, or its result of `restore_saved_access`.
        state: Its encoded state.
        is_extended: Whether the pipeline may have elements after the saved one's end.
        prefixes: The current prefix of each saved operator. It is empty if nothing has changed.
    """

    plan: Plan
    state: dict[str, Any]
    is_extended: bool
    prefixes: state_renaming.PrefixMap


def adapt_checkpoint(
    contents: blob.CheckpointContents, plan: Plan, consumer: str, *, allow_changes: bool
) -> AdaptedCheckpoint:
    """Return `contents` as a checkpoint of `plan`. With `allow_changes` it may read input files.

    Raises:
        CheckpointError: If the pipelines differ in a way that is not allowed. The message has
            a diff of their operator calls.
    """
    try:
        return _adapt_with_saved_access(contents, plan, consumer, allow_changes)[0]
    except CheckpointError as error:
        lines = [str(error), format_pipeline_diff(contents.pipeline, describe_plan(plan, consumer))]
        if not allow_changes and _try_with_changes(contents, plan, consumer):
            lines.append(ALLOW_CHANGES_HINT)
        raise CheckpointError("\n".join(filter(None, lines))) from error.__cause__


def adapt_inner_state(
    saved: blob.PipelineDescription, state: StateReader, plan: Plan, consumer: str, runtime: Runtime
) -> StateReader:
    """Return the saved state of an inner dataset as that of `plan`, which the function returned.

    The keys of `state` already start with `consumer`, but `saved` may predate a renaming.
    """
    saved_consumer = saved[0]["stage"].rpartition("::")[0]
    saved = [
        {**entry, "stage": consumer + entry["stage"].removeprefix(saved_consumer)}
        for entry in saved
    ]
    if blob.pipelines_match(saved, describe_plan(plan, consumer)):
        return state
    contents = blob.CheckpointContents(saved, dict(state.state))
    state_renaming.write_original_prefixes(contents.state, consumer, runtime.original_prefixes)
    try:
        adapted = _Adapter(contents, plan, consumer, allow_changes=False).adapt()
    except CheckpointError as error:
        diff = format_pipeline_diff(saved, describe_plan(plan, consumer))
        raise CheckpointError(f"{error}\n{diff}".rstrip()) from None
    runtime.original_prefixes |= state_renaming.read_original_prefixes(adapted.state, consumer)
    return StateReader(adapted.state)


def has_appended_input(contents: blob.CheckpointContents, plan: Plan, consumer: str) -> bool:
    """Return whether `allow_changes` would find and accept appended input. It blocks."""
    adapted = _try_with_changes(contents, plan, consumer)
    return adapted is not None and adapted.has_appended_input


def _try_with_changes(
    contents: blob.CheckpointContents, plan: Plan, consumer: str
) -> _Adapter | None:
    try:
        return _adapt_with_saved_access(contents, plan, consumer, allow_changes=True)[1]
    except CheckpointError, OSError:
        return None


def _adapt_with_saved_access(
    contents: blob.CheckpointContents, plan: Plan, consumer: str, allow_changes: bool
) -> tuple[AdaptedCheckpoint, _Adapter]:
    """Adapt to `plan`, or else to its equivalent with the access levels of the checkpoint."""
    adapter = _Adapter(contents, plan, consumer, allow_changes)
    try:
        return adapter.adapt(), adapter
    except CheckpointError as error:
        try:
            equivalent_plan = restore_saved_access(adapter.root)
        except LookupError, TypeError, ValueError:
            raise error from None
        if equivalent_plan is plan:
            raise
    adapter = _Adapter(contents, equivalent_plan, consumer, allow_changes)
    return adapter.adapt(), adapter


class _Adapter:
    """One adaptation. It does not modify `contents`."""

    def __init__(
        self, contents: blob.CheckpointContents, plan: Plan, consumer: str, allow_changes: bool
    ) -> None:
        self._saved_state = contents.state
        self._plan = plan
        self._consumer = consumer
        self._allow_changes = allow_changes
        self._description = {entry["stage"]: entry for entry in describe_plan(plan, consumer)}
        self._align = functools.partial(
            align_pipelines, contents.pipeline, plan, consumer, allow_changes=allow_changes
        )
        try:
            self.root = self._align()
        except StructureMismatchError as error:
            raise CheckpointError(f"the checkpoint is of another pipeline: {error}") from None
        self._removed: dict[str, list[SavedOperator]] = {}
        """The removed consumers of each match, by its prefix, with placeholders as their plans."""
        self._saved_plans: dict[str, Plan] = {}
        """A plan with the saved operator's access level and stage, by the prefix of each match."""
        self._state: dict[str, Any] = {}
        self.has_appended_input = False

    def adapt(self) -> AdaptedCheckpoint:
        root = self.root
        self._rebuild_saved_plan(root)
        self._check_permissions(root, ())
        self._check_unambiguous()
        self._state = state_renaming.rename_state(root, self._saved_state)
        for match in root.walk():
            state_renaming.import_buffers(match, self._removed[match.prefix], self._state)
        self._preserve_random_streams()
        effect = self._apply_changes(root, is_selected=False)
        prefixes = state_renaming.create_prefix_map(root)
        return AdaptedCheckpoint(self._plan, self._state, effect.is_extended, prefixes)

    def _rebuild_saved_plan(self, match: Match) -> Plan:
        """Return the saved pipeline up to the consumer of `match`, without its functions."""
        plan = match.plan
        entry = self._description[match.prefix]
        ignored_keys = plan.change_rules.changeable_keys if self._allow_changes else ()
        blob.check_identities_match(match.saved.identity, entry, ignored_keys)
        inputs = list(map(self._rebuild_saved_plan, match.inputs))
        removed = self._removed[match.prefix] = []
        try:
            arguments = plan.change_rules.get_saved_arguments(match.saved.identity)
            plan = self._saved_plans[match.prefix] = rebuild_operator(plan, inputs, arguments)
            for node in reversed(match.removed):
                plan = create_placeholder(node, plan)
                removed.insert(
                    0, SavedOperator(plan, node.prefix, self._saved_state, node.identity)
                )
        except (LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"the checkpoint is of another pipeline: {error}") from None
        return plan

    def _check_permissions(self, match: Match, optional_names: tuple[str, ...]) -> None:
        """Reject an added or removed operator that needs `allow_changes`, unless that is set."""
        if self._allow_changes:
            return
        for change, prefix, plan in self._iter_differences(match):
            if not (plan.get_properties().preserves_sequence or plan.name in optional_names):
                raise CheckpointError(
                    f"the checkpoint is of another pipeline: {prefix} was {change}"
                )
        is_transparent = match.plan.get_properties().preserves_sequence
        if not (is_transparent or match.plan.name in optional_names):
            optional_names = match.plan.change_rules.optional_inputs
        for source in match.inputs:
            self._check_permissions(source, optional_names)

    def _iter_differences(self, match: Match) -> Iterator[tuple[str, str, Plan]]:
        for operator in self._removed[match.prefix]:
            yield "removed", operator.prefix, operator.plan
        for node in match.added:
            yield "added", node.prefix, node.plan

    def _needs_allow_changes(self, match: Match) -> bool:
        plans = (plan for _, _, plan in self._iter_differences(match))
        return (
            not all(plan.get_properties().preserves_sequence for plan in plans)
            or len(match.inputs) != len(match.plan.get_inputs())
            or bool(blob.find_changed_key(match.saved.identity, self._description[match.prefix]))
        )

    def _check_unambiguous(self) -> None:
        """Reject a change if buffered elements could belong to either of two functions."""
        other_root = self._align(prefers_consumers=False)
        prefixes = state_renaming.create_prefix_map(self.root)
        other_prefixes = state_renaming.create_prefix_map(other_root)
        for match in self.root.walk():
            saved = SavedOperator(match.plan, match.saved.prefix, self._saved_state, {})
            for operator in (saved, *self._removed[match.prefix]):
                if (
                    prefixes[operator.prefix] != other_prefixes[operator.prefix]
                    and not operator.plan.get_properties().preserves_sequence
                    and state_renaming.export_buffer(operator)
                ):
                    raise RejectedChangeError(
                        f"the checkpoint is of another pipeline: {operator.prefix} has buffered "
                        f"elements, and it is ambiguous which {operator.plan.method} was added or "
                        "removed; give the added function a name of its own, or replace the "
                        "removed one with a function that returns its argument"
                    )

    def _preserve_random_streams(self) -> None:
        saved_prefixes = state_renaming.read_original_prefixes(self._saved_state, self._consumer)
        prefixes = state_renaming.update_original_prefixes(self.root, saved_prefixes)
        state_renaming.write_original_prefixes(self._state, self._consumer, prefixes)

    def _apply_changes(self, match: Match, *, is_selected: bool) -> Effect:
        """Rewrite the state from `match` upstream, and return the effect on its consumer."""
        plan = match.plan
        rules = plan.change_rules
        entry = self._description[match.prefix]
        operator = SavedOperator(
            plan,
            match.prefix,
            self._state,
            match.saved.identity,
            saved_input_count=len(match.inputs),
            has_other_identity=blob.find_changed_key(match.saved.identity, entry) is not None,
            is_selected=is_selected,
        )
        self._check_state_layout(match, operator)
        effect = NO_EFFECT
        inputs = plan.get_inputs()
        for index, source in enumerate(match.inputs):
            consumer = make_input_prefix(match.prefix, index, len(inputs))
            if f"{consumer}:{NEW_INPUT_FIELD}" in self._state:
                continue  # It was added while this operator was closed, and has not started.
            pushes_indices = (is_selected or rules.selects_indices) and inputs[
                index
            ].get_access_level()
            input_effect = self._apply_changes(source, is_selected=bool(pushes_indices))
            if input_effect.shifts_indices and rules.requires_fixed_indices:
                raise operator.create_error(
                    "identifies elements by their indices, which a change before it would shift; "
                    "make the change after it"
                )
            if input_effect.is_extended:
                input_effect = rules.extend_input(operator, index, input_effect)
            effect = effect.combine(input_effect)
        for index in range(len(match.inputs), len(inputs)):
            consumer = make_input_prefix(match.prefix, index, len(inputs))
            self._state[f"{consumer}:{NEW_INPUT_FIELD}"] = True
        if self._allow_changes:
            own_effect = rules.adapt_state(operator)
            self.has_appended_input |= own_effect.is_extended and not inputs
            effect = effect.combine(own_effect)
        changed_plans = [plan for _, _, plan in self._iter_differences(match)]
        return effect.combine(
            Effect(
                shifts_indices=any(map(_shifts_indices, changed_plans)),
                # Only the selector's index map knows whether a read position is the last.
                may_have_ended=is_selected and effect.is_extended,
            )
        )

    def _check_state_layout(self, match: Match, operator: SavedOperator) -> None:
        """Reject a change after which the operator's saved fields have another meaning."""
        if match.plan.change_rules.stores_prefixes(operator) and any(
            upstream.prefix != upstream.saved.prefix
            or blob.find_changed_key(upstream.saved.identity, self._description[upstream.prefix])
            for upstream in match.walk()
        ):
            raise operator.create_error(
                "holds checkpoints of its input, so the operators around it cannot change"
            )
        if match.plan.change_rules.holds_input_checkpoints and any(
            self._needs_allow_changes(upstream)
            for source in match.inputs
            for upstream in source.walk()
        ):
            raise operator.create_error(
                "holds checkpoints of its input, which allow_changes does not apply to; make the "
                "change after it"
            )
        factories = {
            factory.otherwise
            if isinstance(factory, SelectionSwitch) and not operator.is_selected
            else factory
            for factory in (match.plan.stage(), self._saved_plans[match.prefix].stage())
        }
        if len(factories) > 1:
            raise operator.create_error(
                "reads its input by index in one of the two pipelines and in order in the other, "
                "so its position does not apply; make the change after it"
            )


def _shifts_indices(plan: Plan) -> bool:
    """Return whether adding or removing `plan` gives the remaining elements other indices."""
    properties = plan.get_properties()
    return not (properties.preserves_sequence or properties.preserves_indices)
