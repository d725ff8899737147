"""Reductions over any axes. Sums are float32 or int64, and are added in a fixed order."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, power_of_two_above
from gpulab.dtypes import DType
from gpulab.graph import mode, record
from gpulab.ops.creation import integers
from gpulab.ops.elementwise.operators import floating, maximum, minimum, where
from gpulab.ops.shapes import reshaped
from gpulab.ops.sort.ordering import OPERATIONS, value_defines
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import fits_binding, launch, team_launch
from gpulab.tensors.mapping import apply, copy, fill, positions
from gpulab.tensors.repeating import repeatable
from gpulab.tensors.tensor import Shape, Tensor, allocate, axis_index, narrowed, permuted

Dim = int | Sequence[int] | None

_MOST_ITERATIONS = 256  # of one thread: it bounds rounding error, and old lavapipe ends loops after 65,535
_SHORT_COLUMN = 2048  # rows, which one workgroup reduces sooner than two passes do


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def axes_of(op: str, dim: Dim, shape: Shape) -> tuple[int, ...]:
    """The axes that `dim` names, in order. None names them all."""
    if type(dim) is int and shape:
        return (axis_index(op, dim, shape),)
    axes = [] if dim is None else [axis_index(op, each, shape) for each in integers(op, (dim,))]
    if len(set(axes)) != len(axes):
        raise ValueError(f"{op}: {dim} names an axis of shape {shape} twice")
    return tuple(sorted(axes)) if axes and shape else tuple(range(len(shape)))


def kept_shape(shape: Shape, axes: Sequence[int], keepdim: bool = True) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape) if keepdim or axis not in axes])


def reduce(operation: str, x: Tensor, axes: Sequence[int], out: Tensor, name: str | None = None) -> Tensor:
    """Fills `out` with the sum, prod, amax or amin of x over some axes, outside the autograd graph."""
    _reduce(operation, x, tuple(axes), out, name or operation)
    return out


@repeatable
def _reduce(operation: str, x: Tensor, axes: tuple[int, ...], out: Tensor, name: str) -> None:
    size = math.prod([x.shape[axis] for axis in axes])
    if size == 0 and operation in ("amax", "amin") and out.numel():
        raise ValueError(f"{name}: axes {tuple(axes)} of shape {x.shape} are empty, so there is no answer")
    if 0 in x.shape:
        fill(out, int(operation == "prod"))
    elif size == 1:
        copy(reshaped(x, out.shape), out=out, name=name)
    else:
        exact = dtypes.compute_type(x.dtype)
        may_overflow = operation == "prod" or (operation == "sum" and size * dtypes.limits(x.dtype)[1] >= 1 << 31)
        if exact is dtypes.int32 and may_overflow:
            exact = dtypes.compute_type(out.dtype)
        (_reduce_whole if fits_binding(x, out) else _reduce_halves)(operation, x, axes, out, name, exact)


def _reduce_whole(operation: str, x: Tensor, axes: Sequence[int], out: Tensor, name: str, exact: DType) -> Tensor:
    size = _count(x, axes)
    info = runtime.current().info
    reduced = sorted(axes, key=lambda axis: -x.strides[axis])
    others = [axis for axis in range(x.ndim) if axis not in axes]
    count = x.numel() // size
    innermost = builtins.min(
        (axis for axis in range(x.ndim) if x.shape[axis] > 1), key=lambda axis: x.strides[axis] or math.inf
    )
    if innermost in axes:
        groups, defines = team_launch(count, size, each=32)
        shader, x, per_iteration = "reduce/rows", permuted(x, others + reduced), 4 * defines["TEAM"]
        defines["rows"] = count
    else:
        threads, vectors = builtins.min(256, info.threads), ceil_div(count, 4)
        threads_y = builtins.min(power_of_two_above(ceil_div(size, 4)), 1 if info.is_software else 32)
        while threads_y > 1 and vectors * threads_y > info.cores * 4096:
            threads_y //= 2
        if not info.is_software and size < _SHORT_COLUMN and vectors < info.cores:  # narrow, to reach more cores
            threads_y = builtins.min(power_of_two_above(ceil_div(size, 4)), threads // 2)
        threads_x = builtins.min(threads // threads_y, power_of_two_above(vectors))
        shader, x, per_iteration = "reduce/columns", permuted(x, reduced + others), threads // threads_x
        groups, defines = ceil_div(vectors, threads_x), {"THREADS": threads, "THREADS_X": threads_x, "columns": count}

    iterations = ceil_div(size, per_iteration)
    parts = builtins.max(
        builtins.min(iterations // 16, ceil_div(8 * info.cores, groups)), ceil_div(iterations, _MOST_ITERATIONS)
    )
    if parts > 1:  # there is a second pass anyway, so the first may as well fill the device
        parts = builtins.max(parts, builtins.min(iterations // 4, ceil_div(2 * info.cores, groups)))
    part_size = ceil_div(iterations, parts) * per_iteration
    parts = ceil_div(size, part_size)
    partial = out if parts == 1 else allocate((count, parts) if innermost in axes else (parts, count), exact)
    launch(
        shader,
        name,
        (groups, parts),
        x.numel(),
        x=x,
        y=partial,
        size=size,
        parts=parts,
        part_size=part_size,
        **value_defines(exact),
        OPERATION=OPERATIONS[operation],
        UNROLL=4 if iterations > 1 and not info.is_software else 1,
        **defines,
    )
    return out if parts == 1 else reduce(operation, partial, [int(innermost in axes)], out, name)


def _reduce_halves(operation: str, x: Tensor, axes: Sequence[int], out: Tensor, name: str, exact: DType) -> Tensor:
    """For a tensor that is too large for one binding."""
    axis = builtins.max(range(x.ndim), key=lambda axis: (x.shape[axis] - 1) * (x.strides[axis] or 1))
    shape, half = kept_shape(x.shape, axes), x.shape[axis] // 2
    results = allocate((2, *shape), exact) if axis in axes else reshaped(out, shape)
    for i, place in enumerate([(0, half), (half, x.shape[axis] - half)]):
        target = narrowed(results, 0, i, 1) if axis in axes else narrowed(results, axis, *place)
        reduce(operation, narrowed(x, axis, *place), axes, target, name)
    if axis in axes:  # element by element, since the two together may be as large as x
        function = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}[operation]
        halves = (reshaped(narrowed(results, 0, i, 1), out.shape) for i in (0, 1))
        apply(function, *halves, dtype=out.dtype, kinds=(exact.kind,) * 3, out=out, name=name)
    return out


def reduced(operation: str, x: Tensor, axes: Sequence[int], dtype: DType, keepdim: bool = True) -> Tensor:
    """`reduce` into a new tensor."""
    return reduce(operation, x, axes, allocate(kept_shape(x.shape, axes, keepdim), dtype))


def total_type(dtype: DType) -> DType:
    return dtype if dtype.is_floating_point else dtypes.int64


def sum(input: Tensor, dim: Dim = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    """The sum over some axes, or over all."""
    input = input.to(dtype) if dtype is not None and dtypes.category(dtype) != dtypes.category(input.dtype) else input
    axes = axes_of("sum", dim, input.shape)
    out = reduced("sum", input, axes, dtype or total_type(input.dtype), keepdim)
    return record_sum(out, input, axes)


def record_sum(total: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Notes that `total` is the sum of x over some axes, whichever dispatch made it."""
    shape = x.shape
    return record(
        "sum", total, (x,), lambda g: (g.reshape(kept_shape(shape, axes)).expand(shape),), differentiable=True
    )


def sum_to_size(input: Tensor, *size: Any, dtype: DType | None = None) -> Tensor:
    """Undoes a broadcast from `size`, by summing."""
    shape = integers("sum_to_size", size)
    padded = (1,) * (input.ndim - len(shape)) + shape
    if len(padded) != input.ndim or builtins.any(
        new not in (1, old) for old, new in zip(input.shape, padded, strict=True)
    ):
        raise ValueError(f"sum_to_size: shape {input.shape} is not a broadcast of {shape}")
    axes = [axis for axis in range(input.ndim) if padded[axis] != input.shape[axis]]
    return (sum(input, axes, dtype=dtype) if axes else input).reshape(shape)


def _count(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def mean(input: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The mean over some axes, or over all."""
    total = sum(input, dim, keepdim, dtypes.float32)
    return (total / _count(input, axes_of("mean", dim, input.shape))).to(dtype or floating(input.dtype))


def var(
    input: Tensor, dim: Dim = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Tensor:
    """The variance, around the mean so that a large offset costs no accuracy. It divides by n - correction."""
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)  # as in `x.var(False)`
    exact, correction = input.float(), int(unbiased) if correction is None else correction
    squares = sum(_deviations(exact, dim).square(), dim, keepdim)
    return (squares / builtins.max(_count(input, axes_of("var", dim, input.shape)) - correction, 0)).to(
        floating(input.dtype)
    )


def _deviations(x: Tensor, dim: Dim) -> Tensor:
    """x minus its mean, for an op whose gradient is a multiple of them. That sums to zero, and so needs no centring."""

    centres, values = False, x.detach()

    def backward(g: Tensor) -> tuple[Tensor]:
        nonlocal centres
        centres = centres or mode.recording  # a second derivative sends back gradients of any kind
        return (g - mean(g, dim, keepdim=True) if centres else g,)

    return record("deviations", values - mean(values, dim, keepdim=True), (x,), backward, differentiable=True)


def std(
    input: Tensor, dim: Dim = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> Tensor:
    """The square root of `var`."""
    return safe_root(var(input.float(), dim, unbiased, keepdim, correction=correction), 2).to(floating(input.dtype))


def safe_root(x: Tensor, degree: float) -> Tensor:
    """A root whose gradient at zero is zero, as those of `std` and `norm` are."""
    zero = x == 0
    inside = where(zero, 1.0, x)
    return where(zero, 0.0, inside.sqrt() if degree == 2 else inside ** (1 / degree))


def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dim = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    """The p-norm over some axes, or over all. "fro" is 2. At zero its gradient is zero."""
    if isinstance(p := 2 if p in (None, "fro") else p, str) or p is None:
        raise ValueError(f"norm: p must be a number or 'fro', got {p!r}")
    exact = input.float()
    if math.isinf(p):
        total = (amax if p > 0 else amin)(exact.abs(), dim, keepdim)
    elif p in (0, 1):
        total = sum(exact.abs() if p else where(exact.isnan(), 1, exact.sign().abs()), dim, keepdim, dtypes.float32)
    elif p > 1:
        total = safe_root(sum(exact.square() if p == 2 else exact.abs() ** p, dim, keepdim), p)
    else:  # such a power has no slope at zero
        powers = where(exact == 0, 0.0 if p > 0 else math.inf, where(exact == 0, 1.0, exact).abs() ** p)
        total = safe_root(sum(powers, dim, keepdim), p)
    return total.to(dtype or floating(input.dtype))


def attains(x: Tensor, extreme: Tensor) -> Tensor:
    kind = dtypes.compute_type(x.dtype).kind
    return apply("attains", x, extreme, dtype=dtypes.bool, kinds=(kind, kind, "bool"))


def record_attained(op: str, out: Tensor, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Notes that `out` is one of x's values over some axes. The elements that have that value share its gradient."""

    def backward(g: Tensor, x: Tensor, out: Tensor) -> tuple[Tensor]:
        shape = kept_shape(x.shape, axes)
        ties = reduced("sum", attains(x, reshaped(out, shape)), axes, dtypes.int32)
        return (where(attains(x, reshaped(out, shape)), g.reshape(shape) / ties, 0),)

    return record(op, out, (x,), backward, (x, out), differentiable=True)


def _extreme(op: str, x: Tensor, dim: Dim, keepdim: bool) -> Tensor:
    axes = axes_of(op, dim, x.shape)
    return record_attained(op, reduced(op, x, axes, x.dtype, keepdim), x, axes)


def amax(input: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
    """The largest element over some axes, or NaN if there is one. Ties share the gradient."""
    return _extreme("amax", input, dim, keepdim)


def amin(input: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
    """The smallest element over some axes, or NaN if there is one. Ties share the gradient."""
    return _extreme("amin", input, dim, keepdim)


def _first_extreme(op: str, x: Tensor, dim: int | None, keepdim: bool) -> Extremes:
    axes, shape = axes_of(op, dim, x.shape), x.shape
    along = positions(shape) if dim is None else positions(shape, tuple(int(a in axes) for a in range(x.ndim)))
    values = allocate(kept_shape(shape, axes), x.dtype)
    indices = allocate(kept_shape(shape, axes, keepdim), dtypes.int64)
    rows, size, info = values.numel(), _count(x, axes), runtime.current().info
    a_team_suffices = x.dtype is not dtypes.int64 and 0 < size <= (1 << 16 if rows >= info.cores else 1 << 13)
    if len(axes) == 1 and x.strides[axes[0]] == 1 and a_team_suffices and fits_binding(x, indices):
        groups, defines = team_launch(rows, size, each=32)
        launch(
            "reduce/first_extreme",
            op,
            (groups,),
            x.numel(),
            x=x.detach().movedim(axes[0], -1),
            values=values,
            indices=indices,
            rows=rows,
            size=size,
            SMALLEST=op.endswith("min"),
            **defines,
            **value_defines(x.dtype),
            UNROLL=4 if size > 4 * defines["TEAM"] and not info.is_software else 1,
        )
    else:
        reduce(f"a{op[-3:]}", x, axes, values, op)
        kinds = ("bool", "int", "int", "int")
        candidates = apply("where", attains(x, values), along, 2**31 - 1, dtype=dtypes.int32, kinds=kinds)
        reduce("amin", candidates, axes, indices, op)

    def backward(g: Tensor, indices: Tensor) -> tuple[Tensor]:
        g, indices = (each.reshape(kept_shape(shape, axes)) for each in (g, indices))
        return (where(apply("eq", along, indices, dtype=dtypes.bool, kinds=("int", "int", "bool")), g, 0),)

    values = reshaped(values, indices.shape)
    return Extremes(record(op, values, (x,), backward, (indices,), differentiable=True), indices)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first position of the largest element along an axis, or in the flattened tensor."""
    return _first_extreme("argmax", input.detach(), dim, keepdim).indices


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first position of the smallest element along an axis, or in the flattened tensor."""
    return _first_extreme("argmin", input.detach(), dim, keepdim).indices


def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The largest element; with an axis, its values and indices; with a tensor, `maximum`."""
    if isinstance(dim, Tensor) or other is not None:
        return maximum(input, dim if other is None else other)  # type: ignore[arg-type]
    return amax(input) if dim is None else _first_extreme("max", input, dim, keepdim)


def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The smallest element; with an axis, its values and indices; with a tensor, `minimum`."""
    if isinstance(dim, Tensor) or other is not None:
        return minimum(input, dim if other is None else other)  # type: ignore[arg-type]
    return amin(input) if dim is None else _first_extreme("min", input, dim, keepdim)


def any(input: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
    """Whether any element is non-zero."""
    return sum(input.bool(), axes_of("any", dim, input.shape), keepdim) != 0


def all(input: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
    """Whether every element is non-zero."""
    return sum(input.logical_not(), axes_of("all", dim, input.shape), keepdim) == 0


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes and all the elements are equal. It waits for the device."""
    return input.shape == other.shape and bool(all(input == other))


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere. It waits for the device."""
    return bool(all(input.isclose(other, rtol, atol, equal_nan)))


def logsumexp(input: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
    """log(sum(exp(input))), without overflow."""
    axes, exact = axes_of("logsumexp", dim, input.shape), input.float()
    if not _count(input, axes):
        return sum(exact, axes, keepdim).log().to(floating(input.dtype))
    top = reduced("amax", input, axes, dtypes.float32)
    top = where(top.isfinite(), top, 0.0)
    out = sum((exact - top).exp(), axes, keepdim=True).log() + top
    return out.reshape(kept_shape(input.shape, axes, keepdim)).to(floating(input.dtype))
