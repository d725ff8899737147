import copy
import re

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


def doubling(library, spoil):
    """A layer whose backward goes through `spoil`."""

    class Double(library.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)
        backward = staticmethod(lambda context, g: spoil(g * 2))

    return type("Doubling", (library.nn.Module,), {"forward": lambda self, x: Double.apply(x)})()


def without_a_row(g):
    g[7] = 0
    return g


@pytest.mark.parametrize(
    ("spoil", "start", "blame"),
    [
        (without_a_row, 0, r"reaches 0 \(Linear\) .* in 2 of 8,192 elements and most at \[7, "),
        (without_a_row, 1, r"reaches the input .* in 2 of 8,192 elements and most at \[7, "),
        (lambda g: None, 0, r"reaches 0 \(Linear\) differs by 1.0e\+00"),
    ],
)
def test_a_backward_that_is_wrong_in_one_row_or_gives_nothing_is_found(spoil, start, blame):
    ours = gl.nn.Sequential(gl.nn.Linear(2, 2), doubling(gl, spoil))
    theirs = torch.nn.Sequential(torch.nn.Linear(2, 2), doubling(torch, lambda g: g))
    ours.load_state_dict(theirs.state_dict())
    assert re.search(blame, gl.compare(ours[start:], theirs[start:], torch.randn(4096, 2)).verdict())


def test_rounding_at_a_kink_is_no_difference():
    ours = gl.nn.Sequential(gl.nn.Linear(1, 1), gl.nn.ReLU()).requires_grad_(False)
    theirs = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ReLU())
    for model, bias in ((ours, -1 - 2e-7), (theirs, -1 + 2e-7)):
        model.load_state_dict({"0.weight": torch.ones(1, 1), "0.bias": torch.tensor([bias])})
    x = torch.linspace(1, 9, 4096)[:, None]
    assert gl.compare(ours, theirs, x).first is None
    assert gl.compare(ours, theirs, x[:100]).first.name == "0"  # one element in a hundred is too many


def test_a_model_that_cannot_give_its_inputs_gradient_is_still_compared():
    class ThroughNumPy(torch.nn.Linear):
        def forward(self, x):
            return super().forward(torch.from_numpy(x.numpy()))

    ours, theirs = gl.nn.Linear(3, 2), ThroughNumPy(3, 2)
    ours.load_state_dict(theirs.state_dict())
    found = gl.compare(ours, theirs, torch.randn(5, 3))
    assert found.first is None and found.layers[0].weight_gradient < 1e-5
    assert found.notes[0].startswith("The gradient of the input is left out")
