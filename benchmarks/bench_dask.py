"""The overhead per element of Dask: python benchmarks/bench_dask.py [CASE ...]

The cluster is two worker processes on loopback. The scheduler runs in this process, so this
process's CPU time is the serial part, which more workers would not reduce. `busy` is the minimum
worker time per element at which that part can saturate 100 workers.
"""

import time

import numpy as np
from distributed import Client, LocalCluster
from harness import compare, select_cases

import aiopipe as ap
from aiopipe.dask import distribute

WORKER_COUNT = 2


def make_row(x):
    return {"id": x, "text": "word " * 20}


def make_image(x):
    return np.full((224, 224, 3), x % 256, np.uint8)


def run_python_loop(x):
    return x + sum(i * i for i in range(20_000)) % 7


def count_elements(ds):
    return sum(1 for _ in ds)


def compare_with_cpu_time(title, implementations, elements):
    cpu_seconds = {}

    def record_cpu_time(name, run):
        def call():
            start_time = time.process_time()
            result = run()
            cpu_seconds[name] = min(cpu_seconds.get(name, np.inf), time.process_time() - start_time)
            return result

        return call

    compare(
        title,
        {name: record_cpu_time(name, run) for name, run in implementations.items()},
        elements=elements,
        rounds=2,
    )
    for name, seconds in cpu_seconds.items():
        microseconds = seconds / elements * 1e6
        print(
            f"  {name:<28}{microseconds:>11,.1f} µs of CPU here; busy: {microseconds / 10:,.2f} ms"
        )


def bench_calls(client):
    call_count = 300
    compare_with_cpu_time(
        "One task for each call",
        {
            "aiopipe, retry=2": lambda: sum(
                ap.range(call_count).map(abs, executor=client, retry=2)
            ),
            "Client.map": lambda: sum(
                client.gather(client.map(abs, range(call_count), pure=False))
            ),
        },
        call_count,
    )
    quick_calls = ap.range(50_000).map(make_row, executor=client)
    compare_with_cpu_time(
        "Quick calls, which share tasks",
        {"aiopipe": lambda: count_elements(quick_calls)},
        len(quick_calls),
    )


def bench_shards(client):
    def run(ds):
        return lambda: count_elements(distribute(client, ds, parts=WORKER_COUNT))

    rows = ap.range(300_000).map(make_row)
    images = ap.range(3_000).map(make_image)
    compare_with_cpu_time("Shards of small rows", {"aiopipe": run(rows)}, len(rows))
    shuffled = rows.shuffle(10_000, seed=0)
    compare_with_cpu_time(
        "The same, each with a shuffle buffer of 10,000", {"aiopipe": run(shuffled)}, len(rows)
    )
    compare_with_cpu_time("Shards of 150 kB arrays", {"aiopipe": run(images)}, len(images))
    unchunked = distribute(client, ap.range(300), parts=WORKER_COUNT, chunk_size=1)
    compare_with_cpu_time(
        "One reply for each element", {"aiopipe": lambda: count_elements(unchunked)}, 300
    )


def bench_work(client):
    ds = ap.range(2_000)
    implementations = {
        "distribute": lambda: list(distribute(client, ds.map(run_python_loop), parts=WORKER_COUNT)),
        "map(executor=client)": lambda: list(ds.map(run_python_loop, executor=client)),
        "one process": lambda: list(ds.map(run_python_loop)),
    }
    compare_with_cpu_time("A Python loop for each element", implementations, len(ds))


if __name__ == "__main__":
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    # The default is the fixed port 8787.
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=WORKER_COUNT, **options) as cluster, Client(cluster) as client:
        for case in select_cases(bench_calls, bench_shards, bench_work):
            case(client)
