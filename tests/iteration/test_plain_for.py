"""Plain `for` in a running loop, after a fork, beside a blocking step, and under Ctrl-C."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

import aiopipe as ap
from tests.support.helpers import make_async

posix = pytest.mark.skipif(os.name != "posix", reason="it forks or sends signals")

BACKGROUNDS = {
    "prefetch": lambda ds, fn: ds.map(fn).prefetch(4),
    "thread": lambda ds, fn: ds.map(fn).prefetch(4, thread=True),
    "async calls": lambda ds, fn: ds.map(make_async(fn), concurrency=4),
    "threads": lambda ds, fn: ds.map(fn, concurrency=4),
    "interleave": lambda ds, fn: ds.interleave(
        lambda x: ap.range(x, x + 1).map(fn), 4, concurrency=4
    ),
}
each_background = pytest.mark.parametrize("background", BACKGROUNDS.values(), ids=BACKGROUNDS)


@each_background
async def test_plain_for_does_not_use_running_loop(background):
    loop = asyncio.get_running_loop()
    tasks = asyncio.all_tasks()
    seen = []
    for x in background(ap.range(9), abs):
        assert (asyncio.get_running_loop(), asyncio.all_tasks()) == (loop, tasks)
        seen.append(await asyncio.sleep(0, x))
    assert seen == list(range(9))


async def test_plain_for_runs_inside_function_of_another_pipeline():
    def total(n):
        return sum(ap.range(n).map(make_async()).prefetch(2))

    ds = ap.range(4).map(total).prefetch(2)
    assert list(ds) == await ds.collect() == [0, 0, 1, 3]


@each_background
def test_plain_for_prefetches_while_body_blocks(background):
    produced_events = [threading.Event() for _ in range(40)]
    with background(ap.range(40), lambda x: produced_events[x].set() or x).iterator() as iterator:
        for x in itertools.islice(iterator, 39):
            assert produced_events[x + 1].wait(10)


@each_background
def test_checkpoints_are_exact_while_workers_are_busy(background):
    def build():
        return background(ap.range(90).shuffle(8, seed=0), abs).batch(3, collate=list)

    with build().iterator() as iterator:
        batches, blobs = zip(*[(batch, iterator.checkpoint()) for batch in iterator], strict=True)
    assert list(batches) == list(build())
    for position in range(0, 30, 3):
        assert tuple(build().iterator(blobs[position])) == batches[position + 1 :]


def start_script(*scripts):
    code = "import asyncio, os, signal, sys, threading, time\nimport aiopipe as ap\n"
    code += "\n".join(map(textwrap.dedent, scripts))
    # Python warns of any fork in a process that has threads.
    command = [sys.executable, "-u", "-Werror", "-Wignore:This process", "-c", code]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True, **pipes)


def wait_for_output(process):
    with process:
        try:
            output, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, "")
    return output.splitlines()


FORK = """
    def in_child(action):
        if (pid := os.fork()) == 0:
            signal.alarm(20)
            try:
                action()
            except RuntimeError as error:
                print(error)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
"""


@posix
@pytest.mark.slow
def test_plain_for_runs_after_fork_of_parent_with_threads_and_processes(tmp_path):
    (path := tmp_path / "numbers.jsonl").write_text("\n".join(map(str, range(100))))
    script = f"""
        ds = ap.read_jsonl({str(path)!r}).map(abs, concurrency=2).prefetch(2, thread=True)
        ds = ds.map(abs, executor="process", concurrency=1, max_ahead=2).prefetch(2)
        print(sum(ds))
        with ds.iterator() as running:
            next(running)
            in_child(lambda: print(sum(ds), sum(asyncio.run(ds.collect()))))
            print(sum(running))
    """
    assert wait_for_output(start_script(FORK, script)) == ["4950", "4950 4950", "4950"]


@posix
def test_plain_for_runs_after_fork_inside_running_loop():
    script = """
        async def main():
            ds = ap.range(100).map(lambda x: asyncio.sleep(0, x), concurrency=2).prefetch(2)
            async with ds.iterator() as running:
                await anext(running)
                in_child(lambda: print(sum(ds)))
                print(sum([x async for x in running]))

        asyncio.run(main())
    """
    assert wait_for_output(start_script(FORK, script)) == ["4950", "4950"]


@posix
def test_inherited_iterator_is_rejected_in_child_and_continues_in_parent():
    script = """
        with ap.range(100).prefetch(2).iterator() as running:
            next(running)
            in_child(lambda: sum(running))
            in_child(running.close)
            print(sum(running))
    """
    error_message, total = wait_for_output(start_script(FORK, script))
    assert ("before a fork" in error_message, total) == (True, "4950")


def test_long_wait_runs_no_step(monkeypatch):
    rounds = []
    steps = []
    release = threading.Event()
    monkeypatch.setattr("aiopipe.iteration.sync_bridge._WAKE_INTERVAL_SECONDS", 0.001)

    def while_blocked():
        rounds.append(len(steps))
        if len(rounds) == 5:
            release.set()

    with ap.range(1).map(lambda _: release.wait(), concurrency=2).iterator() as iterator:
        step = iterator.step
        iterator.step = lambda: steps.append(None) or step()
        iterator.report_blocking_wait = while_blocked
        assert next(iterator)
    assert len(set(rounds[:5])) == 1


INTERRUPTED = """
    import multiprocessing

    def stall():
        os.write(1, b"stalled\\n")
        return 600

    async def wait_forever(x):
        return await asyncio.sleep(stall() if x == 3 else 0, x)

    def blocks(x):
        time.sleep(stall() if x == 3 else 0)
        return x

    def build(wait_forever, blocks):
        return {pipeline}

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    seen = []
    try:
        with build(wait_forever, blocks).iterator() as iterator:
            for x in iterator:
                seen.append(x)
                if x == 2:
                    os.write(1, b"seen\\n")
                    {step}
    except KeyboardInterrupt:
        seen += build(abs, abs).iterator(iterator.checkpoint())
        print(seen == list(range(9)), multiprocessing.active_children())
"""


@posix
@pytest.mark.parametrize(
    ("pipeline", "step"),
    [
        ("ap.range(9).map(wait_forever)", "pass"),
        ("ap.range(9).map(wait_forever).prefetch(2)", "pass"),
        ("ap.range(9).map(wait_forever).prefetch(2, thread=True)", "time.sleep(600)"),
        ("ap.range(9).map(wait_forever, concurrency=2)", "pass"),
        ("ap.range(9).map(blocks, concurrency=2)", "pass"),
        ("ap.range(9).map(blocks, concurrency=2, executor='process')", "pass"),
    ],
)
@pytest.mark.slow
def test_ctrl_c_closes_iterator_and_checkpoint_is_exact(pipeline, step):
    process = start_script(INTERRUPTED.format(pipeline=pipeline, step=step))
    assert sorted(process.stdout.readline() for _ in range(2)) == ["seen\n", "stalled\n"]
    threading.Event().wait(0.25)  # The child must have started waiting.
    os.killpg(process.pid, signal.SIGINT)  # As a terminal does: its worker processes get it too.
    assert wait_for_output(process) == ["True []"]
