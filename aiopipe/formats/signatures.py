"""The signatures of binary formats that are passed to a text reader by mistake."""

import re

from aiopipe.formats.tar.members import starts_with_tar_header

_SPREADSHEET_HINT = "save a spreadsheet as CSV first"
_DESCRIPTIONS = {
    rb"\x1f\x8b\x08": "gzip data; pass compression='gzip'",
    rb"\x28\xb5\x2f\xfd": "zstd data; pass compression='zstd'",
    rb"\xfd7zXZ": "xz data; pass compression='xz'",
    rb"BZh\d1AY&SY": "bz2 data; pass compression='bz2'",
    rb"\x04\x22\x4d\x18": "LZ4 data; decompress it first",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive; extract it first",
    rb"PK\x03\x04": f"a zip or .xlsx file; extract an archive, and {_SPREADSHEET_HINT}",
    rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1": f"an .xls or other OLE2 file; {_SPREADSHEET_HINT}",
    rb"PAR1\x15": "Parquet data; use read_parquet",
    rb"ARROW1\0\0": "Arrow IPC data",
    rb"Obj\x01": "Avro data",
    rb"\x93NUMPY": "a numpy array",
    rb"SQLite format 3\0": "a SQLite database",
}
_SIGNATURE = re.compile(b"|".join(b"(%s)" % pattern for pattern in _DESCRIPTIONS))


def check_not_binary(start: bytes) -> None:
    """Raise `ValueError` if `start`, the first bytes of a file, identify a binary format."""
    description = None
    if match := _SIGNATURE.match(start):
        description = list(_DESCRIPTIONS.values())[match.groups().index(match[0])]
    if starts_with_tar_header(start):
        description = "a tar archive; use read_tar, or extract it first"
    if description:
        raise ValueError(f"the file is compressed or binary, not text: it is {description}")
