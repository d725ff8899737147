"""Batch normalisation."""

from __future__ import annotations

import math
from typing import Any

from gpulab.errors import NeedsFloatsError, type_name
from gpulab.graph import needs_gradient, record
from gpulab.ops.creation import as_tensor
from gpulab.ops.norm.channel_norm import per_channel, standardised
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Tensor


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * weight + bias for each channel of [batch, channels, ...].

    In `training` the statistics are the batch's, and the running ones, if given, move `momentum` of the way to them.
    Otherwise the running ones are used.
    """
    x = as_tensor(input)
    weight, bias = checked("batch_norm", x, weight=weight, bias=bias)
    running_mean, running_var = checked_statistics("batch_norm", x, running_mean, running_var, training)
    if training and x.shape[0] * math.prod(x.shape[2:]) == 1:
        raise ValueError(f"batch_norm: training needs more than one value for each channel, got shape {x.shape}")
    if not training:
        if running_mean is None or running_var is None:
            missing = "running_mean" if running_mean is None else "running_var"
            raise ValueError(f"batch_norm: needs {missing} unless training=True")
        return with_statistics(x, running_mean, running_var, weight, bias, eps)
    if not x.numel():
        return of_nothing(x, weight, bias)
    out, mean, variance = standardised("batch_norm", x, weight, bias, eps, None, x.dtype)
    track(running_mean, running_var, mean[0], variance[0], x.numel() // x.shape[1], momentum)
    return out


def of_nothing(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """Any norm of an empty x, which gives the parameters gradients of zero."""
    return with_statistics(x, x.new_zeros(x.shape[1]), x.new_ones(x.shape[1]), weight, bias, 0)


def track(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    count: int,
    momentum: float | Tensor,
) -> None:
    """Moves the running statistics towards those of `count` values, with the variance unbiased."""
    for average, value in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
        if average is not None:
            apply("move_towards", average, value, momentum, dtype=average.dtype, out=average)


def with_statistics(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """It is element-wise, and so joins the convolution before it."""
    scale = (variance.detach().float() + eps).rsqrt()
    mean, scale = per_channel(mean.detach().clone(), x), per_channel(scale if weight is None else scale * weight, x)
    shift = per_channel(0.0 if bias is None else bias, x)
    out = apply("standardise", x, mean, scale, shift, dtype=x.dtype, name="batch_norm")

    def backward(g: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> tuple[Any, ...]:
        return lambda: g * scale, lambda: g * (x.float() - mean), g

    saved = x if needs_gradient(scale) else None, mean, scale
    return record("batch_norm", out, (x, scale, shift), backward, saved, differentiable=True)


def checked_statistics(
    op: str, x: Tensor, mean: Tensor | None, variance: Tensor | None, are_updated: bool
) -> list[Tensor | None]:
    for each in (mean, variance):
        if are_updated and each is not None and not isinstance(each, Tensor):
            raise TypeError(f"{op}: cannot update running statistics in a {type_name(each)}; make them with gl.tensor")
    return checked(op, x, running_mean=mean, running_var=variance)


def checked(op: str, x: Tensor, **parameters: Tensor | None) -> list[Tensor | None]:
    if x.ndim < 2:
        raise ValueError(f"{op}: needs an input of shape [batch, channels, ...], got {x.shape}")
    if not x.dtype.is_floating_point:
        raise NeedsFloatsError(op, x.dtype)
    for name, each in parameters.items():
        if each is not None and each.shape != x.shape[1:2]:
            raise ValueError(f"{op}: {name} of shape {each.shape} does not fit the channels of shape {x.shape}")
    return [None if each is None else as_tensor(each) for each in parameters.values()]
