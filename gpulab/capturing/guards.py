"""The Python state that a recording depends on, and the check before each replay."""

from __future__ import annotations

import enum
import numbers
import operator
from collections.abc import Callable, Collection
from pathlib import PurePath
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import numpy as np

from gpulab.dtypes import DType

MISSING: Any = object()
_PLAIN = (type(None), str, bytes, numbers.Number, np.generic, np.dtype, DType, enum.Enum, range, slice, PurePath)
_COMMON_ATTRIBUTES = {"_requires_grad", "hooks", "_grad", "__code__", "cell_contents"}


def is_plain(value: Any) -> bool:
    """Whether it is a value that cannot change, so that an equal one serves as well."""
    return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (MethodType, BuiltinMethodType):  # each look at a method makes a new object
        return bool(a == b)
    return is_plain(a) and repr(a) == repr(b)  # == would confuse 0.0 with -0.0, and (1,) with (1.0,)


def look_up(owner: Any, key: Any) -> Any:
    """An entry of a dict, a class's own attribute, or any other object's; MISSING if there is none."""
    if isinstance(owner, dict):
        return dict.get(owner, key, MISSING)
    try:
        return vars(owner).get(key, MISSING) if isinstance(owner, type) else getattr(owner, key, MISSING)
    except ValueError:  # a closure's variable that is not assigned
        return MISSING


class Entry(NamedTuple):
    """A global, an attribute, an entry of a dict or a closure's variable: `look_up(owner, key)` was `value`."""

    owner: Any
    key: Any
    value: Any
    label: str


class Contents(NamedTuple):
    """A container's length, and its items in order unless only the length counts."""

    container: Collection[Any]
    length: int
    items: list[Any] | None
    label: str


class Probe(NamedTuple):
    """Anything else: `read()` equalled `value`."""

    read: Callable[[], Any]
    value: Any
    label: str


class Guards:
    def __init__(self, entries: list[Entry], contents: list[Contents], probes: list[Probe]) -> None:
        self.entries, self.contents, self.probes = entries, contents, probes
        self.replaced = False  # whether a failure was a new object, such as a rebuilt model, which will not come back
        self._is_untouched = _compile_check(entries, contents)

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        try:
            is_untouched = self._is_untouched()
        except (KeyError, AttributeError, ValueError):  # something was deleted
            is_untouched = False
        if not is_untouched and (label := self._find_change()):
            return label
        for read, value, label in self.probes:
            if read() != value:
                return label
        return None

    def _find_change(self) -> str | None:
        """A value that was replaced by an equal one is no change."""
        for owner, key, old, label in self.entries:
            if not same(old, look_up(owner, key)):
                self.replaced = not (old is MISSING or is_plain(old))
                return label
        return next((each.label for each in self.contents if has_changed(each)), None)


def _compile_check(entries: list[Entry], contents: list[Contents]) -> Callable[[], bool]:
    """Whether every object is the very same one. One expression is faster than a loop, and each replay pays for it."""
    scope: dict[str, Any] = {"__name__": __name__, "look_up": look_up, "is_": operator.is_, "MISSING": MISSING}

    def name(value: Any) -> str:
        scope[variable := f"_{len(scope)}"] = value
        return variable

    def reading(owner: Any, key: Any, value: Any, _: str) -> str:
        if isinstance(owner, type):
            return f"{name(vars(owner))}.get({name(key)}, MISSING)"
        if type(owner) is dict:
            return f"{name(owner)}.get({name(key)}, MISSING)" if value is MISSING else f"{name(owner)}[{name(key)}]"
        is_attribute = value is not MISSING and not isinstance(owner, dict) and key in _COMMON_ATTRIBUTES
        return f"{name(owner)}.{key}" if is_attribute else f"look_up({name(owner)}, {name(key)})"

    tests = [f"{reading(*entry)} is {name(entry.value)}" for entry in entries]
    tests += [f"len({name(each.container)}) == {each.length}" for each in contents]
    tests += [f"all(map(is_, {name(each.container)}, {name(each.items)}))" for each in contents if each.items]
    return eval("lambda: " + " and ".join(tests or ["True"]), scope)


def has_changed(contents: Contents) -> bool:
    container, length, items, _ = contents
    return len(container) != length or not all(map(same, items or (), container))
