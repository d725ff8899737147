"""Loss functions."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.graph import StandIn, mode, needs_gradient, record
from gpulab.ops.creation import arange, as_tensor
from gpulab.ops.elementwise.activations import softplus
from gpulab.ops.norm.rows import launch_rows
from gpulab.ops.reductions import reduce
from gpulab.ops.shapes import reshaped
from gpulab.tensors.mapping import apply
from gpulab.tensors.repeating import repeatable
from gpulab.tensors.tensor import Tensor, allocate


class Labelled(NamedTuple):
    """Logits with their classes last, a label for each row of them, and the label that stands for none."""

    logits: Tensor
    labels: Tensor
    ignore_index: int


class LossTerm(NamedTuple):
    """One call of a loss function. `denominator` is what a mean was divided by, and otherwise None."""

    value: Tensor
    reduction: str
    denominator: Tensor | int | None
    labelled: Labelled | None


class _Observer(threading.local):
    terms: list[LossTerm] | None = None


_observer = _Observer()


@contextmanager
def observe_losses() -> Iterator[list[LossTerm]]:
    """Lists the losses that this thread computes inside, so that metrics can count just what they counted."""
    terms: list[LossTerm] = []
    outer, _observer.terms = _observer.terms, terms
    try:
        yield terms
    finally:
        _observer.terms = outer


def _report(value: Tensor, reduction: str, denominator: Tensor | int | None, labelled: Labelled | None) -> Tensor:
    if _observer.terms is not None:
        _observer.terms.append(LossTerm(value, reduction, denominator if reduction == "mean" else None, labelled))
    return value


def _reduce(op: str, losses: Tensor, reduction: str, labelled: Labelled | None = None) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return _report(losses if reduction == "none" else getattr(losses, reduction)(), reduction, losses.numel(), labelled)


def _same_shape(op: str, prediction: Tensor, target: Any) -> tuple[Tensor, Tensor]:
    """Both in float32. Broadcasting [n, 1] against [n] is a classic silent mistake, so it is refused."""
    target = as_tensor(target)
    if prediction.shape != target.shape:
        raise ValueError(f"{op}: the input has shape {prediction.shape}, but the target has {target.shape}")
    return prediction.float(), target.float()


def mse_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """The squared error."""
    input, target = _same_shape("mse_loss", input, target)
    return _reduce("mse_loss", (input - target).square(), reduction)


def l1_loss(input: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    input, target = _same_shape("l1_loss", input, target)
    return _reduce("l1_loss", (input - target).abs(), reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The cross-entropy of sigmoid(input) against targets in [0, 1], without overflow."""
    input, target = _same_shape("binary_cross_entropy_with_logits", input, target)
    positive = target * softplus(-input)
    losses = (1 - target) * softplus(input) + (positive if pos_weight is None else positive * pos_weight)
    return _reduce("binary_cross_entropy_with_logits", losses if weight is None else losses * weight, reduction)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Softmax cross-entropy, in float32. Classes lie along axis 1 of the logits, or along their only axis.

    The target holds class labels, or probabilities in the logits' shape. A label out of range raises IndexError at
    the next read, and no weight is updated from it.
    """
    target = as_tensor(target)
    if not input.ndim or not input.dtype.is_floating_point:
        raise TypeError(
            f"cross_entropy: needs floating-point logits with a class axis, got {input.dtype} {input.shape}"
        )
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: label_smoothing must be between 0 and 1, got {label_smoothing}")
    logits = input if input.ndim <= 2 else input.movedim(1, -1)
    classes = logits.shape[-1]
    if not classes or (weight is not None and weight.shape != (classes,)):
        raise ValueError(f"cross_entropy: logits of shape {input.shape} need classes, and one weight for each")
    if target.dtype.is_floating_point and target.shape == input.shape:
        wanted = (target if input.ndim <= 2 else target.movedim(1, -1)) * (1 - label_smoothing)
        return _reduce("cross_entropy", _against(logits, wanted + label_smoothing / classes, weight), reduction)
    if not target.dtype.is_integer or target.shape != logits.shape[:-1]:
        raise ValueError(
            f"cross_entropy: logits of shape {input.shape} need integer labels of shape {logits.shape[:-1]}, "
            f"got {target.dtype} {target.shape}"
        )
    target = target if target.dtype.itemsize >= 4 else target.int()  # a byte cannot be compared with -100
    labelled = Labelled(logits, target, ignore_index)
    if weight is None:
        count = allocate((), dtypes.int32) if reduction == "mean" else None
        losses = _from_labels(logits, target, ignore_index, label_smoothing, count)
        if count is not None:
            return _report(losses / count, reduction, count, labelled)
        return _reduce("cross_entropy", losses, reduction, labelled)
    counted = target != ignore_index
    label_weights = weight[target.clamp(0, classes - 1)].float().where(counted, 0.0)
    losses = (1 - label_smoothing) * label_weights * _from_labels(logits, target, ignore_index, 0.0)
    if label_smoothing:
        # Ignored rows may hold anything, so they are replaced: NaN times zero would be NaN, forward and backward.
        smoothed = _against(logits.where(counted.unsqueeze(-1), 0.0), label_smoothing / classes, weight)
        losses = losses + smoothed.where(counted, 0.0)
    if reduction == "mean":
        total = label_weights.sum()
        return _report(losses.sum() / total, reduction, total, labelled)
    return _reduce("cross_entropy", losses, reduction, labelled)


def _against(logits: Tensor, probabilities: Tensor | float, weight: Tensor | None) -> Tensor:
    surprise = logits.float().logsumexp(-1, keepdim=True) - logits
    return (surprise * probabilities * (1.0 if weight is None else weight)).sum(-1)


def _from_labels(
    logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, count: Tensor | None = None
) -> Tensor:
    """Each label's loss. For a mean it gives their sum instead, and sets `count` to how many are not ignored."""
    shape, dtype, rows, classes = logits.shape, logits.dtype, labels.numel(), logits.shape[-1]
    summed = count is not None
    out = allocate(() if summed else labels.shape, dtypes.float32)
    unscaled = allocate((rows, classes), dtypes.float32) if needs_gradient(logits) else None
    _launch_from_labels(logits, labels, ignore_index, float(smoothing), out, unscaled, count)

    def backward(g: Tensor, unscaled: Tensor, labels: Tensor) -> tuple[Tensor]:
        g = g if summed else g.reshape(rows, 1)
        if not mode.recording:
            return (reshaped(apply("scale_gradient", unscaled, g, dtype=dtype), shape),)
        # The logits were not kept. The log-probabilities serve as well, and take their place in the graph.
        labels, values = labels.reshape(rows, 1), unscaled.detach()
        target = (1 - smoothing) * (labels == arange(classes)) + smoothing / classes
        logits = (values + target).clamp(min=0).log() + (unscaled - values)
        return (((logits.softmax(-1) - target) * g).where(labels != ignore_index, 0).reshape(shape),)

    if unscaled is None:
        return out
    return record("cross_entropy", out, (logits,), backward, (StandIn(unscaled, logits), labels), differentiable=True)


@repeatable
def _launch_from_labels(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    smoothing: float,
    out: Tensor,
    unscaled: Tensor | None,
    count: Tensor | None,
) -> None:
    losses = out if count is None else allocate(labels.shape, dtypes.float32)
    operands = {"logits": logits, "labels": labels, "losses": losses, "gradient": unscaled}
    settings = {"ignore_index": ignore_index, "smoothing": smoothing}
    launch_rows("loss/cross_entropy", "cross_entropy", labels.numel(), logits.shape[-1], operands, **settings)
    if count is not None:
        reduce("sum", losses, range(labels.ndim), out)
        reduce("sum", labels != ignore_index, range(labels.ndim), count)
