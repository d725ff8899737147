import copy

import pytest
import torch

import gpulab as gl
from tests.importing.architectures import stirred
from tests.importing.test_modules import Model


def test_compare_finds_the_first_layer_and_changes_neither_model():
    theirs, x = stirred(Model()), torch.randn(5, 4)
    ours, before = gl.from_torch(theirs, x), copy.deepcopy(theirs.state_dict())
    assert gl.compare(ours, theirs, x).first is None
    assert all(torch.equal(x, before[name]) for name, x in theirs.state_dict().items())
    assert gl.get_float32_convolution_precision() == "high"
    assert theirs.head.weight.grad is None and ours.blocks[0].norm.num_batches_tracked.item() == 0
    ours.blocks[1].norm.bias.detach().add_(1)
    found = gl.compare(ours, theirs, x)
    assert found.first.name == "blocks.1.norm" and "weights differ" in repr(found)


def test_compare_pairs_a_port_by_hand_and_finds_a_wrong_gradient():
    class Leaky(gl.nn.Module):
        def forward(self, x):
            return x + (x.relu() - x).detach()

    theirs = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    ours = gl.nn.Sequential({"up": gl.nn.Linear(4, 4), "act": Leaky(), "down": gl.nn.Linear(4, 2)})
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    found = gl.compare(ours, theirs, x := torch.randn(5, 4))
    assert (found.first.name, found.first.their_name, found.unpaired) == ("up", "0", ["act"])
    assert found.first.output < 1e-5 < found.first.gradient and "outputs agree" in found.verdict()
    assert not gl.compare(ours, theirs, x, names={"act": "1"}).unpaired
    with pytest.raises(TypeError, match="ours comes first"):
        gl.compare(theirs, ours, x)


def test_a_nan_in_one_model_is_called_so():
    theirs, x = torch.nn.Linear(3, 2), torch.ones(1, 3)
    ours = gl.from_torch(theirs, (x,))
    theirs.bias.data[0] = float("nan")
    assert "output has NaN or infinities in other places" in gl.compare(ours, theirs, x).verdict()
