"""Any convolution as a product on the matmul core, whose matrix of patches is never stored."""

from __future__ import annotations

from typing import Any

from gpulab.ops import tiles
from gpulab.ops.conv.geometry import Geometry, by_filter, channels_inside
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor, permuted


def suits(geometry: Geometry, for_weights: bool) -> bool:
    return True


def _packs_channels(geometry: Geometry, x: Tensor) -> bool:
    """Whether each element of x is read often enough to pay for moving the channels innermost."""
    return geometry.channels % 8 == 0 and (x.strides[1] == 1 or (geometry.spots > 1 and geometry.half is not None))


def _launch(name: str, geometry: Geometry, product: tiles.Product, x: Tensor, *outs: Any, **arguments: Any) -> None:
    shader = "conv/tiled"
    if _packs_channels(geometry, x):
        shader, x = "conv/channels_last", permuted(x, (0, 2, 3, 1))
        x = x if x.strides[-1] == 1 else copy(x, name="channels_last")
    arguments |= geometry.patches(blocks=False)
    del arguments["batches"], arguments["rows"]  # the product has them
    tiles.launch_product(shader, name, product, *outs, x=x, A_ALONG_K=True, **arguments)


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    packed = _packs_channels(geometry, x)
    weight = channels_inside(weight) if packed else weight
    weight = weight if weight.is_contiguous() else copy(weight, name=f"{name}_filters")
    product = tiles.Product(geometry.groups, geometry.filters, geometry.pixels, geometry.lines, geometry.half)
    _launch(name, geometry, product, x, by_filter(out, blocks=False), a=weight, B_ALONG_K=packed)


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    packed = _packs_channels(geometry, x)
    product = tiles.Product(geometry.groups, geometry.filters, geometry.lines, geometry.pixels, geometry.half)
    out = channels_inside(out) if packed else out
    _launch(name, geometry, product, x, out, bias_out, a=by_filter(g, blocks=False), B_ALONG_K=not packed)
