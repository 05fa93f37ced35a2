"""A manifest of bounded size that identifies a list of files, independent of their directory."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiopipe.elements.fingerprint import get_sample_indices
from aiopipe.files.file import File, FileSample
from aiopipe.files.parallel_map import map_files

_MAX_GROUP_COUNT = 32
_LOCAL_SAMPLE_COUNT = 32
_REMOTE_SAMPLE_COUNT = 8


class FileGroup(NamedTuple):
    """Consecutive files. A list of up to `_MAX_GROUP_COUNT` files has one group for each."""

    first_name: str
    first_size: int | None
    last_name: str
    last_size: int | None
    digest: str | None
    """The digest of all the names and sizes, or `None` if the group size is one."""

    def __str__(self) -> str:
        first = _format_file(self.first_name, self.first_size)
        if self.digest is None:
            return first
        return f"{first} to {_format_file(self.last_name, self.last_size)}, digest {self.digest}"


class FileManifest(NamedTuple):
    file_count: int
    has_sizes: bool
    """Whether the groups include sizes. A long list of URLs would need a request for each."""
    groups: list[FileGroup]
    """All the names and sizes, grouped so that an error can locate a difference."""
    samples: dict[int, FileSample]

    def get_known_sizes(self) -> dict[int, int]:
        """Return the sizes that are stored individually, by file index. The last file has one."""
        group_size = get_group_size(self.file_count)
        sizes = {index: sample.size for index, sample in self.samples.items()}
        for start, group in zip(range(0, self.file_count, group_size), self.groups, strict=False):
            if self.has_sizes:
                sizes[start] = group.first_size
                sizes[min(start + group_size, self.file_count) - 1] = group.last_size
        return {index: size for index, size in sizes.items() if size is not None}

    def encode(self) -> list[Any]:
        samples = [[index, *sample] for index, sample in self.samples.items()]
        return [self.file_count, self.has_sizes, list(map(list, self.groups)), samples]


def decode_manifest(encoded: Any) -> FileManifest | None:
    """Invert `FileManifest.encode`. Return `None` if `encoded` is malformed."""
    match encoded:
        case [int(file_count), bool(has_sizes), list(groups), list(samples)] if all(
            map(_is_group, groups)
        ) and all(_is_sample(row, file_count) for row in samples):
            samples_by_index = {row[0]: FileSample(*row[1:]) for row in samples}
            return FileManifest(
                file_count, has_sizes, [FileGroup(*row) for row in groups], samples_by_index
            )
    return None


def _is_group(row: Any) -> bool:
    match row:
        case [str(), int() | None, str(), int() | None, str() | None]:
            return True
    return False


def _is_sample(row: Any, file_count: int) -> bool:
    match row:
        case [int(index), str(), int() | None, str() | None, str() | None, str() | None]:
            return 0 <= index < file_count
    return False


def create_manifest(files: Sequence[File]) -> FileManifest:
    sample_count = (
        _REMOTE_SAMPLE_COUNT if any(file.is_remote for file in files) else _LOCAL_SAMPLE_COUNT
    )
    indices = list(get_sample_indices(len(files), sample_count))
    sampled_files = [files[index] for index in indices]
    samples = dict(zip(indices, map_files(File.get_sample, sampled_files), strict=True))
    has_sizes = all(file.size is not None for file in files)
    return FileManifest(len(files), has_sizes, _create_groups(files, has_sizes), samples)


def find_manifest_difference(manifest: FileManifest, files: Sequence[File]) -> str | None:
    """Describe how `files` differ from `manifest`, or return `None`. It blocks.

    The samples in `manifest` take the versions of matching files, so a copy is read only once.
    """
    if len(files) != manifest.file_count:
        summary = f"it was made with {manifest.file_count} files, and there are now {len(files)}"
        if max(len(files), manifest.file_count) > _MAX_GROUP_COUNT:
            return summary
        has_sizes = manifest.has_sizes and all(file.size is not None for file in files)
        groups = _create_groups(files, has_sizes)
        return f"{summary}: {_find_group_difference(manifest.groups, groups)}"
    if manifest.has_sizes:
        list(map_files(lambda file: file.load_metadata(), [f for f in files if f.size is None]))
    if difference := _find_group_difference(
        manifest.groups, _create_groups(files, manifest.has_sizes)
    ):
        return difference
    expected = {files[index]: sample for index, sample in manifest.samples.items()}

    def sample_if_modified(file: File) -> FileSample:
        sample = expected[file]
        return sample if file.has_metadata(sample.size, sample.version) else file.get_sample()

    actual = list(map_files(sample_if_modified, list(expected)))
    for (index, recorded), current in zip(list(manifest.samples.items()), actual, strict=True):
        if not current.matches_sample(recorded):
            return f"it had {recorded} where there is now {current}"
        manifest.samples[index] = recorded._replace(version=current.version)
    return None


def get_group_size(file_count: int) -> int:
    return max(1, -(-file_count // _MAX_GROUP_COUNT))


def _create_groups(files: Sequence[File], has_sizes: bool) -> list[FileGroup]:
    entries = [(file.name, file.size if has_sizes else None) for file in files]
    group_size = get_group_size(len(files))
    if group_size == 1:
        return [FileGroup(*entry, *entry, None) for entry in entries]
    batches = (entries[start : start + group_size] for start in range(0, len(entries), group_size))
    return [FileGroup(*batch[0], *batch[-1], _compute_digest(batch)) for batch in batches]


def _compute_digest(entries: list[tuple[str, int | None]]) -> str:
    # The digest is stored, so its input must not follow changes to `_format_file`.
    texts = [name if size is None else f"{name} ({size} bytes)" for name, size in entries]
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:12]


def _format_file(name: str, size: int | None) -> str:
    return name if size is None else f"{name} ({size} bytes)"


def _find_group_difference(
    recorded_groups: list[FileGroup], current_groups: list[FileGroup]
) -> str | None:
    for recorded, current in itertools.zip_longest(recorded_groups, current_groups):
        # The digest covers the first and last file, which a group keeps only for messages.
        if recorded != current and not (
            recorded and current and recorded.digest and recorded.digest == current.digest
        ):
            return f"it had {recorded or 'no file'} where there is now {current or 'no file'}"
    return None
