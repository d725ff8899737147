"""Other reductions, built on those in `reductions` and on sorting."""

from __future__ import annotations

from typing import NamedTuple

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.graph import record
from gpulab.ops.creation import as_tensor
from gpulab.ops.elementwise.operators import Operand, floating, mul, where
from gpulab.ops.indexing.lookup import require
from gpulab.ops.reductions import Dim, Extremes, axes_of, kept_shape, record_attained, reduced, std, total_type, var
from gpulab.ops.sort.scans import by_doubling
from gpulab.ops.sort.sorting import kth_position, sort
from gpulab.tensors.tensor import Tensor, axis_index


class Range(NamedTuple):
    min: Tensor
    max: Tensor


def prod(input: Tensor, dim: Dim = None, keepdim: bool = False, dtype: DType | None = None) -> Tensor:
    """The product over some axes, or over all."""
    x = input.to(dtype) if dtype else input
    axes = axes_of("prod", dim, x.shape)

    def backward(g: Tensor, x: Tensor) -> tuple[Tensor]:
        # An element's gradient is the others' product, which is zero if there is a zero among them.
        factors, zeros = where(x == 0, 1.0, x), reduced("sum", x == 0, axes, dtypes.int32)
        rest = g.reshape(zeros.shape) * reduced("prod", factors, axes, dtypes.float32)
        return (where(zeros == (x == 0), rest / factors, 0),)

    def twin(x: Tensor) -> Tensor:
        for axis in axes:
            x = by_doubling(mul, x, axis).narrow(axis, -1, 1) if x.shape[axis] else x.sum(axis, keepdim=True) + 1
        return x.reshape(shape)

    out = reduced("prod", x, axes, dtype or total_type(x.dtype), keepdim)
    shape = out.shape
    return record("prod", out, (x,), backward, (x,), twin=twin)


def count_nonzero(input: Tensor, dim: Dim = None) -> Tensor:
    """How many elements are not zero."""
    return input.bool().sum(dim)


def nansum(input: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """`sum` that passes over NaN."""
    return where(input.isnan(), False, input).sum(dim, keepdim, dtype)


def nanmean(input: Tensor, dim: Dim = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """`mean` that passes over NaN."""
    total = nansum(input, dim, keepdim, dtype=dtypes.float32)
    return (total / (~input.isnan()).sum(dim, keepdim)).to(dtype or floating(input.dtype))


def var_mean(
    input: Tensor, dim: Dim = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`."""
    spread = var(input, dim, unbiased, keepdim, correction=correction)
    return spread, input.mean(None if isinstance(dim, bool) else dim, keepdim)


def std_mean(
    input: Tensor, dim: Dim = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`."""
    spread = std(input, dim, unbiased, keepdim, correction=correction)
    return spread, input.mean(None if isinstance(dim, bool) else dim, keepdim)


def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Range:
    """`amin` and `amax`."""
    return Range(input.amin(dim, keepdim), input.amax(dim, keepdim))


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The p-norm of the difference."""
    return (input - other).norm(p)


def _picked(x: Tensor, dim: int, indices: Tensor, keepdim: bool) -> Extremes:
    return Extremes(*(each if keepdim else each.squeeze(dim) for each in (x.gather(dim, indices), indices.clone())))


def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Extremes:
    """The k-th smallest value along an axis, counting from 1, and its position."""
    return _picked(input, dim, kth_position("kthvalue", input, k, dim), keepdim)


def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | Extremes:
    """The middle value, or the lower of the middle two, or NaN if there is one. With an axis, also its position."""
    if dim is None:
        value = median(input.detach().flatten(), 0)[0] if input.numel() else input.detach().mean()
        return record_attained("median", value, input, range(input.ndim))
    size = input.shape[axis_index("median", dim, input.shape)] if input.ndim else 1
    has_nan, first_nan = input.isnan().max(dim, keepdim=True)
    return _picked(input, dim, where(has_nan, first_nan, kth_position("median", input, (size + 1) // 2, dim)), keepdim)


def quantile(
    input: Tensor, q: Operand, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The value below which a share q of the elements lie. Several shares make a new first axis."""
    shares, axes = as_tensor(q, dtypes.float32), axes_of("quantile", dim, input.shape)
    roundings = {"lower": Tensor.floor, "higher": Tensor.ceil, "nearest": Tensor.round}
    if interpolation not in ("linear", "midpoint", *roundings) or shares.ndim > 1 or not input.numel():
        raise ValueError(f"quantile: cannot take {shares.shape} shares of shape {input.shape} by {interpolation!r}")
    require("quantile", (shares >= 0) & (shares <= 1), "q must be between 0 and 1")
    lines = sort(input.float().flatten() if dim is None or not input.ndim else input.float().movedim(dim, -1)).values
    last = lines.shape[-1] - 1
    ranks = where(lines[..., -1:].isnan(), last, shares.flatten().clamp(0, 1) * last)  # NaN comes last, and wins

    def at(rounding: str) -> Tensor:
        return lines.gather(-1, roundings[rounding](ranks.detach()).long().clamp(max=last))

    share = ranks - ranks.detach().floor() if interpolation == "linear" else 0.5
    out = at(interpolation) if interpolation in roundings else at("lower").lerp(at("higher"), share)
    return out.movedim(-1, 0).reshape(shares.shape + kept_shape(input.shape, axes, keepdim)).to(floating(input.dtype))
