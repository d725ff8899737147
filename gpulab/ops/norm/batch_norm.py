"""Batch normalisation: two reductions each way, with the arithmetic around them fused into their loads and stores."""

from __future__ import annotations

import math
from typing import Any

from gpulab import dtypes
from gpulab.errors import NeedsFloatsError
from gpulab.graph import mode, no_grad, record
from gpulab.ops.creation import as_tensor
from gpulab.ops.norm.normalising import standardising_gradient
from gpulab.ops.reductions import reduce
from gpulab.ops.shapes import reshaped
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Tensor, allocate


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
    _check(x, training, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    axes, column = [0, *range(2, x.ndim)], (x.shape[1],) + (1,) * (x.ndim - 2)
    count, dtype = math.prod(x.shape[axis] for axis in axes), x.dtype

    def total(values: Tensor, name: str) -> Tensor:
        return reduce("sum", values, axes, allocate(column, dtypes.float32), name)

    with no_grad():
        if training:
            mean = total(x, "batch_norm_mean") / max(count, 1)
            squares = total(apply("squared_deviation", x, mean, dtype=dtypes.float32), "batch_norm_variance")
            variance = squares / max(count, 1)
            for average, value, divisor in ((running_mean, mean, 1), (running_var, squares, count - 1)):
                if average is not None and count:
                    value = reshaped(value, average.shape) / divisor
                    apply("move_towards", average, value, momentum, dtype=average.dtype, out=average)
        else:
            assert running_mean is not None and running_var is not None
            mean, variance = (reshaped(each, column).float().clone() for each in (running_mean, running_var))
        inverse = (variance + eps).rsqrt()
        scale = inverse if weight is None else inverse * reshaped(weight, column)
        shift = 0.0 if bias is None else reshaped(bias, column)
        out = apply("standardise", x, mean, scale, shift, dtype=dtype, name="batch_norm")

    def backward(g: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, scale: Tensor, weight: Any) -> tuple[Any, ...]:
        if mode.recording:
            h = g if weight is None else g * weight.reshape(column)
            dx, standardised = (
                standardising_gradient(h, x, axes, eps) if training else (h * inverse, (x - mean) * inverse)
            )
            return dx, lambda: (g * standardised).sum(axes), lambda: g.sum(axes)
        bias_grad = total(g, "batch_norm_grad_bias")
        moment = total(apply("times_deviation", g, x, mean, dtype=dtypes.float32), "batch_norm_grad_weight")

        def input_grad() -> Tensor:
            if not training:
                return apply("mul", g, scale, dtype=dtype, name="batch_norm_grad")
            # What reaches x through the batch's mean and variance is a straight line in x.
            line = apply(
                "standardise", x, mean, moment * inverse.square() / count, bias_grad / count, dtype=dtypes.float32
            )
            return apply("standardise", g, line, scale, 0.0, dtype=dtype, name="batch_norm_grad")

        return input_grad, reshaped(moment * inverse, column[:1]), reshaped(bias_grad, column[:1])

    return record(
        "batch_norm", out, (x, weight, bias), backward, (x, mean, inverse, scale, weight), differentiable=True
    )


def _check(x: Tensor, training: bool, **per_channel: Tensor | None) -> None:
    if x.ndim < 2:
        raise ValueError(f"batch_norm: needs an input of shape [batch, channels, ...], got {x.shape}")
    if not x.dtype.is_floating_point:
        raise NeedsFloatsError("batch_norm", x.dtype)
    for name, each in per_channel.items():
        if each is not None and each.shape != x.shape[1:2]:
            raise ValueError(f"batch_norm: {name} of shape {each.shape} does not fit the channels of shape {x.shape}")
        if each is None and name.startswith("running") and not training:
            raise ValueError(f"batch_norm: needs {name} unless training=True")
    if training and x.shape[0] * math.prod(x.shape[2:]) == 1:
        raise ValueError(f"batch_norm: training needs more than one value for each channel, got shape {x.shape}")
