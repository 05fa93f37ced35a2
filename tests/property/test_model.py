"""Random pipelines match the model under checkpoints, cancellation and concurrent consumers.

For a long run: `AIOPIPE_EXAMPLES=100000 pytest tests/property`. `AIOPIPE_SEED` selects different
examples, so a long run can be split.
"""

import asyncio
import os

import hypothesis
import pytest

import aiopipe as ap
from tests.property import model
from tests.property.model import Order
from tests.property.pipeline_builder import PipelineBuilder
from tests.property.pipeline_runner import PipelineRunner
from tests.property.strategies import PROFILES, SOURCES, STEPS, cases
from tests.support.helpers import get_dataset_factory_names

EXAMPLE_COUNT = int(os.environ.get("AIOPIPE_EXAMPLES", 300))
SEED = int(os.environ.get("AIOPIPE_SEED", 0))
EXAMPLES_PER_TEST = 150
"""Hypothesis retains all examples of a test, and slows down as they accumulate."""


def test_strategies_cover_every_dataset_factory():
    factory_names = get_dataset_factory_names()
    generated_names = {name for sources, steps in PROFILES.values() for name in (*sources, *steps)}
    assert generated_names == {*SOURCES, *STEPS}
    assert factory_names | {"apply"} == {name.split()[0] for name in generated_names}


@pytest.mark.parametrize("start", range(0, EXAMPLE_COUNT, EXAMPLES_PER_TEST))
def test_pipelines_match_model(start, tmp_path):
    @hypothesis.seed(f"{SEED} {start}")
    @hypothesis.settings(
        max_examples=min(EXAMPLES_PER_TEST, EXAMPLE_COUNT - start),
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    @hypothesis.given(cases)
    def check_examples(case):
        check_case(case, loop_runner, tmp_path)

    with asyncio.Runner() as loop_runner:
        check_examples()


def check_case(case, loop_runner, root):
    expected = model.evaluate(case.code).evaluate_epoch((case.epoch,))
    builder = PipelineBuilder(case.code, root)
    runner = PipelineRunner(builder, case.epoch, case.schedule_seed)
    try:
        if runner.draw_boolean(0.15):
            runner.read_sync()
        elif expected.is_error_free and not case.epoch and runner.draw_boolean(0.1):
            loop_runner.run(_run_with_leak_check(builder, runner.collect))
        elif expected.is_error_free and len(expected.outcomes) < 20 and runner.draw_boolean(0.03):
            loop_runner.run(_run_with_leak_check(builder, runner.run_job))
        else:
            loop_runner.run(_run_with_leak_check(builder, runner.read_async))
        assert runner.has_ended
        if expected.order is Order.KNOWN:
            assert runner.outputs == model.format_outcomes(expected.outcomes)
        else:
            assert sorted(runner.outputs) == sorted(model.format_outcomes(expected.outcomes))
        if expected.order is Order.REPEATABLE and runner.initial_checkpoint:
            assert runner.outputs == loop_runner.run(runner.run_uninterrupted())
        if expected.is_error_free:
            assert runner.dataset.cardinality() in (len(expected.outcomes), ap.UNKNOWN)
    except BaseException as error:
        error.add_note("\n".join([case.code, *runner.log]))
        raise


async def _run_with_leak_check(builder, read):
    tasks = asyncio.all_tasks()
    await read()
    assert asyncio.all_tasks() <= tasks
    assert builder.open_stream_count == 0
