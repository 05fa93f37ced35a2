"""Parts of a format whose records are concatenated: JSON Lines, CSV and TFRecord."""

import bisect
import itertools
import sys
from typing import Any

from aiopipe.jobs.options import JobConfig
from aiopipe.jobs.outputs.file import FileOutput
from aiopipe.jobs.parts.output import PartsOutput, group_by_directory


class StreamPartsOutput(PartsOutput[FileOutput]):
    """The last part of a partition grows until it is full, or in an object store, uploaded."""

    def __init__(self, file_format: FileOutput, config: JobConfig) -> None:
        super().__init__(file_format, config)
        file_format.includes_header = False

    def encode(self, element: Any) -> tuple[tuple[str, bytes], int]:
        directory = self._get_directory(element)
        record, size = self._format.encode(element)
        return (directory, record), size

    def append(self, records: list[tuple[str, bytes]]) -> None:
        for directory, group in group_by_directory(records).items():
            offsets = [0, *itertools.accumulate(map(len, group))]
            start = 0
            while start < len(group):
                start = self._append_next_records(directory, group, offsets, start)

    def _append_next_records(
        self, directory: str, records: list[bytes], offsets: list[int], start: int
    ) -> int:
        """Write the records from `start` that fit in one part, and return the next index."""
        max_bytes = self._max_file_bytes or sys.maxsize
        if sizes := self._part_sizes.get(directory):
            name = self._get_file_name(directory, len(sizes) - 1)
            free_bytes = max_bytes - sizes[-1] if self._storage.can_append(name) else 0
            end = bisect.bisect(offsets, offsets[start] + free_bytes) - 1
            data = self._format.compress(b"".join(records[start:end])) if end > start else b""
            if 0 < len(data) <= free_bytes:
                self._storage.append(name, data)
                sizes[-1] += len(data)
                return end
        header = self._format.encode_header()
        count = bisect.bisect(offsets, offsets[start] + max_bytes - len(header)) - 1 - start
        while True:
            end = start + max(count, 1)
            data = self._format.compress(b"".join([header, *records[start:end]]))
            if len(data) <= max_bytes or count <= 1:
                self._add_part(directory, data)
                return end
            count //= 2  # Compression has expanded the data.
