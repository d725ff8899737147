"""Maximum and average pooling: the functions, and where their windows lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpulab.ops.creation import as_tensor
from gpulab.ops.pool.sliding import Pooling, longest_window, pooled
from gpulab.ops.windows import (
    Axis,
    Sizes,
    as_images,
    like_input,
    per_axis,
)
from gpulab.tensors.tensor import Tensor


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


def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool2d` for [batch, channels, depth, height, width]."""
    return _max_pool("max_pool3d", 3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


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


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool2d` for [batch, channels, depth, height, width]."""
    return _avg_pool(
        "avg_pool3d", 3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def adaptive_avg_pool1d(input: Tensor, output_size: Sizes) -> Tensor:
    """The means of `output_size` windows that share out the length of [batch, channels, length]."""
    return _adaptive_avg_pool("adaptive_avg_pool1d", 1, as_tensor(input), output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of a grid of `output_size` windows that share out each image. A size of None keeps the input's."""
    return _adaptive_avg_pool("adaptive_avg_pool2d", 2, as_tensor(input), output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """`adaptive_avg_pool2d` for [batch, channels, depth, height, width]."""
    return _adaptive_avg_pool("adaptive_avg_pool3d", 3, as_tensor(input), output_size)


def adaptive_max_pool1d(input: Tensor, output_size: Sizes, return_indices: bool = False) -> Any:
    """The largest elements of `output_size` windows that share out the length of [batch, channels, length]."""
    return _adaptive_max_pool("adaptive_max_pool1d", 1, as_tensor(input), output_size, return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
    """The largest elements of a grid of `output_size` windows that share out each image. None keeps a size."""
    return _adaptive_max_pool("adaptive_max_pool2d", 2, as_tensor(input), output_size, return_indices)


def adaptive_max_pool3d(input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False) -> Any:
    """`adaptive_max_pool2d` for [batch, channels, depth, height, width]."""
    return _adaptive_max_pool("adaptive_max_pool3d", 3, as_tensor(input), output_size, return_indices)


def _windows(
    op: str, rank: int, x: Tensor, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
) -> Pooling:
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
    return Pooling([Axis()] * (2 - rank) + axes, [1] * (2 - rank) + out_size)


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
    return _maxima(op, rank, x, images, pooling, return_indices)


def _maxima(op: str, rank: int, x: Tensor, images: Tensor, pooling: Pooling, return_indices: bool) -> Any:
    out, indices = pooled(op, images, pooling._replace(maximum=True), return_indices)
    return (
        like_input(out, x, rank) if indices is None else (like_input(out, x, rank), like_input(indices, x, rank).long())
    )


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
    out, _ = pooled(op, images, pooling._replace(count_padding=bool(count_padding), divisor=divisor))
    return like_input(out, x, rank)


def _adaptive_windows(op: str, rank: int, images: Tensor, wanted: Any) -> Pooling:
    if isinstance(wanted, (tuple, list)) and len(wanted) == rank:
        wanted = [size if each is None else each for size, each in zip(images.shape[-rank:], wanted, strict=True)]
    out_size = (1,) * (2 - rank) + per_axis(op, "output_size", wanted, rank, 1)
    axes = [Axis(longest_window(size, count)) for size, count in zip(images.shape[2:], out_size, strict=True)]
    return Pooling(axes, out_size, adaptive=True)


def _adaptive_avg_pool(op: str, rank: int, x: Tensor, wanted: Any) -> Tensor:
    pooling = _adaptive_windows(op, rank, images := as_images(op, x, rank), wanted)
    if math.prod(pooling.out_size) == 1:
        return x.mean(tuple(range(-rank, 0)), keepdim=True)
    return like_input(pooled(op, images, pooling)[0], x, rank)


def _adaptive_max_pool(op: str, rank: int, x: Tensor, wanted: Any, return_indices: bool) -> Any:
    pooling = _adaptive_windows(op, rank, images := as_images(op, x, rank), wanted)
    return _maxima(op, rank, x, images, pooling, return_indices)
