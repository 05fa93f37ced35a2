"""The header of a disk cache, and its comparison with the current pipeline. Both block."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

from aiopipe.checkpoint.migrations import hash_version_1_data
from aiopipe.core.plan import Plan, walk_plan
from aiopipe.core.stage import Stage
from aiopipe.operators.cache.signature import (
    ROOT_PREFIX,
    Fingerprints,
    describe_pipeline,
    find_fingerprint_difference,
    find_pipeline_difference,
)
from aiopipe.sources.protocols import InMemorySource

type Header = dict[str, Any]
"""The `pipeline`, its `version`, a list of `fingerprints`, and its `files` and `inner_files`."""


class FileRecorder(ABC):
    """A listener in `Runtime.file_listeners` that records what inner datasets open in a fill."""

    @abstractmethod
    def __call__(self, stage: Any, files: Any) -> None:
        """Record the `files` that `stage` has found."""

    @abstractmethod
    def add_cache_inputs(self, stage: Stage, header: Header) -> None:
        """Record the inputs of an upstream cache, whose readers do not run while it is read."""


class FileVerifier(Protocol):
    """The operations of a disk cache on file sources. The `files` layer implements it."""

    def fingerprint_files(self, source: Plan) -> dict[str, Any]:
        """Return the fingerprint of each file source of `source`, by prefix."""

    def find_difference(self, header: Header, source: Plan) -> str | None:
        """Describe how the files differ from `files` and `inner_files` of `header`."""

    def record_input_files(self, header: Header, stage: Stage) -> None:
        """Add the `files` of `header` to the checkpoints of `stage`, whose readers do not run."""

    def hash_version_1_files(self, plan: Plan) -> str | None:
        """Return the version 1 digest of `plan`, if it is a file source whose files exist."""

    def create_recorder(self, stage: Stage, records: list[bytes]) -> FileRecorder:
        """Return a recorder that appends the `inner_files` of the cache `stage` to `records`."""


def create_header(
    source: Plan, version: str | None, fingerprints: Fingerprints, verifier: FileVerifier
) -> Header:
    return {
        "pipeline": describe_pipeline(source, version),
        "version": version,
        "fingerprints": [fingerprints],
        "files": verifier.fingerprint_files(source),
        "inner_files": [],
    }


def find_header_difference(
    header: Header,
    source: Plan,
    version: str | None,
    fingerprints: Fingerprints,
    verifier: FileVerifier,
) -> str | None:
    """Describe how the pipeline differs from the one that wrote `header`, or return `None`."""
    if header["version"] != version:
        return f"was filled with version={header['version']!r}, and is read with {version=}"
    pipeline = describe_pipeline(source, version)
    if difference := find_pipeline_difference(header["pipeline"], pipeline):
        return difference
    if "sample_digests" in header:
        return _find_sample_difference(header["sample_digests"], source, verifier)
    difference = find_fingerprint_difference(header["fingerprints"], fingerprints)
    return difference or verifier.find_difference(header, source)


def _find_sample_difference(
    digests: dict[str, str], source: Plan, verifier: FileVerifier
) -> str | None:
    """Compare the inputs of a migrated cache, which stored only digests of samples."""
    digest: str | None
    for prefix, plan in walk_plan(source, ROOT_PREFIX):
        if isinstance(plan, InMemorySource):
            data = plan.get_data()
            digest = hash_version_1_data(data, is_arrays=plan.get_properties().holds_arrays)
        else:
            digest = verifier.hash_version_1_files(plan)
        if digest is not None and digests.get(prefix, digest) != digest:
            return f"does not match {prefix}: it was filled from other data"
    return None
