"""A teacher's lesson, and students' answers to it."""

import json

LESSON = '''"""# Week 1: café"""
from gpulab.course import Budget, Exercise

print("a lesson may print")
double, square = (
    Exercise(
        name,
        f"Please {name}\\nEach element.",
        starter="input float x[n];\\noutput float y[n];\\ny[i] = 0;",
        reference=reference,
        budget=Budget({"n": 64}, reads="n"),
        sizes={"n": [3]},
    )
    for name, reference in [("double", lambda x: 2 * x), ("square", lambda x: x * x)]
)
'''
HEAD = "input float x[n];\noutput float y[n];\n"
DOUBLE, SQUARE = f"{HEAD}y[i] = 2 * x[i];  // é", f"{HEAD}float v = x[i];\ny[i] = v * v;"
WASTEFUL_SQUARE = f"{HEAD}y[i] = x[i] * x[i];"


def write_lesson(folder):
    path = folder / "week 1.py"
    path.write_text(LESSON, encoding="utf-8-sig", newline="\r\n")
    return path


def answer(name, source):
    return f'%%gpulab exercise {name} --lesson "week 1.py"\n{source}'


def notebook(*sources):
    cells = [{"cell_type": "code", "metadata": {}, "outputs": [], "source": each.splitlines(True)} for each in sources]
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}, indent=1, ensure_ascii=False)
