"""Reading URLs, from servers on loopback."""

import gzip
import io
import random
import threading
import traceback
import zipfile
import zlib
from compression import zstd

import fsspec
import pytest

import aiopipe as ap
from aiopipe.files import remote
from tests.support.servers import http_server, s3  # noqa: F401

# ruff: noqa: F811

LINES = [f"{n} {random.Random(n).randbytes(500).hex()}" for n in range(3000)]
CONTENT = "\n".join(LINES).encode()


@pytest.fixture(autouse=True)
def disable_retry_delays(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS_SECONDS", (0,) * len(remote.RETRY_DELAYS_SECONDS))


def read_and_checkpoint(dataset, count):
    with dataset.iterator() as iterator:
        return [next(iterator) for _ in range(count)], iterator.checkpoint()


@pytest.mark.parametrize("behavior", ["ranges", "no ranges", "no length"])
@pytest.mark.parametrize("count", [0, 3, len(LINES)])
async def test_read_lines_resumes_with_every_server_behavior(http_server, behavior, count):
    http_server.supports_ranges = behavior == "ranges"
    http_server.sends_content_length = behavior != "no length"
    dataset = ap.read_lines(http_server.put("a.txt", "\n".join(LINES[:count]).encode()))
    assert await dataset.collect() == LINES[:count]
    before, blob = read_and_checkpoint(dataset, count * 2 // 3)
    assert before + list(dataset.iterator(blob)) == LINES[:count]


def test_restore_requests_only_remaining_range(http_server):
    dataset = ap.read_lines(http_server.put("a.txt", CONTENT))
    _, blob = read_and_checkpoint(dataset, 2900)
    http_server.requests.clear()
    assert list(dataset.iterator(blob)) == LINES[2900:]
    [remaining] = [h["Range"] for _, h in http_server.requests if h["Range"].endswith("-")]
    assert int(remaining.removeprefix("bytes=")[:-1]) > 0.85 * len(CONTENT)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
async def test_lost_connection_reconnects_at_its_offset(http_server, name):
    url = http_server.put(name, gzip.compress(CONTENT, 1) if name.endswith("gz") else CONTENT)
    http_server.truncate_after = 900_001
    http_server.statuses = [503, 429]
    assert await ap.read_lines(url).collect() == LINES
    assert len({h["Range"] for _, h in http_server.requests if h["Range"].endswith("-")}) > 1


def test_exhausted_retries_are_fatal_and_restore_continues(http_server):
    dataset = ap.read_lines(http_server.put("a.txt", CONTENT)).ignore_errors()
    with dataset.iterator() as iterator:
        actual = [next(iterator)]
        http_server.statuses = [503] * (len(remote.RETRY_DELAYS_SECONDS) + 1)
        for _ in range(2):
            with pytest.raises(ConnectionError, match=r"a\.txt.*503"):
                actual.extend(iterator)
        blob = iterator.checkpoint()
    assert actual + list(dataset.iterator(blob)) == LINES


def test_file_change_between_connections_raises(http_server):
    with ap.read_lines(http_server.put("a.txt", CONTENT)).iterator() as iterator:
        next(iterator)
        http_server.put("a.txt", CONTENT[::-1])
        with pytest.raises(OSError, match="changed while it was being read"):
            list(iterator)


@pytest.mark.parametrize(
    ("status", "error_type"), [(404, FileNotFoundError), (403, PermissionError)]
)
def test_client_error_is_not_retried_and_is_redacted(http_server, status, error_type):
    http_server.statuses = [status]
    url = http_server.put("a.txt", b"a") + "?signature=" + "hush"
    with pytest.raises(error_type, match=r"a\.txt") as caught:
        list(ap.read_lines(url).ignore_errors())
    assert "hush" not in "".join(traceback.format_exception(caught.value))
    assert len(http_server.requests) == 1


async def test_secrets_are_sent_only_to_server(http_server):
    url = http_server.put("a.jsonl.gz", gzip.compress(b"1\nbad\n3\n"))

    def build(secret):
        options = {"headers": {"X-Token": secret}}
        return ap.read_jsonl(f"{url}?token={secret}", storage_options=options).shuffle(9, seed=0)

    actual = []
    async with build("hush").iterator() as iterator:
        for _ in range(3):
            try:
                actual.append(await anext(iterator))
            except ValueError as error:
                actual += error.__notes__
            assert b"hush" not in (blob := iterator.checkpoint())
    assert f"{url}, line 2" in repr(actual)
    assert "hush" not in repr([actual, build("hush"), iterator])
    assert http_server.requests[0][1]["X-Token"] == "hush"
    assert list(build("renewed").iterator(blob)) == []
    assert repr(ap.read_lines("ftp://me:hush@127.0.0.1/a?.txt")) == (
        "read_lines('ftp://127.0.0.1/a?.txt')"
    )


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_content_encoding_is_decoded_once(http_server, name):
    http_server.headers = {"Content-Encoding": "gzip"}
    assert list(ap.read_lines(http_server.put(name, gzip.compress(CONTENT, 1)))) == LINES


async def test_small_files_are_fetched_concurrently_with_one_request_each(http_server):
    urls = [http_server.put(f"{n}.txt", b"%d" % n) for n in range(100)]
    barrier = threading.Barrier(10, timeout=10)
    http_server.on_request = lambda name: (
        name in {f"{n}.txt" for n in range(1, 11)} and barrier.wait()
    )
    assert await ap.read_lines(urls).map(int).collect() == list(range(100))
    assert len(http_server.requests) == 100


def test_file_prefetch_is_bounded(http_server):
    urls = [http_server.put(f"{n}.txt", b"%d" % n) for n in range(200)]
    assert list(ap.read_lines(urls).take(1)) == ["0"]
    assert len(http_server.requests) < 50


def test_checkpoint_is_portable_between_server_and_directory(http_server, tmp_path):
    (tmp_path / "a.txt").write_bytes(CONTENT)
    _, blob = read_and_checkpoint(ap.read_lines(tmp_path / "a.txt"), 2000)
    assert list(ap.read_lines(http_server.put("a.txt", CONTENT)).iterator(blob)) == LINES[2000:]
    with pytest.raises(ap.CheckpointError, match=r"a\.txt"):
        next(ap.read_lines(http_server.put("a.txt", CONTENT[:-1] + b"!")).iterator(blob))


def test_chained_url_reads_archive_member(http_server):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        for name in ("b.csv", "a.csv", "c.txt"):
            writer.writestr(name, f"name\n{name}\n")
    http_server.headers = {"Accept-Ranges": "bytes"}
    url = "zip://*.csv::" + http_server.put("all.zip", archive.getvalue())
    assert list(ap.read_csv(url)) == [{"name": "a.csv"}, {"name": "b.csv"}]


async def test_s3_glob_is_sorted_uncached_and_verified(s3):
    for name in ("b.txt", "a.txt", ".partial.txt", "deeper/c.txt"):
        s3.put(f"glob/{name}", name.encode())
    dataset = ap.read_lines(s3.url("glob/*.txt"), storage_options=s3.options)
    assert await dataset.collect() == ["a.txt", "b.txt"]
    _, blob = read_and_checkpoint(dataset, 1)
    assert b"dummy" not in blob
    assert list(dataset.iterator(blob)) == ["b.txt"]
    s3.put("glob/c.txt", b"")
    with pytest.raises(ap.CheckpointError, match=r"c\.txt"):
        next(dataset.iterator(blob))
    for missing in ("glob/*.csv", "glob/none.txt"):
        with pytest.raises(FileNotFoundError, match="s3://bucket/glob/"):
            list(ap.read_lines(s3.url(missing), storage_options=s3.options).ignore_errors())


def test_s3_read_resumes_and_detects_concurrent_change(s3):
    dataset = ap.read_lines(s3.put("large.txt", CONTENT), storage_options=s3.options)
    before, blob = read_and_checkpoint(dataset, 1500)
    assert before + list(dataset.iterator(blob)) == LINES
    with dataset.iterator(blob) as iterator:
        next(iterator)
        s3.put("large.txt", CONTENT[::-1])
        with pytest.raises(OSError, match="changed while it was being read"):
            list(iterator)


@pytest.mark.parametrize("name", ["logs", "logs/", "marker/"])
def test_s3_prefix_is_rejected_as_directory(s3, name):
    s3.put("logs/a.txt", b"a")
    s3.system.call_s3("put_object", Bucket="bucket", Key="marker/", Body=b"")
    with pytest.raises(IsADirectoryError, match=r"append '/\*'"):
        list(ap.read_lines(s3.url(name), storage_options=s3.options))


def test_s3_restore_compares_content_if_etag_differs(s3):
    for name in "ab":
        s3.put(f"edited/{name}.txt", CONTENT)
    dataset = ap.read_lines(s3.url("edited/*.txt"), storage_options=s3.options)
    _, checkpoint = read_and_checkpoint(dataset, len(LINES) + 1)
    assert list(dataset.iterator(checkpoint)) == LINES[1:]
    s3.put("edited/a.txt", CONTENT.replace(b"\n500 ", b"\n501 "))
    with pytest.raises(ap.CheckpointError, match=r"content of a\.txt"):
        next(dataset.iterator(checkpoint))


def test_file_system_without_conditional_reads_detects_change(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(CONTENT)
    options = {"path": str(tmp_path), "fs": fsspec.filesystem("file")}
    with ap.read_lines("dir://a.txt", storage_options=options).iterator() as iterator:
        assert [next(iterator) for _ in range(400)] == LINES[:400]
        path.write_bytes(CONTENT[::-1])
        with pytest.raises(OSError, match="changed while it was being read"):
            list(iterator)


@pytest.mark.parametrize("status", [202, 204, 206, 304])
def test_response_without_file_content_is_rejected(http_server, status):
    http_server.statuses = [status]
    with pytest.raises(OSError, match=str(status)):
        list(ap.read_lines(http_server.put("a.txt", b"a")))


@pytest.mark.parametrize("states_total", [True, False])
@pytest.mark.parametrize("line_count", [3, 1000])
def test_short_partial_responses_are_continued(http_server, states_total, line_count):
    http_server.max_range_length = 100_000
    http_server.states_total = states_total
    dataset = ap.read_lines(http_server.put("a.txt", "\n".join(LINES[:line_count]).encode()))
    prefix, checkpoint = read_and_checkpoint(dataset, line_count - 1)
    assert prefix + list(dataset.iterator(checkpoint)) == LINES[:line_count]


def test_change_of_last_modified_breaks_stream(http_server):
    http_server.has_etags = False
    http_server.headers = {"Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT"}
    with ap.read_lines(http_server.put("a.txt", CONTENT)).iterator() as iterator:
        next(iterator)
        http_server.headers = {"Last-Modified": "Thu, 02 Jan 2025 00:00:00 GMT"}
        with pytest.raises(OSError, match="changed while it was being read"):
            list(iterator)


def test_file_without_validator_is_read_from_one_response(http_server):
    http_server.has_etags = False
    with ap.read_lines(http_server.put("a.txt", CONTENT)).iterator() as iterator:
        first_line = next(iterator)
        http_server.put("a.txt", CONTENT[::-1])
        assert [first_line, *iterator] == LINES


@pytest.mark.parametrize("headers", [{}, {"ETag": 'W/"weak"'}], ids=["none", "weak"])
def test_restore_compares_content_without_strong_validator(http_server, headers):
    http_server.has_etags = False
    http_server.headers = headers
    dataset = ap.read_lines(http_server.put("a.txt", CONTENT))
    _, checkpoint = read_and_checkpoint(dataset, 1000)
    assert list(dataset.iterator(checkpoint)) == LINES[1000:]
    http_server.put("a.txt", CONTENT.replace(b"\n500 ", b"\n501 "))
    with pytest.raises(ap.CheckpointError, match=r"content of a\.txt"):
        next(dataset.iterator(checkpoint))


def test_retry_after_sets_delay(http_server):
    storage = remote.Storage({})
    delays = []
    storage.closed.wait = delays.append
    http_server.statuses = [429]
    http_server.error_headers = {"Retry-After": 7}
    file = remote.RemoteFile(http_server.put("a.txt", b"a"), storage)
    assert file.read_sample_at(0) == b"a"
    assert delays == [7]


def test_retry_after_above_limit_raises_immediately(http_server):
    http_server.statuses = [503]
    http_server.error_headers = {"Retry-After": 86400}
    with pytest.raises(ConnectionError, match="Retry-After is 86400 s"):
        list(ap.read_lines(http_server.put("a.txt", b"a")))


@pytest.mark.parametrize(
    ("coding", "name", "options", "body"),
    [
        ("X-Gzip", "a.txt", {}, gzip.compress(b"a")),
        ("zstd", "a.txt", {}, zstd.compress(b"a")),
        ("gzip", "a.txt", {"compression": None}, gzip.compress(b"a")),
        ("gzip", "a.txt.zst", {}, gzip.compress(zstd.compress(b"a"))),
        ("gzip", "a.bin", {"compression": "zstd"}, gzip.compress(zstd.compress(b"a"))),
        ("zstd", "a.bin", {"compression": "gzip"}, zstd.compress(gzip.compress(b"a"))),
        ("gzip", "a.bin", {"compression": "gzip"}, gzip.compress(b"a")),
    ],
    ids=[
        "x-gzip",
        "zstd",
        "compression=None",
        "two layers",
        "explicit zstd",
        "explicit gzip",
        "explicit same layer",
    ],
)
def test_content_coding_is_decoded(http_server, coding, name, options, body):
    http_server.headers = {"Content-Encoding": coding}
    assert list(ap.read_lines(http_server.put(name, body), **options)) == ["a"]


def test_unsupported_content_coding_is_named(http_server):
    http_server.headers = {"Content-Encoding": "deflate"}
    with pytest.raises(OSError, match=r"Content-Encoding.*'deflate'"):
        list(ap.read_lines(http_server.put("a.txt", zlib.compress(b"a"))))


def test_decompressive_transcoding_is_avoided(http_server):
    def select_representation(name):
        accepts_gzip = http_server.requests[-1][1]["Accept-Encoding"] == "gzip"
        http_server.put(name, compressed if accepts_gzip else CONTENT)
        http_server.supports_ranges = accepts_gzip
        http_server.headers = {"x-goog-stored-content-encoding": "gzip"}
        if accepts_gzip:
            http_server.headers["Content-Encoding"] = "gzip"

    compressed = gzip.compress(CONTENT, 1)
    http_server.on_request = select_representation
    assert list(ap.read_lines(http_server.url("a.txt.gz"))) == LINES


def test_file_url_is_percent_decoded_and_keeps_wildcards(tmp_path):
    (path := tmp_path / "50% #1 é.txt").write_text("a")
    assert list(ap.read_lines(path.as_uri())) == ["a"]
    assert list(ap.read_lines(path.as_uri().replace("file://", "file://localhost"))) == ["a"]
    assert list(ap.list_files(f"{tmp_path.as_uri()}/5?%25*")) == [str(path)]
