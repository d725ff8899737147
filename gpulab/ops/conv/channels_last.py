"""Convolutions as implicit GEMMs on images whose channels are neighbours in memory, as tensor cores want them."""

from __future__ import annotations

from typing import Any

from gpulab import dtypes
from gpulab.arithmetic import round_up
from gpulab.ops.conv.geometry import Geometry, by_pixel, channels_inside, filters_for
from gpulab.ops.matmul.gemm import CONVOLUTION, Gemm, launch_gemm
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.tensor import Tensor, allocate, narrowed, permuted

PACK = 8  # channels of one load


def suits(geometry: Geometry, for_weights: bool) -> bool:
    return geometry.channels_last and not geometry.is_depthwise


def _in_packs(x: Tensor, name: str) -> Tensor:
    """x, or a copy whose last axis lies in whole packs, padded with zeros."""
    size, steps = x.shape[-1], [stride for n, stride in zip(x.shape[:-1], x.strides, strict=False) if n > 1]
    if x.strides[-1] == 1 and not any(n % PACK for n in (size, x.offset, *steps)):
        return x
    packed = allocate((*x.shape[:-1], round_up(size, PACK)), x.dtype)
    if size % PACK:
        fill(packed, 0, name)
    copy(x, out=narrowed(packed, x.ndim - 1, 0, size), name=name)
    return packed


def _group_first(pixels: Tensor) -> Tensor:
    return permuted(pixels, (3, 0, 1, 2, *range(4, pixels.ndim)))


def _launch(name: str, geometry: Geometry, gemm: Gemm, x: Tensor, dense: Tensor, *outs: Any) -> None:
    arguments = geometry.im2col(blocks=False)
    arguments |= {"channels": x.shape[-1], "PADDED": geometry.is_padded}
    del arguments["batches"], arguments["M"]  # the GEMM has them
    inner = gemm.m if not gemm.a_k_major else gemm.k if gemm.b_k_major else gemm.n
    arguments |= {"dense_outer": dense.numel() // (gemm.batches * inner), "dense_inner": inner}
    launch_gemm(name, gemm, *outs, x=x, dense=dense, FOR_WEIGHTS=not gemm.a_k_major, **arguments)


def _gemm(geometry: Geometry, m: int, n: int, k: int, a_k_major: bool, b_k_major: bool) -> Gemm:
    gemm = Gemm(CONVOLUTION, geometry.groups, m, n, k, geometry.half, a_k_major, b_k_major)
    return gemm._replace(in_parts=geometry.in_parts)


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    x, out = _in_packs(by_pixel(x, geometry.groups), "channels_last"), by_pixel(out, geometry.groups)
    weight = filters_for(out, weight)
    last = weight.ndim - 1
    # The input's gradient exchanges channels and filters, so there the filters are the neighbours.
    by_filter = weight.strides[-4] == 1 and not (weight.shape[-4] % PACK or weight.shape[-1] % PACK)
    if by_filter:
        weight = permuted(weight, (0, last - 2, last - 1, last, *range(1, last - 2)))
    else:
        weight = _in_packs(weight, f"{name}_filters")
    gemm = _gemm(geometry, geometry.pixels, geometry.filters, geometry.taps * x.shape[-1], True, not by_filter)
    _launch(name, geometry, gemm, x, weight, _group_first(out))


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    x, g = _in_packs(by_pixel(x, geometry.groups), "channels_last"), by_pixel(g, geometry.groups)
    g = g if g.strides[-1] == 1 else copy(g, name="channels_last")
    # The sums come out as [filter, y, x, channel]. Fusion joins the copy to them, if scattered stores cost less.
    sums = allocate((len(out), *out.shape[2:], x.shape[-1]), dtypes.float32)
    gemm = _gemm(geometry, geometry.filters, geometry.taps * x.shape[-1], geometry.pixels, False, False)
    _launch(name, geometry, gemm, x, _group_first(g), sums, bias_out)
    copy(narrowed(sums, 3, 0, geometry.channels), out=channels_inside(out), name=f"{name}_copy")
