"""The stage that all file readers share."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import aiopipe as ap
from tests.support.readers import (  # noqa: F401
    checkpoint_after,
    read_outcomes,
    use_temporary_directory,
    write_file,
)

needs_pipes = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")


@pytest.mark.parametrize(
    ("module", "extra", "statement"),
    [
        ("pyarrow", "parquet", "ap.read_parquet('a')"),
        ("google_crc32c", "tfrecord", "ap.read_tfrecord('a')"),
        ("fsspec", "remote", "list(ap.read_lines('memory://a'))"),
    ],
)
def test_import_error_names_missing_extra(module, extra, statement):
    program = f"import sys; sys.modules[{module!r}] = None; import aiopipe as ap; {statement}"
    environment = {**os.environ, "PYTHONPATH": str(Path(ap.__file__).parents[1])}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert re.search(rf"\nImportError: .*aiopipe's '{extra}' extra", result.stderr.decode())


@pytest.mark.parametrize("reader", [ap.read_lines, ap.list_files])
@pytest.mark.parametrize(
    "change",
    [
        lambda: write_file("d/c", "5\n6\n7\n"),
        lambda: write_file("d/c", "5\n7\n"),
        lambda: os.rename("d/c", "d/cc"),
        lambda: os.remove("d/c"),
        lambda: write_file("d/c2", ""),
        lambda: shutil.rmtree("d"),
    ],
)
async def test_restore_rejects_changed_files_before_buffered_elements(reader, change):
    write_file("d/a", "1\n2\n")
    write_file("d/b", "3\n4\n")
    write_file("d/c", "5\n6\n")
    dataset = reader("d/*").window(2, 1)
    checkpoint = checkpoint_after(dataset, 1)
    change()
    with pytest.raises(ap.CheckpointError, match=r"Iterator::.*( c|d/\*)"):
        await anext(dataset.iterator(checkpoint))


def test_small_checkpoint_of_many_files_covers_sizes_and_current_file():
    for n in range(500):
        write_file(f"d/{n:03}", f"{n:03}")
    dataset = ap.read_lines("d/*")
    checkpoint = checkpoint_after(dataset, 2)
    assert len(checkpoint) < 4000
    for name, content in [("001", "xxx"), ("250", "longer")]:
        write_file(f"d/{name}", content)
        with pytest.raises(ap.CheckpointError, match=r"001|240 .* to 255"):
            read_outcomes(dataset, checkpoint)
        write_file(f"d/{name}", name)
    assert len(read_outcomes(dataset, checkpoint)) == 498


@needs_pipes
async def test_slow_pipe_blocks_neither_available_lines_nor_event_loop():
    os.mkfifo("pipe")
    async with asyncio.timeout(10), ap.read_jsonl("pipe").iterator() as iterator:
        first = asyncio.ensure_future(anext(iterator))
        with await asyncio.to_thread(open, "pipe", "wb", 0) as pipe:
            pipe.write(b"1\n2")
            assert await first == 1
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(iterator), 0.01)
            with pytest.raises(ap.ExternalStateError, match="pipe"):
                iterator.checkpoint()
            pipe.write(b"3\n")
            assert await anext(iterator) == 23
        assert [row async for row in iterator] == []


@needs_pipes
def test_idle_pipe_does_not_block_exit():
    os.mkfifo("pipe")
    code = """if True:
        import asyncio, sys, aiopipe as ap
        try:
            asyncio.run(asyncio.wait_for(ap.read_lines(sys.argv[1]).collect(), 0.2))
        except TimeoutError:
            print("timed out")
    """
    command = [sys.executable, "-c", code, os.path.abspath("pipe")]
    root = Path(ap.__file__).parents[1]
    assert subprocess.check_output(command, cwd=root, timeout=20) == b"timed out\n"


def measure_peak_memory(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("reader", [ap.read_lines, ap.read_jsonl, ap.read_csv])
def test_memory_is_bounded_for_large_file_and_oversized_record(reader):
    line = f'"{"x" * 2000}"\n'
    list(reader(write_file("warm", line * 2)))
    small = reader(write_file("small", line * 600))
    large = reader(write_file("large", line * 6000))
    assert measure_peak_memory(lambda: all(large)) < 1.2 * measure_peak_memory(lambda: all(small))

    def read_oversized_record():
        with pytest.raises(ValueError, match=r"max_record_size=100000 bytes"):
            list(reader("huge", max_record_size=100_000))

    write_file("huge", line + "x" * 20_000_000)
    assert measure_peak_memory(read_oversized_record) < 2_000_000


def test_downstream_error_names_file_and_line():
    with pytest.raises(ZeroDivisionError, match=r"at b\.jsonl, line 3"):
        list(
            ap.read_jsonl([write_file("a.jsonl", "1"), write_file("b.jsonl", "2\n\n0\n")]).map(
                lambda x: 1 / x
            )
        )
