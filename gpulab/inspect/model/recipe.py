"""What a training step is made of, beside the model, and where the parts that were not given come from."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpulab import graph
from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.importing import example_of
from gpulab.inspect.anomaly.failed_step import failed_call
from gpulab.nn.module import Module
from gpulab.tensors.tensor import Tensor
from gpulab.training.data import read_batch
from gpulab.training.foreign import refuse_pytorch_model
from gpulab.training.notes import notes_of

_CAVEATS = {
    "example": "No batch was given, so the inputs are random numbers.",
    "import": "No batch was given, so this is the example of the import.",
    "failed": "This is the batch of the step that failed.",
}
_NO_TARGETS = "There are no targets, so the gradients start from a random direction at the output."


@dataclass(frozen=True)
class Recipe:
    """`source` says where the batch is from: "given", "training", "example", "import", or a NaN hunt's "failed" step.

    The loss of a loop of one's own is not known. Its `output_gradients`, by the output's position, stand in for it.
    """

    inputs: tuple[Any, ...] = ()
    target: Tensor | None = None
    loss: Callable[..., Tensor] | None = None
    optimizer: Any = None
    autocast: DType | None = None
    max_grad_norm: float | None = None
    source: str = "training"
    keywords: dict[str, Any] = field(default_factory=dict)
    output_gradients: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: Module, x: Any = None, y: Any = None, loss: Any = None, optimizer: Any = None, recorder: Any = None
    ) -> Recipe:
        """Takes what is not given from the step that failed, the last training or the example input, in that order."""
        refuse_pytorch_model("a probe step", model)
        if not isinstance(model, Module):
            raise TypeError(f"expected an nn.Module, got a {type_name(model)}")
        if not (optimizer is None or hasattr(optimizer, "step")):
            raise TypeError(f"expected an optimiser, such as optim.AdamW(model.parameters()), not {optimizer!r}")
        if not (loss is None or callable(loss)):
            raise TypeError(f"the loss must be a function of the output and the target, not {loss!r}")
        if x is None and y is not None:
            raise ValueError("a target needs the input that it belongs to")
        known = cls._of_training(model, recorder)
        known = dataclasses.replace(
            known, optimizer=optimizer or known.optimizer, autocast=graph.mode.autocast or known.autocast
        )
        if x is not None:
            inputs, target = read_batch("the batch", model, x, y)
            loss = loss or (None if target is None else known.loss)
            return dataclasses.replace(known, inputs=inputs, target=target, loss=loss, source="given")
        if (call := failed_call(model)) is not None and (call.is_fresh or not known.inputs):
            gradients = call.output_gradients if call.is_fresh else {}
            return dataclasses.replace(
                known,
                inputs=call.inputs,
                keywords=call.keywords,
                target=call.target,
                loss=loss or call.loss,
                autocast=call.autocast,
                output_gradients=gradients,
                source="failed",
            )
        if not known.inputs and (inputs := example_of(model)):
            return dataclasses.replace(known, inputs=inputs, loss=loss, source="import")
        if not known.inputs and hasattr(model, "example_input"):
            return dataclasses.replace(known, inputs=(model.example_input(64),), loss=loss, source="example")
        return dataclasses.replace(known, loss=loss or known.loss)

    @classmethod
    def _of_training(cls, model: Module, recorder: Any) -> Recipe:
        if recorder is not None and recorder.follows(model) and recorder.recipe.inputs:
            if recorder.failed_batch is None:
                return recorder.recipe
            inputs, target = recorder.failed_batch
            return dataclasses.replace(recorder.recipe, inputs=inputs, target=target, source="failed")
        notes = notes_of(model)
        known = cls() if notes.gradient_history is None else notes.gradient_history.recipe
        batch = tuple(notes.last_batch or ())
        inputs, target = (batch[:-1], batch[-1]) if len(batch) > 1 else (batch, None)
        loss, optimizer = notes.loss_function, notes.optimizer
        return dataclasses.replace(known, inputs=inputs, target=target, loss=loss, optimizer=optimizer)

    def caveat(self, has_loss: bool) -> str:
        """What a reader of its results must know."""
        is_random = not (has_loss or self.output_gradients)
        return " ".join(filter(None, [_CAVEATS.get(self.source), _NO_TARGETS * is_random]))
