"""Runs a pooling's windows over images, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.graph import needs_gradient, record, record_linear
from gpulab.ops.pool.blocks import average_blocks, max_blocks
from gpulab.ops.windows import (
    Axis,
    allocate_images,
    axis_defines,
    bindable_parts,
    is_channels_last,
)
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import launch, team_launch
from gpulab.tensors.tensor import Shape, Tensor, permuted

_LARGE_WINDOW = 64  # elements, from which several threads share a window


class Pooling(NamedTuple):
    """Adaptive windows differ in size, and their `kernel` is the largest."""

    axes: Sequence[Axis]
    out_size: Sequence[int]
    maximum: bool = False
    adaptive: bool = False
    count_padding: bool = False
    divisor: int = 0


def pooled(op: str, x: Tensor, pooling: Pooling, with_indices: bool = False) -> tuple[Tensor, Tensor | None]:
    """A batch of images or volumes pooled, and if they are asked for, the positions of the maxima."""
    if x.ndim == 5:
        return _pooled_volumes(op, x, pooling, with_indices)
    wanted = with_indices or (pooling.maximum and needs_gradient(x) and not _is_in_blocks(x, pooling))
    indices = allocate_images((*x.shape[:2], *pooling.out_size), dtypes.int32, is_channels_last(x)) if wanted else None
    return _pool(op, x, pooling, indices), indices if with_indices else None


def _pooled_volumes(op: str, x: Tensor, pooling: Pooling, with_indices: bool) -> tuple[Tensor, Tensor | None]:
    """Each slice is pooled, and then the depth: a maximum and a mean both allow it."""
    (along, *axes), (depth, *size) = pooling.axes, pooling.out_size
    area, shape = math.prod(size), (*x.shape[:2], *pooling.out_size)
    slices, places = pooled(op, x.flatten(1, 2), pooling._replace(axes=axes, out_size=size), with_indices)
    deep = pooling._replace(axes=[along, Axis()], out_size=[depth, area], divisor=min(pooling.divisor, 1))
    out, winners = pooled(op, slices.reshape(*x.shape[:3], area), deep, with_indices)
    if places is None or winners is None:
        return out.reshape(shape), None
    within = places.reshape(*x.shape[:2], x.shape[2] * area).gather(2, winners.flatten(2))
    return out.reshape(shape), (winners.flatten(2) // area * math.prod(x.shape[3:]) + within).reshape(shape)


def longest_window(size: int, count: int) -> int:
    """The most elements that one of `count` equal parts of an axis touches."""
    return (size + count - math.gcd(size, count) - 1) // count + 1


def _arguments(pooling: Pooling, shape: Shape, channels_last: bool, **operands: Tensor | None) -> dict[str, Any]:
    if channels_last:
        operands = {key: None if x is None else permuted(x, (0, 2, 3, 1)) for key, x in operands.items()}
    return (
        operands
        | axis_defines(pooling.axes)
        | {
            "planes": shape[0] * (1 if channels_last else shape[1]),
            "CHANNELS": shape[1] if channels_last else 1,
            "height": shape[2],
            "width": shape[3],
            "out_height": pooling.out_size[0],
            "out_width": pooling.out_size[1],
            "MAXIMUM": pooling.maximum,
            "ADAPTIVE": pooling.adaptive,
            "COUNT_PADDING": pooling.count_padding,
            "DIVISOR": pooling.divisor,
        }
    )


def _is_in_blocks(x: Tensor, pooling: Pooling) -> bool:
    halves = x.shape[2:] == tuple(2 * size for size in pooling.out_size)
    return halves and all(axis == Axis(2, 2) for axis in pooling.axes) and not pooling.divisor


def _pool(op: str, x: Tensor, pooling: Pooling, indices: Tensor | None = None) -> Tensor:
    info, shape, dtype, last = runtime.current().info, x.shape, x.dtype, is_channels_last(x)
    if _is_in_blocks(x, pooling):
        return max_blocks(op, x, indices) if pooling.maximum else average_blocks(op, x)
    out = allocate_images((*shape[:2], *pooling.out_size), dtype, last)
    taps = math.prod(axis.kernel for axis in pooling.axes)
    sides = list(zip(pooling.axes, shape[2:], pooling.out_size, strict=True))
    all_inside = all(a.start == 0 and (count - 1) * a.stride + a.reach <= size for a, size, count in sides)
    threads = min(256, info.threads)
    for images, results, winners in bindable_parts(x, out, indices):
        count, defines = results.numel(), {"THREADS": threads, "TEAM": 1}
        if taps >= _LARGE_WINDOW:
            defines = team_launch(count, taps)[1]
        repeats = 2 if taps <= 9 and count >= info.cores * 2048 and not info.is_software else 1
        launch(
            "pool/forward",
            op,
            (ceil_div(count * defines["TEAM"], defines["THREADS"] * repeats),),
            count * taps,
            REPEATS=repeats,
            **defines,
            **_arguments(pooling, images.shape, last, x=images, y=results, indices=winners),
            ALL_INSIDE=all_inside and not pooling.adaptive and defines["TEAM"] == 1,
        )

    def spread(g: Tensor, indices: Tensor | None) -> Tensor:
        dx = allocate_images(shape, dtype, last)
        down, across = (
            longest_window(n, size) if pooling.adaptive else ceil_div(a.reach, a.stride) for a, size, n in sides
        )
        for gradients, winners, results in bindable_parts(g, indices, dx):
            launch(
                "pool/backward",
                f"{op}_grad",
                (ceil_div(results.numel(), 4 * threads),),
                results.numel() * down * across,
                THREADS=threads,
                COVER_H=down,
                COVER_W=across,
                RUN=math.gcd(shape[1 if last else 3], 4),
                **_arguments(pooling, results.shape, last, g=gradients, indices=winners, dx=results),
            )
        return dx

    def backward(g: Tensor, indices: Tensor | None) -> tuple[Tensor]:
        def pool_alike(x: Tensor) -> Tensor:
            if indices is None:
                return _pool(op, x, pooling)
            return x.flatten(2).gather(2, indices.flatten(2)).reshape(indices.shape)

        return (record_linear(f"{op}_grad", g, lambda g: spread(g, indices), pool_alike),)

    return record(op, out, (x,), backward, (indices,), differentiable=True)
