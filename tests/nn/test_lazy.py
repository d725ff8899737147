"""Lazy layers take their sizes as PyTorch's do."""

import copy

import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab import nn
from tests.helpers import assert_close

LAYERS = [
    ("LazyLinear", (4,), {}, (2, 3, 5)),
    ("LazyConv1d", (4, 3), {"groups": 2, "bias": False}, (6, 7)),
    ("LazyConv2d", (4, 3), {"padding": 1}, (2, 3, 5, 5)),
    ("LazyConv3d", (2, 2), {}, (1, 3, 3, 3, 3)),
    ("LazyBatchNorm1d", (), {}, (6, 3)),
    ("LazyBatchNorm2d", (), {"affine": False}, (2, 3, 4, 4)),
    ("LazyBatchNorm3d", (), {"track_running_stats": False}, (2, 3, 2, 2, 2)),
]


def batch(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("name", "args", "options", "shape"), LAYERS, ids=[layer[0] for layer in LAYERS])
def test_a_batch_or_a_state_dict_gives_the_size(name, args, options, shape):
    called, twin = (lib.Sequential(getattr(lib, name)(*args, **options)) for lib in (nn, torch.nn))
    loaded, x = copy.deepcopy(called), batch(*shape)
    expected = twin(torch.tensor(x))
    assert called(x).shape == expected.shape
    loaded.load_state_dict(twin.state_dict())
    for model in (called, loaded):
        assert type(model[0]).__name__ == type(twin[0]).__name__
        assert {k: v.shape for k, v in model.state_dict().items()} == {k: v.shape for k, v in twin.state_dict().items()}
    assert_close(loaded(x), expected)


def test_a_lazy_layer_starts_as_the_plain_one_and_keeps_its_settings():
    layers = []
    for make in (lambda: nn.LazyLinear(3), lambda: nn.Linear(5, 3)):
        gl.manual_seed(0)
        layers.append(make().half().requires_grad_(False))
        layers[-1](gl.ones(2, 5).half())
    lazy, plain = layers
    assert (lazy.weight.dtype, lazy.weight.requires_grad, repr(lazy)) == (gl.float16, False, repr(plain))
    assert_close(lazy.weight, plain.weight, 1e-3)


def small_net():
    return nn.Sequential(nn.LazyConv2d(2, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(3))


@pytest.mark.parametrize("dry_run", [True, False])
@pytest.mark.parametrize("wrap", [lambda step: step, gl.capture], ids=["plain", "captured"])
def test_an_optimiser_trains_lazy_layers(dry_run, wrap):
    model, x = small_net(), gl.tensor(batch(4, 3, 5, 5))
    if dry_run:
        model(x)
    optimizer = gl.optim.Adam(model.parameters(), 0.01)

    @wrap
    def step(x):
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    losses = [step(x).item() for _ in range(12)]
    assert losses[-1] < losses[0] / 2
    assert all(optimizer.state[weight]["step"] == 12 for weight in model.parameters())


def test_fit_trains_lazy_layers():
    model, x, y = small_net(), batch(12, 3, 5, 5), np.arange(12) % 3
    gl.fit(model, x, y, epochs=40, lr=0.03, batch_size=12)
    assert (model(x).argmax(1).numpy() == y).all()


@pytest.mark.parametrize("use", [lambda x: x.data, nn.init.xavier_uniform_, nn.init.zeros_])
def test_weights_that_do_not_exist_yet_are_refused(use):
    with pytest.raises(ValueError, match="first call the model"):
        use(nn.LazyLinear(3).weight)
