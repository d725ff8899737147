import numpy as np
import pytest
import torch
from torch.optim.lbfgs import _strong_wolfe

import gpulab as gl
from gpulab.optim.line_search import Point, strong_wolfe
from tests.nn.twins import assert_same_facts, given

pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")


def descent(lib, options, steps=3):
    x, unused = (given(lib, 3) / 2).requires_grad_(), lib.ones(2, requires_grad=True)
    optimizer = lib.optim.LBFGS([x, unused], **options)

    def closure():
        optimizer.zero_grad()
        loss = (4 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
        loss.backward()
        return loss

    for _ in range(steps):
        yield optimizer.step(closure), x, optimizer.state[x]["func_evals"], optimizer.state[x]["n_iter"]
        optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(("search", "lr"), [(None, 0.01), (None, 1), ("strong_wolfe", 1), ("strong_wolfe", 30)])
def test_takes_pytorchs_path(search, lr):
    """Versions of PyTorch differ in whether `max_eval` can end a line search."""
    options = {"lr": lr, "max_iter": 3, "max_eval": 60 if search else 6, "history_size": 4}
    assert_same_facts(descent, options | {"line_search_fn": search}, tolerance=2e-3)


def test_a_line_search_keeps_to_the_evaluations_that_are_left():
    options = {"lr": 30, "max_iter": 3, "max_eval": 6, "history_size": 4, "line_search_fn": "strong_wolfe"}
    ((_, x, evaluations, _),) = descent(gl, options, 1)
    assert evaluations <= 7
    assert x.tolist() == pytest.approx([-0.6268, -0.1926, 0.7284], abs=2e-3)  # PyTorch 2.11's


def test_finds_the_minimum_and_stops():
    ((_, x, evaluations, _),) = descent(gl, {"max_iter": 500, "line_search_fn": "strong_wolfe"}, 1)
    assert x.tolist() == pytest.approx([1, 1, 1], abs=1e-3) and evaluations < 100


@pytest.mark.parametrize("most", [0, 1, 3, 25])
def test_the_line_search_tries_pytorchs_steps(most):
    """In float64 on the host: in float32, the cubic through two close points is mostly rounding."""
    for curve, wave, pace, first in 10 ** np.random.default_rng(0).uniform(-2, 1.5, (200, 4)):
        tried = []

        def at(t, curve=curve, wave=wave, pace=pace, tried=tried):
            tried.append(t := float(t))
            slope = 4 * curve * t**3 - 1 - wave * pace * np.cos(pace * t)
            return Point(t, curve * t**4 - t - wave * np.sin(pace * t), slope, torch.tensor([slope]))

        start = at(0)
        ours, count = strong_wolfe(at, start, first, 1, most).t, len(tried)
        line = torch.zeros(1), float(first), torch.ones(1).double(), start.loss, start.gradient, start.gradient[0]
        theirs = _strong_wolfe(lambda x, t, d, at=at: at(t)[1::2], *line, max_ls=most)[2]
        assert [ours, *tried[1:count]] == pytest.approx([float(theirs), *tried[count:]], rel=1e-6)
