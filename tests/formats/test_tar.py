"""`read_tar`."""

import gzip
import io
import random
import tarfile
import tracemalloc

import pytest

import aiopipe as ap
from tests.support.binary_files import make_tar, read_outcomes
from tests.support.helpers import collect_outcomes, save_checkpoint_after


@pytest.fixture
def read_archive(tmp_path):
    def read_samples(content, name="a.tar", **options):
        (tmp_path / name).write_bytes(content)
        actual, error = read_outcomes(ap.read_tar(tmp_path / name, **options))
        for sample in actual:
            assert isinstance(sample, Exception) or sample.pop("__url__") == str(tmp_path / name)
        return actual, error

    return read_samples


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_consecutive_members_with_one_key_form_sample(read_archive, format):
    long = "földer.v1/" * 12 + "b"
    members = [
        ("__meta__/a.txt", b"metadata"),
        ("d.x", b"", tarfile.DIRTYPE),
        ("d/a.JPG", b"1"),
        ("d/._a.JPG", b"macOS"),
        ("README", b"no suffix"),
        ("d/link", b"", tarfile.SYMTYPE),
        ("d/a.seg.png", b"2" * 512),
        (f"{long}.txt", b""),
        ("d/a.txt", b"3"),
    ]
    expected = [
        {"__key__": "d/a", "jpg": b"1", "seg.png": b"2" * 512},
        {"__key__": long, "txt": b""},
        {"__key__": "d/a", "txt": b"3"},
    ]
    assert read_archive(make_tar(members, format)) == (expected, None)
    assert read_archive(gzip.compress(make_tar(members, format)), "a.tgz") == (expected, None)


def test_concatenated_archives_are_read_completely(read_archive):
    actual, error = read_archive(
        make_tar([("a.x", b"1")]) + make_tar([]) + make_tar([("b.x", b"2")])
    )
    assert ([sample["x"] for sample in actual], error) == ([b"1", b"2"], None)


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (("a.X", b"2"), "repeats a suffix"),
        (("a.__key__", b"2"), "repeats a suffix"),
        (("a.y", b"", tarfile.LNKTYPE), "hard link"),
        (("a.y", b"", tarfile.SYMTYPE), "symbolic link"),
        (("a.y", bytes(12 << 20)), "max_record_size=1000"),
    ],
    ids=["repeat", "key", "link", "symlink", "large"],
)
def test_invalid_sample_is_element_error_and_is_not_loaded(tmp_path, member, message):
    (tmp_path / "a.tar").write_bytes(make_tar([("a.x", b"1"), member, ("a.z", b""), ("b.x", b"3")]))
    tracemalloc.start()
    (rejection, after), error = read_outcomes(ap.read_tar(tmp_path / "a.tar", max_record_size=1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert message in str(rejection) and "a.tar, sample 1" in rejection.__notes__[0]
    assert (after["x"], error) == (b"3", None) and peak < 6 << 20


def test_truncation_is_fatal_and_yields_no_partial_sample(read_archive):
    full_content = make_tar([("a.x", b"1"), ("é.x", b"2"), ("é.y", b"3" * 600)])
    expected, _ = read_archive(full_content)
    for truncated_size in [n + extra for n in range(0, 10 * 512, 512) for extra in (0, 1, 511)]:
        actual, error = read_archive(full_content[:truncated_size])
        assert type(error) is EOFError and actual == expected[: truncated_size >= 5 * 512]


@pytest.mark.parametrize("extension_block_count", [0, 1, 3])
def test_gnu_sparse_member_fails_only_its_sample(read_archive, extension_block_count):
    member = tarfile.TarInfo("a.bin")
    member.type = tarfile.GNUTYPE_SPARSE
    member.size = 512
    header = bytearray(member.tobuf(tarfile.GNU_FORMAT))
    header[482] = extension_block_count > 0
    header[148:156] = b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    entries = b"%011o\0" % 512 * 42
    extension_blocks = b"".join(
        entries + bytes([remaining_count > 0]) + bytes(7)
        for remaining_count in reversed(range(extension_block_count))
    )
    content = header + extension_blocks + b"x" * 512 + make_tar([("b.bin", b"data")])
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        assert archive.getnames() == ["a.bin", "b.bin"]
    (failure, sample), error = read_archive(content)
    assert "sparse" in str(failure)
    assert (sample, error) == ({"__key__": "b", "bin": b"data"}, None)


def test_compression_parameter_replaces_the_suffix(read_archive):
    content = gzip.compress(make_tar([("a.x", random.Random(0).randbytes(999))]))
    assert "compression=" in str(read_archive(content)[1])
    assert [sample["__key__"] for sample in read_archive(content, compression="gzip")[0]] == ["a"]


def test_corrupt_header_is_fatal(read_archive):
    content = bytearray(make_tar([("a.x", b"1"), ("b.x", b"2"), ("c.x", b"3")]))
    content[2048] ^= 1
    actual, error = read_archive(content)
    assert len(actual) == 1 and "header at byte 2048 is invalid" in str(error)
    assert "not a tar archive" in str(read_archive(b"text" * 200)[1])


def test_sizes_beyond_octal_field_are_parsed(read_archive):
    for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        info = tarfile.TarInfo("a.x")
        info.size = 2**62
        assert type(read_archive(info.tobuf(format) + bytes(2048))[1]) is EOFError


def test_fuzzed_headers_with_valid_checksums_raise_only_documented_errors(read_archive):
    rng = random.Random(0)
    kinds = set()
    for _ in range(300):
        content = bytearray(make_tar([("é.x", b"1"), ("b.x", b"2")]))
        offset = rng.choice([0, 124, 130, 134, 156, 512, 513, 514, 519, 1024 + 124, 1024 + 156])
        content[offset] = rng.choice(b"\0\x80\xff 0179xLgS-=")
        for start in (0, 1024):
            content[start + 148 : start + 156] = b" " * 8
            content[start + 148 : start + 155] = b"%06o\0" % sum(content[start : start + 512])
        actual, error = read_archive(content)
        kinds |= set(map(type, [*actual, error]))
    assert kinds == {dict, ValueError, EOFError, type(None)}


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
async def test_restore_resumes_in_any_block(tmp_path, name):
    content = make_tar(
        [(f"é{n}.{suffix}", bytes([n]) * 40_000) for n in range(40) for suffix in "xy"]
    )
    (tmp_path / name).write_bytes(gzip.compress(content, 1) if name.endswith("gz") else content)
    dataset = ap.read_tar(tmp_path / name)
    all_samples = await dataset.collect()
    assert [sample["y"][0] for sample in all_samples] == list(range(40))
    for count in (13, 14, 30, 40):
        assert (
            await collect_outcomes(dataset, await save_checkpoint_after(dataset, count))
            == all_samples[count:]
        )
