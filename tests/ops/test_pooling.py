"""Pooling over any geometry, and at ties, NaN and infinity."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from gpulab.bench.case import Case, normal
from gpulab.bench.cases.windows import sliding
from tests.helpers import assert_close
from tests.ops.test_convolution import pairs
from tests.ops.test_table import check


@settings(max_examples=20)
@given(pairs(1, 12), pairs(1, 4), pairs(1, 4), pairs(0, 2), st.booleans(), st.booleans(), st.booleans())
def test_any_geometry(size, kernel, stride, padding, ceil_mode, maximum, option):
    padding = tuple(min(p, k // 2) for p, k in zip(padding, kernel, strict=True))
    assume(all(n + 2 * p >= k for n, p, k in zip(size, padding, kernel, strict=True)))
    name, options = (
        ("max_pool2d", {"return_indices": option}) if maximum else ("avg_pool2d", {"count_include_pad": option})
    )
    options |= {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    check(sliding(name, [(2, 3, *size)], **options))


@settings(max_examples=8)
@given(pairs(1, 20), pairs(1, 9))
def test_any_adaptive_geometry(size, output_size):
    check(sliding("adaptive_avg_pool2d", [(2, 3, *size)], output_size=output_size))


@pytest.mark.parametrize("kernel", [2, 3, 9])
def test_ties_nan_and_infinity_go_where_pytorch_sends_them(kernel):
    values = np.float32([-np.inf, 0, 1, np.inf, np.nan])
    array = np.random.default_rng(0).choice(values, (2, 2, 18, 18), p=[0.5, 0.3, 0.16, 0.02, 0.02])
    results = []
    for lib in (gl, torch):
        x = lib.tensor(array, requires_grad=True)
        out, indices = lib.nn.functional.max_pool2d(x, kernel, return_indices=True)
        out.backward(lib.ones_like(out))
        results.append((out, indices, x.grad))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 0)


@pytest.mark.parametrize(
    "run",
    [
        lambda lib, x: lib.F.max_pool2d((2 * x).tanh(), 2).exp(),
        lambda lib, x: lib.F.max_pool2d(x.transpose(2, 3)[:, :, 1:5], 2),
        lambda lib, x: lib.F.avg_pool2d(lib.F.max_pool2d((x + 1).transpose(2, 3), 2)[..., :2, :], 2),
        lambda lib, x: lib.F.max_pool2d(x.softmax(-1)[..., :2], 2),
        lambda lib, x: lib.F.max_pool2d(x, 2)[..., None].expand(2, 3, 4, 3, 4).cumsum(-1),
        lambda lib, x: lib.F.max_pool2d(x.flatten(2).cumsum(-1).reshape(2, 3, 24, 2), 2),
    ],
    ids=["chain", "view", "twice", "narrow", "expanded", "after_scan"],
)
def test_blocks_of_four_stay_together_under_fusion(run):
    check(Case("max_pool2d", run, [normal(2, 3, 8, 6)]))


def shifted_in_place(gradient):
    gradient += 1


@pytest.mark.parametrize("twist", ["none", "second_use", "two_poolings", "hook", "changed_maxima"])
def test_a_relu_before_pooling_keeps_its_true_gradient(twist):
    def run(lib, x):
        y = x.relu()
        if twist == "hook":
            y.register_hook(shifted_in_place if lib.module is gl else lambda gradient: gradient + 1)
        out = lib.F.max_pool2d(y, 2)
        if twist == "changed_maxima":
            out -= 1
        return out, *{"second_use": lambda: [y], "two_poolings": lambda: [lib.F.max_pool2d(y, 2)]}.get(twist, list)()

    check(Case("max_pool2d", run, [normal(2, 3, 8, 6)]))


@pytest.mark.parametrize("layer", [nn.MaxPool2d(2), nn.AvgPool2d(3, 1), nn.AdaptiveAvgPool2d(2)], ids=repr)
def test_an_empty_batch(layer):
    x = gl.zeros(0, 3, 4, 4, requires_grad=True)
    out = layer(x)
    out.sum().backward()
    assert (out.numpy().shape, x.grad.shape) == ((0, 3, 2, 2), x.shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.max_pool2d(gl.zeros(1, 2, 2), 3), r"max_pool2d: a window that spans 3 does not fit .* \(1, 2, 2\)"),
        (lambda: F.avg_pool1d(gl.zeros(1, 8), 2, padding=2), "at most half of kernel_size"),
        (lambda: F.max_pool1d(gl.zeros(8), 2), r"\[batch, channels, length\].* got \(8,\)"),
        (lambda: F.max_pool2d(gl.zeros(1, 4, 4), 1.5), "kernel_size must be a whole number"),
        (lambda: F.adaptive_avg_pool2d(gl.zeros(1, 0, 4), 2), "nothing to slide over"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
