"""Tests of split outputs, and of remote outputs on fsspec's memory file system."""

import shutil
from pathlib import Path

import fsspec
import pyarrow.parquet
import pytest

import aiopipe as ap

ROWS = [{"id": str(n), "group": "abc"[n % 3]} for n in range(90)]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_dataset(rows=ROWS, failing_index=None):
    def get_row(index):
        if index == failing_index:
            raise ConnectionError
        return rows[index]

    return ap.range(len(rows)).map(get_row)


def sort_rows(rows):
    return sorted(rows, key=lambda row: int(row["id"]))


@pytest.mark.parametrize("root", ["", "memory://"])
@pytest.mark.parametrize(
    ("file_format", "suffix", "max_file_bytes"),
    [("jsonl", "", 200), ("jsonl", ".gz", 120), ("csv", "", 60), ("parquet", "", 520)],
)
async def test_split_output_resumes(tmp_path, root, file_format, suffix, max_file_bytes):
    path = f"{root}{tmp_path}/out{suffix}"

    def write(ds, every=None):
        return getattr(ds, f"write_{file_format}")(
            path,
            every=every,
            checkpoint=f"{path}.ckpt",
            partition_by="group",
            max_file_bytes=max_file_bytes,
        )

    with pytest.raises(ConnectionError):
        await write(create_dataset(failing_index=7), every=0)
    assert await write(create_dataset()) == await write(create_dataset()) == 90
    pattern = f"{path}/group=*/part-*.{file_format}{suffix}"
    assert sort_rows(getattr(ap, f"read_{file_format}")(pattern)) == ROWS
    file_system, _ = fsspec.core.url_to_fs(path)
    files = file_system.find(path, detail=True)
    assert len(files) > 3
    assert all("/part-" in name and info["size"] <= max_file_bytes for name, info in files.items())


async def test_local_part_grows_across_commits():
    await ap.range(10).write_jsonl("out", checkpoint="ckpt", every=0, max_file_bytes=8)
    texts = [path.read_text().split() for path in sorted(Path("out").iterdir())]
    assert texts == [list("0123"), list("4567"), list("89")]


async def test_partition_values_stay_inside_the_output():
    values = ["../../x", "/etc", "..", "", "a=b%2F", "é\0\\", None]
    rows = [{"id": str(index), "_key": value} for index, value in enumerate(values)]
    await create_dataset(rows).write_parquet("out", partition_by="_key")
    assert [path.name for path in Path().iterdir()] == ["out"]
    assert len(list(Path("out").glob("*/*"))) == len(values)
    assert sort_rows(ap.read_parquet("out")) == rows


async def test_widened_schema_applies_to_every_partition():
    rows = [{"group": "a", "x": 1}, {"group": "b", "x": 2}, {"group": "c", "x": 1.5, "y": "new"}]
    options = {"checkpoint": "ckpt", "every": 0, "partition_by": "group"}
    with pytest.raises(ConnectionError):
        await create_dataset(rows, 2).write_parquet("out", **options)
    await create_dataset(rows).write_parquet("out", **options)
    assert pyarrow.parquet.read_table("out").to_pylist() == [{"y": None, **row} for row in rows]


async def test_existing_parts_are_replaced_only_with_overwrite():
    await ap.range(9).write_jsonl("out", max_file_bytes=4)
    with pytest.raises(FileExistsError):
        await ap.range(2).write_jsonl("out", max_file_bytes=4)
    await ap.range(2).write_jsonl("out", max_file_bytes=4, overwrite=True)
    assert list(ap.read_jsonl("out/*")) == [0, 1]


@pytest.mark.parametrize(
    ("corrupt_part", "message"),
    [
        (Path.unlink, "lacks part-00000000"),
        (lambda part: part.write_text("0\n"), "has 2 bytes"),
        (lambda part: shutil.copy(part, "out/part-00000009.jsonl"), "does not record"),
    ],
)
async def test_corrupt_parts_are_rejected(corrupt_part, message):
    await ap.range(4).write_jsonl("out", checkpoint="ckpt", max_file_bytes=4)
    corrupt_part(Path("out/part-00000000.jsonl"))
    with pytest.raises(ap.CheckpointError, match=message):
        await ap.range(4).write_jsonl("out", checkpoint="ckpt", max_file_bytes=4)
