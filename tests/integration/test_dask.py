"""Both ways to use Dask, on a cluster of worker processes on loopback."""

import asyncio
import gc
import gzip
import itertools
import json
import os
import random
import signal
import threading
import time
from pathlib import Path

import dask
import pytest
from distributed import Client, LocalCluster, get_worker

import aiopipe as ap
from aiopipe.dask import distribute
from aiopipe.execution.backends.process import WorkerDied
from aiopipe.testing import Raised, check_cancellation, check_closing, check_resume, outcomes
from tests.support.helpers import collect_outcomes, make_failing, save_checkpoint_after

WORKERS = 2


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    # Otherwise it binds port 8787.
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    settings = {
        "distributed.scheduler.allowed-failures": 1,
        # Otherwise a worker that restarts 15 s after an earlier crash is closed permanently.
        "distributed.deploy.lost-worker-timeout": "1h",
    }
    with (
        dask.config.set(settings),
        LocalCluster(n_workers=WORKERS, threads_per_worker=1, **options) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(WORKERS)
        yield client
        if client.status == "running":
            wait_until_clean(client)


def wait_until_clean(client):
    def get_aiopipe_threads():
        return [thread.name for thread in threading.enumerate() if "aiopipe" in thread.name]

    def get_leaked_resources():
        tasks = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))
        return [
            *tasks,
            *itertools.chain(*client.run(get_aiopipe_threads, on_error="ignore").values()),
        ]

    deadline = time.monotonic() + 10
    while found := get_leaked_resources():
        assert time.monotonic() < deadline, f"left on the cluster: {found}"
        time.sleep(0.02)


def interleave_round_robin(*streams):
    gap = object()
    rounds = itertools.zip_longest(*streams, fillvalue=gap)
    return [x for x in itertools.chain(*rounds) if x is not gap]


def make_logging_function(path):
    def log(x):
        with open(path, "a") as file:
            file.write(f"{x}\n")
        return x

    return log


def make_crash_once(fatal, marker):
    def fn(x):
        if x == fatal and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    return fn


class Opaque:
    def __init__(self, value):
        self.value = value


# map(executor=client)


def test_map_uses_every_worker_and_preserves_order(client):
    def get_value_and_pid(x):
        time.sleep(0.02)
        return x, os.getpid()

    numbers, pids = zip(*ap.range(40).map(get_value_and_pid, executor=client), strict=True)
    assert list(numbers) == list(range(40))
    assert set(pids) == set(client.run(os.getpid).values())


@pytest.mark.parametrize("executor", [lambda client: client, Client.get_executor])
async def test_identical_calls_are_not_deduplicated(client, executor):
    dataset = ap.from_iterable([16] * 12).map(os.urandom, executor=executor(client), concurrency=6)
    assert len(set(await dataset.collect())) == 12


async def test_element_resembling_dask_task_is_not_executed(client):
    elements = [(len, "abc"), [(len, "abc")], {"key": (len, "abc")}]
    assert await ap.from_iterable(elements).map(lambda x: x, executor=client).collect() == elements


async def test_default_concurrency_follows_cluster_size(client, tmp_path):
    def held(x):
        while x and not (tmp_path / "go").exists():
            time.sleep(0.01)
        time.sleep(0.1)  # Too slow to share a task with another call.

    def tasks():
        return client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))

    async with ap.count().map(held, executor=client).iterator() as iterator:
        await anext(iterator)
        await asyncio.sleep(0.5)
        in_flight = tasks()
        (tmp_path / "go").touch()
    assert in_flight == 2 * WORKERS


async def test_unpicklable_value_fails_only_its_element(client):
    dataset = ap.from_iterable([0, threading.Lock(), 2, 3])
    found = await collect_outcomes(
        dataset.map(lambda x: threading.Lock() if x == 2 else x, executor=client)
    )
    assert [x.name if isinstance(x, Raised) else x for x in found] == [
        0,
        "TypeError",
        "TypeError",
        3,
    ]


async def test_unpicklable_function_is_fatal(client):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        await ap.range(3).map(lambda x: lock, executor=client).ignore_errors().collect()


async def test_map_survives_worker_loss(client, tmp_path):
    dataset = ap.range(200).map(make_crash_once(120, tmp_path / "died"), executor=client)
    assert await dataset.collect() == list(range(200))
    assert (tmp_path / "died").exists()


async def test_element_that_kills_workers_fails_only_itself(client):
    def fn(x):
        if x == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return time.sleep(0.1) or x

    found = await collect_outcomes(ap.range(4).map(fn, executor=client, concurrency=4))
    assert [getattr(x, "name", x) for x in found] == [0, "KilledWorker", 2, 3]


# Both forms

PIPELINES = {
    "map": lambda client: ap.range(4).map(make_failing(1), executor=client),
    "shards": lambda client: distribute(
        client, [ap.range(3).map(make_failing(1)), ap.range(10, 11)], chunk_size=2
    ),
}
EXPECTED = {
    "map": [0, Raised("ValueError", "bad 1"), 2, 3],
    "shards": [0, 10, Raised("ValueError", "bad 1"), 2],
}


@pytest.mark.parametrize("check", [check_resume, check_cancellation, check_closing])
@pytest.mark.parametrize("api_name", PIPELINES)
async def test_resume_cancellation_and_closing_guarantees(client, api_name, check):
    await check(lambda: PIPELINES[api_name](client))


@pytest.mark.parametrize("api_name", PIPELINES)
async def test_async_client_is_supported(cluster, api_name):
    async with Client(cluster.scheduler_address, asynchronous=True) as client:
        assert await collect_outcomes(PIPELINES[api_name](client)) == EXPECTED[api_name]
        assert (
            await collect_outcomes(PIPELINES[api_name](client).prefetch(thread=True))
            == EXPECTED[api_name]
        )


@pytest.mark.parametrize("api_name", PIPELINES)
async def test_sync_iteration_on_async_client_loop_is_rejected(cluster, api_name):
    async with Client(cluster.scheduler_address, asynchronous=True, set_as_default=False) as client:
        dataset = PIPELINES[api_name](client)
        for blocking in (
            dataset,
            dataset.prefetch(thread=True),
            ap.range(1).flat_map(lambda _: dataset),
        ):
            with pytest.raises(RuntimeError, match="use `async for`"):
                list(blocking)
        assert await asyncio.to_thread(next, dataset.iterator()) == 0


@pytest.mark.parametrize("api_name", PIPELINES)
def test_error_has_position_and_remote_traceback(client, api_name):
    with (
        PIPELINES[api_name](client).iterator() as it,
        pytest.raises(ValueError, match="bad 1") as caught,
    ):
        list(it)
    assert "element 1 of range" in caught.value.__notes__[0]
    assert "in fn" in str(caught.value.__cause__)


INFINITE_PIPELINES = {
    "map": lambda client, fn: ap.count().map(fn, executor=client),
    "shards": lambda client, fn: distribute(client, [ap.count(i, 3).map(fn) for i in range(3)]),
}


@pytest.mark.parametrize("api_name", INFINITE_PIPELINES)
async def test_take_makes_no_extra_calls(client, api_name, tmp_path):
    dataset = INFINITE_PIPELINES[api_name](client, make_logging_function(tmp_path / "calls"))
    assert await dataset.take(5).collect() == [0, 1, 2, 3, 4]
    wait_until_clean(client)
    assert sorted((tmp_path / "calls").read_text().split()) == list("01234")


@pytest.mark.parametrize("api_name", INFINITE_PIPELINES)
def test_dropped_iterator_releases_cluster_resources(client, api_name):
    for x in INFINITE_PIPELINES[api_name](client, abs):
        if x == 100:
            break
    wait_until_clean(client)


@pytest.mark.parametrize("api_name", INFINITE_PIPELINES)
def test_closed_client_is_fatal_and_leaks_nothing(cluster, client, api_name):
    other = Client(cluster.scheduler_address, set_as_default=False)
    with INFINITE_PIPELINES[api_name](other, abs).ignore_errors().iterator() as iterator:
        seen = list(itertools.islice(iterator, 50))
        other.close()
        with pytest.raises(RuntimeError, match="client"):
            for x in iterator:
                seen.append(x)
        wait_until_clean(client)
    with (
        INFINITE_PIPELINES[api_name](client, abs)
        .ignore_errors()
        .iterator(iterator.checkpoint()) as resumed
    ):
        assert [*seen, next(resumed)] == list(range(len(seen) + 1))


# distribute


@pytest.mark.parametrize("tuning", [{}, {"chunk_size": 3}, {"max_bytes": 200}])
def test_shards_are_round_robin_for_any_tuning(client, tuning):
    def slow(x):
        time.sleep(0.005)
        return x

    shards = [ap.range(20).map(slow), ap.range(0), ap.range(100, 130), ap.range(200, 203)]
    dataset = distribute(client, shards, **tuning)
    assert list(dataset) == interleave_round_robin(*shards)
    assert len(dataset) == 53
    assert list(distribute(client, [])) == []


def test_shards_are_balanced_or_placed_by_near(client):
    first, second = client.nthreads()
    shard = ap.range(1).map(lambda _: get_worker().address)
    assert sorted(distribute(client, [shard] * 4)) == sorted([first, second] * 2)
    assert list(distribute(client, [shard] * 3, near=[second] * 3)) == [second] * 3
    for host in ("127.0.0.1", "a host that has no worker"):
        assert {*distribute(client, [shard] * 2, near=[host] * 2)} == {first, second}


def test_shard_is_opened_once_and_calls_are_not_repeated(client, tmp_path):
    def source():
        yield make_logging_function(tmp_path / "calls")("opened")
        yield from range(30)

    shard = ap.from_iterable(source, resume="replay")
    assert list(distribute(client, [shard], chunk_size=4)) == ["opened", *range(30)]
    assert (tmp_path / "calls").read_text() == "opened\n"


async def test_idle_shard_does_not_delay_available_elements(client):
    async def yield_one_then_stall():
        yield "first"
        await asyncio.Event().wait()

    shards = [ap.from_iterable(yield_one_then_stall, resume="live")] * (2 * WORKERS)
    async with asyncio.timeout(20), distribute(client, shards).iterator() as iterator:
        assert await outcomes(iterator, len(shards)) == ["first"] * len(shards)


async def test_idle_consumer_limits_read_ahead(client, tmp_path):
    shard = ap.count().map(make_logging_function(tmp_path / "calls")).map(lambda _: bytes(1000))
    async with distribute(client, [shard], max_bytes=6000).iterator() as iterator:
        await anext(iterator)
        await asyncio.sleep(0.5)
    assert len((tmp_path / "calls").read_text().split()) <= 2 + 6  # A chunk is in progress.


async def test_shards_have_distinct_and_saved_random_streams(client):
    dataset = distribute(client, [ap.range(30).shuffle(30)] * 2)
    async with dataset.iterator() as iterator:
        blob = iterator.checkpoint()
        found = await outcomes(iterator)
    assert found[::2] != found[1::2]
    assert await collect_outcomes(dataset, blob) == found != await collect_outcomes(dataset)
    seeded = ap.range(30).shuffle(30, seed=0)
    assert await collect_outcomes(distribute(client, [seeded]).repeat(2)) == await collect_outcomes(
        seeded.repeat(2)
    )


def write_files(directory, count, rows):
    paths = [directory / f"{index}.jsonl.gz" for index in range(count)]
    for index, path in enumerate(paths):
        lines = (f"{index * rows + row}\n" for row in range(rows))
        path.write_bytes(gzip.compress("".join(lines).encode()))
    return paths


def test_partitions_yield_each_element_once(client, tmp_path):
    indexed = ap.range(50).shuffle(seed=0).map(str).batch(4, collate=list)
    assert list(distribute(client, indexed, parts=3)) == list(indexed)
    write_files(tmp_path, 2, 40)
    for source in (ap.range(80).shuffle(), ap.read_jsonl(tmp_path / "*.gz").shuffle(9)):
        dataset = distribute(client, source, parts=3, chunk_size=8)
        with dataset.iterator() as iterator:
            seen = list(itertools.islice(iterator, 2))
        assert sorted([*seen, *dataset.iterator(iterator.checkpoint())]) == list(range(80))
    with pytest.raises(ap.CheckpointError, match="parts was 3"):
        distribute(client, source, parts=2).iterator(iterator.checkpoint())


def test_shards_survive_worker_loss_and_resume_from_checkpoint(client, tmp_path):
    paths = write_files(tmp_path, 4, 1500)
    shards = [ap.read_jsonl(path).shuffle(50, seed=0) for path in paths]
    dataset = distribute(
        client, [s.map(lambda x: (x, os.getpid())) for s in shards], chunk_size=100
    )
    with dataset.iterator() as iterator:
        seen = list(itertools.islice(iterator, 1000))
        os.kill(killed_pid := seen[-1][1], signal.SIGKILL)
        seen += itertools.islice(iterator, 3000)
        assert killed_pid not in {pid for _, pid in seen[-4:]}
    seen += dataset.iterator(iterator.checkpoint())
    assert [x for x, _ in seen] == interleave_round_robin(*shards)


@pytest.mark.parametrize(("old_size", "new_size"), [(1, 3), (2, 3), (3, 1)])
def test_shards_resume_on_another_number_of_ranks(client, old_size, new_size):
    rows = ap.range(60).shuffle(seed=0).filter(lambda x: x % 7).shuffle(3)

    def build(rank, world_size):
        return distribute(client, rows, parts=4, rank=rank, world_size=world_size, chunk_size=3)

    elements = []
    blobs = []
    for rank in range(old_size):
        with build(rank, old_size).iterator() as iterator:
            elements += itertools.islice(iterator, 5)
            blobs.append(iterator.checkpoint())
    for rank in range(new_size):
        elements += build(rank, new_size).iterator(blobs)
    assert sorted(elements) == [x for x in range(60) if x % 7]


def test_shard_continues_when_worker_spills_to_disk(client):
    def spill(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()

    unsavable = ap.range(40).map(ap.stateful(abs))
    with distribute(client, unsavable, chunk_size=4).iterator() as iterator:
        seen = [next(iterator)]
        client.run(spill)
        assert [*seen, *iterator] == list(range(40))


async def test_mismatched_checkpoint_is_rejected_before_first_element(client, tmp_path):
    paths = write_files(tmp_path, 2, 100)
    shards = [ap.read_jsonl(path) for path in paths]
    blob = await save_checkpoint_after(distribute(client, shards), 4)
    with pytest.raises(ap.CheckpointError, match="another pipeline"):
        distribute(client, shards[:1]).iterator(blob)
    paths[1].write_bytes(gzip.compress(b"1\n"))
    async with distribute(client, shards).iterator(blob) as iterator:
        with pytest.raises(ap.CheckpointError, match=r"1\.jsonl\.gz"):
            await anext(iterator)


async def test_fatal_shard_error_is_raised_in_order(client):
    def source():
        yield 10
        raise OSError("cut off")

    shards = [ap.range(5), ap.from_iterable(source, resume="replay")]
    async with distribute(client, shards).ignore_errors().iterator() as iterator:
        assert await outcomes(iterator, 5) == [0, 10, 1, *[Raised("OSError", "cut off")] * 2]


async def test_unpicklable_shard_element_fails_only_itself(client):
    shard = ap.range(3).map(lambda x: threading.Lock() if x == 1 else x)
    first, failed, last = await collect_outcomes(distribute(client, [shard]))
    assert (first, failed.name, last) == (0, "TypeError", 2)


def test_unsaveable_shard_runs_until_worker_loss(client):
    shard = ap.count().map(Opaque).shuffle(4, seed=0).map(lambda _: os.getpid())
    with distribute(client, [shard], chunk_size=4).iterator() as iterator:
        killed_pid = next(iterator)
        with pytest.raises(ap.CheckpointError, match="Opaque"):
            iterator.checkpoint()
        assert list(itertools.islice(iterator, 30)) == [killed_pid] * 30
        os.kill(killed_pid, signal.SIGKILL)
        with pytest.raises(WorkerDied, match="cannot be saved"):
            list(iterator)


def test_shard_that_kills_every_worker_is_fatal(client):
    shard = ap.range(1).map(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with distribute(client, shard).iterator() as it, pytest.raises(WorkerDied, match="4 times"):
        next(it)


async def test_job_retries_error_buffered_in_shard(client, tmp_path):
    def job(fn):
        shards = [ap.range(i, 20, 2).map(fn).prefetch(8) for i in range(2)]
        dataset = distribute(client, shards, chunk_size=1)
        return dataset.write_jsonl(tmp_path / "out", checkpoint=tmp_path / "saved", every=0)

    with pytest.raises(ValueError, match="bad 11"):
        await job(make_failing(11))
    assert await job(make_failing()) == 20
    assert list(map(json.loads, Path(tmp_path / "out").read_text().split())) == list(range(20))


@pytest.mark.parametrize(
    "failing", [ap.count().map(make_failing(0)), ap.read_lines("/no/such/file")]
)
def test_iterator_dropped_after_error_releases_cluster_resources(client, failing):
    with pytest.raises((ValueError, FileNotFoundError)):
        list(distribute(client, [failing, ap.count()]))
    gc.collect()
    wait_until_clean(client)


def test_rate_limit_is_not_multiplied_by_shard_count(client):
    limit = ap.RateLimit(5)
    with pytest.raises(ValueError, match="in several shards"):
        distribute(client, [ap.range(2).map(abs, rate=limit), ap.range(2).throttle(limit)])
    assert list(distribute(client, [ap.range(1).throttle(5), ap.range(1).throttle(5)])) == [0, 0]


def test_invalid_arguments_are_rejected(client):
    with pytest.raises(TypeError, match=r"client must be a distributed\.Client"):
        distribute("tcp://127.0.0.1:1", [ap.range(1)])
    with pytest.raises(TypeError, match=r"datasets\[0\] must be a Dataset"):
        distribute(client, [[1]])
    with pytest.raises(ValueError, match="cannot split"):
        distribute(client, ap.range(4).map(abs, rate=5), parts=2)
    with pytest.raises(ValueError, match="one entry for each of the 1 datasets, got 2"):
        distribute(client, [ap.range(1)], near=[None, None])


@pytest.mark.parametrize("method", ["client", "executor", "distribute"])
def test_tasks_draw_distinct_numbers_from_a_captured_generator(client, method):
    generator = random.Random(0)

    def draw_number(_):
        return generator.random()

    if method == "distribute":
        dataset = distribute(client, ap.range(20).map(draw_number), parts=4)
    else:
        executor = client if method == "client" else client.get_executor()
        dataset = ap.range(20).map(draw_number, concurrency=2, executor=executor)
    assert len(set(dataset)) == 20


def test_replicated_stages_keep_their_generator_state(client):
    generator = random.Random(0)
    dataset = ap.range(100).filter(lambda _: generator.random() < 0.5).enumerate()
    assert list(distribute(client, dataset, parts=3)) == list(dataset)


async def test_shard_after_distribute_validates_inner_datasets(client):
    rows = ap.range(2).flat_map(lambda _: ap.range(4).map(abs).ignore_errors())
    with pytest.raises(ValueError, match="deterministic=True"):
        await distribute(client, [rows]).shard(2, 0).collect()


async def test_tee_is_joined_before_or_after_distribute(client):
    source = ap.range(20).shuffle()
    inside = distribute(client, ap.zip(*source.tee()), parts=2)
    outside = ap.zip(*distribute(client, source, parts=2).tee())
    for dataset in (inside, outside):
        assert sorted(await dataset.collect()) == [(x, x) for x in range(20)]
    first, second = source.tee()
    with pytest.raises(ValueError, match="put distribute before tee"):
        ap.zip(distribute(client, first), second)
