import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab.models import sample

LOGITS = np.array([0.5, -1.0, 2.0, -np.inf, 1.0, 0.0, -0.25], np.float32)


def probabilities(logits, temperature=1.0, top_k=None, top_p=1.0):
    order = np.argsort(-logits)[:top_k]
    shares = np.exp((logits[order] - logits.max()).astype(np.float64) / temperature)
    order = order[np.cumsum(shares) - shares < top_p * shares.sum()]
    return np.bincount(order, shares[: len(order)], len(logits)) / shares[: len(order)].sum()


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.5}, {"top_k": 5}, {"top_p": 0.8}, {"temperature": 2.0, "top_k": 4, "top_p": 0.6}]
)
def test_tokens_come_as_often_as_their_probability(options):
    draws, expected = 1500, probabilities(LOGITS, **options)
    seen = np.bincount(sample(np.tile(LOGITS, (draws, 1)), **options).numpy(), minlength=len(LOGITS)) / draws
    assert np.all(np.abs(seen - expected) <= 4 * np.sqrt(expected * (1 - expected) / draws))


@settings(max_examples=10)
@given(size=st.integers(2, 3000), top_k=st.integers(1, 4), top_p=st.floats(0.05, 1))
def test_exactly_the_kept_tokens_are_drawn(size, top_k, top_p):
    logits = np.random.default_rng(size).standard_normal(size).astype(np.float32) - 2
    drawn = sample(np.tile(logits, (48, 1)), 50.0, top_k, top_p).tolist()
    assert set(drawn) == set(np.flatnonzero(probabilities(logits, 50.0, top_k, top_p)))


def test_greedy_takes_the_first_of_equals_and_marks_rows_with_no_answer():
    rows = [[-3, -1, -1], [0, np.nan, 5], [-np.inf] * 3, [1, np.inf, 0]]
    assert sample(rows, temperature=0).tolist() == [1, -1, -1, -1]


def test_a_seed_repeats_the_draws():
    def draws(seed):
        gl.manual_seed(seed)
        return sample(np.tile(LOGITS, (48, 1))).tolist()

    assert draws(1) == draws(1) != draws(2)


@pytest.mark.parametrize("options", [{"temperature": -1}, {"temperature": np.nan}, {"top_k": 0}, {"top_p": 0}])
def test_bad_settings(options):
    with pytest.raises(ValueError, match=f"sample: .*{next(iter(options))}"):
        sample(LOGITS, **options)
