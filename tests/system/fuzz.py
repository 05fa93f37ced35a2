"""A mutation fuzzer for the parsers, run under limits on memory and CPU time.

    python -m tests.system.fuzz CASE_COUNT [SEED]

Each case mutates a valid input of one parser, and recomputes its checksums so that the parser is
reached. A case is a generator that yields its input and the expected exception types, and parses
the input when it is resumed.
"""

import asyncio
import collections
import contextlib
import copy
import faulthandler
import functools
import itertools
import logging
import random
import resource
import shutil
import signal
import sys
import tarfile
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import msgpack
import numpy as np

import aiopipe as ap
from aiopipe.checkpoint.codecs.core import Encoder
from aiopipe.files import braces
from aiopipe.files.index.file_index import DatasetIndex, FileIndex, IndexedFile, frame_index
from aiopipe.inspection import summary
from aiopipe.jobs.status import format_status, read_status
from aiopipe.operators.cache.file_format import CACHE_FILE_NAME, CacheReader, CacheWriter
from aiopipe.serialization.graph import _GraphWriter
from tests.checkpoint.test_checkpoints import VALUES
from tests.contract.table import INPUT_FACTORIES, get_all_cases, remove_data_files
from tests.formats.test_tfrecord import mutate_bytes
from tests.support.binary_files import make_example, make_tar, make_tfrecord
from tests.support.helpers import pack_with_checksum

MAX_BYTES = 1 << 30
MAX_SECONDS = 2

OVERSIZED_VALUES = [range(10**15), np.empty((10**15, 0)), 10**4000, 2**62, 2**31]
SMALL_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    7,
    0.5,
    float("nan"),
    "",
    "x",
    "O",
    "V2000000000",
    b"",
    b"x",
    [],
    {},
]
REPLACEMENTS = [
    Encoder().encode(value) for value in (*OVERSIZED_VALUES * 3, *SMALL_VALUES * 2, *VALUES)
]
REPLACEMENTS += [
    {"$": "array", "v": ["V0", [10**15], b""]},
    {"$": "array", "v": ["V999999999", [9], [b""] * 9]},
]
TEXT_TOKENS = [
    *(bytes([byte]) for byte in b',;\t|"\r\n\0\xff #[]{}\\'),
    *(b"\xef\xbb\xbf", b"\xff\xfe", b"sep=", b"\\ud800", b"9" * 5000, b"[" * 100_000),
]
TAGS = sorted({value["$"] for value in REPLACEMENTS if isinstance(value, dict) and "$" in value})


class CpuTimeout(BaseException):
    pass


def iter_locations(data):
    """Yield `(container, key)` for every value nested in `data`."""
    for key in list(data) if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from iter_locations(data[key])


def mutate_structure(data, rng):
    data = copy.deepcopy(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        container, key = rng.choice(list(iter_locations(data)) or [([0], 0)])
        value = copy.deepcopy(rng.choice(REPLACEMENTS))
        mutation = rng.randrange(10)
        if mutation == 0:
            del container[key]
        elif mutation == 1:
            container[key] = {"$": rng.choice(TAGS), "v": rng.choice([container[key], value])}
        elif mutation == 2:
            container[key] = [container[key], copy.deepcopy(container[key])]
        else:
            container[key] = value
    return data


def create_checkpoint_data(ds, count, **user_state):
    with ds.iterator() as iterator:
        iterator.user_state.update(user_state)
        for _ in range(count):
            with contextlib.suppress(ValueError, StopIteration):
                next(iterator)
        return msgpack.unpackb(iterator.checkpoint())


def fuzz_value(rng, directory):
    data = create_checkpoint_data(
        ap.range(1), 0, value=[rng.choice(VALUES)] * rng.choice([1, 1, 9])
    )
    key = "Iterator:user_state"
    data["state"][key]["value"] = mutate_structure([data["state"][key]["value"]], rng)
    yield data["state"][key], ap.CheckpointError
    ap.range(1).iterator(pack_with_checksum(data))


def fuzz_stage_state(rng, directory):
    case = rng.choice(OPERATOR_CASES)
    input_name = rng.choice(["ready", "prefetched"])
    data = create_checkpoint_data(case.build(INPUT_FACTORIES[input_name]()), rng.randrange(4))
    if rng.random() < 0.2:
        data = mutate_structure(data, rng)
    else:
        data["state"] = mutate_structure(data["state"], rng)
    yield (case.name, data.get("state")), ap.CheckpointError
    with contextlib.suppress(ap.CheckpointError):
        summary.format_summary(summary.summarize_checkpoint(pack_with_checksum(data)))
    with case.build(INPUT_FACTORIES[input_name]()).iterator(pack_with_checksum(data)) as iterator:
        iterator.checkpoint()


def fuzz_oversized_value(build, data):
    yield data["state"], ap.CheckpointError
    with build().iterator(pack_with_checksum(data)) as iterator:
        iterator.checkpoint()


def generate_oversized_cases():
    """Substitute an oversized sequence for each saved value.

    Random mutation rarely selects the one list that a restore iterates over.
    """
    oversized = Encoder().encode(OVERSIZED_VALUES[0])
    for case, input_name, count in itertools.product(
        OPERATOR_CASES, ["ready", "prefetched"], [1, 3]
    ):
        build = functools.partial(case.build, INPUT_FACTORIES[input_name]())
        data = create_checkpoint_data(build(), count)
        for container, key in list(iter_locations(data["state"])):
            value = container[key]
            for container[key] in (oversized, [oversized]):
                yield fuzz_oversized_value(build, data)
            container[key] = value


def fuzz_graph(rng, directory):
    ds = rng.choice(OPERATOR_CASES).build(INPUT_FACTORIES["ready"]())
    writer = _GraphWriter(strict=False)
    writer.add(ds._plan)
    graph = mutate_structure(ds.to_graph(), rng)
    yield graph, ap.GraphError
    ap.from_graph(graph, writer.functions, writer.placeholders)


def fuzz_tfrecord(rng, directory):
    record = make_example(a=[1, -2, 300], b=[1.5], c=[b"xy", b""])
    content = make_tfrecord(mutate_bytes(record, rng) for _ in range(rng.choice([1, 40])))
    content = mutate_bytes(content, rng) if rng.random() < 0.3 else content
    (directory / "records").write_bytes(content)
    yield content, (ValueError, EOFError)
    list(ap.read_tfrecord(directory / "records", example=True).ignore_errors(ValueError))


def fuzz_index(rng, directory):
    arrays = [np.array(values, "<i8").tobytes() for values in ([3, 0, 5], [0, 20, 21, 90])]
    fields = [90, "version", "digest", 90, *arrays]
    position = rng.randrange(len(fields))
    if position >= 4 and rng.random() < 0.8:
        fields[position] = mutate_bytes(fields[position], rng)
    else:
        fields[position] = rng.choice([*SMALL_VALUES, 2**62, 2**64 - 1])
    payload = msgpack.packb(fields)
    payload = mutate_bytes(payload, rng) if rng.random() < 0.3 else payload
    yield payload, ValueError
    index = DatasetIndex([IndexedFile("a", "/a", "a", FileIndex.decode(frame_index(payload)))])
    assert index.get_block_bounds(index.row_count // 8 + 1)[-1] == index.row_count >= 0


def mutate_text(content, rng, tokens):
    """Insert some of `tokens`, each of which may replace a few bytes or characters."""
    for _ in range(rng.choice([1, 1, 2, 5])):
        index = rng.randrange(len(content) + 1)
        content = content[:index] + rng.choice(tokens) + content[index + rng.choice([0, 1, 4]) :]
    return content


def fuzz_tar(rng, directory):
    members = [("é.x", b"1"), ("b" * 120 + ".x", b"2"), ("c.x", b"", tarfile.SYMTYPE)]
    content = bytearray(make_tar(members, rng.choice([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])))
    headers = [start for start in range(0, len(content), 512) if content[start + 257]]
    for _ in range(rng.choice([1, 2, 8])):
        offset = rng.choice([0, 156, 345, rng.randrange(124, 136), rng.randrange(512, 530)])
        content[rng.choice(headers) + offset] = rng.choice(b"\0\x80\xff 0179xLKgS-=\n")
    for start in headers:
        content[start + 148 : start + 156] = b" " * 8
        content[start + 148 : start + 155] = b"%06o\0" % sum(content[start : start + 512])
    content = content[: rng.randrange(len(content))] if rng.random() < 0.1 else content
    (directory / "samples.tar").write_bytes(content)
    yield content.rstrip(b"\0"), (ValueError, EOFError)
    list(ap.read_tar(directory / "samples.tar").ignore_errors(ValueError))


def fuzz_csv(rng, directory):
    content = b"id,score,name\r\n" + b'1,0.5,"a, ""b"""\r\n2,,c\r\n' * rng.choice([1, 40])
    content = mutate_text(content, rng, TEXT_TOKENS)
    (directory / "rows.csv").write_bytes(content)
    types = rng.choice([None, {"id": int, "score": float}])
    rows = ap.read_csv(directory / "rows.csv", types=types, comment=rng.choice([None, "#"]))
    yield content, (ValueError, EOFError)
    list(rows.batch(8).ignore_errors(ValueError))


def fuzz_jsonl(rng, directory):
    content = mutate_text(b'{"id": 1, "tags": ["a", 0.5]}\n' * rng.choice([1, 3]), rng, TEXT_TOKENS)
    (directory / "rows.jsonl").write_bytes(content)
    yield content, ValueError
    list(ap.read_jsonl(directory / "rows.jsonl"))


def fuzz_braces(rng, directory):
    tokens = [*"{},.0?/", "..", "9" * 9, "9" * 5000, "{" * 300, "{a," * 600 + "}" * 600]
    pattern = rng.choice(["", "http://"]) + mutate_text("{a,b{1..3}}-{00..12..3}", rng, tokens)
    yield pattern, ValueError
    # A pattern within the actual limit can take more than `MAX_BYTES`.
    with mock.patch.object(braces, "MAX_MEMBER_COUNT", 1000):
        assert braces.expand_braces(pattern)


def create_empty_directory(parent):
    shutil.rmtree(parent / "case", ignore_errors=True)
    (parent / "case").mkdir()
    return parent / "case"


def fuzz_cache(rng, directory):
    directory = create_empty_directory(directory)
    (directory / "rows.jsonl").write_text('{"id": 1}\n{"id": 2}\n')
    ds = ap.read_jsonl(directory / "rows.jsonl").map(dict).cache(directory / "cache")
    list(ds)
    path = directory / "cache" / CACHE_FILE_NAME
    if rng.random() < 0.2:
        input_data = mutate_bytes(path.read_bytes(), rng)
        path.write_bytes(input_data)
    else:
        with path.open("rb") as file:
            reader = CacheReader(file)
            frames = [reader.header, reader.read_block(reader.start)[0], {}]
        index = rng.randrange(len(frames))
        (input_data,) = mutate_structure([frames[index]], rng)[:1] or [None]
        frames[index] = input_data
        path.unlink()
        with contextlib.closing(CacheWriter(path.parent, "token")) as writer:
            writer.begin(frames[0])
            writer._write_payload(msgpack.packb(frames[1]))
            writer.commit(frames[2])
    yield input_data, ap.CheckpointError
    list(ds)


def fuzz_job_checkpoint(rng, directory):
    directory = create_empty_directory(directory)
    path = directory / "job.ckpt"
    method = rng.choice(["write_jsonl", "write_csv", "write_tfrecord"])
    options = rng.choice([{}, {"max_file_bytes": 1000}])
    stop_numbers = [4]

    async def make_row(number):
        if number in stop_numbers:
            raise ap.StopJob("the first run ends here")
        return {"value": 6 // number}

    def run_job():
        write = getattr(ap.range(6).map(make_row, concurrency=2), method)
        errors = ap.DeadLetter(directory / "failed.jsonl")
        asyncio.run(write(directory / "output", checkpoint=path, errors=errors, **options))

    with contextlib.suppress(ap.StopJob):
        run_job()
    stop_numbers.clear()
    data = msgpack.unpackb(path.read_bytes())
    data["state"] = mutate_structure(data["state"], rng)
    path.write_bytes(pack_with_checksum(data))
    fields = {key: value for key, value in data["state"].items() if key != "Job:position"}
    yield (method, fields), (ap.CheckpointError, FileExistsError)
    with contextlib.suppress(ap.CheckpointError):
        format_status(read_status(str(path), None))
    run_job()


def raise_cpu_timeout(*_):
    raise CpuTimeout


def iter_causes(error):
    while error:
        yield error
        error = error.__cause__ or error.__context__


def run_case(generator, outcomes):
    input_data, expected_errors = next(generator)
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    # A signal handler cannot interrupt a loop in C.
    faulthandler.dump_traceback_later(10 * MAX_SECONDS, exit=True)
    try:
        next(generator, None)
        outcomes[f"{generator.__name__} accepted"] += 1
    except (Exception, CpuTimeout) as error:
        is_out_of_memory = any(isinstance(cause, MemoryError) for cause in iter_causes(error))
        if isinstance(error, expected_errors) and not is_out_of_memory:
            outcomes[f"{generator.__name__} rejected"] += 1
        else:
            outcomes["failures"] += 1
            frame = traceback.extract_tb(list(iter_causes(error))[-1].__traceback__)[-1]
            print(f"{error!r:.150} at {frame.filename}:{frame.lineno} for {input_data!s:.600}")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main(count, seed=0):
    warnings.simplefilter("ignore")
    logging.getLogger("aiopipe").setLevel(logging.ERROR)  # `ignore_errors` logs its total.
    signal.signal(signal.SIGPROF, raise_cpu_timeout)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    cases = [fuzz_value, fuzz_stage_state, fuzz_graph, fuzz_tfrecord, fuzz_index, fuzz_tar]
    cases += [fuzz_csv, fuzz_jsonl, fuzz_braces, fuzz_cache, fuzz_job_checkpoint]
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as directory:
        for index, case in zip(range(count), itertools.cycle(cases)):
            run_case(case(random.Random(f"{seed} {index}"), Path(directory)), outcomes)
    for case in generate_oversized_cases():
        run_case(case, outcomes)
    remove_data_files()
    print(dict(sorted(outcomes.items())))
    # With incorrectly recomputed checksums, every case would be rejected before it is parsed.
    expected = [
        f"{case.__name__} {outcome}"
        for case in (*cases, fuzz_oversized_value)
        for outcome in ("accepted", "rejected")
    ]
    return outcomes["failures"] > 0 or not all(outcomes[name] for name in expected)


OPERATOR_CASES = get_all_cases()

if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
