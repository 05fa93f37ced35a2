"""A copy-on-write snapshot of keyed state, which another thread encodes in chunks."""

import itertools
import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgpack
import numpy as np

from aiopipe.checkpoint.blob import PackedValue
from aiopipe.checkpoint.buffer_snapshot import BufferSnapshot
from aiopipe.checkpoint.codecs.core import Encoder
from aiopipe.checkpoint.gil import iter_with_gil_releases

if TYPE_CHECKING:
    from aiopipe.operators.keyed_state import KeyedEntry

_MAX_LIST_LENGTH = 1024  # A longer list in a row is encoded in chunks of its own.
_MAX_RUN_LENGTH = 64  # The temporary objects of more rows would trigger garbage collections.


class KeyedSnapshot(BufferSnapshot):
    """The rows of some entries at one moment. The entries are in order of `creation_index`.

    It creates no long-lived object per entry that the garbage collector tracks. Those would cause
    a full collection, which blocks the event loop for 100 ms per million objects.
    """

    def __init__(self, entries: Collection[KeyedEntry]) -> None:
        super().__init__(())
        # The garbage collector would traverse a new list twice, for 30 ms per million entries.
        self._values = np.fromiter(entries, object, len(entries))  # type: ignore[assignment]
        self._unencoded_indices = range(self._values[-1].creation_index + 1 if entries else 0)
        self._rows: dict[int, Sequence[Any]] = {}
        """By creation index, the preserved rows that share their elements with the entries."""
        self._packed_rows: dict[int, bytes] = {}
        self._error: Exception | None = None
        self._row_lock = threading.Lock()
        self._encoding_lock = threading.Lock()

    def _needs_row(self, entry: KeyedEntry) -> bool:
        index = entry.creation_index
        return index in self._unencoded_indices and index not in self._packed_rows

    def preserve_row(self, entry: KeyedEntry) -> None:
        """Keep the current row of `entry`, without waiting for a chunk to be encoded."""
        if self._needs_row(entry) and entry.creation_index not in self._rows:
            with self._row_lock:
                self._rows[entry.creation_index] = entry.get_saved_row()

    def preserve_entry(self, entry: KeyedEntry) -> None:
        """Encode the row of `entry`. An error in doing so is raised by `encode_values`."""
        if not self._needs_row(entry):
            return
        with self._encoding_lock:
            if self._needs_row(entry):
                try:
                    self._packed_rows[entry.creation_index] = _pack_rows([self._get_row(entry)])
                except Exception as error:
                    self._error = error
                    self._unencoded_indices = range(0)

    def _get_row(self, entry: KeyedEntry) -> Sequence[Any]:
        return self._rows.get(entry.creation_index) or entry.get_saved_row()

    def encode_chunk(self, values: list[Any]) -> bytes:
        parts = []
        with self._encoding_lock:
            if self._error:
                raise self._error
            for is_packed, group in itertools.groupby(values, self._is_packed):
                if is_packed:
                    parts += [self._packed_rows[entry.creation_index] for entry in group]
                else:
                    parts += map(
                        self._pack_run, itertools.batched(group, _MAX_RUN_LENGTH, strict=False)
                    )
            stop = self._unencoded_indices.stop
            self._unencoded_indices = range(values[-1].creation_index + 1, stop)
            for entry in values:
                self._rows.pop(entry.creation_index, None)
                self._packed_rows.pop(entry.creation_index, None)
        packed: bytes = msgpack.packb(_RowEncoder().encode(_PackedList(parts)))
        return packed

    def _is_packed(self, entry: KeyedEntry) -> bool:
        return entry.creation_index in self._packed_rows

    def _pack_run(self, entries: Sequence[KeyedEntry]) -> bytes:
        with self._row_lock:
            rows = list(map(self._get_row, entries))
        return _pack_rows(rows)

    def encode_values(self) -> PackedValue:
        try:
            return super().encode_values()
        finally:
            self._unencoded_indices = range(0)


def _pack_rows(rows: list[Sequence[Any]]) -> bytes:
    if any(map(_is_long_list, itertools.chain.from_iterable(rows))):
        rows = [tuple(map(_pack_if_long, row)) for row in rows]
    packed: bytes = msgpack.packb(_RowEncoder().encode(rows))
    return packed


class _PackedList(NamedTuple):
    chunks: list[bytes]


class _RowEncoder(Encoder):
    def encode_tagged(self, value: Any) -> tuple[str, Any]:
        if type(value) is _PackedList:
            return "chunks", value.chunks
        return super().encode_tagged(value)


def _is_long_list(value: Any) -> bool:
    return type(value) is list and len(value) > _MAX_LIST_LENGTH


def _pack_if_long(value: Any) -> Any:
    if not _is_long_list(value):
        return value
    chunks = []
    for start in iter_with_gil_releases(range(0, len(value), _MAX_LIST_LENGTH)):
        chunks.append(msgpack.packb(Encoder().encode(value[start : start + _MAX_LIST_LENGTH])))
    return _PackedList(chunks)
