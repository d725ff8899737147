"""Weight normalisation and spectral normalisation, as `torch.nn.utils.parametrizations` has them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpulab.errors import missing_names
from gpulab.graph import autocast, no_grad
from gpulab.nn.module import Module
from gpulab.nn.utils.parametrize import Layer, is_parametrized, register_parametrization, stored_weight
from gpulab.ops.random import randn
from gpulab.tensors.tensor import Tensor, axis_index

_FIRST_ITERATIONS = 15


def norm_except(x: Tensor, dim: int | None) -> Tensor:
    """The norm over all axes but one, which are kept. As in PyTorch, -1 means the whole tensor, as None does."""
    if dim in (None, -1):
        return x.norm()
    others = [axis for axis in range(x.ndim) if axis != axis_index("weight_norm", dim, x.shape)]
    return x.norm(2, others, True) if others else x.abs()


class WeightNorm(Module):
    """A weight as its length `g` and its direction `v`."""

    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, g: Tensor, v: Tensor) -> Tensor:
        return v * (g / norm_except(v, self.dim))

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norm_except(weight, self.dim), weight


class PowerIteration:
    """Estimates a weight's largest singular value, from vectors u and v that it keeps improving."""

    def __init__(self, module: Module, n_power_iterations: int, eps: float, dim: int | None) -> None:
        if n_power_iterations < 1:
            raise ValueError(f"spectral_norm: n_power_iterations must be at least 1, got {n_power_iterations}")
        is_transposed = any(kind.__name__.startswith("ConvTranspose") for kind in type(module).__mro__)
        self.count, self.eps, self.dim = n_power_iterations, eps, int(is_transposed) if dim is None else dim

    def matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).reshape(weight.shape[self.dim], -1)

    def unit(self, x: Tensor) -> Tensor:
        exact = x.float()
        return (exact / exact.norm().maximum(self.eps)).to(x.dtype)

    def start(self, weight: Tensor) -> list[Tensor]:
        return [self.unit(randn(size, dtype=weight.dtype)) for size in self.matrix(weight).shape]

    def improve(self, matrix: Tensor, u: Tensor, v: Tensor, count: int) -> None:
        with no_grad(), autocast(enabled=False):
            for _ in range(count):
                u.copy_(self.unit(matrix @ v))
                v.copy_(self.unit(u @ matrix))

    def normalised(self, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
        # Clones, because a second forward pass changes u and v before the first one's backward needs them.
        with autocast(enabled=False):
            return weight / (u.clone() * (self.matrix(weight) @ v.clone())).sum()


class SpectralNorm(Module):
    """A weight over its largest singular value."""

    def __init__(self, weight: Tensor, iteration: PowerIteration) -> None:
        super().__init__()
        self.iteration = iteration
        if weight.ndim > 1:
            for name, x in zip(("_u", "_v"), iteration.start(weight), strict=True):
                self.register_buffer(name, x)
            iteration.improve(iteration.matrix(weight), self._u, self._v, _FIRST_ITERATIONS)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return self.iteration.unit(weight)
        if self.training:
            self.iteration.improve(self.iteration.matrix(weight), self._u, self._v, self.iteration.count)
        return self.iteration.normalised(weight, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Learns a weight's length and direction apart, as `parametrizations.weight.original0` and `original1`."""
    return register_parametrization(module, name, WeightNorm(dim), unsafe=True)


def spectral_norm(
    module: Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Layer:
    """Divides a weight by its largest singular value. In training, every read of the weight improves the estimate."""
    weight = getattr(module, name) if is_parametrized(module, name) else stored_weight("spectral_norm", module, name)
    iteration = PowerIteration(module, n_power_iterations, eps, dim)
    return register_parametrization(module, name, SpectralNorm(weight.detach(), iteration))


if not TYPE_CHECKING:
    __getattr__ = missing_names(globals())
