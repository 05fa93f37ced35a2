"""The cases of the in-memory sources and the basic operators."""

import asyncio
import collections
import functools
import io
import itertools
import random
from datetime import timedelta

import numpy as np
from aiostream import stream as aio
from common import (
    BATCH_SIZE,
    COLUMN_BATCH_SIZE,
    INTS,
    ROWS,
    Case,
    convert_to_columns,
    flatten,
    identity,
    identity_async,
    iter_chunks,
    iter_datasets_batches,
    iter_datasets_rows,
    iter_rows,
    iterate_without_threads,
    make_aiostream_peer,
    make_failing,
    make_grain_peer,
    make_streamable_peer,
    make_tf_data_peer,
    permute,
    sort_by_repr,
    stack_rows,
)
from streamable import stream
from tqdm import tqdm

import aiopipe as ap


def get_second(_, item):
    return item


def duplicate(item):
    return item, item


def count_item(count, item):
    return count + 1, item


def generate_items(data):
    yield from data.items


async def generate_items_async(data):
    for item in data.items:
        yield item


def make_filled_queue(data):
    queue = asyncio.Queue()
    queue._queue.extend(data.items)  # Bypass `put_nowait`, so that filling is not timed.
    queue.put_nowait(None)
    return queue


def make_page_fetcher(data):
    pages = data.pages
    return lambda offset: (offset + 1 if offset + 1 < len(pages) else None, pages[offset])


# Hand-written baselines, without checkpoints, error notes or yields to the event loop.


def drain(queue):
    while (item := queue.get_nowait()) is not None:
        yield item


def scan(data):
    state = 0
    for item in data.items:
        state, output = count_item(state, item)
        yield output


def skip_errors(data):
    check = make_failing(data)
    for item in data.items:
        try:
            yield check(item)
        except ValueError:
            continue


def unique(data):
    seen = set()
    get_index = data.get_index
    for item in data.items:
        if (key := get_index(item) // 2) not in seen:
            seen.add(key)
            yield item


def iter_windows(data):
    window = collections.deque(maxlen=8)
    for item in data.items:
        window.append(item)
        if len(window) == 8:
            yield list(window)


def batch_by_key(items, key):
    groups = collections.defaultdict(list)
    for item in items:
        name = key(item)
        group = groups[name]
        group.append(item)
        if len(group) == BATCH_SIZE:
            yield groups.pop(name)
    yield from groups.values()


def shuffle_with_buffer(data):
    items = iter(data.items)
    draw = random.Random(0).random
    buffer = list(itertools.islice(items, 1000))
    for item in items:
        index = int(draw() * 1000)
        yield buffer[index]
        buffer[index] = item
    random.shuffle(buffer)
    yield from buffer


def mix_randomly(data):
    inputs = [iter(data.items), iter(data.items)]
    draw = random.Random(0).random
    while (item := next(inputs[draw() < 0.5], None)) is not None:
        yield item
    yield from flatten(inputs)


def alternate(data):
    return flatten(zip(data.items, data.items, strict=True))


def pad_rows(rows):
    batch = np.zeros((len(rows), max(len(row["x"]) for row in rows)), np.int32)
    for line, row in zip(batch, rows, strict=True):
        line[: len(row["x"])] = row["x"]
    return {"x": batch}


def pack_rows(data):
    for rows in iter_chunks(data.sequences, 1024):
        lengths = np.array([len(row["x"]) for row in rows])
        tokens = np.concatenate([row["x"] for row in rows])
        ids = np.repeat(np.arange(len(rows)), lengths)
        positions = np.arange(len(tokens)) - np.repeat(lengths.cumsum() - lengths, lengths)
        for start in range(0, len(tokens), 512):
            row_slice = slice(start, start + 512)
            yield {
                "x": tokens[row_slice],
                "ids": ids[row_slice] - ids[start] + 1,
                "positions": positions[row_slice],
            }


def extract_tokens(rows):
    return [token for row in rows for token in np.ravel(row["x"]).tolist() if token]


def warm_up(ds):
    collections.deque(ds, maxlen=0)
    return ds


@functools.lru_cache(maxsize=1)
def get_warm_cache(data, path=None):
    return warm_up(data.ds.cache(path and data.directory / path))


def prefetch_with_torchdata(data):
    from torchdata import nodes

    return nodes.Loader(nodes.Prefetcher(nodes.IterableWrapper(data.items), 64))


@functools.cache
def get_table(data):
    import pyarrow

    return pyarrow.Table.from_pylist(data.items)


@functools.cache
def get_datasets_table(data):
    import datasets

    return datasets.Dataset(get_table(data))


@functools.cache
def get_polars_frame(data):
    import polars

    return polars.from_arrow(get_table(data))


def slice_columns(data):
    for start in range(0, len(data), BATCH_SIZE):
        yield {
            key: column[start : start + BATCH_SIZE].copy() for key, column in data.columns.items()
        }


SOURCES = [
    Case(
        "range",
        lambda d: ap.range(len(d)),
        lambda d: range(len(d)),
        {"streamable": lambda d: stream(range(len(d)))},
        INTS,
    ),
    Case(
        "count > take",
        lambda d: ap.count().take(len(d)),
        lambda d: itertools.islice(itertools.count(), len(d)),
        {"streamable": lambda d: stream(itertools.count()).take(len(d))},
        INTS,
    ),
    Case(
        "from_iterable, a list",
        lambda d: d.ds,
        lambda d: d.items,
        make_streamable_peer(lambda s, d: s),
    ),
    Case(
        "from_iterable, a generator",
        lambda d: ap.from_iterable(generate_items(d)),
        generate_items,
        {"streamable": lambda d: stream(generate_items(d))},
    ),
    Case(
        "from_iterable, an async function",
        lambda d: ap.from_iterable(lambda: generate_items_async(d)),
        generate_items_async,
        {"streamable": lambda d: stream(generate_items_async(d))},
    ),
    Case(
        "from_iterable, an async iterator",
        lambda d: ap.from_iterable(generate_items_async(d)),
        generate_items_async,
        {"streamable": lambda d: stream(generate_items_async(d))},
    ),
    Case(
        "from_arrays",
        lambda d: ap.from_arrays(d.columns),
        lambda d: iter_rows(d.columns),
        make_tf_data_peer(lambda tf, _, d: tf.data.Dataset.from_tensor_slices(d.columns)),
    ),
    Case(
        "from_arrays > batch",
        lambda d: ap.from_arrays(d.columns).batch(BATCH_SIZE),
        slice_columns,
        kinds=ROWS,
    ),
    Case(
        "from_dataframe",
        lambda d: ap.from_dataframe(get_table(d)),
        lambda d: flatten(batch.to_pylist() for batch in get_table(d).to_batches(1024)),
        {
            "datasets": lambda d: iter_datasets_rows(get_datasets_table(d)),
            "polars": lambda d: get_polars_frame(d).iter_rows(named=True),
        },
        ROWS,
    ),
    Case(
        "from_dataframe > batch",
        lambda d: ap.from_dataframe(get_table(d)).batch(COLUMN_BATCH_SIZE),
        lambda d: map(convert_to_columns, get_table(d).to_batches(COLUMN_BATCH_SIZE)),
        {"datasets": lambda d: iter_datasets_batches(get_datasets_table(d))},
        ROWS,
    ),
    Case(
        "from_iterable, a datasets table",
        lambda d: ap.from_iterable(get_datasets_table(d)),
        lambda d: flatten(batch.to_pylist() for batch in get_table(d).to_batches(1024)),
        {"datasets": lambda d: iter_datasets_rows(get_datasets_table(d))},
        ROWS,
    ),
    Case("unfold", lambda d: ap.unfold(0, make_page_fetcher(d)), lambda d: flatten(d.pages)),
    Case(
        "from_queue",
        lambda d: ap.from_queue(make_filled_queue(d), end=None),
        lambda d: drain(make_filled_queue(d)),
    ),
    Case(
        "zip",
        lambda d: ap.zip(d.ds, d.ds),
        lambda d: zip(d.items, d.items, strict=False),
        make_aiostream_peer(lambda s, d: aio.zip(s, s))
        | make_grain_peer(lambda g, s, d: g.experimental.ZipMapDataset([s, s])),
    ),
    Case(
        "merge",
        lambda d: ap.merge(d.ds, d.ds),
        alternate,
        make_aiostream_peer(lambda s, d: aio.merge(s, s)),
        normalize=sort_by_repr,
    ),
    Case(
        "mix",
        lambda d: ap.mix([d.ds, d.ds], seed=0),
        mix_randomly,
        make_grain_peer(lambda g, s, d: g.MapDataset.mix([s, s]))
        | make_tf_data_peer(lambda tf, s, d: tf.data.Dataset.sample_from_datasets([s, s], seed=0)),
        normalize=sort_by_repr,
    ),
    Case(
        "choose",
        lambda d: ap.choose([d.ds, d.ds], ap.from_iterable([0, 1] * len(d))),
        alternate,
        make_tf_data_peer(
            lambda tf, s, d: tf.data.Dataset.choose_from_datasets(
                [s, s], tf.data.Dataset.from_tensor_slices(np.tile([0, 1], len(d)))
            )
        ),
    ),
]

OPERATORS = [
    Case(
        "map",
        lambda d: d.ds.map(identity),
        lambda d: map(identity, d.items),
        make_streamable_peer(lambda s, d: s.map(identity)),
    ),
    Case(
        "map, async",
        lambda d: d.ds.map(identity_async),
        lambda d: (await identity_async(item) for item in d.items),
        make_streamable_peer(lambda s, d: s.map(identity_async)),
    ),
    Case(
        "map, async, concurrent",
        lambda d: d.ds.map(identity_async, concurrency=16),
        lambda d: (await identity_async(item) for item in d.items),
        make_streamable_peer(lambda s, d: s.map(identity_async, concurrency=16)),
    ),
    Case(
        "map, on threads",
        lambda d: d.ds.map(identity, concurrency=2),
        lambda d: map(identity, d.items),
        make_streamable_peer(lambda s, d: s.map(identity, concurrency=2)),
    ),
    Case(
        "map, with retry",
        lambda d: d.ds.map(identity_async, retry=3),
        lambda d: (await identity_async(item) for item in d.items),
    ),
    Case(
        "starmap",
        lambda d: ap.from_iterable(d.pairs).starmap(get_second),
        lambda d: itertools.starmap(get_second, d.pairs),
        {"streamable": lambda d: stream(d.pairs).map(lambda pair: get_second(*pair))},
    ),
    Case(
        "random_map",
        lambda d: d.ds.random_map(lambda item, rng: item, seed=0),
        lambda d: (get_second(np.random.default_rng(n), item) for n, item in enumerate(d.items)),
        make_grain_peer(lambda g, s, d: s.random_map(lambda item, rng: item, seed=0)),
    ),
    Case(
        "filter",
        lambda d: d.ds.filter(d.is_even),
        lambda d: filter(d.is_even, d.items),
        make_streamable_peer(lambda s, d: s.filter(d.is_even)),
    ),
    Case(
        "scan",
        lambda d: d.ds.scan(0, count_item),
        scan,
        make_aiostream_peer(lambda s, d: aio.accumulate(s, get_second))
        | make_tf_data_peer(lambda tf, s, d: s.scan(0, count_item)),
    ),
    Case(
        "take",
        lambda d: d.ds.take(len(d) - 1),
        lambda d: itertools.islice(d.items, len(d) - 1),
        make_streamable_peer(lambda s, d: s.take(len(d) - 1)),
    ),
    Case(
        "skip",
        lambda d: d.ds.skip(3),
        lambda d: itertools.islice(d.items, 3, None),
        make_streamable_peer(lambda s, d: s.skip(3)),
    ),
    Case(
        "take_while",
        lambda d: d.ds.take_while(d.is_nonnegative),
        lambda d: itertools.takewhile(d.is_nonnegative, d.items),
        make_streamable_peer(
            lambda s, d: s.take(lambda item, get_index=d.get_index: get_index(item) < 0)
        ),
    ),
    Case(
        "skip_while",
        lambda d: d.ds.skip_while(d.is_even),
        lambda d: itertools.dropwhile(d.is_even, d.items),
        make_streamable_peer(lambda s, d: s.skip(lambda item: not d.is_even(item))),
    ),
    Case(
        "enumerate",
        lambda d: d.ds.enumerate(),
        lambda d: enumerate(d.items),
        make_aiostream_peer(lambda s, d: aio.enumerate(s))
        | make_grain_peer(lambda g, s, d: s.map_with_index(lambda index, item: (index, item))),
    ),
    Case(
        "repeat",
        lambda d: d.ds.repeat(2),
        lambda d: flatten([d.items] * 2),
        make_grain_peer(lambda g, s, d: s.repeat(2))
        | make_tf_data_peer(lambda tf, s, d: s.repeat(2)),
    ),
    Case(
        "concatenate",
        lambda d: d.ds.concatenate(d.ds),
        lambda d: flatten([d.items] * 2),
        make_streamable_peer(lambda s, d: s + s),
    ),
    Case(
        "unique",
        lambda d: d.ds.unique(lambda item, get_index=d.get_index: get_index(item) // 2),
        unique,
        make_tf_data_peer(lambda tf, s, d: s.map(lambda x: x // 2 * 2).unique()),
    ),
    Case(
        "flat_map",
        lambda d: d.ds.flat_map(duplicate),
        lambda d: flatten(map(duplicate, d.items)),
        make_streamable_peer(lambda s, d: s.map(duplicate).flatten()),
    ),
    Case(
        "interleave",
        lambda d: ap.from_iterable(d.pages).interleave(identity, 4),
        lambda d: flatten(d.pages),
        {"streamable": lambda d: stream(d.pages).flatten(concurrency=4)}
        | make_tf_data_peer(
            lambda tf, s, d: tf.data.Dataset.range(0, len(d), BATCH_SIZE).interleave(
                lambda offset: tf.data.Dataset.range(
                    offset, tf.minimum(offset + BATCH_SIZE, len(d))
                ),
                4,
            )
        ),
        normalize=sort_by_repr,
    ),
    Case(
        "batch, lists",
        lambda d: d.ds.batch(BATCH_SIZE, collate=list),
        lambda d: iter_chunks(d.items),
        make_streamable_peer(lambda s, d: s.group(BATCH_SIZE)),
    ),
    Case(
        "batch, stacked",
        lambda d: d.ds.batch(BATCH_SIZE),
        lambda d: map(stack_rows, iter_chunks(d.items)),
        make_streamable_peer(lambda s, d: s.group(BATCH_SIZE).map(stack_rows))
        | make_grain_peer(lambda g, s, d: s.batch(BATCH_SIZE)),
    ),
    Case(
        "batch, by key",
        lambda d: d.ds.batch(BATCH_SIZE, collate=list, key=d.is_even),
        lambda d: batch_by_key(d.items, d.is_even),
        make_streamable_peer(
            lambda s, d: s.group(BATCH_SIZE, by=d.is_even).map(lambda pair: pair[1])
        ),
        normalize=sort_by_repr,
    ),
    Case(
        "batch, with max_wait",
        lambda d: d.ds.batch(BATCH_SIZE, collate=list, max_wait=60),
        lambda d: iter_chunks(d.items),
        make_streamable_peer(lambda s, d: s.group(BATCH_SIZE, within=timedelta(minutes=1))),
    ),
    Case(
        "unbatch",
        lambda d: ap.from_iterable(d.pages).unbatch(),
        lambda d: flatten(d.pages),
        {"streamable": lambda d: stream(d.pages).flatten()},
    ),
    Case(
        "window",
        lambda d: d.ds.window(8, 1, drop_remainder=True, collate=list),
        iter_windows,
        make_tf_data_peer(
            lambda tf, s, d: s.window(8, 1, drop_remainder=True).flat_map(
                lambda window: window.batch(8)
            )
        ),
    ),
    Case(
        "time_window",
        lambda d: d.ds.time_window(BATCH_SIZE, time=d.get_index).map(
            lambda window: window.elements
        ),
        lambda d: (
            list(group)
            for _, group in itertools.groupby(
                d.items, lambda x, get_index=d.get_index: get_index(x) // BATCH_SIZE
            )
        ),
    ),
    Case(
        "bucket_by_length",
        lambda d: ap.from_iterable(d.sequences).bucket_by_length([32], BATCH_SIZE),
        lambda d: map(pad_rows, batch_by_key(d.sequences, lambda row: len(row["x"]) < 32)),
        kinds=ROWS,
        normalize=sort_by_repr,
    ),
    Case(
        "pack",
        lambda d: ap.from_iterable(d.sequences).pack(512),
        pack_rows,
        make_grain_peer(
            lambda g, s, d: g.experimental.ConcatThenSplitIterDataset(
                iterate_without_threads(g.MapDataset.source(d.sequences)), length_struct={"x": 512}
            )
        ),
        ROWS,
        extract_tokens,
    ),
    Case(
        "shuffle, in full",
        lambda d: d.ds.shuffle(seed=0),
        permute,
        make_grain_peer(lambda g, s, d: s.shuffle(seed=0)),
        normalize=sort_by_repr,
    ),
    Case(
        "shuffle, with a buffer",
        lambda d: d.ds.shuffle(1000, seed=0),
        shuffle_with_buffer,
        make_tf_data_peer(lambda tf, s, d: s.shuffle(1000, seed=0))
        | make_grain_peer(
            lambda g, s, d: g.experimental.WindowShuffleIterDataset(
                iterate_without_threads(s), window_size=1000, seed=0
            )
        ),
        normalize=sort_by_repr,
    ),
    Case(
        "shard",
        lambda d: d.ds.shard(2, 1),
        lambda d: itertools.islice(d.items, 1, None, 2),
        make_grain_peer(lambda g, s, d: s[1::2])
        | make_tf_data_peer(lambda tf, s, d: s.shard(2, 1)),
    ),
    Case(
        "shard, even",
        lambda d: d.ds.shard(3, 1, even="drop"),
        lambda d: itertools.islice(d.items, 1, len(d) // 3 * 3, 3),
        make_grain_peer(lambda g, s, d: s[1 : len(d) // 3 * 3 : 3]),
    ),
    Case(
        "split",
        lambda d: ap.Dataset.concatenate(*d.ds.split([0.9, 0.1], seed=0)),
        permute,
        make_grain_peer(lambda g, s, d: s.shuffle(seed=0)),
        normalize=sort_by_repr,
    ),
    Case(
        "prefetch",
        lambda d: d.ds.prefetch(64),
        lambda d: d.items,
        make_streamable_peer(lambda s, d: s.buffer(64)) | {"torchdata": prefetch_with_torchdata},
    ),
    Case(
        "cache, in memory",
        get_warm_cache,
        lambda d: d.items,
        make_tf_data_peer(lambda tf, s, d: s.cache()),
    ),
    Case(
        "cache, on disk",
        lambda d: get_warm_cache(d, "cache"),
        lambda d: d.items,
        make_tf_data_peer(lambda tf, s, d: s.cache(str(d.directory / "tf"))),
    ),
    Case(
        "throttle",
        lambda d: d.ds.throttle(1e9),
        lambda d: d.items,
        make_streamable_peer(lambda s, d: s.throttle(10**9, per=timedelta(seconds=1))),
    ),
    Case(
        "ignore_errors",
        lambda d: d.ds.map(make_failing(d)).ignore_errors(ValueError),
        skip_errors,
        make_streamable_peer(lambda s, d: s.map(make_failing(d)).catch(ValueError)),
    ),
    Case(
        "ensure_spec",
        lambda d: d.ds.ensure_spec(ap.Window(d.items[:1]).element_spec),
        lambda d: d.items,
    ),
    Case(
        "progress",
        lambda d: d.ds.progress(file=io.StringIO()),
        lambda d: d.items,
        {"tqdm": lambda d: tqdm(d.items, file=io.StringIO())},
    ),
]


OPERATOR_CASES = [*SOURCES, *OPERATORS]
