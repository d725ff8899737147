"""Finds a student's answers in a notebook. Only their GLSL is taken: nothing that the notebook says of its marks."""

from __future__ import annotations

import codecs
import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpulab.kernels.listing import normalised

_NAME = r"""[ \t]+(?:--lesson[= \t]+(?:"[^"]*"|'[^']*'|\S+)[ \t]+)?["']?(\w+)"""
_PREAMBLE = r"(?:[ \t]*(?:(?:#|//|%%time\b|%%capture\b)[^\n]*)?\n)*[ \t]*"  # such as the student's name
_ANSWER_CELL = re.compile(rf"{_PREAMBLE}%%gpulab[ \t]+exercise{_NAME}[^\n]*\n(\s*\S.*)", re.DOTALL)
_ANY_KERNEL = re.compile(rf"^[ \t]*%%gpulab[ \t]+(exercise|kernel){_NAME}[^\n]*\n\s*\S", re.MULTILINE)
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
    misplaced: dict[str, str] = field(default_factory=dict)  # kernels that are no answers, by name, and why not


def read_script(path: Path, seconds: float, device: str | int | None = None) -> Script:
    """An answer cell is read as text. Python runs only as far as the last line that hands a kernel in."""
    try:
        content = path.read_bytes()
    except OSError as error:
        return Script(remarks=[f"cannot be read: {error.strerror}"])
    if not content.strip():
        return Script(remarks=["is empty"])
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's > writes
    all_cells, is_whole = _cells(content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace"))
    cells = [source for kind, source in all_cells if kind == "code"]
    script = Script(remarks=[f"is damaged; code cells recovered: {len(cells)}"] * (not is_whole))
    script.misplaced = dict(_misplaced(all_cells))
    by_cell = {i: [Answer(found[1], found[2])] for i, cell in enumerate(cells) if (found := _ANSWER_CELL.match(cell))}
    if handing_in := [i for i, cell in enumerate(cells) if _HAND_IN.search(cell)]:
        from gpulab.course.executing import Execution  # late: Jupyter's client is slow to import

        execution = Execution(cells[: handing_in[-1] + 1], path.parent, seconds, device)
        script.remarks += execution.run()
        by_cell = execution.answers | by_cell
    script.answers = [answer for i in sorted(by_cell) for answer in by_cell[i]]
    return script


def _misplaced(cells: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    for kind, source in cells:
        for found in _ANY_KERNEL.finditer(source):
            if kind != "code":
                yield found[2], "is in a cell of text, not of code"
            elif found[1] == "kernel":
                yield found[2], "is a %%gpulab kernel cell, which was never handed in"
            elif found.start() > (answer.start(1) if (answer := _ANSWER_CELL.match(source)) else -1):
                yield found[2], "does not start its cell"


def _cells(text: str) -> tuple[list[tuple[str, str]], bool]:
    """The kind and the source of each, and whether the file was whole."""
    try:
        return [(cell["cell_type"], _source(cell["source"])) for cell in json.loads(text)["cells"]], True
    except (ValueError, KeyError, TypeError, RecursionError):
        return _salvaged(text), False


def _salvaged(text: str) -> list[tuple[str, str]]:
    """The cells that can still be read in a file that was cut short or badly merged."""
    cells, kind, decoder = [], "code", json.JSONDecoder()
    for key in _CELL_KEY.finditer(text):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            value, _ = decoder.raw_decode(text, key.end())
            if key[1] == "cell_type":
                kind = value
            else:
                cells.append((kind, _source(value)))
    return cells


def _source(lines: str | list[str]) -> str:
    return normalised("".join(lines)).encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
