import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from gpulab.autograd.scaling import loss_scale
from tests.helpers import assert_close


def leaf(*values):
    return gl.tensor(values, gl.float32, requires_grad=True)


def test_a_tensor_used_twice_and_a_second_backward_add_up():
    x = leaf(1, 2)
    for _ in range(2):
        (x * x + x).sum().backward()
    assert x.grad.tolist() == [6, 10]


def test_leaves_own_their_gradients():
    a, b, seed = leaf(1, 2), leaf(3, 4), gl.ones(2)
    (a + b).backward(seed)
    a.grad.mul_(5)
    assert (b.grad.tolist(), seed.tolist()) == ([1, 1], [1, 1])


@pytest.mark.parametrize("change", [lambda y: y.add_(1), lambda y: y[:1].zero_(), lambda y: y.detach().mul_(2)])
def test_changing_what_backward_needs_is_an_error_that_names_the_line(change):
    y = leaf(1, 2).exp()
    change(y)
    with pytest.raises(RuntimeError, match=r"exp at .*test_engine.py:\d+ .* changed in place"):
        y.sum().backward()


def test_a_leaf_is_changed_only_without_history():
    x = leaf(1, 2)
    for target in (x, x[0]):
        with pytest.raises(RuntimeError, match="no_grad"):
            target.add_(1)
    with gl.no_grad():
        x -= 1
    assert x.tolist() == [0, 1] and x.requires_grad and x.is_leaf


def test_going_through_a_graph_twice_needs_retain_graph():
    x = leaf(3)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()


def test_hooks_retain_grad_and_grad():
    x = leaf(1, 2)
    middle = x * 3
    middle.register_hook(lambda gradient: gradient * 2)
    middle.retain_grad()
    of_x, of_middle = gl.autograd.grad(middle.square().sum(), [x, middle])
    assert (of_x.tolist(), of_middle.tolist(), middle.grad.tolist(), x.grad) == ([36, 72], [12, 24], [12, 24], None)


def test_a_very_deep_graph_neither_overflows_the_stack_going_back_nor_when_dropped():
    for go_back in (True, False):
        y = x = leaf(1)
        for _ in range(50_000):
            y = y.reshape(1)
        for _ in range(1500):
            y = y + 1
        if go_back:
            y.backward()
            assert x.grad.item() == 1
        assert y.item() == 1501
        del y


@pytest.mark.parametrize("dtype", [gl.float16, gl.bfloat16], ids=repr)
def test_autocast_keeps_float32_weights_and_tiny_gradients(dtype):
    layer, x = nn.Linear(24, 8), gl.randn(16, 24)
    (layer(x).sum() * 1e-7).backward()
    expected, layer.weight.grad = layer.weight.grad, None
    with gl.autocast(dtype=dtype):
        out = layer(x)
        loss = out.float().sum() * 1e-7  # its gradient is below float16's normal range
    loss.backward()
    assert (out.dtype, layer.weight.grad.dtype) == (dtype, gl.float32)
    assert_close(layer.weight.grad, expected, 1e-2)


def test_an_overflow_skips_the_step_and_lowers_the_scale():
    layer, x = nn.Linear(24, 8), gl.randn(16, 24)
    optimizer, before = optim.SGD(layer.parameters(), lr=1e-3), layer.weight.numpy()

    @gl.capture
    def step():
        optimizer.zero_grad()
        with gl.autocast(dtype=gl.float16):
            (F.mse_loss(layer(x), gl.zeros(16, 8)) * 1e3).backward()
        optimizer.step()

    loss_scale().scale.fill_(2.0**16)
    step()
    assert loss_scale().scale.item() == 2.0**15 and np.array_equal(layer.weight.numpy(), before)
    for _ in range(8):
        step()
    assert np.isfinite(layer.weight.numpy()).all() and not np.array_equal(layer.weight.numpy(), before)


def test_modes_in_every_spelling():
    @gl.no_grad
    def bare():
        return gl.is_grad_enabled()

    @gl.inference_mode()
    def sampling():
        yield (yield gl.is_grad_enabled()), gl.is_grad_enabled()

    decorated, generator = gl.set_grad_enabled(False)(gl.is_grad_enabled), sampling()
    assert (bare(), decorated(), next(generator), gl.is_grad_enabled()) == (False, False, False, True)
    assert generator.send("sent") == ("sent", False)
    gl.set_grad_enabled(False)
    try:
        with gl.set_grad_enabled(True):
            assert gl.is_grad_enabled()
        assert not gl.is_grad_enabled()
    finally:
        gl.set_grad_enabled(True)


@pytest.mark.parametrize(
    ("arguments", "options", "dtype"),
    [
        (["cuda", gl.float16], {}, gl.float16),
        ([True, gl.float16], {}, gl.float16),
        ([False], {}, gl.float32),
        ([], {"device_type": "cpu", "dtype": gl.bfloat16}, gl.bfloat16),
        (["cuda"], {"enabled": False}, gl.float32),
        (["cuda"], {"dtype": gl.float32}, gl.float32),
    ],
)
def test_autocast_takes_a_device_or_a_flag(arguments, options, dtype):
    with gl.autocast(*arguments, **options):
        assert (gl.ones(2, 2) @ gl.ones(2, 2)).dtype is dtype
