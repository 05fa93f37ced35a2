"""The stored names that belong to no plan: codec tags, error classes, job keys and cache files.

Changing one makes stored data unreadable, and needs a migration.
"""

import re

import msgpack

import aiopipe as ap
from aiopipe.checkpoint.codecs.core import _DECODERS, Encoder
from aiopipe.elements import registry
from aiopipe.elements.structure import FROZEN_DICT_TYPES
from aiopipe.execution.backends.process import WorkerDied
from aiopipe.operators.cache.file_format import CacheReader

CODEC_TAGS = {
    *("int", "str", "bytearray", "complex", "range", "slice", "Decimal", "Fraction", "UUID"),
    *("tuple", "set", "frozenset", "dict", "deque", "namespace", "namedtuple"),
    *("Counter", "OrderedDict", "defaultdict", "dicts", "tuples", "chunks"),
    *("date", "time", "datetime", "timedelta", "timezone", "ZoneInfo"),
    *("Path", "PurePosixPath", "PureWindowsPath", "registered", "error", "failure"),
    *("dtype", "scalar", "scalars", "array", "arrays", "ragged", "masked", "generator"),
    *("jax array", "pandas", "tensor", "tensor subclass"),
}


def test_codec_tags_are_unchanged():
    assert set(_DECODERS) == CODEC_TAGS | ({"frozendict"} if FROZEN_DICT_TYPES else set())


def test_error_class_names_are_unchanged():
    expected = {
        ap.CheckpointError: "aiopipe.errors.CheckpointError",
        ap.EndOfStream: "aiopipe.errors.EndOfStream",
        ap.ExternalStateError: "aiopipe.errors.ExternalStateError",
        ap.GraphError: "aiopipe.errors.GraphError",
        ap.LateError: "aiopipe.errors.LateError",
        ap.SpecError: "aiopipe.errors.SpecError",
        WorkerDied: "aiopipe.calling.processes.WorkerDied",
    }
    assert {cls: registry.get_qualified_name(cls) for cls in expected} == expected


def test_spec_identity_and_encoding_are_unchanged():
    spec = ap.Spec("float32", (None, 3))
    assert repr(spec) == "Spec(float32, (None, 3))"  # Part of a reader's stored identity.
    assert Encoder().encode(spec)["v"][0] == "aiopipe.Spec"


async def test_job_checkpoint_keys_are_unchanged(tmp_path):
    await ap.range(3).write_jsonl(tmp_path / "output", checkpoint=tmp_path / "checkpoint")
    state = msgpack.unpackb((tmp_path / "checkpoint").read_bytes())["state"]
    fields = ["position", "records", "learned", "output", "place", "finished", "calls", "rejected"]
    fields += ["failures", "dead_letter_output", "dead_letter_location", "stopped", "commit_time"]
    fields += ["run_id", "run_start_time", "run_start_records"]
    assert set(state) == {f"Job:{field}" for field in fields}


def test_cache_file_names_are_unchanged(tmp_path):
    def list_names():
        return {re.sub("[0-9a-f]{32}", "TOKEN", path.name) for path in tmp_path.iterdir()}

    with ap.range(3).cache(tmp_path).iterator() as iterator:
        next(iterator)
        assert list_names() == {"aiopipe.cache.TOKEN.draft", "aiopipe.cache.TOKEN.draft.lock"}
        list(iterator)
    assert list_names() == {"aiopipe.cache", "aiopipe.cache.lock"}
    assert (tmp_path / "aiopipe.cache").read_bytes().startswith(b"aiopipe cache\n")


def test_cache_header_keys_are_unchanged(tmp_path):
    (tmp_path / "input.txt").write_text("a")
    factor = 2
    lines = ap.read_lines(tmp_path / "input.txt").map(lambda line: line * factor)
    list(ap.mix([lines], [1], seed=0).cache(tmp_path))
    with (tmp_path / "aiopipe.cache").open("rb") as file:
        header = CacheReader(file).header
    assert set(header) == {"pipeline", "version", "fingerprints", "files", "inner_files"}
    assert {entry["stage"]: set(entry["identity"]) for entry in header["pipeline"]} == {
        "Cache::Mix": {"seed", "stop_on_empty", "weights"},
        "Cache::Mix::Map": {"fn", "ordered"},
        "Cache::Mix::Map::ReadLines": {"encoding", "the digest of its paths"},
    }
    assert set(header["files"]["Cache::Mix::Map::ReadLines"]) == {"identity", "consumed"}
    fingerprints = header["fingerprints"][0]
    assert set(fingerprints) == {"functions", "data"}
    components = fingerprints["functions"]["Cache::Mix::Map"]["fn"]
    assert set(components) == {"python:", "function:", "code:<lambda>", "variable:factor"}
