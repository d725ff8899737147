"""Reading images at any positions, as spatial transformers and optical flow do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpulab import dtypes, graph
from gpulab.errors import NeedsFloatsError
from gpulab.ops.creation import arange, as_shape, as_tensor
from gpulab.ops.elementwise.operators import where
from gpulab.ops.images.blending import blend
from gpulab.tensors.tensor import Tensor

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """[batch, channels, height, width] at the positions (x, y) in a grid of [batch, new height, new width, 2].

    The image spans -1 to 1: between the centres of its corner pixels with `align_corners`, and else between its
    edges. `mode` is "bilinear", "nearest" or "bicubic". Outside lie "zeros", the "border" or a "reflection". Volumes
    have one more axis, and positions (x, y, z).
    """
    x, grid = as_tensor(input), as_tensor(grid)
    _check(x, grid, mode, padding_mode)
    (batch, channels, *sizes), count, pixels = x.shape, math.prod(grid.shape[1:-1]), math.prod(x.shape[2:])
    places = grid.float().reshape(batch, count, len(sizes)).transpose(1, 2).unbind(1)[::-1]
    sources: Any = 0
    is_inside: Any = True
    weights: Any = 1.0
    for axis, (place, size) in enumerate(zip(places, sizes, strict=True)):
        # Each axis of the image gets an axis of taps, and broadcasting combines them.
        place = place.reshape(batch, *[1] * len(sizes), count)
        pixel, weight = _taps(place, axis + 1, size, mode, padding_mode, bool(align_corners))
        inside = (pixel >= 0) & (pixel < size)
        sources = sources * size + where(inside, pixel, 0.0).to(dtypes.int32)
        is_inside, weights = inside & is_inside, weights * weight
    sources, weights = (each.contiguous().flatten(1, -2) for each in (where(is_inside, sources, pixels), weights))
    out = blend("grid_sample", x.flatten(2).transpose(1, 2), sources, weights)
    return out.transpose(1, 2).reshape(batch, channels, *grid.shape[1:-1])


def _check(x: Tensor, grid: Tensor, mode: str, padding_mode: str) -> None:
    for name, value, known in (("mode", mode, _MODES), ("padding_mode", padding_mode, _PADDINGS)):
        if value not in known:
            raise ValueError(f"grid_sample: {name} must be one of {', '.join(known)}; got {value!r}")
    if x.ndim not in (4, 5) or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), x.ndim - 2):
        raise ValueError(
            "grid_sample: needs [batch, channels, height, width] and a grid of [batch, new height, new width, 2], "
            f"or volumes and a grid that ends in 3; got {x.shape} and {grid.shape}"
        )
    if 0 in x.shape[2:]:
        raise ValueError(f"grid_sample: an input of shape {x.shape} has no pixels")
    if not x.dtype.is_floating_point:
        raise NeedsFloatsError("grid_sample", x.dtype)


def _taps(
    place: Tensor, axis: int, size: int, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """The pixels around each place, and their weights, spread out along `axis`."""
    position = (place + 1) * ((size - 1) / 2) if align_corners else ((place + 1) * size - 1) / 2
    if mode != "bicubic":  # which pads each tap by itself
        position = _brought_inside(position, size, padding_mode, align_corners)
    if mode == "nearest":
        return position.detach().round(), position * 0 + 1
    steps = (arange(2.0) if mode == "bilinear" else arange(-1.0, 3.0)).reshape(-1, *[1] * (place.ndim - 1 - axis))
    first = position.detach().floor()
    d = (position - first - steps) * where(steps > 0, -1.0, 1.0)  # the distance, with a slope even where it is zero
    if mode == "bilinear":
        return first + steps, 1 - d
    # Keys' cubic convolution with a = -0.75.
    weights = where((steps - 0.5).abs() < 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4))
    return _brought_inside(first + steps, size, padding_mode, align_corners), weights


def _brought_inside(position: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "zeros":
        return position
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding_mode == "reflection" and span:
        position = span - ((position - low) % (2 * span) - span).abs() + low
    return where(position <= 0, 0.0, where(position >= size - 1, size - 1.0, position))  # flat at the border itself


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` makes images of `size` by the affine maps in theta, [batch, 2, 3].

    For volumes, theta is [batch, 3, 4].
    """
    theta, shape = as_tensor(theta), as_shape("affine_grid", (size,))
    rank = len(shape) - 2
    if rank not in (2, 3) or theta.shape != (shape[0], rank, rank + 1):
        raise ValueError(
            f"affine_grid: needs theta of [batch, 2, 3] or [batch, 3, 4] for size {shape}, got {theta.shape}"
        )
    *columns, grid = theta.reshape(shape[0], *[1] * rank, rank, rank + 1).unbind(-1)
    for axis, (column, length) in enumerate(zip(columns, shape[::-1], strict=False)):
        places = (2 * arange(length) + 1 - length) / max(length - bool(align_corners), 1)
        grid = grid + column * places.reshape(length, *[1] * (axis + 1))
    return grid if graph.mode.autocast or not theta.is_floating_point() else grid.to(theta.dtype)
