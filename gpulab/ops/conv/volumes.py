"""Convolutions in three dimensions, as two-dimensional ones whose channels include the taps along the depth."""

from __future__ import annotations

from gpulab import dtypes
from gpulab.ops.conv.bilinear import Convolution, convolved
from gpulab.ops.creation import arange
from gpulab.ops.elementwise.operators import where
from gpulab.tensors.tensor import Tensor


def convolved_volumes(conv: Convolution, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """Each slice of the result gathers the slices of x that its taps meet, which takes a copy of x for each tap."""
    along, *axes = conv.axes
    batch, outputs, depth, *size = conv.image_shape if transposed else conv.map_shape
    slices = arange(depth, dtype=dtypes.int32).unsqueeze(1)
    taps = along.start + along.dilation * arange(along.kernel, dtype=dtypes.int32)
    met = (slices - taps) // along.stride if transposed else slices * along.stride + taps
    inside = (met >= 0) & (met < x.shape[2]) & ((slices - taps) % along.stride == 0 if transposed else True)
    gathered = x.index_select(2, met.clamp(0, x.shape[2] - 1).flatten()).unflatten(2, met.shape)
    flat = where(inside[..., None, None], gathered, 0).transpose(1, 2).flatten(2, 3).flatten(0, 1)
    weight = weight.transpose(1, 2).flatten(0, 1) if transposed else weight.flatten(1, 2)
    result = (batch * depth, outputs, *size)
    images, maps = (result, flat.shape) if transposed else (flat.shape, result)
    out = convolved(Convolution(conv.op, conv.groups, axes, images, weight.shape, maps), flat, weight, bias, transposed)
    return out.unflatten(0, (batch, depth)).transpose(1, 2).contiguous()
