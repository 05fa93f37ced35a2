"""The in-memory cache."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import Plan, iter_plans
from aiopipe.core.properties import Partitioning, Properties
from aiopipe.core.runtime import Runtime
from aiopipe.core.stage import Stage, saved
from aiopipe.elements.copying import snapshot
from aiopipe.elements.isolation import deepcopy_or_share
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.operators.cache.base import CachePlan, CacheStageBase
from aiopipe.operators.cache.signature import hash_functions


class MemoryCacheEntry:
    """The state handle of a `Cache` plan. Its lists are never modified, and never pickled."""

    def __init__(self) -> None:
        self.signature = ""
        self.shared_elements: list[Any] | None = None
        self.input_files: dict[Plan, Any] = {}
        """The `Runtime.input_files` of the sources of `shared_elements`."""
        self.elements_by_runtime = weakref.WeakKeyDictionary[Runtime, list[Any]]()
        """An iterator reads the elements that it filled or restored in all of its passes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryCacheEntry, ()


class Cache(CachePlan):
    name = graph_name = "Cache"

    @functools.cached_property
    def entry(self) -> MemoryCacheEntry:
        return MemoryCacheEntry()

    def get_properties(self) -> Properties:
        return super().get_properties()._replace(partitioning=Partitioning.BY_INDEX)

    def stage(self) -> type[Stage]:
        return CacheStage


class CacheStage(CacheStageBase):
    plan: Cache
    elements: list[Any] = saved([], key="elements")
    has_failed: bool = saved(False, key="failed")
    """Whether this pass had an error, after which it only forwards its input."""

    def start(self) -> None:
        self.entry = self.plan.entry
        self.is_shareable = True
        """Whether the current functions computed `elements`. A restore accepts other functions."""
        if not self.restoring:
            return
        self.is_shareable = self.read_saved_field("signature", "") == self._get_signature()
        count = len(self.elements)
        if self.is_complete:
            self.check_restored_state(self.has_started, "begun", "True", self.has_started)
            is_valid = self.position <= count
            self.check_restored_state(is_valid, "position", f"at most {count}", self.position)
            self.entry.elements_by_runtime[self.context.runtime] = self.elements
        elif not self.has_failed:
            self.check_restored_state(self.position == count, "position", str(count), self.position)

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        state["signature"] = self._get_signature() if self.is_shareable else ""
        cached_elements = self._get_cached_elements()
        if not self.has_started and cached_elements is not None:
            state.update({"begun": True, "complete": True, "elements": cached_elements})
        return state

    def save(self, writer: StateWriter) -> None:
        # The stored elements are private copies, which are never mutated.
        writer.defer_buffer(self.prefix, "elements", self.get_state()["elements"])
        super().save(writer)

    def get_buffered_elements(self) -> list[Any]:
        return self.elements

    def poll(self) -> Iterator[Any]:
        if not self.has_started:
            self.has_started = True
            cached_elements = self._get_cached_elements()
            if cached_elements is not None:
                self._finish_fill(cached_elements)
        if self.has_failed:
            return self.input.poll()
        return self._read_cache() if self.is_complete else self._fill_cache()

    def _get_signature(self) -> str:
        """Compute it lazily, since that reads every object that the functions reference."""
        if not self.entry.signature:
            self.entry.signature = hash_functions(self.plan.input)
        return self.entry.signature

    def _get_cached_elements(self) -> list[Any] | None:
        return self.entry.elements_by_runtime.get(self.context.runtime, self.entry.shared_elements)

    def _fill_cache(self) -> Iterator[Any]:
        append = self.elements.append
        # `zip` and `take` stop at the last element, without polling for the end.
        element_count = self.plan.cardinality() if self.is_shareable else None
        try:
            for element in self.input.poll():
                if element is not PENDING:
                    if type(element) in SCALAR_TYPES:
                        append(element)
                    else:
                        append(snapshot(element, deepcopy_or_share))
                    self.position += 1
                    if self.position == element_count:
                        self._finish_fill(self.elements)
                        yield element
                        return
                yield element
        except Exception:
            self.elements = []
            self.has_failed = True
            raise
        self._finish_fill(self.elements)

    def _finish_fill(self, elements: list[Any]) -> None:
        self.elements = elements
        self.mark_complete()
        self._publish_elements()

    def _publish_elements(self) -> None:
        input_files = self.context.runtime.input_files
        self.entry.elements_by_runtime.setdefault(self.context.runtime, self.elements)
        if self.is_shareable and self.entry.shared_elements is None:
            self.entry.shared_elements = self.elements
            plans = filter(input_files.__contains__, iter_plans(self.plan.input))
            self.entry.input_files = {plan: input_files[plan] for plan in plans}
        elif self.elements is self.entry.shared_elements:  # The readers may not have run.
            for plan, record in self.entry.input_files.items():
                input_files.setdefault(plan, record)

    def _read_cache(self) -> Iterator[Any]:
        self._publish_elements()
        elements = self.elements
        while self.position < len(elements):
            size = yield from self.next_slice()
            for element in elements[self.position : self.position + size]:
                self.position += 1
                if type(element) in SCALAR_TYPES:
                    yield element
                else:
                    yield snapshot(element, deepcopy_or_share)
