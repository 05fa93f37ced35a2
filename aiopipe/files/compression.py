"""Compression formats, selected by name or by a case-insensitive file suffix.

Each format reads concatenated members as one stream, so a writer can append a member at a time.
"""

import bz2
import contextlib
import functools
import gzip
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Literal, NamedTuple

from aiopipe.core.validators import one_of

type CompressionName = Literal["infer", "gzip", "zstd", "bz2", "xz"] | None
"""A value of the `compression` parameter. `"infer"` selects by suffix, and `None` disables it."""


class Compression(NamedTuple):
    name: str
    open: Callable[[Any], BinaryIO]
    """Wraps a binary stream, which it does not close. A read of truncated data raises `EOFError`.
    """
    compress: Callable[[bytes], bytes]
    """Returns one complete member. The output is deterministic."""


def _import_zstd() -> Any:
    from compression import zstd  # Some builds of Python lack this module.

    return zstd


def _open_zstd(file: Any) -> Any:
    zstd = _import_zstd()
    # Files made with `zstd --long` need more than the default window.
    return zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})


def _compress_zstd(data: bytes) -> Any:
    zstd = _import_zstd()
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


def _open_gzip(file: Any) -> Any:
    return gzip.GzipFile(fileobj=file, mode="rb")


def _open_strictly(file_class: Any, stream: Any) -> Any:
    """Open a bz2 or lzma stream so that a corrupt later member raises.

    Both modules treat it as the end of the file, and have no option to disable that.
    """
    file = file_class(stream)
    file._buffer.raw._trailing_error = ()
    return file


GZIP = Compression("gzip", _open_gzip, lambda data: gzip.compress(data, 6, mtime=0))
_ZSTD = Compression("zstd", _open_zstd, _compress_zstd)
_BZ2 = Compression("bz2", functools.partial(_open_strictly, bz2.BZ2File), bz2.compress)
_XZ = Compression("xz", functools.partial(_open_strictly, lzma.LZMAFile), lzma.compress)
_BY_NAME = {compression.name: compression for compression in (GZIP, _ZSTD, _BZ2, _XZ)}
_BY_SUFFIX = {
    **dict.fromkeys([".gz", ".gzip", ".tgz"], GZIP),
    **dict.fromkeys([".zst", ".zstd", ".tzst"], _ZSTD),
    **dict.fromkeys([".bz2", ".tbz2"], _BZ2),
    **dict.fromkeys([".xz", ".txz"], _XZ),
}


check_compression_name = one_of("infer", *_BY_NAME, None)


def select_compression(name: CompressionName, inferred: Compression | None) -> Compression | None:
    """Return the compression that `name` selects, which is `inferred` for `"infer"`."""
    if name == "infer":
        return inferred
    return None if name is None else _BY_NAME[name]


def get_compression(name: str | os.PathLike[str]) -> Compression | None:
    """Return the compression that the suffix of `name` indicates, or `None`."""
    return _BY_SUFFIX.get(os.path.splitext(name)[1].lower())


def get_format_suffix(name: str | os.PathLike[str]) -> str:
    """Return the lowercase suffix before any compression suffix: `.tsv` for `a.TSV.gz`."""
    stem, suffix = os.path.splitext(name)
    if suffix.lower() in _BY_SUFFIX:
        suffix = os.path.splitext(stem)[1]
    return suffix.lower()


@contextlib.contextmanager
def translate_decompression_errors() -> Iterator[None]:
    """Convert the errors that decompressors raise for corrupt data to `ValueError`."""
    try:
        yield
    except Exception as error:
        is_corrupt = (
            isinstance(error, zlib.error | lzma.LZMAError | gzip.BadGzipFile)
            or type(error).__name__ == "ZstdError"
            or error.args == ("Invalid data stream",)  # bz2 has no class of its own.
        )
        if is_corrupt:
            problem = "the file is corrupt, or not compressed as its suffix or compression= says"
            raise ValueError(f"{problem}: {error}") from error
        raise
