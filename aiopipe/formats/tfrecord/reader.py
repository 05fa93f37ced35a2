"""The TFRecord reader."""

import io
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

from aiopipe.core.validators import argument
from aiopipe.elements.failure import Failure
from aiopipe.elements.spec import Spec
from aiopipe.files.binary_io import skip_bytes
from aiopipe.files.compression import GZIP
from aiopipe.files.file import File
from aiopipe.files.index.plan import IndexableReader
from aiopipe.files.reader import RecordBlock, SequentialReader, make_position_formatter
from aiopipe.formats.tfrecord.example import check_feature_specs, get_example_class, parse_examples
from aiopipe.formats.tfrecord.framing import (
    HEADER_SIZE,
    get_crc32c_function,
    is_header,
    iter_record_chunks,
)


class ReadTfrecord(IndexableReader, SequentialReader):
    name = graph_name = "ReadTfrecord"

    example: bool | Mapping[str, Spec] = argument(check_feature_specs, default=False)

    initial_position = (0, 0)
    """The offset in the decompressed content, and the number of preceding records."""

    def validate_arguments(self) -> None:
        super().validate_arguments()
        get_crc32c_function()
        if self.example:
            get_example_class()

    def element_spec(self) -> Any:
        if isinstance(self.example, dict):
            return dict(self.example)
        return Spec() if self.example else Spec(bytes, ())

    def read_blocks(self, stream: BinaryIO, file: File, position: Any) -> Iterator[RecordBlock]:
        return self._parse_blocks(self._read_framed_blocks(stream, file, position))

    def scan_blocks(self, stream: BinaryIO, file: File) -> Iterator[RecordBlock]:
        return self._read_framed_blocks(stream, file, self.initial_position)

    def has_byte_ranges(self, stream: BinaryIO, file: File) -> bool:
        return isinstance(stream, io.BufferedReader) and is_header(
            stream.peek(HEADER_SIZE)[:HEADER_SIZE]
        )

    def split_range(self, data: bytes, file: File) -> Iterable[RecordBlock]:
        return self._parse_blocks(self._split_records(io.BytesIO(data), file, 0, 0))

    def _read_framed_blocks(
        self, stream: BinaryIO, file: File, position: Any
    ) -> Iterator[RecordBlock]:
        start, record_count = position
        with _open_content(stream) as content:
            skip_bytes(content, start)
            yield from self._split_records(content, file, start, record_count)

    def _split_records(
        self, content: BinaryIO, file: File, start: int, record_count: int
    ) -> Iterator[RecordBlock]:
        for offset, chunk in iter_record_chunks(
            content, start, self.max_record_size, eager=file.is_pipe, chunk_size=file.block_size
        ):
            records = chunk or [Failure(self.create_size_error())]
            yield RecordBlock(
                (offset, record_count), records, make_position_formatter("record", record_count)
            )
            record_count += len(records)

    def _parse_blocks(self, blocks: Iterator[RecordBlock]) -> Iterator[RecordBlock]:
        specs = self.example if isinstance(self.example, dict) else None
        for block in blocks:
            records = parse_examples(block.records[:], specs) if self.example else block.records
            yield block._replace(records=records)


def _open_content(stream: Any) -> Any:
    """Decompress by signature, since TensorFlow's GZIP and ZLIB files need not have a suffix."""
    head = stream.peek(HEADER_SIZE)[:HEADER_SIZE]
    # `peek` may return fewer bytes than are available.
    if len(head) < HEADER_SIZE and stream.seekable():
        head = stream.read(HEADER_SIZE)
        stream.seek(0)
    if len(head) < 8 or is_header(head):
        return stream
    if head.startswith(b"\x1f\x8b\x08"):
        return GZIP.open(stream)
    if head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        return io.BufferedReader(_ZlibStream(stream))
    return stream


class _ZlibStream(io.RawIOBase):
    """A raw stream that decompresses one or more concatenated zlib streams."""

    def __init__(self, compressed: Any) -> None:
        self._source = compressed
        self._decompressor = zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            is_stream_end = self._decompressor.eof
            remaining = (
                self._decompressor.unused_data
                if is_stream_end
                else self._decompressor.unconsumed_tail
            )
            compressed = remaining or self._source.read1(1 << 16)
            if is_stream_end:
                if not compressed:
                    return 0
                self._decompressor = zlib.decompressobj()
            if data := self._decompressor.decompress(compressed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not compressed and not self._decompressor.eof:
                raise EOFError("the file is truncated: its zlib stream does not end")
