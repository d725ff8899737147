"""The table of marks, for a terminal and for a spreadsheet."""

from __future__ import annotations

import csv
import os
import re
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from gpulab.course.examiner import Mark
from gpulab.course.marking import FULL_MARKS
from gpulab.filesystem import replacing
from gpulab.inspect.text import shorten, text_table

NOT_ATTEMPTED = "not attempted"

# What a spreadsheet shows as it is: not a formula, a date, or a number that would lose zeros or digits.
_PLAIN = re.compile(r"[^\W\d].*|[1-9]\d{0,10}|", re.DOTALL)


@dataclass(frozen=True)
class Student:
    name: str
    marks: dict[str, Mark]  # by exercise
    remarks: list[str]  # on the notebooks

    @property
    def total(self) -> int:
        return sum(mark.points for mark in self.marks.values())

    @property
    def notes(self) -> list[str]:
        """The remarks, and why each answer lost marks."""
        lost = {name: mark.reason for name, mark in self.marks.items() if mark.reason not in ("", NOT_ATTEMPTED)}
        notes = [*self.remarks, *(f"{name}: {reason}" for name, reason in lost.items())]
        return [_printable(note.partition("\n")[0]) for note in notes]


@dataclass(frozen=True, repr=False)
class Grades:
    """What `grade` found. It prints as a table."""

    exercises: list[str]
    students: list[Student] = field(default_factory=list)

    @property
    def most(self) -> int:
        return FULL_MARKS * len(self.exercises)

    @property
    def latest(self) -> str:
        return f"{_printable(self.students[-1].name)}: {self.students[-1].total} of {self.most}"

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """With a byte order mark, without which Excel misreads accents."""
        with replacing(Path(path).expanduser()) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(["student", "total", "out of", *self.exercises, "notes"])
            for each in self.students:
                points = [mark.points for mark in each.marks.values()]
                writer.writerow([_as_text(each.name), each.total, self.most, *points, _as_text(" | ".join(each.notes))])

    def __repr__(self) -> str:
        numbers = [str(number) for number in range(1, len(self.exercises) + 1)]
        total = f"of {self.most}"
        rows = [[_printable(each.name), *map(_cell, each.marks.values()), each.total] for each in self.students]
        key = ", ".join(f"{number}={name}" for number, name in zip(numbers, self.exercises, strict=True))
        lines = [text_table(["student", *numbers, total], rows, [*numbers, total]), "", textwrap.fill(key, 100)]
        for each in self.students:
            lines += ["", _printable(each.name), *(f"  {shorten(note, 200)}" for note in each.notes)] * bool(each.notes)
        return "\n".join(lines)


def _cell(mark: Mark) -> str:
    return "-" if mark.reason == NOT_ATTEMPTED else str(mark.points)


def _as_text(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else f"'{text}"


def _printable(text: str) -> str:
    """A student's text must not steer the terminal."""
    return "".join(each if each.isprintable() else "?" for each in text)
