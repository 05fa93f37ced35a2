"""`cache`, in memory and on disk."""

import argparse
import builtins
import contextvars
import functools
import io
import itertools
import operator
import re
import shutil
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.operators.cache import disk, file_format
from aiopipe.testing import Raised, check_cancellation, check_closing, check_resume, outcomes
from tests.support.helpers import collect_outcomes, make_async, save_checkpoint_after, to_lists

ELEMENTS = list(range(20))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(disk, "BLOCK_BYTES", 3)


@pytest.fixture(params=["memory", "disk"])
def path(request, tmp_path):
    return tmp_path / "a" / "cache" if request.param == "disk" else None


class CallLog(list):
    """A list whose pickle is always empty, so that it does not change a fingerprint."""

    def __reduce__(self):
        return CallLog, ()


@pytest.fixture
def calls():
    return CallLog()


@pytest.fixture
def numbers(calls):
    return ap.range(20).map(lambda x: calls.append(x) or x)


def list_temporary_files(directory):
    return sorted(directory.glob("*.draft*"))


async def test_cache_reads_input_once(path, numbers, calls):
    dataset = numbers.filter(lambda _: True).cache(path)
    assert await dataset.repeat(2).collect() == ELEMENTS * 2
    assert list(dataset) == calls == ELEMENTS


def test_incomplete_pass_does_not_fill_cache(path, numbers):
    dataset = numbers.cache(path)
    assert list(dataset.take(19)) == ELEMENTS[:19]
    assert list(dataset) == ELEMENTS


def test_pass_that_stops_at_last_element_fills_cache(path, numbers, calls):
    assert list(numbers.cache(path).take(20).repeat(2)) == ELEMENTS * 2
    assert calls == ELEMENTS


def test_dataset_used_twice_is_filled_once(path, numbers, calls):
    dataset = numbers.cache(path)
    assert list(dataset.concatenate(dataset)) == ELEMENTS * 2
    assert calls == ELEMENTS


def test_empty_dataset_is_cached(path):
    opened = []
    dataset = ap.from_iterable(lambda: iter(opened.append(1) or ())).cache(path)
    assert (list(dataset), list(dataset), opened) == ([], [], [1])


async def test_next_pass_retries_failed_element(path, calls):
    def fail_fifth_call(x):
        calls.append(x)
        if len(calls) == 5:
            raise ConnectionError("lost")
        return x

    results = await collect_outcomes(ap.range(6).map(fail_fifth_call).cache(path).repeat(3))
    assert results == [0, 1, 2, 3, Raised("ConnectionError", "lost"), 5, *ELEMENTS[:6] * 2]
    assert len(calls) == 12


def test_mutating_element_does_not_affect_cache(path):
    dataset = ap.range(3).map(lambda x: {"a": np.full(2, x), "b": [x]}).cache(path)
    for _ in range(3):
        for x, row in enumerate(dataset):
            assert to_lists(row) == {"a": [x, x], "b": [x]}
            row["a"] += 1
            row.pop("b").clear()


def test_memory_cache_copies_objects_and_shares_locks():
    class Image:
        pixels = 0

    lock = threading.Lock()
    dataset = ap.range(1).map(lambda _: (Image(), lock)).cache()
    for image, same_lock in dataset.repeat(3):
        assert (image.pixels, same_lock) == (0, lock)
        image.pixels += 1


def test_cache_content_is_independent_of_epoch(path):
    dataset = ap.range(20).shuffle(9, seed=0)
    assert list(dataset.cache(path).iterator(epoch=4)) == list(dataset)


@pytest.mark.parametrize("position", [0, 7, 20, 27, 40])
async def test_restore_computes_no_element_twice(path, numbers, calls, position):
    blob = await save_checkpoint_after(numbers.cache(path).repeat(3), position)
    dataset = numbers.cache(path)
    assert await collect_outcomes(dataset.repeat(3), blob) == (ELEMENTS * 3)[position:]
    assert list(dataset) == calls == ELEMENTS


async def test_restored_memory_cache_keeps_its_own_elements():
    def build():
        return ap.range(20).shuffle(20).cache()

    async with build().repeat(3).iterator() as iterator:
        first = await outcomes(iterator, 25)
        blob = iterator.checkpoint()
    other = build()
    other_elements = list(other)
    assert first + await collect_outcomes(other.repeat(3), blob) == first[:20] * 3
    assert list(other) == other_elements


async def test_restored_results_of_changed_function_are_not_cached(path):
    blob = await save_checkpoint_after(ap.range(6).map(lambda x: x).cache(path), 2)
    dataset = ap.range(6).map(lambda x: -x).cache(path)
    assert await collect_outcomes(dataset, blob) == [-2, -3, -4, -5]
    assert list(dataset) == [0, -1, -2, -3, -4, -5]


@pytest.mark.parametrize("check", [check_resume, check_cancellation, check_closing])
async def test_contract_holds_across_blocks(tmp_path, check):
    names = itertools.count()
    source = ap.range(8).map(make_async())
    await check(lambda: source.cache(tmp_path / str(next(names))))
    await source.cache(tmp_path).collect()
    await check(lambda: source.cache(tmp_path))


async def test_first_keeps_temporary_file_of_checkpoint(tmp_path, calls):
    dataset = ap.range(20).map(lambda x: calls.append(x) or x).cache(tmp_path)
    blob = await save_checkpoint_after(dataset, 8)
    await dataset.first()
    assert (await collect_outcomes(dataset, blob), list(dataset), len(calls)) == (
        ELEMENTS[8:],
        ELEMENTS,
        21,
    )


async def test_two_restores_do_not_share_temporary_file(tmp_path, numbers, calls):
    dataset = numbers.cache(tmp_path)
    blob = await save_checkpoint_after(dataset, 8)
    async with dataset.iterator(blob) as first_iterator, dataset.iterator(blob) as other:
        for x in ELEMENTS[8:]:
            assert await anext(first_iterator) == await anext(other) == x
    calls.clear()
    assert (list(dataset), calls, list_temporary_files(tmp_path)) == (ELEMENTS, [], [])


@pytest.mark.parametrize("corruption", ["deleted", "cut", "zeroed"])
async def test_corrupt_temporary_file_only_causes_refill(tmp_path, numbers, calls, corruption):
    dataset = numbers.cache(tmp_path)
    blob = await save_checkpoint_after(dataset, 11)
    temporary_path = list_temporary_files(tmp_path)[0]
    content = temporary_path.read_bytes()
    temporary_path.write_bytes(
        content[:-9] if corruption == "cut" else content[:-40] + bytes(20) + content[-20:]
    )
    if corruption == "deleted":
        shutil.rmtree(tmp_path)
    assert await collect_outcomes(dataset, blob) == ELEMENTS[11:]
    assert (list(dataset), list(dataset), calls) == (ELEMENTS, ELEMENTS, ELEMENTS * 2)


FILL_SCRIPT = """
import os, signal, sys
import aiopipe as ap
from aiopipe.operators.cache import disk
disk.BLOCK_BYTES = 3
def fn(x):
    print("made", file=sys.stderr)
    return x if x in {1, "a", "b", "c"} else x
for x in ap.range(20).map(fn).cache(sys.argv[1]):
    print(x, flush=True)
    if str(x) in sys.argv[2:]:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
"""


def test_fill_after_killed_process_ignores_and_removes_its_files(tmp_path):
    def run_child(*arguments):
        command = [sys.executable, "-c", FILL_SCRIPT, tmp_path, *arguments]
        process = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True)
        return list(map(int, process.stdout.split())), process.stderr.count(b"made")

    assert run_child("12") == (ELEMENTS[:13], 13)
    assert list_temporary_files(tmp_path)
    assert run_child() == (ELEMENTS, 20)
    assert list_temporary_files(tmp_path) == []
    assert run_child() == (ELEMENTS, 0)


async def test_two_iterators_fill_one_cache_concurrently(path, numbers, calls):
    dataset = numbers.shuffle(20).cache(path)
    async with dataset.iterator() as first_iterator, dataset.iterator() as other:
        first = await outcomes(first_iterator, 9)
        second = await outcomes(other, 9)
        first += await outcomes(first_iterator)
        second += await outcomes(other)
    assert sorted(first) == sorted(second) == ELEMENTS
    assert (list(dataset), len(calls)) == (first, 40)
    assert not path or list_temporary_files(path) == []


def test_threads_fill_one_directory_concurrently(tmp_path, numbers):
    results = []
    threads = [
        threading.Thread(target=lambda: results.append(list(numbers.cache(tmp_path).repeat(2))))
        for _ in range(6)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (results, list_temporary_files(tmp_path)) == ([ELEMENTS * 2] * 6, [])


def scale(x, by=2):
    return x * by


def create_scaler(by):
    return lambda x: x * by


def create_lookup(table):
    return lambda x: x in table


class Scaler:
    def __init__(self, by):
        self.by = by
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        return x * self.by


class Examples:
    def __init__(self, split):
        self.split = split

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.split, index


def generate_letters(text):
    yield from text


class Letters:
    def __init__(self, text):
        self.text = text

    def __iter__(self):
        return iter(self.text)


class Shifter:
    def __init__(self, by):
        self._by = by

    def apply(self, x):
        return x + self._shift

    @property
    def _shift(self):
        return self._by


class View:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.data[index]


def create_module(source):
    module = types.ModuleType("settings")
    exec(source, vars(module))
    return module


def create_pair(build):
    return build(1), build(2)


def create_pipeline_pair(fn, create_value):
    """Return two pipelines whose functions hold `create_value(1)` and `create_value(2)`."""
    return create_pair(lambda n: SOURCE.map(functools.partial(fn, create_value(n))))


def create_long_list(n):
    """Return a list in which `n` is at an index that sampling skips."""
    return [0, n, *[0] * 2000]


SOURCE = ap.range(5)
DIFFERENT_PIPELINES = {
    "size": (SOURCE, ap.range(6)),
    "operator": (SOURCE, SOURCE.take(9)),
    "data": (ap.from_iterable([1, 2]), ap.from_iterable([1, 3])),
    "indexable": (ap.from_iterable(Examples("train")), ap.from_iterable(Examples("test"))),
    "seed": (SOURCE.shuffle(3, seed=0), SOURCE.shuffle(3, seed=1)),
    "weights": (ap.mix([SOURCE, SOURCE], [1, 2], seed=0), ap.mix([SOURCE, SOURCE], [2, 1], seed=0)),
    "function": (SOURCE.map(str), SOURCE.map(float)),
    "constant": (SOURCE.map(lambda x: x + 1), SOURCE.map(lambda x: x + 2)),
    "code": (SOURCE.map(lambda x: x + 1), SOURCE.map(lambda x: x - 1)),
    "closure": (SOURCE.map(create_scaler(2)), SOURCE.map(create_scaler(3))),
    "wrapped": (SOURCE.map(make_async(create_scaler(2))), SOURCE.map(make_async(create_scaler(3)))),
    "partial": (
        SOURCE.map(functools.partial(scale, by=2)),
        SOURCE.map(functools.partial(scale, by=3)),
    ),
    "list": (SOURCE.map(create_scaler([1])), SOURCE.map(create_scaler([2]))),
    "array": (SOURCE.map(create_scaler(np.ones(2))), SOURCE.map(create_scaler(np.zeros(2)))),
    "dict": (SOURCE.map(create_lookup({"a": 1})), SOURCE.map(create_lookup({"a": 2}))),
    "set": (SOURCE.map(create_lookup({"a"})), SOURCE.map(create_lookup({"b"}))),
    "steps": (
        SOURCE.map(create_lookup([create_scaler(2)])),
        SOURCE.map(create_lookup([create_scaler(3)])),
    ),
    "generator": (ap.from_iterable(lambda: iter("ab")), ap.from_iterable(lambda: iter("ac"))),
    "generator object": (
        ap.from_iterable(generate_letters("ab")),
        ap.from_iterable(generate_letters("ac")),
    ),
    "iterable": (ap.from_iterable(Letters("ab")), ap.from_iterable(Letters("ac"))),
    "collate": (SOURCE.batch(2, collate=ap.pad(3)), SOURCE.batch(2, collate=ap.pad(4))),
    "shard": (SOURCE.shard(2, 0), SOURCE.shard(2, 1)),
    "attribute": (SOURCE.map(Scaler(2)), SOURCE.map(Scaler(3))),
    "namespace": create_pipeline_pair(
        lambda args, x: x + args.n, lambda n: argparse.Namespace(n=n)
    ),
    "method": create_pipeline_pair(lambda shifter, x: shifter.apply(x), Shifter),
    "module's value": create_pipeline_pair(lambda m, x: m.N, lambda n: create_module(f"N = {n}")),
    "module's code": create_pipeline_pair(
        lambda m, x: m.f(x), lambda n: create_module(f"f = lambda x: {n}")
    ),
    "inner dataset": create_pipeline_pair(lambda dataset, x: len(dataset), ap.range),
    "directory": create_pipeline_pair(lambda root, x: str(root), lambda n: Path(f"v{n}", "images")),
    "tokenizer": create_pipeline_pair(
        lambda t, x: x, lambda n: types.SimpleNamespace(name_or_path=f"bert{n}")
    ),
    "long table": create_pipeline_pair(lambda table, x: table[x], create_long_list),
    "long array": create_pipeline_pair(
        lambda table, x: table[x], lambda n: np.array(create_long_list(n))
    ),
    "pattern": create_pair(lambda n: SOURCE.map(str).map(re.compile(str(n)).findall)),
    "vocabulary": create_pair(lambda n: SOURCE.map({0: n}.get)),
    "getter": create_pair(lambda n: SOURCE.batch(5).map(operator.itemgetter(n))),
    "view": create_pair(lambda n: ap.from_iterable(View(Examples(n)))),
    "one item": create_pair(lambda n: ap.from_iterable([{"x": x} for x in create_long_list(n)])),
    "one row": create_pair(lambda n: ap.from_arrays({"x": np.array(create_long_list(n))})),
}


@pytest.mark.parametrize("name", DIFFERENT_PIPELINES)
async def test_cache_of_different_pipeline_is_rejected(tmp_path, name):
    original, other = DIFFERENT_PIPELINES[name]
    elements = await original.cache(tmp_path).collect()
    iterator = other.cache(tmp_path).ignore_errors().iterator()
    for _ in range(2):
        with pytest.raises(ap.CheckpointError, match=r"the cache in .*Cache::.*another path"):
            await anext(iterator)
    await iterator.aclose()
    assert to_lists(await original.cache(tmp_path).collect()) == to_lists(elements)


def test_mismatch_error_names_variable_but_not_its_value(tmp_path):
    list(SOURCE.map(create_scaler("secret")).take(0).cache(tmp_path))
    assert b"secret" not in (tmp_path / file_format.CACHE_FILE_NAME).read_bytes()
    with pytest.raises(ap.CheckpointError, match=r"Map: the variable by, used by fn, .*version="):
        list(SOURCE.map(create_scaler("other")).take(0).cache(tmp_path))


def test_function_may_reference_cyclic_list(tmp_path):
    table = [1]
    table += [table, table]
    assert list(SOURCE.map(create_lookup(table)).cache(tmp_path)) == [
        False,
        True,
        False,
        False,
        False,
    ]


def test_tuning_call_counters_and_downstream_operators_may_differ(tmp_path):
    fn = Scaler(2)
    assert list(SOURCE.map(fn).cache(tmp_path)) == [0, 2, 4, 6, 8]
    assert list(SOURCE.map(fn, concurrency=2).cache(tmp_path).take(2)) == [0, 2]
    assert fn.calls == 5


def test_cache_rejects_changed_files_but_accepts_deleted_ones(tmp_path):
    def read(name):
        return list(ap.read_lines(tmp_path / name).cache(tmp_path / "cache"))

    (tmp_path / "train").write_text("a\n")
    (tmp_path / "test").write_text("b\n")
    assert read("train") == ["a"]
    (tmp_path / "train").write_text("c\n")
    for name, difference in (("test", "paths"), ("train", "other files")):
        with pytest.raises(ap.CheckpointError, match=difference):
            read(name)
    (tmp_path / "train").unlink()
    assert read("train") == ["a"]
    with pytest.raises(ap.CheckpointError, match="paths"):
        read("missing")


async def test_reading_checkpoint_requires_cache_with_same_elements(tmp_path):
    dataset = ap.range(20).shuffle(20).cache(tmp_path / "old")
    elements = list(dataset)
    blob = await save_checkpoint_after(dataset, 7)
    (tmp_path / "old").rename(tmp_path / "new")
    assert (
        await collect_outcomes(ap.range(20).shuffle(20).cache(tmp_path / "new"), blob)
        == elements[7:]
    )
    for message in ("is gone", "has other elements"):
        with pytest.raises(ap.CheckpointError, match=message):
            await collect_outcomes(dataset, blob)
        list(dataset)


def test_any_flipped_bit_or_truncation_is_detected(tmp_path):
    dataset = ap.range(7).cache(tmp_path)
    file = tmp_path / file_format.CACHE_FILE_NAME
    list(dataset)
    valid_content = file.read_bytes()
    for index in range(len(valid_content)):
        flipped = (
            valid_content[:index] + bytes([valid_content[index] ^ 1]) + valid_content[index + 1 :]
        )
        for content in (flipped, valid_content[:index]):
            file.write_bytes(content)
            with pytest.raises(ap.CheckpointError, match=r"corrupt|newer"):
                list(dataset)


STORED = bytes.fromhex(
    "61696f706970652063616368650a01000000b30000000000000082a8706970656c696e659282a57374616765aa43"
    "616368653a3a4d6170a86964656e7469747982a2666ea3737472a76f726465726564c382a57374616765b1436163"
    "68653a3a4d61703a3a52616e6765a86964656e7469747983a5737461727400a473746f7002a47374657001a86576"
    "6964656e636581d92943616368653a3a4d61703a20616e20617267756d656e74206f6620666e2068617320636861"
    "6e676564b0343234376438306532306332663364371041868e2d000000000000009182a2696482a124a57475706c"
    "65a1769200c0a17882a124a56172726179a17693a33c69329102c40400000000ec60eafc2d000000000000009182"
    "a2696482a124a57475706c65a1769201c0a17882a124a56172726179a17693a33c69329102c40401000100cc0c13"
    "f30000000000000000ddbd5d05"
)


def test_version_1_cache_is_readable(tmp_path):
    """The stored rows differ from the results of `str`, so they must come from the file."""
    (tmp_path / file_format.CACHE_FILE_NAME).write_bytes(STORED)
    rows = list(ap.range(2).map(str).cache(tmp_path))
    assert to_lists(rows) == [{"id": (0, None), "x": [0, 0]}, {"id": (1, None), "x": [1, 1]}]
    assert rows[0]["x"].dtype == np.int16


def test_newer_cache_version_is_reported(tmp_path):
    (tmp_path / file_format.CACHE_FILE_NAME).write_bytes(STORED.replace(b"\n\x01", b"\n\x03", 1))
    with pytest.raises(ap.CheckpointError, match=r"version 3.*upgrade"):
        list(SOURCE.cache(tmp_path))


def test_unencodable_element_is_fatal(tmp_path):
    with pytest.raises(ap.CheckpointError, match=r"element 0.*register"):
        list(SOURCE.map(Scaler).cache(tmp_path).ignore_errors())


async def test_full_disk_is_fatal_and_restore_resumes(tmp_path, monkeypatch, numbers):
    def raise_disk_full(*_):
        raise OSError("no space")

    dataset = numbers.cache(tmp_path).ignore_errors()
    async with dataset.iterator() as iterator:
        before = await outcomes(iterator, 6)
        with monkeypatch.context() as patch:
            patch.setattr(file_format.CacheWriter, "append", raise_disk_full)
            assert await outcomes(iterator, 2) == [Raised("OSError", "no space")] * 2
        blob = iterator.checkpoint()
    assert before + await collect_outcomes(dataset, blob) == ELEMENTS == list(dataset)


async def test_file_operations_run_off_event_loop(tmp_path, monkeypatch):
    threads = set()

    def record_thread(fn):
        return lambda *args, **options: threads.add(threading.get_ident()) or fn(*args, **options)

    monkeypatch.setattr(io, "open", record_thread(builtins.open))
    monkeypatch.setattr(
        file_format, "_compute_checksum", record_thread(file_format._compute_checksum)
    )
    dataset = ap.range(20).cache(tmp_path).repeat(2)
    await collect_outcomes(dataset, await save_checkpoint_after(dataset, 7))
    await collect_outcomes(dataset, await save_checkpoint_after(dataset, 27))
    assert threads and threading.get_ident() not in threads


def multiply_last(factor, *arguments):
    return factor * arguments[-1]


def wrap_in_namespace(step):
    holder = types.SimpleNamespace(step=step)
    return lambda x: holder.step(x)


def create_settings_reader(settings):
    return lambda x: settings["factor"] * x


@pytest.mark.parametrize(
    "create_value",
    [
        lambda n: wrap_in_namespace(functools.partial(multiply_last, n)),
        lambda n: wrap_in_namespace(Scaler(n).__call__),
        lambda n: type("Steps", (), {"step": functools.partial(multiply_last, n)})().step,
        lambda n: create_settings_reader(getattr(builtins, "frozendict", dict)(factor=n)),
        lambda n: create_settings_reader(types.MappingProxyType({"factor": n})),
        lambda n: operator.methodcaller("__mul__", n),
    ],
)
async def test_changed_setting_is_detected_in_any_container(tmp_path, create_value):
    for _ in range(2):
        assert await ap.range(3).map(create_value(2)).cache(tmp_path).collect() == [0, 2, 4]
    with pytest.raises(ap.CheckpointError, match="has changed"):
        await ap.range(3).map(create_value(3)).cache(tmp_path).collect()


def test_disk_cache_detects_changed_context_variable(tmp_path):
    factor = contextvars.ContextVar("factor", default=2)
    dataset = ap.range(3).map(lambda x: x * factor.get()).cache(tmp_path / "cache")
    assert list(dataset) == list(dataset) == [0, 2, 4]
    with factor.set(3), pytest.raises(ap.CheckpointError, match="factor"):
        list(dataset)
