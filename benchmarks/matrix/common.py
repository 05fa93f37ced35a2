"""The parts that all cases share. An implementation maps `InputData` to a sync or async iterable.

Peers run in their fastest configuration: Grain without threads, and tf.data and datasets with large
batches that Python splits. tf.data cannot hold Python objects, so it receives only integers.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from aiostream import stream as aio
from streamable import stream

import aiopipe as ap

flatten = itertools.chain.from_iterable
ALL_KINDS = ("ints", "rows", "arrays")
PYTHON_KINDS = ("ints", "rows")
INTS = ("ints",)
ROWS = ("rows",)
BATCH_SIZE = 32
COLUMN_BATCH_SIZE = 1024
ITEM_FACTORIES = {
    "ints": int,
    "rows": lambda n: {"id": n, "score": n / 4, "name": f"row {n}"},
    "arrays": lambda n: np.full(1 << 18, n, np.int32),
}


@dataclasses.dataclass(frozen=True, eq=False)
class InputData:
    kind: str
    items: list
    get_index: Callable
    """Returns the index of an item."""
    directory: Path

    def __len__(self):
        return len(self.items)

    @property
    def ds(self):
        return ap.from_iterable(self.items)

    @functools.cached_property
    def is_even(self):
        get_index = self.get_index
        return lambda item: get_index(item) % 2 == 0

    @functools.cached_property
    def is_nonnegative(self):
        get_index = self.get_index
        return lambda item: get_index(item) >= 0

    @functools.cached_property
    def pages(self):
        return [self.items[start : start + BATCH_SIZE] for start in range(0, len(self), BATCH_SIZE)]

    @functools.cached_property
    def pairs(self):
        return list(enumerate(self.items))

    @functools.cached_property
    def columns(self):
        if self.kind == "rows":
            return {key: np.array([row[key] for row in self.items]) for key in ("id", "score")}
        return np.array(self.items)

    @functools.cached_property
    def sequences(self):
        tokens = np.arange(1, 65, dtype=np.int32)
        return [{"x": tokens[: 1 + n * 7 % 64]} for n in range(len(self))]

    def get_file(self, name, write):
        path = self.directory / name
        if not path.exists():
            write(self, path)
        return str(path)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    with_aiopipe: Callable
    hand_written: Callable
    peers: dict = dataclasses.field(default_factory=dict)
    kinds: tuple = ALL_KINDS
    normalize: Callable = lambda elements: elements
    """Extracts the part of the output that must be equal across implementations."""


@dataclasses.dataclass(frozen=True)
class WriterCase:
    """A case whose implementations take `InputData` and an output path."""

    name: str
    with_aiopipe: Callable
    hand_written: Callable
    peers: dict
    read: Callable
    kinds: tuple = ROWS


def sort_by_repr(elements):
    return sorted(elements, key=repr)


def make_grain_peer(build):
    def run(data):
        import grain

        built = build(grain, grain.MapDataset.source(data.items), data)
        return iterate_without_threads(built) if isinstance(built, grain.MapDataset) else built

    return {"Grain": run}


def iterate_without_threads(ds):
    import grain

    return ds.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))


def make_tf_data_peer(build):
    def run(data):
        import tensorflow as tf

        ds = build(tf, tf.data.Dataset.range(len(data)), data)
        return flatten(batch.tolist() for batch in ds.batch(4096).as_numpy_iterator())

    run.kinds = INTS
    return {"tf.data": run}


def make_streamable_peer(build):
    return {"streamable": lambda data: build(stream(data.items), data)}


def make_aiostream_peer(build):
    async def run(data):
        async with build(aio.iterate(data.items), data).stream() as elements:
            async for element in elements:
                yield element

    return {"aiostream": run}


def identity(item):
    return item


async def identity_async(item):
    return item


def make_key_getter(data, key_count=100):
    get_index = data.get_index
    return lambda item: get_index(item) % key_count


def make_failing(data):
    get_index = data.get_index

    def check(item):
        if get_index(item) % 100 == 7:
            raise ValueError
        return item

    return check


def iter_rows(columns):
    if not isinstance(columns, dict):
        return (np.copy(row) for row in columns) if columns.ndim > 1 else iter(columns)
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def stack_rows(rows):
    if isinstance(rows[0], dict):
        names = [row["name"] for row in rows]
        return {**{k: np.array([row[k] for row in rows]) for k in ("id", "score")}, "name": names}
    return np.array(rows)


def iter_chunks(items, size=BATCH_SIZE):
    items = iter(items)
    while chunk := list(itertools.islice(items, size)):
        yield chunk


def permute(data):
    return map(data.items.__getitem__, np.random.default_rng(0).permutation(len(data)).tolist())


def convert_to_columns(table):
    """Convert an Arrow table to the batch that aiopipe yields: arrays, and lists of text."""
    return {
        name: column.to_pylist() if name == "name" else column.to_numpy()
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def iter_datasets_rows(dataset):
    tables = dataset.with_format("arrow").iter(COLUMN_BATCH_SIZE)
    return flatten(table.to_pylist() for table in tables)


def iter_datasets_batches(dataset):
    return map(convert_to_columns, dataset.with_format("arrow").iter(COLUMN_BATCH_SIZE))
