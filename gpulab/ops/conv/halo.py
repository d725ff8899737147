"""Convolutions of stride 1 on cooperative matrices, from a tile of the input that all filter taps share."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from gpulab.arithmetic import ceil_div, round_up
from gpulab.ops.columns import column_sums_offer
from gpulab.ops.conv.geometry import (
    ConvolutionTunable,
    Geometry,
    Problem,
    by_filter,
    by_pixel,
    channels_inside,
    filters_for,
    split_evenly,
    summed,
)
from gpulab.ops.matmul.gemm import MOST_K_IN_PARTS, matrix_defines
from gpulab.ops.windows import is_channels_last
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tensors.launch import launch
from gpulab.tensors.tensor import Tensor, allocate
from gpulab.tuning import chooser
from gpulab.tuning.chooser import Needs
from gpulab.tuning.tile import Tile

_PARTIAL_SUMS = 512  # what storing and adding a split's sums costs, counted in places
_FEWEST_K_TILES = 3  # of a split, to be worth the dispatch that adds them up
_MOST_TILES_PER_SPLIT = 256  # it bounds rounding error, and old lavapipe ends loops after 65,535 iterations


class Layout(NamedTuple):
    """How tiles cover the stack of images, as `conv/halo.glsl` explains. `staged` counts places with their halo."""

    period: int
    tile_h: int
    tile_w: int
    pitch: int
    staged: int
    tiles: int


def _weight_tile(m: int, n: int, k: int, subgroup: tuple[int, int], taps: int) -> Tile:
    return Tile(m, n, k, subgroup=subgroup).having(SUBGROUP_TAPS=taps)


# With each tile, its speed relative to the others. M is filters, N places and K channels.
TILES = {
    Tile(64, 256, 32, subgroup=(32, 32)): 1.1,
    Tile(64, 256, 16, subgroup=(32, 32)): 1.0,
    Tile(32, 256, 32, subgroup=(32, 32)): 0.8,
    Tile(32, 256, 16, subgroup=(32, 32)): 0.75,
    Tile(64, 128, 16, subgroup=(32, 32)): 0.7,
    Tile(32, 128, 16, subgroup=(16, 32)): 0.5,
    Tile(16, 256, 16, subgroup=(16, 32)): 0.4,
}
# For the weight's gradient N is channels and K places, and a subgroup takes so many of the filter's taps. K is split
# until each core has one workgroup, or PER_CORE.
WEIGHT_TILES = {
    _weight_tile(64, 64, 128, (32, 32), 3): 1.0,
    _weight_tile(64, 32, 128, (16, 16), 3): 0.75,
    _weight_tile(32, 32, 128, (16, 16), 3): 0.6,
    _weight_tile(32, 16, 128, (16, 16), 3).having(PER_CORE=2): 0.37,
    _weight_tile(16, 16, 128, (16, 16), 1).having(PER_CORE=2): 0.22,
}
SOFTWARE_TILES = {Tile(16, 64, 8, subgroup=(8, 8)): 1.0}
SOFTWARE_WEIGHT_TILES = {_weight_tile(16, 8, 64, (8, 8), 1): 1.0}


@functools.lru_cache(maxsize=1024)
def _layout(geometry: Geometry, places: int, blocks: bool) -> Layout | None:
    """The shape of tile that covers the output in the fewest tiles."""
    (out_height, out_width), side, top = geometry.out_size, 1 + blocks, geometry.window_corner()["top"]
    below, beside = ((axis.kernel - 1) * abs(axis.dilation) for axis in geometry.axes)
    # One image's padding below can be the next one's above.
    period = min(out_height + below, max(out_height, geometry.size[0] - top, out_height + below + top))
    period, layouts = round_up(period, side), []
    for tile_w in range(side, min(out_width, places // side - beside) + 1, side):
        pitch = tile_w + beside
        tile_h = places // pitch // side * side
        count = ceil_div(geometry.images * period, tile_h) * ceil_div(out_width, tile_w)
        staged = round_up(places + below * pitch + beside, 8)
        if staged <= 2 * places:
            layouts.append(Layout(period, tile_h, tile_w, pitch, staged, count))
    return min(layouts, key=lambda layout: layout.tiles * (3 * places + layout.staged), default=None)


def _places_and_channels(tile: Tile, problem: Problem) -> tuple[int, int]:
    return (tile.k, tile.n) if problem.for_weights else (tile.n, tile.k)


def _has_blocks(geometry: Geometry) -> bool:
    return geometry.is_even and not geometry.channels_last


def _layout_for(tile: Tile, problem: Problem) -> Layout | None:
    geometry, for_weights = problem
    return _layout(geometry, _places_and_channels(tile, problem)[0], _has_blocks(geometry) and not for_weights)


def _tile_taps(geometry: Geometry, tile: Tile) -> tuple[int, int]:
    """The taps of a workgroup and of a subgroup, for the weight's gradient."""
    shared = ceil_div(geometry.taps, ceil_div(geometry.taps, 9))
    each = min(shared, tile.option("SUBGROUP_TAPS"))
    return round_up(shared, each), each


def _workgroups_per_tile(tile: Tile, problem: Problem) -> int:
    """The workgroups that read one tile of the input."""
    geometry, count = problem.geometry, ceil_div(problem.geometry.filters, tile.m)
    if problem.for_weights:
        count *= ceil_div(geometry.channels, tile.n) * ceil_div(geometry.taps, _tile_taps(geometry, tile)[0])
    return count


class _HaloTiles(ConvolutionTunable[Tile]):
    def _speeds(self, problem: Problem, info: DeviceInfo) -> dict[Tile, float]:
        return ((TILES, WEIGHT_TILES), (SOFTWARE_TILES, SOFTWARE_WEIGHT_TILES))[info.is_software][problem.for_weights]

    def candidates(self, problem: Problem, info: DeviceInfo) -> list[Tile]:
        """Those that are not mostly halo."""
        return [tile for tile in self._speeds(problem, info) if _layout_for(tile, problem)]

    def needs(self, tile: Tile, problem: Problem, info: DeviceInfo) -> Needs:
        (places, channels), layout = _places_and_channels(tile, problem), _layout_for(tile, problem)
        assert layout is not None
        parts = 1 + problem.geometry.in_parts
        packs, accumulators = layout.staged * (parts * channels // 8 | 1), math.prod(tile.inner) // info.subgroup_size
        if problem.for_weights:
            shared, each = _tile_taps(problem.geometry, tile)
            packs += places * (parts * tile.m // 8 | 1)
            return Needs(tile.threads(info) * (shared // each), 16 * packs, accumulators * each)
        packs += tile.m * (parts * problem.geometry.taps * channels // 8 | 1)
        sums = 16 * (tile.m // tile.inner[0]) * (places // 4 + 2)
        if problem.geometry.channels_last:
            sums = 16 * tile.threads(info) // info.subgroup_size * (tile.inner[0] // 4 + 1)
        return Needs(tile.threads(info), 16 * max(packs, sums), accumulators)

    def estimate(self, tile: Tile, problem: Problem, info: DeviceInfo) -> float:
        (places, channels), layout = _places_and_channels(tile, problem), _layout_for(tile, problem)
        assert layout is not None
        waves = ceil_div(problem.geometry.groups * _workgroups_per_tile(tile, problem) * layout.tiles, info.cores)
        channels = channels if problem.for_weights else round_up(problem.geometry.channels, channels)
        work = (waves * places + problem.for_weights * _PARTIAL_SUMS) * tile.m * channels
        return work / self._speeds(problem, info)[tile]


HALO = _HaloTiles("halo", "conv/halo", "conv/halo_weights")


def suits(geometry: Geometry, for_weights: bool) -> bool:
    slides = geometry.taps > 1 and all(axis.stride == 1 for axis in geometry.axes)
    if not slides or geometry.half is None or (geometry.channels_last and geometry.is_depthwise):
        return False
    return not chooser.least_spilled(HALO, Problem(geometry, for_weights), runtime.current().info)


def beats_gemm(geometry: Geometry, for_weights: bool) -> bool:
    """For channels-last images. With few channels, the GEMM is bound by loading each pixel again for every tap."""
    if geometry.in_parts:
        return geometry.channels <= 32
    return geometry.channels <= 16 and (for_weights or geometry.filters <= 32)


def _plan(geometry: Geometry, for_weights: bool) -> tuple[Tile, Layout, int, dict[str, Any]]:
    """With the choice come the workgroups that share a tile, and the arguments that both shaders take."""
    info, problem = runtime.current().info, Problem(geometry, for_weights)
    tile = chooser.choose(HALO, problem)
    layout = tile and _layout_for(tile, problem)
    assert tile is not None and layout is not None and geometry.half is not None
    arguments = geometry.sizes() | geometry.window_corner() | tile.defines(info) | matrix_defines(geometry.half, info)
    arguments |= {"period": layout.period, "tile_h": layout.tile_h, "tile_w": layout.tile_w, "pitch": layout.pitch}
    arguments |= {"THREADS": HALO.needs(tile, problem, info).threads, "STAGED": layout.staged}
    arguments |= {"IN_PARTS": geometry.in_parts}
    return (
        tile,
        layout,
        _workgroups_per_tile(tile, problem),
        arguments | {"PLACES": _places_and_channels(tile, problem)[0]},
    )


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    tile, layout, workgroups, arguments = _plan(geometry, for_weights=False)
    k_tiles, padded_m = ceil_div(geometry.channels, tile.k), workgroups * tile.m
    filters = allocate((geometry.groups, k_tiles, padded_m * geometry.taps * tile.k), weight.dtype)
    arguments |= (sizes := {"k_tiles": k_tiles, "padded_m": padded_m, "TILE_K": tile.k})
    if geometry.channels_last:
        out = by_pixel(out, geometry.groups)
        output, weight = "vectors", filters_for(out, weight)
    else:
        out = by_filter(out, geometry.is_even)
        output, weight = "blocks" if geometry.is_even else "pixels", channels_inside(weight)
    launch(
        "conv/halo_filters",
        f"{name}_filters",
        (ceil_div(k_tiles * filters.shape[2], 256), geometry.groups),
        w=weight,
        a=filters,
        batches=geometry.groups,
        M=geometry.filters,
        channels=geometry.channels,
        TAPS=geometry.taps,
        THREADS=64,
        **sizes,
    )
    idle = runtime.current().info.cores // (workgroups * layout.tiles * geometry.groups)
    split_k, tiles_per_split = split_evenly(k_tiles, min(idle, k_tiles // _FEWEST_K_TILES), 1, out)
    is_whole = geometry.channels_last and split_k == geometry.groups == 1
    arguments |= column_sums_offer(layout.tiles * is_whole, geometry.filters, tile.inner[0])
    with summed(name, split_k, out) as (terms,):
        launch(
            "conv/halo",
            name,
            (workgroups * layout.tiles, split_k, geometry.groups),
            geometry.flops,
            x=by_pixel(x, geometry.groups),
            X_LAST=is_channels_last(x),
            CHANNELS_LAST=geometry.channels_last,
            a=filters,
            split_k=split_k,
            tiles_per_split=tiles_per_split,
            **{output: terms},
            **arguments,
        )


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    tile, layout, workgroups, arguments = _plan(geometry, for_weights=True)
    wanted = max(
        tile.option("PER_CORE", 1) * runtime.current().info.cores // (workgroups * geometry.groups),
        ceil_div(layout.tiles, MOST_K_IN_PARTS // tile.k if geometry.in_parts else _MOST_TILES_PER_SPLIT),
    )
    (split_k, tiles_per_split), (shared, each) = split_evenly(layout.tiles, wanted, 1, out), _tile_taps(geometry, tile)
    with summed(name, split_k, channels_inside(out), bias_out) as (terms, biases):
        launch(
            "conv/halo_weights",
            name,
            (workgroups, split_k, geometry.groups),
            geometry.flops,
            x=by_pixel(x, geometry.groups),
            g=by_pixel(g, geometry.groups),
            X_LAST=is_channels_last(x),
            G_LAST=is_channels_last(g),
            c=terms,
            row_sums=biases,
            split_k=split_k,
            tiles_per_split=tiles_per_split,
            tile_count=layout.tiles,
            TILE_TAPS=shared,
            **arguments | {"SUBGROUP_TAPS": each},
        )
