import math

import numpy as np
import pytest

import gpulab as gl
from gpulab import distributions
from tests.helpers import assert_close
from tests.nn.twins import assert_same_facts, given

MASK = [0.0, -math.inf, 0.0]
# Each makes a distribution of a tensor of shape [2, 3].
KINDS = {
    "Normal": lambda lib, d, x: d.Normal(x, x[0].exp()),
    "Normal of numbers": lambda lib, d, x: d.Normal(x[0, 0], 2),
    "Uniform": lambda lib, d, x: d.Uniform(-x.abs() - 1, x.exp()),
    "Categorical": lambda lib, d, x: d.Categorical(x.exp()),
    "Categorical of masked logits": lambda lib, d, x: d.Categorical(logits=x + lib.tensor(MASK)),
    "Categorical of one row": lambda lib, d, x: d.Categorical(logits=x[0]),
    "Bernoulli": lambda lib, d, x: d.Bernoulli(x.sigmoid()),
    "Bernoulli of logits": lambda lib, d, x: d.Bernoulli(logits=x * 3),
    "Multivariate": lambda lib, d, x: d.MultivariateNormal(x, x.T @ x + lib.eye(3)),
    "Independent": lambda lib, d, x: d.Independent(d.Normal(x, 0.5), 1),
}


def formulas(lib, kind):
    x = given(lib, 2, 3).requires_grad_()
    p, q = (KINDS[kind](lib, lib.distributions, each) for each in (x, x * 2))
    drawn = p.sample((4, 1))
    yield p.batch_shape, p.event_shape, p.has_rsample, drawn.shape, drawn.requires_grad, str(drawn.dtype).split(".")[1]
    value = (given(lib, *drawn.shape) > 0).to(drawn.dtype) * (2 if "Categorical" in kind else 1)
    value = -value / 2 if kind == "Uniform" else value
    terms = p.log_prob(value), p.entropy(), lib.distributions.kl_divergence(p, q)
    yield terms, p.expand((5, *p.batch_shape)).entropy()
    yield (p.probs, p.logits, p.mode) if "Categorical" in kind else (p.mean, p.variance, p.stddev)
    if "masked" not in kind and kind != "Uniform":  # PyTorch's gradients are not finite there
        yield [lib.autograd.grad(term.sum() + x.sum(), x, retain_graph=True) for term in terms]


@pytest.mark.parametrize("kind", KINDS)
def test_formulas_are_pytorchs(kind):
    assert_same_facts(formulas, kind, tolerance=1e-4)


def test_the_other_matrices_of_a_multivariate_normal():
    def facts(lib):
        x, make = given(lib, 4, 2, 2), lib.distributions.MultivariateNormal
        p, q = make(x[0, 0], precision_matrix=x @ x.mT + lib.eye(2)), make(x[0, 1], scale_tril=x[0].exp().tril())
        yield p.covariance_matrix, p.scale_tril, q.log_prob(x[:, 0]), lib.distributions.kl_divergence(q, p)

    assert_same_facts(facts)


def test_quantiles_and_a_mixed_pair():
    def facts(lib):
        d, x = lib.distributions, given(lib, 5)
        normal, uniform = d.Normal(x, 2.0), d.Uniform(-3.0, x.abs() + 3)
        yield (
            [(each.cdf(x / 2), each.icdf(x.sigmoid())) for each in (normal, uniform)],
            d.kl_divergence(uniform, normal),
        )

    assert_same_facts(facts)


@pytest.mark.parametrize("kind", KINDS)
def test_samples_have_the_entropy_and_are_new_at_each_replay(kind):
    p = KINDS[kind](gl, distributions, given(gl, 2, 3))

    @gl.capture
    def draw():
        drawn = p.sample((4000,))
        return drawn, -p.log_prob(drawn).mean(0)

    (first, _), (second, surprise) = draw(), draw()
    assert draw.replays == 1 and not gl.equal(first, second)
    np.testing.assert_allclose(surprise.numpy(), p.entropy().numpy(), atol=0.06)


def test_a_masked_category_has_a_finite_gradient():
    x = gl.tensor([1.0, 2.0, 3.0], requires_grad=True)
    p, q = (distributions.Categorical(logits=each + gl.tensor(MASK)) for each in (x, x * 2))
    (p.entropy() + distributions.kl_divergence(p, q)).backward()
    kept = gl.tensor([1.0, 3.0], requires_grad=True)
    p, q = (distributions.Categorical(logits=each) for each in (kept, kept * 2))
    (p.entropy() + distributions.kl_divergence(p, q)).backward()
    assert_close(x.grad, np.insert(kept.grad.numpy(), 1, 0))


def test_rsample_has_gradients():
    loc, scale = gl.zeros(3, requires_grad=True), gl.ones(3, requires_grad=True)
    (drawn := distributions.Normal(loc, scale).rsample()).sum().backward()
    assert loc.grad.tolist() == [1] * 3 and scale.grad.tolist() == drawn.tolist()


def test_mistakes():
    with pytest.raises(ValueError, match="either probs or logits"):
        distributions.Categorical()
    with pytest.raises(NotImplementedError, match="Normal and Bernoulli"):
        distributions.kl_divergence(distributions.Normal(0, 1), distributions.Bernoulli(0.5))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Normal", (0, [1.0, 0.0])),
        ("Uniform", (1, 1)),
        ("MultivariateNormal", ([0, 0], [[1, 2], [2, 1]])),
        ("Bernoulli", (1.5,)),
        ("Categorical", ([-1.0, 2.0],)),
    ],
)
def test_parameters_out_of_range(name, arguments):
    getattr(distributions, name)(*arguments, validate_args=False)
    gl.synchronize()
    getattr(distributions, name)(*arguments)
    with pytest.raises(ValueError, match=name):
        gl.synchronize()
