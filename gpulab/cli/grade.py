"""Grade a folder of students' notebooks into a table. This runs the students' code, with your rights.

Each notebook in FOLDER is one student's, and so is each folder of notebooks there.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from gpulab.cli.course import add_lessons
from gpulab.course.grades import Grades
from gpulab.course.grading import SECONDS, grade
from gpulab.runs.terminal import command, tell


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    add_lessons(parser)
    parser.add_argument("--out", metavar="FILE", type=Path, help="default: FOLDER/grades.csv")
    about = "for each answer, and each cell that is run (default: %(default)g)"
    parser.add_argument("--seconds", type=float, default=SECONDS, help=about)
    parser.add_argument("--device", metavar="NAME", help="an index, or part of a name, such as llvmpipe")


@command
def run(arguments: argparse.Namespace) -> None:
    path = (arguments.out or arguments.folder / "grades.csv").expanduser()
    if path.exists() and path.suffix.lower() != ".csv":
        raise FileExistsError(f"{path} is there already, and is no table; give --out a name that ends in .csv")

    def keep(grades: Grades) -> None:
        grades.write_csv(path)  # after each student, so that an interrupt loses only one
        tell(grades.latest)

    print(grade(arguments.folder, arguments.lesson, seconds=arguments.seconds, device=arguments.device, watch=keep))
    tell(f"table: {path.resolve()}")
