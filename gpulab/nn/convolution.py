"""Convolutional layers."""

from __future__ import annotations

import math

from gpulab.nn.linear import uniform_parameter
from gpulab.nn.module import Module
from gpulab.ops.conv.convolution import conv1d, conv2d, sliding
from gpulab.ops.elementwise import activations
from gpulab.ops.indexing.gather_scatter import pad
from gpulab.ops.windows import Sizes, per_axis
from gpulab.tensors.tensor import Tensor


class _Conv(Module):
    _rank: int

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
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self.weight = uniform_parameter(shape, math.prod(shape[1:]))
        self.bias = uniform_parameter((out_channels,), math.prod(shape[1:])) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        name, function, padding = type(self).__name__, conv1d if self._rank == 1 else conv2d, self.padding
        if self.padding_mode != "zeros":
            axes, after = sliding(name, self.kernel_size, self.stride, padding, self.dilation)
            amounts = [n for axis, end in zip(axes[::-1], after[::-1], strict=True) for n in (-axis.start, end)]
            x, padding = pad(x, amounts, self.padding_mode), "valid"
        out = function(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)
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
