"""Grades a folder of students' notebooks."""

from __future__ import annotations

import contextlib
import math
import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from gpulab.course.answers import Answer, read_script
from gpulab.course.examiner import Examiner, Mark
from gpulab.course.exercise import Exercise
from gpulab.course.grades import NOT_ATTEMPTED, Grades, Student
from gpulab.course.lesson import exercises_of, open_lessons

SECONDS = 60.0


def grade(
    folder: str | os.PathLike[str],
    lessons: Iterable[str | os.PathLike[str]] = (),
    *,
    seconds: float = SECONDS,
    device: str | int | None = None,
    watch: Callable[[Grades], object] = lambda grades: None,
) -> Grades:
    """Marks each notebook in `folder`, and each folder of notebooks there, as one student's. It runs their code.

    `lessons` are files or built-in lessons, by default the whole course. Each answer, and each cell that has to be run,
    gets `seconds`. `watch` is called with the grades so far, after each student.
    """
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a number above zero, not {seconds}")
    students = _students(Path(folder).expanduser())
    opened = open_lessons([lessons] if isinstance(lessons, (str, os.PathLike)) else lessons)
    exercises = exercises_of(opened)
    grades = Grades(list(exercises))
    with contextlib.closing(Examiner(opened, seconds, device)) as examiner:
        examiner.start()
        for name, notebooks in students:
            answers, remarks = _collect(notebooks, exercises, seconds, device)
            marks = {
                key: examiner.mark(answers[key]) if key in answers else Mark(0, NOT_ATTEMPTED) for key in exercises
            }
            grades.students.append(Student(name, marks, remarks))
            watch(grades)
    return grades


def _students(folder: Path) -> list[tuple[str, list[Path]]]:
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")

    def is_meant(path: Path) -> bool:
        return not any(part.startswith(".") or part == "__MACOSX" for part in path.relative_to(folder).parts)

    found = []
    for entry in filter(is_meant, folder.iterdir()):
        paths = sorted(filter(is_meant, entry.rglob("*"))) if entry.is_dir() else [entry]
        notebooks = [path for path in paths if path.suffix.lower() == ".ipynb" and path.is_file()]
        if notebooks or entry.is_dir():  # a student whose folder has none still gets a row
            name = os.fsencode(entry.name if entry.is_dir() else entry.stem).decode(errors="replace")
            found.append((unicodedata.normalize("NFC", name), notebooks))  # macOS keeps accents apart from letters
    if not any(notebooks for _, notebooks in found):
        raise FileNotFoundError(f"{folder} has no notebooks; it needs one, or a folder of them, for each student")
    return sorted(found, key=lambda each: (unicodedata.normalize("NFD", each[0]).casefold(), each[1]))


def _collect(
    notebooks: list[Path], exercises: Mapping[str, Exercise], seconds: float, device: str | int | None
) -> tuple[dict[str, Answer], list[str]]:
    """The last answer to each exercise that is more than its starter, and remarks."""
    answers: dict[str, Answer] = {}
    remarks, unknown = ["no notebook"] * (not notebooks), dict[str, None]()
    for path in notebooks:
        script = read_script(path, seconds, device)
        remarks += [f"{path.name}: {remark}" for remark in script.remarks]
        unknown |= {each.exercise: None for each in script.answers if each.exercise not in exercises}
        own = {
            each.exercise: each
            for each in script.answers
            if each.exercise in exercises and (each.constants or not exercises[each.exercise].is_untouched(each.source))
        }
        if again := [name for name, answer in own.items() if answers.get(name, answer) != answer]:
            remarks.append(f"{path.name}: its {', '.join(again)} counted, and not an earlier notebook's")
        answers |= own
    if unknown and not answers:
        remarks.append(f"has only exercises of lessons that were not named: {', '.join(unknown)}")
    return answers, remarks
