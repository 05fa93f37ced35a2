"""Brace ranges and lists in paths."""

import shutil

import pytest

import aiopipe as ap
from aiopipe.files.braces import expand_braces
from tests.support.servers import http_server, s3  # noqa: F401

# ruff: noqa: F811


def write_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{name}\n{name}\n")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("a{008..010}", ["a008", "a009", "a010"]),
        ("{9..11}", ["9", "10", "11"]),
        ("{0..10..5}", ["0", "5", "10"]),
        ("{2..0}", ["2", "1", "0"]),
        ("{b,a}/{0..1}", ["b/0", "b/1", "a/0", "a/1"]),
        ("{a{0..1},b,}x", ["a0x", "a1x", "bx", "x"]),
        ("{id}/{}/{a,b}{", ["{id}/{}/a{", "{id}/{}/b{"]),
        ("http://127.0.0.1/{0..1}?{a,b}", ["http://127.0.0.1/0?{a,b}", "http://127.0.0.1/1?{a,b}"]),
    ],
)
def test_expand_braces_returns_members_in_order(pattern, expected):
    assert expand_braces(pattern) == expected


def test_deep_nesting_is_rejected():
    assert len(expand_braces("{a," * 100 + "}" * 100)) == 101
    with pytest.raises(ValueError, match="at most 100 levels"):
        expand_braces("{a," * 600 + "}" * 600)


@pytest.mark.parametrize("pattern", ["{0..99999999999}", "{0..9999}{0..9999}"])
def test_oversized_expansion_is_rejected(pattern):
    with pytest.raises(ValueError, match="at most 10000000 members"):
        list(ap.list_files(pattern))


def test_members_keep_their_order_and_may_be_globs(tmp_path):
    write_files(tmp_path, "a/1.txt", "a/2.txt", "b/1.txt")
    assert list(ap.read_lines(tmp_path / "{b,a}/*.txt"))[::2] == ["b/1.txt", "a/1.txt", "a/2.txt"]


def test_missing_member_is_an_error(tmp_path):
    write_files(tmp_path, "0.txt", "2.txt")
    with pytest.raises(FileNotFoundError, match=r"1\.txt"):
        next(iter(ap.read_lines(tmp_path / "{0..2}.txt").ignore_errors()))


def test_name_with_braces_is_literal(tmp_path):
    write_files(tmp_path, "{a,b}/1.txt", "a/1.txt", "b/1.txt")
    for pattern in ("{a,b}/1.txt", "{a,b}/*.txt"):
        assert set(ap.read_lines(tmp_path / pattern)) == {"{a,b}/1.txt"}


async def test_members_may_be_parquet_directories(tmp_path):
    for name in "ab":
        await ap.from_iterable([{"name": name}]).write_parquet(
            tmp_path / name, checkpoint=tmp_path / f"{name}.checkpoint"
        )
    assert await ap.read_parquet(tmp_path / "{b,a}").collect() == [{"name": "b"}, {"name": "a"}]


def test_listed_members_follow_moved_directory(tmp_path):
    def build(name):
        return ap.list_files(tmp_path / name / "{0..2}.txt").interleave(ap.read_lines, 2)

    write_files(tmp_path / "old", "0.txt", "1.txt", "2.txt")
    expected = list(build("old"))
    with build("old").iterator() as iterator:
        prefix = [next(iterator), next(iterator)]
        checkpoint = iterator.checkpoint()
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert prefix + list(build("new").iterator(checkpoint)) == expected


async def test_job_rejects_output_among_members(tmp_path):
    write_files(tmp_path, "a.jsonl", "b.jsonl")
    with pytest.raises(ValueError, match="this job writes its output"):
        await ap.read_lines(tmp_path / "{a,b}.jsonl").write_jsonl(
            tmp_path / "b.jsonl", checkpoint=tmp_path / "job", overwrite=True
        )


def test_brace_members_are_read_over_http(http_server):
    for name in ("0", "1", "{a,b}"):
        http_server.put(name, name.encode())
    assert list(ap.read_lines(http_server.url("{0..1}?token=secret"))) == ["0", "1"]
    assert list(ap.read_lines(http_server.url("{a,b}"))) == ["{a,b}"]
    with pytest.raises(FileNotFoundError, match="/2"):
        list(ap.read_lines(http_server.url("{0..2}")))


def test_brace_members_are_read_from_s3(s3):
    for name in ("00", "01", "{a,b}"):
        s3.put(name, name.encode())
    options = {"storage_options": s3.options}
    assert list(ap.list_files(s3.url("{00..01}"), **options)) == [s3.url("00"), s3.url("01")]
    assert list(ap.read_lines(s3.url("{a,b}"), **options)) == ["{a,b}"]
    with pytest.raises(FileNotFoundError, match="/02"):
        list(ap.list_files(s3.url("{00..02}"), **options))
