"""The normal distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpulab.distributions.distribution import Distribution, broadcast_all
from gpulab.ops.random import randn
from gpulab.tensors.tensor import Tensor

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Normal(Distribution):
    """With mean `loc` and standard deviation `scale`."""

    has_rsample = True

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        super().__init__(self.loc.shape, (), validate_args)
        self._refuse(lambda: self.scale <= 0, "the scale must be above 0")

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def expand(self, batch_shape: Sequence[int]) -> Normal:
        return Normal(self.loc.expand(batch_shape), self.scale, False)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.loc + randn(self._extended_shape(sample_shape), dtype=self.loc.dtype) * self.scale

    def _standardised(self, value: Tensor) -> Tensor:
        return (value - self.loc.float()) / self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self._standardised(value).square() - self.scale.float().log() - _LOG_ROOT_TWO_PI

    def cdf(self, value: Tensor) -> Tensor:
        return 0.5 + 0.5 * (self._standardised(value) * math.sqrt(0.5)).erf()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (2 * broadcast_all(value)[0] - 1).erfinv() * math.sqrt(2)

    def entropy(self) -> Tensor:
        return self.scale.float().log() + (0.5 + _LOG_ROOT_TWO_PI)
