"""A view of the bytes that a file had before more were appended."""

import io
from typing import Any

from aiopipe.files.file import File


class TruncatedFile(File):
    """The first `size` stored bytes of `file`. It has no version, so its content is compared."""

    size: int

    def __init__(self, file: File, size: int) -> None:
        super().__init__(file.display_path, file.name, size)
        self.is_remote = file.is_remote
        self.can_seek = file.can_seek
        self._file = file

    def get_location(self) -> str:
        return self._file.get_location()

    def open_raw(self) -> Any:
        raw = self._file.open_raw()
        self.content_coding = self._file.content_coding
        return _TruncatedStream(raw, self.size)

    def read_sample_at(self, offset: int) -> bytes:
        return self._file.read_sample_at(offset)[: max(0, self.size - offset)]


class _TruncatedStream(io.RawIOBase):
    def __init__(self, raw: Any, size: int) -> None:
        self._raw = raw
        self._size = size
        self._offset: int = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._size}
        self._offset = origins[whence] + offset
        self._raw.seek(self._offset)
        return self._offset

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._size - self._offset)]
        count: int = self._raw.readinto(view) if view else 0
        self._offset += count
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()
