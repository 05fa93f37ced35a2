"""Import of optional dependencies."""

import importlib
from typing import Any


def import_optional(module: str, extra: str, needed_by: str) -> Any:
    """Import `module`, or raise an `ImportError` that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{needed_by} needs {module}, which comes with aiopipe's '{extra}' extra: "
            f"in a clone of aiopipe, run `pip install '.[{extra}]'`"
        ) from error
