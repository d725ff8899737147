"""Thin convolutions, straight from the formula: a network's first layer, or a depthwise one."""

from __future__ import annotations

from typing import Any

from gpulab.arithmetic import ceil_div, power_of_two_above
from gpulab.ops.conv.geometry import Geometry, by_filter, split_evenly, summed
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import launch
from gpulab.tensors.tensor import Tensor

_FEW_LINES, _MOST_LINES = 32, 1024
_FEW_FILTERS, _FEW_FLOAT32_FILTERS = 4, 12
_SHARED_FLOATS = 4096  # the least that Vulkan promises
_MOST_TURNS = 256  # of one thread: it bounds rounding error, and old lavapipe ends loops after 65,535


def is_thin(filters: int, lines: int) -> bool:
    """Whether one group's weights would leave any tile mostly empty."""
    return lines <= _FEW_LINES or (filters <= _FEW_FILTERS and lines <= _MOST_LINES)


def suits(geometry: Geometry, for_weights: bool) -> bool:
    narrow = geometry.half is None and geometry.filters <= _FEW_FLOAT32_FILTERS and geometry.lines <= _MOST_LINES
    enough_threads = geometry.groups * geometry.pixels >= 1024 * runtime.current().info.cores
    return is_thin(geometry.filters, geometry.lines) or (narrow and enough_threads and not for_weights)


def _arguments(geometry: Geometry, x: Tensor, by_pixel: Tensor) -> dict[str, Any]:
    blocks = geometry.is_even
    return geometry.patches(blocks) | {"x": x, "blocks" if blocks else "pixels": by_filter(by_pixel, blocks)}


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    info, filters, lines = runtime.current().info, geometry.filters, geometry.lines
    # Few lines stay in registers while a thread goes through its filters. Many are loaded again in every turn.
    each = 1 if lines <= _FEW_LINES and not info.is_software else min(filters, _FEW_FILTERS)
    quads, rounds = ceil_div(geometry.pixels, 4), ceil_div(filters, each)
    turns = min(16, _SHARED_FLOATS // (each * lines), geometry.groups * quads * rounds // (256 * info.cores))
    shares = ceil_div(rounds, max(turns, 1))
    launch(
        "conv/direct",
        name,
        (ceil_div(quads, 128), shares, geometry.groups),
        geometry.flops,
        a=weight,
        THREADS=128,
        columns=geometry.pixels,
        FILTERS=each,
        TURNS=ceil_div(rounds, shares),
        LINES=lines,
        **_arguments(geometry, x, out),
    )


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    info, groups, columns, depth = runtime.current().info, geometry.groups, geometry.lines, geometry.pixels
    filters = min(geometry.filters, 2 if info.is_software else 4)
    # A part is a whole window, a row of one, or else an equal share of up to nine lines.
    lines = next(
        (n for n in (geometry.spots, geometry.axes[1].kernel) if 2 < n <= 9), ceil_div(columns, ceil_div(columns, 9))
    )
    parts, quads = ceil_div(geometry.filters, filters) * ceil_div(columns, lines), ceil_div(depth, 4)
    # The threads that share a part's pixels. Each should have eight turns, unless the device is left idle or is full.
    for_each_core = info.cores / (parts * groups)
    sharers = min(max(quads // 8, int(256 * for_each_core)), int(1024 * for_each_core), quads // 2)
    sharers = max(sharers, ceil_div(quads, _MOST_TURNS))
    most = 16 if info.is_software else 128 if info.shared_bytes >= 32768 else 64
    threads = min(max(power_of_two_above(sharers), 32), most)
    splits, span = split_evenly(depth, ceil_div(sharers, threads), 4 * threads, out)
    with summed(name, splits, out, bias_out) as (weights, biases):
        launch(
            "conv/direct_weights",
            name,
            (parts, splits, groups),
            geometry.flops,
            c=weights,
            row_sums=biases,
            columns=columns,
            depth=depth,
            splits=splits,
            span=span,
            THREADS=threads,
            FILTERS=filters,
            LINES=lines,
            **_arguments(geometry, x, g),
        )
