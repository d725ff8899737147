"""The dense layer, and layers that only rearrange."""

from __future__ import annotations

from gpulab.nn.module import Module, Parameter
from gpulab.ops.creation import empty
from gpulab.ops.elementwise import activations
from gpulab.ops.matmul.linear import linear
from gpulab.tensors.tensor import Tensor


def uniform_parameter(shape: tuple[int, ...], fan_in: int) -> Parameter:
    """Uniform within 1 / sqrt(fan_in), which is how PyTorch starts most weights and biases."""
    bound = fan_in**-0.5 if fan_in else 0.0
    return Parameter(empty(shape).uniform_(-bound, bound))


class Linear(Module):
    """activation(x @ weight.T + bias), in one dispatch.

    `activation` is None, "relu", "leaky_relu", "sigmoid", "tanh", "gelu" or "silu".
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True, activation: str | None = None) -> None:
        super().__init__()
        activations.by_name("Linear", activation)
        self.in_features, self.out_features, self.activation = in_features, out_features, activation
        self.weight = uniform_parameter((out_features, in_features), in_features)
        self.bias = uniform_parameter((out_features,), in_features) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return activations.by_name("Linear", self.activation)(linear(x, self.weight, self.bias))


class Flatten(Module):
    """Joins a run of axes into one: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(self.start_dim, self.end_dim)


class Unflatten(Module):
    """Splits one axis into several."""

    def __init__(self, dim: int, unflattened_size: tuple[int, ...]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(self.dim, self.unflattened_size)


class Identity(Module):
    """Returns its input."""

    def forward(self, x: Tensor) -> Tensor:
        return x
