"""Verification of the input files of a disk cache. All operations block."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import msgpack

from aiopipe.checkpoint import migrations
from aiopipe.core.plan import Plan, walk_plan
from aiopipe.core.stage import Stage
from aiopipe.files.discovery import FilePlan, find_files
from aiopipe.files.file import File
from aiopipe.files.integrity.fingerprint import (
    InputFiles,
    compute_files_fingerprint,
    find_files_difference,
)
from aiopipe.files.listing import ListFiles
from aiopipe.files.urls import is_remote, redact_url
from aiopipe.operators.cache.disk import DiskCachePlan
from aiopipe.operators.cache.header import FileRecorder, FileVerifier, Header
from aiopipe.operators.cache.signature import ROOT_PREFIX

_logger = logging.getLogger("aiopipe")


class DiskCache(DiskCachePlan):
    name = graph_name = "DiskCache"
    method = "cache"

    def create_file_verifier(self) -> FileVerifier:
        return _FilePlanVerifier()


class _FilePlanVerifier:
    def fingerprint_files(self, source: Plan) -> dict[str, Any]:
        return {prefix: _fingerprint_files(plan) for prefix, plan in _find_file_plans(source)}

    def find_difference(self, header: Header, source: Plan) -> str | None:
        for prefix, plan in _find_file_plans(source):
            if difference := _compare_files(header["files"][prefix], plan):
                return f"does not match {prefix}: it was filled from other files: {difference}"
        for record in header["inner_files"]:
            patterns, needs_credentials, fingerprint = msgpack.unpackb(record, strict_map_key=False)
            if needs_credentials:
                if header["version"] is None:
                    return (
                        f"was filled from {patterns[0]}, which an inner dataset opened with "
                        "credentials that the cache does not store, so it cannot be compared "
                        "(list such files with list_files, or declare their version with version=)"
                    )
            elif difference := _compare_files(fingerprint, ListFiles(patterns)):
                return f"was filled from other files than {patterns[0]} has now: {difference}"
        return None

    def record_input_files(self, header: Header, stage: Stage) -> None:
        for prefix, plan in _find_file_plans(stage.plan.input):
            if fingerprint := header.get("files", {}).get(prefix):
                input_files = InputFiles.decode(fingerprint | {"consumed": None}, prefix)
                stage.context.runtime.input_files.setdefault(plan, input_files)

    def hash_version_1_files(self, plan: Plan) -> str | None:
        if isinstance(plan, FilePlan):
            with contextlib.suppress(OSError):
                return migrations.hash_repr(plan.get_version_1_identity())
        return None

    def create_recorder(self, stage: Stage, records: list[bytes]) -> FileRecorder:
        return _InnerFileRecorder(stage, records)


class _InnerFileRecorder(FileRecorder):
    """Fingerprints the files that inner datasets upstream of `cache_stage` open."""

    def __init__(self, cache_stage: Stage, records: list[bytes]) -> None:
        self._cache_stage = cache_stage
        self._records = records
        self._outer_plans = [plan for _, plan in _find_file_plans(cache_stage.plan.input)]
        self._covered_paths: set[str] | None = None

    def __call__(self, stage: Any, files: Sequence[File]) -> None:
        if self._is_upstream(stage):
            self._record_files(stage.plan)

    def _record_files(self, plan: FilePlan) -> None:
        if plan in self._outer_plans:
            return
        patterns = [plan.get_pattern(index) for index in range(len(plan.paths))]
        public_patterns = [redact_url(pattern) for pattern in patterns]
        covered_paths = self._load_covered_paths()
        if covered_paths.issuperset(public_patterns):
            return
        has_options = plan.storage_options is not None and any(map(is_remote, patterns))
        needs_credentials = has_options or public_patterns != patterns
        fingerprint = None if needs_credentials else _fingerprint_files(ListFiles(patterns))
        self._records.append(msgpack.packb([public_patterns, needs_credentials, fingerprint]))
        covered_paths.update(public_patterns)

    def add_cache_inputs(self, stage: Stage, header: Header) -> None:
        if self._is_upstream(stage):
            self._records.extend(header["inner_files"])
            for _, plan in _find_file_plans(stage.plan.input):
                self._record_files(plan)

    def _is_upstream(self, stage: Stage) -> bool:
        return any(other is stage for other in self._cache_stage.walk())

    def _load_covered_paths(self) -> set[str]:
        """Return the paths covered by outer plans, as in `list_files(...).flat_map(read_lines)`."""
        if self._covered_paths is None:
            files = [file for plan in self._outer_plans for file in _find_files(plan) or ()]
            self._covered_paths = set(map(str, files))
        return self._covered_paths


def _find_file_plans(source: Plan) -> Iterator[tuple[str, FilePlan]]:
    for prefix, plan in walk_plan(source, ROOT_PREFIX):
        if isinstance(plan, FilePlan):
            yield prefix, plan


def _find_files(plan: FilePlan) -> list[File] | None:
    try:
        return [match.file for match in find_files(plan, plan.create_storage())]
    except FileNotFoundError:
        return None


def _fingerprint_files(plan: FilePlan) -> Any:
    """Return `None` if a file is missing. The reader reports that, if the pipeline reaches it."""
    try:
        return compute_files_fingerprint(
            [match.file for match in find_files(plan, plan.create_storage())]
        )
    except FileNotFoundError:
        return None


def _compare_files(fingerprint: Any, plan: FilePlan) -> str | None:
    """Describe how the files differ. A cache may outlive its inputs, but not only some of them."""
    try:
        files = [match.file for match in find_files(plan, plan.create_storage())]
        if fingerprint is None:
            return None if _fingerprint_files(plan) is None else "a file was missing then"
        return find_files_difference(fingerprint, files)
    except FileNotFoundError as error:
        patterns = map(plan.get_pattern, range(len(plan.paths)))
        plans = (ListFiles(pattern, plan.storage_options) for pattern in patterns)
        if fingerprint is not None and any(map(_fingerprint_files, plans)):
            return str(error)
    except ConnectionError as error:
        _logger.warning(
            "%s is unreachable, so its cache is read unverified: %s", plan.get_label(), error
        )
    return None
