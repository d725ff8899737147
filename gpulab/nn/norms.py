"""Layers that normalise each example by itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpulab.dtypes import DType
from gpulab.nn.module import Module
from gpulab.nn.parameters import empty_parameter, fill_affine
from gpulab.ops.creation import as_shape, as_tensor
from gpulab.ops.norm import normalising
from gpulab.ops.norm.group_norm import group_norm
from gpulab.tensors.tensor import Tensor


class LayerNorm(Module):
    """Gives the last axes mean 0 and variance 1, then a learned scale and shift."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = as_shape("LayerNorm", (normalized_shape,)), eps
        self.elementwise_affine = elementwise_affine
        self.weight = empty_parameter(self.normalized_shape, device, dtype) if elementwise_affine else None
        self.bias = empty_parameter(self.normalized_shape, device, dtype) if elementwise_affine and bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_affine(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return normalising.layer_norm(as_tensor(input), self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Gives the last axes a root mean square of 1, then a learned scale."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.eps = as_shape("RMSNorm", (normalized_shape,)), eps
        self.elementwise_affine = elementwise_affine
        self.weight = empty_parameter(self.normalized_shape, device, dtype) if elementwise_affine else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_affine(self.weight, None)

    def forward(self, x: Tensor) -> Tensor:
        return normalising.rms_norm(as_tensor(x), self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """Gives each group of channels in each example mean 0 and variance 1, then a learned scale and shift."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels cannot be split into {num_groups} equal groups")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.weight, self.bias = (empty_parameter(num_channels, device, dtype) if affine else None for _ in range(2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_affine(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class Softmax(Module):
    """exp(x / temperature), scaled to sum to one along an axis."""

    def __init__(self, dim: int | None = None, temperature: float = 1.0) -> None:
        super().__init__()
        self.dim, self.temperature = dim, temperature

    def forward(self, input: Tensor) -> Tensor:
        return normalising.softmax(as_tensor(input), self.dim, temperature=self.temperature)


class LogSoftmax(Softmax):
    """The logarithm of Softmax."""

    def forward(self, input: Tensor) -> Tensor:
        return normalising.log_softmax(as_tensor(input), self.dim, temperature=self.temperature)
