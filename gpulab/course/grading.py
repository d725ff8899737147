"""Grades a folder of students' notebooks."""

from __future__ import annotations

import contextlib
import difflib
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from gpulab.course.answers import Answer, read_script
from gpulab.course.examiner import Examiner, Mark
from gpulab.course.exercise import Exercise
from gpulab.course.grades import NOT_ATTEMPTED, Grades, Student
from gpulab.course.lesson import exercises_of, open_lessons
from gpulab.course.submissions import Submission, find_submissions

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
    submissions = find_submissions(Path(folder).expanduser())
    opened = open_lessons([lessons] if isinstance(lessons, (str, os.PathLike)) else lessons)
    exercises = exercises_of(opened)
    grades = Grades(list(exercises))
    with contextlib.closing(Examiner(opened, seconds, device)) as examiner:
        examiner.start()
        for submission in submissions:
            answers, remarks = _collect(submission, exercises, seconds, device)
            marks = {
                key: examiner.mark(answers[key]) if key in answers else Mark(0, NOT_ATTEMPTED) for key in exercises
            }
            grades.students.append(Student(submission.student, marks, remarks))
            watch(grades)
    return grades


def _collect(
    submission: Submission, exercises: Mapping[str, Exercise], seconds: float, device: str | int | None
) -> tuple[dict[str, Answer], list[str]]:
    """The last answer to each exercise that is more than its starter, and remarks."""
    if not submission.notebooks:
        others = ", ".join(path.name for path in submission.others)
        return {}, ["no notebook" + f", only {others}" * bool(others)]
    answers: dict[str, Answer] = {}
    remarks, unknown, misplaced = list[str](), dict[str, None](), dict[str, str]()
    for path in submission.notebooks:
        script = read_script(path, seconds, device)
        remarks += [f"{path.name}: {remark}" for remark in script.remarks]
        misplaced |= {name: f"{path.name}: {name} {why}" for name, why in script.misplaced.items()}
        unknown |= {each.exercise: None for each in script.answers if each.exercise not in exercises}
        own = {
            each.exercise: each
            for each in script.answers
            if each.exercise in exercises and (each.constants or not exercises[each.exercise].is_untouched(each.source))
        }
        if again := [name for name, answer in own.items() if answers.get(name, answer) != answer]:
            remarks.append(f"{path.name}: its {', '.join(again)} counted, and not an earlier notebook's")
        answers |= own
    # Work that earns nothing through a slip is named, so that the teacher can step in.
    missing = [name for name in exercises if name not in answers]
    remarks += [misplaced[name] for name in missing if name in misplaced]
    slips = {name: close[0] for name in unknown if (close := difflib.get_close_matches(name, missing, 1, 0.8))}
    remarks += [f"there is no exercise {name}; was {meant} meant?" for name, meant in slips.items()]
    if unknown and not answers and not slips:
        remarks.append(f"has only exercises of lessons that were not named: {', '.join(unknown)}")
    return answers, remarks or ["has no answer, or only starters"] * (not answers)
