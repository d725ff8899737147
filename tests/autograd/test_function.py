import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab.autograd import Function, GradcheckError, gradcheck
from tests.helpers import assert_close
from tests.kernels.sources import SAXPY


def function(forward, backward):
    return type("Own", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}).apply


def square(ctx, x):
    ctx.save_for_backward(x)
    return x * x


def test_a_whole_shader_becomes_an_op():
    saxpy = gl.Kernel(SAXPY)

    def forward(ctx, x, a):
        ctx.a = a
        return saxpy(x, gl.ones_like(x), a, x.numel(), threads=x.numel())

    op = function(forward, lambda ctx, g: (saxpy(g, gl.zeros_like(g), ctx.a, g.numel(), threads=g.numel()), None))
    x = gl.randn(3, 4, requires_grad=True)
    assert gradcheck(op, (x, 3.0))
    op(x, 3.0).sum().backward()
    assert x.grad.tolist() == [[3] * 4] * 3


def test_several_outputs_and_setup_context():
    class Parts(Function):
        @staticmethod
        def forward(x):
            return 2 * x, 3 * x, x.floor()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.mark_non_differentiable(output[2])

        @staticmethod
        def backward(ctx, first, second, third):
            return 2 * first + 3 * second

    x = gl.ones(2, requires_grad=True)
    _, second, third = Parts.apply(x)
    second.sum().backward()
    assert x.grad.tolist() == [3, 3] and not third.requires_grad


def test_changes_in_place():
    def doubling(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    x = gl.randn(3, requires_grad=True)
    inner = x * 3
    assert function(doubling, lambda ctx, g: 2 * g)(inner) is inner
    inner.sum().backward()
    assert_close(x.grad, [6, 6, 6])
    y = function(square, lambda ctx, g: g)(inner := x * 3)
    inner.add_(1)
    with pytest.raises(RuntimeError, match="in place"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, g: (g, g), "Own: backward returned 2 gradients for the 1 inputs"),
        (lambda ctx, g: g[:2], r"returned shape \(2,\) for input 0 of shape \(3,\)"),
        (lambda ctx, g: 1.0, "returned a float for input 0"),
    ],
)
def test_a_misshapen_backward_is_named(backward, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        function(square, backward)(gl.ones(3, requires_grad=True)).sum().backward()


@pytest.mark.parametrize(
    "op", [gl.relu, F.gelu, gl.exp, lambda x: x.softmax(-1), lambda x: x @ x.T, lambda x: 1000 + x.sum(), gl.amax]
)
def test_gradcheck_accepts_right_gradients(op):
    assert gradcheck(op, gl.randn(3, 5, requires_grad=True))


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, g: g * ctx.saved_tensors[0], "gives 0.5 times the right value"),
        (lambda ctx, g: 2.04 * g * ctx.saved_tensors[0], "gives 1.02 times"),
        (lambda ctx, g: 2 * ctx.saved_tensors[0], "is wrong at 15 of the 15"),  # a plain sum would hide this
        (lambda ctx, g: None, "gives zero everywhere"),
        (lambda ctx, g: g * float("nan"), "backward gives nan"),
        (lambda ctx, g: gl.randn_like(g), "changes from one backward pass to the next"),
    ],
)
def test_gradcheck_finds_wrong_gradients(backward, message):
    op, x = function(square, backward), gl.randn(3, 5, requires_grad=True)
    with pytest.raises(GradcheckError, match=message):
        gradcheck(op, x)
    assert gradcheck(op, x, raise_exception=False) is False and x.grad is None
