"""The stored fingerprint of a list of files, which detects an edit and accepts a copy."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiopipe.elements.fingerprint import get_sample_indices
from aiopipe.errors import CheckpointError
from aiopipe.files.file import File
from aiopipe.files.integrity import checksums
from aiopipe.files.integrity.checksums import (
    CHECKSUM_MODULUS,
    CHUNK_SIZE,
    Chunk,
    FileChecksum,
    read_all_chunks,
    read_chunk,
)
from aiopipe.files.integrity.consumed_files import SAMPLE_COUNT, ConsumedFiles
from aiopipe.files.integrity.manifest import (
    FileManifest,
    create_manifest,
    decode_manifest,
    find_manifest_difference,
)
from aiopipe.files.parallel_map import map_files


class InputFiles(NamedTuple):
    """What a checkpoint stores about the files of one reader or `list_files`."""

    manifest: FileManifest
    """The names and sizes of all the files."""
    consumed: ConsumedFiles
    """The checksums of the bytes that were read from them."""

    @classmethod
    def create(cls, files: Sequence[File]) -> InputFiles:
        """Return the record of `files` before any is read. It blocks."""
        return cls(create_manifest(files), ConsumedFiles(len(files)))

    def find_difference(self, files: Sequence[File]) -> str | None:
        """Describe how `files` differ from the record, or return `None`. It blocks."""
        return find_manifest_difference(self.manifest, files) or self.consumed.find_difference(
            files
        )

    def encode(self) -> dict[str, Any]:
        return {"identity": self.manifest.encode(), "consumed": self.consumed.encode()}

    @classmethod
    def decode(cls, data: Any, prefix: str) -> InputFiles:
        """Invert `encode`. A record without checksums may have `None` as `consumed`.

        Raises:
            CheckpointError: If `data` is malformed. The message names `prefix`.
        """
        with contextlib.suppress(Exception):
            if manifest := decode_manifest(data["identity"]):
                if data["consumed"] is None:
                    return cls(manifest, ConsumedFiles(manifest.file_count))
                return cls(manifest, ConsumedFiles.decode(data["consumed"], manifest.file_count))
        raise CheckpointError(
            f"cannot restore {prefix}: saved field 'files' must be a manifest with checksums, "
            f"got {data!r:.100}"
        )


def compute_files_fingerprint(files: Sequence[File]) -> dict[str, Any]:
    """Return plain data of bounded size for `find_files_difference`. It blocks.

    It covers every name and size, the first `MAX_VERIFIED_BYTES` of content, and samples of the
    rest. It holds modification times, so the fingerprints of equal files need not be equal.
    """
    list(map_files(lambda file: file.load_metadata(), files))
    inputs = InputFiles.create(files)
    remaining_bytes = checksums.MAX_VERIFIED_BYTES
    whole_files: dict[File, int] = {}
    sampled_files: list[tuple[int, File]] = []
    for index, file in enumerate(files):
        if file.is_pipe:
            continue
        if (file.size or 0) <= remaining_bytes:
            remaining_bytes -= file.size or 0
            whole_files[file] = index
        else:
            sampled_files.append((index, file))
    results = map_files(_read_whole_file, list(whole_files))
    for index, (checksum, chunks) in zip(whole_files.values(), results, strict=True):
        inputs.consumed.add(index, checksum, chunks)
    positions = get_sample_indices(len(sampled_files), SAMPLE_COUNT)
    for index, file in (sampled_files[position] for position in positions):
        chunk_count = max(2, SAMPLE_COUNT // len(positions))
        inputs.consumed.add(index, *_read_samples(file, chunk_count))
    return inputs.encode()


def find_files_difference(fingerprint: dict[str, Any], files: Sequence[File]) -> str | None:
    """Describe how `files` differ from `fingerprint`, or return `None`. It blocks.

    Raises:
        CheckpointError: If `fingerprint` is malformed.
    """
    return InputFiles.decode(fingerprint, "the fingerprint of the files").find_difference(files)


def _read_whole_file(file: File) -> tuple[FileChecksum, list[Chunk]]:
    with file.open_raw() as raw:
        return _combine_chunks(file, list(read_all_chunks(raw)), is_whole=True)


def _read_samples(file: File, chunk_count: int) -> tuple[FileChecksum, list[Chunk]]:
    chunk_indices = get_sample_indices(-(-(file.size or 0) // CHUNK_SIZE), chunk_count)
    with file.open_raw() as raw:
        chunks = [read_chunk(raw, chunk_index) for chunk_index in chunk_indices]
    return _combine_chunks(file, chunks, is_whole=False)


def _combine_chunks(
    file: File, chunks: list[Chunk], *, is_whole: bool
) -> tuple[FileChecksum, list[Chunk]]:
    checksum = FileChecksum(
        size=file.size,
        version=file.version,
        chunk_mask=sum(1 << chunk.chunk_index for chunk in chunks),
        checksum=sum(chunk.digest for chunk in chunks) % CHECKSUM_MODULUS,
        end_offset=sum(chunk.length for chunk in chunks) if is_whole else file.size,
    )
    return checksum, chunks
