import copy
import operator
import pickle

import numpy as np
import pytest

import gpulab as gl
from gpulab import nn
from tests.helpers import assert_close
from tests.nn.twins import assert_same_facts, filled, given

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
NORMS = ["weight_norm", "spectral_norm", "parametrizations.weight_norm", "parametrizations.spectral_norm"]


def normed(lib, norm, layer, **options):
    return operator.attrgetter(norm)(lib.nn.utils)(layer, **options)


def training(lib, norm, options):
    layers = (
        normed(lib, norm, lib.nn.Conv1d(2, 4, 3), **options),
        lib.nn.Flatten(),
        normed(lib, norm, lib.nn.Linear(8, 3)),
    )
    model, x = filled(lib, lib.nn.Sequential(*layers)), given(lib, 5, 2, 4)
    optimizer = lib.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        (model(x) * model(x + 1)).mean().backward()  # two calls before one backward, as a discriminator makes
        optimizer.step()
    yield dict(model.state_dict()), model.eval()(x)
    if "." in norm:
        lib.nn.utils.parametrize.remove_parametrizations(model[0], "weight")
    else:
        getattr(lib.nn.utils, f"remove_{norm}")(model[0])
    yield dict(model[0].named_parameters()), model(x)


@pytest.mark.parametrize(
    ("norm", "options"),
    [*((norm, {}) for norm in NORMS), (NORMS[0], {"dim": None}), (NORMS[2], {"dim": 2}), (NORMS[1], {"dim": 1})],
)
def test_trains_as_in_pytorch(norm, options):
    assert_same_facts(training, norm, options, tolerance=1e-4)


@pytest.mark.parametrize("norm", NORMS)
def test_a_captured_step_and_a_copy_give_what_a_plain_step_does(norm):
    first, x, losses = normed(gl, norm, nn.Linear(4, 3)), gl.randn(5, 4), []
    for layer, wrap in ((copy.deepcopy(first), lambda f: f), (pickle.loads(pickle.dumps(first)), gl.capture)):

        def step(x, layer=layer, optimizer=gl.optim.SGD(layer.parameters(), 0.1)):  # noqa: B008
            optimizer.zero_grad()
            (loss := layer(x).square().mean()).backward()
            optimizer.step()
            return loss

        step = wrap(step)
        losses.append([step(x).item() for _ in range(5)])
    assert_close(*losses)
    assert step.replays >= 2 and losses[0][-1] < losses[0][0]


@pytest.mark.parametrize("norm", NORMS)
def test_starts_as_the_weight_or_with_a_norm_of_one(norm):
    layer = nn.Linear(6, 4)
    before = layer.weight.numpy()
    for _ in range(30):
        (normed(gl, norm, layer) if "weight" in vars(layer) else layer)(gl.ones(6))
    assert_close(layer.weight, before / np.linalg.norm(before, 2) if "spectral" in norm else before, 1e-3)


def test_initialising_reaches_the_weight_behind_a_spectral_norm():
    layer = nn.utils.spectral_norm(nn.Linear(2, 2))
    nn.init.constant_(layer.weight.data, 3)
    assert layer.weight_orig.tolist() == [[3, 3], [3, 3]]


def own_parametrizations(lib):
    class Symmetric(lib.nn.Module):
        def forward(self, x):
            return x.triu() + x.triu(1).T

        def right_inverse(self, x):
            return x.triu()

    parametrize, layer = lib.nn.utils.parametrize, filled(lib, lib.nn.Linear(3, 3))
    weight = layer.weight
    with pytest.raises(ValueError, match="unsafe"):
        parametrize.register_parametrization(layer, "weight", lib.nn.Flatten(0))
    parametrize.register_parametrization(layer, "weight", Symmetric())
    layer.weight = given(lib, 3, 3)
    parametrize.register_parametrization(layer, "weight", lib.nn.Tanh())
    layer(given(lib, 2, 3)).sum().backward()
    yield layer.weight, weight.grad, list(layer.state_dict()), parametrize.is_parametrized(layer, "bias")
    with pytest.raises(RuntimeError, match="right_inverse"):
        layer.weight = given(lib, 3, 3)
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    yield layer.weight is weight, weight, parametrize.is_parametrized(layer)


def test_own_parametrizations():
    assert_same_facts(own_parametrizations)
