"""The change rules of file sources: bytes appended to a file, and files added after the last.

They work for every format and compression by reading a grown file twice from the saved position,
whole and truncated to its saved size. The records that were yielded must be equal in both.
"""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiopipe.core.change_rules import NO_EFFECT, ChangeRules, Effect, SavedOperator
from aiopipe.elements.checksum import compute_checksum
from aiopipe.elements.failure import Failure
from aiopipe.files.discovery import find_files
from aiopipe.files.file import File
from aiopipe.files.integrity.fingerprint import InputFiles
from aiopipe.files.integrity.manifest import create_manifest, find_manifest_difference
from aiopipe.files.integrity.truncated_file import TruncatedFile
from aiopipe.files.parallel_map import map_files

_RECORD_FIELDS = ("files", "closed_files")
_logger = logging.getLogger("aiopipe")


class _Growth(NamedTuple):
    files: Sequence[File]
    """The current files."""
    saved_files: Sequence[File]
    """The files of the checkpoint, with the content that they had."""
    grown_indices: list[int]


class _FileRules(ChangeRules):
    def adapt_state(self, operator: SavedOperator) -> Effect:
        fields = list(filter(operator.has_field, _RECORD_FIELDS))
        if not fields and not operator.has_field("position"):
            _logger.warning(
                "allow_changes cannot detect input that was appended to %s: the checkpoint has no "
                "record of its files at %s",
                operator.plan.get_label(),
                operator.prefix,
            )
        if not fields or not (encoded := operator.read_field(fields[0], {})):
            return NO_EFFECT
        record = InputFiles.decode(encoded, operator.prefix)
        growth = _find_growth(operator, record)
        if growth is None:
            return NO_EFFECT
        if not operator.has_field("position"):
            raise operator.create_error(
                "has appended input, but the checkpoint has no position in its files, as before "
                "parallel or a filled cache; read the appended input in a job of its own"
            )
        may_have_ended = self.adapt_position(operator, growth)
        extended_record = InputFiles(create_manifest(growth.files), record.consumed)
        for field in fields:
            operator.write_field(field, extended_record.encode())
        return Effect(is_extended=True, may_have_ended=may_have_ended)

    def adapt_position(self, operator: SavedOperator, growth: _Growth) -> bool:
        """Rewrite the position for `growth`, and return whether it may be at the saved end."""
        raise NotImplementedError


def _find_growth(operator: SavedOperator, record: InputFiles) -> _Growth | None:
    """Verify the saved part of the files, and extend the checksums in `record` to all of them.

    Returns `None` if nothing was appended. The restore then reports any other difference.
    """
    try:
        files = [match.file for match in find_files(operator.plan, operator.plan.create_storage())]
        saved_count = record.manifest.file_count
        if len(files) < saved_count:
            return None
        known_sizes = record.consumed.get_known_sizes() | record.manifest.get_known_sizes()
        list(map_files(lambda file: file.load_metadata(), [files[index] for index in known_sizes]))
    except FileNotFoundError:
        return None
    sizes = {index: size for index, size in known_sizes.items() if (files[index].size or 0) > size}
    if not sizes and len(files) == saved_count:
        return None
    problem = find_manifest_difference(record.manifest, _truncate_files(files[:saved_count], sizes))
    # A file that grew while it was open was read beyond its size in the manifest.
    read_sizes = record.consumed.get_known_sizes()
    sizes = {index: max(size, read_sizes.get(index, 0)) for index, size in sizes.items()}
    saved_files = _truncate_files(files[:saved_count], sizes)
    if not problem:
        for index in sizes:
            record.consumed.reopen_file(index, saved_files[index], files[index].size)
        record.consumed.extend(len(files))
        problem = record.consumed.find_difference(files)
    if problem:
        raise operator.create_error(f"has input that was edited, and not only appended: {problem}")
    return _Growth(files, saved_files, sorted(sizes))


def _truncate_files(files: Sequence[File], sizes: dict[int, int]) -> list[File]:
    return [
        TruncatedFile(file, sizes[index]) if index in sizes else file
        for index, file in enumerate(files)
    ]


class _ListingRules(_FileRules):
    def adapt_position(self, operator: SavedOperator, growth: _Growth) -> bool:
        position: int = operator.require_field("position", 0)
        if growth.grown_indices and growth.grown_indices[0] < position:
            file = growth.files[growth.grown_indices[0]]
            raise operator.create_error(f"has already yielded {file}, which has grown")
        return position >= len(growth.saved_files)


class _ReaderRules(_FileRules):
    def adapt_position(self, operator: SavedOperator, growth: _Growth) -> bool:
        plan = operator.plan
        saved_files = growth.saved_files
        file_index = operator.require_field("file", 0)
        position = operator.require_field("position")
        yielded_count = operator.require_field("taken", 0)
        if file_index >= len(saved_files):
            if not growth.grown_indices:
                return True
            file_index = len(saved_files) - 1
            position, yielded_count = _find_end(plan, saved_files[-1])
            operator.write_field("file", file_index)
            operator.write_field("position", position)
            operator.write_field("taken", yielded_count)
        if growth.grown_indices and growth.grown_indices[0] < file_index:
            file = growth.files[growth.grown_indices[0]]
            raise operator.create_error(
                f"has read past {file}, so the rows appended to it would be lost; put them in a "
                "new file after the last"
            )
        saved_record, has_more = _read_record(
            plan, saved_files[file_index], position, yielded_count
        )
        if file_index in growth.grown_indices:
            file = growth.files[file_index]
            if saved_record != _read_record(plan, file, position, yielded_count)[0]:
                raise operator.create_error(
                    f"has yielded the last record of {file}, and the appended bytes continue that "
                    "record; insert a line ending before them"
                )
        return not has_more and not any(
            _read_record(plan, file, plan.initial_position, 0)[1]
            for file in saved_files[file_index + 1 :]
        )


def _read_record(plan: Any, file: File, position: Any, count: int) -> tuple[object, bool]:
    """Return a digest of the `count`-th record after `position`, and whether the file has more."""
    digest: object = None
    # A reader cannot have passed a fatal error, which the restored reader raises again.
    with contextlib.suppress(ValueError, EOFError), plan.open_file(file) as stream:
        for block in plan.read_blocks(stream, file, position):
            if 0 < count <= len(block.records):
                records = block.records[count - 1 : count]
                (record,) = block.parse(records) if block.parse else records
                digest = str(record.error) if type(record) is Failure else compute_checksum(record)
            count -= len(block.records)
            if count < 0:
                break
        else:
            return digest, False
    return digest, True


def _find_end(plan: Any, file: File) -> tuple[Any, int]:
    """Return the position of the file's last block, and the number of its records."""
    end = (plan.initial_position, 0)
    with plan.open_file(file) as stream:
        for block in plan.read_blocks(stream, file, plan.initial_position):
            if len(block.records):
                end = (block.position, len(block.records))
    return end


READER_RULES: ChangeRules = _ReaderRules()
LISTING_RULES: ChangeRules = _ListingRules(
    changeable_keys=("number of paths",), is_named_in_values=True
)
