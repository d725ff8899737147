"""Trading pixels for channels: sliding patches as columns (im2col and col2im), and pixel shuffles."""

from __future__ import annotations

import math

import numpy as np

from gpulab.errors import NeedsFloatsError
from gpulab.ops.creation import as_tensor
from gpulab.ops.images.resampling import AxisMap, Taps, resample
from gpulab.ops.windows import Axis, Sizes, as_images, is_channels_last, per_axis
from gpulab.tensors.tensor import Shape, Tensor


def _patch_taps(size: int, new_size: int, axis: Axis) -> Taps:
    """The new positions count (filter tap, window)."""
    tap, window = np.divmod(np.arange(new_size)[:, None], new_size // axis.kernel)
    sources = axis.start + window * axis.stride + tap * axis.dilation
    return sources, (sources >= 0) & (sources < size)


def _patches(
    op: str, image: Shape, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> tuple[list[AxisMap], Shape, list[int]]:
    """The maps from an image to its patches, the size of a patch, and how many lie along each axis."""
    kernel = per_axis(op, "kernel_size", kernel_size, 2, 1)
    steps, gaps = per_axis(op, "stride", stride, 2, 1), per_axis(op, "dilation", dilation, 2, 1)
    axes = list(map(Axis, kernel, steps, gaps, [-each for each in per_axis(op, "padding", padding, 2, 0)]))
    counts = [(size - 2 * axis.start - axis.reach) // axis.stride + 1 for size, axis in zip(image, axes, strict=True)]
    if min(counts) < 1:
        raise ValueError(f"{op}: no patch that spans {tuple(axis.reach for axis in axes)} fits an image of {image}")
    rows = zip(image, axes, counts, strict=True)
    return [AxisMap(size, axis.kernel * count, _patch_taps, (axis,)) for size, axis, count in rows], kernel, counts


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """The sliding patches of [batch, channels, height, width], as [batch, channels * patch size, patches]."""
    x = as_tensor(input)
    images = as_images("unfold", x, 2)
    maps, kernel, counts = _patches("unfold", images.shape[2:], kernel_size, dilation, padding, stride)
    patches = resample("unfold", images, maps).reshape(*images.shape[:2], kernel[0], counts[0], kernel[1], counts[1])
    return patches.transpose(3, 4).reshape(*x.shape[:-3], x.shape[-3] * math.prod(kernel), math.prod(counts))


def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Lays the columns that `unfold` gives back into images of `output_size`. Where patches overlap, they add up."""
    x, image = as_tensor(input), per_axis("fold", "output_size", output_size, 2, 1)
    maps, kernel, counts = _patches("fold", image, kernel_size, dilation, padding, stride)
    if x.ndim not in (2, 3) or x.shape[-2] % math.prod(kernel) or x.shape[-1] != math.prod(counts):
        raise ValueError(f"fold: needs [batch, channels * {math.prod(kernel)}, {math.prod(counts)}], got {x.shape}")
    if not x.dtype.is_floating_point:
        raise NeedsFloatsError("fold", x.dtype)
    planes = math.prod(x.shape[:-2]), x.shape[-2] // math.prod(kernel)
    patches = x.reshape(*planes, *kernel, *counts).transpose(3, 4).reshape(*planes, *(each.new_size for each in maps))
    return resample("fold", patches, [each.transpose for each in maps]).reshape(*x.shape[:-2], planes[1], *image)


def _rearranged(x: Tensor, split: Shape, order: Shape, shape: Shape, channel_axes: int) -> Tensor:
    """A copy of [..., channels, height, width] whose last axes are split, reordered, and joined to `shape`."""
    parts = x.reshape(math.prod(x.shape[:-3]), *split)
    if x.ndim == 4 and is_channels_last(x):
        parts = parts.permute(0, *order[channel_axes:], *order[:channel_axes])
        return parts.clone().reshape(len(x), *shape[1:], shape[0]).movedim(-1, 1)
    return parts.permute(0, *order).clone().reshape(*x.shape[:-3], *shape)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """[..., channels * r * r, height, width] as [..., channels, height * r, width * r]."""
    x, (r,) = as_tensor(input), per_axis("pixel_shuffle", "upscale_factor", upscale_factor, 1, 1)
    if x.ndim < 3 or x.shape[-3] % (r * r):
        raise ValueError(f"pixel_shuffle: needs [..., channels * {r * r}, height, width], got {x.shape}")
    channels, (height, width) = x.shape[-3] // (r * r), x.shape[-2:]
    return _rearranged(x, (channels, r, r, height, width), (1, 4, 2, 5, 3), (channels, height * r, width * r), 1)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    x, (r,) = as_tensor(input), per_axis("pixel_unshuffle", "downscale_factor", downscale_factor, 1, 1)
    if x.ndim < 3 or x.shape[-2] % r or x.shape[-1] % r:
        raise ValueError(f"pixel_unshuffle: needs [..., channels, height * {r}, width * {r}], got {x.shape}")
    channels, height, width = x.shape[-3], x.shape[-2] // r, x.shape[-1] // r
    return _rearranged(x, (channels, height, r, width, r), (1, 3, 5, 2, 4), (channels * r * r, height, width), 3)
