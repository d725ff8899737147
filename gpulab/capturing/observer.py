"""Watches the Python of a step while it is recorded: what it reads, and what it does that a replay could not repeat."""

from __future__ import annotations

import datetime
import functools
import gc
import io
import os
import random
import sys
import sysconfig
import time
from collections.abc import Callable
from enum import Enum, auto
from types import CodeType, FrameType, FunctionType
from typing import Any

from gpulab.capturing.bytecode import Use, uses_of
from gpulab.capturing.guards import MISSING
from gpulab.capturing.snapshot import WHOLE, Snapshot

_STANDARD_LIBRARY = sysconfig.get_path("stdlib"), "<frozen"
_LIBRARIES = "numpy", "ml_dtypes", "torch", "platformdirs"  # that ops themselves call
# Standard modules that look inside the objects that they are given.
_READERS = {"collections", "copy", "dataclasses", "os", "queue", "json", "pickle", "configparser"}
_LAYERS = "gpulab.distributions", "gpulab.nn.", "gpulab.models.", "gpulab.building.net", "gpulab.kernels.layers"
_TOOLS = "gpulab.runs.", "gpulab.inspect.", "gpulab.notebook."
_OUTSIDE_WORLD: dict[Any, str] = {
    **dict.fromkeys([print, input], "it prints"),
    **dict.fromkeys([open, os.stat, os.listdir], "it uses a file"),
    **dict.fromkeys([time.time, time.time_ns, time.perf_counter, time.monotonic], "it reads the clock"),
    os.urandom: "it draws random numbers on the host",
}


class Code(Enum):
    WATCHED = auto()  # the user's, and layers, whose attributes are the user's to change
    LIBRARY = auto()  # called from watched code: only what it does to the world counts
    OWN = auto()  # gpulab's, which guards its own state
    IMPORT = auto()  # whatever an import runs, which happens once


class Observer:
    """A profiling hook. As each watched function starts, the snapshot takes in all that its code can reach."""

    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.trouble: str | None = None
        self._stack: list[tuple[Code, CodeType | None]] = [(Code.OWN, None)]
        self._paused = False
        self._entered: set[CodeType] = set()
        self._inner: set[CodeType] = set()  # functions that the step defines itself, whose variables are covered

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.snapshot.visit(function, WHOLE, frozenset(), getattr(function, "__name__", "the function"))
        before, was_collecting = sys.getprofile(), gc.isenabled()
        gc.disable()  # a collection runs other people's callbacks, which would pass for part of the step
        sys.setprofile(self._event)
        try:
            return function(*args, **kwargs)
        finally:
            self.stop()
            if was_collecting:
                gc.enable()
            if hasattr(before, "enable"):  # cProfile, before Python 3.12
                before.enable()  # type: ignore[union-attr]
            else:
                sys.setprofile(before)

    def stop(self) -> None:
        if sys.getprofile() == self._event:
            sys.setprofile(None)

    def unwatched(self, action: Callable[[], None]) -> None:
        """Runs Python that every replay runs again."""
        before, self._paused = self._paused, True
        try:
            action()
        finally:
            self._paused = before

    def note(self, owner: Any, *names: str) -> None:
        """Guards attributes, or entries of a dict, that unwatched code depends on; with no names, the object."""
        if not names:
            self.snapshot.visit(owner, WHOLE, frozenset(), f"a {type(owner).__name__}")
        for name in () if self._paused else names:
            fields = owner if isinstance(owner, dict) else vars(owner)
            self.snapshot.visit_entry(fields, name, WHOLE, frozenset(), f"{type(owner).__name__}.{name}")

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            self._enter(frame)
        elif event == "return":
            if len(self._stack) > 1:
                self._stack.pop()
            kind, code = self._stack[-1]
            if kind is Code.WATCHED and code and self.trouble is None:
                self.snapshot.visit(argument, WHOLE, uses_of(code).names, f"{frame.f_code.co_name}()")
        elif event == "c_call" and self._stack[-1][0] in (Code.WATCHED, Code.LIBRARY) and self.trouble is None:
            self.trouble = _effect_of(argument)

    def _enter(self, frame: FrameType) -> None:
        module, caller = str(frame.f_globals.get("__name__")), self._stack[-1][0]
        if caller is Code.IMPORT or module.startswith(("importlib", "_frozen_importlib")):
            self._stack.append((Code.IMPORT, None))
            return
        kind = _kind_of(module, frame.f_globals.get("__file__"))
        if (
            kind is Code.OWN
            or (kind is Code.LIBRARY and caller is Code.OWN)
            or self.trouble is not None
            or self._paused
        ):
            if caller is Code.WATCHED and module.startswith(_TOOLS):
                self.trouble = self.trouble or f"it calls {frame.f_code.co_name}()"
            self._stack.append((Code.OWN, None))
            return
        code = frame.f_code
        if code.co_name == "__del__":
            kind = Code.OWN
        self._stack.append((kind, code))
        if kind is Code.WATCHED:
            self._read(frame, code)
        elif caller is Code.WATCHED and module.partition(".")[0] in _READERS:
            for name, value in frame.f_locals.items():
                self.snapshot.visit(value, WHOLE, None, name)

    def _read(self, frame: FrameType, code: CodeType) -> None:
        uses, snapshot, variables = uses_of(code), self.snapshot, frame.f_locals
        if code not in self._entered:
            self._entered.add(code)
            self._inner.update(constant for constant in code.co_consts if isinstance(constant, CodeType))
            is_own = str(frame.f_globals.get("__name__")).startswith("gpulab.")  # whose globals stay as they are
            for name, use in () if is_own else uses.globals.items():
                snapshot.visit_entry(frame.f_globals, name, use, uses.names, name)
            for name in uses.imports:
                snapshot.visit(sys.modules.get(name), WHOLE, uses.names, name)
        owner = variables.get("self")
        if owner is not None and "." in code.co_qualname:  # whoever called it, this method may be replaced
            snapshot.visit(owner, _method_use(code.co_name), frozenset(), type(owner).__name__)
        for name, use in uses.variables.items():
            label = type(owner).__name__ if name == "self" else name
            snapshot.visit(variables.get(name, MISSING), use, uses.names, label)
        if code.co_freevars and code not in self._inner:
            for function in self._closures(code, variables):
                for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                    snapshot.visit_entry(cell, "cell_contents", _NOTHING, uses.names, name)

    def _closures(self, code: CodeType, variables: Any) -> list[FunctionType]:
        """A frame has its variables' values but not their cells, which only the function has."""

        def running(functions: list[Any]) -> list[FunctionType]:
            return [each for each in functions if type(each) is FunctionType and _has_cells(each, variables)]

        known = self.snapshot.functions.setdefault(code, [])
        if not running(known):
            known += running(gc.get_referrers(code))
        return running(known)


_NOTHING = Use()


@functools.lru_cache(maxsize=256)
def _method_use(name: str) -> Use:
    return Use(attributes={name: WHOLE})


def _has_cells(function: FunctionType, variables: Any) -> bool:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    try:
        return all(name not in variables or cell.cell_contents is variables[name] for name, cell in cells)
    except ValueError:
        return False


@functools.lru_cache(maxsize=4096)
def _kind_of(module: str, file: str | None) -> Code:
    package = module.partition(".")[0]
    if package == "gpulab":
        return Code.WATCHED if module.startswith(_LAYERS) and module != "gpulab.nn.module" else Code.OWN
    is_standard = package in sys.stdlib_module_names and (file is None or file.startswith(_STANDARD_LIBRARY))
    return Code.LIBRARY if is_standard or package in _LIBRARIES or module.startswith("namedtuple_") else Code.WATCHED


def _effect_of(function: Any) -> str | None:
    """What a built-in function does that a replay would leave out."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, random.Random):
        return _OUTSIDE_WORLD[os.urandom]
    if isinstance(owner, io.IOBase) and not isinstance(owner, (io.StringIO, io.BytesIO)):
        return _OUTSIDE_WORLD[open]
    if owner is datetime.datetime and function.__name__ in ("now", "today", "utcnow"):
        return _OUTSIDE_WORLD[time.time]
    return _OUTSIDE_WORLD.get(function)
