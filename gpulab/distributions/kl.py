"""The Kullback-Leibler divergence, for the pairs of distributions that have a formula."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gpulab.distributions.bernoulli import Bernoulli
from gpulab.distributions.categorical import Categorical
from gpulab.distributions.distribution import Distribution
from gpulab.distributions.independent import Independent
from gpulab.distributions.multivariate_normal import MultivariateNormal
from gpulab.distributions.normal import Normal
from gpulab.distributions.uniform import Uniform
from gpulab.errors import type_name
from gpulab.ops.elementwise.activations import softplus
from gpulab.ops.elementwise.operators import where
from gpulab.tensors.tensor import Tensor

Formula = Callable[[Any, Any], Tensor]

_formulas: dict[tuple[type, type], Formula] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Formula], Formula]:
    """A decorator that gives `kl_divergence` a formula for two classes and their subclasses."""

    def register(formula: Formula) -> Formula:
        _formulas[type_p, type_q] = formula
        return formula

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean under p of `p.log_prob(x) - q.log_prob(x)`, for each distribution of the batch."""
    for first in type(p).__mro__:
        for second in type(q).__mro__:
            if formula := _formulas.get((first, second)):
                return formula(p, q)
    raise NotImplementedError(f"kl_divergence: no formula for {type_name(p)} and {type_name(q)}; see register_kl")


def _term(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """p log(p / q), which is 0 where p is, and otherwise infinite where q is 0."""
    term = p * where((p == 0) | (q == 0), 0.0, log_ratio)
    return where((p > 0) & (q == 0), math.inf, term)


@register_kl(Normal, Normal)
def _of_normals(p: Normal, q: Normal) -> Tensor:
    ratio = (p.scale.float() / q.scale).square()
    return 0.5 * (ratio + ((p.loc.float() - q.loc) / q.scale).square() - 1 - ratio.log())


@register_kl(MultivariateNormal, MultivariateNormal)
def _of_multivariate_normals(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    shift = p.loc - q.loc
    distance, spreads = q.squared_lengths(shift, p.factor.expand(*shift.shape, -1).movedim(-1, 0))
    return (distance + spreads.sum(0) - p.event_shape[0]) / 2 + q.entropy() - p.entropy()


@register_kl(Categorical, Categorical)
def _of_categoricals(p: Categorical, q: Categorical) -> Tensor:
    return _term(p.probs, q.probs, p.logits - q.logits).sum(-1)


@register_kl(Bernoulli, Bernoulli)
def _of_bernoullis(p: Bernoulli, q: Bernoulli) -> Tensor:
    ones = _term(p.probs, q.probs, softplus(-q.logits) - softplus(-p.logits))
    return ones + _term(1 - p.probs, 1 - q.probs, softplus(q.logits) - softplus(p.logits))


@register_kl(Uniform, Uniform)
def _of_uniforms(p: Uniform, q: Uniform) -> Tensor:
    return where((q.low > p.low) | (q.high < p.high), math.inf, q.entropy() - p.entropy())


@register_kl(Uniform, Normal)
def _of_uniform_and_normal(p: Uniform, q: Normal) -> Tensor:
    return p.variance / (2 * q.variance) - q.log_prob(p.mean) - p.entropy()


@register_kl(Independent, Independent)
def _of_independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("kl_divergence: two Independents must join the same number of axes")
    return p.summed(kl_divergence(p.base_dist, q.base_dist))
