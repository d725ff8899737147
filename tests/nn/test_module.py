import copy
import pickle

import numpy as np
import pytest
import torch

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from tests.helpers import assert_close


def stack(nn):
    layers = nn.Embedding(11, 6), nn.LayerNorm(6), nn.Linear(6, 7), nn.GELU(), nn.RMSNorm(7, 1e-6), nn.Dropout()
    return nn.Sequential(*layers, nn.LeakyReLU(), nn.SiLU(), nn.Softplus(), nn.Sigmoid(), nn.Flatten(), nn.Softmax(1))


def test_loads_the_state_of_its_pytorch_twin():
    ours, theirs, tokens = stack(nn).eval(), stack(torch.nn).eval(), np.arange(12).reshape(3, 4) % 11
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(model(gl.tensor(tokens)), theirs(torch.tensor(tokens)))
        assert model[2].path == "2" and len(list(model.parameters())) == 6


def test_a_state_that_does_not_fit_changes_nothing():
    layer = nn.Linear(2, 3)
    before = layer.weight.numpy()
    with pytest.raises(ValueError, match=r"bias has shape \(4,\), not \(3,\); extra is unexpected"):
        layer.load_state_dict({"weight": np.zeros((3, 2)), "bias": np.zeros(4), "extra": np.zeros(1)})
    assert np.array_equal(layer.weight.numpy(), before)


def test_tied_weights_are_one_parameter():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    twin = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    model[1].weight, twin[1].weight = model[0].weight, twin[0].weight
    model.load_state_dict(twin.state_dict())
    for lib, each in ((gl, model), (torch, twin)):
        each(lib.tensor([1, 1, 4])).square().sum().backward()
    (tied,) = model.parameters()
    assert_close(tied.grad, twin[0].weight.grad)


def test_branching_layers():
    x, a, b, feed = gl.randn(3, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.SwiGLU(4, 9, bias=True)
    left, right = a(x).numpy(), b(x).numpy()
    assert_close(nn.Residual(a)(x), x.numpy() + left)
    assert_close(nn.Parallel(a, b)(x), np.hstack([left, right]))
    assert_close(nn.Parallel(a, b, combine="add")(x), left + right)
    assert_close(nn.Parallel(a, b, combine="avg")(x), (left + right) / 2)
    assert nn.Parallel(nn.Identity(), nn.ReLU())(gl.ones(2, 3, 4, 5)).shape == (2, 6, 4, 5)
    assert_close(feed(x), feed.down(F.silu(feed.gate(x)) * feed.up(x)))


def test_a_wrong_shape_names_the_layer_and_the_shapes():
    model = nn.Sequential({"body": nn.Sequential(nn.ReLU(), nn.Linear(4, 2))})
    with pytest.raises(ValueError, match=r"(?s)linear: .*\(3, 5\).*\(2, 4\).*in layer body\.1: Linear\(in_features=4"):
        model(gl.ones(3, 5))


def test_half_converts_in_place():
    layer, x = nn.Linear(8, 4), gl.randn(5, 8)
    expected = layer(x)
    assert layer.half()(x.half()).dtype is gl.float16
    assert_close(layer(x.half()), expected, 4e-3)


@pytest.mark.parametrize("name", ["xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_"])
def test_initialisers_have_pytorchs_spread(name):
    ours, theirs = (getattr(lib.nn.init, name)(lib.empty(200, 50, 3)).numpy() for lib in (gl, torch))
    assert ours.std() == pytest.approx(theirs.std(), rel=0.03)


@pytest.mark.parametrize("name", ["MSELoss", "L1Loss", "BCEWithLogitsLoss", "CrossEntropyLoss"])
def test_loss_modules(name):
    x, y = np.random.default_rng(0).random((2, 4, 3), np.float32)
    assert_close(*(getattr(lib.nn, name)(reduction="sum")(lib.tensor(x), lib.tensor(y)) for lib in (gl, torch)))


def test_a_shared_layer_is_one_child_and_runs_twice():
    def facts(lib, nn):
        layer = nn.Linear(1, 1)
        model = nn.Sequential(layer, nn.Tanh(), layer)
        model.load_state_dict({key: lib.full(value.shape, 2.0) for key, value in model.state_dict().items()})
        children = [name for name, _ in model.named_children()]
        return children, len(model), list(model.state_dict()), round(model(lib.ones(1)).item(), 5)

    assert facts(gl, nn) == facts(torch, torch.nn)


def test_relu_in_place_changes_its_input():
    x = gl.tensor([-1.0, 2.0], requires_grad=True)
    hidden = x * 3
    (nn.ReLU(inplace=True)(hidden) + hidden).sum().backward()
    assert (hidden.tolist(), x.grad.tolist()) == ([0, 6], [0, 6])


@pytest.mark.filterwarnings("ignore:.*(no dim|Implicit dimension)")
@pytest.mark.parametrize("rank", range(1, 6))
def test_softmax_with_no_axis_takes_pytorchs(rank):
    x = torch.randn((2, 3, 4, 2, 3)[:rank])
    assert_close(nn.Softmax()(gl.tensor(x)), torch.nn.Softmax()(x))
    assert_close(nn.functional.log_softmax(gl.tensor(x)), torch.nn.functional.log_softmax(x))
