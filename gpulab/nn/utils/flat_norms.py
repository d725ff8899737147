"""`weight_norm` and `spectral_norm` in PyTorch's older form, whose tensors lie in the layer itself, as `weight_g`."""

from __future__ import annotations

from typing import Any

from gpulab.graph import no_grad
from gpulab.nn.module import Module
from gpulab.nn.utils.parametrizations import PowerIteration, WeightNorm
from gpulab.nn.utils.parametrize import Layer, keep, overwrite, stored_weight
from gpulab.ops.creation import tensor
from gpulab.tensors.tensor import Tensor


class _Computed:
    """What a module asks when the attribute is read or assigned."""

    suffixes: tuple[str, ...]

    def __init__(self, name: str) -> None:
        self.name = name

    def parts(self, module: Module) -> list[Tensor]:
        return [getattr(module, f"{self.name}_{suffix}") for suffix in self.suffixes]

    def install(self, module: Layer, weight: Tensor, parts: list[Tensor]) -> Layer:
        delattr(module, self.name)
        for suffix, x in zip(self.suffixes, parts, strict=True):
            keep(module, f"{self.name}_{suffix}", x, weight if self.is_learned(suffix) else x)
        module._gl_computed[self.name] = self
        return module

    def is_learned(self, suffix: str) -> bool:
        return True


class _WeightNorm(_Computed):
    suffixes = "g", "v"

    def __init__(self, name: str, dim: int | None) -> None:
        super().__init__(name)
        self.norm = WeightNorm(dim)

    def compute(self, module: Module) -> Tensor:
        return self.norm.forward(*self.parts(module))

    def assign(self, module: Module, value: Tensor) -> None:
        for x, new in zip(self.parts(module), self.norm.right_inverse(value.detach()), strict=True):
            overwrite(x, new)


class _SpectralNorm(_Computed):
    suffixes = "orig", "u", "v"

    def __init__(self, module: Module, name: str, iteration: PowerIteration) -> None:
        super().__init__(name)
        self.iteration, self.has_run = iteration, False
        self.hook = module.register_forward_pre_hook(self.before_forward)

    def is_learned(self, suffix: str) -> bool:
        return suffix == "orig"

    def before_forward(self, module: Module, args: Any) -> None:
        self.has_run = True
        if module.training:
            weight, u, v = self.parts(module)
            self.iteration.improve(self.iteration.matrix(weight.detach()).T, v, u, self.iteration.count)

    def compute(self, module: Module) -> Tensor:
        """Until the first call it is the stored weight, so that initialising `layer.weight` works, as in PyTorch."""
        weight, u, v = self.parts(module)
        return self.iteration.normalised(weight, u, v) if self.has_run else weight.detach()

    def assign(self, module: Module, value: Tensor) -> None:
        overwrite(self.parts(module)[0], value)


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Learns a weight's length and direction apart, as `weight_g` and `weight_v`."""
    weight, computed = stored_weight("weight_norm", module, name), _WeightNorm(name, dim)
    return computed.install(module, weight, [tensor(x) for x in computed.norm.right_inverse(weight.detach())])


def spectral_norm(
    module: Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Layer:
    """Divides `weight_orig` by its largest singular value. In training, every call improves the estimate."""
    weight, iteration = (
        stored_weight("spectral_norm", module, name),
        PowerIteration(module, n_power_iterations, eps, dim),
    )
    vectors = iteration.start(weight.detach())
    return _SpectralNorm(module, name, iteration).install(module, weight, [weight, *vectors])


def _remove(op: str, module: Layer, name: str, kind: type[Any]) -> Layer:
    if not isinstance(computed := module._gl_computed.get(name), kind):
        raise ValueError(f"{op}: {type(module).__name__} has none on {name!r}")
    if isinstance(computed, _SpectralNorm):
        computed.has_run = True
        computed.hook.remove()
    with no_grad():
        weight, like = getattr(module, name), computed.parts(module)[0]
    del module._gl_computed[name]
    for suffix in computed.suffixes:
        delattr(module, f"{name}_{suffix}")
    keep(module, name, weight, like)
    return module


def remove_weight_norm(module: Layer, name: str = "weight") -> Layer:
    """Stores the present weight as a plain parameter again."""
    return _remove("remove_weight_norm", module, name, _WeightNorm)


def remove_spectral_norm(module: Layer, name: str = "weight") -> Layer:
    """Stores the present weight as a plain parameter again."""
    return _remove("remove_spectral_norm", module, name, _SpectralNorm)
