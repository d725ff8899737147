"""The padding between packed gradients costs no dispatch, and what it holds reaches nothing."""

import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from gpulab.tensors import packing
from gpulab.tensors.mapping import fill
from tests.helpers import recorded_steps


def pad_with(monkeypatch, value):
    allocate = packing.allocate
    monkeypatch.setattr(packing, "allocate", lambda *arguments: fill(allocate(*arguments), value))


def network_and_batch():
    gl.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 3)), gl.randn(16, 7), gl.randint(3, (16,))


def step_of(model, optimizer, dtype):
    def step(x, y):
        optimizer.zero_grad()
        with gl.autocast(dtype=dtype):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return norm

    return step


@pytest.mark.parametrize("dtype", [gl.float32, gl.float16])
@pytest.mark.parametrize("wrap", [gl.capture, lambda step: step], ids=["captured", "plain"])
def test_what_the_padding_holds_changes_nothing(wrap, dtype, monkeypatch):
    def results(padding):
        with monkeypatch.context() as patch:
            pad_with(patch, padding)
            model, x, y = network_and_batch()
            optimizer = optim.Adam(model.parameters(), 0.1)
            step = wrap(step_of(model, optimizer, dtype))
            norms = [step(x, y).item() for _ in range(3)]
        ((bank,),) = optimizer._banks
        whole = packing.packed_view(bank.parameters), bank.steps, *bank.state.values()
        return np.concatenate([norms, *(each.numpy() for each in whole)])

    expected = results(0.0)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(results(gl.nan), expected)


def test_the_padding_raises_no_alarm(monkeypatch):
    pad_with(monkeypatch, gl.nan)
    model, x, y = network_and_batch()
    before = model[0].weight.numpy()
    gl.fit(model, x, y, loss=F.cross_entropy, optimizer=optim.SGD(model.parameters(), 0.1), epochs=2)
    assert np.isfinite(model[0].weight.numpy()).all() and (model[0].weight.numpy() != before).any()


def test_the_nan_hunt_sees_zeros_there():
    model, x, y = network_and_batch()
    F.cross_entropy(model(x), y).backward()
    parameters = list(model.parameters())
    packing.pack_gradients(parameters)[-1] = gl.nan
    with gl.detect_anomaly():
        assert packing.pack_gradients(parameters).isfinite().all().item()


def test_the_padding_costs_no_dispatch():
    model, x, y = network_and_batch()
    step = gl.capture(step_of(model, optim.Adam(model.parameters()), gl.float16))
    step(x, y)
    with recorded_steps() as steps:
        step(x, y)
    assert {"padding", "unpadded"}.isdisjoint(each.name for each in steps)
    assert sum("unpadded" in each.fused for each in steps) == 2  # the norm, and the check for an overflow
