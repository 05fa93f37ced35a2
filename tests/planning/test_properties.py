"""Planning reads a third-party operator's declared properties, and nothing else about it."""

import pytest

import aiopipe as ap
from aiopipe.extend import (
    PENDING,
    Order,
    Partitioning,
    Plan,
    Properties,
    Randomness,
    Stage,
    argument,
    checks,
)
from aiopipe.planning.partition import partition_plan


class RecordStage(Stage):
    def poll(self):
        for element in self.input.poll():
            if element is not PENDING:
                self.plan.log.append(element)
            yield element


class Record(Plan):
    """Declares nothing. Its fields have names that built-in operators also use."""

    input: Plan = argument(checks.dataset)
    log: list = argument(tuning=True)
    paths: object = argument(default="not a path")
    ordered: bool = argument(default=False)
    passes: int = argument(default=3)
    seed: object = argument(default=None)
    reshuffle: object = argument(default=None)
    rate: float = argument(default=0.5)
    max_wait: float = argument(default=1.0)
    depth: int = argument(default=7)

    def stage(self):
        return RecordStage


def declare_properties(**properties):
    class Declared(Record):
        def get_properties(self):
            return Properties(**properties)

    return Declared


def create_partitions(plan, count=2):
    return [ap.Dataset(partition_plan(plan, count, index, entropy=0)) for index in range(count)]


def test_field_names_do_not_affect_validation():
    dataset = ap.Dataset(Record(ap.range(8), []))
    train, test = dataset.split([0.5, 0.5], seed=0)
    assert sorted([*train, *test]) == list(range(8))
    assert list(dataset.shard(2, 1).skip(1).repeat(2)) == [3, 5, 7] * 2
    assert list(ap.zip(dataset, dataset).take(1)) == [(0, 0)]


def test_field_names_do_not_affect_disk_cache(tmp_path):
    dataset = ap.Dataset(Record(ap.range(3), [])).cache(tmp_path)
    assert list(dataset) == [0, 1, 2]


def test_field_named_depth_keeps_its_value():
    assert Record(ap.range(1), []).depth == 7


def test_undeclared_operator_runs_in_full_in_every_partition():
    log = []
    assert [list(part) for part in create_partitions(Record(ap.range(4), log))] == [[0, 2], [1, 3]]
    assert log == [0, 1, 2, 3] * 2


@pytest.mark.parametrize(
    "partitioning", [Partitioning.PUSH_DOWN, Partitioning.REGROUP, Partitioning.BY_INDEX]
)
def test_one_declaration_pushes_partition_down(partitioning):
    log = []
    parts = create_partitions(
        declare_properties(partitioning=partitioning)(ap.range(4), log, seed=5)
    )
    assert [list(part) for part in parts] == [[0, 2], [1, 3]]
    assert log == [0, 2, 1, 3]
    assert [part._plan.seed for part in parts] == [5, 5]


def test_declared_seed_differs_between_partitions():
    plan_class = declare_properties(partitioning=Partitioning.PUSH_DOWN, randomness=Randomness(5))
    parts = create_partitions(plan_class(ap.range(4), [], seed=5))
    assert len({5, *(part._plan.seed for part in parts)}) == 3


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"order": Order.ARRIVAL}, "as they arrive"),
        ({"randomness": Randomness(None)}, "has no seed"),
        ({"repeats_input": True}, "copies of one row"),
    ],
)
def test_split_rejects_declared_properties(properties, message):
    dataset = ap.Dataset(declare_properties(**properties)(ap.range(4), []))
    with pytest.raises(ValueError, match=message):
        dataset.split([0.5, 0.5], seed=0)


def test_partition_blocker_is_reported():
    plan = declare_properties(partition_blocker="holds a lock")(ap.range(4), [])
    with pytest.raises(ValueError, match=r"cannot split.*holds a lock"):
        create_partitions(plan)


def test_renamed_field_keeps_its_stored_key():
    class Renamed(Plan):
        input: Plan = argument(checks.dataset)
        row_count: int = argument(key="n")

    plan = Renamed(ap.range(1), 2)
    assert plan.get_fingerprint() == {"n": 2}
    graph = ap.Dataset(plan).to_graph()
    assert graph["nodes"][-1]["arguments"]["n"] == {"value": 2}
    assert ap.from_graph(graph)._plan.row_count == 2


@pytest.mark.parametrize(
    ("create_parts", "is_copied"),
    [
        (lambda rows: rows.split([0.5, 0.5], seed=0), False),
        (lambda rows: [rows.shard(2, 0), rows.shard(2, 1)], False),
        (lambda rows: [rows.shard(2, 0), rows.shard(3, 1)], True),
        (lambda rows: [rows.shard(2, 0), rows.shard(2, 1), rows.shard(2, 1)], True),
        (lambda rows: [rows.shard(3, index, even="pad") for index in range(3)], True),
        (lambda rows: [rows.split([0.5, 0.5], seed=seed)[seed] for seed in range(2)], True),
        (lambda rows: rows.filter(bool).split([0.5, 0.5], seed=0), True),
    ],
)
def test_only_disjoint_subsets_of_indexed_data_are_not_copied(create_parts, is_copied):
    rows = [{"index": index} for index in range(8)]
    first, *others = create_parts(ap.from_iterable(rows))
    for other in others:
        first = first.concatenate(other)
    assert {row is not rows[row["index"]] for row in first} == {is_copied}
