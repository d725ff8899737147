"""A convolution, its transpose and its weight's gradient, on checked images. Each one's gradients are the other two."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.dtypes import DType
from gpulab.graph import StandIn, matmul_operands, mode, needs_gradient, record
from gpulab.ops.conv.channels_last import PACK
from gpulab.ops.conv.direct import is_thin
from gpulab.ops.conv.methods import convolve, correlate
from gpulab.ops.conversion import contiguous
from gpulab.ops.matmul.precision import matrix_form
from gpulab.ops.reductions import record_sum, reduce
from gpulab.ops.shapes import reshaped
from gpulab.ops.windows import Axis, allocate_images, is_channels_last
from gpulab.tensors.mapping import TILED_COUNT, apply, copy, fill
from gpulab.tensors.tensor import Shape, Tensor, allocate, collapsed, dense_strides, narrowed, permuted, strided

_PIXEL_AXES = 0, 2, 3
_SHORT_FLOPS = 1 << 31


class Convolution(NamedTuple):
    """`image_shape` is that of the images under the windows, and `map_shape` has a position for each window."""

    op: str
    groups: int
    axes: Sequence[Axis]
    image_shape: Shape
    weight_shape: Shape
    map_shape: Shape
    channels_last: bool = False  # how the results lie in memory, behind those shapes

    @property
    def is_depthwise(self) -> bool:
        return self.weight_shape[:2] == (self.groups, 1)

    @property
    def is_thin(self) -> bool:
        return is_thin(self.weight_shape[0] // self.groups, math.prod(self.weight_shape[1:]))


def _suits_channels_last(conv: Convolution, x: Tensor, weight: Tensor, has_bias: bool) -> bool:
    """Cooperative matrices want channels-last images, and later layers keep the layout that they are given."""
    if conv.is_depthwise:
        return is_channels_last(x)
    dtype = mode.autocast or dtypes.promote(x.dtype, weight.dtype)
    if matrix_form("convolution", dtype, dtype)[0] is None or (conv.groups > 1 and conv.is_thin):
        return False
    if is_channels_last(x) or not has_bias:
        return True
    # With a bias and no stride it is often followed by a pooling, which can share the dispatch of an NCHW method.
    if any(axis.stride > 1 for axis in conv.axes):
        return True
    slides = all(axis.dilation == 1 and axis.kernel > 1 for axis in conv.axes)
    flops = 2 * math.prod(conv.map_shape) * math.prod(conv.weight_shape[1:])
    return not (conv.is_thin or (slides and flops < _SHORT_FLOPS))


def _laid_out(conv: Convolution, x: Tensor) -> Tensor:
    """x, or if it is large and lies the other way, one copy for all the shaders that will read it."""
    if x.numel() < TILED_COUNT or x.shape[1] % PACK or 0 in x.strides or is_channels_last(x) == conv.channels_last:
        return x
    return contiguous(x, "channels_last" if conv.channels_last else None)


def convolved(conv: Convolution, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
    """The feature maps of the images x or, `transposed`, the images that the feature maps x spread out to."""
    conv = conv._replace(channels_last=_suits_channels_last(conv, x, weight, bias is not None))
    x = _laid_out(conv, x)
    if mode.autocast and (conv.is_depthwise if conv.channels_last else conv.is_thin):
        inputs, weights, dtype = x.detach(), weight.detach(), mode.autocast  # no tensor core would gain from casts
    else:
        inputs, weights = matmul_operands(conv.op, x, weight)
        dtype = inputs.dtype
    if conv.channels_last:  # one copy serves the input's gradient too
        order = (1, 4, 3, 2) if conv.is_depthwise else (4, 1, 3, 2)
        strides = dense_strides(weights.shape, order)
        if collapsed(weights.shape, strides) != collapsed(weights.shape, weights.strides):
            weights = copy(weights, out=allocate(weights.shape, weights.dtype, strides), name=f"{conv.op}_filters")
    return _apply(conv, conv.op, StandIn(inputs, x), StandIn(weights, weight), bias, dtype, transposed)


def _apply(
    conv: Convolution, name: str, x: StandIn, weight: StandIn, bias: Tensor | None, dtype: DType, transposed: bool
) -> Tensor:
    compute = spread if transposed else slide
    out = compute(conv, name, x.value, weight.value, dtype if bias is None else dtypes.float32)
    if bias is not None:
        out = apply("add", out, reshaped(bias, (len(bias), 1, 1)), dtype=dtype, name="bias")
    input_type, weight_type = x.input.dtype, weight.input.dtype
    wants_weight, wants_bias = needs_gradient(weight.input), needs_gradient(bias)

    def backward(g: Tensor, x: Tensor, weight: Tensor) -> tuple[Any, ...]:
        g = _laid_out(conv, g)
        bias_grad = allocate(g.shape[1:2], dtypes.float32) if wants_bias else None
        weight_grad, sums_come_along = None, wants_weight and not transposed
        if wants_weight:
            images, maps = (g, x) if transposed else (x, g)
            weight_grad = weight_gradient(conv, images, maps, weight_type, bias_grad if sums_come_along else None)
        if bias_grad is not None:
            if not sums_come_along:
                reduce("sum", g, _PIXEL_AXES, bias_grad, f"{conv.op}_grad_bias")
            record_sum(bias_grad, g, _PIXEL_AXES)
        return lambda: _input_gradient(conv, g, weight, input_type, not transposed), weight_grad, bias_grad

    saved = x if wants_weight else None, weight if needs_gradient(x.input) else None
    return record(conv.op, out, (x.input, weight.input, bias), backward, saved, differentiable=True)


def _input_gradient(conv: Convolution, g: Tensor, weight: Tensor, dtype: DType, transposed: bool) -> Tensor:
    return _apply(conv, f"{conv.op}_grad_input", StandIn(g, g), StandIn(weight, weight), None, dtype, transposed)


def weight_gradient(conv: Convolution, images: Tensor, maps: Tensor, dtype: DType, sums: Tensor | None) -> Tensor:
    """It also fills `sums` with the sum of each feature map."""
    out, types = allocate(conv.weight_shape, dtype), (images.dtype, maps.dtype)
    correlate(
        f"{conv.op}_grad_weight", images.detach(), maps.detach(), out, sums, conv.groups, conv.axes, conv.channels_last
    )

    def backward(g: Tensor, images: Tensor, maps: Tensor) -> tuple[Any, ...]:
        return (
            lambda: _input_gradient(conv, maps, g, types[0], transposed=True),
            lambda: _input_gradient(conv, images, g, types[1], transposed=False),
        )

    return record(f"{conv.op}_grad_weight", out, (images, maps), backward, (images, maps), differentiable=True)


def slide(conv: Convolution, name: str, images: Tensor, weight: Tensor, dtype: DType) -> Tensor:
    """The convolution itself, outside the autograd graph."""
    out = allocate_images(conv.map_shape, dtype, conv.channels_last)
    convolve(name, images.detach(), weight.detach(), out, conv.groups, conv.axes, conv.channels_last)
    return out


def spread(conv: Convolution, name: str, maps: Tensor, weight: Tensor, dtype: DType) -> Tensor:
    """Another convolution: of the maps, with the kernel flipped, and with channels and filters exchanged.

    With a stride s, input position i * s + phase meets only every s-th tap of the kernel. So each phase is a filter
    of its own, on a kernel s times smaller, and no time goes into multiplying the zeros between the maps' elements.
    """
    _, groups, axes, shape, *_ = conv
    if conv.channels_last and conv.is_depthwise:  # its shader skips the zeros itself
        out = allocate_images(shape, dtype, channels_last=True)
        upsampled = [Axis(axis.kernel, 1, -axis.dilation, -axis.start, axis.stride) for axis in axes]
        convolve(name, maps.detach(), weight.detach(), out, groups, upsampled, last=True)
        return out
    images, planes, height, width = shape
    (filters, channels), (down, across) = weight.shape[:2], (axis.stride for axis in axes)
    turned = [_turned(axis) for axis in axes]
    sizes = [back.kernel * axis.stride for axis, back in zip(axes, turned, strict=True)]
    if tuple(sizes) != weight.shape[2:]:
        widened = fill(allocate_images((filters, channels, *sizes), weight.dtype, conv.channels_last), 0)
        sides = list(zip(axes, widened.strides[2:], strict=True))
        gaps = [step * (1 if axis.stride == 1 else axis.dilation) for axis, step in sides]
        first = sum(axis.start % axis.stride * step for axis, step in sides)
        copy(weight, out=strided(widened, weight.shape, (*widened.strides[:2], *gaps), first))
        weight = widened
    by_phase = (groups, filters // groups, channels, turned[0].kernel, down, turned[1].kernel, across)
    weight = permuted(reshaped(weight, by_phase), (0, 2, 4, 6, 1, 3, 5))
    rows, columns = ceil_div(height, down), ceil_div(width, across)
    whole = allocate_images((images, planes, rows * down, columns * across), dtype, conv.channels_last)
    phases = permuted(reshaped(whole, (images, planes, rows, down, columns, across)), (0, 1, 3, 5, 2, 4))
    for position, (axis, back) in enumerate(zip(axes, turned, strict=True), 2):
        if back.kernel == 1 and axis.reach < axis.stride:  # the windows skip some of the input
            weight, phases = (narrowed(x, position, axis.start % axis.stride, axis.reach) for x in (weight, phases))
    if phases.numel() < whole.numel():
        fill(whole, 0)
    convolve(name, maps.detach(), weight, phases, groups, turned, conv.channels_last)
    return strided(whole, shape, whole.strides)


def _turned(axis: Axis) -> Axis:
    """The windows in the feature maps that one phase of the images gathers from."""
    if axis.stride == 1:
        return Axis(axis.kernel, 1, -axis.dilation, -axis.start)
    first, last = axis.start // axis.stride, (axis.start + axis.reach - 1) // axis.stride
    return Axis(last - first + 1, 1, -1, -first)
