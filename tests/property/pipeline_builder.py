"""Builds the system under test, with functions and sources that suspend, fail and mutate."""

import asyncio
import collections
import functools
import gzip
import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow

import aiopipe as ap
from tests.property import functions
from tests.property.functions import to_integer
from tests.support import binary_files


class SourceError(Exception):
    """An injected fatal error of a source."""


class PipelineBuilder:
    """Builds one pipeline repeatedly. Its files and caches are under `root`."""

    def __init__(self, code, root):
        self.code = compile(code, "<pipeline>", "eval")
        self.root = root
        self.is_one_shot = "from_queue" in code
        """Whether each built dataset can be iterated only once."""
        self.can_change = not any(name in code for name in ("get_directory", "parallel(", "tee("))
        """A disk cache, partitions and tee branches identify the operators that feed them."""
        self._build_count = 0
        self._remaining_read_count = None
        self._open_stream_count = 0
        self._directories = {}

    def __getstate__(self):
        """Hide the counters from a disk cache, which compares pickled state."""
        return {}

    @property
    def open_stream_count(self):
        return self._open_stream_count

    def fail_after(self, read_count):
        """Make the sources raise `SourceError` after `read_count` items; `None` disables it."""
        self._remaining_read_count = read_count

    def build(self):
        self._build_count += 1
        method_names = (
            "create_file",
            "create_files",
            "get_directory",
            "vary_by_build",
            "make_sync_source",
            "make_async_source",
            "make_async_generator",
            "make_seekable_source",
        )
        return eval(self.code, NAMESPACE | {name: getattr(self, name) for name in method_names})

    def vary_by_build(self, *choices):
        """Return a different one of `choices` in consecutive builds."""
        return choices[self._build_count % len(choices)]

    def get_directory(self, name):
        if name not in self._directories:
            self._directories[name] = tempfile.mkdtemp(dir=self.root)
        return self._directories[name]

    def create_file(self, kind, count, corrupt_index=None):
        return _create_file(self.root, kind, count, corrupt_index)

    def create_files(self, count):
        return [self.create_file("txt", n) for n in range(1, count + 1)]

    def _count_read(self):
        if self._remaining_read_count == 0:
            raise SourceError
        if self._remaining_read_count:
            self._remaining_read_count -= 1

    def make_sync_source(self, open_items):
        def generate_items(*arguments):
            for item in open_items(*arguments):
                self._count_read()
                yield item

        return generate_items

    def make_async_source(self, open_items, max_yield_count):
        return self.make_async_generator(self.make_sync_source(open_items), max_yield_count)

    def make_async_generator(self, open_items, max_yield_count):
        """Return an async generator function that suspends, without injecting errors."""

        async def generate_items(*arguments):
            self._open_stream_count += 1
            try:
                for item in open_items(*arguments):
                    await yield_to_loop(to_integer(item) % (max_yield_count + 1))
                    yield item
            finally:
                self._open_stream_count -= 1

        return generate_items

    def make_seekable_source(self, open_items):
        return lambda: _SeekableSource(list(open_items()), self._count_read)


class _SeekableSource:
    def __init__(self, items, read):
        self.items = items
        self.on_read = read
        self.position = 0

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.position == len(self.items):
            raise StopAsyncIteration
        self.on_read()
        self.position += 1  # Advances before it suspends, so its state is invalid during a read.
        await yield_to_loop(self.position % 2)
        return self.items[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@functools.cache
def _create_file(root, kind, count, corrupt_index):
    numbers = range(count)

    def encode_lines(template):
        return b"".join(b"\xff\n" if n == corrupt_index else template % n for n in numbers)

    content = {
        "txt": lambda: encode_lines(b"%d\n"),
        "jsonl": lambda: encode_lines(b'{"n": %d}\n').replace(b"\xff", b"?"),
        "csv": lambda: b"n\n" + encode_lines(b"%d\n").replace(b"\xff", b"x"),
        "tfrecord": lambda: binary_files.make_tfrecord([b"%d" % n for n in numbers]),
        "tar": lambda: binary_files.make_tar([(f"{n}.txt", b"%d" % n) for n in numbers]),
        "parquet": lambda: binary_files.make_parquet({"n": np.arange(count)}, row_group_size=3),
    }[kind.partition(".")[0]]()
    if kind.endswith(".commented"):  # Compressed, but without a compression suffix.
        content = gzip.compress(b"# start\n" + content.replace(b"\n", b'\n# "\n'))
    path = Path(root, f"{count}-{corrupt_index}.{kind}")
    path.write_bytes(gzip.compress(content) if kind.endswith(".gz") else content)
    os.utime(path, (0, 0))  # `watch=True` waits for a file that was modified recently.
    return path


async def yield_to_loop(count):
    for _ in range(count):
        await asyncio.sleep(0)


def make_delayed(fn, max_yield_count):
    """Wrap `fn` with a delay that depends on the element, so that calls complete out of order."""

    async def call_after_delay(*arguments):
        await yield_to_loop(to_integer(arguments[0]) * 7 % (max_yield_count + 1))
        return fn(*arguments)

    return call_after_delay


def make_mutating(fn, max_yield_count):
    """Like `make_delayed`, but the wrapper mutates its argument before it suspends."""

    async def mutate_and_wait(element):
        result = fn(element)
        _mutate(element)
        await yield_to_loop(result % (max_yield_count + 1))
        return result

    return mutate_and_wait


def _mutate(value):
    if isinstance(value, np.ndarray):
        value += 1
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _mutate(item)
        if not isinstance(value, tuple):
            value.clear()


def make_flaky(fn):
    """Wrap `fn` so that its first call on each element fails."""
    calls = collections.defaultdict(itertools.count)

    def fail_once(element):
        if not next(calls[to_integer(element)]):
            raise ConnectionError
        return fn(element)

    return fail_once


def make_queue(items):
    queue = asyncio.Queue()
    for item in [*items, None]:
        queue.put_nowait(item)
    return queue


NAMESPACE = {
    **{name: getattr(functions, name) for name in functions.__all__},
    **{fn.__name__: fn for fn in (make_delayed, make_mutating, make_flaky, make_queue)},
    "ap": ap,
    "make_table": pyarrow.table,
}
