"""The WebDataset reader, which groups the members of a tar archive into samples."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from aiopipe.elements.failure import Failure
from aiopipe.files.binary_io import skip_bytes
from aiopipe.files.file import File
from aiopipe.files.index.plan import IndexableReader
from aiopipe.files.reader import BLOCK_SIZE, RecordBlock, SequentialReader, make_position_formatter
from aiopipe.formats.tar.members import TarMember, TarParser

# A top-level `__name__` is metadata. A hidden file, such as macOS's `._a.jpg`, has no key.
_SAMPLE_FILE = re.compile(r"(?!__[^/]*__(?:$|/))((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_END_OF_ARCHIVE = bytes(1024)


class ReadTar(IndexableReader, SequentialReader):
    name = graph_name = "ReadTar"
    initial_position = (0, 0)
    """The offset of a sample's first header, and the number of preceding samples."""

    def read_blocks(self, stream: BinaryIO, file: File, position: Any) -> Iterator[RecordBlock]:
        start, sample_count = position
        skip_bytes(stream, start)
        samples: list[Any] = []
        failure = None
        try:
            for offset, end, sample in self._iter_samples(TarParser(stream, start), str(file)):
                start = start if samples else offset
                samples.append(sample)
                if end - start >= (file.block_size or 2 * BLOCK_SIZE) or file.is_pipe:
                    yield RecordBlock(
                        (start, sample_count),
                        samples,
                        make_position_formatter("sample", sample_count),
                    )
                    sample_count = sample_count + len(samples)
                    samples = []
        except Exception as error:
            failure = Failure(error)
        yield RecordBlock(
            (start, sample_count), samples, make_position_formatter("sample", sample_count)
        )
        if failure:
            failure.throw()

    def has_byte_ranges(self, stream: BinaryIO, file: File) -> bool:
        return isinstance(stream, io.BufferedReader)

    def split_range(self, data: bytes, file: File) -> Iterable[RecordBlock]:
        return self.read_blocks(io.BytesIO(data + _END_OF_ARCHIVE), file, self.initial_position)

    def _iter_samples(self, archive: TarParser, url: str) -> Iterator[tuple[int, int, Any]]:
        """Yield `(start, end, sample)`. A sample is complete at the next key or at the end."""
        key: str | None = None
        sample: dict[str, Any] = {}
        start = 0
        end = 0
        size = 0
        sample_error: ValueError | None = None
        for member in archive.iter_members():
            if not (match := _SAMPLE_FILE.fullmatch(member.name)):
                continue
            if match[1] != key:
                if key is not None:
                    yield start, member.offset, Failure(sample_error) if sample_error else sample
                key = match[1]
                start = member.offset
                size = 0
                sample_error = None
                sample = {"__key__": key, "__url__": url}
            suffix = match[2].lower()
            end = member.offset
            size += member.size + len(suffix)
            sample_error = sample_error or self._find_member_error(member, suffix in sample, size)
            if sample_error:
                continue
            sample[suffix] = archive.read_content(member.size)
        if key is not None:
            yield start, end, Failure(sample_error) if sample_error else sample

    def _find_member_error(
        self, member: TarMember, is_duplicate: bool, size: int
    ) -> ValueError | None:
        if member.unsupported_reason or is_duplicate:
            return ValueError(
                f"{member.name!r} {member.unsupported_reason or 'repeats a suffix of its key'}"
            )
        return self.create_size_error() if size > self.max_record_size else None
