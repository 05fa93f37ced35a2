"""A copy-on-write snapshot of a large buffer, which another thread encodes in chunks."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import msgpack

from aiopipe.checkpoint.blob import PackedValue, wrap_bytes
from aiopipe.checkpoint.codecs.core import Encoder
from aiopipe.checkpoint.gil import iter_with_gil_releases
from aiopipe.elements.copying import snapshot

MIN_LENGTH = 16384
"""A shorter buffer is encoded immediately, which takes a few milliseconds."""
_PACKED_NONE = msgpack.packb(None)


class BufferSnapshot:
    """The values of a buffer at one moment. Taking it copies only references.

    Unless the values are immutable, the stage calls `preserve_value` before one leaves its buffer
    or changes its index.
    """

    chunk_length = 1024  # Each C call on a chunk holds the GIL, and so blocks the event loop.
    first_index = 0
    """The index by which the stage refers to the first value. A queue uses its position."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._container_type = type(values)
        self._values = list(values)
        self._is_preserved = bytearray(len(self._values))
        self._active_indices = range(0)  # The chunk that is being encoded.
        self._condition = threading.Condition()

    def preserve_value(self, index: int) -> None:
        """Make the snapshot independent of the object that the buffer had at `index`."""
        index -= self.first_index
        if index >= len(self._is_preserved) or self._is_preserved[index]:
            return
        self._is_preserved[index] = True
        with self._condition:
            self._condition.wait_for(lambda: index not in self._active_indices)
            if index >= self._active_indices.stop:
                self._values[index] = snapshot(self._values[index])

    def encode_values(self) -> PackedValue:
        """Return the encoded buffer. Call it once, on any thread."""
        assert self._active_indices.stop == 0, "the values were released by an earlier call"
        chunks = []
        length = len(self._values)
        try:
            for start in iter_with_gil_releases(range(0, length, self.chunk_length)):
                stop = min(start + self.chunk_length, length)
                self._set_active_indices(range(start, stop))
                chunks.append(self.encode_chunk(self._values[start:stop]))
                # Freeing all the copies at the end would be one long call.
                self._values[start:stop] = [None] * (stop - start)
        finally:
            self._set_active_indices(range(length, length))
        packer = msgpack.Packer()
        fragments = [_pack_tag("chunks"), packer.pack_array_header(len(chunks))]
        for chunk in chunks:
            fragments += wrap_bytes(chunk).fragments
        if self._container_type is set:
            fragments.insert(0, _pack_tag("set"))
        elif self._container_type is deque:  # Its payload is `[values, maxlen]`.
            fragments = [_pack_tag("deque"), packer.pack_array_header(2), *fragments, _PACKED_NONE]
        return PackedValue(fragments)

    def encode_chunk(self, values: list[Any]) -> bytes:
        packed: bytes = msgpack.packb(Encoder().encode(values))
        return packed

    def _set_active_indices(self, indices: range) -> None:
        with self._condition:
            self._active_indices = indices
            self._condition.notify_all()


def _pack_tag(tag: str) -> bytes:
    """Open the codec's map `{"$": tag, "v": payload}`, whose payload must follow."""
    packed: bytes = msgpack.packb({"$": tag, "v": None})
    return packed.removesuffix(_PACKED_NONE)


class SnapshotGroup(list[weakref.ref[BufferSnapshot]]):
    """The snapshots of one buffer that are still in use. It is a list for a fast truth test."""

    def add_snapshot(self, buffer_snapshot: BufferSnapshot) -> None:
        self.append(weakref.ref(buffer_snapshot, self.remove))

    def preserve_value(self, index: int) -> None:
        for reference in self[:]:  # Another thread may drop a snapshot.
            if buffer_snapshot := reference():
                buffer_snapshot.preserve_value(index)
