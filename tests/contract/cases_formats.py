import zlib

import aiopipe as ap
from tests.contract.table import create_data_file, make_source_case
from tests.support.binary_files import make_example, make_parquet, make_tar, make_tfrecord


def read_records(**options):
    uncompressed = create_data_file(
        "a.tfrecord", make_tfrecord([make_example(n=[1]), make_example(n=[2, 3])])
    )
    compressed = create_data_file(
        "b.tfrecord", zlib.compress(make_tfrecord([make_example(n=[4]), make_example(n=[])]), 0)
    )
    return ap.read_tfrecord(
        [uncompressed, create_data_file("e.tfrecord", b""), compressed], **options
    )


def read_rows(**options):
    content = make_parquet({"n": [1, 2, 3, 4, 5], "text": list("abcde")}, row_group_size=2)
    return ap.read_parquet(create_data_file("a.parquet", content), **options)


def read_samples(count=2, **options):
    first = create_data_file("a.tar", make_tar([("a.x", b"1"), ("a.y", b"2"), ("b.x", b"3")]))
    second = create_data_file("b.tar", make_tar([("b.x", b"4"), ("c" * 200 + ".x", b"5")]))
    # Drop `__url__`, which contains a directory that differs in a new process.
    return ap.read_tar([first, second][:count], **options).map(
        lambda sample: sample["x"] + sample.get("y", b"")
    )


CASES = [
    make_source_case(
        "read_tfrecord",
        read_records,
        [make_example(n=values) for values in ([1], [2, 3], [4], [])],
        incompatible=lambda: read_records(example=True),
        retuned=lambda: read_records(max_record_size=1000),
    ),
    make_source_case(
        "read_tfrecord of Examples",
        lambda: read_records(example={"n": ap.Spec(int, (None,))}),
        [{"n": [1]}, {"n": [2, 3]}, {"n": [4]}, {"n": []}],
        incompatible=lambda: read_records(example={"n": ap.Spec(int, (1,))}),
    ),
    make_source_case(
        "read_parquet",
        read_rows,
        [{"n": n, "text": text} for n, text in enumerate("abcde", 1)],
        incompatible=lambda: read_rows(columns=["n"]),
    ),
    make_source_case(
        "read_parquet in part",
        lambda: read_rows(columns=["n"], row_groups=[2, 0]),
        [{"n": 5}, {"n": 1}, {"n": 2}],
        incompatible=lambda: read_rows(columns=["n"], row_groups=[0, 2]),
    ),
    make_source_case(
        "read_tar",
        read_samples,
        [b"12", b"3", b"4", b"5"],
        incompatible=lambda: read_samples(1),
        retuned=lambda: read_samples(max_record_size=1000),
    ),
]
