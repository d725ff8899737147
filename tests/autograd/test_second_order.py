"""create_graph=True beyond single ops, which the op table covers."""

import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab.bench.case import GPULAB, Library
from tests.helpers import assert_close

X = np.random.default_rng(0).uniform(0.3, 1.2, (3, 4)).astype(np.float32)


def written_in_place(lib, x):
    y = x.sin()
    row = y[0]
    y[:, 1:3] *= x[:, :2]
    return (y * row).square()


def cubed_by_hand(lib, x):
    class Cube(lib.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x**3
            ctx.save_for_backward(x, y)
            return y

        @staticmethod
        def backward(ctx, g):
            x, y = ctx.saved_tensors
            return 3 * g * y / x

    return Cube.apply(x.tanh())


def layer_norm(lib, x):
    if lib is GPULAB:
        return lib.F.layer_norm(x, (4,), x[0], x[1])
    # PyTorch's own takes its statistics for constants from the third derivative on.
    return (x - x.mean(1, True)) / (x.var(1, False, True) + 1e-5).sqrt() * x[0] + x[1]


FUNCTIONS = {
    "in place": written_in_place,
    "Function": cubed_by_hand,
    "var": lambda lib, x: x.var(1).sqrt() * x.std(),
    "powers": lambda lib, x: x**x + 2**x + x**1 + x**3,
    "attention": lambda lib, x: lib.F.scaled_dot_product_attention(x, x, x, is_causal=True).square(),
    "loss": lambda lib, x: lib.F.cross_entropy(x @ x.T, lib.tensor([0, -100, 2]), label_smoothing=0.1).exp(),
    "norm": lambda lib, x: lib.F.linear(layer_norm(lib, x), x, x[:, 0]).softmax(-1)[:, 0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_third_derivatives(name):
    def derivatives(lib, dtype):
        x = lib.tensor(X, dtype=dtype, requires_grad=True)
        found = [FUNCTIONS[name](lib, x)]
        for _ in range(3):
            found += lib.autograd.grad((found[-1] * found[-1].detach().sin()).sum(), x, create_graph=True)
        return found

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = derivatives(Library(torch), torch.float64)
    for actual, value in zip(derivatives(GPULAB, gl.float32), expected, strict=True):
        assert_close(actual, value, 1e-3)  # each order passes its error through a sine of its own value


@pytest.mark.parametrize("dtype", [None, gl.bfloat16, gl.float16], ids=repr)
def test_a_gradient_penalty_trains_captured_and_under_autocast(dtype):
    def penalty(lib, critic, x):
        (slope,) = lib.autograd.grad(critic(x).sum(), x, create_graph=True)
        return (slope.norm(2, 1) - 1).square().mean()

    torch.manual_seed(0)
    theirs, ours = (nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)) for nn in (torch.nn, gl.nn))
    ours.load_state_dict(theirs.state_dict())
    penalty(torch, theirs, torch.tensor(X, requires_grad=True)).backward()

    @gl.capture
    def step(x):
        ours.zero_grad()
        with gl.autocast(dtype is not None, dtype):
            loss = penalty(gl, ours, x.detach().requires_grad_())
        loss.backward()

    for _ in range(3):
        step(gl.tensor(X))
    for layer in (0, 2):
        assert_close(ours[layer].weight.grad, theirs[layer].weight.grad, 3e-2 if dtype else 1e-5)


def test_backward_leaves_gradients_with_a_graph():
    x = gl.tensor(X, requires_grad=True)
    (x**3).sum().backward(create_graph=True)
    (x**2).sum().backward(create_graph=True)
    assert_close(gl.autograd.grad(x.grad.sum(), x)[0], 6 * X + 2, 1e-5)


def test_only_the_way_to_the_inputs_is_run():
    w, other = gl.tensor(X, requires_grad=True), gl.tensor(X, requires_grad=True)
    hidden = w.exp()
    other.register_hook(lambda g: pytest.fail("its gradient was not asked for"))
    gl.autograd.grad((hidden * other).sum(), hidden)
    (hidden * other).sum().backward(inputs=[w, hidden])  # exp's part of the graph is still there
    assert_close(w.grad, X * np.exp(X), 1e-5)
    assert_close(hidden.grad, X, 0)
    assert other.grad is None


class SavesItsSlope(gl.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


class Once(SavesItsSlope):
    @staticmethod
    @gl.autograd.function.once_differentiable
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (SavesItsSlope.apply, "SavesItsSlope"),
        (Once.apply, "Once"),
    ],
)
def test_a_missing_second_derivative_is_refused_by_name(function, name):
    x = gl.tensor(X, requires_grad=True)
    (slope,) = gl.autograd.grad((function(x) + x**3).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"{name}.* has no second derivative"):
        slope.sum().backward()


def test_jacobians_and_hessians():
    def results(lib):
        a, b, functional = lib.tensor(X[0]), lib.tensor(X[1:]), lib.autograd.functional
        pairs = functional.jacobian(lambda a, b: (a * b, a.exp()), (a, b))
        return [*pairs[0], *pairs[1], functional.hessian(lambda a: a.logsumexp(0), a)]

    for actual, value in zip(results(gl), results(torch), strict=True):
        assert_close(actual, value, 1e-5)
