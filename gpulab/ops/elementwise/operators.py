"""Element-wise arithmetic, comparisons, logic and casts. The maths is in `shaders_glsl/functions`."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.graph import needs_gradient, record
from gpulab.ops.creation import dtype_of_number, is_foreign_array, tensor, zeros_like
from gpulab.tensors.mapping import apply, copy
from gpulab.tensors.tensor import Tensor

Operand = Tensor | float
Curvature = Callable[..., Operand]
Op = TypeVar("Op", bound=Callable[..., Tensor])


def operands(op: str, *values: Any) -> tuple[list[Any], DType]:
    """The values as tensors and numbers, and the type of their result.

    As in PyTorch, a number or a zero-dimensional tensor counts only if it is of a higher kind (bool, int, float).
    """
    first, last = values[0], values[-1]
    if len(values) <= 2 and isinstance(first, Tensor):  # the commonest cases need no promotion
        dtype = first.dtype
        if last.dtype is dtype if isinstance(last, Tensor) else type(last) is float and dtype.is_floating_point:
            return list(values), dtype
    found: list[Any] = []
    types = []
    for value in values:
        if not isinstance(value, (Tensor, float, int)) and (
            isinstance(value, (list, tuple)) or is_foreign_array(value)
        ):
            value = tensor(value)
        found.append(value)
        is_tensor = isinstance(value, Tensor)
        types.append((0 if value.shape else 1, value.dtype) if is_tensor else (2, dtype_of_number(op, value)))
    return found, _result_type(*types)


@functools.cache
def _result_type(*types: tuple[int, DType]) -> DType:
    by_priority: list[DType | None] = [None, None, None]
    for priority, dtype in types:
        by_priority[priority] = dtypes.promote(by_priority[priority] or dtype, dtype)
    return max([dtype for dtype in by_priority if dtype], key=dtypes.category)


def floating(dtype: DType) -> DType:
    return dtype if dtype.is_floating_point else dtypes.float32


def gradient(function: str, g: Tensor, *arguments: Operand, curvatures: Sequence[Curvature] = ()) -> Tensor:
    """`op_<function>` of a result's gradient and what the forward op saved. It is g times a slope.

    That is an op like any other. `curvatures` are the slope's derivatives by the first arguments, as functions of all.
    """
    out = apply(function, g, *arguments, dtype=g.dtype)
    if not needs_gradient(g, *arguments):
        return out

    def backward(gg: Tensor, g: Tensor, *saved: Operand) -> list[Any]:
        def by_argument(position: int) -> Tensor:
            if position >= len(curvatures):
                raise NotImplementedError(f"backward: {function.removesuffix('_grad')} has no second derivative")
            curvature = curvatures[position](*saved)
            return zeros_like(gg) if isinstance(curvature, int) and not curvature else gg * g * curvature

        by_arguments = [functools.partial(by_argument, position) for position in range(len(saved))]
        return [lambda: gradient(function, gg, *saved, curvatures=curvatures), *by_arguments]

    return record(function, out, (g, *arguments), backward, (g, *arguments), differentiable=True)


def flat(*_: Operand) -> int:
    """The curvature of a function that is made of straight lines."""
    return 0


def unary(
    name: str,
    x: Tensor,
    *settings: float,
    uses: str | None = "input",
    on_integers: bool = False,
    curvature: Curvature | None = None,
) -> Tensor:
    """`op_<name>(x, *settings)`. Its gradient is `op_<name>_grad` of what it `uses`: the input, the output or None.

    `curvature(used, *settings)` is the derivative of the slope by what it uses. It gives the second derivative.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type_name(x)}; convert it with gl.tensor")
    out = apply(name, x, *settings, dtype=x.dtype if on_integers and x.dtype.is_integer else floating(x.dtype))
    if uses is None:  # flat wherever it has a slope at all
        return record(name, out, (x,), lambda g: (zeros_like(g),), differentiable=True)

    def backward(g: Tensor, used: Tensor) -> tuple[Tensor]:
        return (gradient(f"{name}_grad", g, used, *settings, curvatures=[curvature] if curvature else ()),)

    return record(name, out, (x,), backward, (x if uses == "input" else out,), differentiable=True)


def _unary(
    name: str, summary: str, uses: str | None, curvature: Curvature | None = None, on_integers: bool = False
) -> Callable[[Tensor], Tensor]:
    def op(input: Tensor) -> Tensor:
        return unary(name, input, uses=uses, on_integers=on_integers, curvature=curvature)

    return _named(op, name, summary)


def _named(op: Op, name: str, summary: str) -> Op:
    op.__name__ = op.__qualname__ = name
    op.__doc__ = summary
    return op


exp = _unary("exp", "e to the power of each element.", "output", lambda y: 1)
expm1 = _unary("expm1", "exp(x) - 1, accurate near zero.", "output", lambda y: 1)
log = _unary("log", "The natural logarithm: -inf at zero, NaN below.", "input", lambda x: -1 / x.square())
log1p = _unary("log1p", "log(1 + x), accurate near zero.", "input", lambda x: -1 / (1 + x).square())
sqrt = _unary("sqrt", "The square root.", "output", lambda y: -0.5 / y.square())
rsqrt = _unary("rsqrt", "One over the square root.", "output", lambda y: -1.5 * y.square())
reciprocal = _unary("reciprocal", "One over each element.", "output", lambda y: -2 * y)
sin = _unary("sin", "The sine.", "input", lambda x: -x.sin())
cos = _unary("cos", "The cosine.", "input", lambda x: -x.cos())
erf = _unary("erf", "The error function.", "input", lambda x: -4 / math.sqrt(math.pi) * x * (-x.square()).exp())
abs = _unary("abs", "The absolute value.", "input", flat, on_integers=True)
floor = _unary("floor", "Rounds down.", None, on_integers=True)
ceil = _unary("ceil", "Rounds up.", None, on_integers=True)
trunc = _unary("trunc", "Rounds towards zero.", None, on_integers=True)


def _is_bool(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype is dtypes.bool


def square(input: Tensor) -> Tensor:
    """Each element times itself. Bools count as int64."""
    return unary("square", input.long() if _is_bool(input) else input, on_integers=True, curvature=lambda x: 2)


def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1. A bool is its own sign."""
    return copy(input, name="sign") if _is_bool(input) else unary("sign", input, uses=None, on_integers=True)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Rounds to the nearest whole number, or to so many decimals. Halves go to the even one."""
    if not decimals:
        return unary("round", input, uses=None, on_integers=True)
    exact, scale = input.float(), 10.0 ** builtins.abs(decimals)
    return to(round(exact * scale) / scale if decimals > 0 else round(exact / scale) * scale, input.dtype)


def _arithmetic(name: str, *values: Any, to_float: bool = False) -> tuple[Any, ...]:
    """The result of `op_<name>`, then the operands that it took."""
    found, dtype = operands(name, *values)
    dtype = floating(dtype) if to_float else dtype
    return apply(name, *found, dtype=dtype, kinds=(dtypes.compute_type(dtype).kind,) * (len(found) + 1)), *found


def neg(input: Tensor) -> Tensor:
    """Minus the input."""
    return record("neg", _arithmetic("neg", input)[0], (input,), lambda g: (neg(g),), differentiable=True)


def times(x: Any, factor: Operand) -> Any:
    return x if not isinstance(factor, Tensor) and factor == 1 else x * factor


def add(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """input + alpha * other."""
    out, input, other = _arithmetic("add", input, times(other, alpha))
    return record("add", out, (input, other), lambda g: (g, g), differentiable=True)


def sub(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """input - alpha * other."""
    out, input, other = _arithmetic("sub", input, times(other, alpha))
    return record("sub", out, (input, other), lambda g: (g, lambda: neg(g)), differentiable=True)


def mul(input: Operand, other: Operand) -> Tensor:
    """input * other."""
    out, input, other = _arithmetic("mul", input, other)
    saved = input if needs_gradient(other) else None, other if needs_gradient(input) else None
    return record(
        "mul", out, (input, other), lambda g, a, b: (lambda: mul(g, b), lambda: mul(g, a)), saved, differentiable=True
    )


def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """input / other. `rounding_mode` rounds it down ("floor") or towards zero ("trunc")."""
    if rounding_mode in ("floor", "trunc"):
        out, input, other = _arithmetic(f"{rounding_mode}_divide", input, other)
        return record("div", out, (input, other), lambda g: (zeros_like(g),) * 2, differentiable=True)
    if rounding_mode is not None:
        raise ValueError(f"div: rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    out, input, other = _arithmetic("div", input, other, to_float=True)

    def backward(g: Tensor, a: Operand, b: Operand) -> tuple[Any, ...]:
        curvatures = lambda a, b: -1 / b / b, lambda a, b: 2 * a / b / b / b
        return lambda: div(g, b), lambda: gradient("divisor_grad", g, a, b, curvatures=curvatures)

    return record(
        "div", out, (input, other), backward, (input if needs_gradient(other) else None, other), differentiable=True
    )


def floor_divide(input: Operand, other: Operand) -> Tensor:
    """input // other. An integer divided by zero gives zero."""
    return _arithmetic("floor_divide", input, other)[0]


def _remainder(name: str, rounding: str, a: Operand, b: Operand) -> Tensor:
    def backward(g: Tensor, a: Operand, b: Operand) -> tuple[Any, ...]:
        return g, lambda: -g * _arithmetic(f"{rounding}_divide", a, b)[0]

    out, a, b = _arithmetic(name, a, b)
    return record(name, out, (a, b), backward, (a, b) if needs_gradient(b) else (0, 0), differentiable=True)


def remainder(input: Operand, other: Operand) -> Tensor:
    """input % other, with the sign of `other`."""
    return _remainder("remainder", "floor", input, other)


def fmod(input: Operand, other: Operand) -> Tensor:
    """The remainder with the sign of `input`, as in C."""
    return _remainder("fmod", "trunc", input, other)


def pow(input: Operand, exponent: Operand) -> Tensor:
    """input ** exponent."""
    if type(exponent) is int and exponent == 2 and isinstance(input, Tensor):
        return square(input)
    out, input, exponent = _arithmetic("pow", input, exponent)

    def backward(g: Tensor, *saved: Operand) -> tuple[Any, ...]:
        return (
            lambda: gradient("base_grad", g, *saved, curvatures=(_power_by_base_twice, _power_by_both)),
            lambda: gradient("exponent_grad", g, *saved, curvatures=(_power_by_both, _power_by_exponent_twice)),
        )

    return record("pow", out, (input, exponent), backward, (input, exponent), differentiable=True)


def _power_by_base_twice(base: Tensor, exponent: Any) -> Tensor:
    factor = exponent * (exponent - 1)
    return factor * pow(where(eq(factor, 0), 1, base), exponent - 2)  # so x ** 1 has no curvature at zero either


def _log_of_base(base: Any) -> Tensor:
    return log(where(eq(base, 0), 1.0, base))


def _power_by_both(base: Any, exponent: Tensor) -> Tensor:
    return pow(base, exponent - 1) * (1 + exponent * _log_of_base(base))


def _power_by_exponent_twice(base: Any, exponent: Tensor) -> Tensor:
    return pow(base, exponent) * _log_of_base(base).square()


def _extreme(name: str, a: Operand, b: Operand) -> Tensor:
    def backward(g: Tensor, a: Operand, b: Operand) -> tuple[Any, ...]:
        a, b = (a, b) if name == "maximum" else (b, a)
        share = functools.partial(gradient, "larger_grad", g, curvatures=(flat, flat))
        return lambda: share(a, b), lambda: share(b, a)

    out, a, b = _arithmetic(name, a, b)
    return record(name, out, (a, b), backward, (a, b), differentiable=True)


def maximum(input: Operand, other: Operand) -> Tensor:
    """The larger of each pair, or NaN if either is."""
    return _extreme("maximum", input, other)


def minimum(input: Operand, other: Operand) -> Tensor:
    """The smaller of each pair, or NaN if either is."""
    return _extreme("minimum", input, other)


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """The input limited to [min, max]."""
    if min is None and max is None:
        raise ValueError("clamp: give min, max or both")
    ends = dtypes.limits(operands("clamp", *(value for value in (input, min, max) if value is not None))[1])
    out, input, min, max = _arithmetic("clamp", input, ends[0] if min is None else min, ends[1] if max is None else max)

    def backward(g: Tensor, x: Tensor, low: Operand, high: Operand) -> tuple[Any, ...]:
        return (
            lambda: gradient("clamp_grad", g, x, low, high, curvatures=(flat,) * 3),
            lambda: where((x < low) & lt(low, high), g, 0),
            lambda: where((x > high) | lt(high, low), g, 0),
        )

    return record("clamp", out, (input, min, max), backward, (input, min, max), differentiable=True)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """a where the condition holds and b elsewhere."""
    (condition,), kind = operands("where", condition)
    if kind is not dtypes.bool:
        raise TypeError(f"where: the condition must be bool, got {kind}")
    (a, b), dtype = operands("where", a, b)
    out = apply("where", condition, a, b, dtype=dtype, kinds=("bool", *(dtype.kind,) * 3))

    def backward(g: Tensor, condition: Tensor) -> tuple[Any, ...]:
        return lambda: where(condition, g, 0), lambda: where(condition, 0, g)

    return record("where", out, (a, b), backward, (condition,), differentiable=True)


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """The input with `value` wherever the mask is true."""
    if not isinstance(value, Tensor) and not input.dtype.is_floating_point:
        value = input.dtype.numpy.type(value).item()
    return to(where(mask, value, input), input.dtype)


def of_one(op: Callable[..., Tensor], name: str, summary: str) -> Callable[..., Tensor]:
    def call(input: Operand) -> Tensor:
        return op(input)

    return _named(call, name, summary)


def of_two(op: Callable[..., Tensor], name: str, summary: str) -> Callable[..., Tensor]:
    def call(input: Operand, other: Operand) -> Tensor:
        return op(input, other)

    return _named(call, name, summary)


def _test(name: str, summary: str, kind: str | None = None) -> Callable[..., Tensor]:
    """An op with a bool result, whose operands are compared in their common kind or taken as `kind`."""

    def op(*values: Operand) -> Tensor:
        found, dtype = operands(name, *values)
        if dtype.itemsize == 2:  # a number is compared as the tensor's type holds it
            found = [value if isinstance(value, Tensor) else float(dtype.numpy.type(value)) for value in found]
        kinds = [kind or dtypes.compute_type(dtype).kind] * len(values)
        return apply(name, *found, dtype=dtypes.bool, kinds=(*kinds, "bool"))

    return (of_one if name.startswith("is") or name.endswith("_not") else of_two)(op, name, summary)


eq = _test("eq", "input == other.")
ne = _test("ne", "input != other.")
lt = _test("lt", "input < other.")
le = _test("le", "input <= other.")
gt = _test("gt", "input > other.")
ge = _test("ge", "input >= other.")
isnan = _test("isnan", "Whether each element is NaN.", "float")
isinf = _test("isinf", "Whether each element is infinite.", "float")
isfinite = _test("isfinite", "Whether each element is neither NaN nor infinite.", "float")
logical_and = _test("logical_and", "Whether both are non-zero.", "bool")
logical_or = _test("logical_or", "Whether either is non-zero.", "bool")
logical_xor = _test("logical_xor", "Whether exactly one is non-zero.", "bool")
logical_not = _test("logical_not", "Whether each element is zero.", "bool")


def _bitwise(name: str, summary: str | None = None) -> Callable[..., Tensor]:
    def op(*values: Operand) -> Tensor:
        found, dtype = operands(name, *values)
        if dtype.is_floating_point or (summary and dtype is dtypes.bool):
            raise TypeError(f"bitwise_{name}: needs {'' if summary else 'bool or '}integer tensors, got {dtype}")
        return apply(f"{'logical' if dtype is dtypes.bool else 'bitwise'}_{name}", *found, dtype=dtype)

    with_arity = of_one if name == "not" else of_two
    return with_arity(op, f"bitwise_{name}", summary or f"The {name} of the bits of integers, or of booleans.")


bitwise_and, bitwise_or, bitwise_xor, bitwise_not = map(_bitwise, ("and", "or", "xor", "not"))
bitwise_left_shift = _bitwise("left_shift", "input << other.")
bitwise_right_shift = _bitwise("right_shift", "input >> other, which keeps the sign.")


def to(x: Tensor, dtype: DType) -> Tensor:
    """x in another type, or x itself if it has that type."""
    if dtype is x.dtype:
        return x
    return record("cast", apply("copy", x, dtype=dtype, name="cast"), (x,), lambda g: (g,), differentiable=True)


def clone(input: Tensor) -> Tensor:
    """A contiguous copy."""
    return record("clone", copy(input), (input,), lambda g: (g,), differentiable=True)
