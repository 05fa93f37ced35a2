"""`CallCache`: what is a hit, what is stored, and how a bad file is reported."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import pickle
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import aiopipe as ap

PATH = Path("calls.sqlite")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@dataclasses.dataclass
class Request:
    text: str


class Service:
    def __init__(self):
        self.prompt = "a"
        self.requests = []

    def call(self, request):
        self.requests.append(request)
        return f"{self.prompt}{request!r}"


def map_cached(elements, fn, **options):
    options.setdefault("cache", ap.CallCache(PATH))
    return list(ap.from_iterable(elements).map(fn, **options))


def generate_token(_):
    return os.urandom(8)


@pytest.mark.parametrize("executor", [None, "thread", "process", ThreadPoolExecutor(2)])
def test_result_is_reused_by_any_executor(executor):
    first = map_cached([1, 2, 1], generate_token, executor=executor, concurrency=2)
    assert first[0] == first[2] != first[1]
    assert map_cached([2, 1], generate_token) == [first[1], first[0]]


@pytest.mark.parametrize("concurrency", [None, 4])
def test_only_an_edit_between_runs_changes_the_identity(concurrency, caplog):
    service = Service()
    assert map_cached([1], service.call, concurrency=concurrency) == ["a1"]
    assert map_cached([1, 2], service.call, concurrency=concurrency) == ["a1", "a2"]
    assert service.requests == [1, 2]
    assert not caplog.text
    service.prompt = "b"
    assert map_cached([1], service.call, concurrency=concurrency) == ["b1"]
    assert "used by" in caplog.text


@pytest.mark.parametrize("is_dropped", [False, True])
def test_edit_is_detected_despite_an_unfinished_iterator(is_dropped):
    service = Service()
    iterator = iter(ap.range(5).map(service.call, cache=ap.CallCache(PATH)))
    assert next(iterator) == "a0"
    service.prompt = "b"
    if is_dropped:
        del iterator
    assert map_cached([0], service.call) == ["b0"]


def test_version_replaces_the_fingerprint():
    service = Service()
    assert map_cached([1], service.call, cache=ap.CallCache(PATH, version="1")) == ["a1"]
    service.prompt = "b"
    assert map_cached([1], service.call, cache=ap.CallCache(PATH, version="1")) == ["a1"]
    assert map_cached([1], service.call, cache=ap.CallCache(PATH, version="2")) == ["b1"]


def test_stages_with_one_version_keep_their_own_results():
    cache = ap.CallCache(PATH, version="1")
    assert list(ap.range(2).map(abs, cache=cache).map(str, cache=cache)) == ["0", "1"]
    squares = ap.range(2).map(functools.partial(pow, exp=2), cache=cache)
    with pytest.raises(ValueError, match="two functions named pow"):
        squares.map(functools.partial(pow, exp=3), cache=cache)


def test_requests_are_compared_by_type_and_value():
    requests = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {"a": 1}, 2**70, "\ud800"]
    requests += [Request("a"), Request("b"), np.arange(2), np.arange(2.0)]
    first = map_cached(requests, generate_token)
    assert len(set(first)) == len(requests)
    assert map_cached(requests, generate_token) == first


def test_key_selects_the_request():
    cache = ap.CallCache(PATH, key=lambda row: row["id"])
    first, second = map_cached([{"id": 1, "a": 1}, {"id": 1}], generate_token, cache=cache)
    assert first == second


@pytest.mark.looptime
async def test_equal_requests_share_a_call_and_hits_skip_the_rate_limit(looptime):
    started = []

    async def call(request):
        started.append(request)
        await asyncio.sleep(1)
        return [request]

    dataset = ap.from_iterable([1, 1, 1, 1]).map(
        call, concurrency=4, rate=ap.RateLimit(1, per=60), cache=ap.CallCache(PATH)
    )
    results = await dataset.collect() + await dataset.collect()
    assert results == [[1]] * 8
    assert len(set(map(id, results))) == 8
    assert started == [1]
    assert looptime == 1


def test_error_is_not_stored():
    service = Service()

    def divide(number):
        service.call(number)
        return 1 / number

    dataset = ap.range(2).map(divide, cache=ap.CallCache(PATH)).ignore_errors()
    assert list(dataset) == list(dataset) == [1]
    assert service.requests == [0, 1, 0]


@pytest.mark.parametrize("concurrency", [None, 2])
@pytest.mark.parametrize(
    ("element", "message"), [(1, "cannot store a result"), (object(), "pass key=")]
)
def test_unsupported_value_cannot_be_ignored(concurrency, element, message):
    dataset = ap.from_iterable([element]).map(
        lambda _: object(), concurrency=concurrency, cache=ap.CallCache(PATH)
    )
    with pytest.raises(ap.CheckpointError, match=message):
        list(dataset.ignore_errors())


def execute_sql(statement):
    with contextlib.closing(sqlite3.connect(PATH, autocommit=True)) as connection:
        connection.execute(statement)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda: PATH.write_text("user data"), "is not a call cache"),
        (lambda: PATH.write_text("x"), "is not a call cache"),
        (lambda: PATH.write_bytes(PATH.read_bytes()[:5000]), "is corrupt"),
        (lambda: PATH.write_bytes(PATH.read_bytes()[:-4096] + b"\xff" * 4096), "is corrupt"),
        (lambda: execute_sql("UPDATE results SET record = zeroblob(30)"), "checksum"),
        (lambda: execute_sql("PRAGMA user_version = 2"), "upgrade aiopipe"),
        (lambda: execute_sql("PRAGMA application_id = 0"), "another program"),
    ],
)
def test_invalid_file_is_reported_before_any_call_and_kept(corrupt_file, message):
    service = Service()
    map_cached([1], service.call)
    corrupt_file()
    contents = PATH.read_bytes()
    with pytest.raises(ap.CheckpointError, match=message):
        map_cached([1, 2], service.call)
    assert service.requests == [1]
    assert PATH.read_bytes() == contents


def test_missing_permission_is_reported_before_any_call(monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Root has every permission.
    service = Service()
    with pytest.raises(PermissionError, match="readable and writable"):
        map_cached([1], service.call)
    assert not service.requests


def test_cache_survives_a_graph_and_pickling():
    cache = ap.CallCache(PATH)
    dataset = ap.range(2).map(generate_token, cache=cache, order_key=abs)
    expected = list(dataset)
    assert list(pickle.loads(pickle.dumps(dataset))) == expected
    graph = dataset.to_graph()
    assert list(ap.from_graph(graph, [generate_token, abs], {"map.cache": cache})) == expected


def test_cache_is_not_part_of_a_checkpoint():
    with ap.range(3).map(str).iterator() as iterator:
        next(iterator)
        checkpoint = iterator.checkpoint()
    assert list(ap.range(3).map(str, cache=ap.CallCache(PATH)).iterator(checkpoint)) == ["1", "2"]
