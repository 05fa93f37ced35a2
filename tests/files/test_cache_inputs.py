"""What `cache(path)` compares: function state, `version`, in-memory data and input files."""

import collections
import dataclasses
import os
import shutil
import types

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.operators.cache import disk
from tests.operators.cache.test_cache import STORED, CallLog
from tests.support.helpers import collect_outcomes, save_checkpoint_after
from tests.support.servers import serve_http


@pytest.fixture
def cache_path(tmp_path):
    return tmp_path / "cache"


def create_multiplier(factor):
    return lambda x: x * factor


def test_setting_changed_between_iterators_of_one_dataset_is_detected(cache_path):
    config = types.SimpleNamespace(factor=2)
    dataset = ap.range(3).map(lambda x: x * config.factor).cache(cache_path)
    assert list(dataset) == list(dataset) == [0, 2, 4]
    config.factor = 3
    with pytest.raises(ap.CheckpointError, match=r"the variable config.*version="):
        list(dataset)


def test_state_before_or_after_the_fill_matches(cache_path):
    memo = {}
    dataset = ap.range(3).map(lambda x: memo.setdefault(x, 2 * x)).cache(cache_path)
    assert list(dataset) == list(dataset) == [0, 2, 4]
    memo.clear()
    assert (list(dataset), memo) == ([0, 2, 4], {})


def test_variable_changed_during_repeat_does_not_stop_the_iterator(cache_path):
    counts = collections.Counter()
    dataset = ap.range(2).map(lambda x: counts.update(["read"]) or x).cache(cache_path).repeat(3)
    assert list(dataset.map(lambda x: counts.update(["used"]) or x)) == [0, 1] * 3
    assert counts == {"read": 2, "used": 6}


def test_version_replaces_the_functions(cache_path):
    assert list(ap.range(2).map(create_multiplier(2)).cache(cache_path, version="1")) == [0, 2]
    assert list(ap.range(2).map(str).cache(cache_path, version="1")) == [0, 2]
    for version in ("2", None):
        with pytest.raises(ap.CheckpointError, match=f"version='1'.*version={version!r}"):
            list(ap.range(2).map(create_multiplier(2)).cache(cache_path, version=version))


@pytest.mark.parametrize(
    "build",
    [
        ap.range,
        lambda n: ap.from_iterable([0, n, *[0] * 2000]),
        lambda n: ap.from_iterable([{"a": [[[[[[n]]]]]]}]),
        lambda n: ap.from_iterable([np.array([0, n, *[0] * 2000])]),
        lambda n: ap.from_iterable(["a" * 2001 + str(n) + "a" * 9000]),
        lambda n: ap.from_iterable(collections.deque([0, n, *[0] * 2000])),
        lambda n: ap.range(2).scan([0, n, *[0] * 2000], lambda state, x: (state, state[1])),
        lambda n: ap.range(2).map(lambda x: [x]).batch(2, collate=ap.pad(n)),
    ],
)
def test_version_does_not_replace_operators_or_data(cache_path, build):
    list(build(1).cache(cache_path, version="1"))
    list(build(1).cache(cache_path, version="1"))
    with pytest.raises(ap.CheckpointError, match="does not match"):
        list(build(2).cache(cache_path, version="1"))


def test_version_of_an_upstream_cache_counts(tmp_path):
    def read(factor, version):
        inner = ap.range(2).map(create_multiplier(factor)).cache(tmp_path / "a", version=version)
        return list(inner.map(str).cache(tmp_path / "b"))

    assert read(2, "1") == read(3, "1") == ["0", "2"]
    with pytest.raises(ap.CheckpointError, match="version"):
        read(3, "2")


def test_invalid_version_is_rejected(cache_path):
    with pytest.raises(TypeError, match="version must be a string, got 1"):
        ap.range(2).cache(cache_path, version=1)
    with pytest.raises(ValueError, match="version needs a path"):
        ap.range(2).cache(version="1")


def test_edit_of_a_memory_map_is_detected(tmp_path, cache_path):
    array = np.memmap(tmp_path / "array", np.int32, "w+", shape=3000)
    list(ap.from_arrays(array).batch(3000).cache(cache_path))
    array[1] = 1
    with pytest.raises(ap.CheckpointError, match="data"):
        list(ap.from_arrays(array).batch(3000).cache(cache_path))


def test_edit_of_a_record_is_detected(cache_path):
    @dataclasses.dataclass
    class Row:
        text: str

    rows = [Row("a") for _ in range(100)]
    list(ap.from_iterable(rows).map(repr).cache(cache_path))
    rows[1].text = "b"
    with pytest.raises(ap.CheckpointError, match="the data in items"):
        list(ap.from_iterable(rows).map(repr).cache(cache_path))


def test_generator_object_is_read_from_its_cache_once_exhausted(cache_path):
    dataset = ap.from_iterable(x for x in range(3)).cache(cache_path)
    assert list(dataset) == list(dataset) == [0, 1, 2]


def write_lines(path, marker):
    """Write a file that differs by `marker` outside its first, middle and last 4 KiB."""
    path.write_text("a\n" * 5000 + f"{marker}\n" + "a\n" * 20_000)
    os.utime(path, (ord(marker), ord(marker)))


READERS = {
    "outer": lambda path: ap.read_lines(path),
    "listed": lambda path: ap.list_files(path).flat_map(ap.read_lines),
    "flat_map": lambda path: ap.from_iterable([str(path)]).flat_map(ap.read_lines),
    "interleave": lambda path: ap.from_iterable([str(path)]).interleave(
        ap.read_lines, cycle_length=2, concurrency=2
    ),
}


@pytest.mark.parametrize("version", [None, "1"])
@pytest.mark.parametrize("name", READERS)
def test_same_size_file_edit_is_detected(tmp_path, cache_path, name, version):
    path = tmp_path / "input.txt"
    write_lines(path, "x")
    dataset = (
        READERS[name](path).filter(lambda line: line != "a").cache(cache_path, version=version)
    )
    assert list(dataset) == ["x"]
    os.utime(path, (1, 1))
    assert list(dataset) == ["x"]
    write_lines(path, "y")
    with pytest.raises(ap.CheckpointError, match="other files"):
        list(dataset)
    path.unlink()
    assert list(dataset) == ["x"]


def test_edit_of_an_open_file_is_detected(tmp_path, cache_path):
    def read():
        with path.open() as file:
            return list(ap.from_iterable(file).map(str.strip).cache(cache_path))

    path = tmp_path / "input.txt"
    write_lines(path, "x")
    assert read() == read()
    write_lines(path, "y")
    with pytest.raises(ap.CheckpointError, match="items"):
        read()


def test_header_omits_the_query_string_of_an_input_url(cache_path):
    with serve_http() as server:
        dataset = ap.read_lines(server.put("a.txt", b"a") + "?key=hunter2").cache(cache_path)
        assert list(dataset) == list(dataset) == ["a"]
        server.put("a.txt", b"b")
        with pytest.raises(ap.CheckpointError, match="other files"):
            list(dataset)
    assert b"hunter2" not in (cache_path / "aiopipe.cache").read_bytes()


def test_new_match_of_an_inner_glob_is_detected(tmp_path, cache_path):
    dataset = ap.from_iterable([f"{tmp_path}/*.txt"]).flat_map(ap.read_lines).cache(cache_path)
    (tmp_path / "a.txt").write_text("a")
    assert list(dataset) == ["a"]
    (tmp_path / "b.txt").write_text("b")
    with pytest.raises(ap.CheckpointError, match="other files"):
        list(dataset)


def test_one_missing_file_does_not_hide_an_edit_of_another(tmp_path, cache_path):
    paths = [tmp_path / "a", tmp_path / "b"]
    for path in paths:
        path.write_text("old")
    list(ap.read_lines(paths).cache(cache_path))
    paths[0].unlink()
    paths[1].write_text("new")
    with pytest.raises(ap.CheckpointError, match="other files"):
        list(ap.read_lines(paths).cache(cache_path))


def test_copied_listed_files_match(tmp_path, cache_path):
    def read(name):
        files = ap.list_files(tmp_path / name / "*")
        return list(files.flat_map(ap.read_lines).cache(cache_path))

    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "a").write_text("a")
    assert read("old") == ["a"]
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    (tmp_path / "old" / "a").write_text("b")
    assert read("new") == ["a"]


async def test_inner_file_read_before_a_checkpoint_counts(tmp_path, cache_path, monkeypatch):
    monkeypatch.setattr(disk, "BLOCK_BYTES", 1)
    paths = [tmp_path / name for name in "abc"]
    for path in paths:
        path.write_text(path.name)
    calls = CallLog()
    lines = ap.from_iterable(list(map(str, paths))).flat_map(ap.read_lines)
    dataset = lines.map(lambda line: calls.append(line) or line).cache(cache_path)
    assert await collect_outcomes(dataset, await save_checkpoint_after(dataset, 2)) == ["c"]
    assert list(dataset) == calls == ["a", "b", "c"]
    paths[0].write_text("edited")
    with pytest.raises(ap.CheckpointError, match="other files"):
        list(dataset)


async def test_reading_checkpoint_fits_a_refilled_cache_of_equal_elements(tmp_path, cache_path):
    path = tmp_path / "input.txt"
    path.write_text("a\nb\nc")
    dataset = ap.read_lines(path).cache(cache_path)
    list(dataset)
    checkpoint = await save_checkpoint_after(dataset, 1)
    shutil.rmtree(cache_path)
    os.utime(path, (1, 1))
    list(dataset)
    assert await collect_outcomes(dataset, checkpoint) == ["b", "c"]


def test_inner_files_of_an_upstream_cache_count(tmp_path):
    path = tmp_path / "input.txt"
    path.write_text("a")
    upstream = READERS["flat_map"](path).cache(tmp_path / "upstream")
    dataset = upstream.map(str.upper).cache(tmp_path / "downstream")
    assert (list(upstream), list(dataset)) == (["a"], ["A"])
    path.write_text("edited")
    with pytest.raises(ap.CheckpointError, match=r"downstream.*other files"):
        list(dataset)


def test_inner_url_with_credentials_needs_a_version(cache_path):
    with serve_http() as server:
        lines = READERS["flat_map"](server.put("a.txt", b"a") + "?key=hunter2")
        assert list(lines.cache(cache_path)) == ["a"]
        assert b"hunter2" not in (cache_path / "aiopipe.cache").read_bytes()
        with pytest.raises(ap.CheckpointError, match="version="):
            list(lines.cache(cache_path))
        shutil.rmtree(cache_path)
        versioned = lines.cache(cache_path, version="1")
        assert list(versioned) == list(versioned) == ["a"]


@pytest.mark.parametrize(
    ("dataset", "version"),
    [(ap.range(3).map(str), None), (ap.range(2).map(repr), None), (ap.range(2).map(str), "1")],
)
def test_format_1_cache_of_another_pipeline_is_rejected(tmp_path, dataset, version):
    (tmp_path / "aiopipe.cache").write_bytes(STORED)
    with pytest.raises(ap.CheckpointError, match="another path"):
        list(dataset.cache(tmp_path, version=version))
