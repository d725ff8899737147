"""Pooling layers."""

from __future__ import annotations

from typing import Any

from gpulab.nn.module import Module
from gpulab.ops.pool import pooling
from gpulab.ops.windows import Sizes
from gpulab.tensors.tensor import Tensor


class _Pool(Module):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode

    def _pool(self, function: Any, x: Tensor, **options: Any) -> Any:
        return function(x, self.kernel_size, self.stride, self.padding, ceil_mode=self.ceil_mode, **options)


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation, self.return_indices = dilation, return_indices


class MaxPool1d(_MaxPool):
    """The largest element of each window of [batch, channels, length]. By default windows do not overlap."""

    def forward(self, input: Tensor) -> Any:
        return self._pool(pooling.max_pool1d, input, dilation=self.dilation, return_indices=self.return_indices)


class MaxPool2d(_MaxPool):
    """The largest element of each window of [batch, channels, height, width]. By default windows do not overlap."""

    def forward(self, input: Tensor) -> Any:
        return self._pool(pooling.max_pool2d, input, dilation=self.dilation, return_indices=self.return_indices)


class MaxPool3d(_MaxPool):
    """`MaxPool2d` for [batch, channels, depth, height, width]."""

    def forward(self, input: Tensor) -> Any:
        return self._pool(pooling.max_pool3d, input, dilation=self.dilation, return_indices=self.return_indices)


class AvgPool1d(_Pool):
    """The mean of each window of [batch, channels, length]. By default windows do not overlap."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, input: Tensor) -> Tensor:
        return self._pool(pooling.avg_pool1d, input, count_include_pad=self.count_include_pad)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def _average(self, function: Any, x: Tensor) -> Tensor:
        return self._pool(function, x, count_include_pad=self.count_include_pad, divisor_override=self.divisor_override)


class AvgPool2d(_AvgPool):
    """The mean of each window of [batch, channels, height, width]. By default windows do not overlap."""

    def forward(self, input: Tensor) -> Tensor:
        return self._average(pooling.avg_pool2d, input)


class AvgPool3d(_AvgPool):
    """`AvgPool2d` for [batch, channels, depth, height, width]."""

    def forward(self, input: Tensor) -> Tensor:
        return self._average(pooling.avg_pool3d, input)


class _AdaptiveAvgPool(Module):
    def __init__(self, output_size: Any) -> None:
        super().__init__()
        self.output_size = output_size


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Averages [batch, channels, length] down to `output_size`, whatever the length."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Averages images of any size down to `output_size`. With 1 it is global average pooling."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool2d(input, self.output_size)


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`AdaptiveAvgPool2d` for [batch, channels, depth, height, width]."""

    def forward(self, input: Tensor) -> Tensor:
        return pooling.adaptive_avg_pool3d(input, self.output_size)


class _AdaptiveMaxPool(Module):
    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        super().__init__()
        self.output_size, self.return_indices = output_size, return_indices


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """The largest elements of `output_size` windows that share out [batch, channels, length], whatever the length."""

    def forward(self, input: Tensor) -> Any:
        return pooling.adaptive_max_pool1d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """The largest elements of a grid of `output_size` windows that share out images of any size."""

    def forward(self, input: Tensor) -> Any:
        return pooling.adaptive_max_pool2d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`AdaptiveMaxPool2d` for [batch, channels, depth, height, width]."""

    def forward(self, input: Tensor) -> Any:
        return pooling.adaptive_max_pool3d(input, self.output_size, self.return_indices)
