"""Maximum and average pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.graph import needs_gradient, record, record_linear
from gpulab.ops.creation import as_tensor
from gpulab.ops.pool.blocks import average_blocks, max_blocks
from gpulab.ops.windows import (
    Axis,
    Sizes,
    allocate_images,
    as_images,
    axis_defines,
    bindable_parts,
    is_channels_last,
    like_input,
    per_axis,
)
from gpulab.runtime import device as runtime
from gpulab.tensors.launch import launch, team_launch
from gpulab.tensors.tensor import Shape, Tensor, permuted

_LARGE_WINDOW = 64  # elements, from which several threads share a window


class _Pooling(NamedTuple):
    """Adaptive windows differ in size, and their `kernel` is the largest."""

    axes: Sequence[Axis]
    out_size: Sequence[int]
    maximum: bool = False
    adaptive: bool = False
    count_padding: bool = False
    divisor: int = 0


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window of [batch, channels, length], or NaN if it holds one.

    The stride is the kernel's size unless given. `return_indices` also gives each maximum's position.
    """
    return _max_pool("max_pool1d", 1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window of [batch, channels, height, width], or NaN if it holds one.

    The stride is the kernel's size unless given. `return_indices` also gives each maximum's `y * width + x`.
    """
    return _max_pool("max_pool2d", 2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of [batch, channels, length]. The stride is the kernel's size unless given."""
    return _avg_pool("avg_pool1d", 1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of [batch, channels, height, width]. The stride is the kernel's size unless given."""
    return _avg_pool(
        "avg_pool2d", 2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def adaptive_avg_pool1d(input: Tensor, output_size: Sizes) -> Tensor:
    """The means of `output_size` windows that share out the length of [batch, channels, length]."""
    return _adaptive_avg_pool("adaptive_avg_pool1d", 1, as_tensor(input), output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of a grid of `output_size` windows that share out each image. A size of None keeps the input's."""
    return _adaptive_avg_pool("adaptive_avg_pool2d", 2, as_tensor(input), output_size)


def adaptive_max_pool1d(input: Tensor, output_size: Sizes, return_indices: bool = False) -> Any:
    """The largest elements of `output_size` windows that share out the length of [batch, channels, length]."""
    return _adaptive_max_pool("adaptive_max_pool1d", 1, as_tensor(input), output_size, return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
    """The largest elements of a grid of `output_size` windows that share out each image. None keeps a size."""
    return _adaptive_max_pool("adaptive_max_pool2d", 2, as_tensor(input), output_size, return_indices)


def _windows(
    op: str, rank: int, x: Tensor, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
) -> _Pooling:
    kernels = per_axis(op, "kernel_size", kernel, rank, 1)
    strides = kernels if stride in (None, (), []) else per_axis(op, "stride", stride, rank, 1)
    starts = [-each for each in per_axis(op, "padding", padding, rank, 0)]
    axes = [
        Axis(*each) for each in zip(kernels, strides, per_axis(op, "dilation", dilation, rank, 1), starts, strict=True)
    ]
    out_size = []
    for size, axis in zip(x.shape[-rank:], axes, strict=True):
        if -axis.start > axis.kernel // 2:
            raise ValueError(f"{op}: padding {padding} must be at most half of kernel_size {kernel}")
        count = (size - 2 * axis.start - axis.reach + bool(ceil) * (axis.stride - 1)) // axis.stride + 1
        count -= bool(ceil) and axis.start + (count - 1) * axis.stride >= size  # no window starts past the input
        if count < 1:
            raise ValueError(f"{op}: a window that spans {axis.reach} does not fit an input of shape {x.shape}")
        out_size.append(count)
    return _Pooling([Axis()] * (2 - rank) + axes, [1] * (2 - rank) + out_size)


def _max_pool(
    op: str,
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil: bool,
    return_indices: bool,
) -> Any:
    images = as_images(op, x := as_tensor(x), rank)
    pooling = _windows(op, rank, x, kernel, stride, padding, dilation, ceil)
    return _maxima(op, rank, x, images, pooling._replace(maximum=True), return_indices)


def _maxima(op: str, rank: int, x: Tensor, images: Tensor, pooling: _Pooling, return_indices: bool) -> Any:
    wanted = return_indices or (needs_gradient(x) and not _is_in_blocks(images, pooling))
    shape = (*images.shape[:2], *pooling.out_size)
    indices = allocate_images(shape, dtypes.int32, is_channels_last(images)) if wanted else None
    out = like_input(_pool(op, images, pooling, indices), x, rank)
    return (out, like_input(indices, x, rank).long()) if return_indices and indices is not None else out


def _avg_pool(
    op: str,
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    images = as_images(op, x := as_tensor(x), rank)
    divisor = 0 if divisor is None else per_axis(op, "divisor_override", divisor, 1, 1)[0]
    pooling = _windows(op, rank, x, kernel, stride, padding, 1, ceil)
    return like_input(_pool(op, images, pooling._replace(count_padding=bool(count_padding), divisor=divisor)), x, rank)


def _adaptive_windows(op: str, rank: int, images: Tensor, wanted: Any) -> _Pooling:
    if isinstance(wanted, (tuple, list)) and len(wanted) == rank:
        wanted = [size if each is None else each for size, each in zip(images.shape[-rank:], wanted, strict=True)]
    out_size = (1,) * (2 - rank) + per_axis(op, "output_size", wanted, rank, 1)
    axes = [Axis(_longest_window(size, count)) for size, count in zip(images.shape[2:], out_size, strict=True)]
    return _Pooling(axes, out_size, adaptive=True)


def _adaptive_avg_pool(op: str, rank: int, x: Tensor, wanted: Any) -> Tensor:
    pooling = _adaptive_windows(op, rank, images := as_images(op, x, rank), wanted)
    if pooling.out_size == (1, 1):
        return x.mean(tuple(range(-rank, 0)), keepdim=True)
    return like_input(_pool(op, images, pooling), x, rank)


def _adaptive_max_pool(op: str, rank: int, x: Tensor, wanted: Any, return_indices: bool) -> Any:
    pooling = _adaptive_windows(op, rank, images := as_images(op, x, rank), wanted)
    return _maxima(op, rank, x, images, pooling._replace(maximum=True), return_indices)


def _longest_window(size: int, count: int) -> int:
    """The most elements that one of `count` equal parts of an axis touches."""
    return (size + count - math.gcd(size, count) - 1) // count + 1


def _arguments(pooling: _Pooling, shape: Shape, channels_last: bool, **operands: Tensor | None) -> dict[str, Any]:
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


def _is_in_blocks(x: Tensor, pooling: _Pooling) -> bool:
    halves = x.shape[2:] == tuple(2 * size for size in pooling.out_size)
    return halves and all(axis == Axis(2, 2) for axis in pooling.axes) and not pooling.divisor


def _pool(op: str, x: Tensor, pooling: _Pooling, indices: Tensor | None = None) -> Tensor:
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
            _longest_window(n, size) if pooling.adaptive else ceil_div(a.reach, a.stride) for a, size, n in sides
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
