"""Block reads from a stream that waits and fails give the same results as the row path."""

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.indexing import blocks
from aiopipe.operators.batch import unbatch
from aiopipe.testing import check_cancellation, check_resume
from tests.support.helpers import collect_outcomes, make_async, make_failing, to_lists

BATCH_SIZES = [3, 0, 5, 1, 7, 2, 4]
OPERATORS = {
    "none": lambda rows: rows,
    "take": lambda rows: rows.take(11),
    "skip": lambda rows: rows.skip(6),
    "shard": lambda rows: rows.shard(3, 1),
    "repeat": lambda rows: rows.repeat(2),
    "concatenate": lambda rows: rows.concatenate(ap.from_arrays(create_batch(2))),
    "combined": lambda rows: rows.skip(1).shard(2, 0).take(7).repeat(2),
}
each_operator = pytest.mark.parametrize("apply_operator", OPERATORS.values(), ids=OPERATORS)


def create_batch(index):
    ids = 100 * index + np.arange(BATCH_SIZES[index])
    return {"id": ids, "vector": np.stack([ids, -ids], axis=1) / 2}


def create_rows(*failing_indices):
    indices = ap.range(len(BATCH_SIZES)).map(make_failing(*failing_indices))
    return indices.map(make_async(create_batch)).unbatch()


@each_operator
@pytest.mark.parametrize("failing_indices", [(), (0,), (3, 4), (6,)], ids=str)
@pytest.mark.parametrize("size", [1, 4])
async def test_block_reads_equal_the_row_path(apply_operator, failing_indices, size):
    def build_dataset():
        return apply_operator(create_rows(*failing_indices)).batch(size)

    reference = apply_operator(create_rows(*failing_indices).filter(lambda row: True)).batch(size)
    expected = repr(await collect_outcomes(reference))
    assert repr(await collect_outcomes(build_dataset())) == expected
    assert repr(await collect_outcomes(build_dataset(), stats=True)) == expected
    await check_resume(build_dataset)
    await check_cancellation(build_dataset)


@pytest.mark.parametrize("name", ["none", "take", "shard", "repeat", "concatenate"])
async def test_block_reads_create_no_rows(name, monkeypatch):
    rows = OPERATORS[name](create_rows())
    expected = to_lists(await rows.filter(lambda row: True).batch(4).collect())
    monkeypatch.delattr(blocks, "unstack")
    monkeypatch.delattr(unbatch, "unstack")
    assert to_lists(await rows.batch(4).collect()) == expected


def test_version_1_graph_with_rebatch_is_rebuilt():
    graph = ap.range(5).batch(3).unbatch().batch(2).to_graph()
    graph["version"] = 1
    graph["nodes"][-1]["plan"] = "Rebatch"
    assert to_lists(list(ap.from_graph(graph))) == [[0, 1], [2, 3], [4]]
