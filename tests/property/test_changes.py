"""Random allowed changes, with appended input, at each restore lose and repeat no element.

`test_model` inserts stages into arbitrary pipelines. Here the changes alter the stream, so the
expected result is a multiset. `AIOPIPE_EXAMPLES` scales the number of runs.
"""

import asyncio
import collections
import gzip
import os
import random

import pytest

import aiopipe as ap

RUN_COUNT = int(os.environ.get("AIOPIPE_EXAMPLES", 1000)) // 10
SOURCE_KINDS = ["list", "range", "arrays", "txt", "txt.gz", "jsonl", "csv", "paths"]
SOURCE_ID_STRIDE = 1000


def is_required(number):
    """Other numbers are dropped while the pipeline has a filter."""
    return number % 5 != 0


async def copy_with_delay(number):
    for _ in range(number % 3):
        await asyncio.sleep(0)
    return number


def parse_number(row):
    return int(row["n"] if isinstance(row, dict) else row)


class GrowingSource:
    """Consecutive numbers from `start`, in memory or in files."""

    def __init__(self, rng, directory, start):
        self.rng = rng
        self.kind = rng.choice(SOURCE_KINDS)
        self.directory = directory
        self.numbers = range(start, start)
        self.paths = []
        self.append_rows()

    def append_rows(self):
        start = self.numbers.stop
        rows = range(start, start + self.rng.randint(1, 9))
        self.numbers = range(self.numbers.start, rows.stop)
        is_new_file = not self.paths or self.kind == "paths" or self.rng.random() < 0.4
        if is_new_file:
            self.paths.append(self.directory / f"{start}.{self.kind}")
        template = '{"n": %d}' if self.kind == "jsonl" else "%d"
        header = "n\n" if self.kind == "csv" else ""
        # No file ends with a line ending.
        text = (header if is_new_file else "\n") + "\n".join(template % row for row in rows)
        with self.paths[-1].open("ab") as file:
            file.write(gzip.compress(text.encode()) if self.kind == "txt.gz" else text.encode())

    def build(self):
        readers = {"jsonl": ap.read_jsonl, "csv": ap.read_csv}
        match self.kind:
            case "list":
                return ap.from_iterable(list(self.numbers))
            case "range":
                return ap.from_iterable(self.numbers)
            case "arrays":
                return ap.from_arrays({"n": self.numbers})
            case "paths":
                return ap.from_iterable(self.paths[:]).flat_map(ap.read_lines)
        return readers.get(self.kind, ap.read_lines)(self.paths[:])


def add_optional_stages(rng, dataset):
    """Add a random subset of the stages. Their order is fixed, so that alignment is unambiguous."""
    for add_stage in (
        lambda dataset: dataset.prefetch(rng.randint(1, 4)),
        lambda dataset: dataset.map(copy_with_delay, concurrency=rng.choice([None, 3])),
        lambda dataset: dataset.filter(is_required),
        lambda dataset: dataset.ignore_errors(),
        lambda dataset: dataset.throttle(1e9),
    ):
        if rng.random() < 0.4:
            dataset = add_stage(dataset)
    return dataset


@pytest.mark.parametrize("seed", range(RUN_COUNT))
async def test_changes_lose_and_repeat_no_element(seed, tmp_path):
    rng = random.Random(seed)
    sources = [GrowingSource(rng, tmp_path, 0)]
    has_mix = rng.random() < 0.5
    has_shuffle = rng.random() < 0.5
    batch_options = rng.choice([{}, {"key": lambda number: number % 2}])
    outputs = []
    checkpoint = None
    take_count = 1
    for is_last_run in [False] * rng.randint(1, 5) + [True]:
        if has_mix and rng.random() < 0.3:
            sources.append(GrowingSource(rng, tmp_path, len(sources) * SOURCE_ID_STRIDE))
        if rng.random() < 0.6:
            rng.choice(sources).append_rows()
        inputs = [add_optional_stages(rng, source.build().map(parse_number)) for source in sources]
        dataset = ap.mix(inputs) if has_mix else inputs[0]
        if has_shuffle:
            dataset = add_optional_stages(rng, dataset.shuffle(4))
        take_count = -1 if is_last_run else take_count + rng.choice([0, 3, 8, 40])
        dataset = add_optional_stages(rng, dataset.take(take_count))
        dataset = dataset.batch(rng.randint(1, 5), collate=list, **batch_options)
        if rng.random() < 0.4:
            dataset = dataset.prefetch(2)
        batch_count = None if is_last_run else rng.choice([0, 1, 2, None])
        async with dataset.iterator(checkpoint, allow_changes=True) as iterator:
            while batch_count != 0 and (batch := await anext(iterator, None)):
                outputs += batch
                batch_count = batch_count and batch_count - 1
            checkpoint = iterator.checkpoint()
    numbers = {number for source in sources for number in source.numbers}
    assert [number for number, count in collections.Counter(outputs).items() if count > 1] == []
    assert set(filter(is_required, numbers)) <= set(outputs) <= numbers
