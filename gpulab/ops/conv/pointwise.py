"""1 x 1 convolutions, which are plain GEMMs: [filter, channel] by [channel, pixel]."""

from __future__ import annotations

from typing import Any

from gpulab.ops.conv.geometry import Geometry, by_filter
from gpulab.ops.matmul.gemm import Gemm, launch_gemm
from gpulab.ops.matmul.linear import swapped
from gpulab.ops.shapes import reshaped
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor, strided


def suits(geometry: Geometry, for_weights: bool) -> bool:
    sides = zip(geometry.axes, geometry.size, geometry.out_size, strict=True)
    return all(axis.kernel == 1 and axis.start == 0 and (count - 1) * axis.stride < size for axis, size, count in sides)


def _as_matrix(images: Tensor) -> Tensor:
    """[plane, pixel], copied unless each image's pixels lie in whole packs of 16 bytes."""
    (height, width), matrix = images.shape[2:], by_filter(images, blocks=False)
    in_packs = images.is_contiguous() and height * width * images.dtype.itemsize % 16 == 0
    return matrix if in_packs else copy(matrix, name="as_matrix")


def _inputs(geometry: Geometry, x: Tensor) -> Tensor:
    steps = (stride * axis.stride for stride, axis in zip(x.strides[2:], geometry.axes, strict=True))
    return _as_matrix(strided(x, (*x.shape[:2], *geometry.out_size), (*x.strides[:2], *steps)))


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    a = reshaped(weight, (geometry.groups, geometry.filters, geometry.channels))
    a = a if (k_major := a.strides[2] == 1) else swapped(a)
    m, n, k = geometry.filters, geometry.pixels, geometry.channels
    gemm = Gemm("matmul/tiled", geometry.groups, m, n, k, geometry.half, k_major, False)
    sizes: dict[str, Any] = {"a_outer": a.shape[1], "a_inner": a.shape[2], "b_outer": k, "b_inner": n}
    launch_gemm(name, gemm, by_filter(out, blocks=False), None, a=a, b=_inputs(geometry, x), **sizes)


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    m, n, k = geometry.filters, geometry.channels, geometry.pixels
    gemm = Gemm("matmul/tiled", geometry.groups, m, n, k, geometry.half, True, True)
    sizes: dict[str, Any] = {"a_outer": m, "a_inner": k, "b_outer": n, "b_inner": k}
    launch_gemm(name, gemm, out, bias_out, a=_as_matrix(g), b=_inputs(geometry, x), **sizes)
