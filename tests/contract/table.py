"""The type of a contract case, and the input datasets on which each case runs."""

import asyncio
import dataclasses
import functools
import importlib
import pkgutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import aiopipe as ap
from tests.support.helpers import make_async, make_failing

INPUT_LENGTH = 7
FAILING_ELEMENTS = (0, 3, 4)


@dataclasses.dataclass(frozen=True)
class OperatorCase:
    name: str
    """The public name that the case covers, followed by a description of the variant."""
    build: Callable
    """Builds the dataset under test from a dataset of 0..6, which a source ignores."""
    expected: list
    """The expected elements, with arrays and windows as lists."""
    ordered: bool = True
    """False if the order depends on arrival time."""
    incompatible: Callable | None = None
    """Like `build` with a different size or seed. It must reject the checkpoints of `build`."""
    retuned: Callable | None = None
    """Like `build` with different tuning options. It must accept the checkpoints of `build`."""
    reads_all: bool = True
    """Whether the operator reads its input to the end."""
    error_count: int | None = len(FAILING_ELEMENTS)
    """The number of errors raised when `FAILING_ELEMENTS` fail, or `None` if it is random."""
    min_output_count: int = 1
    """The minimum number of elements yielded while the input stalls before its last element."""
    source: bool = False

    def __str__(self):
        return self.name


def make_source_case(name, build, expected, **options):
    for key in ("incompatible", "retuned"):
        if key in options:
            options[key] = lambda _, variant=options[key]: variant()
    return OperatorCase(name, lambda _: build(), expected, source=True, **options)


@functools.cache
def _get_temporary_directory():
    return tempfile.TemporaryDirectory()


def create_data_file(name, content):
    """Return the path of a temporary file with `content`, for the cases of readers."""
    path = Path(_get_temporary_directory().name, name)
    if not path.exists():
        path.write_bytes(content)
    return path


def remove_data_files():
    _get_temporary_directory().cleanup()
    _get_temporary_directory.cache_clear()


async def generate_with_suspension():
    for x in range(INPUT_LENGTH):
        if x % 3 != 2:
            await asyncio.sleep(0)
        yield x


INPUT_FACTORIES = {
    "ready": lambda: ap.range(INPUT_LENGTH),
    "suspending": lambda: ap.from_iterable(generate_with_suspension, resume="replay"),
    "calling": lambda: ap.range(INPUT_LENGTH).map(make_async()),
    "failing": lambda: ap.range(INPUT_LENGTH).map(make_async(make_failing(*FAILING_ELEMENTS))),
    "prefetched": lambda: ap.range(INPUT_LENGTH).map(make_failing(*FAILING_ELEMENTS)).prefetch(2),
}


def get_all_cases():
    modules = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = [module.name for module in modules if module.name.startswith("cases_")]
    return [
        case for name in names for case in importlib.import_module(f"tests.contract.{name}").CASES
    ]
