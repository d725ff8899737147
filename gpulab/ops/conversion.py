"""A tensor in another type, on the same device."""

from __future__ import annotations

from typing import Any

from gpulab.dtypes import DType
from gpulab.ops.elementwise import operators
from gpulab.tensors.devices import target_dtype
from gpulab.tensors.tensor import Tensor


def to(input: Tensor, *targets: Any, copy: bool = False, **options: Any) -> Tensor:
    """The tensor in a given type, or in that of another tensor. A device changes nothing: there is only one."""
    plain = len(targets) == 1 and type(targets[0]) is DType and not options
    out = operators.to(input, targets[0] if plain else target_dtype(*targets, **options) or input.dtype)
    return operators.clone(input) if copy and out is input else out
