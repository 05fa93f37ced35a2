import numpy as np
import pytest

import aiopipe as ap
from aiopipe.testing import Raised
from tests.support.helpers import collect_outcomes, make_failing


def make_raised_error(x):
    return Raised("ValueError", f"bad {x}")


async def test_take_while_reads_one_element_past_its_last():
    calls = []
    ds = ap.count().map(lambda x: calls.append(x) or x).take_while(lambda x: x < 3)
    assert await ds.collect() == [0, 1, 2]
    assert calls == [0, 1, 2, 3]


async def test_skip_while_stops_testing():
    tested = []
    assert await ap.range(5).skip_while(lambda x: tested.append(x) or x < 2).collect() == [2, 3, 4]
    assert tested == [0, 1, 2]


async def test_predicate_error_does_not_change_state():
    def below_three(x):
        return make_failing(1)(x) < 3

    assert await collect_outcomes(ap.range(5).take_while(below_three)) == [
        0,
        make_raised_error(1),
        2,
    ]
    assert await collect_outcomes(ap.range(5).skip_while(below_three)) == [
        make_raised_error(1),
        3,
        4,
    ]


def test_predicate_result_without_truth_value_raises():
    with pytest.raises(ValueError, match=r"in take_while.*element 0 of range"):
        list(ap.range(2).take_while(lambda x: np.zeros(2)))
