"""Inputs that come as a dict, as from a tokenizer. They travel as columns, and reach the model as a dict again."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpulab.nn.module import Module
from gpulab.training.errors import ArgumentTypeError

Keys = tuple[tuple[Any, ...] | None, ...]  # of each part of a batch that is a dict; empty if none is


def spread(op: str, parts: Sequence[Any], with_targets: bool) -> tuple[Sequence[Any], Keys, bool]:
    """The parts with each dict's values in its place, the dicts' keys, and whether the last part is a target."""
    has_target = with_targets and len(parts) > 1
    if not any(isinstance(part, Mapping) for part in parts):
        return parts, (), has_target
    keys = tuple(tuple(part) if isinstance(part, Mapping) else None for part in parts)
    if () in keys or (has_target and keys[-1]):
        raise ArgumentTypeError(
            op, "a dict of inputs is empty" if () in keys else "the targets must be one array, not a dict"
        )
    return [x for part in parts for x in (part.values() if isinstance(part, Mapping) else [part])], keys, has_target


def regroup(columns: Sequence[Any], keys: Keys) -> tuple[Any, ...]:
    """Undoes `spread`."""
    rest = iter(columns)
    return *(next(rest) if names is None else {name: next(rest) for name in names} for names in keys), *rest


def call(model: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """A dict that is the only input becomes keyword arguments, if `forward` has parameters by its keys' names."""
    if len(inputs) == 1 and isinstance(named := inputs[0], Mapping):
        parameters = inspect.signature(model.forward if isinstance(model, Module) else model).parameters.values()
        if any(each.name in named for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)):
            return model(**named)
    return model(*inputs)
