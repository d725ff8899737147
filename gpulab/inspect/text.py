"""Numbers with their units, places in the user's code, and tables, as plain text."""

from __future__ import annotations

import ast
import linecache
import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence

from gpulab.runtime.vulkan.adapters import DeviceInfo

ABSENT = "–"

_ROUNDS_UP = 0.9995  # to 1, at three digits
_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_MAGIC_CALL = re.compile(rf"get_ipython\(\)\.run_(?:line|cell)_magic\(({_STRING}(?:, {_STRING})+)\)$")


def format_time(microseconds: float | None) -> str:
    if microseconds is None:
        return ABSENT
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if abs(microseconds) >= _ROUNDS_UP * size:
            return f"{_three_digits(microseconds / size)} {unit}"
    return f"{_three_digits(microseconds)} µs"


def format_count(count: float | None, unit: str = "") -> str:
    """With a decimal prefix: `format_count(2.5e12, "FLOP/s")` is `2.50 TFLOP/s`."""
    if not count:
        return ABSENT
    for prefix, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(count) >= _ROUNDS_UP * size:
            return f"{_three_digits(count / size)} {prefix}{unit}"
    return f"{count:.3g} {unit}".strip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def _three_digits(value: float) -> str:
    return f"{value:.{0 if abs(value) >= 100 * _ROUNDS_UP else 1 if abs(value) >= 10 * _ROUNDS_UP else 2}f}"


def device_label(info: DeviceInfo) -> str:
    """The device's name, with what a reader of its times must know."""
    notes = ["software device: these are CPU times"] if info.is_software else []
    notes += [] if "timestamps" in info.features else ["no timestamps: dispatches cannot be timed"]
    return f"{info.name} [{'; '.join(notes)}]" if notes else info.name


def cell_name(file: str) -> str | None:
    """`In[3]`, if this is the name under which a notebook's cell was compiled."""
    if (shell := sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None) is None:
        return None
    if hasattr(shell.compile, "format_code_name"):
        return (shell.compile.format_code_name(file) or [None])[-1]
    if file not in vars(linecache)["_ipython_cache"]:  # IPython 7, which Colab has, keeps only the cells' text
        return None
    code, history = "".join(linecache.getlines(file)).strip(), shell.history_manager
    body = code.partition("\n")[2].strip() if code.startswith(("%%gpulab", "# %%gpulab")) else None
    for n in reversed(range(len(history.input_hist_raw))):
        typed, run = history.input_hist_raw[n], history.input_hist_parsed[n]
        if run.strip() == code or (body and typed.startswith("%%gpulab") and typed.rstrip().endswith(body)):
            return f"In[{n}]"
    return "In[ ]"


def place_label(file: str, line: int) -> str:
    """`train.py:12`, or `In[3]:12` for a notebook's cell."""
    return f"{cell_name(file) or os.path.basename(file)}:{line}"


def read_code(file: str) -> list[str]:
    """The lines of a cell, or of a file as it is now."""
    linecache.checkcache(file)
    return linecache.getlines(file)


def code_lines(file: str, first: int, last: int, lines: Sequence[str] | None = None) -> list[str]:
    """Lines of the user's code as they were typed: IPython files a magic as the call that it stands for.

    `lines` are the file's, if they were read earlier.
    """

    def typed(call: re.Match[str]) -> str:
        name, line, *cell = ast.literal_eval(call[1])
        return f"{'%%' if cell else '%'}{name} {line}"

    lines = read_code(file) if lines is None else lines
    return [_MAGIC_CALL.sub(typed, text.rstrip()) for text in lines[max(first - 1, 0) : last]]


def code_at(file: str, line: int, lines: Sequence[str] | None = None) -> str:
    return "".join(code_lines(file, line, line, lines)).strip()


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def shorten_path(path: str, width: int) -> str:
    """A layer's name keeps its block's number and its end, which tell it from its neighbours."""
    if len(path) <= width:
        return path
    parts = path.split(".")
    number = next((i for i, part in enumerate(parts) if part[-1:].isdigit()), len(parts) - 1)
    forms = ["…" + ".".join(parts[first:]) for first in range(1, number + 1)]
    forms += [f"…{parts[number]}…{'.'.join(parts[first:])}" for first in range(number + 2, len(parts))]
    return next((form for form in forms if len(form) <= width), None) or shorten(forms[-1] if forms else path, width)


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()) -> str:
    """Aligned columns. Those named in `numeric` are set to the right."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    formats = [f"{'>' if name in numeric else '<'}{width}" for name, width in zip(header, widths, strict=True)]
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)
