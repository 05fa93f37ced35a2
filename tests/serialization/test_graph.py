import copy
import pickle
import subprocess
import sys

import msgpack
import numpy as np
import pytest

import aiopipe as ap
from tests.support.helpers import to_lists


def round_trip_graph(dataset, **options):
    return msgpack.unpackb(msgpack.packb(dataset.to_graph(**options)))


def test_graph_lists_operators_arguments_and_inputs():
    nodes = round_trip_graph(ap.range(5).filter(bool).batch(2, collate=list))["nodes"]
    assert [(node["operator"], node["arguments"]) for node in nodes[1:]] == [
        ("filter", {"input": {"input": 0}, "predicate": {"function": "bool", "stateful": False}}),
        ("batch", {"input": {"input": 1}, "size": {"value": 2}, "collate": {"builtin": "list"}}),
    ]


def test_functions_with_equal_names_get_distinct_keys():
    double = lambda x: 2 * x  # noqa: E731
    negate = lambda x: -x  # noqa: E731
    graph = round_trip_graph(ap.range(3).map(double).map(negate).map(double))
    assert graph["functions"] == ["<lambda>", "<lambda>#2"]
    assert list(ap.from_graph(graph, [double, negate])) == [0, -4, -8]
    with pytest.raises(ap.GraphError, match="functions must have '<lambda>#2'"):
        ap.from_graph(graph, [double])


def test_graph_includes_nested_datasets_and_windows():
    inner = [ap.range(-2, 0).map(abs), ap.Window([np.float32(1), (2,)])]
    graph = round_trip_graph(ap.from_iterable(inner).flat_map(copy.copy), strict=True)
    assert list(ap.from_graph(graph, [abs, copy.copy])) == [2, 1, 1, (2,)]


def test_unserializable_argument_becomes_placeholder_or_raises():
    items = [ap.range(2), object()]
    graph = round_trip_graph(ap.from_iterable(items))
    assert (graph["placeholders"], len(graph["nodes"])) == (
        {"from_iterable.items": "builtins.list"},
        1,
    )
    assert list(ap.from_graph(graph, placeholders={"from_iterable.items": items})) == items
    with pytest.raises(ap.GraphError, match=r"placeholders must have 'from_iterable.items'"):
        ap.from_graph(graph)
    with pytest.raises(ap.GraphError, match=r"the items of from_iterable.*builtins.object"):
        ap.from_iterable(items).to_graph(strict=True)


def test_graph_preserves_stateful_marker():
    with pytest.raises(ap.ExternalStateError):
        ap.from_graph(
            round_trip_graph(ap.range(1).map(ap.stateful(abs))), [abs]
        ).check_external_state()


def test_from_graph_imports_no_module_named_in_graph():
    graph = round_trip_graph(ap.range(1).map(abs))
    graph["nodes"][1]["arguments"]["fn"]["function"] = "this.d"
    with pytest.raises(ap.GraphError):
        ap.from_graph(graph)
    graph["nodes"][0]["plan"] = "this.Plan"
    with pytest.raises(ap.GraphError, match="import what defines it"):
        ap.from_graph(graph)
    assert "this" not in sys.modules


def test_from_graph_rejects_exponential_expansion():
    graph = round_trip_graph(ap.range(1).concatenate(ap.range(1)))
    for index in range(2, 60):
        arguments = {"input": {"input": index}, "others": {"inputs": [index]}}
        graph["nodes"].append({**graph["nodes"][2], "arguments": arguments})
    with pytest.raises(ap.GraphError, match="100,000 stages"):
        ap.from_graph(graph)


def test_checkpoint_explains_buffered_dataset_with_function():
    iterator = ap.range(3).map(lambda n: ap.range(n).map(abs)).window(2, 1, collate=len).iterator()
    next(iterator)
    with pytest.raises(ap.CheckpointError, match=r"range\(1\).map\(abs\).*flat_map"):
        iterator.checkpoint()


def test_memory_map_is_pickled_by_file_name(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(300_000).reshape(-1, 3))
    view = np.load(tmp_path / "rows.npy", mmap_mode="r")[::-2, 1:]
    pickled = pickle.dumps(ap.from_iterable(view).map(lambda row: row + 1).take(2))
    assert len(pickled) < view.nbytes / 4
    assert to_lists(list(pickle.loads(pickled))) == (view[:2] + 1).tolist()
    assert pickle.loads(pickle.dumps(ap.Window([1, 2]))) == ap.Window([1, 2])


def test_new_process_loads_reader_module_for_graph(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    graph = ap.read_lines(tmp_path / "a.txt").to_graph()
    code = f"import aiopipe; print(list(aiopipe.from_graph({graph!r})))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['one', 'two']\n"


def test_new_process_loads_operator_modules_for_saved_dataset(tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\none\n")
    iterator = ap.range(1).iterator()
    iterator.user_state["lines"] = ap.read_lines(tmp_path / "a.txt").unique()
    restored = f"aiopipe.range(1).iterator({iterator.checkpoint()!r})"
    code = f"import aiopipe; print(*{restored}.user_state['lines'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "one two\n"
