"""Upgrades of stored data from earlier format versions.

All knowledge of earlier versions is in this module. The rest of the package reads and writes only
the current version.
"""

import contextlib
import hashlib
import marshal
import re
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from aiopipe.checkpoint.codecs.core import Encoder, decode
from aiopipe.elements.fingerprint import hash_sample, sample_value
from aiopipe.elements.structure import SCALAR_TYPES, iter_leaves

type Migration = Callable[[list[dict[str, Any]], dict[str, Any]], None]
"""Changes a checkpoint's pipeline description and encoded state in place."""


def _update_first_element_digest(value: Any, element: Any, position: int) -> Any:
    return hash_sample(sample_value(element)) if position == 1 else value


def _update_sampled_checksum(value: Any, element: Any, position: int) -> Any:
    if type(element) in SCALAR_TYPES or position < 16 or position % 16 == 0:
        with contextlib.suppress(Exception):  # Version 1 left out what it could not sample.
            return zlib.crc32(marshal.dumps(sample_value(element), 2), value)
    return value


LEGACY_REPLAY_CHECKSUMS: dict[str, Callable[[Any, Any, int], Any]] = {
    "first": _update_first_element_digest,
    "trail": _update_sampled_checksum,
}
"""How version 1 verified a replay, by field name. Each starts at 0, and positions count from 1."""


def _add_replay_checksums(pipeline: list[dict[str, Any]], state: dict[str, Any]) -> None:
    """Give each source and inner generator a `checksum` field, empty if version 1 stored none."""
    for key, value in list(state.items()):
        prefix, _, field = key.rpartition(":")
        is_iterable = prefix.endswith("::FromIterable")
        if is_iterable and field in LEGACY_REPLAY_CHECKSUMS:
            state[f"{prefix}:checksum"] = [field, state.pop(key)]
        elif is_iterable and field == "idle":
            match value:
                case {"$": "tuple", "v": [_, _, _] as fields}:  # Of a one-shot iterator.
                    fields.append([])
        elif is_iterable or prefix.endswith("::FromQueue") or field == "generated":
            state.setdefault(f"{prefix}:checksum", [])


def _add_unread_mix_inputs(pipeline: list[dict[str, Any]], state: dict[str, Any]) -> None:
    """Version 1 did not record which inputs of a mix had yielded, so assume that all had."""
    for key in list(state):
        if key.endswith("::Mix:turn"):
            state[f"{key.removesuffix('turn')}unread"] = []


def _add_job_fields(pipeline: list[dict[str, Any]], state: dict[str, Any]) -> None:
    if "Job:position" in state:
        state["Job:calls"] = []
        state["Job:rejected"] = False
        state["Job:failures"] = 0
        state["Job:dead_letter_output"] = None
        state["Job:dead_letter_location"] = ""
        state["Job:stopped"] = False
        state["Job:commit_time"] = 0.0
        state["Job:run_start_time"] = 0.0
        state["Job:run_start_records"] = 0


_FILE_STAGE_KEY = re.compile(
    r"::(ListFiles|Read(Lines|Jsonl|Csv|Parquet|Tfrecord|Tar))[^:]*:files\Z"
)


def _migrate_input_files(pipeline: list[dict[str, Any]], state: dict[str, Any]) -> None:
    """Version 1 has a file identity in display text, and no checksums of consumed bytes."""
    for key in filter(_FILE_STAGE_KEY.search, list(state)):
        # Malformed state stays as it is, for the stage to reject.
        with contextlib.suppress(TypeError, ValueError, LookupError):
            if state[key] == []:
                state[key] = {}
                continue
            file_count, has_sizes, texts, samples = decode(state[key])
            groups = [_parse_file_group(text, has_sizes, file_count > 32) for text in texts]
            identity = [file_count, has_sizes, groups, [[*sample, None] for sample in samples]]
            state[key] = Encoder().encode({"identity": identity, "consumed": None})


def _parse_file_group(text: str, has_sizes: bool, has_digest: bool) -> list[Any]:
    file = r"(.*) \((\d+) bytes\)" if has_sizes else r"(.*)()"
    pattern = rf"{file} to {file}, digest (\w+)" if has_digest else file
    if not (match := re.fullmatch(pattern, text, re.DOTALL)):
        raise ValueError(f"expected a group of files, got {text!r:.100}")
    fields: Any = match.groups() if has_digest else (*match.groups(), *match.groups(), None)
    first_name, first_size, last_name, last_size, digest = fields
    if not has_sizes:
        return [first_name, None, last_name, None, digest]
    return [first_name, int(first_size), last_name, int(last_size), digest]


def encode_file_identity_as_version_1(identity: list[Any]) -> list[Any]:
    """Return the form of `Identity.saved()` of which a version 1 cache stored a digest."""
    file_count, has_sizes, groups, samples = identity
    texts = []
    for first_name, first_size, last_name, last_size, group_digest in groups:
        first = f"{first_name} ({first_size} bytes)" if has_sizes else first_name
        last = f"{last_name} ({last_size} bytes)" if has_sizes else last_name
        texts.append(f"{first} to {last}, digest {group_digest}" if group_digest else first)
    return [file_count, has_sizes, texts, [sample[:5] for sample in samples]]


def _add_inner_files(pipeline: list[dict[str, Any]], state: dict[str, Any]) -> None:
    """Give each disk cache an `inner_files` field."""
    for key in list(state):
        if key.endswith("::DiskCache:token"):
            state[f"{key.removesuffix(':token')}:inner_files"] = []


_CHECKPOINT_MIGRATIONS: dict[int, list[Migration]] = {
    1: [
        _migrate_input_files,
        _add_job_fields,
        _add_replay_checksums,
        _add_inner_files,
        _add_unread_mix_inputs,
    ]
}
"""The steps that upgrade a checkpoint from each version to the next."""


def migrate_checkpoint(version: int, pipeline: list[dict[str, Any]], state: dict[str, Any]) -> None:
    """Upgrade the `pipeline` and `state` of a checkpoint of `version` in place."""
    for source_version, migrations in _CHECKPOINT_MIGRATIONS.items():
        if source_version >= version:
            for migrate in migrations:
                migrate(pipeline, state)


def migrate_graph_nodes(version: int, nodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the `nodes` of a graph of `version` in the current format.

    Version 1 required a deterministic input before `split`, `shard` and `skip` without a parameter
    to declare it, so each `ignore_errors` before one of those becomes `deterministic=True`. It
    also had a `Rebatch` plan for `batch` after `unbatch`, with the arguments and state of `Batch`.
    """
    if version > 1:
        return nodes
    nodes = [{**node, "plan": "Batch"} if node["plan"] == "Rebatch" else node for node in nodes]
    divided_indices: set[int] = set()
    for index, node in reversed(list(enumerate(nodes))):
        if index in divided_indices or node["plan"] in ("Split", "Shard", "Skip"):
            for argument in node["arguments"].values():
                divided_indices.update(argument.get("inputs", [argument.get("input")]))
        if index in divided_indices and node["plan"] == "IgnoreErrors":
            arguments = {**node["arguments"], "deterministic": {"value": True}}
            nodes[index] = {**node, "arguments": arguments}
    return _allow_version_1_overlap(nodes)


def _allow_version_1_overlap(nodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Add `allow_overlap=True` to each `split`, `shard` and `skip` that could fail validation."""
    inputs = [
        {
            index
            for value in node["arguments"].values()
            for index in value.get("inputs", [value.get("input")])
        }
        for node in nodes
    ]
    repeated: set[int] = set()
    for index, node in reversed(list(enumerate(nodes))):
        if index in repeated or node["plan"] == "Repeat":
            repeated |= inputs[index]
    varies_by_run: set[int] = set()
    varies_by_epoch: set[int] = set()
    migrated = list(nodes)
    for index, node in enumerate(nodes):
        name = node["plan"]
        arguments = node["arguments"]
        is_unordered = name == "Merge" or arguments.get("ordered") == {"value": False}
        if is_unordered or "max_wait" in arguments or inputs[index] & varies_by_run:
            varies_by_run.add(index)
        is_shuffle = name in ("Shuffle", "BufferShuffle", "ShuffleFiles")
        is_random = name in ("Mix", "RandomMap") or (is_shuffle and "reshuffle" not in arguments)
        if is_random or inputs[index] & varies_by_epoch:
            varies_by_epoch.add(index)
        leaks = name == "Skip" and index in repeated and index in varies_by_epoch
        if leaks or (name in ("Split", "Shard", "Skip") and index in varies_by_run):
            migrated[index] = {**node, "arguments": {**arguments, "allow_overlap": {"value": True}}}
    return migrated


def migrate_cache_header(version: int, header: dict[str, Any]) -> None:
    """Upgrade the header of a cache of `version` in place.

    Version 1 keyed its digests by English sentences. Those of functions cannot be computed again,
    so only those of the input remain, as `sample_digests` by prefix.
    """
    if version == 1:
        migrate_checkpoint(version, header["pipeline"], {})
        digests = {}
        for key, value in header.pop("evidence").items():
            prefix, separator, _ = key.partition(": it was filled from other ")
            if separator:
                digests[prefix] = value
        header.update(version=None, inner_files=[], sample_digests=digests)


def hash_repr(value: Any) -> str:
    """Return the digest with which cache headers of every version identify plain values."""
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


def hash_version_1_data(data: Any, *, is_arrays: bool) -> str:
    """Return the digest that a version 1 cache stored for a list, or for a structure of arrays."""
    if is_arrays:
        arrays = [array for _, array in sorted(iter_leaves(data), key=lambda leaf: leaf[0])]
        in_memory = [array for array in arrays if not isinstance(array, np.memmap)]
        return hash_repr(list(map(_hash_version_1_array, in_memory)))
    items = data if type(data) in (list, tuple) else ()
    chunks = (items[start : start + 1024] for start in range(0, len(items), 1024))
    return hash_repr([hash_repr(list(map(sample_value, chunk))) for chunk in chunks])


def _hash_version_1_array(array: np.ndarray[Any, Any]) -> str:
    hasher = hashlib.sha256(ascii((array.dtype.str, array.shape)).encode())
    row_count = max(1, (1 << 22) // max(1, array[:1].nbytes))
    for start in range(0, len(array), row_count):
        chunk = array[start : start + row_count]
        if array.dtype.hasobject:
            hasher.update(ascii(list(map(sample_value, chunk.ravel().tolist()))).encode())
        else:
            hasher.update(chunk.tobytes())
    return hasher.hexdigest()
