"""Convolutions and transposed convolutions in one to three dimensions: their arguments and checks."""

from __future__ import annotations

from collections.abc import Sequence

from gpulab.errors import NeedsFloatsError
from gpulab.ops.conv.bilinear import Convolution, convolved
from gpulab.ops.conv.volumes import convolved_volumes
from gpulab.ops.creation import as_tensor
from gpulab.ops.windows import Axis, Sizes, check_rank, per_axis
from gpulab.tensors.tensor import Tensor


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
    return _convolution(1, input, weight, bias, stride, padding, dilation, groups)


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
    return _convolution(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slides filters [filters, channels / groups, depth, height, width] over [batch, channels, depth, height, width].

    `padding` is the number of zeros on each side, "valid" for none, or "same" to keep the size.
    """
    return _convolution(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The gradient of `conv1d` by its input, as an op. The weight is [channels, outputs / groups, *kernel]."""
    return _transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The gradient of `conv2d` by its input, as an op. The weight is [channels, outputs / groups, *kernel]."""
    return _transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The gradient of `conv3d` by its input, as an op. The weight is [channels, outputs / groups, *kernel]."""
    return _transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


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
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    op = f"conv{rank}d"
    x, weight, bias, groups = _checked(op, rank, x, weight, bias, groups, transposed=False)
    axes, after = sliding(op, weight.shape[2:], stride, padding, dilation)
    size = [
        (n - a.start + end - a.reach) // a.stride + 1 for n, a, end in zip(x.shape[-rank:], axes, after, strict=True)
    ]
    if min(size) < 1:
        reach = tuple(axis.reach for axis in axes)
        raise ValueError(f"{op}: a kernel that spans {reach} does not fit an input of shape {x.shape} with its padding")
    return _run(op, x, weight, bias, groups, axes, (weight.shape[0], *size), transposed=False)


def _transposed(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    op = f"conv_transpose{rank}d"
    x, weight, bias, groups = _checked(op, rank, x, weight, bias, groups, transposed=True)
    axes, _ = sliding(op, weight.shape[2:], stride, per_axis(op, "padding", padding, rank, 0), dilation)
    extras = per_axis(op, "output_padding", output_padding, rank, 0)
    if any(extra >= max(axis.stride, axis.dilation) for axis, extra in zip(axes, extras, strict=True)):
        raise ValueError(f"{op}: output_padding {output_padding} must be less than the stride or the dilation")
    size = [spread_size(n, axis) + extra for n, axis, extra in zip(x.shape[-rank:], axes, extras, strict=True)]
    if min(size) < 1:
        raise ValueError(f"{op}: padding {padding} leaves nothing of the output for an input of shape {x.shape}")
    return _run(op, x, weight, bias, groups, axes, (weight.shape[1] * groups, *size), transposed=True)


def spread_size(windows: int, axis: Axis) -> int:
    """The least size of an axis that has so many windows."""
    return (windows - 1) * axis.stride + axis.reach + 2 * axis.start


def _checked(
    op: str, rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool
) -> tuple[Tensor, Tensor, Tensor | None, int]:
    x, weight, bias = as_tensor(x), as_tensor(weight), None if bias is None else as_tensor(bias)
    check_rank(op, x, rank)
    if not weight.dtype.is_floating_point:
        raise NeedsFloatsError(op, weight.dtype)
    if weight.ndim != rank + 2 or 0 in weight.shape[2:]:
        raise ValueError(
            f"{op}: needs a weight with {rank + 2} axes and a kernel that is not empty, got {weight.shape}"
        )
    (groups,), filters = per_axis(op, "groups", groups, 1, 1), weight.shape[0]
    if filters % groups:
        raise ValueError(f"{op}: the {filters} filters of a weight of shape {weight.shape} do not make {groups} groups")
    inputs, outputs = (filters, weight.shape[1] * groups) if transposed else (weight.shape[1] * groups, filters)
    if x.shape[-rank - 1] != inputs:
        raise ValueError(
            f"{op}: an input of shape {x.shape} has {x.shape[-rank - 1]} channels, but a weight of shape "
            f"{weight.shape} with groups={groups} needs {inputs}"
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"{op}: a bias of shape {bias.shape} does not fit a weight of shape {weight.shape}")
    return x, weight, bias, groups


def _run(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    axes: list[Axis],
    result: tuple[int, ...],
    transposed: bool,
) -> Tensor:
    """`result` is the shape of one sample's."""
    if x.ndim == len(result):
        return _run(op, x.unsqueeze(0), weight, bias, groups, axes, result, transposed).squeeze(0)
    if len(axes) == 1:  # a sequence is an image one row high
        x, weight, result = x.unsqueeze(2), weight.unsqueeze(2), (result[0], 1, result[1])
        return _run(op, x, weight, bias, groups, [Axis(), *axes], result, transposed).squeeze(2)
    images, maps = ((len(x), *result), x.shape) if transposed else (x.shape, (len(x), *result))
    conv = Convolution(op, groups, axes, images, weight.shape, maps)
    return (convolved if len(axes) == 2 else convolved_volumes)(conv, x, weight, bias, transposed)
