"""What happens where one library's tensors, layers and functions meet the other's."""

import operator

import numpy as np
import pytest
import torch

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn

CALLS = {
    "linear": lambda f, x, w: f(x, w(3, 4), w(3)),
    "layer_norm": lambda f, x, w: f(x, (4,), w(4), w(4)),
    "rms_norm": lambda f, x, w: f(x, (4,), w(4)),
    "batch_norm": lambda f, x, w: f(x, w(4), w(4), w(4), w(4)),
}


def values(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape))) + 0.5


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.nn.Parameter])
@pytest.mark.parametrize("name", CALLS)
def test_weights_may_be_arrays_or_pytorchs(name, convert):
    x, ours = values(2, 4).requires_grad_(), gl.tensor(values(2, 4), requires_grad=True)
    expected = CALLS[name](getattr(torch.nn.functional, name), x, values)
    found = CALLS[name](getattr(F, name), ours, lambda *shape: convert(values(*shape)))
    for result in (expected, found):
        result.square().sum().backward()
    np.testing.assert_allclose(found.numpy(), expected.detach(), atol=1e-4)
    np.testing.assert_allclose(ours.grad.numpy(), x.grad, atol=1e-4)


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_running_statistics_that_could_not_be_updated_are_refused(make):
    x = gl.ones(2, 4, 3)
    with pytest.raises(TypeError, match="batch_norm: cannot update running statistics"):
        F.batch_norm(x, make(4), make(4), training=True)
    with pytest.raises(TypeError, match="instance_norm: cannot update running statistics"):
        F.instance_norm(x, gl.ones(4), make(4))


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("cross_entropy", lambda x: torch.nn.CrossEntropyLoss()(x, torch.tensor([0, 1]))),
        ("linear", lambda x: torch.nn.Linear(4, 2)(x)),
        ("__getitem__", lambda x: torch.eye(2)[gl.tensor([0, 1])]),  # it would take that for [0, 1], one element
        ("cat", lambda x: torch.cat([x, x])),
        ("softmax", lambda x: torch.softmax(input=x, dim=0)),
    ],
)
def test_pytorchs_functions_say_whose_tensor_it_is(name, call):
    with pytest.raises(TypeError, match=f"PyTorch's {name} was given a gpulab tensor"):
        call(gl.ones(2, 4))


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lt", "eq", "iadd"]
)
def test_an_operator_with_pytorchs_tensor_on_the_left_is_ours(name):
    op, right = getattr(operator, name), values(2, 2) * 0.7
    found = op(values(2, 2), gl.tensor(right))
    assert isinstance(found, gl.Tensor)
    np.testing.assert_allclose(found.numpy(), op(values(2, 2), right), rtol=1e-5)


def test_pytorch_loads_our_state_dict():
    ours, theirs = nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4)
    ours(values(3, 4))
    theirs.load_state_dict(ours.state_dict())
    for key, value in ours.state_dict().items():
        assert torch.equal(theirs.state_dict()[key], torch.as_tensor(value))


def test_what_would_never_be_trained_is_refused():
    model = nn.Sequential({"head": nn.Linear(4, 2)})
    with pytest.raises(TypeError, match=r"head: .*Linear is PyTorch's"):
        model.head = torch.nn.Linear(4, 3)
    with pytest.raises(TypeError, match="scale: the parameter is PyTorch's"):
        model.scale = torch.nn.Parameter(torch.ones(1))
    assert list(model.state_dict()) == ["head.weight", "head.bias"]
    with pytest.raises(TypeError, match=r"Adam: got PyTorch's .*gl\.from_torch"):
        gl.optim.Adam(torch.nn.Linear(4, 2).parameters())
