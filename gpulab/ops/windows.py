"""What convolution and pooling share: sliding windows over a batch of images."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpulab.arithmetic import ceil_div
from gpulab.dtypes import DType
from gpulab.errors import NeedsFloatsError
from gpulab.ops.creation import as_tensor
from gpulab.tensors.launch import fits_binding
from gpulab.tensors.tensor import Shape, Tensor, allocate, dense_strides, narrowed, strided

Sizes = int | Sequence[int]


class Axis(NamedTuple):
    """How windows slide along one axis: window i reads `start + i * stride + tap * dilation` for each tap."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    start: int = 0
    upsampling: int = 1  # positions count as if the input had so many, less one, zeros between its elements

    @property
    def reach(self) -> int:
        """From a window's first element to its last."""
        return (self.kernel - 1) * self.dilation + 1


def per_axis(op: str, name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    """An option given as one number, or as one for each of `rank` axes."""
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    if len(values) not in (1, rank) or not all(hasattr(each, "__index__") and each >= least for each in values):
        several = f", or {rank} of them" if rank > 1 else ""
        raise ValueError(f"{op}: {name} must be a whole number of at least {least}{several}; got {value!r}")
    return tuple(operator.index(each) for each in values) * (rank // len(values))


def check_rank(op: str, x: Tensor, rank: int) -> None:
    """That x is a batch of sequences, images or volumes, or one of them."""
    if x.ndim not in (rank + 1, rank + 2):
        axes = "channels, " + ("length", "height, width", "depth, height, width")[rank - 1]
        raise ValueError(f"{op}: needs an input of shape [batch, {axes}] or [{axes}], got {x.shape}")
    if not x.dtype.is_floating_point:
        raise NeedsFloatsError(op, x.dtype)
    if 0 in x.shape[-rank:]:
        raise ValueError(f"{op}: an input of shape {x.shape} has nothing to slide over")


def as_images(op: str, x: Tensor, rank: int) -> Tensor:
    """x as [images, channels, height, width]. A sequence is an image one row high, and the batch axis is optional."""
    check_rank(op, x := as_tensor(x), rank)
    shape = (1,) * (rank + 2 - x.ndim) + x.shape[:-rank] + (1,) * (2 - rank) + x.shape[-rank:]
    return x if shape == x.shape else x.reshape(shape)


def like_input(out: Tensor, x: Tensor, rank: int) -> Tensor:
    """Takes away the axes that `as_images` added to x."""
    shape = out.shape[rank + 2 - x.ndim : 2] + out.shape[-rank:]
    return out if shape == out.shape else out.reshape(shape)


def is_channels_last(images: Tensor) -> bool:
    """Whether the channels of [image, channel, ...] lie closer together than its pixels."""
    pixels = [stride for size, stride in zip(images.shape[2:], images.strides[2:], strict=True) if size > 1]
    return images.shape[1] > 1 and 0 < images.strides[1] < min(pixels, default=2)


def allocate_images(shape: Shape, dtype: DType, channels_last: bool) -> Tensor:
    """[image, channel, y, x], which lies in memory in that order (NCHW) or channels-last (NHWC)."""
    return allocate(shape, dtype, dense_strides(shape, (4, 1, 3, 2)) if channels_last else None)


def in_blocks(images: Tensor) -> Tensor:
    """[..., y, x] of even sizes as [..., y / 2, x / 2, 2, 2]: four neighbours are then a block of 2 x 2."""
    (*shape, height, width), (*strides, down, across) = images.shape, images.strides
    return strided(images, (*shape, height // 2, width // 2, 2, 2), (*strides, 2 * down, 2 * across, down, across))


def axis_defines(axes: Sequence[Axis]) -> dict[str, int]:
    """The windows as a shader takes them."""
    down, across = axes
    return {
        "KERNEL_H": down.kernel,
        "STRIDE_H": down.stride,
        "DILATION_H": down.dilation,
        "top": down.start,
        "KERNEL_W": across.kernel,
        "STRIDE_W": across.stride,
        "DILATION_W": across.dilation,
        "left": across.start,
    }


def bindable_parts(*tensors: Tensor | None) -> Iterator[list[Any]]:
    """The tensors cut alike along their first axis, into parts that a shader can be given whole."""

    def part(first: int, count: int) -> list[Tensor | None]:
        return [x if x is None else narrowed(x, 0, first, count) for x in tensors]

    total = next(x.shape[0] for x in tensors if x is not None)
    step = max(total, 1)
    while step > 1 and not fits_binding(*part(0, step)):
        step = ceil_div(step, 2)
    return (part(first, min(step, total - first)) for first in range(0, total, step))
