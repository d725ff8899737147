"""Any convolution of NCHW images as an implicit GEMM, whose im2col matrix is never stored."""

from __future__ import annotations

from typing import Any

from gpulab.ops.conv.geometry import Geometry, by_filter
from gpulab.ops.matmul.gemm import Gemm, launch_gemm
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor


def suits(geometry: Geometry, for_weights: bool) -> bool:
    return True


def _launch(name: str, geometry: Geometry, n: int, k: int, b_k_major: bool, x: Tensor, *outs: Any, a: Tensor) -> None:
    arguments = geometry.im2col(blocks=False)
    del arguments["batches"], arguments["M"]  # the GEMM has them
    gemm = Gemm("conv/tiled", geometry.groups, geometry.filters, n, k, geometry.half, True, b_k_major)
    launch_gemm(name, gemm, *outs, x=x, a=a, **arguments)


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    weight = weight if weight.is_contiguous() else copy(weight, name=f"{name}_filters")
    _launch(name, geometry, geometry.pixels, geometry.patch_size, False, x, by_filter(out, blocks=False), a=weight)


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    _launch(name, geometry, geometry.patch_size, geometry.pixels, True, x, out, bias_out, a=by_filter(g, blocks=False))
