"""Finds a student's answers in a notebook. Only their GLSL is taken: nothing that the notebook says of its marks."""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpulab.kernels.listing import normalised

_NAME = r"""[ \t]+exercise[ \t]+(?:--lesson[= \t]+(?:"[^"]*"|'[^']*'|\S+)[ \t]+)?(\w+)"""
_ANSWER_CELL = re.compile(rf"\s*%%gpulab{_NAME}[^\n]*\n(.*)", re.DOTALL)
_HAND_IN = re.compile(r"^[ \t]*%gpulab[ \t]+exercise\b", re.MULTILINE)
_CELL_KEY = re.compile(r'"(cell_type|source)"\s*:\s*')


@dataclass(frozen=True)
class Answer:
    exercise: str
    source: str
    constants: tuple[tuple[str, Any], ...] = ()  # from `specialise`


@dataclass
class Script:
    """What one notebook gave: its answers in their order, and what went wrong on the way."""

    answers: list[Answer] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def read_script(path: Path, seconds: float, device: str | int | None = None) -> Script:
    """An answer cell is read as text. Python runs only as far as the last line that hands a kernel in."""
    try:
        cells, is_whole = _code_cells(path.read_text(encoding="utf-8-sig", errors="replace"))
    except OSError as error:
        return Script(remarks=[f"cannot be read: {error.strerror}"])
    script = Script(remarks=[f"is damaged; code cells recovered: {len(cells)}"] * (not is_whole))
    by_cell = {i: [Answer(found[1], found[2])] for i, cell in enumerate(cells) if (found := _ANSWER_CELL.match(cell))}
    if handing_in := [i for i, cell in enumerate(cells) if _HAND_IN.search(cell)]:
        from gpulab.course.executing import Execution  # late: Jupyter's client is slow to import

        execution = Execution(cells[: handing_in[-1] + 1], path.parent, seconds, device)
        script.remarks += execution.run()
        by_cell = execution.answers | by_cell
    script.answers = [answer for i in sorted(by_cell) for answer in by_cell[i]]
    return script


def _code_cells(text: str) -> tuple[list[str], bool]:
    """The sources, and whether the file was whole."""
    try:
        return [_source(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"], True
    except (ValueError, KeyError, TypeError, RecursionError):
        return _salvaged(text), False


def _salvaged(text: str) -> list[str]:
    """The cells that can still be read in a file that was cut short or badly merged."""
    cells, kind, decoder = [], "code", json.JSONDecoder()
    for key in _CELL_KEY.finditer(text):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            value, _ = decoder.raw_decode(text, key.end())
            if key[1] == "cell_type":
                kind = value
            elif kind == "code":
                cells.append(_source(value))
    return cells


def _source(lines: str | list[str]) -> str:
    return normalised("".join(lines)).encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
