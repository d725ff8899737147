import copy

import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab import nn
from gpulab.kernels import check
from tests.helpers import assert_close, recorded_steps
from tests.kernels.sources import SAXPY, SNAKE, SNAKE_BACKWARD


def pair(backward=SNAKE_BACKWARD):
    return gl.differentiable(gl.Kernel(SNAKE, "snake"), gl.Kernel(backward, "snake_backward"))


@pytest.fixture(scope="module")
def snake():
    return pair()


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5), (0, 5)])
def test_gradients_match_pytorch(snake, shape):
    x, alpha = torch.randn(shape, requires_grad=True), torch.randn(5, requires_grad=True)
    ours, seed = [gl.tensor(each, requires_grad=True) for each in (x, alpha)], torch.randn(shape)
    (x + 0.5 * torch.sin(alpha * x) ** 2).backward(seed)
    snake(*ours, gain=0.5).backward(gl.tensor(seed))
    assert_close(ours[0].grad, x.grad, 1e-4)
    assert_close(ours[1].grad, alpha.grad, 1e-4)


def test_check_covers_both_directions(snake):
    result = check(snake, lambda x, alpha: x + np.sin(alpha * x) ** 2)
    assert result, result
    assert {case.kernel for case in result.cases} == {"snake", "snake_backward", "gradcheck"}


def test_a_wrong_backward_is_shown():
    wrong = pair(SNAKE_BACKWARD.replace("* x[i] * slope", "* x[i] * slope / 2"))
    inputs = gl.randn(3, 5, requires_grad=True), gl.randn(5, requires_grad=True)
    with pytest.raises(gl.autograd.GradcheckError, match=r"input 1 is wrong at 5 of the 5.* gives 0.5 times the right"):
        gl.autograd.gradcheck(wrong, inputs)
    assert "gradcheck at rows=3 d=5: the gradient of alpha is wrong" in repr(check(wrong, rows=3, d=5))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("grad_y", "dy", "reads dy, but as the backward of snake it can read only x, alpha, y, grad_y"),
        ("grad_x", "dx", "writes dx, but as the backward of snake it can write only grad_x, grad_alpha"),
        ("gain", "level", "needs the constant level, which snake does not have"),
    ],
)
def test_names_that_do_not_pair_are_refused(old, new, message):
    with pytest.raises(gl.ShaderError, match=message):
        pair(SNAKE_BACKWARD.replace(old, new))


def test_only_the_needed_backward_kernels_run():
    head = "input float a[n], b[n], grad_p[n], grad_s[n];"
    forward = gl.Kernel("input float a[n], b[n]; output float p[n], s[n]; p[i] = a[i] * b[i]; s[i] = a[i] + b[i];")
    for_a = gl.Kernel(head + "output float grad_a[n]; grad_a[i] = b[i] * grad_p[i] + grad_s[i];", "for_a")
    for_b = gl.Kernel(head + "inout float grad_b[n]; grad_b[i] += a[i] * grad_p[i] + grad_s[i];", "for_b")
    a, b = gl.full((2, 2), 3.0), gl.ones(2, 2, requires_grad=True)
    with recorded_steps() as steps:
        gl.differentiable(forward, for_a, for_b)(a, b)[0].sum().backward()
    assert b.grad.tolist() == [[3, 3], [3, 3]] and [step.name for step in steps if "for" in step.name] == ["for_b"]
    with pytest.raises(gl.ShaderError, match="b requires a gradient, but no backward kernel has the output grad_b"):
        gl.differentiable(forward, for_a)(a, b)
    with pytest.raises(gl.ShaderError, match="must declare x with its shape"):
        gl.differentiable(gl.Kernel(SAXPY), for_a)


def test_a_layer_works_its_sizes_out_from_its_inputs_width():
    head = "#define GAIN 1.0\ninput float x[rows][2 * d], w[d]"
    op = gl.differentiable(
        gl.Kernel(head + "; output float y[rows][d]; y[i] = GAIN * w[column] * x(row, column);"),
        gl.Kernel(
            head + ", grad_y[rows][d]; output float grad_w[rows][d]; grad_w[i] = GAIN * grad_y[i] * x(row, column);"
        ),
    )
    layer = op.layer(w=2.0)(6)
    assert layer(gl.ones(2, 1, 6)).tolist() == [[[2, 2, 2]]] * 2
    op(gl.ones(2, 6), layer.w, GAIN=4).sum().backward()
    assert layer.w.grad.tolist() == [8, 8, 8]


def test_bench_compares_gradients(snake):
    def plain(x, alpha):
        return x + gl.sin(alpha * x) ** 2

    wrong = pair(SNAKE_BACKWARD.replace("(1 + ", "(2 + "))
    result = gl.kernels.bench(snake, plain, wrong, rows=3, d=5, backward=True, repeats=1)
    assert result.warnings == ["snake (2) does not give the results of snake (1)."]


@pytest.mark.parametrize("mixed", [False, True])
def test_a_layer_learns_under_capture(snake, mixed):
    Snake = snake.layer(alpha=1.0)
    model = nn.Sequential(nn.Linear(1, 16), Snake(16, gain=0.5), nn.Linear(16, 1))
    assert "Snake(in_features=16, gain=0.5)" in repr(copy.deepcopy(model)) and "1.alpha" in model.state_dict()
    optimizer, x = gl.optim.Adam(model.parameters(), 0.03), gl.linspace(-2, 2, 32).reshape(32, 1)

    @gl.capture
    def step():
        optimizer.zero_grad()
        with gl.autocast(mixed):
            loss = nn.functional.mse_loss(model(x).float(), x * x)
        loss.backward()
        optimizer.step()
        return loss

    losses = [step().item() for _ in range(80)]
    assert losses[-1] < 0.05 * losses[0] and step.traces <= 2 and (model[1].alpha.detach().numpy() != 1).all()
    assert eval(Snake.as_code())(4).alpha.tolist() == [1] * 4
