"""Every name that aiopipe writes into checkpoints and graphs, compared with a snapshot.

A name that changes or disappears makes stored data unreadable, and needs a migration. To add the
names of new operators and fields to the snapshot:

    python -m tests.compatibility.test_stored_names
"""

import asyncio
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import msgpack

import aiopipe as ap
from aiopipe.core.plan import Plan
from aiopipe.core.stage import Stage
from aiopipe.testing import outcomes
from tests.checkpoint.test_checkpoints import VALUES
from tests.compatibility.test_stored_pipelines import BUFFERED, PARTITIONED, make_partition
from tests.contract.table import INPUT_FACTORIES, get_all_cases, remove_data_files
from tests.support.helpers import run_pending_tasks

SNAPSHOT_PATH = Path(__file__).parents[1] / "data" / "stored_names.json"
MODULES_WITH_EXTRAS = (
    "aiopipe.torch",
    "aiopipe.training.transformers",
)


def get_builtin_subclasses(base):
    for module in pkgutil.walk_packages(ap.__path__, "aiopipe."):
        if not module.name.startswith(MODULES_WITH_EXTRAS):
            importlib.import_module(module.name)
    subclasses = list(base.__subclasses__())
    for subclass in subclasses:
        subclasses.extend(subclass.__subclasses__())
    # The subclasses that `type(...)` creates at run time have no source, and declare nothing.
    return [
        subclass
        for subclass in subclasses
        if subclass.__module__.startswith("aiopipe.") and "__firstlineno__" in vars(subclass)
    ]


def get_concrete_plan_classes():
    return [cls for cls in get_builtin_subclasses(Plan) if "graph_name" in inspect.getsource(cls)]


def iter_checkpoint_names(checkpoint):
    contents = msgpack.unpackb(checkpoint)
    yield from (f"blob {key}" for key in contents)
    for entry in contents["pipeline"]:
        stage_name = entry["stage"].rpartition("::")[2]
        yield from (f"identity {stage_name}:{key}" for key in entry["identity"])
    for key in contents["state"]:
        yield "state " + re.sub(r"\[\d+]", "[]", key.rpartition("::")[2])
    yield from (f"class {name}" for name in re.findall(r"'(aiopipe\.[\w.]+)'", repr(contents)))


async def collect_names():
    names = set()
    for cls in get_concrete_plan_classes():
        names.add(f"plan {cls.graph_name}: name={cls.name} method={cls.method}")
        names.update(f"argument {cls.graph_name}:{key}" for key in cls.stored_keys.values())
    datasets = [case.build(INPUT_FACTORIES["prefetched"]()) for case in get_all_cases()]
    datasets += [build() for build in BUFFERED.values()]
    datasets += [make_partition(name, 1) for name in PARTITIONED]
    for dataset in datasets:
        async with dataset.iterator() as iterator:
            await outcomes(iterator, 2)
            await run_pending_tasks()
            names.update(iter_checkpoint_names(iterator.checkpoint()))
    remove_data_files()
    iterator = ap.range(1).iterator()
    iterator.user_state["values"] = list(VALUES)
    names.update(iter_checkpoint_names(iterator.checkpoint()))
    return sorted(names)


async def test_stored_names_match_snapshot():
    assert await collect_names() == json.loads(SNAPSHOT_PATH.read_text())


def test_builtin_plans_declare_literal_names():
    undeclared = set(get_builtin_subclasses(Plan)) - set(get_concrete_plan_classes())
    assert [cls for cls in undeclared if not cls.__subclasses__()] == []


def test_builtin_saved_fields_declare_literal_keys():
    sources = [inspect.getsource(cls) for cls in get_builtin_subclasses(Stage)]
    declarations = re.findall(r"= saved\(.*", "\n".join(sources))
    assert declarations
    assert [line for line in declarations if 'key="' not in line] == []


if __name__ == "__main__":
    SNAPSHOT_PATH.write_text(json.dumps(asyncio.run(collect_names()), indent=0) + "\n")
