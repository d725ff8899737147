"""Where a dispatch came from: the user's line, the layer and the phase of the step."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_GO_BETWEENS = "contextlib.py", "interactiveshell.py"  # the second calls a magic from its cell
_internal_files: dict[str, bool] = {}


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
    return tuple.__new__(Origin, (*(scope.place or users_line()), scope.layer, scope.phase))  # twice as quick


def users_line() -> tuple[str, int]:
    """The innermost line on the stack that is not gpulab's own."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        file = frame.f_code.co_filename
        internal = _internal_files.get(file)
        if internal is None:
            internal = _internal_files[file] = file.startswith(_PACKAGE) or file.endswith(_GO_BETWEENS)
        if not internal:
            break
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Labels the dispatches inside as `name`, all from the line that entered it."""
    before = scope.phase, scope.layer, scope.place
    scope.phase, scope.place = name, scope.place or users_line()
    try:
        yield
    finally:
        scope.phase, scope.layer, scope.place = before
