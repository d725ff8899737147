"""Any convolution as an implicit GEMM, whose im2col matrix is never stored."""

from __future__ import annotations

from typing import Any

from gpulab.ops.conv.geometry import Geometry, by_filter, channels_inside
from gpulab.ops.matmul.gemm import Gemm, launch_gemm
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor, permuted


def suits(geometry: Geometry, for_weights: bool) -> bool:
    return True


def _packs_channels(geometry: Geometry, x: Tensor) -> bool:
    """Whether each element of x is read often enough to pay for moving the channels innermost."""
    return geometry.channels % 8 == 0 and (x.strides[1] == 1 or (geometry.taps > 1 and geometry.half is not None))


def _launch(name: str, geometry: Geometry, n: int, k: int, b_k_major: bool, x: Tensor, *outs: Any, a: Tensor) -> None:
    shader = "conv/tiled"
    if _packs_channels(geometry, x):
        shader, x = "conv/channels_last", permuted(x, (0, 2, 3, 1))
        x = x if x.strides[-1] == 1 else copy(x, name="channels_last")
    arguments = geometry.im2col(blocks=False)
    del arguments["batches"], arguments["M"]  # the GEMM has them
    gemm = Gemm(shader, geometry.groups, geometry.filters, n, k, geometry.half, True, b_k_major)
    launch_gemm(name, gemm, *outs, x=x, a=a, **arguments)


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    packed = _packs_channels(geometry, x)
    weight = channels_inside(weight) if packed else weight
    weight = weight if weight.is_contiguous() else copy(weight, name=f"{name}_filters")
    _launch(name, geometry, geometry.pixels, geometry.patch_size, packed, x, by_filter(out, blocks=False), a=weight)


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    packed = _packs_channels(geometry, x)
    out = channels_inside(out) if packed else out
    _launch(
        name, geometry, geometry.patch_size, geometry.pixels, not packed, x, out, bias_out, a=by_filter(g, blocks=False)
    )
