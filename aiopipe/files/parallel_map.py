"""An ordered map over files, which overlaps the latency of requests to remote ones."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from aiopipe.files.file import File

MAX_CONCURRENT_CALLS = 32


def map_files[T](fn: Callable[[File], T], files: Sequence[File]) -> Iterator[T]:
    """Return `map(fn, files)`, computed on threads if a file is remote.

    Up to `MAX_CONCURRENT_CALLS` calls run ahead. Results and errors keep the order of `files`.
    """
    if len(files) > 1 and any(file.is_remote for file in files):
        return map_in_threads(fn, files)
    return map(fn, files)


def map_in_threads[A, T](fn: Callable[[A], T], items: Sequence[A]) -> Iterator[T]:
    """Return `map(fn, items)`, of which up to `MAX_CONCURRENT_CALLS` calls run ahead."""
    calls = (start_call(fn, item) for item in items)
    futures = deque(itertools.islice(calls, MAX_CONCURRENT_CALLS))
    while futures:
        result = futures.popleft().result()
        futures.extend(itertools.islice(calls, 1))
        yield result


def start_call[A, T](fn: Callable[[A], T], item: A) -> Future[T]:
    """Run `fn(item)` on a new thread."""
    future: Future[T] = Future()

    def run_call() -> None:
        try:
            future.set_result(fn(item))
        except BaseException as error:
            future.set_exception(error)

    # An executor joins its threads at exit, so an unresponsive server would block the exit.
    threading.Thread(target=run_call, name="aiopipe file read", daemon=True).start()
    return future
