"""Sorting along an axis."""

from __future__ import annotations

import operator

from gpulab import dtypes
from gpulab.ops.indexing.gather_scatter import gather
from gpulab.ops.reductions import Extremes
from gpulab.ops.sort.ordering import sort_lines
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Tensor, axis_index


def _ordered(op: str, x: Tensor, k: int | None, dim: int, descending: bool) -> Tensor:
    axis = axis_index(op, dim, x.shape)
    k = None if k is None else operator.index(k)
    if not 0 <= (k or 0) <= (x.shape or (1,))[axis]:
        raise ValueError(f"{op}: cannot take {k} along axis {dim} of shape {x.shape}")
    if not x.ndim:
        return x.new_zeros((), dtype=dtypes.int64)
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


def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The positions that sort an axis. The sort is always stable, and NaN counts as the largest."""
    return _ordered("argsort", input, None, dim, descending)


def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Extremes:
    """The sorted values along an axis, and their positions."""
    indices = _ordered("sort", input, None, dim, descending)
    return Extremes(gather(input, dim, indices), indices)


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Extremes:
    """The k largest values along an axis, descending, and their positions. Ties go to the lower position."""
    indices = _ordered("topk", input, k, dim, largest)
    return Extremes(gather(input, dim, indices), indices)
