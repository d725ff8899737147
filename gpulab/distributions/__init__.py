"""Probability distributions, as in `torch.distributions`. They never read a value, so they work under capture."""

from typing import TYPE_CHECKING

from gpulab.distributions.bernoulli import Bernoulli
from gpulab.distributions.categorical import Categorical
from gpulab.distributions.distribution import Distribution
from gpulab.distributions.independent import Independent
from gpulab.distributions.kl import kl_divergence, register_kl
from gpulab.distributions.multivariate_normal import MultivariateNormal
from gpulab.distributions.normal import Normal
from gpulab.distributions.uniform import Uniform
from gpulab.errors import missing_names

if not TYPE_CHECKING:
    __getattr__ = missing_names(globals())
