"""Picking and placing elements by index tensors. Gradients of repeated indices add up, always in the same order.

An index out of range raises IndexError at the next read, and no weight is updated from it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from gpulab.arithmetic import ceil_div
from gpulab.graph import record
from gpulab.ops.creation import as_tensor, full, integers
from gpulab.ops.indexing.lookup import as_indices, halves, put_rows, take_rows
from gpulab.ops.sort.ordering import launch_threads, value_defines
from gpulab.tensors.launch import fits_binding
from gpulab.tensors.tensor import Tensor, allocate, axis_index, narrowed

_BAND = 16  # lines of a transposed tensor that flip.comp reads side by side


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The positions of one axis that a vector of indices names."""
    axis, index = axis_index("index_select", dim, input.shape), as_indices("index_select", index)
    if index.ndim > 1 or (not input.ndim and index.numel() != 1):
        raise ValueError(f"index_select: an index of shape {index.shape} does not fit shape {input.shape}")
    if not input.ndim:
        return index_select(input[None], 0, index)[0]
    before, after, count = input.shape[:axis], input.shape[axis + 1 :], index.numel()
    table = input.flatten(axis + 1) if after else input.unsqueeze(-1)
    return take_rows("index_select", table, index.expand(*before, count)).reshape(*before, count, *after)


class _Lines:
    """Shows tensors as the tables that an index along one axis reads or writes.

    A row is one element. But where the index was expanded over the later axes, those make a row, and move together.
    """

    def __init__(self, op: str, x: Tensor, dim: int, index: Tensor) -> None:
        self.op, self.axis = op, axis_index(op, dim, x.shape)
        index = as_indices(op, index)
        if not index.numel():  # it names nothing, so its shape does not matter
            index = index.reshape((0,) * (x.ndim or 1))
        index = index if index.ndim else index[None]
        self.shape, later = index.shape, range(self.axis + 1, index.ndim)
        repeats = [index.strides[axis] == 0 for axis in later if index.shape[axis] != 1]
        self.wide = bool(index.numel() and repeats and all(repeats))
        self.indices = index[(..., *[0] * len(later))] if self.wide else index.movedim(self.axis, -1)

    def table(self, x: Tensor, whole_axis: bool = True) -> Tensor:
        """The part of x that the index covers."""
        x = x if x.ndim else x[None]
        pairs = enumerate(zip(x.shape, self.shape, strict=False))
        sizes = tuple(own if axis == self.axis and whole_axis else size for axis, (own, size) in pairs)
        if len(self.shape) != x.ndim or any(size > own for own, size in zip(x.shape, sizes, strict=True)):
            raise ValueError(
                f"{self.op}: an index of shape {self.shape} does not fit shape {x.shape} along axis {self.axis}"
            )
        part = x if sizes == x.shape else x[tuple(map(slice, sizes))]
        return part.flatten(self.axis + 1) if self.wide else part.movedim(self.axis, -1).unsqueeze(-1)

    def restored(self, table: Tensor) -> Tensor:
        return (
            table.unflatten(-1, self.shape[self.axis + 1 :]) if self.wide else table.squeeze(-1).movedim(-1, self.axis)
        )


def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """out[i, j] = input[i, index[i, j]] for dim=1, and likewise for any axis. The gradient is always dense."""
    index = as_indices("gather", index)
    lines = _Lines("gather", input, dim, index)
    out = lines.restored(take_rows("gather", lines.table(input), lines.indices))
    return out if out.shape == index.shape else out.reshape(index.shape)


def scatter_with(op: str, put: Callable[..., Tensor], x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    """A scatter, where `put(op, table, indices, rows)` decides what becomes of the rows."""
    lines = _Lines(op, x, dim, index)
    source = full((), source, x.dtype) if isinstance(source, (int, float)) else as_tensor(source, x.dtype)
    source = source if lines.indices.numel() else source.sum(dtype=x.dtype)
    rows = lines.table(source if source.ndim else source.expand(lines.shape), whole_axis=False)
    out = lines.restored(put(op, lines.table(x), lines.indices, rows))
    if out.numel() == x.numel():
        return out if out.shape == x.shape else out.reshape(x.shape)
    whole = x.clone()
    whole[tuple(map(slice, out.shape))] = out
    return whole


def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | float | None = None,
    *,
    value: float | None = None,
    reduce: str | None = None,
) -> Tensor:
    """The input with out[i, index[i, j]] = src[i, j] for dim=1, and likewise for any axis. The last of equals wins.

    `reduce` may be "add" or "multiply".
    """
    if (src is None) == (value is None) or reduce not in (None, "add", "multiply"):
        raise TypeError("scatter: give either src or value, and as reduce None, 'add' or 'multiply'")
    source: Any = value if src is None else src
    if reduce == "multiply":
        factors = source if isinstance(source, Tensor) else input.new_full(index.shape, source)
        return input.scatter_reduce(dim, index, factors, "prod")
    return scatter_with("scatter", partial(put_rows, accumulate=reduce == "add"), input, dim, index, source)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor | float) -> Tensor:
    """The input with out[i, index[i, j]] += src[i, j] for dim=1, and likewise for any axis."""
    return scatter_with("scatter_add", partial(put_rows, accumulate=True), input, dim, index, src)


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
    spacing = [stride if size > 1 else 0 for size, stride in zip(shape, x.strides, strict=True)]
    between_lines = next((stride for stride in reversed(spacing[:last]) if stride), math.inf)
    band = _BAND if between_lines < max(spacing[last:], default=0) else 1
    launch_threads(
        "indexing/flip",
        "flip",
        ceil_div(outer * rows * inner, band) * band * ceil_div(columns, 4),
        x=x,
        y=out,
        outer=outer,
        rows=rows,
        inner=inner,
        columns=columns,
        FLIP_COLUMNS=last in axes,
        BAND=band,
        **value_defines(x.dtype),
    )
    return out


def flip(input: Tensor, *dims: Any) -> Tensor:
    """A copy with some axes reversed."""
    axes = [axis_index("flip", dim, input.shape) for dim in integers("flip", dims)] if input.ndim else []
    if len(set(axes)) < len(axes):
        raise ValueError(f"flip: {axes} names an axis of shape {input.shape} twice")
    out = _flip(input, frozenset(axes), allocate(input.shape, input.dtype))
    return record("flip", out, (input,), lambda g: (flip(g, axes),), differentiable=True)
