"""A network of the less common layers, under capture, autocast, the profiler, the NaN hunt and export."""

import runpy

import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from tests.helpers import TOLERANCE, assert_close

TEXT = """
ConvTranspose2d(4, 2, stride=2)
GroupNorm(2)
Hardswish(inplace=True)
Upsample(4, mode="bilinear")
Flatten(2)
TransformerEncoder(TransformerEncoderLayer(2, 8, 0.0), 1)
GRU(3)
lambda x: x[:, -1]
LogSoftmax(1)
"""
IMAGES, LABELS = np.random.default_rng(0).standard_normal((2, 1, 3, 3), np.float32), np.array([2, 0])


@pytest.fixture
def net():
    net = gl.Net((1, 3, 3))
    net.block("body", TEXT)
    return net


def test_a_captured_step_under_autocast_follows_its_inputs(net):
    def step(images, labels):
        net.zero_grad()
        loss = F.nll_loss(net(images), labels)
        loss.backward()
        return loss, gl.cat([x.grad.flatten() for x in net.parameters()])

    captured = gl.capture(gl.autocast(dtype=gl.float16)(step))
    for images in (IMAGES, -IMAGES, IMAGES[::-1].copy()):
        results = captured(gl.tensor(images), gl.tensor(LABELS))
    for pair in zip(results, step(images, LABELS), strict=True):
        assert_close(*pair, 4 * TOLERANCE[gl.float16])  # through a dozen layers


def test_the_profiler_and_the_nan_hunt_name_the_layers(net):
    with gl.profile() as profile:
        net(IMAGES)
    layers = {dispatch.layer for dispatch in profile.dispatches}
    assert layers >= {"body.1", "body.3", "body.5.layers.0.self_attn", "body.6"}
    net.body[1].eps = -1e6
    with pytest.raises(gl.AnomalyError, match=r"body\.1"), gl.detect_anomaly():
        net(IMAGES).sum().item()


def test_export(net, tmp_path):
    path, *_ = gl.export(net, tmp_path / "mixed.py")
    assert_close(runpy.run_path(str(path))["load"]()(IMAGES), net.eval()(IMAGES))
