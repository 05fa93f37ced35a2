"""A running CRC that verifies that a replayed iterator yields the same elements as before.

A restore skips elements by count. If they came in another order, or from another response of a
model, the rest of the stream would silently duplicate some elements and omit others.
"""

import marshal
import zlib
from typing import Any

from aiopipe.checkpoint.migrations import LEGACY_REPLAY_CHECKSUMS
from aiopipe.elements.checksum import MARSHAL_VERSION, encode_value
from aiopipe.errors import CheckpointError

_ALGORITHM = "crc32"
_MAX_PENDING_COUNT = 256
_MAX_PENDING_LENGTH = 256
_LIST_HEADER_BYTES = 5


class ReplayChecksum:
    """A running checksum of an iterator's elements.

    It is saved as `[algorithm, value]`, or as `[]` if it is unknown, which accepts any replay.
    """

    __slots__ = ("_expected", "_is_known", "_legacy_value", "_pending", "_value")

    def __init__(self) -> None:
        self._value = 0
        self._pending: list[Any] = []
        """Immutable values that are still to be added. Encoding them together is faster."""
        self._is_known = True
        self._expected: list[Any] | None = None
        """The saved checksum, until a replay has matched it."""
        self._legacy_value: Any = 0

    def add[T](self, element: T) -> T:
        """Add `element` before a consumer can mutate it, and return it."""
        pending = self._pending
        kind = type(element)
        if kind is int or kind is float or (kind is str and len(element) < _MAX_PENDING_LENGTH):  # type: ignore[arg-type]
            pending.append(element)
        else:
            pending.append((zlib.crc32(encode_value(element)),))
        if len(pending) == _MAX_PENDING_COUNT:
            self._hash_pending()
        return element

    def _hash_pending(self) -> None:
        # Without the list's header, the result does not depend on when flushes happen.
        encoded = marshal.dumps(self._pending, MARSHAL_VERSION)[_LIST_HEADER_BYTES:]
        self._value = zlib.crc32(encoded, self._value)
        self._pending.clear()

    def export_state(self) -> list[Any]:
        if self._expected is not None:
            return self._expected
        self._hash_pending()
        return [_ALGORITHM, self._value] if self._is_known else []

    def continue_from(self, saved: list[Any]) -> None:
        """Restore the checksum of a source that seeks instead of replaying."""
        _validate_saved(saved)
        self._pending.clear()
        self._is_known = saved[:1] == [_ALGORITHM]
        self._value = saved[1] if self._is_known else 0

    def start_replay(self, saved: list[Any]) -> None:
        _validate_saved(saved)
        self._expected = saved

    def record_skipped(self, element: Any, position: int) -> None:
        """After `add`, pass the replay's element number `position` to a migrated algorithm."""
        if self._expected and (update := LEGACY_REPLAY_CHECKSUMS.get(self._expected[0])):
            self._legacy_value = update(self._legacy_value, element, position)

    def finish_replay(self, prefix: str, position: int) -> None:
        """Raise `CheckpointError` unless the `position` replayed elements are the saved ones."""
        if self._expected:
            algorithm, expected = self._expected
            self._hash_pending()
            if expected != (self._value if algorithm == _ALGORITHM else self._legacy_value):
                raise CheckpointError(
                    f"cannot replay {prefix}: its first {position} elements differ from those "
                    "that it yielded before the checkpoint, so skipping them could duplicate or "
                    "omit elements. Make the source's order and values deterministic. If only "
                    "values differ, as with timestamps or random augmentation, pass verify=False: "
                    'from_iterable(source, resume="replay", verify=False)'
                )
        self._expected = None


def _validate_saved(saved: list[Any]) -> None:
    match saved:
        case []:
            return
        case [str(algorithm), value] if algorithm in LEGACY_REPLAY_CHECKSUMS or (
            algorithm == _ALGORITHM and type(value) is int
        ):
            return
    raise CheckpointError(
        f"the saved replay checksum must be [] or [algorithm, value], got {saved!r:.100}"
    )
