"""CallCache hits, repeated calls, the cost of large saves, and the use of a token quota.

Usage: python benchmarks/bench_calls.py [CASE ...]. It needs diskcache, joblib and openai.
Each case takes under 40 s, so name one.
"""

import asyncio
import contextlib
import multiprocessing
import os
import random
import signal
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

from harness import compare, select_cases

import aiopipe as ap
from aiopipe.iteration.periodic_checkpoint import PeriodicCheckpointer

sys.path.append(str(Path(__file__).parent.parent))

CONCURRENCY = 32
CALL_SECONDS = 0.1
# A copy's key is adjacent to that of its original, so the hits are spread over the whole B-tree.
# Those of diskcache are shortened, which is in its favor.
CALL_CACHE_FILLER = "INSERT INTO results SELECT id + number, record FROM results CROSS JOIN copies"
DISKCACHE_FILLER = """INSERT INTO Cache (key, raw, store_time, mode, value)
    SELECT CAST(substr(key, 1, 80) || number AS BLOB), raw, store_time, mode, value
    FROM Cache CROSS JOIN copies"""


def answer_request(request):
    return {"id": request["id"], "answer": "forty-two " * 20}


def create_request(index):
    return {"id": index, "question": "What is six times seven? " * 8}


def add_filler_entries(path, statement, copy_count):
    """Store `copy_count` copies of each entry under other keys. A million calls take minutes."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            f"""PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF; PRAGMA temp_store = MEMORY;
            CREATE TEMP TABLE copies AS WITH RECURSIVE numbers(number) AS (
                SELECT 1 UNION ALL SELECT number + 1 FROM numbers WHERE number < {copy_count}
            ) SELECT number FROM numbers;
            {statement}; PRAGMA journal_mode = WAL;"""
        )


def compare_cache_hits(entry_count, hit_count=2500):
    """joblib.Memory keeps `hit_count` entries, its best case: each is a directory of two files."""
    import diskcache
    import joblib

    requests = list(map(create_request, random.Random(0).sample(range(hit_count), hit_count)))
    with tempfile.TemporaryDirectory() as directory:
        disk_cache = diskcache.Cache(directory, eviction_policy="none")
        cache = ap.CallCache(f"{directory}/calls.sqlite")
        peers = {
            "diskcache memoize": disk_cache.memoize()(answer_request),
            "joblib.Memory": joblib.Memory(f"{directory}/joblib", verbose=0).cache(answer_request),
        }
        source = ap.from_iterable(requests)
        implementations = {
            "aiopipe": lambda: list(source.map(answer_request, cache=cache)),
            "aiopipe, concurrency=8": source.map(
                answer_request, cache=cache, concurrency=8
            ).collect,
        }
        for name, memoized in peers.items():
            implementations[name] = lambda memoized=memoized: list(map(memoized, requests))
        for name in ("aiopipe", *peers):
            implementations[name]()
        disk_cache.close()  # The filler needs exclusive access. The next use reopens it.
        if copy_count := entry_count // hit_count - 1:
            add_filler_entries(cache.path, CALL_CACHE_FILLER, copy_count)
            add_filler_entries(f"{directory}/cache.db", DISKCACHE_FILLER, copy_count)
        assert len(disk_cache) == entry_count
        with disk_cache:
            title = f"Hits among {entry_count:,} entries (joblib.Memory: {hit_count:,})"
            compare(title, implementations, elements=hit_count, rounds=3)


def bench_cache_hits():
    for entry_count in (2500, 1_000_000):
        compare_cache_hits(entry_count)


def run_logged_job(directory, has_cache):
    """Run a job with default settings, and log the index of each completed call."""
    log = os.open(f"{directory}/calls.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    async def call_service(index):
        await asyncio.sleep(random.uniform(0.5, 1.5) * CALL_SECONDS)
        os.write(log, b"%d\n" % index)
        return index

    cache = ap.CallCache(f"{directory}/calls.sqlite", version="1") if has_cache else None
    results = ap.count().map(call_service, concurrency=CONCURRENCY, cache=cache)
    ap.run(results.write_jsonl(f"{directory}/out.jsonl", checkpoint=f"{directory}/ckpt"))


def count_repeated_calls(has_cache, signal_number, stop_count):
    """Return the mean number of completed calls that were repeated after each signal."""
    generator = random.Random(0)
    with tempfile.TemporaryDirectory() as directory:
        for number in [signal_number] * stop_count + [signal.SIGTERM]:
            context = multiprocessing.get_context("spawn")
            process = context.Process(target=run_logged_job, args=(directory, has_cache))
            process.start()
            time.sleep(generator.uniform(1.2, 1.7))
            os.kill(process.pid, number)
            process.join()
        indices = Path(directory, "calls.log").read_text().split()
        output = list(ap.read_jsonl(f"{directory}/out.jsonl"))
        assert output == list(range(len(output)))
    return (len(indices) - len(set(indices))) / stop_count


def bench_repeated_calls():
    calls_per_second = CONCURRENCY / CALL_SECONDS
    print(f"\nCompleted calls repeated per stop, at up to {calls_per_second:.0f} calls/s")
    for name, *arguments in [
        ("SIGKILL", False, signal.SIGKILL, 10),
        ("SIGKILL, CallCache", True, signal.SIGKILL, 4),
        ("SIGTERM", False, signal.SIGTERM, 2),
    ]:
        count = count_repeated_calls(*arguments)
        print(f"  {name:<20}{count:6.1f} calls, {count / calls_per_second:.2f} s of work")


async def measure_save(dataset, path):
    """Return the longest stall during one save, its CPU time, and the interval that follows."""
    async with dataset.resumable(path) as iterator:
        await anext(iterator)
        await asyncio.sleep(0)
        iterator._policy.busy_tasks.clear()
        checkpointer: PeriodicCheckpointer = iterator._checkpointer
        while iterator._iterator.root.get_runtime_settings().get("size", 0) - 1 > len(
            iterator._iterator.root.get_buffered_elements()
        ):
            await asyncio.sleep(0.01)
        start_cpu_time = time.process_time()
        save = asyncio.create_task(checkpointer.save())
        max_stall = 0
        while not save.done():
            tick_time = time.perf_counter()
            await asyncio.sleep(0.001)
            max_stall = max(max_stall, time.perf_counter() - tick_time)
        await save
        cpu_seconds = time.process_time() - start_cpu_time
        checkpointer.due_time = 0
        checkpointer.is_due()
        return max_stall, cpu_seconds, checkpointer.due_time - checkpointer.clock()


def bench_large_saves(count=1_000_000):
    rows = ap.count().map(lambda index: {"id": index, "text": "row"})
    datasets = {
        "shuffle": rows.shuffle(count, seed=0),
        "prefetch": rows.prefetch(count, max_bytes=1 << 32),
        "unique": rows.unique(lambda row: row["id"]).skip(count),
        "cache": rows.take(count + 10).cache().skip(count),
    }
    print(f"\nOne save of {count:,} buffered rows or keys by resumable")
    for name, dataset in datasets.items():
        with tempfile.TemporaryDirectory() as directory:
            stall, cpu_seconds, interval = asyncio.run(measure_save(dataset, f"{directory}/ckpt"))
        print(
            f"  {name:<10}stall {stall * 1000:4.0f} ms, CPU {cpu_seconds:.2f} s, next save after "
            f"{interval:.0f} s: {cpu_seconds / (cpu_seconds + interval):.1%} of the time"
        )


async def use_quota(server, call_count):
    import openai

    async with openai.AsyncOpenAI(base_url=server.url, api_key="-", max_retries=0) as client:

        async def call_model(text):
            messages = [{"role": "system", "content": ""}, {"role": "user", "content": text}]
            response = await client.chat.completions.create(model="mock", messages=messages)
            return response.usage.total_tokens

        await call_model("")  # The SDK imports its resources in the first call.
        server.charges.clear()
        tokens = ap.RateLimit(
            server.token_limit,
            per=server.window_seconds,
            cost=lambda text: len(text) + 400,
            actual_cost=lambda token_count: token_count,
        )
        texts = ap.range(call_count).map(lambda index: "x" * (20 + index * 37 % 120))
        await texts.map(call_model, concurrency=16, retry=5, rate=tokens).collect()


def bench_token_quota(call_count=480):
    from tests.support.chat_server import ChatServer

    with ChatServer() as server:
        server.token_limit = 15_000
        server.window_seconds = 4.0
        asyncio.run(use_quota(server, call_count))
    window_count = int((server.charges[-1][0] - server.charges[0][0]) / server.window_seconds)
    end_time = server.charges[0][0] + window_count * server.window_seconds
    token_count = sum(cost for charge_time, cost in server.charges if charge_time < end_time)
    print(
        f"\nA token limit with actual_cost, and estimates 5 times too high\n"
        f"  {token_count / (window_count * server.token_limit):.3f} of the quota, "
        f"{server.status_counts[429] / server.status_counts.total():.2%} of requests throttled"
    )


if __name__ == "__main__":
    cases = bench_cache_hits, bench_repeated_calls, bench_large_saves, bench_token_quota
    for case in select_cases(*cases):
        case()
