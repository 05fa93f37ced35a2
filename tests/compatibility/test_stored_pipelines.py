"""Partitions, graphs, caches, jobs and seeded streams as a release stored them.

Never change a file in data/stored_pipelines. To add one for a new release:

    python -m tests.compatibility.test_stored_pipelines VERSION
"""

import asyncio
import contextlib
import datetime
import gzip
import itertools
import json
import sys
import tempfile
import zoneinfo
from pathlib import Path

import msgpack
import numpy as np
import pytest

import aiopipe as ap
from aiopipe.execution.backends.process import WorkerDied
from aiopipe.planning.partition import partition_plan
from aiopipe.serialization.graph import _GraphWriter
from aiopipe.testing import outcomes
from tests.contract.table import INPUT_FACTORIES, create_data_file, get_all_cases, remove_data_files
from tests.support.helpers import collect_outcomes, make_failing, run_pending_tasks, to_lists

DIRECTORY = Path(__file__).parents[1] / "data" / "stored_pipelines"
CASES = {case.name: case for case in get_all_cases()}
PARTITION_COUNT = 3
EPOCHS = (0, 1, 5)
DATA_DIRECTORY_MARKER = "<data directory>"


def load_fixtures(directory, kind):
    """A parametrization over the entries of `kind` in every fixture file of `directory`."""
    entries = [
        pytest.param(name, stored, id=name)
        for path in sorted(directory.glob("*.msgpack.gz"))
        for name, stored in msgpack.unpackb(gzip.decompress(path.read_bytes()))[kind].items()
    ]
    return pytest.mark.parametrize(("name", "stored"), entries)


def save_fixtures(directory, version, contents):
    directory.mkdir(exist_ok=True)
    with open(directory / f"{version}.msgpack.gz", "xb") as file:
        file.write(gzip.compress(msgpack.packb(contents), mtime=0))


@pytest.fixture(scope="module", autouse=True)
def clean_up_data_files():
    yield
    remove_data_files()


def format_elements(elements):
    return [repr(element) for element in to_lists(elements)]


def make_stream(count):
    return ap.from_iterable(lambda: iter(range(count)), resume="replay")


def get_jsonl_paths():
    contents = ["".join(f"{10 * index + row}\n" for row in range(7)) for index in range(4)]
    return [
        create_data_file(f"stored{index}.jsonl", text.encode())
        for index, text in enumerate(contents)
    ]


def draw_integer(element, rng):
    return element, int(rng.integers(1000))


def make_ragged(element):
    return np.arange(element % 4 + 1)


PARTITIONED = {
    "indexed": lambda: ap.range(40).shuffle(seed=1).map(abs).batch(2),
    "stream": lambda: make_stream(30).scan(0, lambda total, x: (total + x, total)),
    "repeat": lambda: ap.range(7).shuffle(seed=1).repeat(5).batch(2),
    "repeat of a stream": lambda: make_stream(8).filter(bool).repeat(4),
    "buffer shuffle": lambda: make_stream(30).shuffle(4, seed=2),
    "random_map": lambda: ap.range(20).random_map(draw_integer, seed=3),
    "mix": lambda: ap.mix([make_stream(12), ap.range(100, 112)], [1, 2], seed=4),
    "concatenate": lambda: make_stream(10).concatenate(ap.range(50, 60)).take(17),
    "zip": lambda: ap.zip(make_stream(20), ap.count()),
    "files": lambda: ap.read_jsonl(get_jsonl_paths()),
    "one file": lambda: ap.read_jsonl(get_jsonl_paths()[0]).repeat(2),
    "flat_map": lambda: ap.range(12).flat_map(lambda x: ap.range(x % 4)).prefetch(2),
}

SEEDED = {
    "shuffle": lambda: ap.range(50).shuffle(seed=7),
    "shuffle once": lambda: ap.range(50).shuffle(seed=7, reshuffle=False),
    "shuffle of a large range": lambda: ap.range(10**12).shuffle(seed=-3, reshuffle=True).take(20),
    "shuffle of arrays": lambda: ap.from_arrays(np.arange(40)).shuffle(seed=7).repeat(2).batch(8),
    "shuffle of a shard": lambda: ap.range(50).shard(3, 1).shuffle(seed=7),
    "shard of a shuffle": lambda: ap.range(50).shuffle(seed=7).shard(3, 1, even="pad"),
    "buffer shuffle": lambda: make_stream(50).shuffle(8, seed=7).repeat(2),
    "buffer shuffle of a shard": lambda: make_stream(50).shard(2, 1).shuffle(8, seed=7),
    "random_map": lambda: ap.range(20).random_map(draw_integer, seed=7),
    "random_map twice": lambda: (
        ap.range(9).random_map(draw_integer, seed=7).random_map(draw_integer, seed=7)
    ),
    "random_map of a shard": lambda: make_stream(20).shard(2, 1).random_map(draw_integer, seed=7),
    "mix": lambda: ap.mix(
        [ap.range(20), ap.range(100, 120), ap.range(200, 203)], [1, 3, 2], seed=7
    ),
    "mix of many": lambda: ap.mix(
        [ap.range(10 * n, 10 * n + n % 5) for n in range(40)], [*range(1, 41)], seed=7
    ),
    "split": lambda: ap.range(60).split([0.7, 0.3], seed=7)[1],
    "split of a stream": lambda: make_stream(60).split([0.7, 0.3], seed=7)[1],
    "files": lambda: (
        ap.list_files(get_jsonl_paths()).shuffle(seed=7).map(lambda path: Path(path).name)
    ),
    "inner shuffle": lambda: ap.range(4).interleave(lambda x: ap.range(6).shuffle(seed=x), 2),
}

BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")


def make_timestamp(element):
    return datetime.datetime(2024, 5, 1, tzinfo=BERLIN) + datetime.timedelta(hours=7 * element)


def raise_package_error(element):
    error_types = [ap.LateError, ap.SpecError, ap.CheckpointError, ap.GraphError, WorkerDied]
    raise error_types[element](f"error {element}")


BUFFERED = {
    "time windows": lambda: ap.range(30).time_window(4, time=abs, key=lambda x: x % 2).prefetch(5),
    "sessions": lambda: ap.range(30).time_window(gap=2, time=lambda x: x + x // 3 * 5).prefetch(5),
    "zoned days": lambda: (
        ap.range(30)
        .time_window(datetime.timedelta(days=1), time=make_timestamp, origin=make_timestamp(0))
        .prefetch(3)
    ),
    "windows": lambda: ap.range(30).window(3).prefetch(5),
    "datasets": lambda: (
        ap.range(6).map(lambda x: ap.range(x).batch(2)).prefetch(4).flat_map(lambda inner: inner)
    ),
    "specs": lambda: (
        ap.range(6)
        .map(lambda x: (ap.Spec((x, None), np.int32), ap.DatasetSpec(ap.Spec())))
        .prefetch(4)
    ),
    "errors": lambda: ap.range(5).map(raise_package_error).prefetch(5),
    "unseeded": lambda: ap.mix([ap.range(9).shuffle(), make_stream(9).shuffle(3)]).random_map(
        draw_integer
    ),
}


def double(element):
    return 2 * element


CACHED = {
    "stack": lambda directory: ap.range(9).map(double).batch(2),
    "list": lambda directory: ap.range(9).batch(2, collate=list),
    "pad": lambda directory: ap.range(9).map(make_ragged).batch(2, collate=ap.pad(value=-1)),
    "windows": lambda directory: ap.range(9).window(3, 2),
    "buckets": lambda directory: ap.range(9).map(make_ragged).bucket_by_length([3], [2, 2]),
    "pack": lambda directory: ap.range(9).map(make_ragged).pack(4),
    "time windows": lambda directory: ap.range(9).time_window(4, time=abs),
    "list source": lambda directory: ap.from_iterable([{"x": x} for x in range(9)]),
    "arrays": lambda directory: ap.from_arrays({"x": np.arange(9.0)}),
    "file": lambda directory: ap.read_jsonl(directory / "input.jsonl").map(double),
}

CACHED_WITH_FUNCTIONS = ("stack", "pad", "buckets", "pack", "file")
JOB_OUTPUTS = ("output.jsonl", "output.jsonl.gz", "output.csv.zst")


def make_partition(name, index):
    return ap.Dataset(partition_plan(PARTITIONED[name]()._plan, PARTITION_COUNT, index, 12345))


def make_rank(world_size, rank):
    return ap.range(60).shuffle(seed=1).shard(world_size, rank).map(abs).batch(2).prefetch(2)


def make_job(name, directory, fn):
    rows = ap.read_jsonl(directory / "input.jsonl").map(fn, concurrency=3).map(lambda x: {"x": x})
    write = rows.write_csv if ".csv" in name else rows.write_jsonl
    return write(directory / name, checkpoint=directory / "job.ckpt", every=0)


def replace_text(value, old, new):
    if isinstance(value, dict):
        return {key: replace_text(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_text(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def get_data_directory():
    return str(get_jsonl_paths()[0].parent)


def restore_files(contents, directory):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


@load_fixtures(DIRECTORY, "partitions")
async def test_partition_checkpoint_resumes(name, stored):
    for index, (checkpoint, expected) in enumerate(stored):
        assert (
            format_elements(await collect_outcomes(make_partition(name, index), checkpoint))
            == expected
        )


@load_fixtures(DIRECTORY, "resharded")
async def test_resharded_checkpoints_resume(name, stored):
    checkpoints, expected = stored
    ranks = [make_rank(len(expected), rank) for rank in range(len(expected))]
    assert [
        format_elements(await collect_outcomes(rank, checkpoints)) for rank in ranks
    ] == expected


@load_fixtures(DIRECTORY, "seeded")
async def test_seeded_stream_is_unchanged(name, stored):
    assert [
        format_elements(await collect_outcomes(SEEDED[name](), epoch=epoch)) for epoch in EPOCHS
    ] == stored


@load_fixtures(DIRECTORY, "buffered")
async def test_buffered_values_keep_their_types(name, stored):
    checkpoint, expected = stored
    elements = await collect_outcomes(BUFFERED[name](), checkpoint)
    assert format_elements(elements) == expected
    if name in ("time windows", "sessions", "zoned days"):
        assert {type(element) for element in elements} == {ap.TimeWindow}


@load_fixtures(DIRECTORY, "graphs")
async def test_graph_rebuilds_its_pipeline(name, stored):
    case = CASES[name]
    writer = _GraphWriter(strict=False)
    writer.add(case.build(INPUT_FACTORIES["ready"]())._plan)
    graph = replace_text(stored, DATA_DIRECTORY_MARKER, get_data_directory())
    functions = dict(zip(graph["functions"], writer.functions.values(), strict=True))
    elements = to_lists(
        await collect_outcomes(ap.from_graph(graph, functions, writer.placeholders))
    )
    sort = list if case.ordered else sorted
    assert sort(elements) == sort(case.expected)


@load_fixtures(DIRECTORY, "caches")
async def test_cache_opens_without_a_refill(name, stored, tmp_path):
    files, expected, *versions = stored
    restore_files(files, tmp_path)
    dataset = CACHED[name](tmp_path).cache(tmp_path / "cache", version=next(iter(versions), None))
    assert format_elements(await collect_outcomes(dataset)) == expected
    assert all((tmp_path / path).read_bytes() == content for path, content in files.items())


@load_fixtures(DIRECTORY, "partial caches")
async def test_checkpoint_of_partial_cache_resumes(name, stored, tmp_path):
    files, expected = stored
    restore_files(files, tmp_path)
    dataset = CACHED[name](tmp_path).cache(tmp_path / "cache").repeat(2)
    assert format_elements(await collect_outcomes(dataset, files["checkpoint"])) == expected


@load_fixtures(DIRECTORY, "stopped jobs")
async def test_stopped_job_resumes(name, stored, tmp_path):
    restore_files(stored, tmp_path)
    assert await make_job(name, tmp_path, make_failing(0, 1, 2, 3)) == 9
    read = ap.read_csv if ".csv" in name else ap.read_jsonl
    assert [int(row["x"]) for row in read(tmp_path / name)] == list(range(9))


@load_fixtures(DIRECTORY, "finished jobs")
async def test_finished_job_stays_finished(name, stored, tmp_path):
    restore_files(stored, tmp_path)
    assert await make_job(name, tmp_path, make_failing(*range(9))) == 9
    assert (tmp_path / name).read_bytes() == stored[name]


@load_fixtures(DIRECTORY, "resumable")
async def test_resumable_file_resumes(name, stored, tmp_path):
    restore_files(stored, tmp_path)
    async with ap.read_jsonl(tmp_path / "input.jsonl").resumable(tmp_path / "position") as rows:
        assert [row async for row in rows] == list(range(4, 9))


# Writing the fixtures.


async def save_after(dataset, count, checkpoint=None):
    async with dataset.iterator(checkpoint) as iterator:
        await outcomes(iterator, count)
        await run_pending_tasks(100)
        return [iterator.checkpoint(), format_elements(await outcomes(iterator))]


async def save_resharded():
    four_ranks = [(await save_after(make_rank(4, rank), rank + 1))[0] for rank in range(4)]
    three_ranks = [(await save_after(make_rank(3, rank), 1, four_ranks))[0] for rank in range(3)]
    stored = {}
    for checkpoints, world_size in [(four_ranks, 3), (three_ranks, 3), (three_ranks, 2)]:
        ranks = [make_rank(world_size, rank) for rank in range(world_size)]
        expected = [format_elements(await collect_outcomes(rank, checkpoints)) for rank in ranks]
        stored[f"{len(checkpoints)} to {world_size}"] = [checkpoints, expected]
    return stored


@contextlib.contextmanager
def create_input_directory():
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "input.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in range(9)))
        yield Path(directory)


def read_files(directory):
    paths = [path for path in sorted(directory.rglob("*")) if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


async def save_cache(name):
    with create_input_directory() as directory:
        # A fingerprint covers bytecode, which differs between the Pythons that run the tests.
        version = "1" if name in CACHED_WITH_FUNCTIONS else None
        dataset = CACHED[name](directory).cache(directory / "cache", version=version)
        expected = await collect_outcomes(dataset)
        return [read_files(directory), format_elements(expected), version]


async def save_partial_cache(name):
    with create_input_directory() as directory:
        dataset = CACHED[name](directory).cache(directory / "cache").repeat(2)
        async with dataset.iterator() as iterator:
            await outcomes(iterator, 2)
            (directory / "checkpoint").write_bytes(iterator.checkpoint())
        files = read_files(directory)
        return [files, format_elements(await collect_outcomes(dataset, files["checkpoint"]))]


async def save_job(name, fn):
    with create_input_directory() as directory:
        with contextlib.suppress(ValueError):
            await make_job(name, directory, fn)
        return read_files(directory)


async def save_resumable():
    with create_input_directory() as directory:
        rows = ap.read_jsonl(directory / "input.jsonl")
        async with rows.resumable(directory / "position", every=0) as iterator:
            await outcomes(iterator, 5)  # The fifth element is not known to be processed.
        return read_files(directory)


async def create_fixtures():
    graphs = {
        name: case.build(INPUT_FACTORIES["ready"]()).to_graph() for name, case in CASES.items()
    }
    graphs = msgpack.unpackb(msgpack.packb(graphs))
    partitions = {name: [] for name in PARTITIONED}
    for name, index in itertools.product(PARTITIONED, range(PARTITION_COUNT)):
        partitions[name].append(await save_after(make_partition(name, index), 3))
    return {
        "partitions": partitions,
        "resharded": await save_resharded(),
        "seeded": {
            name: [
                format_elements(await collect_outcomes(build(), epoch=epoch)) for epoch in EPOCHS
            ]
            for name, build in SEEDED.items()
        },
        "buffered": {name: await save_after(build(), 1) for name, build in BUFFERED.items()},
        "graphs": replace_text(graphs, get_data_directory(), DATA_DIRECTORY_MARKER),
        "caches": {name: await save_cache(name) for name in CACHED},
        "partial caches": {name: await save_partial_cache(name) for name in ("pad", "file")},
        "stopped jobs": {name: await save_job(name, make_failing(4)) for name in JOB_OUTPUTS},
        "finished jobs": {name: await save_job(name, make_failing()) for name in JOB_OUTPUTS},
        "resumable": {"jsonl": await save_resumable()},
    }


if __name__ == "__main__":
    save_fixtures(DIRECTORY, sys.argv[1], asyncio.run(create_fixtures()))
    remove_data_files()
