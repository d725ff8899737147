"""Ops that depend on order along an axis: sort, topk, cumsum and nonzero."""

from __future__ import annotations

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.graph import record
from gpulab.ops.indexing.gather_scatter import flip, gather
from gpulab.ops.joining import stack
from gpulab.ops.reductions import Extremes
from gpulab.ops.sort.ordering import count_below, scan_lines, sort_lines
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Tensor, allocate, axis_index, contiguous_strides


def _ordered(op: str, x: Tensor, k: int | None, dim: int, descending: bool) -> Tensor:
    axis = axis_index(op, dim, x.shape)
    if not x.ndim or not 0 <= (k or 0) <= x.shape[axis]:
        raise ValueError(f"{op}: cannot take {'all' if k is None else k} along axis {dim} of shape {x.shape}")
    lines = x.detach().movedim(axis, -1)

    def positions(keys: Tensor, keep: int | None) -> Tensor:
        return sort_lines(op, ~keys if descending else keys, x.shape[axis] if keep is None else keep)[1]

    if x.dtype is dtypes.int64:  # the sort is stable, so it can take the low word and then the high one
        low, high = (
            apply("sort_word", lines, word, dtype=dtypes.int32, kinds=("int64", "int", "int")) for word in (0, 1)
        )
        by_low = positions(low, None)
        order = gather(by_low, -1, positions(gather(high, -1, by_low), k))
    elif x.dtype.is_floating_point:
        order = positions(apply("sort_key", lines, dtype=dtypes.int32, kinds=("float", "int")), k)
    else:
        order = positions(lines.int(), k)
    return order.long().movedim(-1, axis)


def argsort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that sort an axis. The sort is always stable, and NaN counts as the largest."""
    return _ordered("argsort", x, None, dim, descending)


def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Extremes:
    """The sorted values along an axis, and their positions."""
    indices = _ordered("sort", x, None, dim, descending)
    return Extremes(gather(x, dim, indices), indices)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes:
    """The k largest values along an axis, descending, and their positions. Ties go to the lower position."""
    indices = _ordered("topk", x, k, dim, largest)
    return Extremes(gather(x, dim, indices), indices)


def cumsum(x: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The running sum along an axis."""
    axis = axis_index("cumsum", dim, x.shape)
    out = allocate(x.shape, dtype or (x.dtype if x.dtype.is_floating_point else dtypes.int64))
    scan_lines(*((each.detach() if x.ndim else each.detach()[None]).movedim(axis, -1) for each in (x, out)))
    return record("cumsum", out, (x,), lambda g: (flip(cumsum(flip(g, axis), axis), axis),), differentiable=True)


def nonzero_positions(x: Tensor) -> Tensor:
    """Where the flattened tensor is not zero. Their number sets a shape, so this waits for the device."""
    running = cumsum(x.detach().bool().reshape(x.numel()), 0, dtypes.int32)
    return count_below("nonzero", running, 1, int(running[-1]) if x.numel() else 0)


def nonzero(x: Tensor) -> Tensor:
    """A row of indices for each non-zero element. It waits for the device, so it cannot be captured."""
    flat = nonzero_positions(x)
    if not x.ndim:
        return flat.new_zeros(len(flat), 0, dtype=dtypes.int64)
    return stack(
        [flat // place % size for size, place in zip(x.shape, contiguous_strides(x.shape), strict=True)], 1
    ).long()
