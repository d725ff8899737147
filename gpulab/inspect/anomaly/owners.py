"""Finds the weight, gradient or running statistic that an operand is. Nothing lists them, so it searches the heap."""

from __future__ import annotations

import gc
from typing import NamedTuple, TypeVar

from gpulab.nn.module import Module
from gpulab.tensors.mapping import layout_of
from gpulab.tensors.tensor import Tensor

T = TypeVar("T")


class Owner(NamedTuple):
    """`name` is a path in the outermost network. A weight outside any has none."""

    name: str
    tensor: Tensor

    @property
    def start(self) -> int:
        return layout_of(self.tensor)[1]


def all_of(kind: type[T]) -> list[T]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]  # isinstance would wake lazy objects


def all_owners() -> list[Owner]:
    names = {x: "" for x in all_of(Tensor) if getattr(x, "_requires_grad", False) and x.is_leaf}
    modules = all_of(Module)
    inner = {child for module in modules for child in module.children()}
    for module in (module for module in modules if module not in inner):
        names |= {x: name for name, x in [*module.named_parameters(), *module.named_buffers()]}
    gradients = [Owner(name and f"{name}.grad", x.grad) for x, name in names.items() if x.grad is not None]
    return [Owner(name, x) for x, name in names.items()] + gradients


def owner_at(owners: list[Owner], x: Tensor, position: int = 0) -> Owner | None:
    """The one that holds the element so many after x's first."""
    place = layout_of(x)[1] + position
    holders = (each for each in owners if each.tensor.storage.buffer is x.storage.buffer)
    return next((each for each in holders if 0 <= place - each.start < each.tensor.numel()), None)
