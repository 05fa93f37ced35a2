"""The lookup of plan classes by stored name, which requires their modules to be loaded."""

import functools
import importlib
from collections.abc import Iterator

from aiopipe.core.plan import Plan
from aiopipe.elements.records import iter_subclasses

_OTHER_PLAN_MODULES = (
    "aiopipe.files.cache_inputs",
    "aiopipe.formats.dataframe",
    "aiopipe.parallel.plan",
    "aiopipe.readers",
    "aiopipe.sources.queue",
    "aiopipe.sources.unfold",
)


def iter_plan_classes() -> Iterator[type[Plan]]:
    """Yield all built-in plan classes and the loaded custom ones, each before its subclasses."""
    _import_plan_modules()
    return iter_subclasses(Plan)


@functools.cache
def _import_plan_modules() -> None:
    # `import aiopipe` loads few operators, but stored data can name any of them.
    for module in (*importlib.import_module("aiopipe.operators").MODULES, *_OTHER_PLAN_MODULES):
        importlib.import_module(module)
