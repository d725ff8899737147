"""Arithmetic and tests that are a few of the basic operators. Fusion makes each a single pass."""

from __future__ import annotations

import math
from typing import Any

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.graph import needs_gradient, record
from gpulab.ops.creation import zeros_like
from gpulab.ops.elementwise.operators import Operand, clamp, floating, operands, where
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Tensor


def _widened(op: str, *values: Operand) -> tuple[list[Any], DType]:
    """The operands, with half precision as float32 so that only the result is rounded, and that result's type."""
    found, dtype = operands(op, *values)
    return [x.float() if dtype.is_floating_point and isinstance(x, Tensor) else x for x in found], dtype


def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """input + weight * (end - input), exact at weights of 0 and 1."""
    (start, stop, share), dtype = _widened("lerp", input, end, weight)
    span = stop - start
    if isinstance(share, Tensor):
        out = where(share.abs() < 0.5, start + share * span, stop - span * (1 - share))
    else:
        out = start + share * span if abs(share) < 0.5 else stop - span * (1 - share)
    return out.to(floating(dtype))


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """input + value * tensor1 * tensor2."""
    (base, a, b), dtype = _widened("addcmul", input, tensor1, tensor2)
    return (base + value * a * b).to(dtype)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """input + value * tensor1 / tensor2."""
    (base, a, b), dtype = _widened("addcdiv", input, tensor1, tensor2)
    return (base + value * a / b).to(floating(dtype))


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """`clamp` from below."""
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """`clamp` from above."""
    return clamp(input, max=max)


def fmax(input: Tensor, other: Tensor) -> Tensor:
    """The larger of each pair, passing over a NaN."""
    return where((input >= other) | other.isnan(), input, other)


def fmin(input: Tensor, other: Tensor) -> Tensor:
    """The smaller of each pair, passing over a NaN."""
    return where((input <= other) | other.isnan(), input, other)


def frac(input: Tensor) -> Tensor:
    """What `trunc` cuts off."""
    return input - input.detach().trunc()


def signbit(input: Operand) -> Tensor:
    """Whether each element is negative, as -0.0 is."""
    return apply("signbit", input, dtype=dtypes.bool, kinds=("float", "bool"))


def copysign(input: Tensor, other: Operand) -> Tensor:
    """The input's size with the other's sign."""
    size = input.to(floating(operands("copysign", input, other)[1])).abs()
    out = where(signbit(other), -size, size)
    if not needs_gradient(other):
        return out
    return record("copysign", out.detach(), (out, other), lambda g: (g, lambda: zeros_like(g)), differentiable=True)


def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """0 below zero, 1 above, and `values` at zero."""
    return where(input == 0, values, (input > 0).to(input.dtype))


def isposinf(input: Tensor) -> Tensor:
    """Whether each element is plus infinity."""
    return input == math.inf


def isneginf(input: Tensor) -> Tensor:
    """Whether each element is minus infinity."""
    return input == -math.inf


def nan_to_num(
    input: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replaces NaN, by default with zero, and the infinities, by default with the type's extremes."""
    if not input.dtype.is_floating_point:
        return input.clone()
    largest = dtypes.finfo(input.dtype).max
    infinite = where(input > 0, largest if posinf is None else posinf, -largest if neginf is None else neginf)
    return where(input.isfinite(), input, where(input.isnan(), nan or 0.0, infinite).to(input.dtype))


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether |input - other| <= atol + rtol * |other|, for each pair."""
    (a, b), _ = _widened("isclose", input.detach(), other.detach())
    finite = a.isfinite() & b.isfinite()
    near, far = (where(finite, x, 0) for x in (a, b))
    close = where(finite, near.maximum(far) - near.minimum(far) <= atol + rtol * far.abs(), a == b)
    return close | (a.isnan() & b.isnan()) if equal_nan else close
