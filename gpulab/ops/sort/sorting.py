"""Sorting along an axis."""

from __future__ import annotations

import operator

from gpulab import dtypes
from gpulab.ops.indexing.gather_scatter import gather
from gpulab.ops.reductions import Extremes
from gpulab.ops.sort.ordering import sort_lines
from gpulab.tensors.launch import launch, team_launch
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Tensor, allocate, axis_index

_LONGEST_SELECTION = 1 << 14  # one workgroup goes through a line twenty times, so a longer one is sorted


def _keys(x: Tensor) -> Tensor:
    """32-bit integers that sort as x does."""
    return apply("sort_key", x, dtype=dtypes.int32, kinds=("float", "int")) if x.dtype.is_floating_point else x.int()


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
    else:
        order = positions(_keys(lines), k)
    return order.long().movedim(-1, axis)


def kth_position(op: str, x: Tensor, k: int, dim: int) -> Tensor:
    """Where the k-th smallest element along an axis lies, counting from 1. The axis stays, with size one."""
    size = x.shape[axis_index(op, dim, x.shape)] if x.ndim else 1
    if not 1 <= k <= size:
        raise IndexError(f"{op}: there is no element number {k} along axis {dim} of shape {x.shape}")
    if not x.ndim or x.dtype is dtypes.int64 or size > _LONGEST_SELECTION:
        order = _ordered(op, x, k, dim, descending=False)
        return order.narrow(dim, k - 1, 1) if x.ndim else order
    keys = _keys(x.detach().movedim(dim, -1)).contiguous()
    out = allocate((*keys.shape[:-1], 1), dtypes.int64)
    groups, defines = team_launch(out.numel(), size, each=32)
    launch("sort/select", op, (groups,), keys=keys, positions=out, rows=out.numel(), size=size, k=k - 1, **defines)
    return out.movedim(-1, dim)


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
