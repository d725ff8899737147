"""Picking and placing elements by index tensors. Gradients of repeated indices add up, always in the same order.

An index out of range raises IndexError at the next read, and no weight is updated from it.
"""

from __future__ import annotations

import math
from typing import Any

from gpulab.arithmetic import ceil_div
from gpulab.graph import record
from gpulab.ops.creation import as_tensor, full, integers
from gpulab.ops.indexing.lookup import as_indices, halves, put_rows, take_rows
from gpulab.ops.sort.ordering import launch_threads, value_defines
from gpulab.tensors.launch import fits_binding
from gpulab.tensors.tensor import Tensor, allocate, axis_index, narrowed


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """The positions of one axis that a vector of indices names."""
    axis, index = axis_index("index_select", dim, x.shape), as_indices("index_select", index)
    if index.ndim > 1 or not x.ndim:
        raise ValueError(f"index_select: needs a tensor with an axis and a vector, got {x.shape} and {index.shape}")
    before, after, count = x.shape[:axis], x.shape[axis + 1 :], index.numel()
    table = x.flatten(axis + 1) if after else x.unsqueeze(-1)
    return take_rows("index_select", table, index.expand(*before, count)).reshape(*before, count, *after)


def _lines(op: str, x: Tensor, axis: int, index: Tensor, whole_axis: bool = True) -> Tensor:
    """The part of x that `index` covers, as lines of one-element rows along an axis."""
    sizes = [
        own if i == axis and whole_axis else size
        for i, (own, size) in enumerate(zip(x.shape, index.shape, strict=False))
    ]
    if index.ndim != x.ndim or not x.ndim or any(size > own for own, size in zip(x.shape, sizes, strict=True)):
        raise ValueError(f"{op}: an index of shape {index.shape} does not fit shape {x.shape} along axis {axis}")
    part = x if tuple(sizes) == x.shape else x[tuple(map(slice, sizes))]
    return part.movedim(axis, -1).unsqueeze(-1)


def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """out[i, j] = x[i, index[i, j]] for dim=1, and likewise for any axis."""
    axis, index = axis_index("gather", dim, x.shape), as_indices("gather", index)
    return take_rows("gather", _lines("gather", x, axis, index), index.movedim(axis, -1)).squeeze(-1).movedim(-1, axis)


def _scatter(op: str, x: Tensor, dim: int, index: Tensor, source: Tensor | float) -> Tensor:
    axis, index = axis_index(op, dim, x.shape), as_indices(op, index)
    source = as_tensor(source, x.dtype) if not isinstance(source, (int, float)) else full(index.shape, source, x.dtype)
    table, rows = _lines(op, x, axis, index), _lines(op, source, axis, index, whole_axis=False)
    out = put_rows(op, table, index.movedim(axis, -1), rows, op == "scatter_add").squeeze(-1).movedim(-1, axis)
    if out.shape == x.shape:
        return out
    whole = x.clone()
    whole[tuple(map(slice, out.shape))] = out
    return whole


def scatter(x: Tensor, dim: int, index: Tensor, src: Tensor | float) -> Tensor:
    """x with out[i, index[i, j]] = src[i, j] for dim=1, and likewise for any axis. Of equal indices the last wins."""
    return _scatter("scatter", x, dim, index, src)


def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """x with out[i, index[i, j]] += src[i, j] for dim=1, and likewise for any axis."""
    return _scatter("scatter_add", x, dim, index, src)


def _flip(x: Tensor, axes: frozenset[int], out: Tensor) -> Tensor:
    """Fills `out`. One dispatch reverses the first run of neighbouring axes, and a run that ends the shape."""
    shape = x.shape
    if not fits_binding(x, out):
        axis = max(range(x.ndim), key=lambda axis: (shape[axis] - 1) * max(x.strides[axis], out.strides[axis]))
        for start, size in halves(shape[axis]):
            mirror = shape[axis] - start - size if axis in axes else start
            _flip(narrowed(x, axis, mirror, size), axes, narrowed(out, axis, start, size))
        return out
    last = x.ndim
    while last and (last - 1 in axes) == (x.ndim - 1 in axes):
        last -= 1
    first = end = min(axes | {last})
    while end < last and end in axes:
        end += 1
    if between := axes.intersection(range(end, last)):
        x = _flip(x, between, allocate(shape, x.dtype))
    outer, rows, inner, columns = map(math.prod, (shape[:first], shape[first:end], shape[end:last], shape[last:]))
    launch_threads(
        "indexing/flip",
        "flip",
        outer * rows * inner * ceil_div(columns, 4),
        x=x,
        y=out,
        outer=outer,
        rows=rows,
        inner=inner,
        columns=columns,
        FLIP_COLUMNS=last in axes,
        **value_defines(x.dtype),
    )
    return out


def flip(x: Tensor, *dims: Any) -> Tensor:
    """A copy with some axes reversed."""
    axes = [axis_index("flip", dim, x.shape) for dim in integers("flip", dims)] if x.ndim else []
    if len(set(axes)) < len(axes):
        raise ValueError(f"flip: {axes} names an axis of shape {x.shape} twice")
    out = _flip(x, frozenset(axes), allocate(x.shape, x.dtype))
    return record("flip", out, (x,), lambda g: (flip(g, axes),), differentiable=True)
