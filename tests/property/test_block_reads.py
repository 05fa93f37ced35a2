"""Block reads of `unbatch`, `flat_map` and `window` equal the row path.

Each pipeline runs twice, the second time with block reads disabled. Elements, errors with their
notes, and the saved state after every outcome must be equal.
"""

import asyncio
import collections
import itertools
import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import aiopipe as ap
from aiopipe.checkpoint.blob import unpack
from aiopipe.core.expanding_stage import ExpandingStage
from aiopipe.operators.batch.window import SlidingWindowBuffer
from aiopipe.operators.combine.flat_map import FlatMapStage
from tests.property.test_fast_paths import to_comparable

Pair = collections.namedtuple("Pair", "tokens weights")
FORMS = {
    "int32": lambda values: values.astype(np.int32),
    "float32": lambda values: values.astype(np.float32),
    "swapped": lambda values: values.astype(">i4"),
    "dates": lambda values: values.astype("datetime64[D]"),
    "matrix": lambda values: np.stack([values, -values]).T,
    "no columns": lambda values: np.empty((len(values), 0)),
    "list": lambda values: values.tolist(),
    "huge": lambda values: [2**63 - 9 + value for value in values.tolist()],
    "mixed": lambda values: [value if value % 5 else value / 2 for value in values.tolist()],
    "text": lambda values: list(map(str, values)),
    "dict": lambda values: {"tokens": values, "pair": Pair(values / 2, values.tolist())},
    "tuple": lambda values: (values, values > 3),
    "generator": lambda values: (value for value in values.tolist()),
    "error": lambda values: 1 / 0,
}
STEPS = {
    "none": lambda ds: ds,
    "skip": lambda ds: ds.skip(3),
    "take": lambda ds: ds.take(11),
    "shard": lambda ds: ds.shard(2, 1),
    "repeat": lambda ds: ds.repeat(2),
    "concatenate": lambda ds: ds.concatenate(ap.from_arrays(np.arange(5, dtype=np.int32))),
    "window": lambda ds: ds.window(2, 1, drop_remainder=True),
}


def make_document(description):
    index, (form, length) = description
    return FORMS[form](np.arange(7 * index, 7 * index + length))


async def make_document_after_suspension(description):
    await asyncio.sleep(0)
    return make_document(description)


@st.composite
def pipelines(draw):
    main_form = draw(st.sampled_from(["int32", "int32", *FORMS]))
    forms = st.sampled_from([main_form] * draw(st.sampled_from([10, 500])) + [*FORMS])
    documents = draw(st.lists(st.tuples(forms, st.integers(0, 12)), max_size=8))
    ds = ap.from_iterable(list(enumerate(documents)))
    make = draw(st.sampled_from([make_document, make_document_after_suspension]))
    if draw(st.booleans()):
        ds = ds.flat_map(make)
    elif any(form == "generator" for form, _ in documents):
        ds = ds.flat_map(lambda description: ap.from_iterable([1, 2]))
    else:
        ds = ds.map(make).unbatch()
    steps = st.sampled_from(["none"] * 6 + [*STEPS])
    ds = STEPS[draw(steps)](ds)
    if draw(st.integers(0, 5)):
        sizes = st.integers(1, 4)
        options = draw(st.sampled_from([{}, {"collate": ap.stack}]))
        ds = ds.window(
            draw(sizes), draw(sizes), draw(st.integers(1, 2)), draw(st.booleans()), **options
        )
    ds = STEPS[draw(steps)](ds)
    return (
        ds.batch(draw(st.integers(1, 5)), draw(st.booleans()))
        if draw(st.integers(0, 4)) < 4
        else ds
    )


def get_stage_note(error):
    """Return the note that names the stage, with a relative position in arrays made absolute."""
    return re.sub(
        r"offset -(\d+) from element (\d+) of from_arrays",
        lambda match: f"element {int(match[2]) - int(match[1])} of from_arrays",
        error.__notes__[0],
    )


async def read_outcomes(ds, checkpoint=None):
    """Return each element or error, and the checkpoint after each."""
    outcomes = []
    checkpoints = []
    async with ds.iterator(checkpoint) as iterator:
        while True:
            try:
                outcomes.append(to_comparable(await anext(iterator)))
            except StopAsyncIteration:
                return outcomes, checkpoints
            except Exception as error:
                outcomes.append((type(error), str(error), get_stage_note(error)))
            checkpoints.append(iterator.checkpoint())


def read_through_row_path(ds):
    with (
        mock.patch.object(ExpandingStage, "can_read_blocks", lambda self: False),
        mock.patch.object(FlatMapStage, "can_read_blocks", lambda self: False),
    ):
        return asyncio.run(read_outcomes(ds))


def read_state(checkpoint):
    return unpack(checkpoint).state | {"Iterator:entropy": None}


def remove_notes(outcomes):
    return [outcome[:2] if is_error(outcome) else outcome for outcome in outcomes]


def is_error(outcome):
    return isinstance(outcome, tuple) and isinstance(outcome[0], type)


@pytest.mark.slow
@settings(max_examples=300, deadline=None, derandomize=True)
@given(pipelines(), st.integers(0, 20))
def test_block_reads_match_row_path(ds, resume_index):
    with mock.patch("aiopipe.operators.batch.window._MIN_BLOCK_STEP", 1):
        outcomes, checkpoints = asyncio.run(read_outcomes(ds))
    expected_outcomes, expected_checkpoints = read_through_row_path(ds)
    assert outcomes == expected_outcomes
    for outcome, actual, expected in zip(outcomes, checkpoints, expected_checkpoints, strict=True):
        # A window that fails because the layout changed leaves the rest of its block unread.
        if not (is_error(outcome) and b":unread" in actual):
            assert read_state(actual) == read_state(expected)
    if checkpoints:
        resume_index %= len(checkpoints)
        resumed, _ = asyncio.run(read_outcomes(ds, checkpoints[resume_index]))
        assert remove_notes(resumed) == remove_notes(outcomes[resume_index + 1 :])


EXPANSIONS = {
    "unbatch": lambda ds, make: ds.map(make).unbatch(),
    "flat_map": lambda ds, make: ds.flat_map(make),
}


def make_token_batches(expansion, make):
    documents = ap.from_iterable(list(enumerate([("int32", 7)] * 12)))
    return EXPANSIONS[expansion](documents, make).window(4, 2, drop_remainder=True).batch(5)


@pytest.mark.parametrize("expansion", EXPANSIONS)
@pytest.mark.parametrize("make", [make_document, make_document_after_suspension])
def test_token_windows_do_not_take_row_path(expansion, make):
    with mock.patch.object(SlidingWindowBuffer, "iter_full_windows", side_effect=AssertionError):
        batches = list(make_token_batches(expansion, make))
    expected = [list(range(start, start + 4)) for start in range(0, 81, 2)]
    assert np.concatenate(batches).tolist() == expected


def test_window_error_in_block_names_its_position():
    ds = (
        ap.from_iterable([{"x": np.arange(4)}])
        .unbatch()
        .concatenate(ap.from_arrays({"y": np.arange(9)}))
    )
    with pytest.raises(ValueError, match="one structure") as block_error:
        list(ds.window(2, 1).batch(8))
    assert "at offset -4 from element 4 of from_arrays" in block_error.value.__notes__[0]


@pytest.mark.parametrize("expansion", EXPANSIONS)
def test_cancelled_wait_loses_no_window(expansion):
    async def read_with_cancellations(ds):
        batches = []
        checkpoints = []
        async with ds.iterator() as iterator:
            for step_count in itertools.cycle([1, 2, 3]):
                task = asyncio.create_task(anext(iterator, None))
                for _ in range(step_count):
                    await asyncio.sleep(0)
                task.cancel()
                await asyncio.wait([task])
                if task.cancelled():
                    checkpoints.append((len(batches), iterator.checkpoint()))
                elif task.result() is None:
                    return batches, checkpoints
                else:
                    batches.append(to_comparable(task.result()))

    ds = make_token_batches(expansion, make_document_after_suspension)
    expected, _ = read_through_row_path(ds)
    batches, checkpoints = asyncio.run(read_with_cancellations(ds))
    assert batches == expected
    assert checkpoints
    for batch_count, checkpoint in checkpoints:
        assert asyncio.run(read_outcomes(ds, checkpoint))[0] == expected[batch_count:]


@pytest.mark.parametrize("expansion", EXPANSIONS)
def test_error_of_block_read_is_saved_until_poll_raises_it(expansion):
    documents = ap.from_iterable(list(enumerate([("error", 1), ("int32", 2)])))
    ds = EXPANSIONS[expansion](documents, make_document)
    with ds.iterator() as iterator:
        assert iterator.root.read_block(5) is None
        checkpoint = iterator.checkpoint()
    with ds.iterator(checkpoint) as iterator:
        with pytest.raises(ZeroDivisionError):
            next(iterator)
        assert list(iterator) == [7, 8]
