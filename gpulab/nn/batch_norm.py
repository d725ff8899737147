"""Batch normalisation layers."""

from __future__ import annotations

from gpulab import dtypes
from gpulab.nn.module import Module, Parameter
from gpulab.ops.creation import as_tensor, ones, zeros
from gpulab.ops.norm.batch_norm import batch_norm
from gpulab.tensors.tensor import Tensor


class _BatchNorm(Module):
    _layouts: dict[int, str]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = Parameter(ones(num_features)) if affine else None
        self.bias = Parameter(zeros(num_features)) if affine else None
        self.register_buffer("running_mean", zeros(num_features) if track_running_stats else None)
        self.register_buffer("running_var", ones(num_features) if track_running_stats else None)
        self.register_buffer("num_batches_tracked", zeros((), dtype=dtypes.int64) if track_running_stats else None)

    def forward(self, x: Tensor) -> Tensor:
        x = as_tensor(x)
        if x.ndim not in self._layouts or x.shape[1] != self.num_features:
            layouts = " or ".join(layout.format(self.num_features) for layout in self._layouts.values())
            raise ValueError(f"{type(self).__name__}: needs an input of shape {layouts}, got {x.shape}")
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

    _layouts = {2: "[batch, {}]", 3: "[batch, {}, length]"}


class BatchNorm2d(_BatchNorm):
    """Gives each channel of [batch, channels, height, width] a learned mean and spread.

    Training uses the batch's statistics and keeps running averages of them, which `eval()` uses. With
    `momentum=None` all batches count alike.
    """

    _layouts = {4: "[batch, {}, height, width]"}
