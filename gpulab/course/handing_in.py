"""Inside a notebook that is being graded, an exercise leaves its kernel for the grader and marks nothing.

It goes into a file, because an output that is still on its way is lost when the process crashes.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from gpulab.course.answers import Answer
from gpulab.kernels import Kernel

VARIABLE = "GPULAB_ANSWERS"  # names the file


def is_grading() -> bool:
    return VARIABLE in os.environ


def hand_in(exercise: str, kernel: Kernel) -> None:
    with open(os.environ[VARIABLE], "a", encoding="utf-8") as file:
        print(json.dumps([exercise, kernel.source, kernel.fixed]), file=file)


def take(path: Path) -> Iterator[Answer]:
    """What was handed in since the last call. The notebook could have written anything, so its form is checked."""
    with path.open("ab+") as file:
        file.seek(0)
        lines = file.readlines()
        file.truncate(0)
    for line in lines:
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(line):
                case [str(exercise), str(source), dict(fixed)]:
                    if all(isinstance(value, int | float) for value in fixed.values()):
                        yield Answer(exercise, source, tuple(fixed.items()))
