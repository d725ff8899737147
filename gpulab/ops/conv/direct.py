"""Thin convolutions, straight from the formula: a network's first layer, or a depthwise one."""

from __future__ import annotations

from gpulab.ops.conv.geometry import TUNE, Geometry, split_evenly, summed
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import launch, power_of_two_above
from gpulab.tensors.tensor import Tensor

_FEW_FILTERS, _FEW_LINES = 4, 32
_MOST_TURNS = 256  # of one thread: it bounds rounding error, and old lavapipe ends loops after 65,535


def is_thin(filters: int, lines: int) -> bool:
    """Whether one group's weights would leave a tile mostly empty."""
    return lines <= _FEW_LINES or (filters <= _FEW_FILTERS and lines <= 1024)


def suits(geometry: Geometry, for_weights: bool) -> bool:
    return is_thin(geometry.filters, geometry.lines)


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    info = runtime.current().info
    threads, each = (
        min(TUNE["dthreads"], info.threads),
        min(geometry.filters, TUNE["filters"] if geometry.lines <= _FEW_LINES else _FEW_FILTERS),
    )
    turns = min(-(-geometry.filters // each), TUNE["turns"], max(1, 2048 // (each * geometry.lines)))
    out, arguments = geometry.patches(out, blocks=True)
    grid = -(-geometry.pixels // (4 * threads)), -(-geometry.filters // (each * turns)), geometry.groups
    launch(
        "conv/direct", name, grid, geometry.flops, a=weight, columns=geometry.pixels, THREADS=threads, FILTERS=each,
        TURNS=turns, LINES=geometry.lines, **{"blocks" if arguments["BLOCKS"] else "pixels": out},
        **{"planes" if arguments["POINTWISE"] else "x": x}, **arguments,
    )  # fmt: skip


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    info, groups, columns, depth = runtime.current().info, geometry.groups, geometry.lines, geometry.pixels
    filters = min(geometry.filters, 2 if info.is_software else TUNE["wfilters"])
    lines = next((n for n in (geometry.spots, geometry.axes[1].kernel) if 2 < n <= 9), -(-columns // -(-columns // 9)))
    parts, quads = -(-geometry.filters // filters) * -(-columns // lines), -(-depth // 4)
    # The threads that share the pixels of one part: enough to fill the device, if each has a few turns to make.
    sharers = max(min(info.cores * TUNE["wthreads"] // (parts * groups), quads // 2), -(-quads // _MOST_TURNS), 1)
    most = 16 if info.is_software else TUNE["team"] if info.shared_bytes >= 32768 else 64
    threads = min(max(power_of_two_above(sharers), 32), most)
    splits, span = split_evenly(depth, -(-sharers // threads), 4 * threads, out)
    g, arguments = geometry.patches(g, blocks=True)
    with summed(name, splits, out, bias_out) as (weights, biases):
        launch(
            "conv/direct_weights", name, (parts, splits, groups), geometry.flops, c=weights, row_sums=biases,
            columns=columns, depth=depth, splits=splits, span=span, THREADS=threads, FILTERS=filters, LINES=lines,
            **{"blocks" if arguments["BLOCKS"] else "pixels": g}, **{"planes" if arguments["POINTWISE"] else "x": x},
            **arguments,
        )  # fmt: skip
