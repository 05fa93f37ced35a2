"""Helper functions shared by the test suite."""

import asyncio
import inspect
import types
import zlib

import msgpack

import aiopipe as ap
from aiopipe.testing import outcomes

SIMULATED_CPU_TIME = types.SimpleNamespace(seconds=0.0)
"""A test on virtual time adds to `seconds` to simulate computation."""


def get_dataset_factory_names():
    """Return the names of the public functions and methods that return a dataset."""
    members = dict(inspect.getmembers(ap.Dataset)) | {n: getattr(ap, n) for n in ap.__all__}
    return {
        name
        for name, member in members.items()
        if name[0] != "_"
        and inspect.isfunction(member)
        and "Dataset[" in str(member.__annotations__.get("return"))
    }


def make_failing(*failing_elements, error=ValueError):
    """Return an identity function that raises `error` for `failing_elements`."""

    def fn(x):
        if x in failing_elements:
            raise error(f"bad {x}")
        return x

    return fn


def make_async(fn=lambda x: x):
    """Wrap `fn` in an async function that suspends once."""

    async def call(*args):
        await asyncio.sleep(0)
        return fn(*args)

    return call


async def collect_outcomes(ds, checkpoint=None, **options):
    """Return all elements, with a `Raised` for each error."""
    async with ds.iterator(checkpoint, **options) as iterator:
        return await outcomes(iterator)


async def save_checkpoint_after(ds, count):
    async with ds.iterator() as iterator:
        await outcomes(iterator, count)
        return iterator.checkpoint()


def pack_with_checksum(data):
    """Encode `data` as a checkpoint blob with a valid checksum."""
    data.pop("checksum", None)
    body = msgpack.packb({**data, "checksum": bytes(4)})[:-4]
    return body + zlib.crc32(body).to_bytes(4, "big")


async def run_pending_tasks(iteration_count=20):
    """Yield to the event loop repeatedly, without advancing virtual time."""
    for _ in range(iteration_count):
        await asyncio.sleep(0)


def to_lists(value):
    """Convert arrays and windows to lists recursively, so that `==` can compare them."""
    if isinstance(value, dict):
        return {key: to_lists(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(to_lists, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list) or type(value).__name__ == "Window":
        return list(map(to_lists, value))
    return value
