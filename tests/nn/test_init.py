import pytest
import torch

import gpulab as gl
from gpulab import nn


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("zeros_", {}),
        ("ones_", {}),
        ("constant_", {"val": 0.3}),
        ("uniform_", {"a": -2.0, "b": 3.0}),
        ("normal_", {"mean": 1.0, "std": 0.5}),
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
