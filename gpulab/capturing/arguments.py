"""The arguments of a captured call: what tells one kind of call from another, and their stand-ins in a trace."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpulab.capturing import trees
from gpulab.capturing.guards import is_plain
from gpulab.ops.creation import is_pytorch_tensor
from gpulab.tensors.tensor import Tensor


def is_input(leaf: Any) -> bool:
    """A tensor that gathers gradients is state, and is known by identity like a model."""
    return type(leaf) is Tensor and not leaf.requires_grad


def is_host_data(leaf: Any) -> bool:
    """An array or a PyTorch tensor, which is uploaded for the call."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OUS"
    return is_pytorch_tensor(leaf)


def tensors_of(value: Any) -> list[Tensor]:
    """Those inside any nesting of tuples, lists, dicts and records."""
    leaves: list[Any] = []
    trees.flatten(value, leaves)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def constant(leaf: Any) -> object:
    """A plain value counts by what it is. What the step reads of any other object is guarded."""
    kind = type(leaf)
    if kind in (int, str, bool) or leaf is None:
        return kind, leaf
    if is_plain(leaf) and not isinstance(leaf, enum.Enum):
        return kind, repr(leaf)  # which tells 0.0 from -0.0, and takes NaN for NaN
    return (kind, leaf) if hasattr(kind, "__self__") else _Identity(leaf)  # a bound method is new at each look


class Substitution:
    """The arguments with these leaves in place of their own. Only containers that get another leaf are copied."""

    def __init__(self, arguments: Any, leaves: list[Any]) -> None:
        self._copies: list[tuple[Any, Any, dict[Any, Any]]] = []
        self._originals: dict[int, tuple[Any, Any]] = {}
        self.arguments = self._substitute(arguments, iter(leaves))

    def _substitute(self, value: Any, leaves: Iterator[Any]) -> Any:
        if trees.is_nested(value):
            before = trees.parts(value)
            after = {key: self._substitute(part, leaves) for key, part in before.items()}
            if _same_parts(before, after):
                return value
            new = trees.build(type(value), after, list(after.values()))
            self._copies.append((new, value, after))
        else:
            new = next(leaves)
        self._originals[id(new)] = new, value
        return new

    def write_back(self) -> bool:
        """Does to the caller's containers what the function did to their copies. Says whether it did anything."""
        changed = False
        for copied, original, before in self._copies:
            if not _same_parts(before, after := trees.parts(copied)):
                restored = {key: self._originals.get(id(part), (part, part))[1] for key, part in after.items()}
                trees.refill(original, restored)
                changed = True
        return changed


def _same_parts(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return list(a) == list(b) and all(a[key] is b[key] for key in a)
