"""Ops that copy tensors into a new arrangement."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gpulab import dtypes
from gpulab.ops.creation import as_shape
from gpulab.ops.elementwise.operators import clone, where
from gpulab.ops.shapes import concatenated, expand, reshape, unsqueeze
from gpulab.tensors.mapping import apply, positions
from gpulab.tensors.tensor import Tensor, allocate, axis_index


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along an axis."""
    parts = list(tensors)
    if not parts or not all(isinstance(part, Tensor) and part.ndim for part in parts):
        raise ValueError("cat: needs one or more tensors, each with at least one axis")
    axis = axis_index("cat", dim, parts[0].shape)
    if len({(*part.shape[:axis], -1, *part.shape[axis + 1 :], part.ndim) for part in parts}) > 1:
        raise ValueError(f"cat: the shapes {[part.shape for part in parts]} must agree except in axis {dim}")
    sizes = [part.shape[axis] for part in parts]
    shape = (*parts[0].shape[:axis], sum(sizes), *parts[0].shape[axis + 1 :])
    return concatenated(parts, sizes, axis, allocate(shape, functools.reduce(dtypes.promote, [p.dtype for p in parts])))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    parts = list(tensors)
    if len({part.shape for part in parts}) != 1:
        raise ValueError(f"stack: needs tensors of one shape, got {[part.shape for part in parts]}")
    return cat([unsqueeze(part, dim) for part in parts], dim)


def repeat(x: Tensor, *sizes: int) -> Tensor:
    """x tiled this many times along each axis."""
    counts = as_shape("repeat", sizes)
    if len(counts) < x.ndim:
        raise ValueError(f"repeat: needs a count for each axis of shape {x.shape}, got {counts}")
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spread = expand(reshape(x, [n for _, size in pairs for n in (1, size)]), [n for pair in pairs for n in pair])
    return reshape(clone(spread), [count * size for count, size in pairs])


def repeat_interleave(x: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    """Each position of an axis, or each element, `repeats` times in a row."""
    x = reshape(x, x.numel()) if dim is None or not x.ndim else x
    axis, (count,) = axis_index("repeat_interleave", dim or 0, x.shape), as_shape("repeat_interleave", (repeats,))
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    return reshape(clone(expand(unsqueeze(x, axis + 1), *before, size, count, *after)), *before, size * count, *after)


def _triangle(op: str, keep: str, x: Tensor, diagonal: int) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"{op}: needs at least two axes, got shape {x.shape}")
    row, column = positions(x.shape[-2:], (1, 0)), positions(x.shape[-2:], (0, 1))
    distance = apply("sub", column, row, dtype=dtypes.int32, name=op)
    return where(apply(keep, distance, diagonal, dtype=dtypes.bool, kinds=("int", "int", "bool"), name=op), x, False)


def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    """x with zeros above a diagonal of its last two axes."""
    return _triangle("tril", "le", x, diagonal)


def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    """x with zeros below a diagonal of its last two axes."""
    return _triangle("triu", "ge", x, diagonal)
