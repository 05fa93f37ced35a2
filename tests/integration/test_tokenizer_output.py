"""The `BatchEncoding` of a Hugging Face tokenizer as an element."""

import pytest
from transformers import BatchEncoding

import aiopipe as ap
from tests.support.helpers import to_lists


def tokenize(length):
    encoding = BatchEncoding({"ids": [length] * length, "label": length})
    encoding.offsets = list(range(length))
    return encoding


@pytest.mark.parametrize(
    "operator",
    [
        lambda ds: ds.batch(2),
        lambda ds: ds.batch(2, collate=ap.pad(mask=True)),
        lambda ds: ds.bucket_by_length([3], 2),
        lambda ds: ds.pack(4),
        lambda ds: ds.batch(2).map(BatchEncoding).unbatch(),
    ],
)
def test_what_a_tokenizer_gives_is_batched_as_a_dict(operator):
    encodings = ap.range(1, 5).map(tokenize)
    batches = list(operator(encodings))
    assert {type(batch) for batch in batches} == {dict}
    assert to_lists(batches) == to_lists(list(operator(encodings.map(dict))))


async def test_a_retried_call_finds_an_encoding_as_it_was():
    calls = []

    async def use(encoding):
        calls.append((encoding.pop("ids"), encoding.offsets))
        if len(calls) == 1:
            raise ConnectionError

    spec = {"ids": ap.Spec(int, (None,)), "label": ap.Spec(int, ())}
    await ap.range(2, 3).map(tokenize).ensure_spec(spec).map(use, retry=2).collect()
    assert calls == [([2, 2], [0, 1])] * 2
