"""Finds the call that a listener is being told of, since a dispatch does not carry its caller's arguments."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def outermost_call(function: Callable[..., Any]) -> FrameType | None:
    """The frame of this thread's first call of the function that is still running."""
    found, frame = None, sys._getframe().f_back
    code = inspect.unwrap(function).__code__  # its own, also while `gl.values` diverts it
    while frame is not None:
        found = frame if frame.f_code is code else found
        frame = frame.f_back
    return found


def arguments_of(frame: FrameType) -> list[Any]:
    """The values of its parameters in order, with *args and **kwargs last."""
    names, rest, keywords, values = inspect.getargvalues(frame)
    return [values[name] for name in (*names, rest, keywords) if name is not None]
