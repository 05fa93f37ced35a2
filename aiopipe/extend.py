"""The public API for custom sources and operators. See docs/extending.md."""

from aiopipe.core import validators as checks
from aiopipe.core.background_reader import BackgroundReader
from aiopipe.core.blocking_reader import Feed
from aiopipe.core.bounded_buffer import BoundedBuffer
from aiopipe.core.call import Call
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Order, Partitioning, Properties, Randomness
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument
from aiopipe.core.worker_stage import WorkerStage
from aiopipe.elements.failure import Failure

__all__ = [
    "PENDING",
    "BackgroundReader",
    "BoundedBuffer",
    "Call",
    "Failure",
    "Feed",
    "Order",
    "Partitioning",
    "Plan",
    "Properties",
    "Randomness",
    "Stage",
    "WorkerStage",
    "argument",
    "checks",
    "saved",
]
