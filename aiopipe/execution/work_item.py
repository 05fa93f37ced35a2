"""The record of one call of a map, and its checkpoint format, which all map stages share."""

from collections.abc import Callable, Iterable
from typing import Any, Final, Self

from aiopipe.core.stage import Stage
from aiopipe.elements.failure import Failure

UNSET: Final[Any] = object()


class WorkItem:
    """The argument and outcome of one call. Any thread may set `outcome`, and then `is_done`."""

    __slots__ = ("argument", "argument_snapshot", "is_done", "outcome", "position", "size_bytes")

    def __init__(self, argument: Any, position: Any, size_bytes: int = 0) -> None:
        self.argument = argument
        """The value that the function receives, and may mutate."""
        self.argument_snapshot = argument
        """The original argument. It is `UNSET` after a success, or if there is no call to make."""
        self.position = position
        """The element's position in the input, for error notes."""
        self.size_bytes = size_bytes
        self.outcome = UNSET
        self.is_done = False

    @classmethod
    def from_outcome(cls, outcome: Any, position: Any) -> Self:
        """Create an item that needs no call: a restored result, or an error from the input."""
        item = cls(UNSET, position)
        item.outcome = outcome
        return item


def save_work_items(
    items: Iterable[WorkItem], format_position: Callable[[Any], Any] = lambda position: position
) -> dict[str, Any]:
    """Return a map's state, with `(is_result, value, position)` for each item.

    A failed call is saved as its argument, so that a restored map repeats it.
    """
    entries = []
    for item in items:
        # A worker thread sets `outcome` before it clears the snapshot, so read in reverse order.
        argument = item.argument_snapshot
        is_result = argument is UNSET
        value = item.outcome if is_result else argument
        entries.append((is_result, value, format_position(item.position)))
    return {"buffer": entries}


def restore_work_items(stage: Stage) -> list[WorkItem]:
    """Invert `save_work_items`. The caller must take the snapshots of the arguments."""
    items = []
    for entry in stage.read_saved_field("buffer", []):
        expected = "a list of (is_result, value, position) tuples"
        stage.check_restored_state(_is_valid_entry(entry), "buffer", expected, entry)
        is_result, value, position = entry
        create_item = WorkItem.from_outcome if is_result else WorkItem
        items.append(create_item(value, position))
    return items


def _is_valid_entry(entry: Any) -> bool:
    if type(entry) is not tuple or len(entry) != 3:
        return False
    is_result, value, position = entry
    has_valid_types = type(is_result) is bool and isinstance(position, str | None)
    return has_valid_types and (is_result or type(value) is not Failure)
