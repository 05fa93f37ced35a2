import gzip
import os

import aiopipe as ap
from tests.contract.table import create_data_file, make_source_case

CSV_CONTENT = b'n;s\r\n1;"a\nb"\r\n\r\n;"c;d"\r\n3;'


def encode_gzip(content):
    """Return gzip data that is identical on every platform, as stored checkpoints require.

    It uses no compression, and its header has the OS code for "unknown".
    """
    encoded = gzip.compress(content, 0, mtime=0)
    return encoded[:8] + b"\0\xff" + encoded[10:]


def list_three_files():
    return ap.list_files(
        [create_data_file(f"{name}.part", f"{name}1\n{name}2".encode()) for name in "xyz"]
    )


def read_commented(reader, **options):
    path = create_data_file("commented", encode_gzip(b'# "a\n1\n# b\n2\n3\n#'))
    return reader(path, compression="gzip", **options)


CASES = [
    make_source_case(
        "list_files",
        lambda: list_three_files().map(os.path.basename),
        ["x.part", "y.part", "z.part"],
        incompatible=lambda: ap.list_files([create_data_file("x.part", b"x1\nx2")] * 3).map(
            os.path.basename
        ),
    ),
    make_source_case(
        "list_files shuffled",
        lambda: list_three_files().shuffle(seed=1).map(os.path.basename),
        ["y.part", "z.part", "x.part"],
        incompatible=lambda: list_three_files().shuffle(seed=2).map(os.path.basename),
    ),
    make_source_case(
        "list_files interleaved",
        lambda: list_three_files().interleave(ap.read_lines, 2),
        ["x1", "y1", "x2", "y2", "z1", "z2"],
    ),
    make_source_case(
        "read_lines",
        lambda: ap.read_lines(
            [
                create_data_file("a.txt", b"a\n\nb\n"),
                create_data_file("e.txt", b""),
                create_data_file("c.txt", b"c"),
            ]
        ),
        ["a", "", "b", "c"],
        incompatible=lambda: ap.read_lines(create_data_file("a.txt", b"a\n\nb\n")),
    ),
    make_source_case(
        "read_jsonl",
        lambda: ap.read_jsonl(create_data_file("a.JSONL.GZ", encode_gzip(b'{"a":1}\n\n[2]\r\n3'))),
        [{"a": 1}, [2], 3],
        incompatible=lambda: ap.read_jsonl(create_data_file("b.jsonl", b"1\n2\n")),
    ),
    make_source_case(
        "read_csv",
        lambda: ap.read_csv(create_data_file("a.csv", CSV_CONTENT), types={"n": int}),
        [{"n": 1, "s": "a\nb"}, {"n": None, "s": "c;d"}, {"n": 3, "s": ""}],
        incompatible=lambda: ap.read_csv(create_data_file("a.csv", CSV_CONTENT)),
        retuned=lambda: ap.read_csv(
            create_data_file("a.csv", CSV_CONTENT), types={"n": int}, max_record_size=9
        ),
    ),
    make_source_case(
        "read_lines with comment and compression",
        lambda: read_commented(ap.read_lines, comment="#"),
        ["1", "2", "3"],
        incompatible=lambda: read_commented(ap.read_lines),
    ),
    make_source_case(
        "read_jsonl with comment and compression",
        lambda: read_commented(ap.read_jsonl, comment="#"),
        [1, 2, 3],
        incompatible=lambda: read_commented(ap.read_jsonl, comment="//"),
        retuned=lambda: read_commented(ap.read_jsonl, comment="#", allow_single_array=True),
    ),
    make_source_case(
        "read_csv with comment and compression",
        lambda: read_commented(ap.read_csv, comment="#", header=True),
        [{"1": "2"}, {"1": "3"}],
        incompatible=lambda: read_commented(ap.read_csv, header=True),
    ),
]
