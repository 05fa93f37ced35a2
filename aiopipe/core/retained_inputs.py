"""The state of closed inputs, which checkpoints keep so that a changed pipeline can reopen them."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.change_rules import RETAINED_FIELD
from aiopipe.core.plan import Plan, iter_plans, make_input_prefix
from aiopipe.core.stage import Stage
from aiopipe.errors import CheckpointError


class RetainingStage(Stage):
    """A stage that saves inputs after it has closed them, if their state can be saved."""

    _unsaved_inputs: Sequence[Stage] = ()
    _retained_state: dict[str, Any] | None = None
    """Encoded values. A closed stage does not change, so it is encoded once and then dropped."""

    def retain_input(self, stage: Stage) -> None:
        """Keep the state of `stage`, which the caller closes, in later checkpoints."""
        if self.context.runtime.is_saveable:
            if not isinstance(self._unsaved_inputs, list):
                self._unsaved_inputs = []
            self._unsaved_inputs.append(stage)

    def restore_closed_inputs(self, indices: Collection[int]) -> None:
        """Keep the restored state of the inputs at `indices`, which are not opened."""
        if not (self.restoring and indices and self.read_optional_field(RETAINED_FIELD, False)):
            return
        plans = self.plan.get_inputs()
        prefixes = {
            make_input_prefix(self.prefix, index, len(plans))
            for index in indices
            if _can_reopen(plans[index])
        }
        self._retained_state = {
            key: value
            for key, value in self.restoring.state.items()
            if key[: key.find("::", len(self.prefix))] in prefixes
        }

    def save(self, writer: StateWriter) -> None:
        for stage in self._unsaved_inputs:
            # A closed input that cannot be saved must not prevent the checkpoint.
            with contextlib.suppress(CheckpointError):
                if _can_reopen(stage.plan):
                    input_writer = StateWriter()
                    stage.save(input_writer)
                    self._retained_state = self._retained_state or {}
                    self._retained_state.update(input_writer.state)
        self._unsaved_inputs = ()
        if self._retained_state:
            writer.state.update(self._retained_state)
            writer.write(self.prefix, RETAINED_FIELD, True)
        super().save(writer)


def _can_reopen(plan: Plan) -> bool:
    """A one-shot source can advance in another stage, which would make retained state stale."""
    return all(step.get_properties().one_shot_source is None for step in iter_plans(plan))
