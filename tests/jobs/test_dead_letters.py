"""Tests of `DeadLetter`, `Sink`, the shared writer options and `aiopipe status`."""

import asyncio
import dataclasses
import datetime
import random
import sys
from pathlib import Path

import attrs
import msgspec
import pydantic
import pytest

import aiopipe as ap
from aiopipe.__main__ import main


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_dataset(failing, concurrency=None, count=60):
    async def call(n):
        await asyncio.sleep(0)
        if n in failing:
            raise ValueError(f"row {n}")
        return n

    return ap.range(count).map(call, concurrency=concurrency)


def write_output(ds, *, checkpoint="ckpt", every=None, **policy):
    errors = ap.DeadLetter("failed.jsonl", **policy)
    return ds.write_jsonl("out.jsonl", checkpoint=checkpoint, every=every, errors=errors)


def read_output():
    return list(ap.read_jsonl("out.jsonl"))


def read_failed_inputs():
    return [letter["input"] for letter in ap.read_jsonl("failed.jsonl")]


@pytest.mark.parametrize("checkpoint", [None, "ckpt"])
async def test_letter_has_input_error_and_stage(checkpoint):
    ds = ap.from_iterable(["1", "x", b"y"]).map(int)
    assert await write_output(ds, checkpoint=checkpoint) == 1
    message = "ValueError: invalid literal for int() with base 10: "
    assert list(ap.read_jsonl("failed.jsonl")) == [
        {"input": "x", "error": f"{message}'x'", "stage": "map(int)"},
        {"input": "b'y'", "error": f"{message}b'y'", "stage": "map(int)"},
    ]


@pytest.mark.parametrize("concurrency", [None, 8])
@pytest.mark.parametrize("every", [0, None])
async def test_rerun_retries_all_of_an_outage(concurrency, every):
    outage = create_dataset({3, *range(20, 60)}, concurrency)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"(?s)row 24.*5 consecutive"):
            await write_output(outage, every=every, max_consecutive=5)
        assert set(read_failed_inputs()) <= {3}
    recovered = create_dataset({3, 40, 59}, concurrency)
    assert await write_output(recovered, every=every, max_consecutive=5) == 57
    assert read_failed_inputs() == [3, 40, 59]
    assert read_output() == [n for n in range(60) if n not in (3, 40, 59)]


@pytest.mark.parametrize("every", [0, None])
@pytest.mark.parametrize("stage_count", [1, 2])
async def test_slow_results_do_not_hide_an_outage_of_unordered_map(every, stage_count):
    has_outage = True
    failure_count = 0
    failure_added = asyncio.Condition()

    async def call(n):
        nonlocal failure_count
        async with failure_added:
            if n >= 6 and has_outage:
                failure_count += 1
                failure_added.notify_all()
                raise ConnectionError
            await failure_added.wait_for(lambda: not has_outage or failure_count > 3 * n)
        return n

    ds = ap.range(60).map(call, concurrency=8, ordered=False)
    if stage_count == 2:
        ds = ds.map(abs, concurrency=2, ordered=False)
    with pytest.raises(ConnectionError):
        await write_output(ds, every=every, max_consecutive=20)
    assert read_failed_inputs() == []
    has_outage = False
    assert await write_output(ds, every=every, max_consecutive=20) == 60
    assert sorted(read_output()) == list(range(60))


@pytest.mark.parametrize("executor", [None, "thread"])
async def test_unordered_map_delivers_each_failure_once(executor):
    def call(n):
        if n % 3 == 0:
            raise ValueError
        return n

    ds = ap.range(900).map(call, concurrency=4, ordered=False, executor=executor)
    assert await write_output(ds, max_consecutive=900) == 600
    assert read_failed_inputs() == list(range(0, 900, 3))


@pytest.mark.parametrize("on", [KeyError, (KeyError, OSError), lambda error: "9" in str(error)])
async def test_unmatched_error_stops_the_job(on):
    with pytest.raises(ValueError, match="row 5"):
        await write_output(create_dataset({5}), on=on)
    assert read_failed_inputs() == []


async def test_dead_letters_can_be_added_to_a_stopped_job():
    with pytest.raises(ValueError, match="row 5"):
        await create_dataset({5}).write_jsonl("out.jsonl", checkpoint="ckpt")
    assert await write_output(create_dataset({5})) == 59
    assert read_failed_inputs() == [5]


async def test_stop_job_is_not_a_dead_letter():
    def stop(n):
        raise ap.StopJob

    with pytest.raises(ap.StopJob):
        await write_output(ap.range(3).map(stop), on=lambda error: True)
    assert read_failed_inputs() == []


async def test_broken_source_is_not_a_dead_letter():
    def generate():
        yield 1
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await write_output(ap.from_iterable(generate, resume="replay"))
    assert read_failed_inputs() == []


async def test_ignored_error_is_not_a_dead_letter():
    ds = ap.from_iterable(["1", "x", None, [2], "3"]).map(int).ignore_errors(ValueError)
    assert await write_output(ds) == 2
    assert read_failed_inputs() == [None, [2]]


async def test_unwritable_element_is_a_dead_letter():
    assert await write_output(ap.from_iterable([1, {2}, 3])) == 2
    (letter,) = ap.read_jsonl("failed.jsonl")
    assert (letter["input"], letter["stage"]) == ("{2}", "write_jsonl")


async def test_existing_dead_letters_are_not_overwritten():
    Path("failed.jsonl").write_text('{"input": 1}\n')
    with pytest.raises(FileExistsError, match=r"failed\.jsonl exists"):
        await write_output(create_dataset({5}))
    with pytest.raises(ValueError, match="reads"):
        await write_output(ap.read_jsonl("failed.jsonl"))
    with pytest.raises(ValueError, match="must differ"):
        await write_output(ap.range(1), checkpoint="failed.jsonl")
    assert read_failed_inputs() == [1]


async def test_late_elements_are_not_an_outage():
    windows = ap.from_iterable([1000, *range(150), 2000]).time_window(10, time=int)
    assert await write_output(windows.map(lambda window: window.start)) == 2
    assert read_failed_inputs() == list(range(150))


@pytest.mark.parametrize("name", ["path", "checkpoint", "errors"])
@pytest.mark.parametrize("checkpoint", [None, "ckpt"])
async def test_job_does_not_overwrite_its_call_cache(name, checkpoint):
    ds = ap.range(3).map(str, cache=ap.CallCache("calls"))
    await ds.collect()
    options = {"path": "out.jsonl", "checkpoint": checkpoint}
    options[name] = ap.DeadLetter("calls") if name == "errors" else "calls"
    with pytest.raises(ValueError, match="the path of a CallCache must differ"):
        await ds.write_jsonl(**options, overwrite=True)
    assert await ds.collect() == ["0", "1", "2"]


class MemorySink(ap.Sink):
    def __init__(self, failing_commit):
        self.records = []
        self.checkpoint = None
        self.remaining_commits = failing_commit

    def open(self):
        return self.checkpoint

    def commit(self, records, checkpoint):
        self.records += records
        self.checkpoint = checkpoint
        self.remaining_commits -= 1
        if self.remaining_commits == 0:
            raise ConnectionError("the response was lost")


@pytest.mark.parametrize("failing_commit", [1, 2, 3, 5])
async def test_sink_resumes_after_a_commit_with_an_unknown_outcome(failing_commit):
    sink = MemorySink(failing_commit)
    ds = create_dataset({2, 7}, concurrency=3, count=12)
    errors = ap.DeadLetter("failed.jsonl")
    with pytest.raises(ConnectionError):
        await ds.write(sink, every=0, errors=errors)
    assert await ds.write(sink, errors=errors) == 10
    assert sink.records == [n for n in range(12) if n not in (2, 7)]
    assert read_failed_inputs() == [2, 7]


@pytest.mark.looptime
@pytest.mark.parametrize("ordered", [True, False])
async def test_no_commit_contains_an_error_of_an_outage(ordered):
    generator = random.Random(0)
    invalid = {2, 3, 11, 20, 28, 45}
    commits = []

    def create_job(outage_start):
        async def call(n):
            await asyncio.sleep(generator.random())
            if n >= outage_start or n in invalid:
                raise ValueError(n)
            return n

        return ap.range(60).map(call, concurrency=4, ordered=ordered).prefetch(3)

    def copy_commit(_):
        commits.append((list(sink.records), sink.checkpoint, Path("failed.jsonl").read_bytes()))

    sink = MemorySink(0)
    errors = ap.DeadLetter("failed.jsonl", max_consecutive=12)
    with pytest.raises(ValueError, match="12 consecutive"):
        await create_job(40).write(sink, errors=errors, every=0.7, on_commit=copy_commit)
    copy_commit(None)
    assert len(commits) > 3
    for sink.records, sink.checkpoint, letters in commits:
        Path("failed.jsonl").write_bytes(letters)
        await create_job(60).write(sink, errors=errors, every=60)
        failed = read_failed_inputs()
        assert sorted([*sink.records, *failed]) == list(range(60))
        # Unordered, the first failures overtake a success, which ends their sequence.
        assert invalid <= set(failed) <= invalid | (set() if ordered else {40, 41, 42, 43})


async def test_on_commit_follows_each_durable_commit():
    sink = MemorySink(0)
    committed = []
    await ap.range(3).write(sink, every=0, on_commit=lambda _: committed.append(len(sink.records)))
    assert committed[:3] == [1, 2, 3]


async def test_letter_for_unparsable_line_names_file_and_line():
    Path("in.jsonl").write_text("1\n{\n3\n")
    assert await write_output(ap.read_jsonl("in.jsonl").map(abs, concurrency=2)) == 2
    [letter] = ap.read_jsonl("failed.jsonl")
    assert letter["input"] is None
    assert letter["error"].endswith("(at in.jsonl, line 2)")


async def test_stats_are_printed(capsys):
    await ap.range(7).map(abs).write_jsonl("out.jsonl", stats=True)
    assert ["map(abs)", "7"] in [line.split()[:2] for line in capsys.readouterr().err.splitlines()]


async def test_stats_are_omitted_if_job_is_finished_or_rejected(capsys):
    await ap.range(7).write_jsonl("out.jsonl", checkpoint="out.ckpt")
    assert await ap.range(7).write_jsonl("out.jsonl", checkpoint="out.ckpt", stats=True) == 7
    with pytest.raises(ap.CheckpointError):
        await ap.range(6).write_jsonl("out.jsonl", checkpoint="out.ckpt", stats=True)
    assert capsys.readouterr().err == ""


async def test_records_and_dates_are_written_as_json():
    class Model(pydantic.BaseModel):
        time: datetime.datetime
        token: str = pydantic.Field("secret", exclude=True)

    attrs_record = attrs.make_class("Record", ["a"])(2**70)
    struct = msgspec.defstruct("Struct", ["day"])(datetime.date(2020, 1, 2))
    model = Model(time=datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC))
    row = dataclasses.make_dataclass("Row", ["items"])([attrs_record, struct, model])
    await ap.from_iterable([row]).write_jsonl("out.jsonl")
    expected = [{"a": 2**70}, {"day": "2020-01-02"}, {"time": "2020-01-02T03:00:00+00:00"}]
    assert read_output() == [{"items": expected}]


async def test_records_are_rows_of_csv_and_parquet():
    row_class = dataclasses.make_dataclass("Row", ["name", "child"])
    ds = ap.from_iterable([row_class("a", row_class("b", 1))])
    await ds.write_csv("out.csv")
    await ds.write_parquet("out")
    assert list(ap.read_csv("out.csv")) == [{"name": "a", "child": '{"name":"b","child":1}'}]
    assert list(ap.read_parquet("out")) == [{"name": "a", "child": {"name": "b", "child": 1}}]


async def test_status_reports_each_state(monkeypatch, capsys):
    def get_status(*arguments):
        monkeypatch.setattr(sys, "argv", ["aiopipe", "status", "ckpt", *arguments])
        main()
        return capsys.readouterr().out.split(" | ")

    states = []

    def call(n):
        states.append(get_status()[0])
        return 6 // n

    with pytest.raises(ZeroDivisionError):
        await write_output(ap.range(-2, 2).map(call), every=0, on=KeyError)
    assert states == ["running"] * 3
    assert get_status()[:3] == ["stopped", "2 records", "0 failures"]
    await write_output(ap.range(-2, 2).map(call))
    *counts, rate, commit = get_status("--watch")
    assert counts == ["finished", "3 records", "1 failures"]
    assert rate.endswith("records/s") and commit.startswith("last commit 2")


@pytest.mark.parametrize("checkpoint", [None, "ckpt"])
@pytest.mark.parametrize("options", [{}, {"retry": 1}, {"concurrency": 2}], ids=str)
async def test_letter_has_the_input_from_before_a_mutation(checkpoint, options):
    ds = ap.from_iterable([{"text": "1"}, {"text": "x"}, {"text": "3"}])
    numbers = ds.map(lambda row: int(row.pop("text")), **options)
    assert await write_output(numbers, checkpoint=checkpoint) == 2
    assert read_failed_inputs() == [{"text": "x"}]


async def test_dead_letters_are_not_visible_among_the_parts():
    ds = create_dataset({1}, count=3)
    with pytest.raises(ValueError, match="must be outside"):
        await ds.write_jsonl("out", max_file_bytes=99, errors=ap.DeadLetter("out/failed.jsonl"))
    assert await ds.write_jsonl("out", max_file_bytes=99, errors=ap.DeadLetter("out/_failed")) == 2


async def test_finished_job_continues_with_another_dead_letter_path():
    await write_output(create_dataset({1}, count=3))
    ds = create_dataset({1, 4}, count=6)
    for _ in range(2):
        errors = ap.DeadLetter("next.jsonl")
        await ds.write_jsonl("out.jsonl", checkpoint="ckpt", errors=errors, allow_changes=True)
    assert read_output() == [0, 2, 3, 5]
    assert read_failed_inputs() == [1]
    assert [letter["input"] for letter in ap.read_jsonl("next.jsonl")] == [4]


@pytest.mark.parametrize(
    "combine",
    [
        lambda ds: ap.merge(ds, ap.range(1)),
        lambda ds: ap.zip(ap.range(2), ap.range(0).concatenate(ds)),
        lambda ds: ap.range(1).flat_map(lambda _: ds),
        lambda ds: ap.range(1).interleave(lambda _: ds, 2),
        lambda ds: ap.merge(*ds.tee()),
    ],
    ids=["merge", "nested", "flat_map", "interleave", "tee"],
)
async def test_letter_names_stage_upstream_of_operator_with_several_inputs(combine):
    await write_output(combine(ap.from_iterable(["x", "1"]).map(int)))
    assert {letter["stage"] for letter in ap.read_jsonl("failed.jsonl")} == {"map(int)"}
