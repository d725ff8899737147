"""What training remembers of a model. It is kept on the model, so that a copy has it too, but is no part of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpulab.nn.module import Module
from gpulab.tensors.tensor import Tensor
from gpulab.training.history import History

_ATTRIBUTE = "_training_notes"
_PUBLIC = ("history", "optimizer", "loss_function", "last_batch", "gradient_history")

Versions = dict[int, int]


@dataclass(eq=False)
class TrainingNotes:
    """`fit` sets the names of the table columns; `%gpulab train` sets the rest, for the inspectors and for itself."""

    input_names: tuple[tuple[Any, ...] | None, ...] = ()
    target_names: tuple[Any, ...] | None = None
    history: History | None = None
    optimizer: Any = None
    loss_function: Callable[..., Tensor] | None = None
    last_batch: Sequence[Tensor] | None = None
    gradient_history: Any = None
    weight_versions: Versions = field(default_factory=dict)
    published: dict[str, Any] = field(default_factory=dict)


def notes_of(model: Any) -> TrainingNotes:
    """The notes on a model, or blank ones."""
    return (vars(model).get(_ATTRIBUTE) if isinstance(model, Module) else None) or TrainingNotes()


def keep_notes(model: Module, **entries: Any) -> None:
    """Adds to the notes. The public ones also become attributes of the model, unless it has its own by that name."""
    notes = vars(model).setdefault(_ATTRIBUTE, TrainingNotes())
    vars(notes).update(entries)
    taken = own_attributes(model)
    for name in entries.keys() & _PUBLIC:
        if name not in taken and getattr(type(model), name, None) is None:
            vars(model)[name] = notes.published[name] = entries[name]


def own_attributes(model: Module) -> dict[str, Any]:
    """`vars(model)` without the notes."""
    ours = notes_of(model).published | {_ATTRIBUTE: vars(model).get(_ATTRIBUTE)}
    return {name: value for name, value in vars(model).items() if name not in ours or ours[name] is not value}


def weight_versions(model: Module) -> Versions:
    """Changes when a weight is written or replaced."""
    return {x.storage.serial: x.storage.version for x in model.parameters()}
