"""Running sums, products and extremes along an axis."""

from __future__ import annotations

import math
from collections.abc import Callable

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.graph import record
from gpulab.ops.elementwise.operators import floating, mul, where
from gpulab.ops.elementwise.special import logaddexp
from gpulab.ops.indexing.gather_scatter import flip, gather
from gpulab.ops.joining import cat
from gpulab.ops.reductions import Extremes, attains, total_type
from gpulab.ops.sort.ordering import scan_lines
from gpulab.tensors.mapping import apply, positions
from gpulab.tensors.tensor import Tensor, allocate, axis_index


def scan(op: str, operation: str, x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The running result of an operation of combine.glsl, outside the autograd graph."""
    axis, out = axis_index(op, dim, x.shape), allocate(x.shape, dtype or x.dtype)
    source, target = ((each.detach() if x.ndim else each.detach()[None]).movedim(axis, -1) for each in (x, out))
    scan_lines(op, operation, source, target)
    return out


def by_doubling(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """A scan in log n steps of plain ops. It is slower, but every derivative of it is exact."""
    size, gap = x.shape[dim] if x.ndim else 1, 1
    while gap < size:
        done, rest = x.split([gap, size - gap], dim)
        x, gap = cat([done, combine(x.narrow(dim, 0, size - gap), rest)], dim), 2 * gap
    return x.clone()


def cumsum(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The running sum along an axis."""
    out = scan("cumsum", "sum", input, dim, dtype or total_type(input.dtype))
    return record("cumsum", out, (input,), lambda g: (_from_the_end(g, dim),), differentiable=True)


def _from_the_end(x: Tensor, dim: int) -> Tensor:
    return flip(cumsum(flip(x, dim), dim), dim)


def cumprod(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The running product along an axis."""

    def backward(g: Tensor, x: Tensor) -> tuple[Tensor]:
        # An element's gradient is the later results over that element. Up to a line's first zero that holds with a one
        # in the zero's place, if the results from there on count for it alone. After it, every gradient is zero.
        zeros = scan("cumprod_grad", "sum", x == 0, dim, dtypes.int32)
        first, before = (x == 0) & (zeros == 1), zeros == 0
        terms = g * scan("cumprod_grad", "prod", where(first, 1.0, x), dim, dtypes.float32)
        at_first = where(before, 0.0, terms).sum(dim, keepdim=True)
        earlier = _from_the_end(where(before, terms, 0.0), dim) / where(before, x, 1.0)
        return (where(first, at_first, earlier),)

    out = scan("cumprod", "prod", input, dim, dtype or total_type(input.dtype))
    return record("cumprod", out, (input,), backward, (input,), twin=lambda x: by_doubling(mul, x, dim))


def _running_extreme(op: str, x: Tensor, dim: int) -> Extremes:
    values = scan(op, f"a{op[-3:]}", x, dim)
    along = positions(x.shape, tuple(int(axis == dim % x.ndim) for axis in range(x.ndim)))
    places = apply("where", attains(x, values), along, 0, dtype=dtypes.int32, kinds=("bool", "int", "int", "int"))
    indices = scan(op, "amax", places, dim).long()
    return Extremes(gather(x, dim, indices) if x.requires_grad else values, indices)


def cummax(input: Tensor, dim: int) -> Extremes:
    """The largest element so far along an axis, and the last position that had it."""
    return _running_extreme("cummax", input, dim)


def cummin(input: Tensor, dim: int) -> Extremes:
    """The smallest element so far along an axis, and the last position that had it."""
    return _running_extreme("cummin", input, dim)


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """log(cumsum(exp(input))), without overflow."""

    def backward(g: Tensor, x: Tensor, out: Tensor) -> tuple[Tensor]:
        def share(g: Tensor) -> Tensor:  # the sum over later j of g[j] exp(x - out[j]) where g[j] > 0, in logarithms
            counts = (g > 0) & (out > -math.inf)
            terms = where(counts, where(counts, g, 1.0).log() - where(counts, out, 0.0), lowest)
            return (flip(scan("logcumsumexp_grad", "logsumexp", flip(terms, dim), dim), dim) + x).exp()

        lowest = dtypes.finfo(dtypes.float32).min
        return (share(g.float()) - share(-g.float()),)

    out = scan("logcumsumexp", "logsumexp", input, dim, dtypes.float32)
    record("logcumsumexp", out, (input,), backward, (input, out), twin=lambda x: by_doubling(logaddexp, x.float(), dim))
    return out.to(floating(input.dtype))
