"""The two memory orders of [batch, channels, ...]: planes one after another, or channels last."""

from __future__ import annotations

from gpulab.tensors.tensor import Tensor


def is_channels_last(x: Tensor) -> bool:
    """Whether neighbouring channels lie closer together than neighbouring pixels."""
    pixels = [stride for size, stride in zip(x.shape[2:], x.strides[2:], strict=True) if size > 1]
    return bool(pixels) and x.shape[1] > 1 and 0 < x.strides[1] < min(pixels)
