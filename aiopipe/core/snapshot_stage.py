"""The opt-in protocol of a stage whose state can be copied cheaply after every element."""

from typing import Any

from aiopipe.core.stage import Stage


class SnapshotStage(Stage):
    """A consumer that reads ahead can save a snapshot in place of the elements that follow it.

    Those elements are computed again after a restore. The stage must have no inputs.
    """

    def take_snapshot(self) -> dict[str, Any] | None:
        """Return a result of `get_state` that later polls do not change, or `None` if it cannot."""
        raise NotImplementedError
