"""`list_files`."""

import shutil
from pathlib import Path

import pytest

import aiopipe as ap
from tests.support.readers import read_restoring_at_each_step, use_temporary_directory, write_file  # noqa: F401


@pytest.mark.parametrize(
    "build",
    [
        ap.read_jsonl,
        lambda glob: ap.list_files(glob).flat_map(ap.read_lines),
        lambda glob: ap.list_files(glob).shuffle(seed=1).shard(2, 1).interleave(ap.read_jsonl, 2),
        lambda glob: (
            ap.list_files(glob).shuffle(4, seed=1).interleave(ap.read_lines, 2, concurrency=2)
        ),
        lambda glob: ap.list_files(glob).map(lambda p: Path(p).read_text(), concurrency=3),
    ],
)
def test_checkpoint_is_valid_after_directory_move(build):
    for n in range(6):
        write_file(f"0/part{n % 2}/{n}.jsonl", f"1{n}\n2{n}\n")
    expected = list(build("0/*/*.jsonl"))
    actual = []
    checkpoint = None
    for move_index in range(len(expected)):
        with build(f"{move_index}/*/*.jsonl").iterator(checkpoint) as iterator:
            actual.append(next(iterator))
            checkpoint = iterator.checkpoint()
        shutil.copytree(str(move_index), str(move_index + 1), copy_function=shutil.copy)
        shutil.rmtree(str(move_index))
    assert actual == expected
    assert len(set(actual)) == len(actual) >= 6


def test_shuffled_files_are_a_permutation_by_seed_and_epoch():
    names = [write_file(f"{n:02}", "") for n in range(20)]
    dataset = ap.list_files("*").shuffle(seed=0)
    first = list(dataset)
    second = list(dataset.iterator(epoch=1))
    assert sorted(first) == sorted(second) == names != first != second
    assert list(dataset.repeat(2))[:20] == first == read_restoring_at_each_step(dataset)
    assert list(ap.list_files("*").shuffle(seed=0, reshuffle=False).iterator(epoch=1)) == first
    assert sorted(read_restoring_at_each_step(ap.list_files("*").shuffle())) == names
    with pytest.raises(ValueError, match="no seed"):
        ap.list_files("*").shuffle().shard(2, 0)
