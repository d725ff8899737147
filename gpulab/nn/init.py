"""Fills parameters in place, as `torch.nn.init` does."""

from __future__ import annotations

import math

from gpulab.tensors.tensor import Tensor


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance steady through an activation."""
    slope = 0.01 if param is None else param
    gains = dict.fromkeys(("linear", "conv1d", "conv2d", "sigmoid"), 1.0)
    gains |= {"tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + slope**2))}
    if nonlinearity not in gains:
        raise ValueError(f"calculate_gain: expected one of {', '.join(gains)}; got {nonlinearity!r}")
    return gains[nonlinearity]


def constant_(x: Tensor, val: float) -> Tensor:
    """Sets every element."""
    x.detach().fill_(val)
    return x


def zeros_(x: Tensor) -> Tensor:
    """Sets every element to zero."""
    return constant_(x, 0)


def ones_(x: Tensor) -> Tensor:
    """Sets every element to one."""
    return constant_(x, 1)


def uniform_(x: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Uniform between a and b."""
    x.detach().uniform_(a, b)
    return x


def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Normal."""
    x.detach().normal_(mean, std)
    return x


def _fans(x: Tensor) -> dict[str, int]:
    if x.ndim < 2:
        raise ValueError(f"init: fan-in and fan-out need a weight with two or more axes, got shape {x.shape}")
    taps = math.prod(x.shape[2:])
    return {"fan_in": max(x.shape[1] * taps, 1), "fan_out": max(x.shape[0] * taps, 1)}


def _uniform_with(x: Tensor, std: float) -> Tensor:
    return uniform_(x, -math.sqrt(3) * std, math.sqrt(3) * std)


def xavier_uniform_(x: Tensor, gain: float = 1.0) -> Tensor:
    """Uniform with variance 2 gain² / (fan_in + fan_out)."""
    return _uniform_with(x, gain * math.sqrt(2 / sum(_fans(x).values())))


def xavier_normal_(x: Tensor, gain: float = 1.0) -> Tensor:
    """Normal with variance 2 gain² / (fan_in + fan_out)."""
    return normal_(x, 0.0, gain * math.sqrt(2 / sum(_fans(x).values())))


def kaiming_uniform_(x: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Uniform with variance gain² / fan."""
    return _uniform_with(x, calculate_gain(nonlinearity, a) / math.sqrt(_fans(x)[mode]))


def kaiming_normal_(x: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Normal with variance gain² / fan."""
    return normal_(x, 0.0, calculate_gain(nonlinearity, a) / math.sqrt(_fans(x)[mode]))
