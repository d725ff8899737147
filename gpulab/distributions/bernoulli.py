"""The Bernoulli distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpulab.distributions.distribution import Distribution, broadcast_all, inside_unit, one_of
from gpulab.ops.elementwise.activations import softplus
from gpulab.ops.random import rand
from gpulab.tensors.tensor import Tensor


class Bernoulli(Distribution):
    """1 with this probability, or with these log-odds, and otherwise 0."""

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        self._param, self._has_logits = one_of("Bernoulli", probs, logits), logits is not None
        super().__init__(self._param.shape, (), validate_args)
        if logits is None:
            self._refuse(lambda: (self._param < 0) | (self._param > 1), "probs must be from 0 to 1; are they logits?")

    @property
    def logits(self) -> Tensor:
        if self._has_logits:
            return self._param
        probs = inside_unit(self._param)
        return probs.log() - (-probs).log1p()

    @property
    def probs(self) -> Tensor:
        return self._param.sigmoid() if self._has_logits else self._param

    mean = probs

    @property
    def mode(self) -> Tensor:
        probs = self.probs
        return (probs > 0.5).float().masked_fill(probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        probs = self.probs
        return probs * (1 - probs)

    def expand(self, batch_shape: Sequence[int]) -> Bernoulli:
        wide = self._param.expand(batch_shape)
        return Bernoulli(logits=wide) if self._has_logits else Bernoulli(wide)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return (rand(self._extended_shape(sample_shape)) < self.probs).float()

    def log_prob(self, value: Tensor) -> Tensor:
        logits, value = broadcast_all(self.logits, value)
        return (value - 1) * softplus(logits) - value * softplus(-logits)

    def entropy(self) -> Tensor:
        return -self.log_prob(self.probs)
