"""Batch normalisation on hard inputs, under capture, and when it is misused."""

import numpy as np
import pytest
import torch

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from gpulab.bench.case import Case, normal
from tests.helpers import assert_close, weaker_device
from tests.ops.test_table import check


def test_a_large_offset_costs_no_accuracy():
    x = 10_000 + torch.randn(64, 3, 50)
    expected = torch.nn.functional.batch_norm(x.double(), None, None, training=True)
    assert_close(F.batch_norm(gl.tensor(x), None, None, training=True), expected, 1e-3)


def test_running_statistics_move_at_every_replay():
    layer, twin = nn.BatchNorm1d(3, momentum=None), torch.nn.BatchNorm1d(3, momentum=None)
    captured = gl.capture(layer)
    for x in torch.randn(4, 5, 3):
        assert_close(captured(gl.tensor(x)), twin(x))
    for name, value in twin.state_dict().items():
        assert_close(layer.state_dict()[name], value, what=name)


def test_an_empty_batch_leaves_the_statistics_alone():
    layer = nn.BatchNorm2d(2)
    layer(gl.zeros(0, 2, 3, 3)).sum().backward()
    np.testing.assert_array_equal([layer.running_mean.numpy(), layer.running_var.numpy()], [[0, 0], [1, 1]])
    assert layer.weight.grad.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.BatchNorm2d(3)(gl.zeros(2, 4, 5, 5)), r"BatchNorm2d: .*\[batch, 3, height, width\], got \(2, 4"),
        (lambda: nn.BatchNorm1d(3)(gl.zeros(1, 3)), "more than one value for each channel"),
        (lambda: F.batch_norm(gl.zeros(2, 3), None, None), "needs running_mean unless training"),
        (lambda: F.batch_norm(gl.zeros(2, 3), None, None, gl.ones(2), training=True), r"weight of shape \(2,\)"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "device", [{"binding_bytes": 1 << 13}, {"kind": "discrete", "cores": 132}], ids=["small_bindings", "as_a_gpu"]
)
@pytest.mark.parametrize("last", [False, True], ids=["planar", "channels_last"])
@pytest.mark.parametrize("groups", [None, 3, 42], ids=["batch", "groups", "instance"])
def test_statistics_come_together_from_many_parts(groups, last, device):
    def run(lib, x, weight, bias):
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
        if groups is None:
            return lib.F.batch_norm(x, None, None, weight, bias, training=True)
        return lib.F.group_norm(x, groups, weight, bias)

    length = 37 if "binding_bytes" in device else 1100
    with weaker_device(**device):
        check(Case("norm", run, [normal(5, 42, length), normal(42), normal(42)]))
