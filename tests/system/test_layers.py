"""Tests of the import layering and of the exported names."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import aiopipe as ap
from tests.compatibility.test_stored_names import get_concrete_plan_classes

PACKAGE = Path(ap.__file__).parent
LAYERS = [
    "errors",
    "elements",
    "checkpoint",
    "indexing",
    "core",
    "execution",
    "planning",
    "integrations",
    "sources",
    "operators",
    "files",
    "formats",
    "serialization",
    "inspection",
    "iteration",
    "parallel",
    "jobs",
    "dataset",
    "constructors",
    "readers",
]


def get_layer_index(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def iter_runtime_imports(node):
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    for child in ast.iter_child_nodes(node):
        yield from iter_runtime_imports(child)


@pytest.mark.parametrize(
    "path", sorted(p.relative_to(PACKAGE) for p in PACKAGE.rglob("*.py")), ids=str
)
def test_module_imports_no_higher_layer(path):
    layer = get_layer_index(path.parts[0].removesuffix(".py"))
    imports = iter_runtime_imports(ast.parse((PACKAGE / path).read_text(encoding="utf-8")))
    package_imports = [name for name in imports if name.startswith("aiopipe.")]
    assert [name for name in package_imports if get_layer_index(name.split(".")[1]) > layer] == []


def iter_tested_class_names(tree):
    """Yield each name in `isinstance(value, ...)` and in `type(value) is ...`."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Call(func=ast.Name("isinstance"), args=[_, classes])
                | ast.Compare(left=ast.Call(func=ast.Name("type")), comparators=[classes])
            ):
                yield from (name.id for name in ast.walk(classes) if isinstance(name, ast.Name))


def test_modules_do_not_test_for_operators_of_other_modules():
    operator_classes = {cls.__name__: cls for cls in get_concrete_plan_classes()}
    tested_operators = set()
    for path in PACKAGE.rglob("*.py"):
        module_name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        for name in iter_tested_class_names(ast.parse(path.read_text(encoding="utf-8"))):
            if name in operator_classes and operator_classes[name].__module__ != module_name:
                tested_operators.add((module_name, name))
    assert tested_operators == {
        ("aiopipe.jobs.sink_stage", "IgnoreErrors"),  # Replaces it with its own subclass.
        ("aiopipe.planning.partition_reseeding", "Partition"),  # The planner inserted it.
    }


def test_public_names_match_all():
    members = inspect.getmembers(ap, lambda member: not inspect.ismodule(member))
    public = {name for name, member in members if name[0] != "_" and member is getattr(ap, name)}
    assert public == set(ap.__all__)


def test_import_loads_no_optional_dependency():
    optional = "torch dask distributed pyarrow fsspec loky tqdm google.protobuf msgspec pandas"
    optional += " aiopipe.readers aiopipe.jobs.job sqlalchemy"
    optional += " aiopipe.operators.cache.memory aiopipe.parallel.plan aiopipe.planning.reshard"
    code = f"import sys, aiopipe; print([m for m in {optional.split()} if m in sys.modules])"
    child = subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, capture_output=True)
    assert child.stdout.strip() == b"[]", child.stderr


@pytest.mark.slow
def test_restore_finds_a_removed_operator_that_was_never_imported():
    with ap.range(5).prefetch(2).throttle(1e9).iterator() as iterator:
        next(iterator)
        checkpoint = iterator.checkpoint()
    code = "import sys, aiopipe as ap; print(list(ap.range(5).iterator(sys.stdin.buffer.read())))"
    child = subprocess.run(
        [sys.executable, "-c", code], cwd=PACKAGE.parent, input=checkpoint, capture_output=True
    )
    assert child.stdout.strip() == b"[1, 2, 3, 4]", child.stderr


@pytest.mark.slow
def test_plan_lookup_imports_every_operator():
    code = (
        "from aiopipe.core.plan_classes import iter_plan_classes;"
        "print(*(cls.graph_name for cls in iter_plan_classes()))"
    )
    child = subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, capture_output=True)
    # `aiopipe.dask` is imported explicitly, and a writer creates its plan when it runs.
    expected = {cls.graph_name for cls in get_concrete_plan_classes()} - {"Distribute", "Write"}
    assert expected - set(child.stdout.decode().split()) == set(), child.stderr
