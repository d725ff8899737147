"""How layers make their parameters. A constructor allocates them, and its `reset_parameters` fills them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpulab.dtypes import DType, as_dtype
from gpulab.nn import init
from gpulab.nn.module import Module, Parameter
from gpulab.ops.creation import empty
from gpulab.tensors.tensor import Tensor


def empty_parameter(shape: int | Sequence[int], device: Any, dtype: DType | None) -> Parameter:
    """This is where a layer's `device=` and `dtype=` end up."""
    return Parameter(empty(shape, dtype=dtype and as_dtype(dtype), device=device))


def fill_uniform(parameters: Sequence[Tensor | None], fan_in: int) -> None:
    """Uniform within 1 / sqrt(fan_in), which is how PyTorch starts most weights and biases."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    for parameter in parameters:
        if parameter is not None:
            init.uniform_(parameter, -bound, bound)


def fill_affine(weight: Tensor | None, bias: Tensor | None) -> None:
    """A scale of one and a shift of zero, which is how norms start."""
    for parameter, value in ((weight, 1), (bias, 0)):
        if parameter is not None:
            init.constant_(parameter, value)


class Composite(Module):
    """A layer whose parameters are its children's."""

    def reset_parameters(self) -> None:
        for child in self.children():
            _reset(child)


def _reset(layer: Module) -> None:
    if hasattr(layer, "reset_parameters"):
        layer.reset_parameters()
    else:
        for child in layer.children():
            _reset(child)
