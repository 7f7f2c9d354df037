"""Small tensors are copied in bundles, and each must come back as if it had been copied alone."""

import mmap
from pathlib import Path

import pytest
import torch

import snapshot
from tests import kit

CHANGES = {
    "values": lambda tensor: tensor.add_(1),
    "memory": lambda tensor: setattr(tensor, "data", tensor + 1),
    "strides": lambda tensor: tensor.t_(),
    "shape": lambda tensor: tensor.resize_(1, 2).zero_(),
    "offset": lambda tensor: tensor.as_strided_((2, 2), (2, 1), 1),
    "dtype": lambda tensor: setattr(tensor, "data", tensor.view(torch.int32)),
    "sign": lambda tensor: setattr(tensor, "data", torch._neg_view(tensor)),
    "grown": lambda tensor: tensor.untyped_storage().resize_(1 << 20).fill_(0),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "shared": lambda tensor: tensor.share_memory_().zero_(),
    "trainable": lambda tensor: tensor.requires_grad_().sum().backward(),
}


def facts(tensor):
    return tensor.tolist(), tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.grad


@pytest.mark.parametrize("change", CHANGES)
def test_one_that_has_changed_comes_back_with_its_neighbours(change):
    tensors = [(torch.arange(5.0) + number)[:4].view(2, 2).detach() for number in range(3)]
    expected, point = list(map(facts, tensors)), snapshot.rewindable(tensors)
    for _ in range(2):
        for each in tensors:
            each.mul_(2)
        CHANGES[change](tensors[1])
        point.rewind()
        assert list(map(facts, tensors)) == expected


def test_many_of_mixed_types_come_back_and_can_be_read():
    model, dtypes = kit.Classifier(), (torch.bool, torch.float64, torch.uint8, torch.bfloat16, torch.complex64)
    for number in range(200):
        model.register_buffer(f"b{number}", (torch.rand(number * 101 + 1) * 9).to(dtypes[number % 5]))
    expected = {name: each.clone() for name, each in model.state_dict().items()}
    with snapshot.preserved(kit.make_trainer(), model) as taken:
        for each in model.buffers():
            each.zero_()
        torch.testing.assert_close(dict(taken.model.state_dict()), expected, rtol=0, atol=0)
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def test_views_that_were_replaced_are_views_again():
    views = [each.detach() for each in torch.arange(4.0).expand(2, 4)]
    with snapshot.rewindable(views):
        for each in views:
            each.data = each.double()
    views[0].add_(1)
    assert views[1].tolist() == [1, 2, 3, 4]


def test_a_rewind_does_not_spoil_a_graph():
    weight = torch.ones(2, requires_grad=True)
    loss = weight.square().sum()
    with snapshot.rewindable(weight):
        weight.data.add_(1)
    loss.backward()
    assert weight.grad.tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_read_only_memory_is_not_written_to():
    Path("rows").write_bytes(b"abcd")
    with open("rows", "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    tensors = [torch.frombuffer(pages, dtype=torch.uint8), torch.zeros(1)]
    with snapshot.rewindable(tensors):
        tensors[1].add_(1)
    assert [each.tolist() for each in tensors] == [list(b"abcd"), [0]]


@pytest.mark.parametrize("change", [torch.nn.Module.zero_grad, torch.nn.Module.double, torch.nn.Module.eval])
def test_gradients_come_back(change):
    layer = torch.nn.Linear(2, 1)
    layer(torch.ones(2)).backward()
    with snapshot.rewindable(layer):
        layer(torch.ones(2)).backward()
        change(layer)
    torch.testing.assert_close([each.grad for each in layer.parameters()], [torch.ones(1, 2), torch.ones(1)])
