"""Picking and placing elements by index tensors. Gradients of repeated indices add up, always in the same order.

An index out of range raises IndexError at the next read, and no weight is updated from it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.graph import record
from gpulab.ops.creation import arange, as_tensor, full, integers
from gpulab.ops.indexing.lookup import as_indices, checked, halves, put_rows, take_rows
from gpulab.ops.sort.ordering import launch_threads, value_defines
from gpulab.tensors.launch import fits_binding
from gpulab.tensors.tensor import Tensor, allocate, axis_index, narrowed


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that the integers in `input` name. Row `padding_idx` gets no gradient."""
    input = as_indices("embedding", input)
    if weight.ndim != 2 or (padding_idx is not None and not -len(weight) <= padding_idx < len(weight)):
        raise ValueError(f"embedding: needs a matrix that has row padding_idx={padding_idx}, got {weight.shape}")
    frozen = None if padding_idx is None else padding_idx % len(weight)
    return take_rows("embedding", weight, input.reshape(input.numel()), frozen).reshape(*input.shape, weight.shape[1])


def one_hot(labels: Tensor, num_classes: int) -> Tensor:
    """An int64 tensor with a new last axis, which is 1 at each label and 0 elsewhere."""
    labels = checked("one_hot", as_indices("one_hot", labels), num_classes)
    return (labels.unsqueeze(-1) == arange(num_classes)).long()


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


def pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pads the last axes: (before, after) for the last, then for the one before it. A negative amount cuts.

    `mode` is "constant", "reflect", "replicate" or "circular".
    """
    amounts = integers("pad", (pad,))
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim or mode not in ("constant", "reflect", "replicate", "circular"):
        raise ValueError(f"pad: cannot pad shape {x.shape} by {amounts} in mode {mode!r}")
    sides = {x.ndim - 1 - i: amounts[2 * i : 2 * i + 2] for i in range(len(amounts) // 2)}
    for axis, (before, after) in sides.items():
        size = x.shape[axis]
        most = {"reflect": size - 1, "circular": size}.get(mode)
        if size + min(before, 0) + min(after, 0) < 0 or (most is not None and max(before, after) > most):
            raise ValueError(
                f"pad: ({before}, {after}) is too much for axis {axis} of shape {x.shape} in mode {mode!r}"
            )
    if mode != "constant":
        for axis, (before, after) in sides.items():
            size, wanted = x.shape[axis], arange(-before, x.shape[axis] + after, dtype=dtypes.int32)
            inside = {
                "reflect": lambda i, n: n - 1 - (n - 1 - i.abs()).abs(),
                "replicate": lambda i, n: i.clamp(0, n - 1),
                "circular": lambda i, n: i % n,
            }
            x = index_select(x, axis, inside[mode](wanted, size))
        return x
    out = full([size + sum(sides.get(axis, ())) for axis, size in enumerate(x.shape)], value or 0, x.dtype)
    target = out
    for axis, (before, after) in sides.items():
        if min(before, after) < 0:
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        target = target.narrow(axis, max(before, 0), x.shape[axis])
    target.copy_(x)
    return out
