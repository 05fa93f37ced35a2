"""Per-key FIFO queues in front of a concurrent map's call queue, for `order_key`."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from aiopipe.elements.failure import Failure
from aiopipe.execution.work_item import WorkItem


class KeySequencer:
    """Keeps at most one item of each key in `call_queue` or in progress. It is thread-safe.

    A failed item holds its key until the consumer has received the error and reads on. A checkpoint
    saves a failed call as its argument, so a later call of that key must not have started.
    """

    def __init__(self, get_key: Callable[[Any], Hashable], call_queue: deque[WorkItem]) -> None:
        self._get_key = get_key
        self._call_queue = call_queue
        self._active_keys: dict[WorkItem, Hashable] = {}
        self._waiting_items: dict[Hashable, deque[WorkItem]] = {}
        self._failed_items: dict[WorkItem, None] = {}
        self._lock = threading.Lock()

    def submit_item(self, item: WorkItem) -> None:
        """Queue the item's call after those of its key. An error of `get_key` propagates."""
        key = self._get_key(item.argument_snapshot)
        with self._lock:
            if key in self._waiting_items:
                self._waiting_items[key].append(item)
            else:
                self._waiting_items[key] = deque()
                self._activate_item(item, key)

    def complete_item(self, item: WorkItem) -> None:
        """Queue the next call of the key. The worker that completed `item` can take it."""
        with self._lock:
            if item not in self._active_keys:
                return
            if type(item.outcome) is Failure:
                self._failed_items[item] = None
            else:
                self._release_key(item)

    def has_delivered_failure(self) -> bool:
        """Return whether a key is held by an error that the consumer has taken."""
        with self._lock:
            return any(item.outcome is None for item in self._failed_items)

    def release_delivered_failures(self) -> bool:
        """Release the keys whose errors the consumer has taken, and return whether any was."""
        with self._lock:
            delivered_items = [item for item in self._failed_items if item.outcome is None]
            for item in delivered_items:
                del self._failed_items[item]
                self._release_key(item)
        return bool(delivered_items)

    def _activate_item(self, item: WorkItem, key: Hashable) -> None:
        self._active_keys[item] = key
        self._call_queue.append(item)

    def _release_key(self, item: WorkItem) -> None:
        key = self._active_keys.pop(item)
        if self._waiting_items[key]:
            self._activate_item(self._waiting_items[key].popleft(), key)
        else:
            del self._waiting_items[key]
