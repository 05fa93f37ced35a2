"""examples/api_job.py with the openai SDK: what the server bills after each kind of rerun."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import aiopipe as ap
from tests.support.chat_server import ChatServer

REPOSITORY = Path(ap.__file__).parent.parent
MAX_CALLS_IN_FLIGHT = 64


class ApiJob:
    """A copy of the example in `directory`, with its input."""

    def __init__(self, directory, server):
        self.server = server
        self.directory = directory
        self.script = directory / "api_job.py"
        self.script.write_text((REPOSITORY / "examples" / "api_job.py").read_text())
        self.questions = []

    def append_questions(self, count):
        start = len(self.questions)
        self.questions += [f"What is {index} squared?" for index in range(start, start + count)]
        with (self.directory / "in.jsonl").open("a") as file:
            file.writelines(
                json.dumps({"question": text}) + "\n" for text in self.questions[start:]
            )

    def start_process(self, *arguments):
        environment = {
            **os.environ,
            "OPENAI_API_KEY": os.urandom(8).hex(),  # A new key must not invalidate the cache.
            "OPENAI_BASE_URL": self.server.url,
            "NO_PROXY": "127.0.0.1",
            "PYTHONPATH": str(REPOSITORY),
        }
        command = [sys.executable, self.script, "in.jsonl", "--token-limit=1e9", *arguments]
        return subprocess.Popen(
            command, cwd=self.directory, env=environment, stderr=subprocess.PIPE, text=True
        )

    def count_billed_calls(self, *arguments):
        """Run the job to its end, and return how many calls that cost."""
        start_count = len(self.server.billed_requests)
        with self.start_process(*arguments) as process:
            error_output = process.stderr.read()
        assert process.returncode == 0, error_output
        return len(self.server.billed_requests) - start_count

    def interrupt_run(self, signal_number, billed_count):
        with self.start_process() as process:
            while len(self.server.billed_requests) < billed_count and process.poll() is None:
                time.sleep(0.002)
            process.send_signal(signal_number)
            process.communicate()
        return process.returncode

    def check_outputs(self):
        rejected = self.server.rejected_texts
        answered = [row["question"] for row in ap.read_jsonl(self.directory / "answers.jsonl")]
        assert answered == [text for text in self.questions if text not in rejected]
        failures = ap.read_jsonl(self.directory / "failed.jsonl")
        assert sorted(row["input"]["question"] for row in failures) == sorted(rejected)


@pytest.fixture
def job(tmp_path):
    with ChatServer() as server:
        server.throttle_period = 97
        yield ApiJob(tmp_path, server)


def test_each_rerun_pays_only_for_new_calls(job):
    server = job.server
    job.append_questions(100)
    server.rejected_texts = set(job.questions[5::20])
    server.key_expiry_count = 80
    with job.start_process() as process:
        assert "AuthenticationError" in process.stderr.read()
    server.key_expiry_count = float("inf")
    assert job.count_billed_calls() == 2 * 95 - 80
    job.check_outputs()

    job.append_questions(200)
    assert job.count_billed_calls() == 2 * 200
    job.check_outputs()

    job.script.write_text(job.script.read_text().replace("from 1 to 5", "from 1 to 10"))
    assert job.count_billed_calls("--restart") == 295
    assert all("1 to 10" in prompt for prompt, _ in server.billed_requests[-295:])

    server.rejected_texts = set()
    assert job.count_billed_calls("--restart") == 2 * 5
    job.check_outputs()
    assert server.status_counts[429]


def test_complete_job_of_guide_writes_answers_and_dead_letters(job):
    guide = (REPOSITORY / "docs" / "guides" / "api-jobs.md").read_text(encoding="utf-8")
    script = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[-1]
    job.script.write_text(script.replace("questions.jsonl", "in.jsonl"))
    job.append_questions(40)
    job.server.rejected_texts = {job.questions[5]}
    assert job.count_billed_calls() == 39
    job.check_outputs()


def test_sigterm_repeats_no_call_and_sigkill_only_those_in_flight(job):
    billed_requests = job.server.billed_requests
    job.append_questions(400)
    assert job.interrupt_run(signal.SIGTERM, 100) == 128 + signal.SIGTERM
    assert job.interrupt_run(signal.SIGKILL, 450) == -signal.SIGKILL
    assert len(set(billed_requests)) == len(billed_requests)
    job.count_billed_calls()
    job.check_outputs()
    assert len(billed_requests) <= 2 * 400 + MAX_CALLS_IN_FLIGHT
