"""From a batch to its loss, and to what that loss counted."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gpulab import dtypes, nn
from gpulab.capturing import trees
from gpulab.capturing.arguments import tensors_of
from gpulab.errors import NeedsFloatsError, type_name
from gpulab.nn.module import path_of
from gpulab.ops.losses import Labelled, LossTerm, cross_entropy, observe_losses
from gpulab.ops.pointwise_losses import binary_cross_entropy_with_logits, mse_loss
from gpulab.tensors.tensor import Tensor
from gpulab.training import named_inputs
from gpulab.training.columns import CONVOLUTIONS
from gpulab.training.errors import ArgumentTypeError, ArgumentValueError

Heads = Mapping[str, tuple[int, int]]  # for a layer's path: the axis of its output that holds features, and how many


class BatchLoss(NamedTuple):
    """`weight` is what `value` is a mean over. If it `is_sum`, the losses of batches add up."""

    value: Tensor
    weight: Tensor | int
    is_sum: bool
    labelled: list[Labelled]


def batch_loss(
    model: Callable[..., Any], loss_function: Callable[..., Tensor], batch: Sequence[Any], has_target: bool
) -> BatchLoss:
    inputs = batch[: len(batch) - has_target]
    with observe_losses() as in_model:
        output = forward(model, inputs)
    with observe_losses() as in_loss:
        loss = loss_function(output, batch[-1]) if has_target else loss_function(output)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {loss.shape}" if isinstance(loss, Tensor) else f"a {type_name(loss)}"
        raise ArgumentValueError("fit", f"the loss must be a tensor of one number, got {found}")
    terms = _main_terms(in_loss if has_target else in_model + in_loss, loss, main_output(output))
    denominators = [term.denominator for term in terms if term.denominator is not None]
    weight = sum(denominators[1:], denominators[0]) if denominators else (*tensors_of(batch)[0].shape, 1)[0]
    is_sum = any(term.value is loss and term.reduction == "sum" for term in terms)
    return BatchLoss(loss, weight, is_sum, [term.labelled for term in terms if term.labelled])


def _main_terms(terms: list[LossTerm], loss: Tensor, output: Any) -> list[LossTerm]:
    """The whole loss, if it is one term; otherwise those with class labels, without any auxiliary heads'."""
    whole = [term for term in terms if term.value is loss]
    labelled = [term for term in terms if term.labelled]
    storage = getattr(output, "storage", None)
    return whole or [term for term in terms if term.labelled and term.labelled.logits.storage is storage] or labelled


def forward(model: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    try:
        return named_inputs.call(model, inputs)
    except NeedsFloatsError as error:
        if not all(x.dtype.is_floating_point for x in tensors_of(inputs)):
            error.add_note(
                "The data holds whole numbers, which reach a model of your own as they are, for they may be indices. "
                'If they are measurements, pass x.astype("float32"), or begin forward with x = x.float(). '
                "Images of bytes train better as x.float() / 255."
            )
        raise


def main_output(output: Any, is_loss: bool = False) -> Any:
    """The first of a tuple, as a recurrent layer returns its state too. Of named results, `logits` or `loss`."""
    if isinstance(output, (tuple, list)):
        return output[0]
    if not trees.is_nested(output):
        return output
    named = {name: x for name, x in trees.parts(output).items() if isinstance(x, Tensor)}
    names = [*["loss"] * is_loss, "logits", *(name for name in named if name != "loss")]
    return next((named[name] for name in names if name in named), output)


def default_loss_for(model: Any) -> Callable[..., Tensor]:
    """`default_loss`, told of the layers that may make the model's logits."""
    layers = list(model.modules()) if isinstance(model, nn.Module) else []
    heads = {path_of(each): (-1, each.out_features) for each in layers if isinstance(each, nn.Linear)}
    heads |= {path_of(each): (1, each.out_channels) for each in layers if isinstance(each, CONVOLUTIONS)}
    return functools.partial(default_loss, heads=heads)


def default_loss(output: Any, target: Tensor | None = None, heads: Heads | None = None) -> Tensor:
    """Cross-entropy for integer labels, binary cross-entropy for booleans, and otherwise the mean squared error.

    With no target, the model's output is the loss.
    """
    output = main_output(output, target is None)
    if not isinstance(output, Tensor):
        raise ArgumentTypeError("fit", f"the model returned a {type_name(output)}, not a tensor; pass loss=")
    if target is None:
        if output.numel() != 1:
            raise ArgumentValueError(
                "fit", f"there are no targets, and the model returns {output.shape}; pass y or loss="
            )
        return output
    if target.dtype.is_integer:
        axis = _class_axis(output, target, heads or {})
        logits = output if axis == output.ndim - 1 else output.movedim(axis, -1)
        return cross_entropy(logits.flatten(0, -2), target.flatten())
    if output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1):
        target = target.reshape(output.shape)
    if output.shape != target.shape:
        raise ArgumentValueError(
            "fit",
            f"the model returns {output.shape}, but the {target.dtype.name} targets have shape {target.shape}. "
            "Class labels must be integers.",
        )
    return (binary_cross_entropy_with_logits if target.dtype is dtypes.bool else mse_loss)(output, target)


def _class_axis(logits: Tensor, labels: Tensor, heads: Heads) -> int:
    """The last, as in [batch, tokens, classes], or the second, as in [batch, classes, height, width]."""
    shape, axes = logits.shape, []
    for axis in {1, logits.ndim - 1} if logits.ndim > 1 else ():
        rows = shape[:axis] + shape[axis + 1 :]
        if shape[axis] > 1 and labels.shape in (rows, (*rows, 1)):
            axes.append(axis)
    if not axes:
        raise ArgumentValueError(
            "fit",
            f"integer targets of shape {labels.shape} are class labels, and need a logit for each of two or "
            f"more classes, but the model returns {shape}. For regression make them floats; for yes or no "
            "with one logit, booleans.",
        )
    if len(axes) > 1 and (made := logits.storage.buffer.origin) and made.layer in heads:
        # The classes are the features of the layer that made the logits, wherever a transpose has put them since.
        place, features = heads[made.layer]
        stride = 1 if place == -1 else math.prod(shape[1:]) // features
        axes = [axis for axis in axes if (shape[axis], logits.strides[axis]) == (features, stride)]
    if len(axes) != 1:
        raise ArgumentValueError(
            "fit",
            f"the classes of logits of shape {shape} may lie along the second axis or the last. For the second "
            "pass loss=F.cross_entropy, and for the last loss=lambda out, y: F.cross_entropy(out.movedim(-1, 1), y)",
        )
    return axes[0]
