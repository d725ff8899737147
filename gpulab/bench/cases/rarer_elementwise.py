"""Inverse and hyperbolic functions, bits, and the arithmetic that optimisers are written in."""

from typing import Any

from gpulab.bench.case import Input, integers, normal, uniform
from gpulab.bench.cases.elementwise import each, whole, wide


def within_one(*shape: int) -> Input:
    return uniform(*shape, low=-0.95, high=0.95)


def above_one(*shape: int) -> Input:
    return uniform(*shape, low=1.1, high=9)


def chances(*shape: int) -> Input:
    return uniform(*shape, low=0.02, high=0.98)


def bits(*shape: int) -> Input:
    return integers(*shape, below=60)


def with_gaps(lib: Any, x: Any) -> Any:
    """With NaN and both infinities among its values."""
    return x.masked_fill(x > 5, lib.inf).masked_fill(x < -5, -lib.inf).masked_fill(x.abs() < 0.5, lib.nan)


def adam_step(lib: Any, weight: Any, gradient: Any, mean: Any, square: Any) -> Any:
    weight, mean, square = weight.clone(), mean.clone(), square.clone()
    mean.lerp_(gradient, 0.1)
    square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
    return weight.addcdiv_(mean, square.sqrt().add(1e-8), value=-0.1), mean, square


CASES = [
    *(each(name, within_one) for name in ("tan", "asin", "acos", "atanh", "erfinv")),
    *(each(name, wide) for name in ("atan", "asinh", "trunc", "frac", "sinc", "signbit", "deg2rad", "rad2deg")),
    *(each(name, normal) for name in ("sinh", "cosh", "exp2", "erfc")),
    *(each(name, above_one) for name in ("acosh", "log2", "log10")),
    *(each(name, wide, wide) for name in ("atan2", "hypot", "logaddexp", "fmax", "fmin")),
    each("copysign", wide, lambda *shape: normal(*shape, fixed=True), peer=lambda lib, a, b: a.abs() * b.sign()),
    each("logit", chances),
    each("xlogy", normal, uniform),
    each("fmod", wide, uniform),
    each("div/trunc", whole, run=lambda lib, x: (lib.div(x, -4, rounding_mode="trunc"), lib.fmod(x, 4))),
    each("round/decimals", wide, run=lambda lib, x: lib.round(x, decimals=1)),
    each("heaviside", whole, whole),
    each("lerp", normal, normal, chances),
    each("addcmul", normal, normal, normal),
    each("addcdiv", normal, normal, uniform),
    each("addcdiv/optimiser", normal, normal, normal, uniform, run=adam_step),
    each("clamp_min", normal, run=lambda lib, x: lib.clamp_min(x, 0.2)),
    each("clamp_max", normal, run=lambda lib, x: lib.clamp_max(x, 0.2)),
    each("nan_to_num", wide, run=lambda lib, x: lib.nan_to_num(with_gaps(lib, x), 1, 2, 3)),
    each("isposinf", wide, run=lambda lib, x: lib.isposinf(with_gaps(lib, x))),
    each("isneginf", wide, run=lambda lib, x: lib.isneginf(with_gaps(lib, x))),
    each("isclose", normal, normal, run=lambda lib, a, b: lib.isclose(a, b, 0.3, 0.1)),
    *(each(f"bitwise_{name}", whole, whole) for name in ("and", "or", "xor")),
    each("bitwise_not", whole),
    each("bitwise_left_shift", whole, bits),
    each("bitwise_right_shift", lambda *shape: integers(*shape, low=-(1 << 52), below=1 << 52), bits),
]
