"""Any convolution as a product on the matmul core, whose matrix of patches is never stored."""

from __future__ import annotations

from typing import Any

from gpulab.ops import tiles
from gpulab.ops.conv.geometry import TUNE, Geometry, channels_inside
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor, permuted


def suits(geometry: Geometry, for_weights: bool) -> bool:
    return True


def _packs_channels(geometry: Geometry, x: Tensor) -> bool:
    """Whether each element of x is read often enough to pay for moving the channels innermost."""
    if TUNE["last"] is not None:
        return TUNE["last"]
    return geometry.channels % 8 == 0 and (x.strides[1] == 1 or (geometry.spots > 1 and geometry.half is not None))


def _launch(name: str, product: tiles.Product, x: Tensor, packed: bool, *outs: Tensor | None, **arguments: Any) -> None:
    if packed:
        x = permuted(x, (0, 2, 3, 1))
        x = x if x.strides[-1] == 1 else copy(x, name="channels_last")
    del arguments["batches"], arguments["rows"]  # the product has them
    shader = "conv/channels_last" if packed else "conv/tiled"
    arguments["planes" if arguments["POINTWISE"] and not packed else "x"] = x
    tiles.launch_product(shader, name, product, *outs, A_ALONG_K=True, **arguments)


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    packed = _packs_channels(geometry, x)
    weight = channels_inside(weight) if packed else weight
    weight = weight if weight.is_contiguous() else copy(weight, name=f"{name}_filters")
    product = tiles.Product(geometry.groups, geometry.filters, geometry.pixels, geometry.lines, geometry.half)
    out, arguments = geometry.patches(out, blocks=False)
    _launch(name, product, x, packed, out, a=weight, B_ALONG_K=packed, **arguments)


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    packed = _packs_channels(geometry, x)
    product = tiles.Product(geometry.groups, geometry.filters, geometry.lines, geometry.pixels, geometry.half)
    g, arguments = geometry.patches(g, blocks=False)
    out = channels_inside(out) if packed else out
    _launch(name, product, x, packed, out, bias_out, a=g, B_ALONG_K=not packed, **arguments)
