"""Convolutions of stride 1 on matrix units, from a tile of the input that every spot of the kernel shares."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.ops.conv.geometry import Geometry, by_filter, channels_inside, split_evenly, summed
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan import DeviceInfo
from gpulab.tensors.launch import launch
from gpulab.tensors.tensor import Tensor, allocate

_PARTIAL_SUMS = 512  # what storing and adding a split's sums costs, counted in places
_FEWEST_STEPS = 3  # of a split, to be worth the dispatch that adds the splits
_LONGEST_SPAN = 256  # tiles: it bounds rounding error, and old lavapipe ends loops after 65,535 turns


class Tile(NamedTuple):
    """A workgroup's places, filters and channels, and a subgroup's share.

    A subgroup takes `each_n` of the places, or for the weight's gradient, of the channels.
    """

    places: int
    filters: int
    channels: int
    each_m: int
    each_n: int
    each_spots: int = 9


class Layout(NamedTuple):
    """How tiles cover the stack of images, as `conv/halo.glsl` explains. `staged` counts places with their halo."""

    period: int
    tile_h: int
    tile_w: int
    pitch: int
    staged: int
    tiles: int


# With each tile, its speed relative to the others.
TILES = {
    Tile(256, 64, 32, 32, 32): 1.1,
    Tile(256, 64, 16, 32, 32): 1.0,
    Tile(256, 32, 32, 32, 32): 0.8,
    Tile(128, 64, 16, 32, 32): 0.7,
    Tile(128, 32, 16, 16, 32): 0.5,
}
WEIGHT_TILES = {
    Tile(128, 64, 64, 32, 32, 3): 1.0,
    Tile(128, 64, 32, 16, 16, 3): 0.75,
    Tile(128, 32, 32, 16, 16, 3): 0.6,
    Tile(128, 32, 16, 16, 16, 3): 0.4,
}
SOFTWARE_TILES = {Tile(64, 16, 8, 8, 8): 1.0}
SOFTWARE_WEIGHT_TILES = {Tile(64, 16, 8, 8, 8, 1): 1.0}


@functools.lru_cache(maxsize=1024)
def _layout(geometry: Geometry, places: int, blocks: bool) -> Layout | None:
    """The shape of tile that covers the output in the fewest tiles."""
    (out_height, out_width), side, top = geometry.out_size, 1 + blocks, geometry.window_corner()["top"]
    below, beside = ((axis.kernel - 1) * abs(axis.dilation) for axis in geometry.axes)
    # One image's padding below can be the next one's above.
    period = min(out_height + below, max(out_height, geometry.size[0] - top, out_height + below + top))
    period, layouts = -(-period // side) * side, []
    for tile_w in range(side, min(out_width, places // side - beside) + 1, side):
        pitch = tile_w + beside
        tile_h = places // pitch // side * side
        count = -(-geometry.images * period // tile_h) * -(-out_width // tile_w)
        staged = -(-(places + below * pitch + beside) // 8) * 8
        if staged <= 2 * places:
            layouts.append(Layout(period, tile_h, tile_w, pitch, staged, count))
    return min(layouts, key=lambda layout: layout.tiles * (3 * places + layout.staged), default=None)


def _spots(geometry: Geometry, tile: Tile) -> tuple[int, int]:
    """The spots of a workgroup and of a subgroup, for the weight's gradient."""
    shared = -(-geometry.spots // -(-geometry.spots // 9))
    each = min(shared, tile.each_spots)
    return -(-shared // each) * each, each


def _needs(geometry: Geometry, tile: Tile, layout: Layout, for_weights: bool) -> tuple[int, int, int]:
    """The subgroups and bytes of shared memory of a workgroup, and the workgroups that share a tile of the input."""
    subgroups, workgroups = tile.filters // tile.each_m, -(-geometry.filters // tile.filters)
    packs = layout.staged * (tile.channels // 8 | 1)
    if for_weights:
        shared, each = _spots(geometry, tile)
        workgroups *= -(-geometry.channels // tile.channels) * -(-geometry.spots // shared)
        packs += tile.places * (tile.filters // 8 | 1)
        return subgroups * (tile.channels // tile.each_n) * (shared // each), 16 * packs, workgroups
    packs += tile.filters * (geometry.spots * tile.channels // 8 | 1)
    sums = 16 * subgroups * (tile.places // 4 + 2)
    return subgroups * (tile.places // tile.each_n), 16 * max(packs, sums), workgroups


@functools.lru_cache(maxsize=1024)
def choose(geometry: Geometry, for_weights: bool, info: DeviceInfo) -> tuple[Tile, Layout] | None:
    """The tile that should be fastest, of those that the device can run and that are not mostly halo."""
    tiles = ((TILES, WEIGHT_TILES), (SOFTWARE_TILES, SOFTWARE_WEIGHT_TILES))[info.is_software][for_weights]
    costs = {}
    for tile, speed in tiles.items():
        if layout := _layout(geometry, tile.places, geometry.is_even and not for_weights):
            subgroups, shared_bytes, workgroups = _needs(geometry, tile, layout, for_weights)
            if subgroups * info.subgroup_size <= info.threads and shared_bytes <= info.shared_bytes:
                waves = -(-geometry.groups * workgroups * layout.tiles // info.cores)
                channels = tile.channels if for_weights else -(-geometry.channels // tile.channels) * tile.channels
                places = waves * tile.places + for_weights * _PARTIAL_SUMS
                costs[tile, layout] = places * tile.filters * channels / speed
    return min(costs, key=costs.__getitem__, default=None)


def suits(geometry: Geometry, for_weights: bool) -> bool:
    slides = geometry.spots > 1 and all(axis.stride == 1 for axis in geometry.axes)
    return slides and geometry.half is not None and choose(geometry, for_weights, runtime.current().info) is not None


def _plan(geometry: Geometry, for_weights: bool) -> tuple[Tile, Layout, int, dict[str, Any]]:
    """With the choice come the workgroups that share a tile, and the arguments that both shaders take."""
    info, half = runtime.current().info, geometry.half
    choice = choose(geometry, for_weights, info)
    assert choice is not None and half is not None
    (tile, layout), (subgroups, _, workgroups) = choice, _needs(geometry, *choice, for_weights)
    arguments = geometry.sizes() | geometry.window_corner() | {
        "period": layout.period, "tile_h": layout.tile_h, "tile_w": layout.tile_w, "pitch": layout.pitch,
        "THREADS": subgroups * info.subgroup_size, "PLACES": tile.places, "STAGED": layout.staged,
        "TILE_M": tile.filters, "EACH_M": tile.each_m, "EACH_N": tile.each_n,
        "HALF": half.name, "IS_BFLOAT16": half is dtypes.bfloat16,
    }  # fmt: skip
    arguments |= dict(zip(("MMA_M", "MMA_N", "MMA_K"), info.matrix_shape(half.name) or (), strict=True))
    return tile, layout, workgroups, arguments


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    tile, layout, workgroups, arguments = _plan(geometry, for_weights=False)
    steps, rows = -(-geometry.channels // tile.channels), workgroups * tile.filters
    filters = allocate((geometry.groups, steps, rows * geometry.spots * tile.channels), weight.dtype)
    arguments |= (sizes := {"steps": steps, "padded_rows": rows, "TILE_K": tile.channels})
    launch(
        "conv/halo_filters", f"{name}_filters", (-(-steps * filters.shape[2] // 256), geometry.groups),
        w=channels_inside(weight), a=filters, batches=geometry.groups, rows=geometry.filters,
        channels=geometry.channels, SPOTS=geometry.spots, THREADS=64, **sizes,
    )  # fmt: skip
    idle = runtime.current().info.cores // (workgroups * layout.tiles * geometry.groups)
    splits, span = split_evenly(steps, min(idle, steps // _FEWEST_STEPS), 1, out)
    with summed(name, splits, by_filter(out, geometry.is_even)) as (terms,):
        launch(
            "conv/halo", name, (workgroups * layout.tiles, splits, geometry.groups), geometry.flops, x=x, a=filters,
            splits=splits, span=span, **{"blocks" if geometry.is_even else "pixels": terms}, **arguments,
        )  # fmt: skip


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    tile, layout, workgroups, arguments = _plan(geometry, for_weights=True)
    wanted = max(
        runtime.current().info.cores // (workgroups * geometry.groups),
        -(-layout.tiles // _LONGEST_SPAN),
    )
    (splits, span), (shared, each) = split_evenly(layout.tiles, wanted, 1, out), _spots(geometry, tile)
    with summed(name, splits, channels_inside(out), bias_out) as (terms, biases):
        launch(
            "conv/halo_weights", name, (workgroups, splits, geometry.groups), geometry.flops, x=x, g=g, c=terms,
            row_sums=biases, splits=splits, span=span, tile_count=layout.tiles,
            TILE_N=tile.channels, TILE_SPOTS=shared, EACH_SPOTS=each, **arguments,
        )  # fmt: skip
