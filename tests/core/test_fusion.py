"""Fused steps behave like separate ones. `stats=True` disables fusion, and gives the reference."""

import asyncio
import importlib
import itertools
import re
import traceback

import pytest

import aiopipe as ap
from aiopipe.core import fusion
from aiopipe.testing import check_cancellation, check_resume
from tests.support.helpers import collect_outcomes, make_async, make_failing


def sum_until_twelve(total, x):
    if total > 12:
        raise ap.EndOfStream
    return total + x, x


STEPS = {
    "map": lambda ds: ds.map(make_failing(2)),
    "async map": lambda ds: ds.map(make_async(lambda x: x + 1)),
    "filter": lambda ds: ds.filter(lambda x: make_failing(5)(x) % 3),
    "scan": lambda ds: ds.scan(0, make_async(sum_until_twelve), preserve_cardinality=False),
    "take": lambda ds: ds.take(5),
    "batch": lambda ds: ds.batch(2, collate=sum),
}


@pytest.mark.parametrize("names", list(itertools.product(STEPS, repeat=3)), ids=" > ".join)
@pytest.mark.slow
async def test_three_fused_steps_equal_unfused_steps(names):
    def build_pipeline():
        first, second, third = (STEPS[name] for name in names)
        return third(second(first(ap.range(9))))

    assert await collect_outcomes(build_pipeline()) == await collect_outcomes(
        build_pipeline(), stats=True
    )
    await check_resume(build_pipeline)
    await check_cancellation(build_pipeline)


def test_traceback_shows_fused_source():
    with pytest.raises(ZeroDivisionError) as caught:
        list(ap.range(3).map(abs).filter(lambda x: 1 / x).take(1))
    frames = traceback.extract_tb(caught.tb)
    fused_frame = [frame for frame in frames if frame.filename.startswith("<aiopipe: ")][-1]
    assert re.findall(r"(\w+)\.", fused_frame.filename) == ["Call", "FilterStage", "TakeStage"]
    assert "_1(" in fused_frame.line  # The call of the second step's function.


def test_steps_run_unfused_without_source_files(monkeypatch):
    monkeypatch.setattr(fusion, "_sources", {method: [] for method in fusion._sources})
    monkeypatch.setattr(fusion, "_fuse_steps", fusion._fuse_steps.__wrapped__)
    assert list(ap.range(9).map(lambda x: -x).filter(lambda x: x % 2).take(2)) == [-1, -3]


DOUBLING_MODULE_SOURCE = """
from aiopipe.core.fusion import fusible_step as step

@step
def doubled(owner, elements):
    for element in elements:
        if element is None:
            continue
        yield 2 * element
"""


def test_fusion_uses_source_from_import_time(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "upgraded.py").write_text(DOUBLING_MODULE_SOURCE)
    doubled = importlib.import_module("upgraded").doubled
    (tmp_path / "upgraded.py").write_text(DOUBLING_MODULE_SOURCE.replace("2 *", "100 *"))
    assert list(doubled(None, doubled(None, [1, 2]))) == [4, 8]


async def fail_if_odd_async(x):
    if x % 3 == 0:
        await asyncio.sleep(0)
    return fail_if_odd(x)


def fail_if_odd(x):
    if x % 2:
        raise {1: KeyError, 3: ap.EndOfStream, 5: StopAsyncIteration}.get(x, ValueError)(x)
    return x


@pytest.mark.parametrize("fn", [fail_if_odd, fail_if_odd_async])
@pytest.mark.parametrize("types", [(), (ValueError,), (RuntimeError,), (ap.EndOfStream, KeyError)])
async def test_errors_dropped_inside_the_loop_equal_raised_and_dropped_errors(fn, types):
    def build_pipeline():
        return ap.range(12).map(abs).map(fn).ignore_errors(*types)

    assert await collect_outcomes(build_pipeline()) == await collect_outcomes(
        build_pipeline(), stats=True
    )
    await check_resume(build_pipeline)
    await check_cancellation(build_pipeline)
