"""From the same weights and batches, whole networks follow PyTorch's loss curve."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import gpulab as gl
from gpulab.bench import workloads
from gpulab.bench.case import GPULAB, Library
from gpulab.ops.conv import winograd

STEPS = 50


def digits():
    data = load_digits()
    images, labels = (data.images[:, None] / 16).astype(np.float32), data.target
    return [(images[i : i + 32], labels[i : i + 32]) for i in range(0, 32 * STEPS, 32)]


def characters():
    text = np.frombuffer(b"the quick brown fox jumps over the lazy dog. " * 100, np.uint8).astype(np.int64) - 32
    pieces = text[: STEPS * 6 * 13].reshape(STEPS, 6, 13)
    return [(piece[:, :-1], piece[:, 1:]) for piece in pieces]


def losses(lib, model, batches, wrap):
    optimizer = lib.optim.AdamW(model.parameters(), 0.01)

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        loss = lib.F.cross_entropy(model(x).flatten(0, -2), y.flatten())
        loss.backward()
        optimizer.step()
        return loss

    return [step(lib.tensor(x), lib.tensor(y)).item() for x, y in batches]


@pytest.mark.parametrize(
    ("build", "batches"),
    [
        (lambda lib: workloads.cnn(lib, (1, 12, 16), 8, 24), digits),
        (lambda lib: workloads.lstm(lib, 10, 28), characters),
    ],
    ids=["cnn", "lstm"],
)
def test_follows_pytorch(monkeypatch, build, batches):
    monkeypatch.setattr(winograd, "_WORTH_COMPILING", 0)  # as on a GPU
    model, twin = build(GPULAB), build(Library(torch))
    model.load_state_dict(twin.state_dict())
    expected = losses(Library(torch), twin, batches(), lambda step: step)
    np.testing.assert_allclose(losses(GPULAB, model, batches(), gl.capture), expected, rtol=1e-3)
    assert min(expected) < expected[0] / 2, "a flat curve would prove little"
