"""Layers that normalise each channel, and may keep running statistics: batch and instance norm."""

from __future__ import annotations

from typing import Any

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.nn.module import Module
from gpulab.nn.parameters import empty_parameter, fill_affine
from gpulab.ops.creation import as_tensor, empty
from gpulab.ops.norm.batch_norm import batch_norm
from gpulab.ops.norm.group_norm import instance_norm
from gpulab.tensors.tensor import Tensor

_AXES = "", ", length", ", height, width", ", depth, height, width"


class _ChannelNorm(Module):
    _ranks: tuple[int, ...]  # how many axes may follow the channels

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight, self.bias = (empty_parameter(num_features, device, dtype) if affine else None for _ in range(2))
        for name in ("running_mean", "running_var"):
            self.register_buffer(
                name, empty_parameter(num_features, device, dtype).detach() if track_running_stats else None
            )
        self.register_buffer("num_batches_tracked", empty((), dtype=dtypes.int64) if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            fill_affine(self.running_var, self.running_mean)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        fill_affine(self.weight, self.bias)

    def _check(self, x: Tensor, any_channels: bool = False) -> None:
        if x.ndim - 2 not in self._ranks or not (any_channels or x.shape[1] == self.num_features):
            layouts = " or ".join(f"[batch, {self.num_features}{_AXES[rank]}]" for rank in self._ranks)
            raise ValueError(f"{type(self).__name__}: needs an input of shape {layouts}, got {x.shape}")


class _BatchNorm(_ChannelNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check(x := as_tensor(input))
        tracking = self.training and self.track_running_stats and self.running_mean is not None
        mean, variance = (self.running_mean, self.running_var) if tracking or not self.training else (None, None)
        momentum = self.momentum or 0.0
        if tracking and self.momentum is None:
            momentum = 1 / (self.num_batches_tracked + 1)
        out = batch_norm(x, mean, variance, self.weight, self.bias, self.training or mean is None, momentum, self.eps)
        if tracking:
            self.num_batches_tracked.add_(1)
        return out


class BatchNorm1d(_BatchNorm):
    """Gives each channel of [batch, channels] or [batch, channels, length] a learned mean and spread.

    Training uses the batch's statistics and keeps running averages of them, which `eval()` uses. With
    `momentum=None` all batches count alike.
    """

    _ranks = 0, 1


class BatchNorm2d(_BatchNorm):
    """Gives each channel of [batch, channels, height, width] a learned mean and spread.

    Training uses the batch's statistics and keeps running averages of them, which `eval()` uses. With
    `momentum=None` all batches count alike.
    """

    _ranks = (2,)


class BatchNorm3d(_BatchNorm):
    """BatchNorm2d for [batch, channels, depth, height, width]."""

    _ranks = (3,)


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        x = as_tensor(input)
        if x.ndim - 1 in self._ranks:
            return self.forward(x.unsqueeze(0)).squeeze(0)
        self._check(x, any_channels=not self.affine)
        per_channel = self.running_mean, self.running_var, self.weight, self.bias
        own_statistics = self.training or not self.track_running_stats
        return instance_norm(x, *per_channel, own_statistics, self.momentum or 0.0, self.eps)


class InstanceNorm1d(_InstanceNorm):
    """Gives each channel of each example in [batch, channels, length] mean 0 and variance 1."""

    _ranks = (1,)


class InstanceNorm2d(_InstanceNorm):
    """Gives each channel of each example in [batch, channels, height, width] mean 0 and variance 1."""

    _ranks = (2,)


class InstanceNorm3d(_InstanceNorm):
    """Gives each channel of each example in [batch, channels, depth, height, width] mean 0 and variance 1."""

    _ranks = (3,)
