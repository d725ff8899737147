"""A lesson is one Python file of exercises, and becomes one notebook. Its docstring is the introduction."""

from __future__ import annotations

import os
import runpy
import traceback
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from gpulab.course.exercise import Exercise

BUILT_IN = Path(__file__).with_name("lessons")


class Lesson:
    """The exercises that a file assigns at its top level, in their order."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        try:
            names = runpy.run_path(str(self.path))
        except Exception as error:
            frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == str(self.path)]
            place = f", line {frames[-1].lineno}" if frames else ""
            raise ValueError(f"{path}{place}: {type(error).__name__}: {error}") from error
        self.introduction: str = (names["__doc__"] or f"# {self.path.stem}").strip()
        self.exercises = list({id(each): each for each in names.values() if isinstance(each, Exercise)}.values())
        if not self.exercises:
            raise ValueError(f"{path} has no exercises; assign each to a name, as in `first = Exercise(...)`")

    @property
    def is_built_in(self) -> bool:
        return self.path.parent == BUILT_IN.resolve()

    def solution(self, exercise: Exercise) -> str:
        """The model answer. It is kept apart, because students get the lesson's own file."""
        path = self.path.with_name("solutions") / f"{exercise.name}.comp"
        if not path.is_file():
            raise FileNotFoundError(f"{exercise.name} has no model solution; write it in {path}")
        return path.read_text(encoding="utf-8-sig").strip()


def open_lessons(names: Iterable[str | os.PathLike[str]] = ()) -> list[Lesson]:
    """Each name is a file, or the number or the name of a built-in lesson. With none, it is the whole course."""
    built_in = sorted(BUILT_IN.glob("[0-9]*.py"))
    known = {key: path for path in built_in for key in (path.stem, *path.stem.split("_", 1))}
    paths = [known.get(str(name), Path(name).expanduser()) for name in names] or built_in
    if missing := [path for path in paths if not path.is_file()]:
        choices = ", ".join(path.stem for path in built_in)
        raise FileNotFoundError(f"there is no lesson {missing[0]}; name a Python file, or one of {choices}")
    lessons = [Lesson(path) for path in dict.fromkeys(paths)]
    uses = Counter(exercise.name for lesson in lessons for exercise in lesson.exercises)
    if twice := [name for name, count in uses.items() if count > 1]:
        raise ValueError(f"two exercises are called {twice[0]}")
    return lessons


def exercises_of(lessons: Iterable[Lesson]) -> dict[str, Exercise]:
    return {exercise.name: exercise for lesson in lessons for exercise in lesson.exercises}
