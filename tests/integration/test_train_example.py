"""End-to-end tests of examples/train.py, which is killed and resumed."""

import shutil
import sys

import pytest
from tokenizers import Tokenizer

import aiopipe as ap
from tests.system.test_examples import run_example, start_example

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback interface"),
    pytest.mark.timeout(600),
]


def test_killed_run_resumes_on_two_ranks_and_on_three(tmp_path):
    options = (tmp_path / "run", "--documents", "1500", "--every", "10")
    expected_data, expected_weights = run_example("train.py", *options)
    tokenizer = Tokenizer.from_file(str(tmp_path / "run/tokenizer.json"))
    rows = [*ap.read_parquet(tmp_path / "run/sums.parquet")]
    rows += ap.read_jsonl(tmp_path / "run/stories.jsonl")
    token_count = sum(len(tokenizer.encode(row["text"])) + 1 for row in rows)
    assert expected_data.startswith(f"Trained on {token_count} tokens")

    checkpoint_path = tmp_path / "run/checkpoint.pt"
    checkpoint_path.unlink()
    with start_example("train.py", *options) as process:
        assert "Saved step 10\n" in process.stderr
        process.kill()
        assert process.communicate()[0] == ""
    shutil.copy(checkpoint_path, tmp_path / "killed.pt")
    message, data, weights = run_example("train.py", *options)
    assert message.startswith("Resuming after step")
    assert (data, weights) == (expected_data, expected_weights)

    shutil.copy(tmp_path / "killed.pt", checkpoint_path)
    assert run_example("train.py", *options, "--ranks", "3")[:2] == [message, expected_data]
