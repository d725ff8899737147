"""The normal distribution of vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpulab.distributions.distribution import Distribution, broadcast_all
from gpulab.ops.creation import eye
from gpulab.ops.joining import stack
from gpulab.ops.random import randn
from gpulab.tensors.tensor import Tensor


class MultivariateNormal(Distribution):
    """With mean `loc`, and one of a covariance matrix, its inverse, and its lower triangular factor.

    It factors the matrix a column at a time, which suits tens of dimensions and not thousands.
    """

    has_rsample = True

    def __init__(
        self,
        loc: Any,
        covariance_matrix: Any = None,
        precision_matrix: Any = None,
        scale_tril: Any = None,
        validate_args: bool | None = None,
    ) -> None:
        given = [x for x in (covariance_matrix, precision_matrix, scale_tril) if x is not None]
        if len(given) != 1:
            raise ValueError("MultivariateNormal: pass one of covariance_matrix, precision_matrix and scale_tril")
        loc, matrix = (broadcast_all(x)[0].float() for x in (loc, *given))
        if not loc.ndim or matrix.shape[-2:] != loc.shape[-1:] * 2:
            raise ValueError(
                f"MultivariateNormal: needs shapes [..., n] and [..., n, n], got {loc.shape} and {matrix.shape}"
            )
        super().__init__(np.broadcast_shapes(loc.shape[:-1], matrix.shape[:-2]), loc.shape[-1:], validate_args)
        self.loc = loc.expand(self._extended_shape())
        if precision_matrix is not None:  # reversing both axes turns the factor that is upper triangular into a lower
            self.factor = _inverse(self._cholesky(matrix.flip(-2, -1)).flip(-2, -1).mT)
        else:
            self.factor = matrix.tril() if covariance_matrix is None else self._cholesky(matrix)

    def _cholesky(self, matrix: Tensor) -> Tensor:
        rest, columns, pivots = (matrix + matrix.mT) / 2, [], []
        for j in range(matrix.shape[-1]):
            pivots.append(rest[..., j, j, None])
            columns.append(column := rest[..., j] * pivots[-1].rsqrt())
            rest = rest - column[..., None] * column[..., None, :]
        self._refuse(lambda: stack(pivots) <= 0, "the matrix must be positive definite")
        return stack(columns, -1).tril()

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def scale_tril(self) -> Tensor:
        return self.factor.expand(*self._extended_shape(), -1)

    @property
    def covariance_matrix(self) -> Tensor:
        return (self.scale_tril[..., None, :] * self.factor[..., None, :, :]).sum(-1)

    @property
    def variance(self) -> Tensor:
        return self.scale_tril.square().sum(-1)

    def expand(self, batch_shape: Sequence[int]) -> MultivariateNormal:
        return MultivariateNormal(self.loc.expand(*batch_shape, -1), scale_tril=self.factor)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.loc + _times(self.factor, randn(self._extended_shape(sample_shape)))

    def squared_lengths(self, *vectors: Tensor) -> list[Tensor]:
        """Along the last axis, in units of the covariance: squared Mahalanobis distances from zero."""
        inverse = _inverse(self.factor)
        return [_times(inverse, x).square().sum(-1) for x in vectors]

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.event_shape[0] - self.squared_lengths(value - self.loc)[0]) / 2 - self.entropy()

    def entropy(self) -> Tensor:
        return (self.scale_tril.diagonal(0, -2, -1).log() + (1 + math.log(2 * math.pi)) / 2).sum(-1)


def _times(matrix: Tensor, vectors: Tensor) -> Tensor:
    """With no matmul, which autocast would round."""
    return (matrix * vectors[..., None, :]).sum(-1)


def _inverse(lower: Tensor) -> Tensor:
    rest, rows = eye(lower.shape[-1]), []
    for j in range(lower.shape[-1]):
        rows.append(row := rest[..., j, :] / lower[..., j, j, None])
        rest = rest - lower[..., j, None] * row[..., None, :]
    return stack(rows, -2)
