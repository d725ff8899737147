"""Group and instance normalisation: reductions with the arithmetic fused into them, in any memory order."""

from __future__ import annotations

import math
from typing import Any

from gpulab import dtypes
from gpulab.errors import NeedsFloatsError
from gpulab.graph import mode, no_grad, record
from gpulab.ops.creation import as_tensor
from gpulab.ops.norm.batch_norm import batch_norm
from gpulab.ops.reductions import kept_shape, reduce
from gpulab.ops.shapes import reshaped
from gpulab.ops.windows import is_channels_last
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Tensor, allocate


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Gives each group of channels in each example of [batch, channels, ...] mean 0 and variance 1.

    Then it scales and shifts each channel by its `weight` and `bias`.
    """
    x = as_tensor(input)
    weight, bias = _checked("group_norm", x, weight=weight, bias=bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"group_norm: the channels of shape {x.shape} cannot be split into {num_groups} groups")
    return _normalised("group_norm", x, num_groups, weight, bias, eps)[0]


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`group_norm` with a group for each channel.

    Running statistics, if given, move `momentum` of the way to the batch's average. Without `use_input_stats` they
    are used instead of each example's own.
    """
    x = as_tensor(input)
    weight, bias = _checked("instance_norm", x, weight=weight, bias=bias)
    running_mean, running_var = _checked("instance_norm", x, running_mean=running_mean, running_var=running_var)
    if not use_input_stats:
        if running_mean is None or running_var is None:
            raise ValueError("instance_norm: needs running_mean and running_var unless use_input_stats=True")
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    if (pixels := math.prod(x.shape[2:])) == 1:
        raise ValueError(f"instance_norm: needs more than one value in each channel of an example, got {x.shape}")
    out, mean, variance = _normalised("instance_norm", x, max(x.shape[1], 1), weight, bias, eps)
    for average, values, factor in ((running_mean, mean, 1.0), (running_var, variance, pixels / (pixels - 1))):
        if average is not None and x.numel():
            value = reshaped(values.mean(0), average.shape) * factor
            apply("move_towards", average, value, momentum, dtype=average.dtype, out=average)
    return out


def _checked(op: str, x: Tensor, **per_channel: Tensor | None) -> list[Tensor | None]:
    if x.ndim < 2:
        raise ValueError(f"{op}: needs an input of shape [batch, channels, ...], got {x.shape}")
    if not x.dtype.is_floating_point:
        raise NeedsFloatsError(op, x.dtype)
    for name, each in per_channel.items():
        if each is not None and each.shape != x.shape[1:2]:
            raise ValueError(f"{op}: {name} of shape {each.shape} does not fit the channels of shape {x.shape}")
    return [None if each is None else as_tensor(each) for each in per_channel.values()]


def _normalised(
    op: str, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, then each group's mean and variance. The work is done on [batch, groups, channels, ...]."""
    shape, dtype, by_channel_first = x.shape, x.dtype, is_channels_last(x)
    grouped = (shape[0], groups, shape[1] // groups, *shape[2:])
    column, pixels, count = grouped[1:3] + (1,) * (x.ndim - 2), range(3, x.ndim + 1), math.prod(grouped[2:])
    result_type = dtypes.float32 if mode.autocast and op == "group_norm" else dtype

    def total(values: Tensor, axes: Any, name: str) -> Tensor:
        return reduce("sum", values, axes, allocate(kept_shape(values.shape, axes), dtypes.float32), f"{op}_{name}")

    def group_mean(values: Tensor, name: str) -> Tensor:
        if by_channel_first and grouped[2] > 1:  # a group's channels are too few to fill a cache line
            values = total(values, pixels, name)
        return total(values, [2, *pixels], name) / max(count, 1)

    with no_grad():
        parts = reshaped(x, grouped)
        mean = group_mean(parts, "mean")
        variance = group_mean(apply("squared_deviation", parts, mean, dtype=dtypes.float32), "variance")
        inverse = (variance + eps).rsqrt()
        scale = inverse if weight is None else inverse * reshaped(weight, column)
        shift = 0.0 if bias is None else reshaped(bias, column)
        out = reshaped(apply("standardise", parts, mean, scale, shift, dtype=result_type, name=op), shape)

    def backward(g: Tensor, parts: Tensor, mean: Tensor, inverse: Tensor, scale: Tensor) -> tuple[Any, ...]:
        g = reshaped(g, grouped)
        sums = total(g, pixels, "grad_bias")
        moments = total(apply("times_deviation", g, parts, mean, dtype=dtypes.float32), pixels, "grad_weight")

        def input_grad() -> Tensor:
            # What reaches x through the group's mean and variance is a straight line in x.
            offset, slope = (total(each * scale, [2], "grad") / -max(count, 1) for each in (sums, moments))
            direct = apply("standardise", g, 0.0, scale, offset, dtype=dtypes.float32)
            dx = apply("standardise", parts, mean, slope * inverse.square(), direct, dtype=dtype, name=f"{op}_grad")
            return reshaped(dx, shape)

        return (
            input_grad,
            lambda: reshaped(total(moments * inverse, [0], "grad_weight"), shape[1:2]),
            lambda: reshaped(total(sums, [0], "grad_bias"), shape[1:2]),
        )

    def twin(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        parts, axes = x.float().reshape(grouped), [2, *pixels]
        deviations = parts - parts.mean(axes, keepdim=True)
        y = deviations * (deviations.square().mean(axes, keepdim=True) + eps).rsqrt()
        y = y if weight is None else y * weight.reshape(column)
        return (y if bias is None else y + bias.reshape(column)).reshape(shape).to(result_type)

    return record(op, out, (x, weight, bias), backward, (parts, mean, inverse, scale), twin=twin), mean, variance
