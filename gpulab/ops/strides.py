"""Views that are given by their strides, and whose elements may share memory: diagonals and sliding windows."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gpulab.graph import record, record_linear
from gpulab.ops.creation import as_shape, zeros
from gpulab.ops.mirrors import can_mirror, mirrored
from gpulab.ops.regions import region_end, region_gradient, region_of
from gpulab.ops.shapes import as_view, link_to_base, sliced
from gpulab.ops.sort.ordering import launch_threads
from gpulab.tensors.tensor import Tensor, allocate, axis_index, has_channels_last, strided


def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """A view of the input's memory with any sizes and strides.

    A caller who has never asked an image for its strides counts on PyTorch's, so one with its channels last is taken
    in row-major order.
    """
    is_whole = input.nbytes == input.storage.nbytes and not input.storage.strides_asked
    if is_whole and has_channels_last(input) and not input.is_contiguous() and can_mirror(input):
        input = mirrored(input)
    offset = input.offset if storage_offset is None else storage_offset
    shape, strides, source = as_shape("as_strided", (size,)), as_shape("as_strided", (stride,)), region_of(input)
    held = input.storage.nbytes // input.dtype.itemsize
    if len(shape) != len(strides) or offset < 0 or (0 not in shape and region_end(shape, strides, offset) > held):
        raise ValueError(f"as_strided: {shape} with strides {strides} from {offset} does not fit in {held} elements")

    def backward(g: Tensor) -> tuple[Tensor]:
        return (region_gradient(g, (shape, strides, offset), source),)

    view = strided(input, shape, strides, offset - input.offset)
    return link_to_base(input, record("as_strided", view, (input,), backward, differentiable=True))


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view without two axes, and with their diagonal as its last. A positive offset is above the main one."""
    rows, columns = (axis_index("diagonal", dim, input.shape) for dim in (dim1, dim2))
    if rows == columns:
        raise ValueError(f"diagonal: needs two different axes, got {dim1} and {dim2} of shape {input.shape}")
    down, across = max(-offset, 0), max(offset, 0)
    length = max(min(input.shape[rows] - down, input.shape[columns] - across), 0)
    others = [axis for axis in range(input.ndim) if axis not in (rows, columns)]

    def cut(x: Tensor) -> Tensor:
        shape = (*(x.shape[axis] for axis in others), length)
        strides = (*(x.strides[axis] for axis in others), x.strides[rows] + x.strides[columns])
        return strided(x, shape, strides, down * x.strides[rows] + across * x.strides[columns] if length else 0)

    return sliced(input, cut)


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices of zeros with the input's last axis on a diagonal."""
    if not input.ndim:
        raise ValueError("diag_embed: needs a tensor with an axis")
    side, shape = input.shape[-1] + abs(offset), list(input.shape[:-1])
    for axis in sorted(axis_index("diag_embed", dim, (*input.shape, 1)) for dim in (dim1, dim2)):
        shape.insert(axis, side)
    out = zeros(shape, dtype=input.dtype)
    diagonal(out, offset, dim1, dim2).copy_(input)
    return out


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A matrix's diagonal, or the matrix that has a vector as its diagonal."""
    if input.ndim not in (1, 2):
        raise ValueError(f"diag: needs a vector or a matrix, got shape {input.shape}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise ValueError(f"trace: needs a matrix, got shape {input.shape}")
    return diagonal(input).sum()


def fill_diagonal_(input: Tensor, fill_value: float, wrap: bool = False) -> Tensor:
    """Sets the elements whose indices are all equal. With `wrap`, a tall matrix has the diagonal again and again."""
    if wrap and input.ndim == 2:
        for part in input.split(input.shape[1] + 1):
            diagonal(part).fill_(fill_value)
        return input
    line = input
    while line.ndim > 2:
        line = diagonal(line)
    diagonal(line).fill_(fill_value)
    return input


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the windows of `size` positions that start every `step` along an axis. They make a new last axis."""
    axis, x = axis_index("unfold", dimension, input.shape), input if input.ndim else input[None]
    shape, length = x.shape, x.shape[axis]
    if not 0 <= size <= length or step < 1:
        raise ValueError(f"unfold: cannot take windows of {size} every {step} along axis {axis} of {input.shape}")
    count = (length - size) // step + 1

    def cut(x: Tensor) -> Tensor:
        strides = (*x.strides[:axis], x.strides[axis] * step, *x.strides[axis + 1 :], x.strides[axis])
        return strided(x, (*shape[:axis], count, *shape[axis + 1 :], size), strides)

    def fold(windows: Tensor) -> Tensor:
        out, lines, inner = allocate(shape, windows.dtype), math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        sizes = {"lines": lines, "count": count, "inner": inner, "taps": size, "size": length, "step": step}
        launch_threads("indexing/fold", "unfold_grad", out.numel(), windows=windows, y=out, **sizes)
        return out

    out = as_view("unfold", x, cut(x), lambda g: record_linear("unfold_grad", g, fold, cut))
    return out if input.ndim else out[0]
