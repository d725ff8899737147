"""Convolutions with one filter for each channel, on images whose channels are neighbours in memory."""

from __future__ import annotations

import math
from typing import Any

from gpulab.arithmetic import ceil_div
from gpulab.ops.columns import column_launch, column_sums_offer
from gpulab.ops.conv.geometry import Geometry, channels_inside, summed
from gpulab.ops.windows import axis_defines
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import launch
from gpulab.tensors.tensor import Tensor, permuted

_MOST_TAPS = 9  # whose sums one thread keeps
_RUN = 4  # pixels of one thread
_THREADS, _WAVES = 256, 4


def suits(geometry: Geometry, for_weights: bool) -> bool:
    return geometry.channels_last and geometry.is_depthwise


def _arguments(geometry: Geometry, x: Tensor) -> tuple[int, dict[str, Any]]:
    """The number of runs, and what `conv/depthwise.glsl` takes."""
    (height, width), (out_height, out_width), (down, across) = geometry.size, geometry.out_size, geometry.axes
    info = runtime.current().info
    run = math.lcm(1 if info.is_software else min(out_width, _RUN // (1 + info.has_few_registers)), across.upsampling)
    arguments: dict[str, Any] = axis_defines(geometry.axes)
    arguments |= {"TOP": arguments.pop("top"), "LEFT": arguments.pop("left")}
    arguments |= {"UP_H": down.upsampling, "UP_W": across.upsampling, "RUN": run}
    arguments |= {"images": geometry.images, "channels": geometry.groups, "height": height, "width": width}
    arguments |= {"out_height": out_height, "out_width": out_width, "x": channels_inside(x)}
    return geometry.images * out_height * ceil_div(out_width, run), arguments


def _by_tap(weight: Tensor) -> Tensor:
    return permuted(weight, (1, 2, 3, 0))


def convolve(name: str, geometry: Geometry, x: Tensor, weight: Tensor, out: Tensor) -> None:
    runs, arguments = _arguments(geometry, x)
    grid, layout = column_launch(runs, geometry.groups, most_threads=_THREADS, waves=_WAVES, most_ahead=1)
    arguments |= layout | column_sums_offer(layout["parts"], geometry.groups, 4 * layout["THREADS_X"])
    launch("conv/depthwise", name, grid, geometry.flops, weight=_by_tap(weight), y=channels_inside(out), **arguments)


def correlate(name: str, geometry: Geometry, x: Tensor, g: Tensor, out: Tensor, bias_out: Tensor | None) -> None:
    (runs, arguments), (down, across) = _arguments(geometry, x), (axis.kernel for axis in geometry.axes)
    tile_h, tile_w = (
        (down, across) if geometry.taps <= _MOST_TAPS else (1, ceil_div(across, ceil_div(across, _MOST_TAPS)))
    )
    tiles = down // tile_h * ceil_div(across, tile_w)
    grid, layout = column_launch(runs, geometry.groups, most_threads=256, alongside=tiles, waves=2)
    with summed(name, layout["parts"], _by_tap(out), bias_out) as (weights, biases):
        arguments |= layout | {"g": channels_inside(g), "weights": weights, "biases": biases}
        launch(
            "conv/depthwise_weights", name, (*grid, tiles), geometry.flops, TILE_H=tile_h, TILE_W=tile_w, **arguments
        )
