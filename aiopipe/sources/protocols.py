"""The opt-in protocols through which caches, checkpoints and `flat_map` use a source's data."""

from collections.abc import Iterable
from typing import Any, ClassVar

from aiopipe.core.plan import Plan
from aiopipe.core.runtime import Runtime


class InMemorySource(Plan):
    """A source over a sequence or arrays, whose checksum a checkpoint stores."""

    checksum_hint: ClassVar[str] = ""
    """Appended to the error about a checksum that does not match."""

    def get_data(self) -> Any:
        """Return the sequence, or the structure of arrays."""
        raise NotImplementedError

    def requires_checksum(self) -> bool:
        return True

    def compute_data_checksum(self, excluded: Any = None) -> int:
        """Return the checksum of the data, without the list items in the mask `excluded`."""
        raise NotImplementedError

    def was_mutated_by_consumer(self) -> bool:
        """Return whether yielded items have changed, and so cannot be verified."""
        return False

    def find_exposed_items(self, runtime: Runtime) -> list[Any]:
        """Return the mutable items that a consumer may have changed."""
        return []


class IterableSource:
    """A source over the user's object `items`, which may be data or code."""

    items: Any

    def get_reader_name(self) -> str | None:
        """Return the name of the user's function that produces the elements, if there is one."""
        raise NotImplementedError


class Inlinable:
    """A source whose items can cost less to save than its stage."""

    def get_scalar_items(self, max_length: int) -> Iterable[Any] | None:
        """Return the elements if they are at most `max_length` scalars, and otherwise `None`."""
        raise NotImplementedError
