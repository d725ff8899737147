"""Describes a model, a loss or a stream of batches without running it, in a way that is the same in every process.

The user's own code is described by its instructions, and by every value that it names: attributes, closures, globals.
A library's is described by its name, so that a checkpoint outlasts an upgrade.
"""

from __future__ import annotations

import argparse
import contextlib
import dis
import enum
import functools
import inspect
import os
import sys
import sysconfig
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gpulab.dtypes import DType
from gpulab.nn.module import Module
from gpulab.optim.lr_scheduler import LRScheduler
from gpulab.tensors.tensor import Tensor
from gpulab.training.columns import chunks
from gpulab.training.notes import own_attributes

_PLAIN = type(None), bool, int, float, complex, str, bytes, range, slice, DType, enum.Enum, os.PathLike
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ENTRIES = {"forward", "__call__", "__iter__", "__next__", "__getitem__", "__len__"}  # called without being named
# What counts of a library's object: the contents of a data loader, a kernel's source, a decorated function.
_CONTENTS = "dataset", "datasets", "tensors", "indices", "data", "targets", "batch_size", "source", "__wrapped__"
_BOOKKEEPING = set(vars(Module()))
_FILLERS = {"EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL", "RESUME"}
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
_LONGEST_TEXT, _MOST_ITEMS = 60, 16


def type_and_shape(dtype: DType, shape: tuple[int, ...]) -> str:
    return f"{'integer' if dtype.is_integer else dtype.name} {tuple(shape)}"


def checksum(values: Any, dtype: DType | None = None) -> int:
    """Of every element. Whole numbers count alike whatever their width; others are first rounded to `dtype`."""
    total = 0
    for part in chunks(values):
        kind = np.int64 if part.dtype.kind in "iu" else part.dtype if dtype is None else dtype.numpy
        total = zlib.crc32(np.ascontiguousarray(part, kind).reshape(-1).view(np.uint8).data, total)
    return total


class Describer:
    """`learned` are the tensors that a checkpoint holds, whose values are left out."""

    def __init__(self, learned: Iterable[Tensor] = ()) -> None:
        self.learned = {x.storage for x in learned}
        self.of_files: dict[int, tuple[Any, str]] = {}  # memory maps, which are read only once

    def describe(self, things: Mapping[str, Any]) -> dict[str, str]:
        """A short text for each thing, and for each value that it depends on."""
        return _Walk(self).through(things)

    def array(self, values: Any) -> str:
        if isinstance(values, Tensor) and values.storage in self.learned:
            return "learned"
        if id(values) in self.of_files:
            return self.of_files[id(values)][1]
        array: Any = values.detach() if hasattr(values, "detach") else np.asarray(values)
        if not isinstance(array, (Tensor, np.ndarray)):  # PyTorch's
            array = (array.float() if array.is_floating_point() else array).cpu().numpy()
        is_objects = isinstance(array, np.ndarray) and array.dtype == object
        text = f"{tuple(array.shape)} with checksum {checksum(_as_text(array) if is_objects else array):08x}"
        if isinstance(values, np.memmap):
            self.of_files[id(values)] = values, text
        return text


def _as_text(objects: Any) -> np.ndarray:
    return np.array([repr(each) if isinstance(each, _PLAIN) else type(each).__name__ for each in objects.flat])


def _is_users(thing: Any) -> bool:
    """For a function, a class or a Python module."""
    name = thing.__name__ if inspect.ismodule(thing) else thing.__module__ or "__main__"
    if name == "__main__":
        return True
    is_library = str(getattr(sys.modules.get(name), "__file__", "")).startswith(_LIBRARIES)
    return not is_library and name.partition(".")[0] not in ("gpulab", *sys.stdlib_module_names)


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _constant(value: Any) -> str:
    return str(sorted(map(repr, value))) if isinstance(value, (set, frozenset)) else repr(value)


class _Walk:
    def __init__(self, describer: Describer, seen: dict[int, Any] | None = None) -> None:
        self.describer, self.seen = describer, {} if seen is None else seen
        self.found: dict[str, str] = {}
        self.named = set(_ENTRIES)  # the names and strings that the code has
        self.assigned: set[str] = set()  # what the code itself sets is its state, and no setting
        self.waiting: list[tuple[str, dict[str, Any]]] = []  # attributes, which count once some code names them
        self.names_of: dict[str, str] = {}

    def through(self, things: Mapping[str, Any]) -> dict[str, str]:
        for path, value in things.items():
            self.visit(path, value)
        while due := [(path, rest, name) for path, rest in self.waiting for name in sorted(rest.keys() & self.named)]:
            for path, rest, name in due:
                self.visit_named(path, name, rest.pop(name))
        return {path: text for path, text in self.found.items() if self.names_of.get(path) not in self.assigned}

    def visit_named(self, path: str, name: str, value: Any) -> None:
        if name not in self.assigned:
            self.names_of[f"{path}: {name}"] = name
            self.visit(f"{path}: {name}", value)

    def visit(self, path: str, value: Any) -> None:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, _PLAIN):
            self.found[path] = _short(repr(value))
            self.named.update([value] if isinstance(value, str) else ())
        elif isinstance(value, (types.FunctionType, type, types.ModuleType)) and not _is_users(value):
            self.found[path] = value.__name__.rpartition(".")[2]
        elif id(value) in self.seen and not (isinstance(value, tuple) and len(value) <= _MOST_ITEMS):
            self.found[path] = self.seen[id(value)][1]
        else:
            self.seen[id(value)] = value, "itself"
            self.found[path] = self._open(path, value)
            self.seen[id(value)] = value, self.found[path]

    def _open(self, path: str, value: Any) -> str:
        if isinstance(value, (Tensor, np.ndarray)) or hasattr(type(value), "detach") or hasattr(type(value), "iloc"):
            return self.describer.array(value)
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            self.waiting.append((path, dict(value)))
            return "a mapping"
        if isinstance(value, (set, frozenset)):
            return _short(_constant({each for each in value if isinstance(each, _PLAIN)}))
        if isinstance(value, (list, tuple, Mapping)):
            return self._items(path, list(value.items() if isinstance(value, Mapping) else value))
        if isinstance(value, types.FunctionType):
            return self._function(path, value)
        if isinstance(value, types.GeneratorType):
            frame = value.gi_frame
            return self._code(path, value.gi_code, frame.f_globals, frame.f_locals) if frame else "a generator"
        if isinstance(value, (type, types.ModuleType)):
            self.waiting.append((path, _class_attributes(value) if isinstance(value, type) else dict(vars(value))))
            return value.__name__
        self._object(path, value)
        return value.__name__ if inspect.isbuiltin(value) else type(value).__name__

    def _items(self, path: str, items: list[Any]) -> str:
        if all(isinstance(item, _PLAIN) for item in items):
            self.named.update(item for item in items if isinstance(item, str))
            return _short(repr(items))
        parts = {f"{path}[{position}]": item for position, item in enumerate(items)}
        if len(items) > _MOST_ITEMS:
            return f"{len(items)} items: {_short(str(list(_Walk(self.describer, self.seen).through(parts).values())))}"
        for name, item in parts.items():
            self.visit(name, item)
        return f"{len(items)} items"

    def _function(self, path: str, function: types.FunctionType) -> str:
        variables = {"defaults": function.__defaults__} | (function.__kwdefaults__ or {})
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # a variable that is not assigned yet
                variables[name] = cell.cell_contents
        variables.pop("__class__", None)
        return self._code(path, function.__code__, function.__globals__, variables)

    def _code(self, path: str, code: types.CodeType, scope: Mapping[str, Any], variables: Mapping[str, Any]) -> str:
        words, used = [], dict(variables)
        for step in _instructions(code):
            if step.opcode in dis.hasconst:
                words.append(_constant(step.argval))
                self.named.update([step.argval] if isinstance(step.argval, str) else ())
            elif step.opcode in dis.hasname:
                # The compiler spells an attribute's load in two ways, by whether it can see the import.
                words.append(f"{step.opname.partition('_')[0]} {step.argval}")
                self.named.add(step.argval)
            else:
                words.append(step.opname if step.opcode in dis.hasjrel else f"{step.opname} {step.arg}")
            if step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
                self.assigned.update([step.argval] if step.argval not in code.co_cellvars else ())
            elif step.opname == "LOAD_GLOBAL" and step.argval in scope:
                used.setdefault(step.argval, scope[step.argval])
        self.found[f"{path}: its code in {_PYTHON}"] = f"{zlib.crc32(str(words).encode()):08x}"
        for name, value in used.items():
            self.visit_named(path, name, value)
        return "a function of your own"

    def _object(self, path: str, value: Any) -> None:
        kind = type(value)
        attributes = own_attributes(value) if isinstance(value, Module) else dict(getattr(value, "__dict__", {}))
        wanted: Iterable[str] = ()
        if isinstance(value, Module):
            attributes = {name: each for name, each in attributes.items() if name not in _BOOKKEEPING}
            is_ours = any(not _is_users(base) for base in kind.__mro__ if base not in Module.__mro__)
            wanted = [name for name, x in attributes.items() if isinstance(x, Module) or (is_ours and name[0] != "_")]
        elif isinstance(value, LRScheduler):
            wanted = [name for name in attributes if name not in ("_last_lr", "_step_count", "_is_initial")]
        elif isinstance(value, (types.MethodType, functools.partial, property, staticmethod, classmethod)):
            names = "__self__", "__func__", "func", "args", "fget"
            attributes = {name: getattr(value, name) for name in names if hasattr(value, name)}
            wanted = attributes = attributes | getattr(value, "keywords", {})
        elif isinstance(value, Iterator) and kind.__module__ == "builtins":  # such as zip(xs, ys)
            with contextlib.suppress(TypeError):
                wanted = attributes = {"items": value.__reduce__()[1]}
        elif not _is_users(kind) and kind not in (types.SimpleNamespace, argparse.Namespace):
            wanted = attributes = {name: getattr(value, name) for name in _CONTENTS if hasattr(value, name)}
        for name in list(wanted):
            self.visit_named(path, name, attributes.pop(name))
        self.waiting.append((path, _class_attributes(kind) | attributes))


def _class_attributes(kind: type) -> dict[str, Any]:
    """Without `__init__`, whose work shows in the attributes."""
    found = {name: each for base in kind.__mro__[::-1] if _is_users(base) for name, each in vars(base).items()}
    return {name: each for name, each in found.items() if name in _ENTRIES or not name.startswith("__")}


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions inside it."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            yield from _instructions(step.argval)
        elif step.opname not in _FILLERS:
            yield step
