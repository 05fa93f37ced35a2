"""The partitions of an element-wise operator together yield what the whole pipeline yields."""

import pytest

import aiopipe as ap
from aiopipe.core.plan import iter_plans
from aiopipe.core.properties import Partitioning
from aiopipe.planning.partition import partition_plan
from tests.contract.table import INPUT_LENGTH, get_all_cases, remove_data_files
from tests.support.helpers import to_lists

PARTITION_COUNT = 3


def build_plan(case):
    # The filter removes random access, with which the partition would be an index map instead.
    return case.build(ap.range(INPUT_LENGTH).filter(lambda x: True))._plan


def declares_push_down(plan):
    properties = plan.get_properties()
    if properties.randomness or properties.rate_limits or properties.partition_blocker:
        return False
    return properties.preserves_indices or properties.partitioning is Partitioning.PUSH_DOWN


def is_element_wise(case):
    operators = [plan for plan in iter_plans(build_plan(case)) if plan.get_inputs()]
    return not case.source and all(map(declares_push_down, operators))


CASES = [case for case in get_all_cases() if is_element_wise(case)]


@pytest.fixture(scope="module", autouse=True)
def clean_up_data_files():
    yield
    remove_data_files()


def test_cases_include_element_wise_operators():
    assert {"filter", "map", "prefetch"} <= {case.name.split()[0] for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=str)
async def test_partitions_together_yield_expected_elements(case):
    plan = build_plan(case)
    elements = []
    for index in range(PARTITION_COUNT):
        partition = partition_plan(plan, PARTITION_COUNT, index, entropy=0)
        assert type(partition) is type(plan)
        elements += await ap.Dataset(partition).collect()
    assert sorted(to_lists(elements), key=repr) == sorted(case.expected, key=repr)
