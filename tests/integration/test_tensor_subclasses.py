"""Tensor subclasses keep their class and attributes in checkpoints, caches and copies."""

import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import aiopipe as ap
from aiopipe.checkpoint.codecs import torch as torch_codec
from aiopipe.checkpoint.codecs.core import Encoder, decode
from aiopipe.elements.copying import snapshot
from tests.checkpoint.test_subclasses import restore_value


class TaggedTensor(torch.Tensor):
    pass


def create_boxes(index=0):
    return tv_tensors.BoundingBoxes([[index, 1, 2, 3]], format="XYWH", canvas_size=(10, 20))


def create_tagged_tensor():
    tensor = torch.ones(2).as_subclass(TaggedTensor)
    tensor.tags = ["a"]
    return tensor


VALUES = {
    "boxes": create_boxes(),
    "image": tv_tensors.Image(torch.ones(3, 2, 2, dtype=torch.uint8)),
    "mask": tv_tensors.Mask(torch.ones(2, 2)),
    "parameter": torch.nn.Parameter(torch.ones(2)),
    "frozen parameter": torch.nn.Parameter(torch.ones(2), requires_grad=False),
    "tagged": create_tagged_tensor(),
}


@pytest.mark.parametrize("copy_value", [restore_value, snapshot])
@pytest.mark.parametrize("name", VALUES)
def test_copy_keeps_class_and_attributes(name, copy_value):
    value = VALUES[name]
    copied = copy_value(value)
    assert type(copied) is type(value)
    assert (vars(copied), copied.requires_grad) == (vars(value), value.requires_grad)
    assert torch.equal(copied, value)
    assert copied.data_ptr() != value.data_ptr()


def flip_boxes(boxes):
    return v2.functional.horizontal_flip(boxes).tolist()


def test_restored_boxes_are_transformed_as_boxes():
    dataset = ap.range(8).map(create_boxes).shuffle(4, seed=0).map(flip_boxes)
    with dataset.iterator() as iterator:
        first = next(iterator)
        checkpoint = iterator.checkpoint()
    torch_codec._saved_classes.clear()  # As in a new process.
    assert [first, *dataset.iterator(checkpoint)] == list(dataset)


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_cached_boxes_are_transformed_as_boxes(tmp_path, is_on_disk):
    dataset = ap.range(2).map(create_boxes).cache(tmp_path if is_on_disk else None).map(flip_boxes)
    assert list(dataset) == list(dataset) == [[[18, 1, 2, 3]], [[17, 1, 2, 3]]]


def test_restore_names_a_class_that_is_not_imported():
    encoded = Encoder().encode(create_boxes())
    encoded["v"][0] = "missing.Boxes"
    with pytest.raises(ap.CheckpointError, match=r"missing\.Boxes; import"):
        decode(encoded)


def test_unsupported_attribute_is_rejected():
    tensor = create_tagged_tensor()
    tensor.owner = object()
    with pytest.raises(ap.CheckpointError, match="object"):
        restore_value(tensor)


@pytest.mark.filterwarnings("ignore:.*prototype")
def test_wrapper_subclass_is_rejected():
    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    with pytest.raises(ap.CheckpointError, match="MaskedTensor"):
        restore_value(masked)
