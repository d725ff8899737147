"""Rarer functions of each element. The maths is in `shaders_glsl/functions/special.glsl`, and the slopes are here."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gpulab import dtypes
from gpulab.graph import record
from gpulab.ops.elementwise.operators import Operand, floating, log, of_one, of_two, operands, where
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Tensor

_GAUSSIAN = 2 / math.sqrt(math.pi)


def _function(name: str, values: tuple[Operand, ...], *slopes: Callable[..., Any]) -> Tensor:
    """`op_<name>` of the values. Each slope gives the derivative by one of them, from all of them in float32."""
    found, dtype = operands(name, *values)

    def backward(g: Tensor, *saved: Any) -> list[Any]:
        exact = [x.float() if isinstance(x, Tensor) else g.new_full((), x, dtype=dtypes.float32) for x in saved]
        return [lambda slope=slope: g * slope(*exact) for slope in slopes]

    return record(name, apply(name, *found, dtype=floating(dtype)), found, backward, found, differentiable=True)


def _unary(name: str, summary: str, slope: Callable[..., Any]) -> Callable[..., Tensor]:
    return of_one(lambda x: _function(name, (x,), slope), name, summary)


def _binary(name: str, summary: str, *slopes: Callable[..., Any]) -> Callable[..., Tensor]:
    return of_two(lambda a, b: _function(name, (a, b), *slopes), name, summary)


def _over(numerator: Tensor, denominator: Tensor) -> Tensor:
    """For a numerator that is zero wherever the denominator is."""
    return numerator / where(denominator == 0, 1.0, denominator)


tan = _unary("tan", "The tangent.", lambda x: x.cos().square().reciprocal())
asin = _unary("asin", "The inverse sine.", lambda x: ((1 - x) * (1 + x)).rsqrt())
acos = _unary("acos", "The inverse cosine.", lambda x: -((1 - x) * (1 + x)).rsqrt())
atan = _unary("atan", "The inverse tangent.", lambda x: (1 + x.square()).reciprocal())
sinh = _unary("sinh", "The hyperbolic sine.", lambda x: x.cosh())
cosh = _unary("cosh", "The hyperbolic cosine.", lambda x: x.sinh())
asinh = _unary("asinh", "The inverse hyperbolic sine.", lambda x: (x.square() + 1).rsqrt())
acosh = _unary("acosh", "The inverse hyperbolic cosine.", lambda x: ((x - 1) * (x + 1)).rsqrt())
atanh = _unary("atanh", "The inverse hyperbolic tangent.", lambda x: ((1 - x) * (1 + x)).reciprocal())
exp2 = _unary("exp2", "Two to the power of each element.", lambda x: x.exp2() * math.log(2))
log2 = _unary("log2", "The logarithm to base two, exact at powers of two.", lambda x: 1 / math.log(2) / x)
log10 = _unary("log10", "The logarithm to base ten, exact at powers of ten.", lambda x: 1 / math.log(10) / x)
erfc = _unary("erfc", "1 - erf(x), accurate in the tail.", lambda x: -_GAUSSIAN * (-x.square()).exp())
erfinv = _unary("erfinv", "The inverse of `erf`.", lambda x: x.erfinv().square().exp() / _GAUSSIAN)

atan2 = _binary(
    "atan2",
    "The angle of the point whose y is `input` and whose x is `other`.",
    lambda y, x: _over(x, x.square() + y.square()),
    lambda y, x: _over(-y, x.square() + y.square()),
)
hypot = _binary("hypot", "sqrt(a² + b²), without overflow.", lambda a, b: a / a.hypot(b), lambda a, b: b / a.hypot(b))
logaddexp = _binary(
    "logaddexp",
    "log(exp(a) + exp(b)), without overflow.",
    lambda a, b: (a - b).sigmoid(),
    lambda a, b: (b - a).sigmoid(),
)
xlogy = _binary(
    "xlogy",
    "a * log(b), which is zero wherever a is.",
    lambda a, b: log(where((a == 0) & (b <= 0), 1.0, b)),
    lambda a, b: a / b,
)


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`, of the input limited to [eps, 1 - eps]."""
    p = input.float() if eps is None else input.float().clamp(eps, 1 - eps)
    return (p / (1 - p)).log().to(floating(input.dtype))


def sinc(input: Tensor) -> Tensor:
    """sin(πx) / (πx), and 1 at zero."""
    angle = input.float() * math.pi
    small = angle.abs() < 0.5  # there the quotient's derivative would cancel, so its series stands in
    far, near = where(small, 1.0, angle), where(small, angle, 0.0).square()
    return where(small, 1 - near / 6 * (1 - near / 20 * (1 - near / 42 * (1 - near / 72))), far.sin() / far).to(
        floating(input.dtype)
    )


def deg2rad(input: Tensor) -> Tensor:
    """Degrees in radians."""
    return input * (math.pi / 180)


def rad2deg(input: Tensor) -> Tensor:
    """Radians in degrees."""
    return input * (180 / math.pi)
