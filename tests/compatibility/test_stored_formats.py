"""Checkpoints, jobs and caches as a release stored them. Every later release must open them.

Never change a file in data/stored. To add one for new operators or a new format:

    python -m tests.compatibility.test_stored_formats NAME
"""

import asyncio
import contextlib
import gzip
import sys
import tempfile
from pathlib import Path

import msgpack
import pytest

import aiopipe as ap
from aiopipe.testing import _format_value, outcomes
from tests.checkpoint.test_checkpoints import VALUES
from tests.contract import cases_mixing
from tests.contract.table import INPUT_FACTORIES, get_all_cases, remove_data_files
from tests.support.helpers import collect_outcomes, make_failing, run_pending_tasks, to_lists

DIRECTORY = Path(__file__).parents[1] / "data" / "stored"
STORED = [
    msgpack.unpackb(gzip.decompress(path.read_bytes())) for path in sorted(DIRECTORY.glob("*"))
]
CASES = {case.name: case for case in get_all_cases()}
FORMATS = ("jsonl", "csv", "parquet", "tfrecord")


def parametrize_stored(kind):
    return pytest.mark.parametrize(
        ("name", "stored"),
        [pytest.param(*entry, id=entry[0]) for file in STORED for entry in file[kind].items()],
    )


@pytest.fixture(scope="module", autouse=True)
def clean_up_data_files():
    yield
    remove_data_files()


def format_elements(case, elements):
    texts = [repr(element) for element in to_lists(elements)]
    return texts if case.ordered else sorted(texts)


def as_record(x):
    return {"x": x}


def start_job(kind, directory, fn):
    write = getattr(ap.range(9).map(fn).map(as_record), f"write_{kind}")
    return write(directory / f"out.{kind}", checkpoint=directory / "job", every=0)


def make_cached_dataset(directory, calls):
    def make(x):
        calls.append(x)
        return {"x": [x], "text": str(x)}

    return ap.range(9).map(make).cache(directory / "cache")


def restore_files(contents, directory):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def restore_cache_file(name, checkpoint):
    """Write the cache file that `checkpoint` was reading, which contains `range(7)`."""
    if name == "cache reading a folder":
        release = {1: "0.1.0", 2: "0.2.0"}[msgpack.unpackb(checkpoint)["version"]]
        content = (DIRECTORY.with_name("stored_caches") / f"{release}.cache").read_bytes()
        restore_files({"aiopipe.cache": content}, cases_mixing.get_cache_directory(7))


def test_every_operator_has_stored_checkpoints():
    stored = {name.split()[0] for file in STORED for name in file["checkpoints"]}
    assert {name.split()[0] for name in CASES} - stored == set()


@parametrize_stored("checkpoints")
async def test_stored_checkpoint_resumes(name, stored):
    case = CASES[name]
    for input_name, blob, remaining in stored:
        restore_cache_file(name, blob)
        assert (
            format_elements(
                case, await collect_outcomes(case.build(INPUT_FACTORIES[input_name]()), blob)
            )
            == remaining
        )


@parametrize_stored("values")
def test_stored_value_is_restored(name, stored):
    value = VALUES[int(name.split()[0])]
    assert _format_value(ap.range(1).iterator(stored).user_state["value"]) == _format_value(
        [[value] * 9, value]
    )


@parametrize_stored("jobs")
async def test_stored_job_resumes(name, stored, tmp_path):
    restore_files(stored, tmp_path)
    assert await start_job(name, tmp_path, make_failing(0, 1, 2, 3)) == 9
    read = getattr(ap, f"read_{name}")
    rows = read(tmp_path / f"out.{name}", **({"example": True} if name == "tfrecord" else {}))
    assert [int(*row["x"] if name == "tfrecord" else [row["x"]]) for row in rows] == list(range(9))


@parametrize_stored("caches")
def test_stored_cache_is_read_without_refill(name, stored, tmp_path):
    restore_files(stored, tmp_path)
    calls = []
    dataset = make_cached_dataset(tmp_path, calls)
    if name.startswith("cpython") and name != sys.implementation.cache_tag:
        with pytest.raises(ap.CheckpointError, match="version="):  # Its bytecode differs.
            list(dataset)
    else:
        assert list(dataset) == [{"x": [x], "text": str(x)} for x in range(9)]
    assert calls == []


async def create_checkpoints(case):
    stored = []
    for input_name in ["ready"] if case.source else ["suspending", "prefetched"]:
        for count in (0, 2, None):
            async with case.build(INPUT_FACTORIES[input_name]()).iterator() as iterator:
                await outcomes(iterator, count)
                await run_pending_tasks()
                blob = iterator.checkpoint()
                stored.append([input_name, blob, format_elements(case, await outcomes(iterator))])
    return stored


def create_value_checkpoint(value):
    iterator = ap.range(1).iterator()
    iterator.user_state["value"] = [[value] * 9, value]
    return iterator.checkpoint()


async def collect_files_written_by(run):
    with tempfile.TemporaryDirectory() as directory:
        with contextlib.suppress(ValueError):
            await run(Path(directory))
        paths = (path for path in sorted(Path(directory).rglob("*")) if path.is_file())
        return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


async def save_fixtures(name):
    contents = {
        "checkpoints": {name: await create_checkpoints(case) for name, case in CASES.items()},
        "values": {
            f"{index} {type(value).__name__}": create_value_checkpoint(value)
            for index, value in enumerate(VALUES)
        },
        "jobs": {
            kind: await collect_files_written_by(
                lambda directory, kind=kind: start_job(kind, directory, make_failing(4))
            )
            for kind in FORMATS
        },
        "caches": {
            sys.implementation.cache_tag: await collect_files_written_by(
                lambda directory: make_cached_dataset(directory, []).collect()
            )
        },
    }
    remove_data_files()
    with open(DIRECTORY / f"{name}.msgpack.gz", "xb") as file:
        file.write(gzip.compress(msgpack.packb(contents), mtime=0))


if __name__ == "__main__":
    asyncio.run(save_fixtures(sys.argv[1]))
