"""Fingerprints of functions that hold the objects of real libraries."""

import json

from tests.operators.cache.test_function_fingerprint import REPORT, run_script

SCRIPT = """
import json, os
import datasets, openai, pandas, polars, pyarrow, tokenizers, torch, transformers
from torchvision.transforms import v2

def create_tokenizer(value):
    model = tokenizers.models.WordLevel({"?": 0, "a": value, "b": 3 - value}, unk_token="?")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model))

def create_model(value):
    torch.manual_seed(value)
    return torch.nn.Sequential(torch.nn.Linear(2, 2)).bfloat16()

def create_dataset(value):
    return datasets.Dataset.from_dict({"x": [value]})

FACTORIES = {
    "tokenizer": create_tokenizer,
    "model": create_model,
    "dataset": create_dataset,
    "stream": lambda value: create_dataset(1).to_iterable_dataset().map(lambda row: {"x": value}),
    "sparse": lambda value: (value * torch.eye(2)).to_sparse(),
    "transform": lambda value: v2.Compose([v2.Resize(value), v2.ToDtype(torch.float32)]),
    "pandas": lambda value: pandas.DataFrame({"x": [value], "y": ["a"]}),
    "polars": lambda value: polars.DataFrame({"x": [value], "y": ["a"]}),
    "arrow": lambda value: pyarrow.table({"x": [value], "y": ["a"]}),
    "client": lambda value: (value, openai.OpenAI(api_key=str(os.getpid()), base_url="http://x.invalid")),
}

def fingerprint(held):
    return fingerprint_function(lambda: held)

results = {name: [fingerprint(create(v)) for v in (1, 2)] for name, create in FACTORIES.items()}
results["root"] = [fingerprint_function(fn) for fn in (pandas.to_datetime, pandas.read_csv)]
print(json.dumps(results))
"""


def test_fingerprint_depends_on_state_and_not_on_the_process(tmp_path):
    first, second = (
        json.loads(run_script(tmp_path / seed, REPORT + SCRIPT, PYTHONHASHSEED=seed))
        for seed in "12"
    )
    assert [name for name in first if first[name] != second[name]] == []
    assert [name for name, (one, two) in first.items() if one == two] == []
