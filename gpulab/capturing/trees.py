"""Takes nested tuples, lists, dicts and records such as dataclasses apart, and puts them together again."""

from __future__ import annotations

import dataclasses
from collections import UserDict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

_LEAF, _SEQUENCE, _DICT, _RECORD = range(4)


class _Forms(dict[type, int]):
    def __missing__(self, kind: type) -> int:
        form = _SEQUENCE if issubclass(kind, (tuple, list)) else _DICT if issubclass(kind, dict) else _LEAF
        is_record = dataclasses.is_dataclass(kind) or issubclass(kind, (SimpleNamespace, UserDict))
        # What can be called, or has a state of its own, is an actor and no bundle of data. A DType is a singleton.
        is_actor = any(
            name in vars(base) for base in kind.__mro__[:-1] for name in ("__call__", "state_dict", "__reduce__")
        )
        if not form and is_record and (kind is SimpleNamespace or not is_actor):
            form = _RECORD
        if len(self) < 1024:  # a notebook defines its classes again and again
            self[kind] = form
        return form


_forms = _Forms()


def is_nested(value: Any) -> bool:
    return bool(_forms[type(value)])


def parts(value: Any) -> dict[Any, Any]:
    """What a container holds, by position, key or attribute."""
    form = _forms[type(value)]
    if form != _RECORD:
        return dict(enumerate(value) if form == _SEQUENCE else value)
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def flatten(value: Any, leaves: list[Any]) -> Any:
    """A hashable description of the nesting. What is inside goes to `leaves`."""
    form = _forms[type(value)]
    if not form:
        leaves.append(value)
        return None
    named = None if form == _SEQUENCE else parts(value)
    children = []
    for item in value if named is None else named.values():  # without a call for each leaf: this runs on every step
        if _forms[type(item)]:
            children.append(flatten(item, leaves))
        else:
            children.append(None)
            leaves.append(item)
    return type(value), tuple(named) if named else None, tuple(children)


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    return build(kind, keys or (), [rebuild(child, leaves) for child in children])


def build(kind: Any, keys: Any, items: list[Any]) -> Any:
    """A container of these parts. No `__init__` runs, which might compute them again."""
    if _forms[kind] == _SEQUENCE:
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    return refill(kind.__new__(kind), dict(zip(keys, items, strict=True)))


def refill(container: Any, new: dict[Any, Any]) -> Any:
    """Gives a list, a dict or a record these parts in place of its own."""
    form = _forms[type(container)]
    if form == _SEQUENCE:
        container[:] = new.values()
    elif form == _DICT:
        container.clear()
        for key, item in new.items():
            container[key] = item
    else:
        getattr(container, "__dict__", {}).clear()
        for name, item in new.items():
            object.__setattr__(container, name, item)
    return container
