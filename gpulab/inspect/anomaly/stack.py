"""Finds the call that a listener is being told of, since a dispatch does not carry its caller's arguments."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from gpulab.runtime.origin import users_line


def outermost_call(function: Callable[..., Any]) -> FrameType | None:
    """The frame of this thread's first call of the function that is still running."""
    found, frame = None, sys._getframe().f_back
    code = inspect.unwrap(function).__code__  # its own, also while `gl.values` diverts it
    while frame is not None:
        found = frame if frame.f_code is code else found
        frame = frame.f_back
    return found


def line_called_from(module: ModuleType) -> tuple[str, int] | None:
    """The user's innermost line, if it is in code that this module has called."""
    place, frame = users_line(), sys._getframe().f_back
    has_passed_it = False
    while frame is not None:
        if frame.f_globals is vars(module):
            return place if has_passed_it else None
        has_passed_it = has_passed_it or (frame.f_lineno == place[1] and frame.f_code.co_filename == place[0])
        frame = frame.f_back
    return None


def arguments_of(frame: FrameType) -> list[Any]:
    """The values of its parameters in order, with *args and **kwargs last."""
    names, rest, keywords, values = inspect.getargvalues(frame)
    return [values[name] for name in (*names, rest, keywords) if name is not None]
