"""Where a dispatch came from: the user's line, the layer and the phase of the step."""

from __future__ import annotations

import os
import sys
import threading
from pathlib import Path
from typing import NamedTuple

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_GO_BETWEENS = "contextlib.py", "interactiveshell.py"  # the second calls a magic from its cell
_internal_files: dict[str | None, bool] = {None: False}


class Origin(NamedTuple):
    file: str
    line: int
    layer: str
    phase: str  # forward, backward, optimizer or transfer


class Scope(threading.local):
    """What this thread is doing. `place` overrides the user's line: backward work is blamed on its forward line."""

    layer = ""
    phase = "forward"
    place: tuple[str, int] | None = None


scope = Scope()


def current_origin() -> Origin:
    file, line = scope.place or users_line()
    return tuple.__new__(Origin, (file, line, scope.layer, scope.phase))  # twice as quick


def users_line() -> tuple[str, int]:
    """The innermost line on the stack that is not gpulab's own."""
    frame = sys._getframe(2)
    while True:
        file = frame.f_globals.get("__file__")  # reading f_code would call every audit hook, and filelock adds one
        internal = _internal_files.get(file)
        if internal is None:
            internal = _internal_files[file] = str(file).startswith(_PACKAGE) or str(file).endswith(_GO_BETWEENS)
        if not internal or (caller := frame.f_back) is None:
            return frame.f_code.co_filename, frame.f_lineno
        frame = caller


class phase:
    """Labels the dispatches inside as `name`, all from the line that entered it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        self._outer = scope.phase, scope.layer, scope.place
        scope.phase, scope.place = self.name, scope.place or users_line()

    def __exit__(self, *error: object) -> None:
        scope.phase, scope.layer, scope.place = self._outer
