"""Takes nested tuples, lists and dicts apart, and puts them together again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

_NESTING = tuple, list, dict


def flatten(value: Any, leaves: list[Any]) -> Any:
    """A hashable description of the nesting. What is inside goes to `leaves`."""
    if isinstance(value, (tuple, list)):
        children = []
        for item in value:  # without a call for each leaf, since this runs on every step
            if isinstance(item, _NESTING):
                children.append(flatten(item, leaves))
            else:
                children.append(None)
                leaves.append(item)
        return type(value), None, tuple(children)
    if isinstance(value, dict):
        return dict, tuple(value), tuple([flatten(item, leaves) for item in value.values()])
    leaves.append(value)
    return None


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    items = [rebuild(child, leaves) for child in children]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
