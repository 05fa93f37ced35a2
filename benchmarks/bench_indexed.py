"""Block shuffles of indexed files, compared with a sequential read and with LitData.

    python benchmarks/bench_indexed.py [CASE ...]

Every implementation yields each row to Python. Indexes are built beforehand, and loading them is
timed. S3 is moto's server in another process, which delays each request by 20 ms.
"""

import contextlib
import functools
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from harness import compare, select_cases

import aiopipe as ap

FILE_COUNT = 8
FILE_ROW_COUNT = 12_500
ROW_COUNT = FILE_COUNT * FILE_ROW_COUNT
BLOCK_SIZE = 20_000
READERS = {"jsonl": ap.read_jsonl, "parquet": ap.read_parquet}
S3_SERVER = """
import logging, time
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

application = DomainDispatcherApplication(create_backend_app)
def respond_with_latency(environ, start_response):
    time.sleep(0.02)
    return application(environ, start_response)
logging.getLogger("werkzeug").disabled = True
server = make_server("127.0.0.1", 0, respond_with_latency, threaded=True)
print(server.port, flush=True)
server.serve_forever()
"""


def make_rows(file_number):
    rng = random.Random(file_number)
    ids = range(file_number * FILE_ROW_COUNT, (file_number + 1) * FILE_ROW_COUNT)
    return [{"id": id, "score": rng.random(), "text": rng.randbytes(300).hex()} for id in ids]


def write_files(directory):
    for number in range(FILE_COUNT):
        rows = make_rows(number)
        Path(directory, f"{number}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
        table = pa.Table.from_pylist(rows)
        pq.write_table(table, f"{directory}/{number}.parquet", row_group_size=FILE_ROW_COUNT // 4)


def sum_ids(rows):
    return sum(row["id"] for row in rows)


def make_implementations(directory, root, suffix, **options):
    read = functools.partial(READERS[suffix], f"{root}/*.{suffix}", **options)
    read_indexed = functools.partial(read, indexed=True, index_directory=f"{directory}/indexes")
    read_indexed()
    return {
        "block shuffle": lambda: sum_ids(read_indexed().shuffle(seed=0, block_size=BLOCK_SIZE)),
        "sequential": lambda: sum_ids(read()),
    }


def bench_local(directory):
    for suffix in READERS:
        implementations = make_implementations(directory, directory, suffix)
        compare(f"Local {suffix}", implementations, elements=ROW_COUNT, rounds=5)


@contextlib.contextmanager
def serve_s3():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with subprocess.Popen([sys.executable, "-c", S3_SERVER], stdout=subprocess.PIPE) as server:
        try:
            endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
            yield {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}
        finally:
            server.terminate()


def bench_s3(directory):
    import s3fs

    with serve_s3() as options:
        file_system = s3fs.S3FileSystem(**options)
        file_system.mkdir("bucket")
        for suffix in READERS:
            for path in Path(directory).glob(f"*.{suffix}"):
                file_system.pipe(f"bucket/{path.name}", path.read_bytes())
            implementations = make_implementations(
                directory, "s3://bucket", suffix, storage_options=options
            )
            compare(f"S3 {suffix}, 20 ms", implementations, elements=ROW_COUNT, rounds=2)


def bench_restore(directory):
    print("\nRestore of a block shuffle, up to the first row")
    for suffix, read in READERS.items():
        ds = read(f"{directory}/*.{suffix}", indexed=True, index_directory=f"{directory}/indexes")
        ds = ds.shuffle(seed=0, block_size=BLOCK_SIZE)
        for position in (1, ROW_COUNT // 2, ROW_COUNT - 1):
            with ds.iterator() as iterator:
                sum_ids(itertools.islice(iterator, position))
                checkpoint = iterator.checkpoint()
            seconds = min(measure_restore(ds, checkpoint) for _ in range(3))
            print(
                f"  {suffix:<8} at {position:>6}: {seconds * 1e3:5.0f} ms, {len(checkpoint)} bytes"
            )


def measure_restore(ds, checkpoint):
    time.sleep(0.1)  # The previous iterator's read-ahead must have ended.
    start_time = time.perf_counter()
    with ds.iterator(checkpoint) as iterator:
        next(iterator)
        return time.perf_counter() - start_time


def bench_litdata(directory):
    """LitData reads a converted copy of the rows. The conversion is not timed."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata import StreamingDataset
    from litdata.streaming.cache import Cache

    os.mkdir(f"{directory}/litdata")
    writer = Cache(f"{directory}/litdata", chunk_size=BLOCK_SIZE // 8)
    for row in itertools.chain.from_iterable(map(make_rows, range(FILE_COUNT))):
        writer[row["id"]] = row
    writer.done()
    writer.merge()
    for suffix in READERS:
        implementations = make_implementations(directory, directory, suffix)
        implementations["LitData, shuffle=True"] = lambda: sum_ids(
            StreamingDataset(f"{directory}/litdata", shuffle=True)
        )
        compare(f"Local {suffix} and LitData", implementations, elements=ROW_COUNT, rounds=2)


if __name__ == "__main__":
    cases = select_cases(bench_local, bench_s3, bench_restore, bench_litdata)
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_files(temporary_directory)
        for case in cases:
            case(temporary_directory)
