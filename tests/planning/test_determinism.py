"""Operators that divide rows by position reject an input whose positions can change."""

import pytest

import aiopipe as ap
from aiopipe.planning.partition import partition_plan
from tests.support.helpers import make_failing

SPLITTERS = {
    "split": lambda dataset: dataset.split([0.5, 0.5], seed=0),
    "shard": lambda dataset: [dataset.shard(2, index) for index in range(2)],
    "even shard": lambda dataset: [dataset.shard(2, index, even="pad") for index in range(2)],
    "skip": lambda dataset: [dataset.take(3), dataset.skip(3)],
    "partition": lambda dataset: [
        ap.Dataset(partition_plan(dataset.unique()._plan, 2, index, entropy=0))
        for index in range(2)
    ],
}
each_splitter = pytest.mark.parametrize("divide", SPLITTERS.values(), ids=SPLITTERS)


class LazyRows:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return make_failing(4)(index)


USER_CODE = {
    "map": ap.range(9).map(make_failing(4)),
    "filter": ap.range(9).filter(lambda value: make_failing(4)(value) >= 0),
    "collate": ap.range(9).batch(1, collate=lambda rows: make_failing(4)(rows[0])),
    "getitem": ap.from_iterable(LazyRows()),
    "after a narrower ignore_errors": (
        ap.range(9).map(make_failing(4)).ignore_errors(KeyError, deterministic=True)
    ),
}


def collect_parts(parts):
    return sorted(element for part in parts for element in part)


@each_splitter
@pytest.mark.parametrize("source", USER_CODE.values(), ids=USER_CODE)
def test_ignore_errors_after_user_code_requires_deterministic(divide, source):
    with pytest.raises(ValueError, match="deterministic=True if"):
        divide(source.ignore_errors())
    parts = divide(source.ignore_errors(deterministic=True))
    assert collect_parts(parts) == [0, 1, 2, 3, 5, 6, 7, 8]


@each_splitter
def test_errors_of_built_in_operators_need_no_declaration(divide, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("0\n1\n{\n2\n3\n")
    rows = ap.read_jsonl(path).batch(2).unbatch().ignore_errors()
    assert collect_parts(divide(rows)) == [0, 1, 2, 3]


def test_errors_that_cannot_shift_positions_need_no_declaration():
    failing = ap.range(4).map(make_failing(1))
    assert list(failing.ignore_errors().shard(1, 0).skip(0)) == [0, 2, 3]
    assert list(failing.ignore_errors(deterministic=True).ignore_errors().shard(2, 1)) == [2]
    windows = ap.from_iterable([0, 5, 1]).time_window(2, time=int).ignore_errors(ap.LateError)
    assert [window.elements for window in windows.shard(2, 1)] == [[5]]


@each_splitter
@pytest.mark.parametrize(
    "expand", [ap.Dataset.flat_map, lambda outer, fn: outer.interleave(fn, 2, concurrency=2)]
)
@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (ap.range(9).map(make_failing(4)).ignore_errors(), "deterministic=True if"),
        (ap.merge(ap.range(4), ap.range(4, 8)), "as they arrive"),
        (ap.range(9).batch(2, max_wait=1).unbatch(), "max_wait"),
    ],
)
def test_nondeterministic_inner_dataset_is_a_fatal_error(divide, expand, inner, message):
    nested = ap.range(1).flat_map(lambda _: inner)
    *_, part = divide(expand(ap.range(2), lambda _: nested))
    with pytest.raises(ValueError, match=message):
        list(part.ignore_errors())


def test_deterministic_is_not_part_of_the_checkpoint_identity():
    source = ap.range(4).map(make_failing(2))
    with source.ignore_errors().iterator() as iterator:
        next(iterator)
        checkpoint = iterator.checkpoint()
    assert list(source.ignore_errors(deterministic=True).iterator(checkpoint)) == [1, 3]


def test_skip_rejects_an_inner_shuffle_only_in_its_own_later_epochs():
    rows = ap.range(1).flat_map(lambda _: ap.range(6).shuffle(seed=0))
    assert len(list(rows.repeat(2).skip(2))) == 10
    with pytest.raises(ValueError, match="reshuffle=False"):
        list(rows.skip(2).repeat(2))


def test_skip_accepts_later_epochs_that_keep_positions():
    augmented = ap.range(8).random_map(lambda value, generator: value, seed=0).batch(2)
    assert len(list(augmented.skip(1).repeat(2))) == 6
    cached = ap.range(8).shuffle(seed=0).batch(2).skip(1).cache()
    assert len(list(cached.repeat(2))) == 6


def test_version_1_graph_with_ignore_errors_before_shard_loads():
    parse_errors = ap.from_iterable("1x34").map(int).ignore_errors(deterministic=True)
    graph = parse_errors.prefetch(1).shard(2, 0).ignore_errors().to_graph()
    del graph["nodes"][2]["arguments"]["deterministic"]
    with pytest.raises(ap.GraphError, match="deterministic=True"):
        ap.from_graph(graph, [int])
    dataset = ap.from_graph({**graph, "version": 1}, [int])
    assert list(dataset) == [1, 4]
    assert repr(dataset).count("deterministic=True") == 1


NONDETERMINISTIC_INPUTS = {
    "merge": ap.merge(ap.range(6)),
    "unordered": ap.range(6).map(abs, concurrency=1, ordered=False),
    "max_wait": ap.range(6).batch(2, max_wait=60).unbatch(),
}
SELECTORS = {
    "skip": lambda dataset, **options: dataset.skip(2, **options),
    "shard": lambda dataset, **options: dataset.shard(2, 1, **options),
    "split": lambda dataset, **options: dataset.split([0.5, 0.5], seed=0, **options)[0],
}


def convert_to_version_1(dataset):
    graph = dataset.to_graph()
    for node in graph["nodes"]:
        node["arguments"].pop("allow_overlap", None)
    return {**graph, "version": 1}


@pytest.mark.parametrize("select", SELECTORS.values(), ids=SELECTORS)
@pytest.mark.parametrize("source", NONDETERMINISTIC_INPUTS.values(), ids=NONDETERMINISTIC_INPUTS)
def test_allow_overlap_accepts_nondeterministic_order(select, source):
    expected = list(select(ap.range(6).unique()))
    with pytest.raises(ValueError, match="allow_overlap=True"):
        select(source)
    dataset = select(source, allow_overlap=True)
    assert list(dataset) == expected
    assert list(ap.from_graph(convert_to_version_1(dataset), [abs])) == expected
    assert list(select(ap.range(1).flat_map(lambda _: source), allow_overlap=True)) == expected


@pytest.mark.parametrize("select", SELECTORS.values(), ids=SELECTORS)
def test_allow_overlap_is_not_part_of_the_checkpoint_identity(select):
    source = ap.range(9).unique()
    with select(source).iterator() as iterator:
        next(iterator)
        checkpoint = iterator.checkpoint()
        assert list(select(source, allow_overlap=True).iterator(checkpoint)) == list(iterator)


@pytest.mark.parametrize("source", [ap.range(6).shuffle(seed=0), ap.mix([ap.range(6)], seed=0)])
def test_version_1_graph_with_repeated_skip_loads(source):
    graph = convert_to_version_1(source.skip(2, allow_overlap=True).repeat(2))
    assert len(list(ap.from_graph(graph))) == 8
    with pytest.raises(ap.GraphError, match="leak"):
        ap.from_graph({**graph, "version": 2})
