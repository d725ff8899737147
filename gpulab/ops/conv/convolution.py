"""conv1d and conv2d: their checks and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.dtypes import DType
from gpulab.graph import matmul_operands, mode, needs_gradient, record
from gpulab.ops.conv.direct import is_thin
from gpulab.ops.conv.methods import convolve, correlate
from gpulab.ops.creation import as_tensor
from gpulab.ops.reductions import reduce
from gpulab.ops.shapes import reshaped
from gpulab.ops.windows import Axis, Sizes, as_images, like_input, per_axis
from gpulab.tensors.mapping import apply, copy, fill
from gpulab.tensors.tensor import Shape, Tensor, allocate, narrowed, permuted, strided


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slides filters [filters, channels / groups, width] over [batch, channels, length].

    `padding` is the number of zeros at each end, "valid" for none, or "same" to keep the length.
    """
    return _convolution("conv1d", 1, as_tensor(input), as_tensor(weight), bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slides filters [filters, channels / groups, height, width] over [batch, channels, height, width].

    `padding` is the number of zeros on each side, "valid" for none, or "same" to keep the size.
    """
    return _convolution("conv2d", 2, as_tensor(input), as_tensor(weight), bias, stride, padding, dilation, groups)


def sliding(
    op: str, kernel: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> tuple[list[Axis], list[int]]:
    """Checks the options. Gives the windows along each axis, and how many zeros follow the axis's last element."""
    rank = len(kernel)
    options = per_axis(op, "stride", stride, rank, 1), per_axis(op, "dilation", dilation, rank, 1)
    axes = [Axis(*each) for each in zip(kernel, *options, strict=True)]
    if not isinstance(padding, str):
        totals = [2 * each for each in per_axis(op, "padding", padding, rank, 0)]
    elif padding not in ("same", "valid"):
        raise ValueError(f"{op}: padding must be 'same', 'valid' or numbers, not {padding!r}")
    elif padding == "same" and any(axis.stride != 1 for axis in axes):
        raise ValueError(f"{op}: padding='same' needs a stride of 1, got {stride}")
    else:
        totals = [axis.reach - 1 if padding == "same" else 0 for axis in axes]
    axes = [axis._replace(start=-(total // 2)) for axis, total in zip(axes, totals, strict=True)]
    return axes, [total - total // 2 for total in totals]


def _convolution(
    op: str,
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    images = as_images(op, x, rank)
    if weight.ndim != rank + 2 or 0 in weight.shape[2:]:
        raise ValueError(
            f"{op}: needs a weight with {rank + 2} axes and a kernel that is not empty, got {weight.shape}"
        )
    (groups,), filters = per_axis(op, "groups", groups, 1, 1), weight.shape[0]
    if filters % groups:
        raise ValueError(f"{op}: the {filters} filters of a weight of shape {weight.shape} do not make {groups} groups")
    if images.shape[1] != weight.shape[1] * groups:
        raise ValueError(
            f"{op}: an input of shape {x.shape} has {images.shape[1]} channels, but a weight of shape {weight.shape} "
            f"with groups={groups} needs {weight.shape[1] * groups}"
        )
    if bias is not None and bias.shape != (filters,):
        raise ValueError(f"{op}: a bias of shape {bias.shape} does not fit a weight of shape {weight.shape}")
    axes, after = sliding(op, weight.shape[2:], stride, padding, dilation)
    axes, after = [Axis()] * (2 - rank) + axes, [0] * (2 - rank) + after
    size = [
        (n - a.start + end - a.reach) // a.stride + 1 for n, a, end in zip(images.shape[2:], axes, after, strict=True)
    ]
    if min(size) < 1:
        reach = tuple(axis.reach for axis in axes[-rank:])
        raise ValueError(f"{op}: a kernel that spans {reach} does not fit an input of shape {x.shape} with its padding")
    return like_input(_convolve_images(op, images, weight, bias, groups, axes, size), x, rank)


def _convolve_images(
    op: str, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, axes: list[Axis], size: list[int]
) -> Tensor:
    filters, kernel = weight.shape[0], [axis.kernel for axis in axes]
    if mode.autocast and weight.dtype.is_floating_point and is_thin(filters // groups, math.prod(weight.shape[1:])):
        inputs, weights, dtype = x.detach(), weight.detach(), mode.autocast  # no tensor core would gain from casts
    else:
        inputs, weights = matmul_operands(op, x, weight)
        dtype = inputs.dtype
    weights = reshaped(weights, (*weight.shape[:2], *kernel))
    out = allocate((x.shape[0], filters, *size), dtype if bias is None else dtypes.float32)
    convolve(op, inputs, weights, out, groups, axes)
    if bias is not None:
        out = apply("add", out, reshaped(bias, (filters, 1, 1)), dtype=dtype, name="bias")
    shapes, types = (x.shape, weights.shape, weight.shape), (x.dtype, weight.dtype)
    wants_weight, wants_bias = needs_gradient(weight), needs_gradient(bias)

    def backward(g: Tensor, inputs: Tensor, weights: Tensor) -> tuple[Any, ...]:
        bias_grad = allocate((filters,), dtypes.float32) if wants_bias else None
        weight_grad = None
        if wants_weight:
            weight_grad = allocate(shapes[2], types[1])
            correlate(f"{op}_grad_weight", inputs, g, reshaped(weight_grad, shapes[1]), bias_grad, groups, axes)
        elif bias_grad is not None:
            reduce("sum", g, [0, 2, 3], bias_grad, f"{op}_grad_bias")
        return lambda: _input_gradient(op, g, weights, shapes[0], types[0], groups, axes), weight_grad, bias_grad

    saved = inputs if wants_weight else None, weights if needs_gradient(x) else None
    return record(op, out, (x, weight, bias), backward, saved)


def _input_gradient(
    op: str, g: Tensor, weight: Tensor, shape: Shape, dtype: DType, groups: int, axes: Sequence[Axis]
) -> Tensor:
    """Another convolution: of g, with the kernel flipped, and with channels and filters exchanged.

    With a stride s, input position i * s + phase meets only every s-th tap of the kernel. So each phase is a filter
    of its own, on a kernel s times smaller, and no time goes into multiplying the zeros between g's elements.
    """
    images, planes, height, width = shape
    (filters, channels), (down, across) = weight.shape[:2], (axis.stride for axis in axes)
    turned = [_turned(axis) for axis in axes]
    sizes = [back.kernel * axis.stride for axis, back in zip(axes, turned, strict=True)]
    if tuple(sizes) != weight.shape[2:]:
        spread = fill(allocate((filters, channels, *sizes), weight.dtype), 0)
        gaps = [1 if axis.stride == 1 else axis.dilation for axis in axes]
        first = axes[0].start % down * sizes[1] + axes[1].start % across
        copy(weight, out=strided(spread, weight.shape, (*spread.strides[:2], gaps[0] * sizes[1], gaps[1]), first))
        weight = spread
    by_phase = (groups, filters // groups, channels, turned[0].kernel, down, turned[1].kernel, across)
    weight = permuted(reshaped(weight, by_phase), (0, 2, 4, 6, 1, 3, 5))
    rows, columns = ceil_div(height, down), ceil_div(width, across)
    whole = allocate((images, planes, rows, down, columns, across), dtype)
    phases = permuted(whole, (0, 1, 3, 5, 2, 4))
    for position, (axis, back) in enumerate(zip(axes, turned, strict=True), 2):
        if back.kernel == 1 and axis.reach < axis.stride:  # the windows skip some of the input
            weight, phases = (narrowed(x, position, axis.start % axis.stride, axis.reach) for x in (weight, phases))
    if phases.numel() < whole.numel():
        fill(whole, 0)
    convolve(f"{op}_grad_input", g, weight, phases, groups, turned)
    return strided(whole, shape, (*whole.strides[:2], columns * across, 1))


def _turned(axis: Axis) -> Axis:
    """The windows in the output's gradient that one phase of the input gathers from."""
    if axis.stride == 1:
        return Axis(axis.kernel, 1, -axis.dilation, -axis.start)
    first, last = axis.start // axis.stride, (axis.start + axis.reach - 1) // axis.stride
    return Axis(last - first + 1, 1, -1, -first)
