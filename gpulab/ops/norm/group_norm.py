"""Group and instance normalisation."""

from __future__ import annotations

import math

from gpulab import dtypes
from gpulab.graph import mode
from gpulab.ops.creation import as_tensor
from gpulab.ops.norm.batch_norm import batch_norm, checked, checked_statistics, of_nothing, track
from gpulab.ops.norm.channel_norm import standardised
from gpulab.tensors.tensor import Tensor


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Gives each group of channels in each example of [batch, channels, ...] mean 0 and variance 1.

    Then it scales and shifts each channel by its `weight` and `bias`.
    """
    x = as_tensor(input)
    weight, bias = checked("group_norm", x, weight=weight, bias=bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"group_norm: the channels of shape {x.shape} cannot be split into {num_groups} groups")
    if not x.numel():
        return of_nothing(x, weight, bias)
    dtype = dtypes.float32 if mode.autocast else x.dtype
    return standardised("group_norm", x, weight, bias, eps, x.shape[1] // num_groups, dtype)[0]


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
    weight, bias = checked("instance_norm", x, weight=weight, bias=bias)
    running_mean, running_var = checked_statistics("instance_norm", x, running_mean, running_var, use_input_stats)
    if not use_input_stats:
        if running_mean is None or running_var is None:
            raise ValueError("instance_norm: needs running_mean and running_var unless use_input_stats=True")
        return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    if (pixels := math.prod(x.shape[2:])) == 1:
        raise ValueError(f"instance_norm: needs more than one value in each channel of an example, got {x.shape}")
    if not x.numel():
        return of_nothing(x, weight, bias)
    out, mean, variance = standardised("instance_norm", x, weight, bias, eps, 1, x.dtype)
    if running_mean is not None or running_var is not None:
        track(running_mean, running_var, mean.mean(0), variance.mean(0), pixels, momentum)
    return out
