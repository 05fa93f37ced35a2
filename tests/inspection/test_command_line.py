import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

import aiopipe as ap
from aiopipe.testing import outcomes


@ap.register
@dataclasses.dataclass
class Row:
    number: int


def run_inspect(*arguments):
    command = [sys.executable, "-m", "aiopipe", "inspect", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


async def test_inspect_requires_no_user_code(tmp_path):
    ds = (
        ap.range(9)
        .flat_map(lambda x: ap.range(50).map(abs))
        .map(Row)
        .window(20, 1, collate=len)
        .take(40)
    )
    async with ds.iterator(epoch=3) as iterator:
        await outcomes(iterator, 2)
        iterator.user_state.update(step=2, best=Row(1), note="\x1b[2J", loss=float("nan"))
        (tmp_path / "run").write_bytes(iterator.checkpoint())
    summary = json.loads(run_inspect(tmp_path / "run", "--json").stdout)
    assert summary["user_state"] == {
        "step": 2,
        "best": "<registered>",
        "note": "\x1b[2J",
        "loss": "nan",
    }
    stages = {stage["label"]: stage for stage in summary["stages"]}
    assert (summary["epoch"], stages["take(40)"]["position"]) == (3, {"count": 2})
    assert stages["range(50)"]["position"] == {"position": 21}
    window = stages["window(20, shift=1, collate=len)"]
    assert window["buffered"] == 19 and window["bytes"] > 19 * 8
    text = run_inspect(tmp_path / "run").stdout
    assert "count=2" in text and "range(50)" in text and "\x1b" not in text


async def test_inspect_reads_job_checkpoint(tmp_path):
    await ap.range(5).write_jsonl(tmp_path / "out.jsonl", checkpoint=tmp_path / "job")
    summary = json.loads(run_inspect(tmp_path / "job", "--json").stdout)
    assert summary["job"] == {"writer": "write_jsonl()", "records": 5, "finished": True}
    assert summary["stages"][-1]["position"] == {"position": 5}


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"aiopipe is a library", "this is not an aiopipe checkpoint"),
        (b"", "this is not an aiopipe checkpoint"),
        (ap.range(3).iterator().checkpoint()[:-9], "corrupt or truncated"),
        (None, "No such file"),
    ],
    ids=["text", "empty", "cut", "missing"],
)
def test_inspect_reports_other_files_in_one_line(tmp_path, content, reason):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    result = run_inspect(tmp_path / "file")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert reason in result.stderr


async def test_inspect_counts_each_buffered_element_once(tmp_path):
    ds = ap.range(2).interleave(lambda _: [1, 2, 3], 2).flat_map(lambda x: [x] * 4)
    async with ds.iterator() as iterator:
        await outcomes(iterator, 5)
        (tmp_path / "run").write_bytes(iterator.checkpoint())
    stages = json.loads(run_inspect(tmp_path / "run", "--json").stdout)["stages"]
    assert [stage["buffered"] for stage in stages] == [3, 4, 0]
