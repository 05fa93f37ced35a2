"""Restoring a checkpoint into a changed pipeline."""

import asyncio
import json
from pathlib import Path

import pytest

import aiopipe as ap
from tests.support.helpers import make_failing, run_pending_tasks

NUMBERS = list(range(20))


def negate(number):
    return -number


def is_even(number):
    return number % 2 == 0


def split_half(dataset):
    return dataset.split([0.5, 0.5], seed=0)[0]


async def read_and_save(dataset, count=None, checkpoint=None, **options):
    """Return `count` elements or all, and a checkpoint after the workers have filled buffers."""
    async with dataset.iterator(checkpoint, **options) as iterator:
        if count is None:
            elements = [element async for element in iterator]
        else:
            elements = [await anext(iterator) for _ in range(count)]
            await run_pending_tasks()
        return elements, iterator.checkpoint()


async def read_across_change(saved, current, count, **options):
    elements, checkpoint = await read_and_save(saved, count)
    return elements + (await read_and_save(current, None, checkpoint, **options))[0]


@pytest.mark.parametrize(
    "add_stage",
    [
        lambda dataset: dataset.prefetch(5),
        lambda dataset: dataset.progress(disable=True),
        lambda dataset: dataset.throttle(1e9),
        lambda dataset: dataset.ensure_spec(ap.Spec()),
    ],
)
async def test_sequence_preserving_stage_needs_no_flag(add_stage):
    plain = ap.range(20).map(abs)
    assert await read_across_change(add_stage(plain), plain, 3) == NUMBERS
    assert await read_across_change(plain, add_stage(plain), 3) == NUMBERS


@pytest.mark.parametrize(
    "add_stage",
    [lambda dataset: dataset.progress(disable=True), lambda dataset: dataset.throttle(1e9)],
)
@pytest.mark.parametrize("schedule", ["-++-", "+--+", "-+-+", "+-+-"])
async def test_stage_that_blocks_push_down_needs_no_flag(add_stage, schedule):
    elements = []
    checkpoint = None
    for sign, count in zip(schedule, [2, 2, 2, None], strict=True):
        dataset = ap.range(20).map(abs, concurrency=2)
        dataset = (add_stage(dataset) if sign == "+" else dataset).skip(2).shard(2, 1)
        new_elements, checkpoint = await read_and_save(dataset, count, checkpoint)
        elements += new_elements
    assert elements == NUMBERS[3::2]


async def test_changes_combine_with_another_number_of_ranks():
    saved = [await read_and_save(ap.range(20).shard(2, rank).prefetch(3), 2) for rank in range(2)]
    elements = [element for rank_elements, _ in saved for element in rank_elements]
    checkpoints = [checkpoint for _, checkpoint in saved]
    for rank in range(3):
        dataset = ap.range(20).shard(3, rank).map(negate).progress(disable=True)
        with pytest.raises(ap.CheckpointError, match="pass allow_changes=True"):
            dataset.iterator(checkpoints)
        elements += map(negate, dataset.iterator(checkpoints, allow_changes=True))
    assert sorted(elements) == NUMBERS


async def test_removed_buffer_survives_further_changes_with_its_errors():
    plain = ap.range(6).map(make_failing(3))
    _, checkpoint = await read_and_save(plain.prefetch(4), 1)
    _, checkpoint = await read_and_save(plain, 1, checkpoint)
    with plain.prefetch(1).iterator(checkpoint, stats=True) as iterator:
        assert next(iterator) == 2
        with pytest.raises(ValueError, match="bad 3"):
            next(iterator)
        assert list(iterator) == [4, 5]
        assert "map" in str(iterator.stats())


@pytest.mark.parametrize(
    "build_dataset",
    [
        lambda add_stage: add_stage(ap.range(20).shuffle()),
        lambda add_stage: add_stage(ap.range(1).flat_map(lambda _: ap.range(20).shuffle())),
        lambda add_stage: ap.range(1).flat_map(lambda _: add_stage(ap.range(20).shuffle())),
    ],
)
async def test_unseeded_permutation_continues(build_dataset):
    elements = []
    checkpoint = None
    for add_stage, count in [
        (lambda dataset: dataset, 4),
        (lambda dataset: dataset.prefetch(2), 3),
        (lambda dataset: dataset.prefetch(2), 3),
        (lambda dataset: dataset.throttle(1e9).throttle(1e9), None),
    ]:
        new_elements, checkpoint = await read_and_save(build_dataset(add_stage), count, checkpoint)
        elements += new_elements
    assert sorted(elements) == NUMBERS


async def test_added_map_leaves_buffered_elements():
    saved = ap.range(1, 8).prefetch(2)
    current = ap.range(1, 8).map(negate).prefetch(2)
    assert await read_across_change(saved, current, 1, allow_changes=True) == [
        1,
        2,
        3,
        -4,
        -5,
        -6,
        -7,
    ]


async def test_pending_calls_stay_with_their_function():
    async def wait_forever(number):
        if number:
            await asyncio.Event().wait()
        return number

    _, checkpoint = await read_and_save(ap.range(5).map(wait_forever, concurrency=3), 1)

    async def wait_forever(number):
        return 10 * number

    current = ap.range(5).map(wait_forever, concurrency=3).map(str)
    assert list(current.iterator(checkpoint, allow_changes=True)) == ["10", "20", "30", "40"]


async def test_ambiguous_map_is_rejected():
    saved = ap.range(9).map(lambda x: x, concurrency=2)
    with pytest.raises(ap.CheckpointError, match="ambiguous which map"):
        await read_across_change(
            saved, saved.map(lambda x: x, concurrency=2), 1, allow_changes=True
        )


async def test_error_shows_diff_and_names_the_flag():
    with pytest.raises(ap.CheckpointError) as raised:
        await read_across_change(ap.range(9).batch(2), ap.range(9).filter(is_even).batch(3), 1)
    assert str(raised.value).splitlines()[1:] == [
        "--- checkpoint",
        "+++ this pipeline",
        "  range(9)",
        "- .batch(2)",
        "+ .filter(is_even)",
        "+ .batch(3)",
        "To continue from this checkpoint with the change, pass allow_changes=True.",
    ]


SHORT = ap.from_iterable(NUMBERS[:10])
LONG = ap.from_iterable(NUMBERS)


@pytest.mark.parametrize(
    ("saved", "current", "count", "message"),
    [
        (LONG.shuffle(seed=0), LONG.shuffle(seed=1), 2, "seed was 0"),
        (LONG.shuffle(4, seed=0), LONG, 2, "another pipeline"),
        (SHORT, ap.from_iterable([0, -1, *NUMBERS[2:]]), 2, "other values"),
        (LONG, SHORT, 2, "not edited or removed"),
        (SHORT.shuffle(seed=0), LONG.shuffle(seed=0), 2, "cannot change length"),
        (
            SHORT.split([0.5, 0.5], seed=0)[0],
            LONG.split([0.5, 0.5], seed=0)[0],
            2,
            "cannot change length",
        ),
        (SHORT.shard(3, 0, even="pad"), LONG.shard(3, 0, even="pad"), 2, "cannot change length"),
        (SHORT.window(3, shift=1), LONG.window(3, shift=1), None, "cannot change length"),
        (SHORT.batch(3, drop_remainder=True), LONG.batch(3, drop_remainder=True), None, "length"),
        (SHORT.repeat(2), LONG.repeat(2), 12, "finished a pass"),
        (SHORT.concatenate(SHORT), LONG.concatenate(SHORT), 12, "no position"),
        (LONG.skip(5), LONG.filter(is_even).skip(5), 2, "by index"),
        (LONG.batch(2).skip(1), LONG.batch(3).skip(1), 2, "by batch index"),
        (LONG.unique().shard(2, 0), LONG.filter(is_even).unique().shard(2, 0), 2, "indices"),
        (ap.zip(LONG.batch(2), LONG), ap.zip(LONG.batch(5), LONG), 2, "by their indices"),
        (split_half(LONG), split_half(LONG.progress(disable=True)), 2, "by index"),
        (LONG.batch(2).skip(1), LONG.prefetch(2).batch(2).skip(1), 2, "by index"),
        (LONG.take(9), LONG.take(2), 5, "already yielded 5"),
        (LONG.parallel(0), LONG.map(negate).parallel(0), 2, "holds checkpoints"),
    ],
)
async def test_change_that_loses_or_repeats_elements_is_rejected(saved, current, count, message):
    _, checkpoint = await read_and_save(saved, count)
    with pytest.raises(ap.CheckpointError, match=message):
        current.iterator(checkpoint, allow_changes=True)
    with pytest.raises(ap.CheckpointError) as raised:
        current.iterator(checkpoint)
    assert "pass allow_changes" not in str(raised.value)


@pytest.mark.parametrize(
    ("saved", "current", "expected"),
    [
        (SHORT.skip(2).shard(2, 1), LONG.skip(2).shard(2, 1), NUMBERS[3::2]),
        (SHORT.enumerate(), LONG.enumerate(), list(enumerate(NUMBERS))),
        (SHORT.concatenate(SHORT), SHORT.concatenate(LONG), NUMBERS[:10] + NUMBERS),
        (LONG.take(0), LONG.take(4), NUMBERS[:4]),
        (LONG.prefetch(4).take(3), LONG.take(9), NUMBERS[:9]),
        (SHORT.take(3), LONG.take(3), NUMBERS[:3]),
    ],
)
async def test_finished_pipeline_continues(saved, current, expected):
    assert await read_across_change(saved, current, None, allow_changes=True) == expected


@pytest.mark.parametrize("watermark", ["global", "key"])
async def test_larger_lateness_reopens_no_window(watermark):
    def build_windows(lateness):
        times = ap.from_iterable([1, 12, 3, 25, 14, 40])
        windows = times.time_window(time=int, size=10, lateness=lateness, watermark=watermark)
        return windows.ignore_errors(ap.LateError).map(lambda window: window.elements)

    windows = await read_across_change(build_windows(0), build_windows(8), 1, allow_changes=True)
    assert windows == [[1], [12, 14], [25], [40]]


async def test_state_dict_of_each_rank_accepts_changes():
    states = {}
    for rank in range(2):
        _, states[f"aiopipe_rank_{rank}"] = await read_and_save(ap.range(8).shard(2, rank), 1)
    iterator = ap.range(8).shard(2, 1).map(negate).iterator(allow_changes=True)
    iterator.load_state_dict(states)
    assert list(iterator) == [-3, -5, -7]


async def test_finished_resumable_continues(tmp_path):
    elements = []
    for dataset in (SHORT, LONG.prefetch(2), LONG):
        async with dataset.resumable(tmp_path / "checkpoint", allow_changes=True) as iterator:
            elements += [element async for element in iterator]
    assert elements == NUMBERS


async def write_rows(dataset, directory, **options):
    path = Path(directory, "output.jsonl")
    await dataset.write_jsonl(path, checkpoint=Path(directory, "checkpoint"), **options)
    return list(map(json.loads, path.read_text().splitlines()))


async def test_finished_job_continues(tmp_path):
    assert await write_rows(LONG.take(3), tmp_path) == NUMBERS[:3]
    with pytest.raises(ap.CheckpointError, match="allow_changes=True"):
        await write_rows(LONG.take(5), tmp_path)
    dataset = LONG.take(5).map(negate)
    assert await write_rows(dataset, tmp_path, allow_changes=True) == [0, 1, 2, -3, -4]


async def test_job_adds_progress_after_its_ignore_errors(tmp_path):
    await write_rows(SHORT.ignore_errors(), tmp_path)
    assert await write_rows(SHORT.ignore_errors().progress(disable=True), tmp_path) == NUMBERS[:10]


async def test_job_reuses_completed_calls_after_a_change(tmp_path):
    arguments = []

    async def call_service(number):
        arguments.append(number)
        if arguments.count(0) == 1 and number == 0:
            await run_pending_tasks()
            raise ConnectionError
        return number

    dataset = SHORT.map(call_service, concurrency=10)
    with pytest.raises(ConnectionError):
        await write_rows(dataset, tmp_path)
    rows = await write_rows(dataset.map(negate, concurrency=2), tmp_path, allow_changes=True)
    assert rows == [-number for number in range(10)]
    assert sorted(arguments) == [0, *range(10)]
