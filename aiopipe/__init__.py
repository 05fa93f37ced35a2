"""tf.data's model for asyncio: streams that you run with `async for`, save, and resume exactly."""

__lazy_modules__ = [
    "aiopipe.core.background_worker",
    "aiopipe.execution.graceful_stop",
    "aiopipe.execution.rate_limit",
    "aiopipe.execution.retry",
    "aiopipe.iteration.commit_callback",
    "aiopipe.jobs.dead_letter",
    "aiopipe.jobs.sink",
    "aiopipe.operators.cache.call_cache",
]

import importlib
import typing

from aiopipe.constructors import (
    choose,
    count,
    from_arrays,
    from_dataframe,
    from_graph,
    from_iterable,
    from_queue,
    join_asof,
    merge,
    mix,
    range,
    unfold,
    zip,
)
from aiopipe.core.background_worker import BackgroundWorker
from aiopipe.core.cardinality import INFINITE, UNKNOWN
from aiopipe.core.introspection import stateful
from aiopipe.dataset import Dataset, Window
from aiopipe.elements.registry import register
from aiopipe.elements.size import allocated_bytes
from aiopipe.elements.spec import DatasetSpec, Spec
from aiopipe.elements.stacking import stack
from aiopipe.errors import (
    CheckpointError,
    EndOfStream,
    ExternalStateError,
    GraphError,
    LateError,
    SavedError,
    SpecError,
    StopJob,
)
from aiopipe.execution.graceful_stop import run
from aiopipe.execution.rate_limit import RateLimit
from aiopipe.execution.retry import Retry
from aiopipe.iteration.commit_callback import Commit
from aiopipe.iteration.iterator import DatasetIterator
from aiopipe.jobs.dead_letter import DeadLetter
from aiopipe.jobs.sink import Sink
from aiopipe.operators.batch.pad import pad
from aiopipe.operators.batch.time_window import TimeWindow
from aiopipe.operators.cache.call_cache import CallCache

if typing.TYPE_CHECKING:
    from aiopipe.readers import (
        list_files,
        read_csv,
        read_jsonl,
        read_lines,
        read_parquet,
        read_tar,
        read_tfrecord,
    )
else:

    def __getattr__(name):
        """Import the readers on first use, to reduce the import time of the package."""
        if name not in __all__:
            raise AttributeError(f"module 'aiopipe' has no attribute {name!r}")
        return getattr(importlib.import_module("aiopipe.readers"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "INFINITE",
    "UNKNOWN",
    "BackgroundWorker",
    "CallCache",
    "CheckpointError",
    "Commit",
    "Dataset",
    "DatasetIterator",
    "DatasetSpec",
    "DeadLetter",
    "EndOfStream",
    "ExternalStateError",
    "GraphError",
    "LateError",
    "RateLimit",
    "Retry",
    "SavedError",
    "Sink",
    "Spec",
    "SpecError",
    "StopJob",
    "TimeWindow",
    "Window",
    "allocated_bytes",
    "choose",
    "count",
    "from_arrays",
    "from_dataframe",
    "from_graph",
    "from_iterable",
    "from_queue",
    "join_asof",
    "list_files",
    "merge",
    "mix",
    "pad",
    "range",
    "read_csv",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_tar",
    "read_tfrecord",
    "register",
    "run",
    "stack",
    "stateful",
    "unfold",
    "zip",
]
