"""Expansion of paths, globs and URLs to files, and the base plan of file sources."""

import functools
import glob
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from aiopipe.checkpoint.migrations import encode_file_identity_as_version_1, hash_repr
from aiopipe.core.plan import Plan
from aiopipe.core.runtime import Runtime
from aiopipe.core.validators import argument
from aiopipe.errors import CheckpointError
from aiopipe.files.braces import expand_braces
from aiopipe.files.connections import get_version
from aiopipe.files.file import File, LocalFile, MissingFile
from aiopipe.files.glob_errors import find_glob_errors
from aiopipe.files.integrity.fingerprint import InputFiles
from aiopipe.files.integrity.manifest import create_manifest
from aiopipe.files.parallel_map import map_files
from aiopipe.files.remote import RemoteFile, Storage
from aiopipe.files.urls import is_http, is_remote, redact_url, to_local_path

type Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_WILDCARD = re.compile(r"[*?[]")


class Secret:
    """A wrapper that keeps an argument out of labels, graphs and checkpoints."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


def _check_paths(name: str, value: Any) -> tuple[str | Secret, ...]:
    if isinstance(value, io.IOBase):
        raise TypeError(f"{name} must be a path, got an open file; pass its name")
    if isinstance(value, Iterator):  # Such as `Path.glob`, whose order differs from run to run.
        raise TypeError(f"{name} must have a fixed order, got an iterator; pass sorted(...) of it")
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", None) == 1
    paths = list(value) if is_list else [value]
    if not paths:
        raise ValueError(f"{name} must name at least one file, got none")
    return tuple(path if isinstance(path, Secret) else _check_path(name, path) for path in paths)


def _check_path(name: str, value: Any) -> str | Secret:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str):
        hint = "; for a dataset of paths, use its flat_map" if hasattr(value, "flat_map") else ""
        raise TypeError(
            f"{name} must be a path, a glob, a URL or a list of them, "
            f"got a value of type {type(value).__name__}{hint}"
        )
    if not path:
        raise ValueError(f"{name} must not be empty, got ''")
    return str(path) if redact_url(path) == path else Secret(str(path))


def check_directory(name: str, value: Any) -> str:
    """Validate the path of a local directory, and return it as an absolute one."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str):
        raise TypeError(f"{name} must be a path, got a value of type {type(value).__name__}")
    if not path or is_remote(path):
        raise ValueError(f"{name} must be a local directory, got {redact_url(path)!r:.100}")
    return os.path.abspath(os.path.expanduser(to_local_path(path)))


def _check_storage_options(name: str, value: Any) -> Secret | None:
    if value is None or isinstance(value, Secret):
        return value
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, got a value of type {type(value).__name__}")
    return Secret(dict(value))


class FilePlan(Plan):
    """A source with `paths`. A checkpoint identifies its files by content, not by `paths`."""

    paths: Any = argument(_check_paths, tuning=True)
    storage_options: Any = argument(_check_storage_options, default=None, tuning=True)

    def get_cache_identity(self) -> dict[str, Any]:
        # A signed URL is not a `str`, and differs between runs.
        names = [os.path.basename(path) for path in self.paths if isinstance(path, str)]
        return {"the digest of its paths": hash_repr(names)}

    def get_pattern(self, index: int) -> str:
        """Return the path, glob or URL that `paths[index]` denotes, with its secrets."""
        path = self.paths[index]
        return path.value if isinstance(path, Secret) else path  # type: ignore[no-any-return]

    def includes_file(self, index: int, path: str) -> bool:
        """Return whether to read `path`, which the pattern at `index` matches."""
        return True

    def accepts_missing_files(self) -> bool:
        """Return whether a literal path that does not exist is listed as a `MissingFile`."""
        return False

    def check_matches(self, matches: list[FileMatch], storage: Storage) -> None:
        """Raise if the matches of one pattern must not be read. It may block."""

    def create_storage(self) -> Storage:
        return Storage(self.storage_options.value if self.storage_options else {})

    def get_version_1_identity(self) -> list[Any]:
        """Return the manifest of the files in the form that a version 1 cache stored. It blocks."""
        identity = create_manifest(
            [match.file for match in find_files(self, self.create_storage())]
        )
        return encode_file_identity_as_version_1(identity.encode())

    def replace_paths(self, paths: Sequence[str]) -> FilePlan:
        return type(self)(**self.get_arguments() | {"paths": paths})

    def register_files(
        self, runtime: Runtime, matches: list[FileMatch], input_files: InputFiles
    ) -> None:
        """Receive the files of this plan once they are found and verified."""

    def restore_input_files(
        self, runtime: Runtime, prefix: str, encoded: Any
    ) -> Callable[[], None]:
        """Restore the record of a stage that had been closed, and return what verifies it."""
        input_files = InputFiles.decode(encoded, prefix)
        runtime.input_files[self] = input_files

        def verify() -> None:
            try:
                matches = find_verified_files(self, self.create_storage(), input_files, prefix)
            except CheckpointError as error:
                if isinstance(error.__cause__, FileNotFoundError):
                    return  # The stage has finished, so its files may be deleted.
                raise
            self.register_files(runtime, matches, input_files)

        return verify

    def _format_arguments(self, *, with_inputs: bool) -> Iterator[str]:
        count_suffix = f" and {len(self.paths) - 1} more" if len(self.paths) > 1 else ""
        yield f"{redact_url(self.get_pattern(0))!r}{count_suffix}"
        yield from list(super()._format_arguments(with_inputs=with_inputs))[1:]


class FileMatch(NamedTuple):
    file: File
    pattern: int
    """The index in `paths` of the pattern that matched the file."""
    part: str | None
    """Its path relative to the literal directory of a glob, or `None` for a literal path."""
    member: tuple[int, str] | None = None
    """If the pattern has braces, the index and text of the member that matched."""


def find_files(plan: FilePlan, storage: Storage) -> list[FileMatch]:
    """Return the matches of each pattern in sorted order, with the patterns in the given order."""
    matches: list[FileMatch] = []
    for index in range(len(plan.paths)):
        # The literal argument: a subclass may turn it into a glob.
        path = FilePlan.get_pattern(plan, index)
        if "{" in path and (members := expand_braces(path)) != [path]:
            matches += _find_braced(plan, index, members, storage)
        else:
            matches += _find_or_mark_missing(plan, index, storage)
    if plan.accepts_missing_files():
        files = map_files(_replace_if_missing, [match.file for match in matches])
        return [match._replace(file=file) for match, file in zip(matches, files, strict=True)]
    return matches


def _find_or_mark_missing(plan: FilePlan, index: int, storage: Storage) -> list[FileMatch]:
    try:
        return _find_pattern(plan, index, storage)
    except FileNotFoundError:
        path = to_local_path(plan.get_pattern(index))
        if not plan.accepts_missing_files() or is_remote(path) or _WILDCARD.search(path):
            raise
        return [FileMatch(MissingFile(path, os.path.abspath(path)), index, None)]


def _replace_if_missing(file: File) -> File:
    try:
        file.load_metadata()
    except FileNotFoundError:
        return MissingFile(str(file), file.get_location())
    return file


def find_verified_files(
    plan: FilePlan, storage: Storage, input_files: InputFiles, prefix: str
) -> list[FileMatch]:
    """Return `find_files(plan, storage)`. Raise `CheckpointError` unless `input_files` matches."""
    summary = f"the checkpoint does not match {prefix}"
    try:
        matches = find_files(plan, storage)
        problem = input_files.find_difference([match.file for match in matches])
    except FileNotFoundError as error:
        raise CheckpointError(f"{summary}: {error}") from error
    if problem:
        raise CheckpointError(f"{summary}: {problem}")
    return matches


def _find_braced(
    plan: FilePlan, index: int, members: Sequence[str], storage: Storage
) -> list[FileMatch]:
    """Return the matches of all `members`, unless the braces are part of a file's name."""
    member_plan = plan.replace_paths(members)
    # A web server may answer any URL, so there the literal name is tried second.
    has_members = is_http(members[0]) and _find_existing(member_plan, 0, storage)
    if not has_members and (literal_matches := _find_existing(plan, index, storage)):
        return literal_matches
    return [
        match._replace(pattern=index, member=(member_index, member))
        for member_index, member in enumerate(members)
        for match in _find_or_mark_missing(member_plan, member_index, storage)
    ]


def _find_existing(plan: FilePlan, index: int, storage: Storage) -> list[FileMatch]:
    """Return the matches of one pattern, or none if that is not the name of a file."""
    try:
        matches = _find_pattern(plan, index, storage)
        matches[0].file.load_metadata()
    except ConnectionError:
        raise
    except OSError:  # Besides "not found": 403 from S3, or a name that is too long or invalid.
        return []
    return matches


def _find_pattern(plan: FilePlan, index: int, storage: Storage) -> list[FileMatch]:
    pattern = plan.get_pattern(index)
    is_included = functools.partial(plan.includes_file, index)
    if is_remote(pattern):
        found = _find_remote(pattern, storage)
    else:
        found = _find_local(pattern, is_included)
    included = [FileMatch(file, index, part) for file, part in found if is_included(str(file))]
    if not included:
        raise FileNotFoundError(f"no file matches {redact_url(pattern)!r}")
    plan.check_matches(included, storage)
    return included


def resolve_match_path(pattern: str, part: str | None) -> str:
    """Return the path or URL of a match. It performs no I/O, so `pattern` may be a moved copy."""
    if not is_remote(pattern):
        pattern = to_local_path(pattern)
        return pattern if part is None else _get_literal_directory(pattern) + part
    if part is None:
        return pattern
    chained_urls = pattern.split("::")  # As in zip://*.csv::s3://bucket/all.zip.
    url_index = next(
        index for index, chained_url in enumerate(chained_urls) if "://" in chained_url
    )
    chained_urls[url_index] = _get_literal_directory(chained_urls[url_index]) + part
    return "::".join(chained_urls)


def _get_literal_directory(pattern: str) -> str:
    """Return the prefix of a glob up to the last separator before its first wildcard."""
    literal_prefix = _WILDCARD.split(pattern, maxsplit=1)[0]
    return literal_prefix[: max(literal_prefix.rfind("/"), literal_prefix.rfind(os.sep)) + 1]


def _find_local(pattern: str, is_included: Callable[[str], bool]) -> list[tuple[File, str | None]]:
    path = to_local_path(pattern)
    if not _WILDCARD.search(path) or os.path.exists(path):
        return [(LocalFile(path), None)]
    directory_prefix = _get_literal_directory(path)
    for directory, error in find_glob_errors(directory_prefix, path[len(directory_prefix) :]):
        if is_included(directory):
            raise error
    relative_paths = glob.glob(
        path[len(directory_prefix) :], root_dir=directory_prefix or None, recursive=True
    )
    relative_paths = sorted(set(relative_paths), key=lambda part: part.replace(os.sep, "/"))
    return [
        (LocalFile(directory_prefix + part), part)
        for part in relative_paths
        if not os.path.isdir(directory_prefix + part)
    ]


def _find_remote(url: str, storage: Storage) -> list[tuple[File, str | None]]:
    literal_match: list[tuple[File, str | None]] = [(RemoteFile(url, storage), None)]
    if not ("*" in url and "?" not in url if is_http(url) else _WILDCARD.search(redact_url(url))):
        return literal_match

    def search_glob() -> list[tuple[File, str | None]]:
        file_system, path = storage.resolve_url(url)
        file_system.invalidate_cache()
        if "*" not in path and file_system.isfile(path):
            return literal_match
        directory_prefix = _get_literal_directory(path)
        # As in a local glob, only an explicit dot matches a hidden file.
        includes_hidden = "/." in "/" + path[len(directory_prefix) :]
        info_by_path = {
            name[len(directory_prefix) :]: details
            for name, details in file_system.glob(path, detail=True).items()
            if details["type"] != "directory" and not name.endswith("/")
        }
        return [
            (
                RemoteFile(
                    resolve_match_path(url, part), storage, info.get("size"), get_version(info)
                ),
                part,
            )
            for part, info in sorted(info_by_path.items())
            if includes_hidden or "/." not in "/" + part
        ]

    return storage.call_with_retries(url, search_glob)
