"""Ops that copy tensors into a new arrangement."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from gpulab import dtypes
from gpulab.ops.creation import arange, as_shape, read_size
from gpulab.ops.elementwise.operators import clone, where
from gpulab.ops.indexing.lookup import as_indices, require
from gpulab.ops.shapes import concatenated, expand, reshape, unsqueeze
from gpulab.ops.sort.ordering import count_below
from gpulab.tensors.mapping import apply, positions
from gpulab.tensors.tensor import Tensor, allocate, axis_index, dense_strides, has_channels_last


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along an axis."""
    parts = list(tensors)
    if not parts or not all(isinstance(part, Tensor) and part.ndim for part in parts):
        raise ValueError("cat: needs one or more tensors, each with at least one axis")
    dtype, given = functools.reduce(dtypes.promote, [part.dtype for part in parts]), parts
    if not (parts := [part for part in parts if part.shape != (0,)]):  # that one joins any shape, to start a loop with
        parts, dim = given, 0
    axis = axis_index("cat", dim, parts[0].shape)
    if len({(*part.shape[:axis], -1, *part.shape[axis + 1 :], part.ndim) for part in parts}) > 1:
        raise ValueError(f"cat: the shapes {[part.shape for part in parts]} must agree except in axis {dim}")
    sizes = [part.shape[axis] for part in parts]
    shape = (*parts[0].shape[:axis], sum(sizes), *parts[0].shape[axis + 1 :])
    keeps_order = any(has_channels_last(part) and part.shape[1] > 1 and not part.is_contiguous() for part in parts)
    strides = dense_strides(shape, (len(shape), 1, *range(len(shape) - 1, 1, -1))) if keeps_order else None
    return concatenated(parts, sizes, axis, allocate(shape, dtype, strides))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    parts = list(tensors)
    if len({part.shape for part in parts}) != 1:
        raise ValueError(f"stack: needs tensors of one shape, got {[part.shape for part in parts]}")
    return cat([unsqueeze(part, dim) for part in parts], dim)


def repeat(input: Tensor, *repeats: Any) -> Tensor:
    """The input tiled this many times along each axis."""
    counts = as_shape("repeat", repeats)
    if len(counts) < input.ndim:
        raise ValueError(f"repeat: needs a count for each axis of shape {input.shape}, got {counts}")
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + input.shape, strict=True))
    spread = expand(reshape(input, [n for _, size in pairs for n in (1, size)]), [n for pair in pairs for n in pair])
    return reshape(clone(spread), [count * size for count, size in pairs])


def repeat_interleave(
    input: Tensor, repeats: int | Tensor | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each position of an axis, or each element, `repeats` times in a row.

    With a count for each position it cannot be captured, unless `output_size` gives their sum.
    """
    if repeats is None:
        input, repeats = arange(input.numel(), dtype=input.dtype), input
    x = input.flatten() if dim is None or not input.ndim else input
    axis = axis_index("repeat_interleave", dim or 0, x.shape)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not isinstance(repeats, Tensor):
        (count,) = as_shape("repeat_interleave", (repeats,))
        return x.unsqueeze(axis + 1).expand(*before, size, count, *after).clone().reshape(*before, size * count, *after)
    if repeats.shape not in ((), (1,), (size,)):
        raise ValueError(f"repeat_interleave: counts of shape {repeats.shape} do not fit axis {axis} of {x.shape}")
    counts = as_indices("repeat_interleave", repeats).expand(size)
    total = read_size("repeat_interleave", counts.sum()) if output_size is None else output_size
    require(
        "repeat_interleave",
        (counts >= 0).all() & (counts.sum() == total),
        "the counts must be 0 or more, and add up to output_size",
    )
    return x.index_select(axis, count_below("repeat_interleave", counts.cumsum(0, dtypes.int32), 1, max(total, 0)))


def _triangle(op: str, keep: str, x: Tensor, diagonal: int) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"{op}: needs at least two axes, got shape {x.shape}")
    row, column = positions(x.shape[-2:], (1, 0)), positions(x.shape[-2:], (0, 1))
    distance = apply("sub", column, row, dtype=dtypes.int32, name=op)
    return where(apply(keep, distance, diagonal, dtype=dtypes.bool, kinds=("int", "int", "bool"), name=op), x, False)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """The input with zeros above a diagonal of its last two axes."""
    return _triangle("tril", "le", input, diagonal)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """The input with zeros below a diagonal of its last two axes."""
    return _triangle("triu", "ge", input, diagonal)
