"""Tests of `shuffle(block_size=)`."""

import gzip
import itertools

import pytest

import aiopipe as ap
from aiopipe.files.file import LocalFile
from aiopipe.files.index import plan as index_plan
from aiopipe.planning.partition import partition_plan
from tests.support.binary_files import make_parquet
from tests.support.readers import (
    checkpoint_after,
    use_temporary_directory,  # noqa: F401
    write_file,
)

INDEXED = {"indexed": True, "index_directory": "indexes"}


def shuffle_range(length=103, **options):
    return ap.range(length).shuffle(seed=0, block_size=16, **options)


def iter_partitions(ds, count):
    return (ap.Dataset(partition_plan(ds._plan, count, index, 0)) for index in range(count))


def test_groups_are_made_of_whole_blocks():
    rows = list(shuffle_range(160))
    assert sorted(rows) == list(range(160))
    for group in itertools.batched(rows, 16, strict=True):
        assert len({row // 2 for row in group}) == 8
        assert list(group) != sorted(group)


def test_each_epoch_and_seed_has_its_own_order():
    rows = list(shuffle_range().repeat(2))
    assert rows[:103] == list(shuffle_range()) != rows[103:]
    assert rows[:103] != list(ap.range(103).shuffle(seed=1, block_size=16))
    assert list(shuffle_range(reshuffle=False).iterator(epoch=1)) == rows[:103]


@pytest.mark.parametrize("length", [0, 2, 103])
@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize(
    "build",
    [
        lambda ds: ds,
        lambda ds: ds.map(abs).repeat(3),
        lambda ds: ds.batch(4, collate=list).repeat(2),
        lambda ds: ds.repeat(2).batch(5, collate=list),
        lambda ds: ds.shard(3, 1).map(abs),
        lambda ds: ds.repeat(2).shard(1, 0).batch(3, collate=list),
        lambda ds: ds.take(50),
        lambda ds: ds.skip(50),
        lambda ds: ds.concatenate(ds).filter(bool),
    ],
)
def test_partitions_together_have_each_row_once(build, count, length):
    def flatten(elements):
        return sorted(x for item in elements for x in (item if type(item) is list else [item]))

    ds = build(shuffle_range(length, reshuffle=False))
    partitions = list(map(list, iter_partitions(ds, count)))
    assert flatten(itertools.chain(*partitions)) == flatten(ds)
    assert sum(map(len, partitions)) == len(list(ds))


def test_shards_do_not_move_rows_across_take_and_skip():
    ds = shuffle_range(reshuffle=False)
    for subset in (ds.take(30), ds.skip(30)):
        assert sorted([*subset.shard(2, 0), *subset.shard(2, 1)]) == sorted(subset)


@pytest.mark.parametrize("pass_count", [1, 2])
def test_resharding_yields_each_remaining_row_once(pass_count):
    ds = shuffle_range().map(abs).repeat(pass_count) if pass_count > 1 else shuffle_range()
    rows = []
    checkpoints = None
    for rank_count, step_count in [(2, 11), (3, 7), (5, 103)]:
        iterators = [ds.shard(rank_count, rank).iterator(checkpoints) for rank in range(rank_count)]
        for iterator in iterators:
            rows += itertools.islice(iterator, step_count)
        checkpoints = [iterator.checkpoint() for iterator in iterators]
    assert sorted(rows) == sorted([*range(103)] * pass_count)


@pytest.fixture
def read_sizes(monkeypatch):
    """The length of each byte range that is read from a local file."""
    sizes = []
    read_range = LocalFile.read_range

    def record_size(file, offset, count):
        sizes.append(count)
        return read_range(file, offset, count)

    monkeypatch.setattr(LocalFile, "read_range", record_size)
    monkeypatch.setattr(index_plan, "SEGMENT_SIZE", 64)
    return sizes


@pytest.mark.parametrize(
    "divide",
    [
        lambda ds: (ds.shard(8, index) for index in range(8)),
        lambda ds: (ds.repeat().shard(8, index).take(1000) for index in range(8)),
        lambda ds: iter_partitions(ds.repeat(1).batch(4, collate=list).flat_map(list), 8),
        lambda ds: (part for rank in range(2) for part in iter_partitions(ds.shard(2, rank), 4)),
    ],
)
def test_shards_and_partitions_read_only_their_own_blocks(read_sizes, divide):
    path = write_file("a.txt", "".join(f"{number:07}\n" for number in range(8000)))
    ds = ap.read_lines(path, **INDEXED).shuffle(seed=0, block_size=4000).map(int)
    assert sorted(itertools.chain.from_iterable(divide(ds))) == list(range(8000))
    assert 64_000 <= sum(read_sizes) < 1.3 * 64_000


def test_split_is_read_in_blocks(read_sizes, monkeypatch):
    monkeypatch.setattr("aiopipe.files.index.stage._MAX_WINDOW_LENGTH", 1000)
    path = write_file("a.txt", "".join(f"{number:07}\n" for number in range(8000)))
    train, _ = ap.read_lines(path, **INDEXED).map(int).split([0.9, 0.1], seed=0)
    rows = list(train.shuffle(seed=0, block_size=1000))
    assert sum(read_sizes) < 1.3 * 64_000
    assert sorted(rows) == sorted(train)


def test_concatenation_is_read_in_blocks(read_sizes):
    paths = [write_file(name, "0000000\n" * 10_000) for name in "ab"]
    first, second = (ap.read_lines(path, **INDEXED).enumerate() for path in paths)
    rows = first.concatenate(second).shuffle(seed=0, block_size=20_000)
    assert sorted(index for index, _ in rows) == sorted([*range(10_000)] * 2)
    assert sum(read_sizes) < 1.3 * 160_000


def test_checkpoint_is_a_position():
    paths = [write_file(f"{name}.gz", gzip.compress(b"a row\n" * 100)) for name in range(50)]
    ds = ap.read_lines(paths, **INDEXED).shuffle(seed=0, block_size=1000)
    assert len(checkpoint_after(ds, 2500)) < 1000


def test_parallel_mix_of_files_has_each_row_once_and_resumes():
    parquet = write_file("a.parquet", make_parquet({"id": list(range(200))}, row_group_size=16))
    jsonl = write_file("b.jsonl", "".join(f'{{"id": {number}}}\n' for number in range(200, 400)))
    corpora = [ap.read_parquet(parquet, **INDEXED), ap.read_jsonl(jsonl, **INDEXED)]
    mixed = ap.mix([ds.shuffle(seed=0, block_size=64).repeat(1) for ds in corpora], seed=0)
    loader = mixed.map(lambda row: row["id"]).parallel(0, partitions=8)
    rows = list(loader)
    assert sorted(rows) == list(range(400))
    assert list(loader.iterator(checkpoint_after(loader, 150))) == rows[150:]


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="buffer_size must be None"):
        ap.range(3).shuffle(2, block_size=2)
    with pytest.raises(ValueError, match="indexed=True"):
        ap.read_lines("a.txt").shuffle(block_size=2)
    with pytest.raises(ValueError, match="block_size"):
        ap.range(3).shuffle(block_size=0)


def test_many_partitions_keep_blocks_longer_than_a_byte_range(read_sizes, monkeypatch):
    monkeypatch.setattr(index_plan, "SEGMENT_SIZE", 1 << 16)
    lines = [f"{number:0999}" for number in range(16_000)]
    content = "".join(f"{line}\n" for line in lines).encode()
    rows = ap.read_lines(write_file("long.txt", content), indexed=True, index_directory="indexes")
    assert sorted(rows.shuffle(seed=0, block_size=4000).parallel(0, partitions=64)) == lines
    assert sum(read_sizes) < 1.7 * len(content)
