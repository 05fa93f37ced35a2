"""Tensors in batches, buffers and checkpoints."""

import collections
import io
import subprocess
import sys

import numpy as np
import pytest
import torch

import aiopipe as ap
from aiopipe.torch import collate, to_tensors
from tests.system.test_examples import ROOT

MATRIX = torch.arange(6.0).reshape(2, 3)
TENSORS = {
    "plain": MATRIX,
    "bfloat16": MATRIX.bfloat16() / 3,
    "float8": MATRIX.to(torch.float8_e4m3fn),
    "bool": MATRIX > 2,
    "transposed": MATRIX.T,
    "strided": MATRIX[:, 1],
    "expanded": torch.ones(1).expand(2, 2),
    "conjugate": torch.tensor([1 + 2j]).conj(),
    "0-d": torch.tensor(2**62 + 1),
    "empty": torch.empty(0, 3, dtype=torch.int16),
    "leaf with gradient": MATRIX.clone().requires_grad_(),
    "result with gradient": MATRIX.clone().requires_grad_() * 2,
    "parameter": torch.nn.Parameter(MATRIX),
}


def create_buffering_dataset(value):
    """Return a dataset whose window buffer holds `value` after the first element."""
    return ap.range(3).map(lambda _: {"x": value}).window(2, 1, collate=list)


def round_trip_tensor(value):
    iterator = create_buffering_dataset(value).iterator()
    restored_iterator = create_buffering_dataset(None).iterator()
    next(iterator)
    file = io.BytesIO()
    torch.save({"data": iterator.state_dict()}, file)
    restored_iterator.load_state_dict(
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)["data"]
    )
    return next(restored_iterator)[0]["x"]


def assert_tensors_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)
def test_buffered_tensor_round_trips_through_torch_save(tensor):
    actual = round_trip_tensor(tensor)
    assert_tensors_equal(actual, tensor)
    assert actual.requires_grad == tensor.requires_grad


def test_view_is_saved_without_its_base_storage():
    iterator = create_buffering_dataset(torch.zeros(1_000_000)[:2]).iterator()
    next(iterator)
    assert len(iterator.checkpoint()) < 2000


def test_sparse_tensor_is_rejected_and_iterator_stays_usable():
    iterator = create_buffering_dataset(MATRIX.to_sparse()).iterator()
    next(iterator)
    with pytest.raises(ap.CheckpointError, match=r"Window.*make it dense"):
        iterator.checkpoint()
    assert len(list(iterator)) == 2


def test_restoring_a_tensor_does_not_import_torch():
    iterator = create_buffering_dataset(MATRIX).iterator()
    next(iterator)
    code = (
        "import sys, aiopipe as ap\n"
        "ap.range(3).map(abs).window(2, 1, collate=list).iterator(sys.stdin.buffer.read())"
    )
    command = [sys.executable, "-c", code]
    child = subprocess.run(command, input=iterator.checkpoint(), cwd=ROOT, capture_output=True)
    assert b"import torch before restoring" in child.stderr


async def test_retry_receives_unmodified_tensor():
    failures = [OSError()]

    async def double_and_fail_once(tensor):
        tensor *= 2
        if failures:
            raise failures.pop()
        return tensor.tolist()

    dataset = ap.range(1).map(lambda _: torch.ones(2))
    assert await dataset.map(double_and_fail_once, retry=ap.Retry(2, backoff=0)).collect() == [
        [2, 2]
    ]


def test_restore_rejects_changed_tensors():
    checkpoint = ap.from_iterable([MATRIX.bfloat16()]).iterator().checkpoint()
    assert len(list(ap.from_iterable([MATRIX.bfloat16()]).iterator(checkpoint))) == 1
    with pytest.raises(ap.CheckpointError):
        ap.from_iterable([MATRIX.bfloat16() + 1]).iterator(checkpoint)


@pytest.mark.parametrize("source", [ap.from_iterable, ap.from_arrays])
def test_tensor_source_is_fingerprinted_and_never_mutated(source):
    data = MATRIX.clone()
    checkpoint = source(data).iterator().checkpoint()
    for row in source(data):
        row += 1
    assert_tensors_equal(data, MATRIX)
    with pytest.raises(ap.CheckpointError):
        source(data + 1).iterator(checkpoint)


def test_allocated_bytes_counts_the_elements_of_tensors():
    assert ap.allocated_bytes({"x": MATRIX.bfloat16(), "y": [MATRIX[:, 1], torch.tensor(1)]}) == 28
    assert ap.allocated_bytes(torch.eye(100).to_sparse()) == 100 * (4 + 2 * 8)


def test_stack_converts_tensors_to_arrays_or_raises():
    stacked = ap.stack([MATRIX.T, MATRIX.T])
    assert (stacked.dtype, stacked.tolist()) == (np.float32, [MATRIX.T.tolist()] * 2)
    assert ap.stack([torch.tensor(1), 2]).tolist() == [1, 2]
    for name in ("bfloat16", "leaf with gradient"):
        with pytest.raises(ValueError, match="collate"):
            ap.stack([TENSORS[name]] * 2)


@pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)
def test_collate_stacks_any_tensor_and_unbatch_inverts_it(tensor):
    batches = ap.from_iterable([tensor] * 2).batch(2, collate=collate)
    [batch] = batches
    assert (len(batch), batch.requires_grad) == (2, tensor.requires_grad)
    assert_tensors_equal(list(batches.unbatch()), [tensor] * 2)


def test_collate_preserves_structure_and_non_numeric_leaves():
    Row = collections.namedtuple("Row", "features label")
    batch = collate([Row({"x": np.ones(2, np.float32), "id": n}, "cat") for n in range(3)])
    assert_tensors_equal(batch.features, {"x": torch.ones(3, 2), "id": torch.arange(3)})
    assert batch.label == ["cat"] * 3


def test_collate_is_lossless():
    with pytest.raises(ValueError, match=r"element\['x'\].*shape"):
        collate([{"x": torch.ones(1)}, {"x": torch.ones(2)}])
    assert collate([torch.tensor(2**24 + 1), torch.tensor(0.5)]).tolist() == [2**24 + 1, 0.5]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(4)[::-1],
        np.arange(4)[:1][::-1],
        np.arange(4, dtype=">i4"),
        np.frombuffer(b"abcd", np.uint8),
        np.ones(3, [("a", "i1"), ("b", "f8")])["b"],
        np.ones(1, [("a", "i1"), ("b", "f8")])["b"],
        np.ones(1, [("b", "f8"), ("a", "i1")])["b"],
        np.arange(4, dtype=np.longlong),
        np.arange(4, dtype=np.ulonglong),
        np.float32(2),
    ],
)
def test_to_tensors_accepts_layouts_that_torch_rejects(array):
    before = array.tolist()
    tensor = to_tensors(array)
    assert (type(tensor), tensor.tolist()) == (torch.Tensor, before)
    tensor.zero_()
    assert array.flags.writeable or array.tolist() == before


def test_to_tensors_skips_unsupported_values():
    others = np.array(["a"]), np.zeros(1, "M8[s]"), np.ma.masked_equal([1, 2], 1), "text", 1
    others += (np.array(["a"], np.dtypes.StringDType()),)
    assert all(actual is other for actual, other in zip(to_tensors(others), others, strict=True))


def test_ensure_spec_checks_tensors_that_numpy_cannot_convert():
    tensors = [torch.ones(2, requires_grad=True), torch.ones(2, device="meta")]
    assert len(list(ap.from_iterable(tensors).ensure_spec(ap.Spec(np.float32, (2,))))) == 2
    bfloat16_dataset = ap.from_iterable([torch.ones(2, dtype=torch.bfloat16)])
    with pytest.raises(ap.SpecError, match="expected shape"):
        list(bfloat16_dataset.ensure_spec(ap.Spec(None, (3,))))


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
def test_from_iterable_accepts_tensors_that_cannot_be_sampled():
    tensors = [torch.eye(2).to_sparse_csr(), torch.nested.nested_tensor([[1.0], [2.0, 3.0]])]
    assert list(map(id, ap.from_iterable(tensors))) == list(map(id, tensors))
