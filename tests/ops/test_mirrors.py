"""Images with their channels last in memory behave as PyTorch's contiguous ones do, in `view` and `as_strided` too."""

import gc

import numpy as np
import pytest
import torch

import gpulab as gl
from tests.helpers import assert_close

VALUES = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32)


def image(lib, x):
    return x * 1 if lib is torch else x.contiguous(memory_format=gl.channels_last)


def change_the_view(y):
    return y, y.view(2, -1).relu_()


def change_part_of_the_view(y):
    y.view(-1)[::2].zero_()
    return (y,)


def change_the_source(y):
    flat = y.view(2, -1)
    y.mul_(2)[1].sin_()
    return y, flat


def change_one_of_several(y):
    flat, rows = y.view(-1), y.view(6, 20)
    rows[1] = flat[:20].square() * 1
    y[0] += 1
    return y, flat.detach(), rows.detach()


def change_outside_the_graph(y):
    flat = y.view(2, -1)
    flat.data.mul_(3)
    y.detach().add_(1)
    return y, flat


def count_on_the_strides(y):
    windows = y.as_strided((3, 4), (20, 2), 1)
    y.mul_(2)
    return windows, y


CHANGES = [change_the_view, change_part_of_the_view, change_the_source, change_outside_the_graph, count_on_the_strides]


def results(lib, change, x):
    outputs = change(image(lib, x))
    loss = sum((out * lib.arange(out.numel()).reshape(out.shape).float().cos()).sum() for out in outputs)
    return *outputs, *lib.autograd.grad(loss, x)


@pytest.mark.parametrize("wrap", [lambda step: step, gl.capture], ids=["plain", "captured"])
@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_changes_in_place_reach_both_with_their_gradients(change, wrap):
    x = gl.tensor(VALUES, requires_grad=True)
    step = wrap(lambda: results(gl, change, x))
    expected = results(torch, change, torch.tensor(VALUES, requires_grad=True))
    for _ in range(3):
        for pair in zip(step(), expected, strict=True):
            assert_close(*pair)


def test_several_views_follow_each_other_with_no_graph():
    with gl.no_grad():
        found = change_one_of_several(image(gl, gl.tensor(VALUES)))
    for pair in zip(found, change_one_of_several(torch.tensor(VALUES)), strict=True):
        assert_close(*pair)


def test_strides_that_were_asked_for_are_the_real_ones():
    y = image(gl, gl.tensor(VALUES))
    assert_close(y.as_strided(y.shape, y.stride()), VALUES)


def test_a_dropped_view_is_freed_at_once():
    y = image(gl, gl.tensor(VALUES))
    gc.disable()
    try:
        y.view(-1).sum().item()
        assert not y.storage.mirrors
    finally:
        gc.enable()


def test_what_could_not_be_kept_in_step_is_refused():
    for x in (gl.ones(3, 1).expand(3, 4), gl.nn.Parameter(gl.ones(3, 4)).T):
        with pytest.raises(ValueError, match="use reshape"):
            x.view(-1)


def test_a_class_token_does_not_make_tokens_channels_last():
    assert gl.cat([gl.zeros(1, 1, 6).expand(2, -1, -1), gl.zeros(2, 5, 6)], 1).strides == (36, 6, 1)


def test_cat_keeps_the_channels_last():
    y = image(gl, gl.tensor(VALUES))
    joined = gl.cat([y, y[:, :1]], 1)
    assert joined.is_contiguous(memory_format=gl.channels_last)
    mixed = gl.cat([y, gl.tensor(VALUES)], 1)  # as at a U-Net's skip connection, on its way into a convolution
    assert mixed.is_contiguous(memory_format=gl.channels_last)
    assert_close(mixed, np.concatenate([VALUES, VALUES], 1))
    assert_close(joined, np.concatenate([VALUES, VALUES[:, :1]], 1))
