import inspect

import numpy as np
import pytest
import torch

import gpulab as gl
from gpulab import nn
from tests.helpers import assert_close
from tests.nn.twins import assert_same_facts


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("zeros_", {}),
        ("ones_", {}),
        ("constant_", {"val": 0.3}),
        ("uniform_", {"a": -2.0, "b": 3.0}),
        ("normal_", {"mean": 1.0, "std": 0.5}),
        ("trunc_normal_", {"std": 0.02}),
        ("trunc_normal_", {"mean": 1.0, "a": 0.5, "b": 4.0}),
        ("xavier_uniform_", {"gain": 2.0}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
    ],
)
def test_fills_have_pytorchs_distributions(name, options):
    ours = getattr(nn.init, name)(nn.Parameter(gl.empty(200, 50, 3, 3)), **options).numpy()
    theirs = getattr(torch.nn.init, name)(torch.empty(200, 50, 3, 3), **options).numpy()
    shares = [0.01, 0.25, 0.5, 0.75, 0.99]
    quantiles = [torch.tensor(values).quantile(torch.tensor(shares)).tolist() for values in (ours, theirs)]
    assert quantiles[0] == pytest.approx(quantiles[1], abs=0.06 * float(theirs.std()) + 1e-7)


def test_every_fill_of_pytorchs_is_there_with_its_arguments():
    for name in (name for name in vars(torch.nn.init) if name[0] != "_" and name[-1] == "_"):
        ours, theirs = (inspect.signature(getattr(lib.nn.init, name)).parameters.values() for lib in (gl, torch))
        assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in theirs]


def test_fixed_patterns():
    def facts(lib):
        init = lib.nn.init
        yield init.eye_(lib.ones(2, 3)), init.dirac_(lib.ones(6, 2, 3, 4), 2), init.dirac_(lib.ones(2, 3, 1))
        yield (init.sparse_(lib.ones(10, 4), 0.25) == 0).sum(0), init._calculate_fan_in_and_fan_out(lib.ones(2, 3, 4))

    assert_same_facts(facts)


@pytest.mark.parametrize("shape", [(5, 5), (3, 2, 4), (9, 2)])
def test_orthogonal(shape):
    weight = nn.init.orthogonal_(nn.Parameter(gl.empty(shape)), 2).numpy().reshape(shape[0], -1)
    assert_close(np.linalg.svd(weight, compute_uv=False), np.full(min(weight.shape), 2))
    assert {nn.init.orthogonal_(gl.empty(shape)).numpy().flat[0] > 0 for _ in range(12)} == {False, True}
