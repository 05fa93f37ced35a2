"""A vectorized parser of Examples: numpy applies each step of the wire format to all records.

It accepts only the common layout, with the same features in each record and packed numbers. For any
other input the caller falls back to protobuf.
"""

from typing import Any, NamedTuple

import numpy as np

type Array = np.ndarray[Any, Any]

_FIELD_1_TAG = 0x0A  # The tags of length-delimited fields.
_FIELD_2_TAG = 0x12
_FIELD_3_TAG = 0x1A
_MAX_GATHER_SIZE = 64  # Up to this many bytes, a gather is faster than a slice for each record.
_MIN_RECORD_COUNT = 32  # For fewer records, numpy's cost per call exceeds the gain.


class FeatureColumn(NamedTuple):
    values: Any
    """The concatenated values of all records: an array, or a list of bytes."""
    counts: Array


class _UnsupportedLayoutError(Exception):
    pass


def _require_all(condition: Any) -> None:
    if not np.all(condition):
        raise _UnsupportedLayoutError


def parse_feature_columns(records: list[bytes]) -> dict[str, FeatureColumn] | None:
    """Return the features sorted by name, or `None` if the records are few or irregular."""
    if len(records) < _MIN_RECORD_COUNT:
        return None
    try:
        return _VectorizedParser(records).parse_columns()
    except _UnsupportedLayoutError, UnicodeDecodeError:
        return None


class _VectorizedParser:
    """A protobuf parser whose methods take the start and end offsets of many messages."""

    def __init__(self, records: list[bytes]) -> None:
        self.sizes = np.fromiter(map(len, records), np.int64, len(records))
        # A truncated field may be read past its end.
        self.blob = b"".join([*records, bytes(_MAX_GATHER_SIZE)])
        self.data = np.frombuffer(self.blob, np.uint8)

    def parse_columns(self) -> dict[str, FeatureColumn]:
        ends = self.sizes.cumsum()
        message_indices, starts, ends = self.parse_repeated_field(
            self.parse_single_field(ends - self.sizes, ends, _FIELD_1_TAG), ends
        )
        key_starts, key_ends = self.parse_field(starts, ends, _FIELD_1_TAG)
        starts = self.parse_single_field(key_ends, ends, _FIELD_2_TAG)
        record_count = len(self.sizes)
        feature_count = len(message_indices) // record_count
        _require_all(
            feature_count
            and np.array_equal(message_indices, np.arange(record_count).repeat(feature_count))
        )
        keys = sorted(self.slice_ranges(key_starts[:feature_count], key_ends[:feature_count]))
        key_indices = self.find_key_indices(keys, key_starts, key_ends).reshape(
            record_count, feature_count
        )
        order = key_indices.argsort(axis=1) + feature_count * np.arange(record_count)[:, None]
        _require_all(key_indices.ravel()[order] == np.arange(feature_count))
        return {
            key.decode(): self.parse_column(starts[entries], ends[entries])
            for key, entries in zip(keys, order.T, strict=True)
        }

    def find_key_indices(self, keys: list[bytes], starts: Array, ends: Array) -> Array:
        """Return the index of each name in the sorted `keys`, or -1."""
        key_indices = np.full(len(starts), -1)
        sizes = ends - starts
        for size in set(map(len, keys)) - {0}:
            indices = np.array([index for index, key in enumerate(keys) if len(key) == size])
            candidate_keys = np.array([keys[index] for index in indices], f"S{size}")
            selected = np.flatnonzero(sizes == size)
            names = self.create_sliding_view(size)[starts[selected]]
            nearest = candidate_keys[:-1].searchsorted(names)
            key_indices[selected] = np.where(candidate_keys[nearest] == names, indices[nearest], -1)
        return key_indices

    def create_sliding_view(self, size: int) -> Array:
        """Return a view whose item `n` is the `size` bytes at offset `n`."""
        return np.ndarray(len(self.blob) - size + 1, f"S{size}", self.blob, strides=(1,))

    def concatenate_ranges(self, starts: Array, sizes: Array) -> bytes:
        """Return the concatenated bytes of the ranges."""
        max_size = int(sizes.max())
        if max_size > _MAX_GATHER_SIZE or not max_size:
            return b"".join(self.slice_ranges(starts, starts + sizes))
        padded = self.create_sliding_view(max_size)[starts].view(np.uint8).reshape(-1, max_size)
        mask = np.arange(max_size, dtype=np.uint8) < sizes.astype(np.uint8)[:, None]
        packed: bytes = padded[mask].tobytes()
        return packed

    def parse_column(self, starts: Array, ends: Array) -> FeatureColumn:
        list_tag = self.data[starts[0]]
        _require_all(list_tag in (_FIELD_1_TAG, _FIELD_2_TAG, _FIELD_3_TAG))
        starts = self.parse_single_field(starts, ends, list_tag)
        if list_tag == _FIELD_1_TAG:
            message_indices, starts, ends = self.parse_repeated_field(starts, ends)
            return FeatureColumn(
                self.slice_ranges(starts, ends),
                np.bincount(message_indices, minlength=len(self.sizes)),
            )
        is_nonempty = starts < ends
        starts[is_nonempty] = self.parse_single_field(
            starts[is_nonempty], ends[is_nonempty], _FIELD_1_TAG
        )
        sizes = ends - starts
        packed = self.concatenate_ranges(starts, sizes)
        if list_tag == _FIELD_2_TAG:
            _require_all(sizes % 4 == 0)
            return FeatureColumn(np.frombuffer(packed, "<f4").astype(np.float32), sizes // 4)
        _require_all(self.data[ends[sizes > 0] - 1] < 0x80)
        values, last_indices = _decode_varints(np.frombuffer(packed, np.uint8))
        return FeatureColumn(values, np.diff(last_indices.searchsorted(sizes.cumsum()), prepend=0))

    def parse_field(self, starts: Array, ends: Array, tag: int) -> tuple[Array, Array]:
        """Return the content bounds of the first field of each message."""
        _require_all(self.data[starts] == tag)
        sizes = np.zeros_like(starts)
        is_continued = np.ones(len(starts), bool)
        starts = starts + 1
        for shift in (0, 7, 14, 21):
            byte = self.data[starts]
            sizes |= ((byte & 0x7F) * is_continued).astype(np.int64) << shift
            starts += is_continued
            is_continued &= byte >= 0x80
            if not is_continued.any():
                _require_all(starts + sizes <= ends)
                return starts, starts + sizes
        raise _UnsupportedLayoutError

    def parse_single_field(self, starts: Array, ends: Array, tag: int) -> Array:
        """Return the content offsets of messages that must consist of one field."""
        starts, stops = self.parse_field(starts, ends, tag)
        _require_all(stops == ends)
        return starts

    def parse_repeated_field(self, starts: Array, ends: Array) -> tuple[Array, Array, Array]:
        """Return the message index and the bounds of every occurrence of field 1, in order."""
        message_indices = np.arange(len(starts))
        occurrences = [np.empty((3, 0), np.int64)]
        while (is_unfinished := starts < ends).any():
            _require_all(len(occurrences) <= len(self.sizes))
            message_indices = message_indices[is_unfinished]
            ends = ends[is_unfinished]
            contents, starts = self.parse_field(starts[is_unfinished], ends, _FIELD_1_TAG)
            occurrences.append(np.stack([message_indices, contents, starts]))
        table = np.concatenate(occurrences, axis=1)
        message_indices, starts, ends = table[:, table[0].argsort(kind="stable")]
        return message_indices, starts, ends

    def slice_ranges(self, starts: Array, ends: Array) -> list[bytes]:
        blob = self.blob
        return [blob[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def _decode_varints(packed: Array) -> tuple[Array, Array]:
    """Return the decoded integers, and the index of the last byte of each."""
    last_indices = np.flatnonzero(packed < 0x80)
    sizes = np.diff(last_indices, prepend=-1)
    _require_all(sizes <= 10)
    values = packed[last_indices].astype(np.int64)
    min_size = sizes.min(initial=10)
    for distance in range(1, sizes.max(initial=0)):
        longer = np.flatnonzero(sizes > distance) if distance >= min_size else slice(None)
        values[longer] = values[longer] << 7 | packed[last_indices[longer] - distance] & 0x7F
    return values, last_indices
