"""Fills parameters in place, as `torch.nn.init` does."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from gpulab.errors import missing_names
from gpulab.ops.creation import eye
from gpulab.ops.random import rand, randn
from gpulab.tensors.generator import Generator
from gpulab.tensors.tensor import Tensor

_LINEAR = "linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
_BELOW_ONE = 1 - 2**-24


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance steady through an activation."""
    slope = 0.01 if param is None else param
    gains = dict.fromkeys(_LINEAR, 1.0)
    gains |= {"tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + slope**2)), "selu": 3 / 4}
    if nonlinearity not in gains:
        raise ValueError(f"calculate_gain: expected one of {', '.join(gains)}; got {nonlinearity!r}")
    return gains[nonlinearity]


def _set(tensor: Tensor, values: Tensor | np.ndarray | float) -> Tensor:
    tensor.detach().copy_(values)
    return tensor


def _check_rank(op: str, tensor: Tensor, least: int, most: float) -> None:
    if not least <= tensor.ndim <= most:
        axes = least if least == most else f"{least} or more" if most == math.inf else f"{least} to {most}"
        raise ValueError(f"{op}: needs a weight with {axes} axes, got shape {tensor.shape}")


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Sets every element."""
    return _set(tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    """Sets every element to zero."""
    return _set(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Sets every element to one."""
    return _set(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """Ones on the diagonal and zeros elsewhere."""
    _check_rank("eye_", tensor, 2, 2)
    return _set(tensor, eye(tensor.shape[0], tensor.shape[1]))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """The weight of a convolution that passes on as many of its channels as it can, unchanged."""
    _check_rank("dirac_", tensor, 3, 5)
    outputs, inputs, *taps = tensor.shape
    if groups < 1 or outputs % groups:
        raise ValueError(f"dirac_: {outputs} output channels do not make {groups} groups")
    centre = zeros_(tensor).detach()[:, :, *(size // 2 for size in taps)]
    centre.copy_(eye(outputs // groups, inputs).repeat(groups, 1))
    return tensor


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform between a and b."""
    tensor.detach().uniform_(a, b, generator=generator)
    return tensor


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal."""
    tensor.detach().normal_(mean, std, generator=generator)
    return tensor


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal, given that it lies between a and b. Those are values, not multiples of `std`."""
    if not (a <= b and std > 0):
        raise ValueError(f"trunc_normal_: needs a <= b and std > 0, got a={a}, b={b} and std={std}")
    low, high = (math.erf((end - mean) / (std * math.sqrt(2))) for end in (a, b))
    # At exactly 1 the inverse is infinite, and would put a weight on the bound, a hundred deviations out.
    drawn = (rand(tensor.shape, generator=generator) * (high - low) + low).clamp(-_BELOW_ONE, _BELOW_ONE)
    return _set(tensor, (drawn.erfinv() * (std * math.sqrt(2)) + mean).clamp(a, b))


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Orthonormal rows, or columns if those are fewer, times `gain`. The QR decomposition runs on the host."""
    _check_rank("orthogonal_", tensor, 2, math.inf)
    rows, columns = len(tensor), math.prod(tensor.shape[1:])
    q, r = np.linalg.qr(randn(max(rows, columns), min(rows, columns), generator=generator).numpy())
    q *= np.copysign(gain, gain * r.diagonal())  # without which some orientations would be likelier than others
    return _set(tensor, (q.T if rows < columns else q).reshape(tensor.shape))


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Normal, with this share of each column zero."""
    _check_rank("sparse_", tensor, 2, 2)
    kept = rand(tensor.shape, generator=generator).argsort(0) >= math.ceil(sparsity * len(tensor))
    return _set(tensor, randn(tensor.shape, generator=generator) * std * kept)


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """Under PyTorch's name, because layers written for it call this."""
    _check_rank("init", tensor, 2, math.inf)
    taps = math.prod(tensor.shape[2:])
    return tensor.shape[1] * taps, tensor.shape[0] * taps


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    if mode.lower() not in (modes := ("fan_in", "fan_out")):
        raise ValueError(f"init: the mode must be 'fan_in' or 'fan_out', got {mode!r}")
    return _calculate_fan_in_and_fan_out(tensor)[modes.index(mode.lower())]


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, a) / math.sqrt(max(_calculate_correct_fan(tensor, mode), 1))


def _uniform_with(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform with variance 2 gain² / (fan_in + fan_out)."""
    return _uniform_with(tensor, _xavier_std(tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal with variance 2 gain² / (fan_in + fan_out)."""
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform with variance gain² / fan."""
    return _uniform_with(tensor, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal with variance gain² / fan."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


if not TYPE_CHECKING:
    __getattr__ = missing_names(globals())
