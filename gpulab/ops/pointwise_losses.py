"""Losses that compare an input with its target element by element, in float32."""

from __future__ import annotations

import math
from typing import Any

from gpulab.graph import record
from gpulab.ops.creation import as_tensor
from gpulab.ops.elementwise.activations import softplus
from gpulab.ops.elementwise.operators import where
from gpulab.ops.indexing.lookup import require
from gpulab.ops.losses import reduce_losses, reduction_of
from gpulab.tensors.mapping import apply
from gpulab.tensors.tensor import Tensor

_LEAST_VARIANCE = 1e-12  # that the gradient of `binary_cross_entropy` divides by


def _paired(op: str, input: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Broadcasting [n, 1] against [n] is a classic silent mistake, so one of the two must have the result's shape."""
    input, target = as_tensor(input), as_tensor(target)
    small, large = sorted((input.shape, target.shape), key=lambda shape: (len(shape), -shape.count(1)))
    if any(own not in (1, size) for own, size in zip(small[::-1], large[::-1], strict=False)):
        raise ValueError(f"{op}: the input has shape {input.shape}, but the target has {target.shape}")
    return input.float(), target.float()


def _weighted(op: str, losses: Tensor, weight: Tensor | None, reduction: str, by_weight: bool = False) -> Tensor:
    """A mean divides by the number of elements, or `by_weight` by the sum of their weights."""
    if weight is None:
        return reduce_losses(op, losses, reduction)
    losses, weight = _paired(op, losses, weight)
    return reduce_losses(op, losses * weight, reduction, weight.expand(losses.shape).sum() if by_weight else None)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error."""
    input, target = _paired("mse_loss", input, target)
    reduction = reduction_of("mse_loss", size_average, reduce, reduction)
    return _weighted("mse_loss", (input - target).square(), weight, reduction, by_weight=True)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error."""
    input, target = _paired("l1_loss", input, target)
    reduction = reduction_of("l1_loss", size_average, reduce, reduction)
    return _weighted("l1_loss", (input - target).abs(), weight, reduction, by_weight=True)


def _huber(op: str, input: Tensor, target: Tensor, delta: float) -> Tensor:
    def backward(g: Tensor, input: Tensor, target: Tensor) -> tuple[Any, ...]:
        return lambda: g * (input - target).clamp(-delta, delta), lambda: g * (target - input).clamp(-delta, delta)

    out = apply("huber", input, target, delta, dtype=input.dtype, name=op)
    return record(op, out, (input, target), backward, (input, target), differentiable=True)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared error up to an error of `delta`, and a straight line from there."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, got {delta}")
    return _weighted(
        "huber_loss", _huber("huber_loss", *_paired("huber_loss", input, target), delta), weight, reduction
    )


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The absolute error, rounded off by a parabola within `beta` of zero."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta cannot be negative, got {beta}")
    input, target = _paired("smooth_l1_loss", input, target)
    losses = _huber("smooth_l1_loss", input, target, beta) / beta if beta else (input - target).abs()
    return reduce_losses("smooth_l1_loss", losses, reduction_of("smooth_l1_loss", size_average, reduce, reduction))


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """target * (log(target) - input), for log-probabilities as the input and, with `log_target`, as the target too.

    The divergence itself is `reduction="batchmean"`, which divides by the first axis alone.
    """
    input, target = as_tensor(input).float(), as_tensor(target).float()
    losses = target.exp() * (target - input) if log_target else target * (where(target == 0, 1.0, target).log() - input)
    reduction = reduction_of("kl_div", size_average, reduce, reduction)
    if reduction == "batchmean":
        return reduce_losses("kl_div", losses, "mean", (*input.shape, 1)[0])
    return reduce_losses("kl_div", losses, reduction)


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """Minus the log-density of the target under a normal distribution around the input, with its constant if `full`.

    `var` may lack the last axis. It counts as at least `eps`, which cuts off no gradient.
    """
    op, var = "gaussian_nll_loss", as_tensor(var).float()
    input, target = _paired(op, input, target)
    _, var = _paired(op, input, var.unsqueeze(-1) if var.shape == input.shape[:-1] != input.shape else var)
    require(op, ~(var < 0).any(), "var cannot be negative")
    var = var.detach().clamp(min=eps) + (var - var.detach())
    losses = 0.5 * (var.log() + (input - target).square() / var + full * math.log(2 * math.pi))
    return reduce_losses(op, losses, reduction)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of probabilities against targets in [0, 1]. A logarithm counts as at least -100.

    An input outside [0, 1], such as a logit, raises ValueError at the next read.
    """

    def backward(g: Tensor, p: Tensor, target: Tensor) -> tuple[Any, ...]:
        return (
            lambda: g * (p - target) / (p * (1 - p)).clamp(min=_LEAST_VARIANCE),
            lambda: g * ((-p).log1p() - p.log()),
        )

    op = "binary_cross_entropy"
    pair = _paired(op, input, target)
    is_outside = (pair[0] < 0) | (pair[0] > 1)
    require(op, ~is_outside.any(), f"the input must be between 0 and 1; logits go to {op}_with_logits")
    losses = record(op, apply(op, *pair, dtype=pair[0].dtype), pair, backward, pair, differentiable=True)
    return _weighted(op, losses, weight, reduction_of(op, size_average, reduce, reduction))


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The cross-entropy of sigmoid(input) against targets in [0, 1], without overflow."""
    op = "binary_cross_entropy_with_logits"
    input, target = _paired(op, input, target)
    positive = target * softplus(-input)
    losses = (1 - target) * softplus(input) + (positive if pos_weight is None else positive * as_tensor(pos_weight))
    return _weighted(op, losses, weight, reduction_of(op, size_average, reduce, reduction))
