"""Writes the notebooks that students work in."""

from __future__ import annotations

import os
from pathlib import Path

from nbformat import v4

from gpulab.course.lesson import Lesson
from gpulab.filesystem import replacing

_SETUP = "%load_ext gpulab\nimport gpulab as gl"
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def notebook_name(lesson: Lesson, solved: bool) -> str:
    return f"{lesson.path.stem}{'_solved' * solved}.ipynb"


def notebook_text(lesson: Lesson, solved: bool) -> str:
    option = "" if lesson.is_built_in else f' --lesson "{lesson.path.name}"'
    cells = [v4.new_markdown_cell(lesson.introduction), v4.new_code_cell(_SETUP)]
    for exercise in lesson.exercises:
        source = lesson.solution(exercise) if solved else exercise.starter
        cells.append(v4.new_markdown_cell(f"## {exercise.title}\n\n{exercise.text}\n\n**Budget:** {exercise.budget}."))
        cells.append(v4.new_code_cell(f"%%gpulab exercise {exercise.name}{option}\n{source}"))
        cells += [v4.new_code_cell(exercise.afterwards)] * bool(exercise.afterwards)
    return v4.writes(v4.new_notebook(cells=cells, metadata={"kernelspec": _KERNEL})) + "\n"


def hand_out(lessons: list[Lesson], folder: Path, solved: bool = False) -> list[Path]:
    """Writes the notebooks that the folder lacks, and returns them. A teacher's lesson is copied beside its own."""
    files = {folder / notebook_name(lesson, solved): notebook_text(lesson, solved).encode() for lesson in lessons}
    if len(files) < len(lessons):
        raise ValueError("two of the lessons have the same file name, and so would their notebooks")
    new = [path for path in files if not os.path.lexists(path)]
    for lesson in lessons:
        copy = folder / lesson.path.name
        if not lesson.is_built_in and copy.resolve() != lesson.path:
            _write(copy, lesson.path.read_bytes())  # always, so that students' checks are the teacher's latest
    for path in new:
        _write(path, files[path])
    return new


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)
