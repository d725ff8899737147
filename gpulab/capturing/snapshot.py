"""The Python objects that a step can reach, each as it was when the step first came to it."""

from __future__ import annotations

import array
import functools
import io
import logging
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import BuiltinMethodType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from gpulab.capturing.bytecode import Use
from gpulab.capturing.guards import MISSING, Contents, Entry, Probe, is_plain, look_up
from gpulab.tensors.tensor import Tensor
from gpulab.tensors.transfer import as_array

# Beyond these, comparing before every replay would take longer than running the step plainly.
_MOST_ITEMS, _MOST_ARRAY_BYTES = 100_000, 4 << 20
_SEQUENCES = list, tuple, set, frozenset, deque
_MACHINERY = "gpulab.runtime", "gpulab.graph", "gpulab.tensors", "gpulab.capturing"
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
WHOLE = Use(escapes=True)

Names = frozenset[str] | None


@dataclass(eq=False, slots=True)
class Seen:
    """What was seen of one object. Nothing else here holds it, so that its count of references can be trusted."""

    target: Any
    entries: dict[Any, tuple[Any, str]] = field(default_factory=dict)  # a value and its label for each key
    length: int | None = None
    items: list[Any] | None = None
    read: Callable[[Any], Any] | None = None  # for what is compared by value: `read(target)` gave `reading`
    reading: Any = None
    is_generator: bool = False  # of random numbers: only a draw inside the step matters
    trouble: str | None = None  # why a step that uses it cannot be replayed
    label: str = ""

    def as_entries(self) -> list[Entry]:
        return [Entry(self.target, key, value, label) for key, (value, label) in self.entries.items()]

    def as_contents(self) -> Contents | None:
        return None if self.length is None else Contents(self.target, self.length, self.items, self.label)

    def as_probe(self) -> Probe | None:
        return self.read and Probe(functools.partial(self.read, self.target), self.reading, self.label)


class Snapshot:
    """Follows a value as far as some code can, and notes what lies on the way. It never runs the user's code."""

    def __init__(self) -> None:
        self.seen: dict[int, Seen] = {}
        self.functions: dict[Any, list[FunctionType]] = {}  # by their code
        self.instances: dict[int, weakref.ref[Any]] = {}
        self._visited: dict[tuple[int, Use, Names], Any] = {}
        self._waiting: list[tuple[Any, Use, Names, str]] = []

    def visit(self, value: Any, use: Use, names: Names, label: str) -> None:
        self._waiting.append((value, use, names, label))
        while self._waiting:
            self._expand(*self._waiting.pop())

    def visit_entry(self, owner: Any, key: Any, use: Use, names: Names, label: str) -> None:
        self.visit(self._entry(owner, key, label), use, names, label)

    def survivors(self) -> list[Seen]:
        """Forgets the objects that the step made for itself and dropped: those that only this snapshot still holds."""
        self._visited.clear()
        self.functions.clear()
        unheld = _references(Seen([]))
        while dead := [key for key, seen in self.seen.items() if _references(seen) <= unheld]:
            for key in dead:
                del self.seen[key]
        return list(self.seen.values())

    def forget(self) -> None:
        for table in (self.seen, self.functions, self._visited):
            table.clear()

    def _of(self, target: Any, label: str) -> Seen:
        if (seen := self.seen.get(id(target))) is None:
            seen = self.seen[id(target)] = Seen(target, label=label)
        seen.label = min(seen.label, label, key=len)
        return seen

    def _entry(self, owner: Any, key: Any, label: str) -> Any:
        seen = self._of(owner, label)
        value = look_up(owner, key)
        seen.entries.setdefault(key, (value, label))
        return value

    def _expand(self, value: Any, use: Use, names: Names, label: str) -> None:
        if value is MISSING or is_plain(value) or (id(value), use, names) in self._visited:
            return
        self._visited[id(value), use, names] = value
        kind = value.__class__  # which sees through a weak proxy
        if issubclass(kind, Tensor):
            if vars(value) or names is None or not all(hasattr(kind, name) for name in use.attributes):
                self._waiting.append((vars(value), WHOLE, names, f"vars({label})"))  # the user's own attributes
            return self._tensor(value, label)
        if str(kind.__module__).startswith(_MACHINERY) or issubclass(kind, (io.IOBase, logging.Logger)):
            return
        if kind is ModuleType and value.__name__ == "torch":
            self._waiting.append((value.default_generator, WHOLE, names, "torch"))
        for name, inner in use.attributes.items():
            self._attribute(value, name, inner, names, label)
        if use.length and issubclass(kind, (dict, *_SEQUENCES)):
            self._length(value, label)
        for key, inner in use.items.items():
            self._item(value, key, inner, names, label)
        if use is WHOLE:
            self._whole(value, kind, names, label)
        elif use.escapes:
            self._waiting.append((value, WHOLE, names, label))

    def _tensor(self, x: Tensor, label: str) -> None:
        if x.storage.buffer.address is not None and x.node is None and x.dtype.is_floating_point:
            self._entry(x, "_requires_grad", f"{label}.requires_grad")
            hooks = self._entry(x, "hooks", f"the hooks of {label}")
            self._waiting.append((hooks, WHOLE, frozenset(), f"the hooks of {label}"))

    def _attribute(self, owner: Any, name: str, use: Use, names: Names, label: str) -> None:
        """Follows Python's own search: the instance's dict, and the classes."""
        full = f"{label}.{name}"
        is_class = isinstance(owner, type)
        if not is_class and (fields := _fields(owner)) is not None:
            if type(owner).__weakrefoffset__:
                self.instances[id(owner)] = weakref.ref(owner)
            self._waiting.append((self._entry(fields, name, full), use, names, full))
        for kind in owner.__mro__ if is_class else owner.__class__.__mro__:
            fixed = kind.__flags__ & _IMMUTABLE_TYPE
            found = vars(kind).get(name, MISSING)
            if not fixed and (found is not MISSING or not str(kind.__module__).startswith("gpulab.")):
                self._entry(kind, name, f"{kind.__name__}.{name}")
            if found is MISSING:
                continue
            if isinstance(found, (MemberDescriptorType, GetSetDescriptorType)) and not is_class:
                return self._slot(owner, name, use, names, label)
            self._waiting.append((found, use, names, full))
            # A method in Python is watched when it runs. A built-in one can do anything with its object.
            if isinstance(found, classmethod) or (fixed and kind is not object and not isinstance(owner, ModuleType)):
                self._waiting.append((owner, WHOLE, names, label))

    def _slot(self, owner: Any, name: str, use: Use, names: Names, label: str) -> None:
        value = getattr(owner, name, MISSING)
        if (is_plain(value) or value is getattr(owner, name, MISSING)) and not isinstance(owner, (dict, type)):
            self._waiting.append((self._entry(owner, name, f"{label}.{name}"), use, names, f"{label}.{name}"))
        else:  # it is made anew for each look, as an array's transpose is
            self._waiting.append((owner, WHOLE, names, label))

    def _item(self, owner: Any, key: Any, use: Use, names: Names, label: str) -> None:
        full = f"{label}[{key!r}]"
        if isinstance(owner, dict):
            self._waiting.append((self._entry(owner, key, full), use, names, full))
        elif isinstance(owner, (list, tuple)) and isinstance(key, int) and -len(owner) <= key < len(owner):
            self._contents(owner, label)
            self._waiting.append((owner[key], use, names, full))
        elif not isinstance(getattr(owner.__class__, "__getitem__", None), FunctionType):
            self._waiting.append((owner, WHOLE, names, label))

    def _length(self, container: Any, label: str) -> Seen:
        seen = self._of(container, label)
        seen.length = len(container) if seen.length is None else seen.length
        return seen

    def _contents(self, container: Any, label: str) -> Iterable[Any]:
        if len(container) > _MOST_ITEMS:
            self._of(container, label).trouble = f"it reads `{label}`, which is too long to compare at every step"
            return ()
        if not isinstance(container, (tuple, frozenset)) and (seen := self._length(container, label)).items is None:
            seen.items = list(container)
        return container

    def _whole(self, value: Any, kind: type, names: Names, label: str) -> None:
        if isinstance(value, dict):
            for key in self._contents(value, label):
                self._item(value, key, WHOLE, names, label)
        elif isinstance(value, _SEQUENCES):
            for i, item in enumerate(self._contents(value, label)):
                self._waiting.append((item, WHOLE, names, f"{label}[{i}]"))
        elif kind is FunctionType:
            self.functions.setdefault(value.__code__, []).append(value)
            self._entry(value, "__code__", label)
            parts = value.__defaults__, value.__kwdefaults__, vars(value).get("__wrapped__")
            self._waiting += [(part, WHOLE, frozenset(), label) for part in parts]
            names = None if names is None else names & vars(value).keys()
        elif kind in (MethodType, classmethod, staticmethod):
            self._waiting.append((value.__func__, WHOLE, names, label))
        elif issubclass(kind, functools.partial):
            self._waiting += [(part, WHOLE, frozenset(), label) for part in (value.func, value.args, value.keywords)]
        elif kind is weakref.ref and names is not None:
            self._waiting.append((value(), WHOLE, names, label))
        elif (read := _reader(kind)) is not None:
            return self._by_value(value, read, label)
        elif hasattr(kind, "__next__"):
            self._of(value, label).trouble = f"it uses the iterator `{label}`"
        if kind in (MethodType, BuiltinMethodType) or (callable(value) and "cython" in kind.__name__):
            owner = getattr(value, "__self__", None)
            if not isinstance(owner, ModuleType) and not isinstance(getattr(value, "__func__", None), FunctionType):
                self._waiting.append((owner, WHOLE, names, label))
        elif not kind.__flags__ & _IMMUTABLE_TYPE or _fields(value) is not None or isinstance(value, type):
            self._named_attributes(value, names, label)

    def _named_attributes(self, value: Any, names: Names, label: str) -> None:
        is_class = isinstance(value, type)
        fields = None if is_class else _fields(value)
        classes = [
            kind for kind in (value if is_class else value.__class__).__mro__ if not kind.__flags__ & _IMMUTABLE_TYPE
        ]
        present = {name for namespace in (fields or (), *map(vars, classes)) for name in namespace}
        if names is None:
            wanted = set() if isinstance(value, ModuleType) else {name for name in present if not name.startswith("__")}
        else:  # an autograd Function's class is handed to gpulab, which picks the methods
            wanted = present & (names | {"forward", "backward"} if is_class else names)
        if fields is not None and not isinstance(value, (ModuleType, FunctionType)):
            self._length(fields, f"the attributes of {label}")  # it may gain one
        for name in wanted:
            self._attribute(value, name, WHOLE, names, label)

    def _by_value(self, value: Any, read: Callable[[Any], Any], label: str) -> None:
        seen = self._of(value, label)
        if read is _array_contents and np.prod(getattr(value, "shape", 0)) * 4 > _MOST_ARRAY_BYTES:
            seen.trouble = f"it reads `{label}`, an array too large to compare at every step; make it a tensor"
        elif seen.read is None:
            seen.read, seen.reading, seen.is_generator = read, read(value), read is _generator_state


def _references(seen: Seen) -> int:
    return sys.getrefcount(seen.target)


def _fields(value: Any) -> dict[str, Any] | None:
    return vars(value) if value.__class__.__dictoffset__ or isinstance(value, threading.local) else None


def _reader(kind: type) -> Callable[[Any], Any] | None:
    """How to compare an object whose state lies outside Python's reach."""
    is_torch_generator = kind.__name__ == "Generator" and str(kind.__module__).startswith("torch")
    if is_torch_generator or issubclass(kind, (np.random.RandomState, np.random.Generator, np.random.BitGenerator)):
        return _generator_state
    if issubclass(kind, (bytearray, array.array, memoryview)):
        return bytes
    return _array_contents if hasattr(kind, "__array__") else None


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)
    elif isinstance(generator, (np.random.Generator, np.random.BitGenerator)):
        state = (generator.bit_generator if isinstance(generator, np.random.Generator) else generator).state
    else:
        state = generator.get_state().numpy()
    with np.printoptions(threshold=sys.maxsize):
        return repr(state)


def _array_contents(values: Any) -> Any:
    found = as_array(values)[0] if hasattr(values, "detach") else np.asarray(values)
    return found.shape, found.dtype, found.tobytes()
