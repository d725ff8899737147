"""The exercise that each kernel was last an answer to, so that its trace shows what its budget counted."""

from __future__ import annotations

import weakref
from typing import Any

from gpulab.course import Exercise
from gpulab.course.marking import as_counted
from gpulab.kernels import Kernel

exercises: weakref.WeakKeyDictionary[Kernel, Exercise] = weakref.WeakKeyDictionary()


def with_defaults(kernel: Kernel, settings: dict[str, Any]) -> dict[str, Any]:
    """Adds the exercise's sizes and inputs, unless the settings bring data of their own."""
    if kernel not in exercises or settings.keys() & {"inputs", *kernel.roles}:
        return settings
    return as_counted(exercises[kernel], kernel) | settings
