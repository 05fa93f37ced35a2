"""Change rules: how an operator's saved state follows a pipeline that changes between two runs.

A plan class declares its rules as `Plan.change_rules`, and `planning.changes` applies them. The
defaults describe an operator that cannot be added, removed or given other arguments, and that
accepts more input only if it has not seen the end of that input.
"""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from aiopipe.checkpoint.state import StateReader, StateWriter
from aiopipe.errors import CheckpointError

if TYPE_CHECKING:
    from aiopipe.core.plan import Plan

# The engine's own saved fields. No attribute name starts with "$", so no stage declares them.
NEW_INPUT_FIELD = "$new"
"""Under the consumer prefix of an input, it means that the whole input starts without state."""
CARRYOVER_FIELD = "$carryover"
"""The elements of a removed buffer, which precede the operator's further output."""
RETAINED_FIELD = "$retained"
"""Marks an operator whose closed inputs have their state in the checkpoint."""


class RejectedChangeError(CheckpointError):
    """A change would lose or repeat elements."""


class Effect(NamedTuple):
    """How the output of an operator differs from that of the saved one.

    Attributes:
        shifts_indices: Elements that the saved operator would have yielded get other indices.
        is_extended: The output has another end, usually a later one.
        may_have_ended: With `is_extended`, the consumer may have seen the saved output's end.
    """

    shifts_indices: bool = False
    is_extended: bool = False
    may_have_ended: bool = False

    def combine(self, other: Effect) -> Effect:
        return Effect(*map(max, self, other, strict=True))


NO_EFFECT = Effect()


class BufferedElement(NamedTuple):
    """An element or `Failure` in a removed stage. `is_result` means that a function returned it."""

    value: Any
    is_result: bool = False


@dataclasses.dataclass(frozen=True)
class SavedOperator:
    """An operator, with a mutable view of its part of a checkpoint.

    Attributes:
        plan: The operator in the current pipeline.
        prefix: Its prefix in `state`.
        state: The encoded state of the whole pipeline.
        saved_identity: Its fingerprint in the checkpoint.
        saved_input_count: Its number of inputs in the checkpoint.
        has_other_identity: Whether one of `ChangeRules.changeable_keys` has another value.
        is_selected: Whether a consumer may push indices down to it.
    """

    plan: Any
    prefix: str
    state: dict[str, Any]
    saved_identity: Mapping[str, Any]
    saved_input_count: int = 0
    has_other_identity: bool = False
    is_selected: bool = False

    def has_field(self, field: str) -> bool:
        return f"{self.prefix}:{field}" in self.state

    def read_field(self, field: str, like: Any = None) -> Any:
        return StateReader(self.state).read(self.prefix, field, like)

    def write_field(self, field: str, value: Any) -> None:
        writer = StateWriter()
        writer.write(self.prefix, field, value)
        self.state.update(writer.state)

    def require_field(self, field: str, like: Any = None) -> Any:
        """Read `field`, or reject the change if the stage was closed and has no state."""
        if not self.has_field(field):
            raise self.create_error("has changed, and the checkpoint has no position to resume it")
        return self.read_field(field, like)

    def create_error(self, problem: str) -> RejectedChangeError:
        """Return the error to raise. `problem` continues a sentence about the operator."""
        return RejectedChangeError(
            f"the checkpoint does not match {self.prefix}: {self.plan.get_label()} {problem}"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChangeRules:
    """The rules of one kind of operator. A subclass overrides the methods that rewrite state.

    Attributes:
        placeholder_arguments: If the operator may be added or removed, the arguments of a plan
            that stands for a removed one. If it `preserves_sequence`, that plan may run and must
            have no effect. Otherwise the change needs `allow_changes`.
        buffer_keys: The saved fields with the elements to keep on removal, oldest first.
        drops_elements: The operator yields a subsequence of its input.
        optional_inputs: The names of operators that need no `allow_changes` directly upstream.
        changeable_keys: The keys of the fingerprint that `allow_changes` lets differ.
        accepts_new_inputs: `allow_changes` lets the operator have more inputs after its last.
        continues_after_end: Once its input has ended, the stage can be restored to read more.
        selects_indices: The operator pushes indices down to an input that has random access.
        requires_fixed_indices: The input's elements must keep their indices.
        requires_fixed_length: The saved state depends on the length of the input.
        holds_input_checkpoints: The stage saves its input as nested checkpoints, which are
            restored without `allow_changes`.
        requires_fixed_access: Which elements it yields depends on whether it reads by index.
        index_forwarding_key: The boolean argument that makes the operator preserve indices.
        is_named_in_values: Saved elements can contain the operator's prefix as a string.
    """

    placeholder_arguments: Mapping[str, Any] | None = None
    buffer_keys: tuple[str, ...] = ()
    drops_elements: bool = False
    optional_inputs: tuple[str, ...] = ()
    changeable_keys: tuple[str, ...] = ()
    accepts_new_inputs: bool = False
    continues_after_end: bool = False
    selects_indices: bool = False
    requires_fixed_indices: bool = False
    requires_fixed_length: bool = False
    holds_input_checkpoints: bool = False
    requires_fixed_access: bool = False
    index_forwarding_key: str | None = None
    is_named_in_values: bool = False

    def get_saved_arguments(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments in a saved `identity` that can affect the access level."""
        key = self.index_forwarding_key
        return {key: identity[key]} if key and key in identity else {}

    def export_elements(self, operator: SavedOperator) -> list[BufferedElement]:
        """Return the elements that a removed stage has read and not yielded, oldest first."""
        keys = filter(operator.has_field, self.buffer_keys)
        return [BufferedElement(value) for key in keys for value in operator.read_field(key)]

    def stores_prefixes(self, operator: SavedOperator) -> bool:
        """Return whether a saved field contains the inputs' state, which cannot be rewritten."""
        return False

    def adapt_state(self, operator: SavedOperator) -> Effect:
        """Rewrite the state for the operator's own changes: its arguments, inputs or data.

        It is called only with `allow_changes`, and may block.

        Raises:
            RejectedChangeError: If elements would be lost or repeated.
        """
        return NO_EFFECT

    def can_continue(self, operator: SavedOperator) -> bool:
        """Return whether the stage can read more of an input whose end it may have seen."""
        properties = operator.plan.get_properties()
        if properties.is_elementwise or properties.preserves_sequence:
            return True
        return properties.preserves_indices or (
            self.continues_after_end and not operator.is_selected
        )

    def extend_input(self, operator: SavedOperator, index: int, effect: Effect) -> Effect:
        """Rewrite the state so that the stage reads input `index`, which is extended, to its end.

        Returns:
            The effect on the operator's own output.

        Raises:
            RejectedChangeError: If elements would be lost or repeated.
        """
        if self.requires_fixed_length or (
            effect.may_have_ended and not self.can_continue(operator)
        ):
            raise operator.create_error(
                "has state that depends on where its input ended, so the input cannot change length"
            )
        plan: Plan = operator.plan
        properties = plan.get_properties()
        keeps_indices = properties.is_elementwise or properties.preserves_sequence
        if effect.may_have_ended and not (keeps_indices or self.selects_indices):
            return effect._replace(shifts_indices=True)  # It may have flushed a buffer at the end.
        return effect


DEFAULT_RULES = ChangeRules()
CONTINUES_AFTER_END = ChangeRules(continues_after_end=True)
