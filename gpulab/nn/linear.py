"""The dense layer, and layers that only rearrange."""

from __future__ import annotations

from typing import Any

from gpulab.dtypes import DType
from gpulab.nn.module import Module
from gpulab.nn.parameters import empty_parameter, fill_uniform
from gpulab.ops.creation import as_tensor
from gpulab.ops.elementwise import activations
from gpulab.ops.matmul.linear import linear
from gpulab.tensors.tensor import Tensor


class Linear(Module):
    """activation(x @ weight.T + bias), in one dispatch.

    `activation` is None, "relu", "leaky_relu", "sigmoid", "tanh", "gelu" or "silu".
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        activations.by_name("Linear", activation)
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        self.weight = empty_parameter((out_features, in_features), device, dtype)
        self.bias = empty_parameter(out_features, device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_uniform([self.weight, self.bias], self.in_features)

    def forward(self, input: Tensor) -> Tensor:
        return activations.by_name("Linear", self.activation)(linear(as_tensor(input), self.weight, self.bias))


class Flatten(Module):
    """Joins a run of axes into one: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return as_tensor(input).flatten(self.start_dim, self.end_dim)


class Unflatten(Module):
    """Splits one axis into several."""

    def __init__(self, dim: int, unflattened_size: tuple[int, ...]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        return as_tensor(input).unflatten(self.dim, self.unflattened_size)


class Identity(Module):
    """Returns its input. It takes any arguments and ignores them, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input
