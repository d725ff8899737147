"""A batch of distributions as one distribution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpulab.distributions.distribution import Distribution
from gpulab.tensors.tensor import Tensor


class Independent(Distribution):
    """Takes the last batch axes of a distribution as part of one value, so that `log_prob` adds over them."""

    def __init__(
        self, base_distribution: Any, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims
        shape, self.has_rsample = base_distribution.batch_shape, base_distribution.has_rsample
        if not 0 <= (kept := len(shape) - reinterpreted_batch_ndims) <= len(shape):
            raise ValueError(f"Independent: batch shape {shape} has no {reinterpreted_batch_ndims} axes")
        super().__init__(shape[:kept], (*shape[kept:], *base_distribution.event_shape))

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def expand(self, batch_shape: Sequence[int]) -> Independent:
        count = self.reinterpreted_batch_ndims
        return Independent(self.base_dist.expand((*batch_shape, *self.event_shape[:count])), count)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def summed(self, x: Tensor) -> Tensor:
        count = self.reinterpreted_batch_ndims
        return x.sum(tuple(range(-count, 0))) if count else x

    def log_prob(self, value: Tensor) -> Tensor:
        return self.summed(self.base_dist.log_prob(value))

    def entropy(self) -> Tensor:
        return self.summed(self.base_dist.entropy())
