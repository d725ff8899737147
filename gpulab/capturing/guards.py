"""The Python state that a recording depends on, laid out so that checking it takes no Python for each value."""

from __future__ import annotations

import enum
import itertools
import numbers
import operator
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePath
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import numpy as np

from gpulab.dtypes import DType

MISSING: Any = object()
_PLAIN = (type(None), str, bytes, numbers.Number, np.generic, np.dtype, DType, enum.Enum, range, slice, PurePath)


def is_plain(value: Any) -> bool:
    """Whether it is a value that cannot change, so that an equal one serves as well."""
    return all(map(is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN)


def same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (MethodType, BuiltinMethodType):  # each look at a method makes a new object
        return bool(a == b)
    return is_plain(a) and repr(a) == repr(b)  # == would confuse 0.0 with -0.0, and (1,) with (1.0,)


class Entry(NamedTuple):
    """A global, an attribute, an entry of a dict or a closure's variable: `get(key, MISSING)` was `value`."""

    get: Callable[[Any, Any], Any]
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
        self._getters = [entry.get for entry in entries]
        self._keys = [entry.key for entry in entries]
        self._values = [entry.value for entry in entries]
        self._containers = [each.container for each in contents]
        self._lengths = [each.length for each in contents]
        self._listed = [each.container for each in contents if each.items]
        self._items = [item for each in contents for item in each.items or ()]

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        try:
            if not all(map(operator.is_, self._present(), self._values)) and (label := self._changed_entry()):
                return label
        except ValueError:
            return "a variable that was deleted"
        items = itertools.chain.from_iterable(self._listed)
        if list(map(len, self._containers)) != self._lengths or not all(map(operator.is_, items, self._items)):
            for contents in self.contents:
                if has_changed(contents):
                    return contents.label
        for read, value, label in self.probes:
            if read() != value:
                return label
        return None

    def _present(self) -> Iterator[Any]:
        return map(operator.call, self._getters, self._keys, itertools.repeat(MISSING))

    def _changed_entry(self) -> str | None:
        values = list(self._present())
        for i in itertools.compress(itertools.count(), map(operator.is_not, values, self._values)):
            if not same(old := self._values[i], values[i]):
                self.replaced = not (old is MISSING or is_plain(old))
                return self.entries[i].label
        return None


def has_changed(contents: Contents) -> bool:
    container, length, items, _ = contents
    return len(container) != length or not all(map(same, items or (), container))
