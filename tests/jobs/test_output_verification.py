"""A rerun verifies the committed bytes of an output file."""

import json

import pytest

import aiopipe as ap

ROW_COUNT = 4000


def start_job(output_path, failing_index=None):
    async def create_row(index):
        if index == failing_index:
            raise ConnectionError("server unavailable")
        return {"index": index}

    writer = getattr(
        ap.range(ROW_COUNT).map(create_row, concurrency=2), f"write_{output_path.suffix[1:]}"
    )
    return writer(output_path, checkpoint=output_path.with_suffix(".ckpt"), every=0.005)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.tfrecord"])
@pytest.mark.parametrize("is_finished", [False, True])
async def test_same_size_edit_in_middle_of_output_is_rejected(tmp_path, name, is_finished):
    output_path = tmp_path / name
    with pytest.raises(ConnectionError):
        await start_job(output_path, failing_index=3000)
    if is_finished:
        await start_job(output_path)
    original = output_path.read_bytes()
    edited = bytearray(original)
    edited[len(edited) // 2] ^= 1
    output_path.write_bytes(edited)

    with pytest.raises(ap.CheckpointError, match="was edited"):
        await start_job(output_path)
    assert output_path.read_bytes() == edited

    output_path.write_bytes(original)
    assert await start_job(output_path) == ROW_COUNT


@pytest.mark.parametrize("max_verified_bytes", [10_000, 30_000, 1 << 30])
async def test_digest_continues_across_reruns(tmp_path, monkeypatch, max_verified_bytes):
    monkeypatch.setattr("aiopipe.jobs.outputs.file.MAX_VERIFIED_BYTES", max_verified_bytes)
    output_path = tmp_path / "rows.jsonl"
    for failing_index in (1000, 3000):
        with pytest.raises(ConnectionError):
            await start_job(output_path, failing_index)
        with output_path.open("a") as file:
            file.write("uncommitted")

    assert await start_job(output_path) == ROW_COUNT
    assert await start_job(output_path) == ROW_COUNT
    rows = [json.loads(line) for line in output_path.read_text().splitlines()]
    assert rows == [{"index": index} for index in range(ROW_COUNT)]
