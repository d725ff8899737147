"""Tells whether a network, or some tensors, have changed since they were looked at. It holds none of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from gpulab.nn.module import Module
from gpulab.tensors.tensor import Tensor


@dataclass(frozen=True)
class Fingerprint:
    layers: tuple[object, ...]
    values: tuple[object, ...]

    @classmethod
    def of(cls, model: Module | None, others: Iterable[Tensor | None] = ()) -> Fingerprint:
        if model is None:
            return cls((), _versions(others))
        layers = [(name, type(module)) for name, module in model.named_modules()]
        weights = [(name, x.shape, x.storage.serial) for name, x in model.named_parameters()]
        settings = [(module.training, module.extra_repr()) for module in model.modules()]
        frozen = [x.requires_grad for x in model.parameters()]
        versions = _versions([*model.parameters(), *model.buffers(), *others])
        return cls((*layers, *weights), (*settings, *frozen, *versions))

    def change_since(self, earlier: Fingerprint) -> str:
        """What differs: "layers", or else "values", or else nothing."""
        return "layers" if self.layers != earlier.layers else "values" if self.values != earlier.values else ""


def _versions(tensors: Iterable[Tensor | None]) -> tuple[object, ...]:
    return tuple(None if x is None else (x.storage.serial, x.storage.version) for x in tensors)
