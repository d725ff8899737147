"""3 x 3 convolutions of stride 1 without matrix units, in 16 multiplications for every 36."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.ops.conv.geometry import Geometry, by_filter, channels_inside, split_evenly, summed
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan import DeviceInfo
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import copy
from gpulab.tensors.tensor import Tensor, allocate

_LEAST_PLANES = 12  # channels or filters: with fewer, the transforms cost more than they save
_WORTH_COMPILING = 1 << 25  # FLOPs, below which a CPU does better with shorter shaders
_SHORT_FLOPS_A_CORE = 1 << 24
_DEEPEST_SPAN = 4096  # it bounds rounding error, and old lavapipe ends loops after 65,535 turns


class Tile(NamedTuple):
    """A workgroup's share of each of the sixteen products, and a thread's share of one."""

    m: int
    n: int
    k: int
    each_m: int
    each_n: int

    @property
    def threads(self) -> int:
        return 16 * (self.m // self.each_m) * (self.n // self.each_n)

    def fits(self, info: DeviceInfo) -> bool:
        shared_bytes = 16 * max(self.k * (17 * (self.m + self.n) // 4 + 9), 4 * self.threads)
        return self.threads <= info.threads and shared_bytes <= info.shared_bytes


TILES = [Tile(32, 32, 8, 8, 8), Tile(32, 32, 4, 8, 8), Tile(32, 16, 4, 8, 8)]  # the first that fits is the fastest


def choose(rows: int, columns: int, depth: int, geometry: Geometry, for_weights: bool) -> tuple[Tile, int]:
    """The tile, and into how many splits to cut the depth."""
    info = runtime.current().info
    tile = next(tile for tile in TILES if tile.fits(info))
    workgroups = geometry.groups * -(-rows // tile.m) * -(-columns // tile.n)
    # A weight's gradient runs beside the input's. While both are short, half the device each beats more splits.
    shares_device = for_weights and geometry.flops < _SHORT_FLOPS_A_CORE * info.cores and not info.is_software
    splits = min(info.cores // (1 + shares_device) // workgroups, depth // 32)
    return tile, max(splits, -(-depth // _DEEPEST_SPAN))


def suits(geometry: Geometry, for_weights: bool) -> bool:
    windows = {(axis.kernel, axis.stride, axis.dilation) for axis in geometry.axes}
    if runtime.current().info.is_software and geometry.flops < _WORTH_COMPILING:
        return False
    enough = min(geometry.channels, geometry.filters) >= _LEAST_PLANES
    return windows in ({(3, 1, 1)}, {(3, 1, -1)}) and geometry.half is None and enough


def _block_count(geometry: Geometry) -> int:
    return geometry.images * math.prod(-(-size // 2) for size in geometry.out_size)


def _launch(
    shader: str, name: str, geometry: Geometry, tile: Tile, x: Tensor, by_pixel: Tensor, **arguments: Any
) -> None:
    arguments["x"] = x if x.is_contiguous() else copy(x)
    workgroups = -(-geometry.filters // tile.m) * -(-arguments["columns"] // tile.n)
    launch(
        shader, name, (workgroups, arguments["splits"], geometry.groups), geometry.flops,
        THREADS=tile.threads, TILE_M=tile.m, TILE_N=tile.n, TILE_K=tile.k, EACH_M=tile.each_m, EACH_N=tile.each_n,
        **{"blocks" if geometry.is_even else "pixels": by_pixel}, **geometry.sizes() | geometry.window_corner(),
        **arguments,
    )  # fmt: skip


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    groups, rows, channels, columns = geometry.groups, geometry.filters, geometry.channels, _block_count(geometry)
    tile, splits = choose(rows, columns, channels, geometry, False)
    splits, span = split_evenly(channels, splits, tile.k, out)
    padded = {"padded_rows": -(-rows // tile.m) * tile.m, "padded_channels": -(-channels // tile.k) * tile.k}
    filters = allocate((groups, padded["padded_channels"], 16, padded["padded_rows"]), dtypes.float32)
    launch(
        "conv/winograd_filters", f"{name}_filters", (-(-math.prod(padded.values()) // 64), groups), w=weight, u=filters,
        batches=groups, rows=rows, channels=channels, THREADS=64, FLIPPED=geometry.axes[0].dilation < 0, **padded,
    )  # fmt: skip
    with summed(name, splits, by_filter(out, geometry.is_even)) as (terms,):
        sizes = {"columns": columns, "depth": channels, "splits": splits, "span": span}
        _launch("conv/winograd", name, geometry, tile, x, terms, u=filters, **sizes, **padded)


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    depth = _block_count(geometry)
    tile, splits = choose(geometry.filters, geometry.channels, depth, geometry, True)
    splits, span = split_evenly(depth, splits, tile.k, out)
    g, sizes = by_filter(g, geometry.is_even), {"columns": geometry.channels, "depth": depth, "span": span}
    with summed(name, splits, channels_inside(out), bias_out) as (terms, biases):
        _launch("conv/winograd_weights", name, geometry, tile, x, g, c=terms, row_sums=biases, splits=splits, **sizes)
