"""The transformations: a plan and a stage for each."""

import os

MODULES = frozenset(
    f"{__name__}.{family.name}.{file_name.removesuffix('.py')}"
    for family in os.scandir(__path__[0])
    if family.is_dir() and not family.name.startswith("_")
    for file_name in os.listdir(family)
    if file_name.endswith(".py") and not file_name.startswith("_")
)
