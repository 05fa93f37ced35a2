"""The blob: one msgpack map with a version, the pipeline's description, its state and a checksum.

The checksum is the last entry. It is the CRC-32 of every byte before its own four.
"""

import types
import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import msgpack

from aiopipe.checkpoint.migrations import migrate_checkpoint
from aiopipe.elements.redaction import redact_identity
from aiopipe.errors import CheckpointError

FORMAT = "aiopipe"
VERSION = 2
HEADER_SIZE = 64

type PipelineDescription = list[dict[str, Any]]
"""One entry per stage, consumer first: its `stage` prefix, a `label`, and its `identity`."""


class CheckpointContents(NamedTuple):
    pipeline: PipelineDescription
    state: dict[str, Any]
    """Encoded values, by `prefix:field`."""
    buffered: Mapping[str, int] = types.MappingProxyType({})
    """The number of elements buffered in each stage, for `aiopipe inspect`."""


def _get_entries(contents: CheckpointContents) -> dict[str, Any]:
    """Return the blob's top-level map, with a placeholder for the checksum."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "pipeline": contents.pipeline,
        "state": contents.state,
        "buffered": contents.buffered,
        "checksum": bytes(4),
    }


def pack(contents: CheckpointContents) -> bytes:
    packer = msgpack.Packer(autoreset=False, default=dict)
    try:
        packer.pack(_get_entries(contents))
    except ValueError as error:
        raise CheckpointError(f"cannot save a value of 4 GiB or more ({error})") from None
    with packer.getbuffer() as packed, packed[:-4] as body:
        return b"".join((body, _compute_checksum(body)))


class PackedValue(NamedTuple):
    """A state value that is already serialized, for `pack_large`."""

    fragments: list[bytes]


def wrap_bytes(data: bytes) -> PackedValue:
    """Return `data` as a msgpack bin 32, without copying it."""
    if len(data) >= 2**32:
        raise CheckpointError(f"cannot save a value of 4 GiB or more, got {len(data)} bytes")
    return PackedValue([b"\xc6" + len(data).to_bytes(4, "big"), data])


def pack_large(contents: CheckpointContents) -> bytes:
    """Like `pack`, for a state with `PackedValue`s, which are copied without holding the GIL."""
    packer = msgpack.Packer(default=dict)
    entries = _get_entries(contents)
    fragments = [packer.pack_map_header(len(entries))]
    for name, entry in entries.items():
        fragments.append(packer.pack(name))
        if name != "state":
            fragments.append(packer.pack(entry))
            continue
        fragments.append(packer.pack_map_header(len(contents.state)))
        for key, value in contents.state.items():
            fragments.append(packer.pack(key))
            fragments += value.fragments if type(value) is PackedValue else [packer.pack(value)]
    fragments[-1] = fragments[-1][:-4]
    checksum = 0
    for fragment in fragments:
        checksum = zlib.crc32(fragment, checksum)
    return b"".join([*fragments, checksum.to_bytes(4, "big")])


def unpack(blob: bytes) -> CheckpointContents:
    """Validate, decode and migrate `blob`. Raise `CheckpointError` if it is invalid."""
    try:
        data = msgpack.unpackb(blob)
    except ValueError, TypeError, msgpack.UnpackException:
        data = None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        check_magic(bytes(blob[:HEADER_SIZE]))
        raise CheckpointError("the checkpoint is corrupt or truncated")
    version = data.get("version")
    if type(version) is int and version > VERSION:
        raise CheckpointError(
            f"the checkpoint has format version {version}, which is newer than the {VERSION} "
            "that this aiopipe reads; upgrade aiopipe"
        )
    if data.get("checksum") != _compute_checksum(memoryview(blob)[:-4]):
        raise CheckpointError("the checkpoint is corrupt: its checksum does not match")
    pipeline = data.get("pipeline")
    state = data.get("state")
    has_version = type(version) is int and version >= 1
    if not has_version or not is_description(pipeline) or not isinstance(state, dict):
        raise CheckpointError("the checkpoint is corrupt: it lacks a version, pipeline or state")
    if not all(isinstance(key, str) for key in state):
        raise CheckpointError("the checkpoint is corrupt: its state has a key that is not text")
    buffered = data.get("buffered")
    if not isinstance(buffered, dict) or any(
        (type(key), type(count)) != (str, int) for key, count in buffered.items()
    ):
        raise CheckpointError("the checkpoint is corrupt: it lacks the sizes of its buffers")
    try:
        migrate_checkpoint(data["version"], data["pipeline"], state)
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"the checkpoint of version {version} is corrupt") from error
    return CheckpointContents(data["pipeline"], state, buffered)


def check_magic(header: bytes) -> None:
    """Raise `CheckpointError` unless `header`, the first `HEADER_SIZE` bytes, starts a blob."""
    if not header[1:].startswith(msgpack.packb("format") + msgpack.packb(FORMAT)):
        raise CheckpointError("this is not an aiopipe checkpoint")


def is_description(data: Any) -> bool:
    field_types = {"stage": str, "label": str, "identity": dict}
    return isinstance(data, list) and all(
        isinstance(entry, dict)
        and all(isinstance(entry.get(key), cls) for key, cls in field_types.items())
        for entry in data
    )


def check_pipelines_match(saved: PipelineDescription, current: PipelineDescription) -> None:
    """Raise `CheckpointError`, naming the stage and the difference, unless the pipelines match."""
    if [entry["stage"] for entry in saved] != [entry["stage"] for entry in current]:
        index = 0
        while _get_stage_prefix(saved, index) == _get_stage_prefix(current, index):
            index += 1
        raise CheckpointError(
            f"the checkpoint is of another pipeline: it has {_get_stage_prefix(saved, index)} "
            f"where this one has {_get_stage_prefix(current, index)}"
        )
    for saved_entry, current_entry in zip(saved, current, strict=True):
        check_identities_match(saved_entry["identity"], current_entry)


def pipelines_match(saved: PipelineDescription, current: PipelineDescription) -> bool:
    return len(saved) == len(current) and all(
        saved_entry["stage"] == entry["stage"]
        and find_changed_key(saved_entry["identity"], entry) is None
        for saved_entry, entry in zip(saved, current, strict=True)
    )


def find_changed_key(
    saved_identity: dict[str, Any], entry: dict[str, Any], ignored_keys: Collection[str] = ()
) -> str | None:
    """Return a key whose value differs between `saved_identity` and the identity of `entry`."""
    for key in {**saved_identity, **entry["identity"]}:
        saved_value = redact_identity(saved_identity.get(key))  # Version 1 stored it verbatim.
        is_equal = msgpack.packb(saved_value) == msgpack.packb(entry["identity"].get(key))
        if not is_equal and key not in ignored_keys:
            return str(key)
    return None


def check_identities_match(
    saved_identity: dict[str, Any], entry: dict[str, Any], ignored_keys: Collection[str] = ()
) -> None:
    """Raise `CheckpointError`, naming the stage and the values, if `find_changed_key` finds one."""
    key = find_changed_key(saved_identity, entry, ignored_keys)
    if key is not None:
        raise CheckpointError(
            f"the checkpoint does not match {entry['stage']}: "
            f"{key} was {redact_identity(saved_identity.get(key))!r:.200} when it was saved, "
            f"and is {entry['identity'].get(key)!r:.200} now"
        )


def _get_stage_prefix(description: PipelineDescription, index: int) -> str:
    return str(description[index]["stage"]) if index < len(description) else "no further stage"


def _compute_checksum(body: memoryview) -> bytes:
    return zlib.crc32(body).to_bytes(4, "big")
