"""`%%gpulab exercise`."""

from __future__ import annotations

import argparse
from typing import Any

from IPython.core.error import UsageError

from gpulab.course import Exercise, handing_in, mark, open_lessons
from gpulab.course.lesson import exercises_of
from gpulab.errors import type_name
from gpulab.kernels import Kernel
from gpulab.kernels.pairing import forward_of
from gpulab.notebook.html import theme
from gpulab.notebook.magics import answered, kernel_cells, session
from gpulab.notebook.magics.commands import Command
from gpulab.notebook.views.exercise_view import result_parts


def _configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the exercise; a cell's kernel gets a variable of this name")
    parser.add_argument("kernel", nargs="?", help="with a single %%, a kernel that was made elsewhere (default: NAME)")
    parser.add_argument("--lesson", metavar="FILE", help="your teacher's file of exercises")


def _find(name: str, lesson: str | None) -> Exercise:
    try:
        known = exercises_of(open_lessons([lesson] if lesson else []))
    except FileNotFoundError:
        raise UsageError(f"there is no {lesson} here; keep that file in the same folder as this notebook") from None
    if name not in known:
        raise UsageError(f"there is no exercise {name}. The exercises are: {', '.join(known)}")
    return known[name]


def _exercise(arguments: argparse.Namespace, cell: str | None, shell: Any) -> None:
    name = str(arguments.name)
    exercise = None if handing_in.is_grading() else _find(name, arguments.lesson)
    if cell is None:
        kernel = forward_of(session.evaluate(str(arguments.kernel or name), shell))
        if not isinstance(kernel, Kernel):
            raise UsageError(f"an answer is a gl.Kernel, not a {type_name(kernel)}")
        kernel.refuse_stale()
    elif arguments.kernel:
        raise UsageError(f"the cell is the answer; to hand in {arguments.kernel}, write %gpulab with a single %")
    else:
        kernel, _ = kernel_cells.make(name, kernel_cells.listing_of(cell), True, shell)
    if exercise is None:
        handing_in.hand_in(name, kernel)
    else:
        answered.exercises[kernel] = exercise
        result = mark(exercise, kernel)
        theme.show(*result_parts(result), text=repr(result))


COMMANDS = [
    Command(
        "exercise",
        "answer an exercise of the course, and have its values, races and budget checked",
        _exercise,
        _configure,
        form="either",
        completions=lambda: list(exercises_of(open_lessons())),
    )
]
