"""Write the notebooks of the course on kernels into a folder, and open JupyterLab there.

A notebook that is there already is never overwritten. Arguments after -- go to JupyterLab.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from gpulab.cli.lab import open_lab
from gpulab.course import Lesson, mark, open_lessons
from gpulab.errors import ShaderError
from gpulab.runs.terminal import command


def add_lessons(parser: argparse.ArgumentParser) -> None:
    about = "a Python file of exercises, or a built-in lesson's number; may be repeated (default: the whole course)"
    parser.add_argument("--lesson", action="append", default=[], help=about)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", type=Path, default=Path("gpulab-course"), help="default: %(default)s")
    add_lessons(parser)
    parser.add_argument("--solved", action="store_true", help="notebooks with the model solutions filled in")
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.add_argument("--verify", action="store_true", help="only check that solutions pass and starters do not")
    parser.add_argument("jupyter", nargs="*", metavar="-- ARGUMENT", help="for JupyterLab, such as -- --port 8890")


@command
def run(arguments: argparse.Namespace) -> int:
    from gpulab.course.handouts import hand_out, notebook_name  # late: nbformat is slow to import

    lessons = open_lessons(arguments.lesson)
    if arguments.verify:
        return int(sum(map(_verify, lessons)) > 0)
    folder = arguments.folder.expanduser().resolve()
    new = hand_out(lessons, folder, arguments.solved)
    print(f"The notebooks are in {folder} ({len(new)} new); any that were there are untouched.", flush=True)
    if not arguments.copy_only:
        open_lab(folder, notebook_name(lessons[0], arguments.solved), arguments.jupyter)
    return 0


def _verify(lesson: Lesson) -> int:
    """Prints what each solution spends, which is what a teacher sets a budget by, and returns the number of faults."""
    faults = 0
    for exercise in lesson.exercises:
        part = "starter"
        try:
            starter, part = mark(exercise, exercise.starter), "solution"
            solution = mark(exercise, lesson.solution(exercise))
        except (ShaderError, FileNotFoundError, ValueError) as error:  # the last, as from a faulty reference
            reason = str(error).removeprefix(f"{exercise.name}: ")
            print(f"The {part} of {exercise.name} cannot be marked: {reason}", flush=True)
            faults += 1
            continue
        verdict = "passes already, so there is nothing to do" if starter else f"gets {starter.headline}"
        print(f"The solution to {solution!r}\n  The starter {verdict}.", flush=True)
        faults += bool(starter) or not solution
    return faults
