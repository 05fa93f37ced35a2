import aiopipe as ap
from tests.contract.table import create_data_file, make_source_case


def read_indexed(reader=ap.read_jsonl, content=b"0\n1\n\n2\r\n3\n4\n5\n6", **options):
    path = create_data_file(f"indexed-{len(content)}", content)
    return reader(path, indexed=True, index_directory=path.with_name("indexes"), **options)


def read_with_missing_file():
    path = create_data_file("present.txt", b"a\nb\n")
    return ap.read_lines([path, path.with_name("absent.txt"), path], file_errors="element")


CASES = [
    make_source_case(
        "read_jsonl indexed",
        read_indexed,
        [0, 1, 2, 3, 4, 5, 6],
        incompatible=lambda: read_indexed(content=b"0\n1\n2\n3\n4\n5\n7\n"),
        retuned=lambda: read_indexed(file_errors="element"),
    ),
    make_source_case(
        "read_lines indexed and shuffled",
        lambda: read_indexed(ap.read_lines, b"a\nb\nc\nd\ne\n").shuffle(seed=0),
        ["d", "b", "c", "e", "a"],
    ),
    make_source_case(
        "read_lines with file_errors",
        lambda: read_with_missing_file().ignore_errors(FileNotFoundError),
        ["a", "b", "a", "b"],
    ),
    make_source_case(
        "shuffle with block_size",
        lambda: read_indexed().shuffle(seed=0, block_size=4),
        [2, 6, 4, 1, 0, 3, 5],
        incompatible=lambda: read_indexed().shuffle(seed=0, block_size=5),
    ),
    make_source_case(
        "shard of a block shuffle",
        lambda: read_indexed().shuffle(seed=0, block_size=4).shard(2, 0),
        [2, 6, 4, 1],
    ),
]
