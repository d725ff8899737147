"""1 x 1 convolutions, which are plain matrix products: [filter, channel] by [channel, pixel]."""

from __future__ import annotations

from gpulab.ops import tiles
from gpulab.ops.conv.geometry import Geometry, by_filter
from gpulab.ops.products import swapped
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
    a = a if (along_k := a.strides[2] == 1) else swapped(a)
    product = tiles.Product(geometry.groups, geometry.filters, geometry.pixels, geometry.channels, geometry.half)
    tiles.launch_product(
        "matmul/tiled", name, product, by_filter(out, blocks=False), a=a, b=_inputs(geometry, x), A_ALONG_K=along_k,
        B_ALONG_K=False, a_outer=a.shape[1], a_inner=a.shape[2], b_outer=geometry.channels, b_inner=geometry.pixels,
    )  # fmt: skip


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    product = tiles.Product(geometry.groups, geometry.filters, geometry.channels, geometry.pixels, geometry.half)
    tiles.launch_product(
        "matmul/tiled", name, product, out, bias_out, a=_as_matrix(g), b=_inputs(geometry, x), A_ALONG_K=True,
        B_ALONG_K=True, a_outer=product.rows, a_inner=product.depth, b_outer=product.columns, b_inner=product.depth,
    )  # fmt: skip
