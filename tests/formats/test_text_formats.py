"""Text files that are ambiguous or in another format, and the parameters that declare them."""

import gzip
import json
import random
import tarfile

import pytest

import aiopipe as ap
from aiopipe.formats import text
from tests.support.binary_files import make_tar
from tests.support.readers import (  # noqa: F401
    checkpoint_after,
    compress,
    read_outcomes,
    read_restoring_at_each_step,
    use_temporary_directory,
    write_file,
)

TEXT_READERS = [ap.read_lines, ap.read_jsonl, ap.read_csv]
BOM = "\ufeff"


@pytest.fixture(params=[16, 1 << 19], ids=["small_blocks", "default_blocks"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_SIZE", request.param)


def read_and_verify_restores(dataset):
    elements = read_outcomes(dataset)
    assert elements == read_restoring_at_each_step(dataset)
    return elements


def assert_stream_breaks(dataset, message):
    with pytest.raises(ValueError, match=message):
        list(dataset.ignore_errors())


@pytest.mark.parametrize("reader", TEXT_READERS)
@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_archive_is_not_read_as_text(reader, format):
    archive = make_tar([("rows.csv", b"1\n2\n3\n")], format)
    assert_stream_breaks(reader(write_file("a", archive)), "tar archive; use read_tar")
    assert_stream_breaks(reader(write_file("a.tar.gz", gzip.compress(archive))), "tar archive")


@pytest.mark.parametrize("reader", TEXT_READERS)
@pytest.mark.parametrize(
    ("start", "message"),
    [
        (bytes.fromhex("d0cf11e0a1b11ae1"), "xls.*spreadsheet"),
        (b"PK\x03\x04", "xlsx.*spreadsheet"),
        (b"PAR1\x15", "read_parquet"),
        (b"SQLite format 3\0", "SQLite"),
    ],
)
def test_binary_format_is_named(reader, start, message):
    assert_stream_breaks(reader(write_file("a", start + bytes(600))), message)


def test_html_is_not_read_as_csv():
    page = "<!DOCTYPE html>\n<title>Sign in</title>\n"
    assert_stream_breaks(ap.read_csv(write_file("a.csv", page)), "HTML or XML")


@pytest.mark.parametrize(
    ("compression", "suffix"), [("gzip", ".gz"), ("zstd", ".zst"), ("bz2", ".bz2"), ("xz", ".xz")]
)
def test_compression_parameter_replaces_the_suffix(compression, suffix):
    path = write_file("download", compress(f"a{suffix}", b"1\n2\n"))
    assert_stream_breaks(ap.read_jsonl(path), f"pass compression='{compression}'")
    assert read_and_verify_restores(ap.read_jsonl(path, compression=compression)) == [1, 2]

    path = write_file(f"plain{suffix}", "1\n2\n" * 9)
    assert_stream_breaks(ap.read_jsonl(path), "compression=")
    assert read_outcomes(ap.read_jsonl(path, compression=None)) == [1, 2] * 9


@pytest.mark.parametrize("reader", TEXT_READERS)
@pytest.mark.parametrize("options", [{"compression": "zip"}, {"comment": ""}, {"comment": "#\n"}])
def test_invalid_option_is_rejected_at_construction(reader, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        reader("a", **options)


@pytest.mark.usefixtures("block_size")
def test_comment_lines_are_skipped_and_counted_in_line_numbers():
    path = write_file("a", b'// caf\xe9\n"a // b"\n//\n{\n2\n// end')
    assert read_and_verify_restores(ap.read_lines(path, comment="//")) == ['"a // b"', "{", "2"]
    with pytest.raises(ValueError, match="pass comment='//'"):
        list(ap.read_jsonl(write_file("b", "// note\n1\n")))
    expected = ["a // b", "error at line 4", 2]
    assert read_and_verify_restores(ap.read_jsonl(path, comment="//")) == expected


@pytest.mark.usefixtures("block_size")
def test_csv_comment_applies_only_at_the_start_of_a_row():
    content = '# a, "b\n\n# c\nid;note\n#1;"x\n2;"y\n# kept"\n"#3";#z\n# end'
    assert read_and_verify_restores(ap.read_csv(write_file("a.csv", content), comment="#")) == [
        {"id": "2", "note": "y\n# kept"},
        {"id": "#3", "note": "#z"},
    ]


@pytest.mark.parametrize("line_count", [1, 2, 30, 2000])
@pytest.mark.parametrize("line", ["# Station note\n", "# Station,note\n"])
def test_comment_preamble_requires_comment_parameter(line, line_count):
    path = write_file("a.csv", line * line_count + "year,mean\n2001,371.3\n")
    assert_stream_breaks(ap.read_csv(path), "comment=")
    assert read_outcomes(ap.read_csv(path, comment="#")) == [{"year": "2001", "mean": "371.3"}]


@pytest.mark.parametrize("line_count", [30, 300])
def test_long_preamble_without_prefix_requires_skip_lines(line_count):
    path = write_file("a.csv", "Station note\n" * line_count + "year;mean\n2001;371\n2002;373\n")
    assert_stream_breaks(ap.read_csv(path), "skip_lines=")
    assert len(read_outcomes(ap.read_csv(path, skip_lines=line_count))) == 2


@pytest.mark.parametrize(
    "content",
    [
        "1,20.5\n2,21.5\n",
        "1,2\n",
        "1,Ann\n2,Bo\n",
        "Ann;1,5\nBo;2,5\n",
        "2024-05-01T10:00:00,3\n2024-05-01T11:00:00,4\n",
        '"1","20.5"\n"2","21.5"\n',
        "-1e-3\t.5\n2\t3\n",
    ],
)
def test_numeric_first_row_requires_header_parameter(content):
    delimiter = next(delimiter for delimiter in ";\t," if delimiter in content)
    path = write_file("a.csv", content)
    row_count = content.count("\n")
    assert_stream_breaks(ap.read_csv(path, delimiter=delimiter), "header=False.*header=True")
    assert_stream_breaks(ap.read_csv(path, delimiter=delimiter, columns=["a", "b"]), "header=False")
    assert len(read_outcomes(ap.read_csv(path, delimiter=delimiter, header=True))) == row_count - 1
    dataset = ap.read_csv(path, delimiter=delimiter, header=False, columns=["a", "b"])
    assert len(read_outcomes(dataset)) == row_count


def test_header_true_accepts_a_header_that_looks_like_a_title():
    path = write_file("a.csv", "setting,value\n\nmode,fast\nretries,3\n")
    assert_stream_breaks(ap.read_csv(path), "header=True")
    assert [row["value"] for row in ap.read_csv(path, header=True)] == ["fast", "3"]


def test_header_true_can_be_added_at_a_restore():
    path = write_file("a.csv", "a,b\n1,2\na,b\n")
    checkpoint = checkpoint_after(ap.read_csv(path), 1)
    assert read_outcomes(ap.read_csv(path, header=True), checkpoint) == [{"a": "a", "b": "b"}]


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("header", ["name,city", '"name","city"'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_concatenated_files_with_bom_have_one_header(header, encoding):
    rows = ["a,b", f'c,"\n{BOM}name,city"', "e,f"]
    content = "".join(f"{BOM}{header}\r\n{row}\r\n" for row in rows)
    dataset = ap.read_csv(write_file("a.csv", content.encode(encoding)), encoding=encoding)
    cities = [row["city"] for row in read_and_verify_restores(dataset)]
    assert cities == ["b", f"\n{BOM}name,city", "f"]


@pytest.mark.usefixtures("block_size")
def test_every_reader_drops_a_bom_at_the_start_of_a_line():
    path = write_file("a", f'{BOM}{BOM}"a"\n{BOM}# note\n{BOM}"a"\n1\n')
    assert read_and_verify_restores(ap.read_lines(path, comment="#")) == ['"a"', '"a"', "1"]
    assert read_and_verify_restores(ap.read_jsonl(path, comment="#")) == ["a", "a", 1]
    assert read_and_verify_restores(ap.read_csv(path, comment="#")) == [{"a": "1"}]


def test_concatenated_file_with_another_header_breaks_the_stream():
    path = write_file("a.csv", f"{BOM}a,b\n1,2\n{BOM}b,a\n3,4\n")
    assert_stream_breaks(ap.read_csv(path), "line 3: .*concatenated.*header=True")
    assert [row["a"] for row in ap.read_csv(path, header=True)] == ["1", "b", "3"]


@pytest.mark.parametrize("header", ["a,b", '"a","b"'])
def test_repeated_header_without_bom_is_an_element_error(header):
    path = write_file("a.csv", f"{header}\n1,2\n" * 2)
    row = {"a": "1", "b": "2"}
    assert read_and_verify_restores(ap.read_csv(path)) == [row, "error at line 3", row]


@pytest.mark.parametrize("name", ["a.tsv", "a.TSV.gz"])
def test_tsv_suffix_selects_a_tab_unless_another_delimiter_fits_better(name):
    def read_content(content):
        return read_outcomes(ap.read_csv(write_file(name, compress(name, content))))

    assert read_content(b"a, b\tc\nx, y\tz\n") == [{"a, b": "x, y", "c": "z"}]
    assert read_content(b"text\none, two\n") == [{"text": "one, two"}]
    assert read_content(b"a,b\n1,2\n") == [{"a": "1", "b": "2"}]


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize(("name", "ending"), [("a.jsonl", ""), ("a.json", "\n\n"), ("a.json", "")])
def test_single_json_array_requires_allow_single_array(name, ending):
    array = [{"id": 1}, {"id": 2}]
    path = write_file(name, json.dumps(array) + ending)
    assert_stream_breaks(ap.read_jsonl(path), "single JSON array.*allow_single_array=True")
    assert read_outcomes(ap.read_jsonl(path, allow_single_array=True)) == [array]


@pytest.mark.usefixtures("block_size")
def test_arrays_on_lines_are_records():
    assert read_outcomes(ap.read_jsonl(write_file("a.jsonl", "[1,2]\n"))) == [[1, 2]]
    path = write_file("a.json", "[1,2]" + "\n" * 40 + "[3]")
    assert read_and_verify_restores(ap.read_jsonl(path)) == [[1, 2], [3]]


@pytest.mark.parametrize(
    "content", ['\n[\n{"a":1}\n]', '[{"a":1},\n{"a":2}\n]', '[ {\n"a":\n1\n}]']
)
def test_multiline_json_document_breaks_the_stream(content):
    assert_stream_breaks(ap.read_jsonl(write_file("a.json", content)), "spans lines")


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 8, 57, 61])
async def test_csv_output_reads_back_with_default_options(seed):
    generator = random.Random(seed)
    fragments = [*'ab,;\t|"\n\r #<é', "1", "2.5", "2024-05-01", ", ", "# ", "<html", "NA", BOM]

    def generate_text(minimum_length):
        length = generator.choice([minimum_length, 1, 1, 1, 2, 3])
        return "".join(generator.choices(fragments, k=length))

    for index in range(40):
        names = list(dict.fromkeys(generate_text(1) for _ in range(generator.randint(1, 3))))
        rows = [
            {name: name if generator.random() < 0.1 else generate_text(0) for name in names}
            for _ in range(generator.randint(1, 6))
        ]
        if not names[-1].isalnum():  # With its last cell quoted, such a row is a repeated header.
            rows = [row for row in rows if list(row.values()) != names]
        path = f"{index}{generator.choice(['.csv', '.tsv'])}"
        delimiter = generator.choice([None, None, ";", "|"])
        await ap.from_iterable(rows).write_csv(path, delimiter=delimiter, escape_formulas=False)
        assert await ap.read_csv(path).collect() == rows
