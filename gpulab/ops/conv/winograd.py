"""3 x 3 convolutions of stride 1 without cooperative matrices, in 16 multiplications for every 36."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, round_up
from gpulab.ops.conv.geometry import (
    ConvolutionTunable,
    Geometry,
    Problem,
    by_filter,
    channels_inside,
    split_evenly,
    summed,
)
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor, allocate
from gpulab.tuning import chooser
from gpulab.tuning.chooser import Needs
from gpulab.tuning.tile import Tile

_LEAST_PLANES = 12  # channels or filters: with fewer, the transforms cost more than they save
_WORTH_COMPILING = 1 << 25  # FLOPs, below which a CPU does better with shorter shaders
_SHORT_FLOPS_A_CORE = 1 << 24
_MOST_K_PER_SPLIT = 4096  # it bounds rounding error, and old lavapipe ends loops after 65,535 iterations


# A workgroup's tile of each of the sixteen GEMMs, best first. A set of threads of its own works on each of them.
TILES = [Tile(32, 32, 8, thread=(8, 8)), Tile(32, 32, 4, thread=(8, 8)), Tile(32, 16, 4, thread=(8, 8))]


def _gemm_sizes(problem: Problem) -> tuple[int, int, int]:
    """M, N and K."""
    geometry, blocks = problem.geometry, _block_count(problem.geometry)
    n, k = (geometry.channels, blocks) if problem.for_weights else (blocks, geometry.channels)
    return geometry.filters, n, k


class _WinogradTiles(ConvolutionTunable[Tile]):
    def candidates(self, problem: Problem, info: DeviceInfo) -> Iterator[Tile]:
        (m, n, k), geometry = _gemm_sizes(problem), problem.geometry
        # A weight's gradient runs beside the input's. While both are short, half the device each beats more split-K.
        is_short = problem.for_weights and geometry.flops < _SHORT_FLOPS_A_CORE * info.cores and not info.is_software
        cores = info.cores // (1 + is_short)
        for tile, filled in itertools.product(TILES, (cores, 2 * cores, cores // 2)):
            workgroups = geometry.groups * ceil_div(m, tile.m) * ceil_div(n, tile.n)
            yield tile._replace(split_k=max(min(filled // workgroups, k // 32), ceil_div(k, _MOST_K_PER_SPLIT)))

    def needs(self, tile: Tile, problem: Problem, info: DeviceInfo) -> Needs:
        threads = 16 * tile.threads(info)
        return Needs(threads, 16 * max(tile.k * (17 * (tile.m + tile.n) // 4 + 9), 4 * threads), math.prod(tile.inner))


WINOGRAD = _WinogradTiles("winograd", "conv/winograd", "conv/winograd_weights")


def _choose(geometry: Geometry, for_weights: bool) -> Tile:
    tile = chooser.choose(WINOGRAD, Problem(geometry, for_weights))
    assert tile is not None  # the smallest fits the least device that Vulkan allows
    return tile


def suits(geometry: Geometry, for_weights: bool) -> bool:
    windows = {(axis.kernel, axis.stride, axis.dilation) for axis in geometry.axes}
    info = runtime.current().info
    if info.has_few_registers or (info.is_software and geometry.flops < _WORTH_COMPILING):
        return False
    enough = min(geometry.channels, geometry.filters) >= _LEAST_PLANES
    return windows in ({(3, 1, 1)}, {(3, 1, -1)}) and geometry.half is None and enough


def _block_count(geometry: Geometry) -> int:
    return geometry.images * math.prod(ceil_div(size, 2) for size in geometry.out_size)


def _launch(
    shader: str, name: str, geometry: Geometry, tile: Tile, x: Tensor, by_pixel: Tensor, **arguments: Any
) -> None:
    info = runtime.current().info
    arguments["x"] = x if x.is_contiguous() else copy(x)
    workgroups = ceil_div(geometry.filters, tile.m) * ceil_div(arguments["N"], tile.n)
    launch(
        shader,
        name,
        (workgroups, arguments["split_k"], geometry.groups),
        geometry.flops,
        **tile.defines(info) | {"THREADS": 16 * tile.threads(info)},
        **{"blocks" if geometry.is_even else "pixels": by_pixel},
        **geometry.sizes() | geometry.window_corner(),
        **arguments,
    )


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    groups, m, channels, n = geometry.groups, geometry.filters, geometry.channels, _block_count(geometry)
    tile = _choose(geometry, for_weights=False)
    split_k, k_per_split = split_evenly(channels, tile.split_k, tile.k, out)
    padded = {"padded_m": round_up(m, tile.m), "padded_k": round_up(channels, tile.k)}
    filters = allocate((groups, padded["padded_k"], 16, padded["padded_m"]), dtypes.float32)
    launch(
        "conv/winograd_filters",
        f"{name}_filters",
        (ceil_div(math.prod(padded.values()), 64), groups),
        w=weight,
        u=filters,
        batches=groups,
        M=m,
        channels=channels,
        THREADS=64,
        FLIPPED=geometry.axes[0].dilation < 0,
        **padded,
    )
    with summed(name, split_k, by_filter(out, geometry.is_even)) as (terms,):
        sizes = {"N": n, "K": channels, "split_k": split_k, "k_per_split": k_per_split}
        _launch("conv/winograd", name, geometry, tile, x, terms, u=filters, **sizes, **padded)


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    k = _block_count(geometry)
    tile = _choose(geometry, for_weights=True)
    split_k, k_per_split = split_evenly(k, tile.split_k, tile.k, out)
    g, sizes = by_filter(g, geometry.is_even), {"N": geometry.channels, "K": k, "k_per_split": k_per_split}
    with summed(name, split_k, channels_inside(out), bias_out) as (terms, biases):
        _launch("conv/winograd_weights", name, geometry, tile, x, g, c=terms, row_sums=biases, split_k=split_k, **sizes)
