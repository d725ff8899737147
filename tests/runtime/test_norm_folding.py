import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from tests.helpers import assert_close, recorded_steps, weaker_device

X, CHANGE, SCALE, WEIGHT = (
    np.random.default_rng(i).normal(size=s) for i, s in enumerate([(2, 22), (2, 22), 22, (7, 22)])
)


def normed(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.5) * SCALE


def test_the_norm_runs_inside_its_product():
    x, scale, weight = map(gl.tensor, (X, SCALE, WEIGHT))
    with recorded_steps() as steps:
        y = F.linear(F.rms_norm(x, 22, scale, 0.5), weight)
    assert [(step.name, step.fused) for step in steps] == [("linear", ("rms_norm",))]
    assert_close(y, normed(X) @ WEIGHT.T)


def test_teams_take_four_columns_of_a_large_matrix():
    weight = np.random.default_rng(0).normal(size=(3001, 22))
    with weaker_device(kind="discrete", cores=1):
        x, scale, large = map(gl.tensor, (X, SCALE, weight))
        with recorded_steps() as steps:
            y = F.linear(F.rms_norm(x, 22, scale, 0.5), large)
        assert ["#define COLUMNS 4" in step.assembly.source for step in steps] == [True]
        assert_close(y, normed(X) @ weight.T)


def test_results_that_are_held_are_made_beside_the_product():
    x, change, scale, weight = map(gl.tensor, (X, CHANGE, SCALE, WEIGHT))
    with recorded_steps() as steps:
        hidden, total = F.residual_rms_norm(x, change, scale, 0.5)
        y = F.linear(hidden, weight)
    assert [step.level for step in steps] == [0, 0]
    assert_close(total, X + CHANGE)
    assert_close(hidden, normed(X + CHANGE))
    assert_close(y, normed(X + CHANGE) @ WEIGHT.T)


@pytest.mark.parametrize("changed", ["input", "scale", "output", "result over input"])
def test_changes_in_place_are_respected(changed):
    x, scale, weight = map(gl.tensor, (X, SCALE, WEIGHT))
    gl.synchronize()
    hidden = F.rms_norm(x, 22, scale, 0.5)
    if target := {"input": [x], "scale": [scale], "output": [hidden]}.get(changed):
        target[0] += 1
    y = F.linear(hidden, weight)
    if changed == "result over input":
        y = x[:, :7].copy_(y)
    assert_close(y, (normed(X) + (changed == "output")) @ WEIGHT.T)
