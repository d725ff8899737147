"""Losses over classes, and what all losses share: their reduction, and reporting it to metrics."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpulab import dtypes
from gpulab.graph import StandIn, mode, needs_gradient, record
from gpulab.ops.creation import arange, as_tensor
from gpulab.ops.indexing.lookup import take_rows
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


def reduction_of(op: str, size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    """PyTorch's two older options still come before `reduction`, and overrule it."""
    if size_average is None and reduce is None:
        return reduction
    if not all(option is None or isinstance(option, bool) for option in (size_average, reduce)):
        raise TypeError(
            f"{op}: size_average and reduce are True or False, got {size_average!r} and {reduce!r}; "
            "give reduction= and the other options by name"
        )
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def reduce_losses(
    op: str, losses: Tensor, reduction: str, denominator: Tensor | int | None = None, labelled: Labelled | None = None
) -> Tensor:
    """A mean divides by `denominator`, which is by default the number of losses."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    denominator = losses.numel() if denominator is None else denominator
    value = losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / denominator
    return _report(value, reduction, denominator, labelled)


def _classes_last(op: str, input: Tensor, weight: Tensor | None) -> Tensor:
    if not input.ndim or not input.dtype.is_floating_point:
        raise TypeError(f"{op}: needs floating-point logits with a class axis, got {input.dtype} {input.shape}")
    logits = input if input.ndim <= 2 else input.movedim(1, -1)
    if not logits.shape[-1] or (weight is not None and weight.shape != logits.shape[-1:]):
        raise ValueError(f"{op}: logits of shape {input.shape} need classes, and one weight for each")
    return logits


def _checked_labels(op: str, input: Tensor, logits: Tensor, target: Tensor) -> Tensor:
    if not target.dtype.is_integer or target.shape != logits.shape[:-1]:
        raise ValueError(
            f"{op}: logits of shape {input.shape} need integer labels of shape {logits.shape[:-1]}, "
            f"got {target.dtype} {target.shape}"
        )
    return target if target.dtype.itemsize >= 4 else target.int()  # a byte cannot be compared with -100


def _label_weights(weight: Tensor, labels: Tensor, counted: Tensor) -> Tensor:
    return weight[labels.clamp(0, len(weight) - 1)].float().where(counted, 0.0)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus each label's log-probability, in float32. After `log_softmax` that is `cross_entropy`."""
    input, weight = as_tensor(input), None if weight is None else as_tensor(weight)
    logits = _classes_last("nll_loss", input, weight)
    labels = _checked_labels("nll_loss", input, logits, as_tensor(target))
    counted = labels != ignore_index
    picked = take_rows("nll_loss", logits.unsqueeze(-1), labels.where(counted, 0).unsqueeze(-1)).reshape(labels.shape)
    weights = counted if weight is None else _label_weights(weight, labels, counted)
    losses = (-picked.float()).where(counted, 0.0)
    reduction = reduction_of("nll_loss", size_average, reduce, reduction)
    total = weights.sum() if reduction == "mean" else None
    labelled = Labelled(logits, labels, ignore_index)
    return reduce_losses("nll_loss", losses if weight is None else losses * weights, reduction, total, labelled)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Softmax cross-entropy, in float32. Classes lie along axis 1 of the logits, or along their only axis.

    The target holds class labels, or probabilities in the logits' shape. A label out of range raises IndexError at
    the next read, and no weight is updated from it.
    """
    op, input, target = "cross_entropy", as_tensor(input), as_tensor(target)
    weight, reduction = None if weight is None else as_tensor(weight), reduction_of(op, size_average, reduce, reduction)
    logits = _classes_last(op, input, weight)
    classes = logits.shape[-1]
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must be between 0 and 1, got {label_smoothing}")
    if target.dtype.is_floating_point and target.shape == input.shape:
        wanted = (target if input.ndim <= 2 else target.movedim(1, -1)) * (1 - label_smoothing)
        return reduce_losses(op, _against(logits, wanted + label_smoothing / classes, weight), reduction)
    target = _checked_labels(op, input, logits, target)
    labelled = Labelled(logits, target, ignore_index)
    if weight is None:
        count = allocate((), dtypes.int32) if reduction == "mean" else None
        losses = _from_labels(logits, target, ignore_index, label_smoothing, count)
        if count is not None:
            return _report(losses / count, reduction, count, labelled)
        return reduce_losses(op, losses, reduction, None, labelled)
    counted = target != ignore_index
    label_weights = _label_weights(weight, target, counted)
    losses = (1 - label_smoothing) * label_weights * _from_labels(logits, target, ignore_index, 0.0)
    if label_smoothing:
        # Ignored rows may hold anything, so they are replaced: NaN times zero would be NaN, forward and backward.
        smoothed = _against(logits.where(counted.unsqueeze(-1), 0.0), label_smoothing / classes, weight)
        losses = losses + smoothed.where(counted, 0.0)
    return reduce_losses(op, losses, reduction, label_weights.sum() if reduction == "mean" else None, labelled)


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
