"""The activation functions as layers."""

from __future__ import annotations

from typing import Any

from gpulab.dtypes import DType
from gpulab.nn import init
from gpulab.nn.module import Module
from gpulab.nn.parameters import empty_parameter
from gpulab.ops.elementwise import activations
from gpulab.tensors.tensor import Tensor


class _Overwriting(Module):
    """With `inplace`, the result is written over the input."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def extra_repr(self) -> str:
        return ", ".join(setting for setting in super().extra_repr().split(", ") if setting != "inplace=False")


class ReLU(_Overwriting):
    """max(x, 0)."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.relu(input, self.inplace)


class ReLU6(_Overwriting):
    """x limited to [0, 6]."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.relu6(input, self.inplace)


class LeakyReLU(_Overwriting):
    """x above zero and `negative_slope * x` below."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = negative_slope

    def forward(self, input: Tensor) -> Tensor:
        return activations.leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(Module):
    """LeakyReLU with a learned slope: one for all, or one for each channel."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: DType | None = None
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = empty_parameter(num_parameters, device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return activations.prelu(input, self.weight)


class ELU(_Overwriting):
    """x above zero and `alpha * (exp(x) - 1)` below."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = alpha

    def forward(self, input: Tensor) -> Tensor:
        return activations.elu(input, self.alpha, self.inplace)


class SELU(_Overwriting):
    """ELU, scaled so that it keeps mean 0 and variance 1."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.selu(input, self.inplace)


class Hardtanh(_Overwriting):
    """x limited to [min_val, max_val]."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.min_val, self.max_val = min_val, max_val

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardtanh(input, self.min_val, self.max_val, self.inplace)


class Hardsigmoid(_Overwriting):
    """x / 6 + 1 / 2, limited to [0, 1]."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardsigmoid(input, self.inplace)


class Hardswish(_Overwriting):
    """x * hardsigmoid(x)."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardswish(input, self.inplace)


class Sigmoid(Module):
    """1 / (1 + exp(-x))."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.sigmoid(input)


class LogSigmoid(Module):
    """The logarithm of the sigmoid, without its underflow."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.logsigmoid(input)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.tanh(input)


class GELU(Module):
    """x times the normal distribution function of x."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return activations.gelu(input, self.approximate)


class SiLU(_Overwriting):
    """x * sigmoid(x)."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.silu(input, self.inplace)


class Mish(_Overwriting):
    """x * tanh(softplus(x))."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.mish(input, self.inplace)


class Softplus(Module):
    """log(1 + exp(beta x)) / beta."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Tensor) -> Tensor:
        return activations.softplus(input, self.beta, self.threshold)


class GLU(Module):
    """The first half of an axis times the sigmoid of its second half."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return activations.glu(input, self.dim)
