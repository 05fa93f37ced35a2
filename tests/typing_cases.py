"""The element types that checkers must infer. CI gives this file to mypy and pyright.

A line with an `ignore` must be an error: both checkers are set to report an ignore that is unused.
"""

# pyright: reportUnnecessaryTypeIgnoreComment=true

import asyncio
from collections.abc import AsyncIterator
from typing import Any, assert_type

import numpy as np

import aiopipe as ap
from aiopipe import Dataset, Window


async def fetch_bytes(x: int) -> bytes:
    return b""


async def generate_letters() -> AsyncIterator[str]:
    yield ""


async def fetch_page(cursor: int) -> tuple[int | None, list[float]]:
    return None, []


def add_length(total: int, text: str) -> tuple[int, float]:
    return total, 0.0


def add_noise(x: int, rng: np.random.Generator) -> float:
    return x + rng.random()


numbers = ap.range(9)
texts = ap.from_iterable(["a"])


def check_source_types(queue: asyncio.Queue[bytes]) -> None:
    assert_type(numbers, Dataset[int])
    assert_type(texts, Dataset[str])
    assert_type(ap.from_iterable(generate_letters), Dataset[str])
    assert_type(ap.from_iterable(generate_letters()), Dataset[str])
    assert_type(ap.from_queue(queue), Dataset[bytes])
    assert_type(ap.unfold(0, fetch_page), Dataset[float])
    assert_type(ap.read_lines("*.txt"), Dataset[str])
    assert_type(ap.read_lines("urls", comment="#", compression="gzip"), Dataset[str])
    ap.read_csv("a.zip", compression="zip")  # type: ignore
    assert_type(ap.read_parquet("*.parquet"), Dataset[dict[str, Any]])
    assert_type(ap.read_lines("a", indexed=True).shuffle(seed=0, block_size=9), Dataset[str])
    assert_type(ap.read_tfrecord("a", cache_directory="b", file_errors="element"), Dataset[bytes])
    ap.read_lines("a", file_errors="skip")  # type: ignore
    assert_type(ap.zip(numbers, texts), Dataset[tuple[int, str]])
    assert_type(ap.merge(numbers, numbers), Dataset[int])
    assert_type(ap.merge(texts, texts, order_by=len, idle_timeout=1), Dataset[str])
    assert_type(ap.join_asof(numbers, texts, time=int), Dataset[tuple[int, str | None]])
    assert_type(texts.tee(3, max_buffer=8), tuple[Dataset[str], ...])
    assert_type(texts.prefetch(2, overflow="drop_oldest"), Dataset[str])
    assert_type(ap.read_lines("app.log", follow=True), Dataset[str])
    assert_type(ap.list_files("*.log", watch=True), Dataset[str])
    assert_type(ap.mix([texts, texts], [1, 2]), Dataset[str])


def check_function_types() -> None:
    assert_type(numbers.map(str), Dataset[str])
    assert_type(numbers.map(lambda x: x / 2), Dataset[float])
    assert_type(numbers.map(fetch_bytes, concurrency="auto", retry=3), Dataset[bytes])
    assert_type(numbers.map(lambda x: fetch_bytes(x)), Dataset[bytes])
    assert_type(
        numbers.map(fetch_bytes, cache=ap.CallCache("calls"), order_key=abs), Dataset[bytes]
    )
    assert_type(ap.run(numbers.collect()), list[int])
    assert_type(numbers.random_map(add_noise, seed=0), Dataset[float])
    assert_type(numbers.random_map(add_noise, seed_globals=True), Dataset[float])
    assert_type(numbers.enumerate().starmap(lambda i, x: fetch_bytes(i)), Dataset[bytes])
    assert_type(texts.scan(0, add_length), Dataset[float])
    assert_type(texts.scan(0, add_length, key=len, ttl=60, time=float), Dataset[float])
    lengths = texts.time_window(60, time=float, initial=0, reduce=lambda n, text: n + len(text))
    by_key = texts.time_window(60, time=float, key=len, watermark="key", max_skew=600)
    assert_type(by_key.map(lambda window: window.elements), Dataset[list[str]])
    assert_type(lengths.map(lambda window: window.value), Dataset[int])
    assert_type(texts.flat_map(lambda text: text.split()), Dataset[str])
    assert_type(numbers.flat_map(lambda _: texts), Dataset[str])
    assert_type(numbers.interleave(lambda _: generate_letters(), 2), Dataset[str])
    assert_type(numbers.apply(lambda ds: ds.map(fetch_bytes)), Dataset[bytes])


def check_batch_types() -> None:
    assert_type(texts.filter(len).shuffle(9).shard(2, 0).repeat().take(3).prefetch(), Dataset[str])
    assert_type(texts.parallel(2, partitions=8, rank=1, world_size=2), Dataset[str])
    assert_type(texts.enumerate(), Dataset[tuple[int, str]])
    assert_type(texts.concatenate(numbers), Dataset[str | int])
    assert_type(texts.split([0.5, 0.5], seed=0)[0], Dataset[str])
    assert_type(texts.batch(2, collate=list), Dataset[list[str]])
    assert_type(texts.batch(2, collate=len), Dataset[int])
    assert_type(texts.batch(2), Dataset[Any])
    assert_type(numbers.window(2), Dataset[Window[int]])
    assert_type(texts.window(2, collate=list), Dataset[list[str]])
    assert_type(texts.window(2, collate=len), Dataset[int])
    assert_type(texts.enumerate().window(2), Dataset[Any])
    assert_type(Window([1, 2])[0], int)


async def check_iteration_types() -> None:
    assert_type(await texts.collect(), list[str])
    assert_type(await texts.first(), str)
    assert_type(await texts.reduce(0, lambda total, text: total + len(text)), int)
    assert_type(await texts.write_jsonl("out.jsonl"), int)
    errors = ap.DeadLetter("failed.jsonl", on=lambda error: error.status_code == 400)
    assert_type(await texts.write_csv("out", errors=errors, convert=str.split), int)
    assert_type(await texts.write_sql("sqlite://", "texts", job_name="job", every=None), int)
    assert_type([text async for text in texts], list[str])
    assert_type([text for text in texts], list[str])  # noqa: C416
    async with texts.iterator() as iterator:
        assert_type(await anext(iterator), str)
        assert_type(iterator.checkpoint(), bytes)
    async with texts.resumable("job.ckpt", on_commit=lambda commit: commit.source_states) as job:
        assert_type(await anext(job), str)


def check_covariance(window: Window[str], timed: ap.TimeWindow[str]) -> None:
    wider: tuple[Dataset[object], Window[object], ap.TimeWindow[object], ap.DatasetIterator[object]]
    wider = texts, window, timed, texts.iterator()
    print(wider)


def check_change_and_data_frame_types(frame: object) -> None:
    assert_type(ap.from_dataframe(frame), Dataset[dict[str, Any]])
    assert_type(texts.ignore_errors(KeyError, lambda error: True, max_consecutive=3), Dataset[str])
    assert_type(texts.iterator(allow_changes=True), ap.DatasetIterator[str])


def check_type_errors() -> None:
    texts.map(fetch_bytes)  # type: ignore
    numbers.map(fetch_bytes, concurency=2)  # type: ignore
    numbers.filter(len)  # type: ignore
