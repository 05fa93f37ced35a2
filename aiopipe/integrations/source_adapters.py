"""Adapters for Hugging Face, PyTorch, torchdata, Grain and pydantic sources.

This module imports none of these libraries. Each function ignores sources of other types.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from aiopipe.elements.fingerprint import get_sample_indices

_SAMPLE_ROW_COUNT = 256
_MAX_BATCH_ROW_COUNT = 256
_MAX_BATCH_BYTES = 1 << 20

is_partitioned_worker = threading.Event()
"""Set in a `DataLoader` worker that runs one of several partitions of a pipeline.

It is process-wide, as `get_worker_info` is. A setting on the iterator would not reach a second
pipeline that the partition iterates inside a generator, whose source would be sharded twice.
"""


class DoubleShardingError(ValueError):
    """A source would shard itself in a worker that already reads only one partition."""


def _is_instance(source: Any, module: str, name: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def _get_hugging_face_stream(source: Any) -> Any:
    """Return the `IterableDataset` that `source` is, or that it wraps as a data loader."""
    candidates = source, getattr(source, "dataset", None)
    return next(
        (
            candidate
            for candidate in candidates
            if _is_instance(candidate, "datasets", "IterableDataset")
        ),
        None,
    )


def _describe_hugging_face_steps(source: Any) -> list[dict[str, Any]]:
    """Return the name and settings of each step of a Hugging Face stream."""
    stream = _get_hugging_face_stream(source)
    steps = [] if stream is None else [stream._ex_iterable]
    descriptions = []
    for step in steps:
        settings = {name: value for name, value in vars(step).items() if name[0] != "_"}
        inputs = settings.pop("ex_iterable", None), *settings.pop("ex_iterables", ())
        steps += [candidate for candidate in inputs if candidate is not None]
        descriptions.append({**settings, "step": type(step).__name__})
    return descriptions


def _iter_dicts(state: Any) -> Iterator[dict[Any, Any]]:
    if isinstance(state, dict):
        yield state
        for part in state.values():
            yield from _iter_dicts(part)


def get_state_limitation(source: Any, state: Any = None) -> str | None:
    """Return why a restore from the source's own state would lose elements, or `None`."""
    steps = _describe_hugging_face_steps(source)
    if any(step["step"] == "BufferShuffledExamplesIterable" for step in steps):
        return (
            "Hugging Face leaves the rows in its shuffle buffer out of its state; "
            "shuffle with aiopipe instead"
        )
    has_workers = bool(getattr(source, "num_workers", 0))
    if steps and has_workers:
        # A worker's copy reports no loaded state until it is read, and a persistent worker retains
        # it.
        return (
            "after a restore, a loader's workers lose their position in a Hugging Face dataset; "
            "pass the dataset itself"
        )
    if any(map(_resumes_by_skipping, _iter_dicts(state))):
        return (
            "torchdata miscounts after a restore if its iterable dataset has no state; "
            "give the dataset state_dict and load_state_dict"
        )
    return None


def _resumes_by_skipping(state: dict[Any, Any]) -> bool:
    """Return whether `state` is that of a `StatefulDataLoader` that resumes by skipping batches."""
    fetcher = state.get("fetcher_state")
    is_stateless = isinstance(fetcher, dict) and fetcher.get("dataset_iter_state") is None
    return is_stateless and state.get("dataset_state") is None


@contextlib.contextmanager
def limit_state_to_one_epoch(source: Any, state: Any) -> Iterator[None]:
    """Make a `state` that is loaded in this context yield only the remainder of its epoch."""
    with contextlib.ExitStack() as exit_stack:
        stream = _get_hugging_face_stream(source)
        if stream is not None:
            # Some releases ignore a state of another epoch.
            for part in _iter_dicts(state):
                if "examples_iterable" in part and "epoch" in part:
                    stream.set_epoch(part["epoch"])
        if _is_instance(source, "torchdata.nodes", "Loader") and source.restart_on_stop_iteration:
            # Otherwise an empty remainder would start a new epoch.
            source.restart_on_stop_iteration = False
            exit_stack.callback(setattr, source, "restart_on_stop_iteration", True)
        yield


def check_not_self_sharding(source: Any) -> None:
    """Raise `DoubleShardingError` if `source` may yield only this worker's shard."""
    if is_partitioned_worker.is_set() and _is_instance(
        source, "torch.utils.data", "IterableDataset"
    ):
        raise DoubleShardingError(
            f"cannot split the pipeline among workers: this {type(source).__name__} may split "
            "itself among them too, as those of Hugging Face and WebDataset do, and elements would "
            "be lost; pass num_workers=1 or 0. If it is your own and never looks at "
            "get_worker_info, give a function that returns iter(source)"
        )


def has_skipped_indices(items: Any) -> bool:
    """Return whether `items` is a Grain dataset with `None` at indices that iteration skips."""
    if not _is_instance(items, "grain._src.python.dataset.dataset", "MapDataset"):
        return False
    drops_elements = type(items).__name__ in ("FilterMapDataset", "FlatMapMapDataset")
    return drops_elements or any(map(has_skipped_indices, items.parents))


def is_data_frame(items: Any) -> bool:
    """Return whether `items` is a data frame: `len` counts rows, but iteration yields columns."""
    return hasattr(type(items), "columns") and hasattr(type(items), "__arrow_c_stream__")


def get_subset_indices(items: Any) -> Any:
    """Return the row indices into the parent dataset, if `items` is a subset or a permutation."""
    if _is_instance(items, "torch.utils.data", "Subset"):
        return items.indices
    if _is_instance(items, "datasets", "Dataset") and items._indices is not None:
        return items._indices.column(0).to_numpy()
    return None


def _is_media_field(field: Any) -> bool:
    """Return whether a Hugging Face column holds images, audio or video, which are decoded."""
    return "path: string" in str(field.type)


class HuggingFaceRowCache:
    """Reads the rows of a Hugging Face `Dataset` in batches, since each read has a high cost."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._rows: dict[int, Any] = {}
        row_bytes = dataset.data.nbytes // max(1, dataset.data.num_rows)
        self.max_count = max(1, min(_MAX_BATCH_ROW_COUNT, _MAX_BATCH_BYTES // max(1, row_bytes)))
        """The maximum number of indices for `load_rows`."""

    @staticmethod
    def supports_source(items: Any) -> bool:
        """A subclass, a transform or a decoder would run for rows that were not requested."""
        return (
            type(items) is getattr(sys.modules.get("datasets"), "Dataset", None)
            and items.format["type"] is None
            and not any(map(_is_media_field, items.data.schema))
        )

    def load_rows(self, indices: list[int]) -> None:
        """Cache the rows at `indices`, and discard the others."""
        self._rows = {index: self._rows[index] for index in indices if index in self._rows}
        missing_indices = [index for index in indices if index not in self._rows]
        if len(missing_indices) > 1:
            with contextlib.suppress(Exception):  # `__getitem__` raises it for the row that fails.
                span = range(missing_indices[0], missing_indices[0] + len(missing_indices))
                is_consecutive = missing_indices == list(span)  # A range is much faster to read.
                rows = self._dataset.__getitems__(span if is_consecutive else missing_indices)
                self._rows.update(zip(missing_indices, rows, strict=True))

    def __getitem__(self, index: int) -> Any:
        return self._rows.pop(index) if index in self._rows else self._dataset[index]


def sample_hugging_face_rows(items: Any) -> Any:
    """Return evenly spaced rows of a Hugging Face `Dataset`, without running its transform."""
    if not _is_instance(items, "datasets", "Dataset"):
        return None
    # Image, audio and video columns hold paths in a cache directory, which may move.
    names = [field.name for field in items.data.schema if not _is_media_field(field)]
    indices = list(get_sample_indices(len(items), _SAMPLE_ROW_COUNT))
    return items.with_format("arrow", columns=names)[indices].select(names).to_pydict()


def is_pydantic_model(source: Any) -> bool:
    """Return whether `source` is a pydantic model, which iterates over its (name, value) pairs."""
    owner = getattr(getattr(type(source), "__iter__", None), "__module__", None)
    modules = ("pydantic.main", "pydantic.root_model", "pydantic.v1.main")
    return owner in modules and not hasattr(source, "__aiter__")
