"""What a source reports to `on_commit`."""

from typing import Any, NamedTuple

CLOSED_SOURCE_FIELD = "closed_source"
"""The checkpoint key of the `SourceState` of a source whose stage has been closed."""


class SourceState(NamedTuple):
    state: Any
    """The cursor or `state_dict` after the last element that has been read, or `None`."""
    has_ended: bool
    """Whether the source has no element after those that have been read."""
