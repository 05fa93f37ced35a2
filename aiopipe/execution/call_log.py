"""The calls that a job has completed since the position in its checkpoint.

A position after an error cannot be saved, because the rerun must retry the failed element. The job
saves an earlier position together with this log. The rerun passes through the same elements again,
and a map takes the logged result for an equal input instead of calling its function.
"""

import hashlib
import itertools
import threading
from collections import deque
from typing import Any

import msgpack

from aiopipe.checkpoint.codecs.core import Encoder, decode
from aiopipe.core.call_tracker import CallTracker
from aiopipe.elements.copying import snapshot
from aiopipe.errors import CheckpointError
from aiopipe.execution.work_item import UNSET

# Calls beyond these limits are not logged, so a rerun repeats them. The limits bound the memory
# between two commits, and the cost for calls that take microseconds.
MAX_CALL_COUNT = 32768
MAX_BYTES = 64 << 20

type EncodedCall = tuple[str, bytes, bytes]
"""The stage's prefix, the digest of the input, and the packed result."""

_FIELD_COUNT = 4  # Of a logged call: its prefix, argument, result and byte count.


class CallLog:
    """Every method is thread-safe. The index of a call is its position among this run's calls."""

    def __init__(self) -> None:
        self.call_count = 0
        """How many calls this run has logged, including discarded ones."""
        self.restored_results: dict[str, dict[bytes, deque[bytes]]] = {}
        """The unused results of earlier runs, by stage prefix and input digest."""
        self.indices_in_use: set[int] = set()
        """The calls whose results the stages after a sequential map are processing. If those fail,
        the result may be the cause, so a rerun computes it with a function that may be fixed."""
        self.tracker = CallTracker()
        """The tracker of the job's calls. After a requested stop, no result is suspect."""
        # The list is flat, since an object per call would double the garbage collector's work.
        self._fields: list[Any] = []
        self._discarded_count = 0
        self._max_call_count = MAX_CALL_COUNT
        self._free_bytes = MAX_BYTES
        self._lock = threading.Lock()

    def copy_argument(self, argument: Any, byte_count: int) -> Any:
        """Return a copy for `record_call`, or `UNSET` if the call cannot be logged."""
        if self.call_count >= self._max_call_count or byte_count > self._free_bytes:
            return UNSET
        try:
            return snapshot(argument)
        except Exception:  # A registered encoder failed. A rerun repeats the call.
            return UNSET

    def record_call(self, prefix: str, argument: Any, result: Any, byte_count: int) -> int | None:
        """Log a call, and return its index, or `None` if it cannot be logged.

        Nothing may change `argument` afterwards; `result` is copied.
        """
        if self.call_count >= self._max_call_count or byte_count > self._free_bytes:
            return None
        if argument is UNSET:
            return None
        try:
            result = snapshot(result)
        except Exception:  # A registered encoder failed. A rerun repeats the call.
            return None
        with self._lock:
            self._fields += (prefix, argument, result, byte_count)
            self._free_bytes -= byte_count
            index = self.call_count
            self.call_count = index + 1
        return index

    def discard_calls(self, call_count: int) -> None:
        """Forget the first `call_count` calls of this run, which a saved position covers."""
        with self._lock:
            end_offset = self._get_field_offset(call_count)
            self._free_bytes += sum(self._fields[_FIELD_COUNT - 1 : end_offset : _FIELD_COUNT])
            del self._fields[:end_offset]
            self._discarded_count += end_offset // _FIELD_COUNT
            self._max_call_count = self._discarded_count + MAX_CALL_COUNT
        # An error that a later stage handles can leave an index behind.
        self.indices_in_use -= {index for index in self.indices_in_use.copy() if index < call_count}

    def _get_field_offset(self, index: int) -> int:
        return _FIELD_COUNT * max(0, index - self._discarded_count)

    def encode_calls(self, start_index: int, end_index: int) -> list[EncodedCall]:
        """Encode that range of this run's calls, and the unused calls of earlier runs."""
        with self._lock:
            start_index = max(start_index, self._discarded_count)
            start_offset = self._get_field_offset(start_index)
            fields = self._fields[start_offset : self._get_field_offset(end_index)]
            unused_calls = [
                (prefix, digest, result)
                for prefix, results_by_digest in self.restored_results.items()
                for digest, results in results_by_digest.items()
                for result in results
            ]
        encoded_calls = []
        calls = itertools.batched(fields, _FIELD_COUNT, strict=True)
        for index, (prefix, argument, result, _) in enumerate(calls, start_index):
            if index in self.indices_in_use and not self.tracker.is_stop_requested:
                continue
            try:
                encoded_calls.append((prefix, _compute_digest(argument), _pack_value(result)))
            except CheckpointError:  # A value has no encoding. A rerun repeats the call.
                continue
        return encoded_calls + unused_calls

    def restore_calls(self, calls: list[Any]) -> None:
        """Load what `encode_calls` returned in an earlier run."""
        for call in calls:
            if type(call) is not tuple or tuple(map(type, call)) != (str, bytes, bytes):
                raise CheckpointError("cannot restore the completed calls: they are corrupt")
            prefix, digest, result = call
            results_by_digest = self.restored_results.setdefault(prefix, {})
            results_by_digest.setdefault(digest, deque()).append(result)

    def take_result(self, prefix: str, argument: Any) -> Any:
        """Remove and return an earlier run's result for `argument`, or return `UNSET`.

        Each result is used once, so equal inputs keep their separate results.
        """
        try:
            digest = _compute_digest(argument)
        except CheckpointError:
            return UNSET
        with self._lock:
            results_by_digest = self.restored_results.get(prefix, {})
            if digest not in results_by_digest:
                return UNSET
            packed_result = results_by_digest[digest].popleft()
            if not results_by_digest[digest]:
                del results_by_digest[digest]
            if not results_by_digest:
                del self.restored_results[prefix]
        return decode(msgpack.unpackb(packed_result))


def _pack_value(value: Any) -> bytes:
    packed: bytes = msgpack.packb(Encoder().encode(value))
    return packed


def _compute_digest(value: Any) -> bytes:
    return hashlib.blake2b(_pack_value(value), digest_size=16).digest()
