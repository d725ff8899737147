"""The uniform distribution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpulab.distributions.distribution import Distribution, broadcast_all
from gpulab.ops.random import rand
from gpulab.tensors.tensor import Tensor


class Uniform(Distribution):
    """From `low` up to but not including `high`."""

    has_rsample = True

    def __init__(self, low: Any, high: Any, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, (), validate_args)
        self._refuse(lambda: self.low >= self.high, "low must be below high")

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def expand(self, batch_shape: Sequence[int]) -> Uniform:
        return Uniform(self.low.expand(batch_shape), self.high, False)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(rand(self._extended_shape(sample_shape), dtype=self.low.dtype))

    def log_prob(self, value: Tensor) -> Tensor:
        return ((self.low <= value) & (self.high > value)).float().log() - self.entropy()

    def cdf(self, value: Tensor) -> Tensor:
        return ((value - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + (self.high - self.low) * value

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()
