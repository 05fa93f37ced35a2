"""The base class of stages."""

import pytest

import aiopipe as ap
from aiopipe.extend import Stage, saved
from tests.support.helpers import make_async


async def test_stage_is_an_async_iterator():
    async with ap.range(4).map(make_async(), concurrency=2).iterator() as iterator:
        assert [element async for element in iterator.root] == [0, 1, 2, 3]


def test_stage_that_overrides_wait_for_data_must_declare_it():
    with pytest.raises(TypeError, match="must set waits_on_loop"):

        class UndeclaredStage(Stage):
            async def wait_for_data(self): ...


def test_saved_fields_start_as_independent_copies():
    class FieldStage(Stage):
        step = saved([])
        demand = saved({"counts": []})

    with ap.range(1).iterator() as iterator:
        first, second = (FieldStage(iterator.plan, iterator.root.config) for _ in range(2))
    first.step.append(1)
    first.demand["counts"].append(1)
    assert second.get_state() == {"step": [], "demand": {"counts": []}}


def test_invalid_restored_state_error_names_field_and_values():
    message = "cannot restore Iterator::Range: saved field 'count' must be at most 5, got 9"
    with ap.range(1).iterator() as iterator, pytest.raises(ap.CheckpointError, match=message):
        iterator.root.check_restored_state(False, "count", "at most 5", 9)
