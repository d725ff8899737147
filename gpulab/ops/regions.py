"""Gradients between two views of one memory, whatever their strides."""

from __future__ import annotations

from gpulab import dtypes
from gpulab.ops.creation import zeros
from gpulab.runtime.compiler.views import extent
from gpulab.tensors.mapping import apply, positions
from gpulab.tensors.tensor import Shape, Tensor

Region = tuple[Shape, Shape, int]  # a shape, its strides and its offset


def region_of(x: Tensor) -> Region:
    return x.shape, x.strides, x.offset


def may_overlap(shape: Shape, strides: Shape) -> bool:
    reach = 0
    for stride, size in sorted((stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1):
        if stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def region_end(shape: Shape, strides: Shape, offset: int) -> int:
    return offset + extent(zip(shape, strides, strict=True))


def region_gradient(g: Tensor, view: Region, source: Region) -> Tensor:
    """The gradient of one region of some memory, from that of another. What shares an address shares its gradient."""
    if 0 in view[0] or 0 in source[0]:
        return zeros(source[0], dtype=g.dtype)
    first = min(view[2], source[2])
    size = max(region_end(*view), region_end(*source)) - first

    def summed(values: Tensor, shape: Shape, strides: Shape, offset: int) -> Tensor:
        shape = tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))
        memory, values = zeros(size, dtype=values.dtype), values.sum_to_size(shape)
        if may_overlap(shape, strides):
            places = apply("add", positions(shape, strides), offset - first, dtype=dtypes.int32)
            return memory.index_add(0, places.flatten(), values.flatten())
        memory.as_strided(shape, strides, offset - first).copy_(values)
        return memory

    own = source[0], source[1], source[2] - first
    out = summed(g, *view).as_strided(*own)
    return out / summed(g.new_ones(source[0]), *source).as_strided(*own) if may_overlap(*source[:2]) else out
