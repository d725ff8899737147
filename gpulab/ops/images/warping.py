"""Reading images at any positions, as spatial transformers and optical flow do."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from gpulab import dtypes
from gpulab.errors import NeedsFloatsError
from gpulab.ops.creation import arange, as_shape, as_tensor
from gpulab.ops.elementwise.operators import add, mul, where
from gpulab.ops.images.layout import is_channels_last
from gpulab.ops.indexing.lookup import take_rows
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
    (batch, channels, *sizes), count = x.shape, math.prod(grid.shape[1:-1])
    table = x.movedim(1, -1).reshape(batch, math.prod(sizes), channels).contiguous()  # a tap reads all its channels
    axes = [
        _taps(place, size, math.prod(sizes[axis + 1 :]), mode, padding_mode, bool(align_corners))
        for axis, (place, size) in enumerate(
            zip(grid.float().reshape(batch, count, len(sizes)).unbind(-1)[::-1], sizes, strict=True)
        )
    ]
    corners = [zip(*taps, strict=True) for taps in itertools.product(*axes)]
    terms = []
    for offsets, insides, weights in corners:
        values = take_rows("grid_sample", table, functools.reduce(add, offsets))
        if padding_mode == "zeros":
            values = where(functools.reduce(Tensor.logical_and, insides).unsqueeze(-1), values, 0.0)
        terms.append(values * functools.reduce(mul, weights).unsqueeze(-1))
    out = functools.reduce(add, terms).to(x.dtype).reshape(*grid.shape[:-1], channels).movedim(-1, 1)
    return out if is_channels_last(x) else out.contiguous()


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
    place: Tensor, size: int, stride: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For each tap along one axis: its offset in the image, whether that is inside, and its weight."""
    position = (place + 1) * ((size - 1) / 2) if align_corners else ((place + 1) * size - 1) / 2
    if mode != "bicubic":  # which pads each tap by itself
        position = _brought_inside(position, size, padding_mode, align_corners)
    first = (position.round() if mode == "nearest" else position.floor()).detach()
    t = position - first
    if mode == "bicubic":
        pixels = [_brought_inside(first + step, size, padding_mode, align_corners) for step in (-1, 0, 1, 2)]
        weights = [_outer_cubic(t + 1), _inner_cubic(t), _inner_cubic(1 - t), _outer_cubic(2 - t)]
    else:
        pixels, weights = ([first], [t * 0 + 1]) if mode == "nearest" else ([first, first + 1], [1 - t, t])
    insides = [(pixel >= 0) & (pixel < size) for pixel in pixels]
    offsets = [
        where(inside, pixel, 0.0).to(dtypes.int32) * stride for pixel, inside in zip(pixels, insides, strict=True)
    ]
    return list(zip(offsets, insides, weights, strict=True))


def _brought_inside(position: Tensor, size: int, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "zeros":
        return position
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding_mode == "reflection" and span:
        position = span - ((position - low) % (2 * span) - span).abs() + low
    return where(position <= 0, 0.0, where(position >= size - 1, size - 1.0, position))  # flat at the border itself


def _inner_cubic(d: Tensor) -> Tensor:
    """Keys' cubic convolution with a = -0.75, up to distance 1."""
    return (1.25 * d - 2.25) * d * d + 1


def _outer_cubic(d: Tensor) -> Tensor:
    return -0.75 * (((d - 5) * d + 8) * d - 4)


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
    return grid
