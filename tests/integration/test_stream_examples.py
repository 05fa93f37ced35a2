"""Runs the stream examples against Valkey, librdkafka's mock cluster and uvicorn, on loopback."""

import collections
import contextlib
import heapq
import itertools
import json
import random
import socket
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import confluent_kafka
import httpx
import psutil
import pytest
import redis

EXAMPLES = Path(__file__).parents[2] / "examples"
KILL_COUNT = 3


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, process):
    deadline = time.monotonic() + 60
    while not condition():
        assert process.poll() is None, "the process has exited"
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def run_process(*command):
    """Start a process, and send it SIGKILL at the end of the block."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def run_with_kills(command, messages, send_message, count_rows, is_complete):
    """Send `messages` while the job runs, and kill it at random times after it has progressed."""
    generator = random.Random(0)
    unsent = collections.deque(messages)
    batch_size = len(messages) // (KILL_COUNT + 1)
    for _ in range(KILL_COUNT):
        row_count = count_rows()
        with run_process(sys.executable, *command, "--every", 0.05) as process:
            for _ in range(batch_size // 2):
                send_message(unsent.popleft())
            wait_until(lambda row_count=row_count: count_rows() > row_count, process)
            for _ in range(generator.randrange(batch_size // 2)):
                send_message(unsent.popleft())
                time.sleep(0.001)
    for message in unsent:
        send_message(message)
    with run_process(sys.executable, *command, "--every", 0.05) as process:
        wait_until(is_complete, process)


@pytest.fixture
def valkey_url(tmp_path):
    port = find_free_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", tmp_path]
    with run_process("valkey-server", *options) as process:
        wait_until(lambda: is_listening(port), process)
        yield f"redis://127.0.0.1:{port}"


def compute_sensor_rows(readings):
    rows = []
    values_by_window = collections.defaultdict(list)
    latest_times = {}
    for reading in readings:
        sensor = reading["sensor"]
        values_by_window[sensor, reading["time"] // 60 * 60].append(reading["value"])
        latest_times[sensor] = reading["time"]
        if reading["value"] > 90:
            rows.append(("alert", sensor, reading["time"], reading["value"]))
    for (sensor, start), values in values_by_window.items():
        if start + 60 <= latest_times[sensor]:
            rows.append(("mean", sensor, start, sum(values) / len(values)))
    return sorted(rows)


def test_redis_job_inserts_each_row_once_and_acknowledges_every_entry(valkey_url, tmp_path):
    generator = random.Random(1)
    clocks = {"a": 0, "b": 10_000, "c": 500}
    readings = []
    for sensor in generator.choices(list(clocks), k=3000):
        clocks[sensor] += generator.randrange(1, 20)
        readings.append(
            {"sensor": sensor, "time": clocks[sensor], "value": generator.randrange(100)}
        )
    expected = compute_sensor_rows(readings)
    database_path = tmp_path / "sensors.db"

    def read_rows():
        with contextlib.closing(sqlite3.connect(database_path)) as connection:
            if not connection.execute("PRAGMA table_info(results)").fetchall():
                return []
            return sorted(connection.execute("SELECT kind, sensor, time, value FROM results"))

    def is_complete():
        (group,) = client.xinfo_groups("readings")
        return group["pending"] == group["lag"] == 0 and len(read_rows()) >= len(expected)

    with redis.from_url(valkey_url) as client:
        run_with_kills(
            [EXAMPLES / "redis_alerts.py", valkey_url, database_path],
            readings,
            lambda reading: client.xadd("readings", reading),
            lambda: len(read_rows()),
            is_complete,
        )
    assert read_rows() == expected


def test_kafka_job_writes_each_event_once_in_order_of_time(tmp_path):
    producer = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
    metadata = producer.list_topics("events", timeout=30)
    (broker,) = metadata.brokers.values()
    assert broker.host == "127.0.0.1"
    servers = f"{broker.host}:{broker.port}"
    partitions = sorted(metadata.topics["events"].partitions)
    assert len(partitions) > 1
    generator = random.Random(2)
    event_partitions = generator.choices(partitions, [1 + 3 * p for p in partitions], k=2000)
    events = [
        {"time": index // 3, "partition": partition, "index": index}
        for index, partition in enumerate(event_partitions)
    ]
    streams = [[event for event in events if event["partition"] == p] for p in partitions]
    merged = list(heapq.merge(*streams, key=lambda event: event["time"]))
    # The merge cannot continue past the last event of any partition.
    expected = merged[: min(merged.index(stream[-1]) for stream in streams) + 1]
    output_path = tmp_path / "events.jsonl"
    monitor = confluent_kafka.Consumer({"bootstrap.servers": servers, "group.id": "kafka_merge"})

    def send_event(event):
        producer.produce("events", json.dumps(event), partition=event["partition"])

    def count_rows():
        return output_path.read_bytes().count(b"\n") if output_path.exists() else 0

    def is_complete():
        requests = [confluent_kafka.TopicPartition("events", p) for p in partitions]
        offsets = [partition.offset for partition in monitor.committed(requests, timeout=30)]
        return count_rows() >= len(expected) <= sum(offsets)

    with contextlib.closing(monitor):
        command = [EXAMPLES / "kafka_merge.py", servers, "events", output_path]
        run_with_kills(command, events, send_event, count_rows, is_complete)
    assert list(map(json.loads, output_path.read_text().splitlines())) == expected


def test_event_stream_resumes_from_last_event_id_and_closes_its_file(tmp_path):
    path = tmp_path / "events.jsonl"
    path.write_text('{"n": 0}\n{"n": 1}\n{"n": 2}\n')
    port = find_free_port()
    url = f"http://127.0.0.1:{port}/events"

    def read_events(lines, count):
        fields = (line.split(": ", 1) for line in lines if line.startswith(("id", "data")))
        events = map(dict, itertools.islice(itertools.batched(fields, 2, strict=True), count))
        return [(event["id"], json.loads(event["data"])["n"]) for event in events]

    def is_file_open():
        return any(file.path == str(path) for file in psutil.Process(server.pid).open_files())

    command = [sys.executable, EXAMPLES / "server_sent_events.py", path, "--port", port]
    with run_process(*command) as server, httpx.Client(timeout=30, trust_env=False) as client:
        wait_until(lambda: is_listening(port), server)
        with client.stream("GET", url) as response:
            lines = response.iter_lines()
            assert read_events(lines, 2) == [("0", 0), ("1", 1)]
            assert is_file_open()
        wait_until(lambda: not is_file_open(), server)
        with client.stream("GET", url, headers={"Last-Event-ID": "1"}) as response:
            lines = response.iter_lines()
            assert read_events(lines, 1) == [("2", 2)]
            with path.open("a") as file:
                file.write('{"n": 3}\n')
            assert read_events(lines, 1) == [("3", 3)]
        wait_until(lambda: not is_file_open(), server)
        assert client.get(url, headers={"Last-Event-ID": "x"}).status_code == 422
