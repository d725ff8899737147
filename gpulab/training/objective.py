"""From a batch to its loss."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gpulab import dtypes
from gpulab.ops.losses import binary_cross_entropy_with_logits, cross_entropy, mse_loss
from gpulab.tensors.tensor import Tensor


def _main_output(output: Any) -> Any:
    """A recurrent layer returns its state as well."""
    return output[0] if isinstance(output, (tuple, list)) else output


def as_classification(output: Any, target: Tensor) -> tuple[Tensor, Tensor] | None:
    """The logits with their classes last and one label for each row of them, if that is what these are."""
    logits = _main_output(output)
    if not isinstance(logits, Tensor) or target.dtype is not dtypes.int32 or logits.ndim < 2:
        return None
    for candidate in (logits, logits.movedim(1, -1)):  # [batch, tokens, classes], then [batch, classes, height, width]
        rows = candidate.shape[:-1]
        if candidate.shape[-1] > 1 and target.shape in (rows, (*rows, 1)):
            return candidate, target.reshape(rows)
    return None


def default_loss(output: Any, target: Tensor | None = None) -> Tensor:
    """Cross-entropy for integer labels, binary cross-entropy for booleans, and otherwise the mean squared error.

    With no target, the model's output is the loss.
    """
    output = _main_output(output)
    if not isinstance(output, Tensor):
        raise TypeError(f"fit: the model returned a {type(output).__name__}, not a tensor; pass loss=")
    if target is None:
        if output.numel() != 1:
            raise ValueError(f"fit: there are no targets, and the model returns {output.shape}; pass y or loss=")
        return output
    if target.dtype is dtypes.int32:
        if (classified := as_classification(output, target)) is None:
            raise ValueError(
                f"fit: integer targets of shape {target.shape} are class labels, and need a logit for each of two or "
                f"more classes, but the model returns {output.shape}. For regression make them floats; for yes or no "
                "with one logit, booleans."
            )
        logits, labels = classified
        return cross_entropy(logits.flatten(0, -2), labels.flatten())
    if output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1):
        target = target.reshape(output.shape)
    if output.shape != target.shape:
        raise ValueError(
            f"fit: the model returns {output.shape}, but the {target.dtype.name} targets have shape {target.shape}. "
            "Class labels must be integers."
        )
    return (binary_cross_entropy_with_logits if target.dtype is dtypes.bool else mse_loss)(output, target)


def batch_loss(
    model: Callable[..., Any], loss_function: Callable[..., Tensor], batch: Sequence[Tensor], has_target: bool
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """The loss of one batch, and what `as_classification` makes of it."""
    output = model(*batch[: len(batch) - has_target])
    loss = loss_function(output, batch[-1]) if has_target else loss_function(output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {loss.shape}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise ValueError(f"fit: the loss must be a tensor of one number, got {found}")
    return loss, as_classification(output, batch[-1]) if has_target else None
