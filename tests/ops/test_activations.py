"""Activations at their corners and far out, in place, and dropout's masks."""

import numpy as np
import pytest
import torch

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from tests.helpers import assert_close, recorded_steps

POINTS = np.array([-1e30, -100, -6, -3, -1, 0, 1e-6, 1, 3, 6, 20, 1e30], np.float32)
IN_PLACE = ["relu", "relu6", "leaky_relu", "elu", "selu", "hardtanh", "hardsigmoid", "hardswish", "silu", "mish"]


@pytest.mark.parametrize("name", [*IN_PLACE, "logsigmoid"])
def test_corners_and_tails_follow_pytorch(name):
    results = []
    for library in (gl, torch):
        x = library.tensor(POINTS, requires_grad=True)
        y = getattr(library.nn.functional, name)(x)
        y.sum().backward()
        results.append([y.detach().numpy(), x.grad.numpy()])
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(("name", "part"), [*((name, ...) for name in IN_PLACE), ("relu", 1), ("silu", 1)])
def test_in_place_changes_the_input_and_its_gradient(name, part):
    results = []
    for library in (gl, torch):
        x = library.linspace(-4, 4, 12).reshape(3, 4).requires_grad_()
        y = x * 2
        changed = y if part is ... else y[part]
        assert getattr(library.nn.functional, name)(changed, inplace=True) is changed
        y.square().sum().backward()
        results.append((y, x.grad))
    for pair in zip(*results, strict=True):
        assert_close(*pair)


def test_relu_in_place_keeps_no_second_copy_and_has_a_second_derivative():
    x = gl.tensor([-1.0, 2.0], requires_grad=True)
    with recorded_steps() as steps:
        y = F.relu(x * 3, inplace=True)
    assert len(steps) == 1 and y.grad_fn.saved[0].storage is y.storage
    (slope,) = gl.autograd.grad(y.square().sum(), x, create_graph=True)
    assert gl.autograd.grad(slope.sum(), x)[0].tolist() == [0, 18]


def test_in_place_refuses_a_leaf_and_whole_numbers():
    with pytest.raises(RuntimeError, match="leaf"):
        F.relu(gl.ones(2, requires_grad=True), inplace=True)
    with pytest.raises(TypeError, match="silu: a floating-point result"):
        F.silu(gl.arange(2), inplace=True)
    assert F.relu6(gl.tensor([-1, 3, 7]), inplace=True).tolist() == [0, 3, 6]


@pytest.mark.parametrize(
    ("layer", "shape", "lead"),
    [(nn.Dropout1d, (200, 3), 1), (nn.Dropout2d, (20, 10, 3, 2), 2), (nn.Dropout3d, (20, 10, 1, 2, 2), 2)],
)
def test_dropout_of_channels_keeps_or_drops_each_whole(layer, shape, lead):
    x = gl.ones(shape)
    assert layer(0.25).eval()(x) is x
    assert layer(0.25, inplace=True)(x) is x
    channels = x.flatten(lead).flatten(0, lead - 1).numpy()
    assert (channels == channels[:, :1]).all() and set(np.unique(channels)) == {0, np.float32(4 / 3)}
    assert 0.12 < (channels == 0).mean() < 0.38  # four standard errors


def test_hard_gumbel_softmax_draws_from_the_softmax_and_has_the_soft_gradient():
    logits, results = gl.tensor([[0.1], [0.2], [0.7]]).log().repeat(1, 2000).requires_grad_(), []
    for hard in (False, True):
        gl.manual_seed(0)
        draws = F.gumbel_softmax(logits, 0.5, hard, dim=0)
        results += gl.autograd.grad(draws[0].sum(), logits)
    assert set(np.unique(draws.numpy())) == {0, 1} and results[0].any().item()
    np.testing.assert_allclose(draws.mean(1).numpy(), [0.1, 0.2, 0.7], atol=0.04)  # four standard errors
    assert_close(*results)
