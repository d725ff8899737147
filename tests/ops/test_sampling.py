"""Generators, and draws whose parameters are tensors."""

import copy

import numpy as np
import pytest
from scipy import stats

import gpulab as gl

DRAWS = {
    "rand": lambda g: gl.rand(9, generator=g),
    "randn_like": lambda g: gl.randn_like(gl.empty(9), generator=g),
    "randint": lambda g: gl.randint(99, (9,), generator=g),
    "randperm": lambda g: gl.randperm(9, generator=g),
    "normal": lambda g: gl.normal(gl.zeros(9), 2.0, generator=g),
    "bernoulli_": lambda g: gl.empty(99).bernoulli_(generator=g),
    "multinomial": lambda g: gl.multinomial(gl.ones(99), 9, generator=g),
    "uniform_": lambda g: gl.empty(9).uniform_(**{"from": -1, "to": 1}, generator=g),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_generator_is_a_stream_of_its_own_that_moves_on_under_capture(name):
    own, state = gl.Generator().manual_seed(5), gl.get_rng_state()
    twin = copy.deepcopy(own)
    step = gl.capture(lambda: DRAWS[name](own))
    found = [tuple(step().tolist()) for _ in range(4)]
    assert step.replays >= 2
    assert found == [tuple(DRAWS[name](twin).tolist()) for _ in range(4)]
    assert len(set(found)) == 4
    assert gl.get_rng_state() == state
    own.manual_seed(5)
    assert tuple(step().tolist()) == found[0] == tuple(DRAWS[name](gl.manual_seed(5)).tolist())


def fits(counts, shares):
    return stats.chisquare(counts, np.array(shares) / sum(shares) * sum(counts)).pvalue > 1e-3


def test_multinomial_follows_its_weights():
    gl.manual_seed(0)
    weights = gl.tensor([0.0, 1, 0, 2, 5, 0])
    for drawn in (gl.multinomial(weights, 8000, replacement=True), gl.multinomial(weights.expand(8000, 6), 1)):
        counts = np.bincount(drawn.numpy().ravel(), minlength=6)
        assert counts[[0, 2, 5]].sum() == 0
        assert fits(counts[[1, 3, 4]], [1, 2, 5])
    pairs, counts = np.unique(gl.multinomial(weights.expand(8000, 6), 2).numpy(), axis=0, return_counts=True)
    w = weights.numpy().astype(float)
    assert len(pairs) == 6
    assert fits(counts, [w[i] * w[j] / (8 - w[i]) for i, j in pairs])


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda x: gl.normal(x + 3, x + 2), stats.norm(3, 2)),
        (lambda x: gl.normal(1.0, 0.5, size=x.shape), stats.norm(1, 0.5)),
        (lambda x: x.exponential_(4), stats.expon(scale=0.25)),
        (lambda x: x.log_normal_(0, 0.5), stats.lognorm(0.5)),
    ],
)
def test_continuous_draws(draw, law):
    gl.manual_seed(0)
    assert stats.kstest(draw(gl.zeros(8000)).numpy(), law.cdf).pvalue > 1e-3


def test_discrete_draws():
    gl.manual_seed(0)
    chances = np.array([0, 0.1, 0.7, 1], np.float32)
    means = gl.bernoulli(gl.tensor(chances).expand(8000, 4)).mean(0).numpy()
    assert (abs(means - chances) <= 4 * np.sqrt(chances * (1 - chances) / 8000)).all()
    assert set(gl.empty(999).random_(3).tolist()) == {0, 1, 2}
    assert set(gl.empty(999, dtype=gl.int64).random_(-1, 2).tolist()) == {-1, 0, 1}
    assert gl.empty(9999, dtype=gl.uint8).random_().max().item() == 255
    assert gl.empty((), dtype=gl.int64).random_().item() > 2**40


@pytest.mark.parametrize(
    "draw",
    [
        lambda: gl.multinomial(gl.tensor([[1.0, 1], [0, 0]]), 1),
        lambda: gl.multinomial(gl.tensor([1.0, -1, 3]), 2),
        lambda: gl.multinomial(gl.tensor([1.0, gl.nan]), 5, replacement=True),
        lambda: gl.bernoulli(gl.tensor([0.5, 1.5])),
        lambda: gl.normal(0.0, gl.tensor([1.0, -1])),
    ],
)
def test_bad_parameters_raise_at_the_next_read_and_the_session_goes_on(draw):
    with pytest.raises(ValueError, match=r"^(multinomial|bernoulli|normal): \w+ must be"):
        draw().tolist()
    assert gl.ones(1).item() == 1
