"""Convolutional layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpulab.dtypes import DType
from gpulab.nn.module import Module
from gpulab.nn.parameters import empty_parameter, fill_uniform
from gpulab.ops.conv import convolution
from gpulab.ops.conv.convolution import sliding, spread_size
from gpulab.ops.elementwise import activations
from gpulab.ops.images.padding import pad
from gpulab.ops.windows import Sizes, per_axis
from gpulab.tensors.tensor import Tensor


class _Conv(Module):
    _rank: int
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        activations.by_name(name, activation)
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{name}: groups={groups} must divide {in_channels} inputs and {out_channels} outputs")
        if padding_mode not in ("zeros", "reflect", "replicate", "circular"):
            raise ValueError(
                f"{name}: padding_mode must be zeros, reflect, replicate or circular; got {padding_mode!r}"
            )
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self._rank, 1)
        axes, _ = sliding(name, self.kernel_size, stride, padding, dilation)
        self.stride = tuple(axis.stride for axis in axes)
        self.padding = padding if isinstance(padding, str) else tuple(-axis.start for axis in axes)
        self.dilation = tuple(axis.dilation for axis in axes)
        self.groups, self.padding_mode, self.activation = groups, padding_mode, activation
        filters, channels = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        shape = (filters, channels // groups, *self.kernel_size)
        self.weight = empty_parameter(shape, device, dtype)
        self.bias = empty_parameter(out_channels, device, dtype) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_uniform([self.weight, self.bias], math.prod(self.weight.shape[1:]))

    def forward(self, input: Tensor) -> Tensor:
        name, function, padding = type(self).__name__, getattr(convolution, f"conv{self._rank}d"), self.padding
        if self.padding_mode != "zeros":
            axes, after = sliding(name, self.kernel_size, self.stride, padding, self.dilation)
            amounts = [n for axis, end in zip(axes[::-1], after[::-1], strict=True) for n in (-axis.start, end)]
            input, padding = pad(input, amounts, self.padding_mode), "valid"
        out = function(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)
        return activations.by_name(name, self.activation)(out)


class Conv1d(_Conv):
    """activation(convolution + bias) over [batch, channels, length], in one dispatch.

    `padding` may be "same" or "valid". `activation` is None, "relu", "leaky_relu", "sigmoid", "tanh", "gelu" or "silu".
    """

    _rank = 1


class Conv2d(_Conv):
    """activation(convolution + bias) over [batch, channels, height, width], in one dispatch.

    `padding` may be "same" or "valid". `activation` is None, "relu", "leaky_relu", "sigmoid", "tanh", "gelu" or "silu".
    """

    _rank = 2


class Conv3d(_Conv):
    """activation(convolution + bias) over [batch, channels, depth, height, width]. The options are `Conv2d`'s."""

    _rank = 3


class _ConvTranspose(_Conv):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        name = type(self).__name__
        if padding_mode != "zeros":
            raise ValueError(f"{name}: padding_mode must be 'zeros', not {padding_mode!r}")
        padding = per_axis(name, "padding", padding, self._rank, 0)
        sizes = in_channels, out_channels, kernel_size
        super().__init__(*sizes, stride, padding, dilation, groups, bias, device=device, dtype=dtype)
        self.output_padding = per_axis(name, "output_padding", output_padding, self._rank, 0)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extras = self.output_padding if output_size is None else self._padding_for(input, output_size)
        function = getattr(convolution, f"conv_transpose{self._rank}d")
        return function(input, self.weight, self.bias, self.stride, self.padding, extras, self.groups, self.dilation)

    def _padding_for(self, x: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        name, rank = type(self).__name__, self._rank
        axes, _ = sliding(name, self.kernel_size, self.stride, self.padding, self.dilation)
        least = [spread_size(n, axis) for n, axis in zip(x.shape[-rank:], axes, strict=True)]
        extras = tuple(wanted - n for wanted, n in zip(output_size[-rank:], least, strict=False))
        if len(extras) < rank or not all(0 <= extra < axis.stride for extra, axis in zip(extras, axes, strict=True)):
            most = [n + axis.stride - 1 for n, axis in zip(least, axes, strict=True)]
            raise ValueError(f"{name}: output_size must lie between {least} and {most}, got {list(output_size)}")
        return extras


class ConvTranspose1d(_ConvTranspose):
    """Spreads each position of [batch, channels, length] over a window, so that a stride makes it longer."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """Spreads each pixel of [batch, channels, height, width] over a window, so that a stride makes it larger."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """`ConvTranspose2d` for [batch, channels, depth, height, width]."""

    _rank = 3
