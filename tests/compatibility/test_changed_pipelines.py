"""Stored checkpoints and jobs of a release, resumed by a pipeline that has changed."""

import pytest

import aiopipe as ap
from aiopipe.testing import outcomes
from tests.compatibility.test_stored_formats import (
    CASES,
    as_record,
    clean_up_data_files,  # noqa: F401
    format_elements,
    parametrize_stored,
    restore_cache_file,
    restore_files,
)
from tests.contract.table import INPUT_FACTORIES
from tests.support.helpers import make_failing


def keep_element(element):
    return True


@parametrize_stored("checkpoints")
async def test_stored_checkpoint_resumes_with_added_stages(name, stored):
    case = CASES[name]
    input_name, checkpoint, remaining = stored[1]
    restore_cache_file(name, checkpoint)
    dataset = case.build(INPUT_FACTORIES[input_name]()).filter(keep_element).prefetch(2)
    async with dataset.iterator(checkpoint, allow_changes=True) as iterator:
        assert format_elements(case, await outcomes(iterator)) == remaining


@parametrize_stored("jobs")
async def test_stored_job_resumes_with_more_rows_and_dead_letters(name, stored, tmp_path):
    restore_files(stored, tmp_path)
    path = tmp_path / f"out.{name}"
    dataset = ap.range(12).map(make_failing(0, 4)).prefetch(2).map(as_record).filter(bool)
    options = {"checkpoint": tmp_path / "job", "errors": ap.DeadLetter(tmp_path / "failed")}
    write = getattr(dataset, f"write_{name}")
    with pytest.raises(ap.CheckpointError, match="allow_changes=True"):
        await write(path, **options)
    assert await write(path, allow_changes=True, **options) == 11
    rows = getattr(ap, f"read_{name}")(path, **({"example": True} if name == "tfrecord" else {}))
    numbers = [int(row["x"][0] if name == "tfrecord" else row["x"]) for row in rows]
    assert numbers == [number for number in range(12) if number != 4]
    assert [letter["input"] for letter in ap.read_jsonl(tmp_path / "failed")] == [4]
