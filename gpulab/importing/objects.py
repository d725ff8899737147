"""Objects that carry tensors in and out of a model, such as a key/value cache, as trees that can be taken apart."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from gpulab.capturing import trees
from gpulab.capturing.guards import is_plain


@dataclass
class _Opened:
    kind: type
    fields: dict[str, Any]


class Withheld:
    """Stands for such an object between two layers. The program hands its tensors on by itself."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __repr__(self) -> str:
        return f"<{self.kind}, which only the whole model has>"


def is_carrier(value: Any) -> bool:
    is_tensor = hasattr(type(value), "__array__") or hasattr(value, "node")
    is_other = is_tensor or callable(value) or is_plain(value) or isinstance(value, (ModuleType, Withheld))
    return hasattr(value, "__dict__") and not is_other and not trees.is_nested(value)


def _map_parts(function: Callable[[Any], Any], value: Any) -> Any:
    if not trees.is_nested(value):
        return value
    parts = trees.parts(value)
    return trees.build(type(value), parts, [function(part) for part in parts.values()])


def _opened(value: Any) -> Any:
    return _Opened(type(value), _opened(vars(value))) if is_carrier(value) else _map_parts(_opened, value)


def _closed(value: Any) -> Any:
    if not isinstance(value, _Opened):
        return _map_parts(_closed, value)
    carrier: Any = object.__new__(value.kind)
    vars(carrier).update(_closed(value.fields))
    return carrier


def flatten(value: Any) -> tuple[Any, list[Any]]:
    leaves: list[Any] = []
    return trees.flatten(_opened(value), leaves), leaves


def rebuild(structure: Any, leaves: list[Any]) -> Any:
    return _closed(trees.rebuild(structure, iter(leaves)))


def update(old: Any, new: Any) -> None:
    """Gives the caller's argument what the model left in its own copy."""
    if is_carrier(old):
        trees.refill(vars(old), vars(new))
    elif isinstance(old, tuple):
        for pair in zip(old, new, strict=True):
            update(*pair)
    elif trees.is_nested(old):
        trees.refill(old, trees.parts(new))
