"""Layers that normalise each example by itself."""

from __future__ import annotations

from collections.abc import Sequence

from gpulab.nn.module import Module, Parameter
from gpulab.ops.creation import as_shape, ones, zeros
from gpulab.ops.norm import normalising
from gpulab.tensors.tensor import Tensor


class LayerNorm(Module):
    """Gives the last axes mean 0 and variance 1, then a learned scale and shift."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = as_shape("LayerNorm", (normalized_shape,)), eps
        self.elementwise_affine = elementwise_affine
        self.weight = Parameter(ones(self.normalized_shape)) if elementwise_affine else None
        self.bias = Parameter(zeros(self.normalized_shape)) if elementwise_affine and bias else None

    def forward(self, x: Tensor) -> Tensor:
        return normalising.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Gives the last axes a root mean square of 1, then a learned scale."""

    def __init__(
        self, normalized_shape: int | Sequence[int], eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = as_shape("RMSNorm", (normalized_shape,)), eps
        self.elementwise_affine = elementwise_affine
        self.weight = Parameter(ones(self.normalized_shape)) if elementwise_affine else None

    def forward(self, x: Tensor) -> Tensor:
        return normalising.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class Softmax(Module):
    """exp(x / temperature), scaled to sum to one along an axis."""

    def __init__(self, dim: int | None = None, temperature: float = 1.0) -> None:
        super().__init__()
        self.dim, self.temperature = dim, temperature

    def forward(self, x: Tensor) -> Tensor:
        return normalising.softmax(x, self.dim, temperature=self.temperature)


class LogSoftmax(Softmax):
    """The logarithm of Softmax."""

    def forward(self, x: Tensor) -> Tensor:
        return normalising.log_softmax(x, self.dim, temperature=self.temperature)
