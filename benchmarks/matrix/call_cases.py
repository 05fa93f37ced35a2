"""The cases of call options and worker processes."""

import asyncio
import collections
import contextlib
import functools
import random
import sqlite3
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
from common import (
    ITEM_FACTORIES,
    PYTHON_KINDS,
    ROWS,
    Case,
    identity,
    make_key_getter,
    make_streamable_peer,
)

import aiopipe as ap

CONCURRENCY = 200
WORKER_COUNT = 2


async def suspend_once(item):
    await asyncio.sleep(0)
    return item


async def map_with_worker_pool(data, call=suspend_once):
    results = [None] * len(data)
    pairs = enumerate(data.items)

    async def run_worker():
        for index, item in pairs:
            results[index] = await call(item)

    await asyncio.gather(*(run_worker() for _ in range(min(CONCURRENCY, len(data)))))
    for result in results:
        yield result


async def call_with_timeout(item):
    async with asyncio.timeout(60):
        return await suspend_once(item)


def map_with_key_locks(data):
    locks = collections.defaultdict(asyncio.Lock)
    get_key = make_key_getter(data)

    async def call_with_lock(item):
        async with locks[get_key(item)]:
            return await suspend_once(item)

    return map_with_worker_pool(data, call_with_lock)


def get_unit_cost(_):
    return 1


def get_cache_path(data, name, is_new):
    return Path(tempfile.mkdtemp(dir=data.directory) if is_new else data.directory, name)


def memoize_with_sqlite(data, is_new):
    path = get_cache_path(data, "results.sqlite", is_new)
    with contextlib.closing(sqlite3.connect(path, autocommit=True)) as database:
        database.execute("PRAGMA journal_mode=WAL")
        database.execute("PRAGMA synchronous=NORMAL")
        database.execute("CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, value BLOB)")
        for item in data.items:
            key = msgspec.msgpack.encode(item)
            row = database.execute("SELECT value FROM results WHERE key = ?", (key,)).fetchone()
            if row:
                yield msgspec.msgpack.decode(row[0])
            else:
                result = identity(item)
                value = msgspec.msgpack.encode(result)
                database.execute("INSERT INTO results VALUES (?, ?)", (key, value))
                yield result


def memoize_with_diskcache(data, is_new):
    import diskcache

    with diskcache.Cache(get_cache_path(data, "diskcache", is_new)) as cache:
        yield from map(cache.memoize()(identity), data.items)


def make_cache_case(name, is_new):
    """Unless `is_new`, the first run fills the cache, and the fastest run has only hits."""
    return Case(
        name,
        lambda d: d.ds.map(identity, cache=ap.CallCache(get_cache_path(d, "calls.sqlite", is_new))),
        lambda d: memoize_with_sqlite(d, is_new),
        {"diskcache": lambda d: memoize_with_diskcache(d, is_new)},
        ROWS,
    )


def seed_globals(data):
    """Like aiopipe, seed torch only if it has been imported."""
    torch = sys.modules.get("torch")
    for index, item in enumerate(data.items):
        random.seed(index)
        np.random.seed(index)
        if torch:
            torch.default_generator.manual_seed(index)
        yield item


@functools.lru_cache(maxsize=4)
def get_parallel_dataset(data):
    """The workers create the items, and persist between runs."""
    return ap.range(len(data)).map(ITEM_FACTORIES[data.kind]).parallel(WORKER_COUNT)


class ItemDataset:
    def __init__(self, data):
        self._create_item = ITEM_FACTORIES[data.kind]
        self._length = len(data)

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        return self._create_item(index)


@functools.lru_cache(maxsize=4)
def get_data_loader(data):
    from torch.utils.data import DataLoader

    # Arrays are collated to tensors, which use shared memory.
    batching = (
        {"batch_size": 1024, "collate_fn": list} if data.kind == "rows" else {"batch_size": 4}
    )
    return DataLoader(
        ItemDataset(data),
        num_workers=WORKER_COUNT,
        persistent_workers=True,
        multiprocessing_context="fork",
        **batching,
    )


def iter_data_loader(data):
    for batch in get_data_loader(data):
        yield from batch if data.kind == "rows" else batch.numpy()


CALL_CASES = [
    Case(
        "map, 200 in flight",
        lambda d: d.ds.map(suspend_once, concurrency=CONCURRENCY),
        map_with_worker_pool,
        make_streamable_peer(lambda s, d: s.map(suspend_once, concurrency=CONCURRENCY)),
        PYTHON_KINDS,
    ),
    Case(
        "map, with timeout",
        lambda d: d.ds.map(suspend_once, concurrency=CONCURRENCY, timeout=60),
        lambda d: map_with_worker_pool(d, call_with_timeout),
        make_streamable_peer(lambda s, d: s.map(call_with_timeout, concurrency=CONCURRENCY)),
        ROWS,
    ),
    Case(
        "map, with order_key",
        lambda d: d.ds.map(suspend_once, concurrency=CONCURRENCY, order_key=make_key_getter(d)),
        map_with_key_locks,
        kinds=PYTHON_KINDS,
    ),
    Case(
        "map, with actual_cost",
        lambda d: d.ds.map(
            suspend_once,
            concurrency=CONCURRENCY,
            rate=ap.RateLimit(1e9, cost=get_unit_cost, actual_cost=get_unit_cost),
        ),
        map_with_worker_pool,
        kinds=ROWS,
    ),
    make_cache_case("map, cache hits", is_new=False),
    make_cache_case("map, cache misses", is_new=True),
    Case(
        "random_map, with seed_globals",
        lambda d: d.ds.random_map(lambda item, rng: item, seed=0, seed_globals=True),
        seed_globals,
        kinds=ROWS,
    ),
    Case(
        "parallel, 0 workers",
        lambda d: d.ds.parallel(0, partitions=2),
        lambda d: d.items,
        kinds=PYTHON_KINDS,
    ),
    Case(
        "parallel, 2 workers",
        get_parallel_dataset,
        lambda d: map(ITEM_FACTORIES[d.kind], range(len(d))),
        {"DataLoader": iter_data_loader},
        ("rows", "arrays"),
    ),
]
