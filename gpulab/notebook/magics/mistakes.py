"""Shows an error from a magic as the user's own lines and its message, without the libraries' frames between them."""

from __future__ import annotations

import itertools
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from IPython.core.error import UsageError

from gpulab.inspect.text import cell_name

_LIBRARIES = [str(Path(__file__).parents[2]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]
_MAGIC_CALL = re.compile(r"get_ipython\(\)\.run_(line|cell)_magic\(")
_MOST_PLACES = 8

Frames = Iterable[tuple[FrameType, int]]


@contextmanager
def told_briefly(typed: str, shell: Any) -> Iterator[None]:
    """Shortens how the notebook shows an error from inside. `typed` is the magic's line.

    The error keeps its type and its traceback, so `except` and `%debug` work as ever. `%xmode verbose` shows it whole.
    """
    try:
        yield
    except SyntaxError as error:  # IPython lets no SyntaxError say how it is shown
        place = _place(error.filename or "", error.lineno or 1, "<module>", (error.text or "").strip())
        raise UsageError(f"{type(error).__name__}: {error.msg}\n{place}") from error
    except (Exception, KeyboardInterrupt) as error:
        if not hasattr(error, "_render_traceback_") and shell.InteractiveTB.mode != "Verbose":
            stack = traceback.walk_stack(sys._getframe())
            callers = list(itertools.takewhile(lambda each: each[0].f_code.co_name != "run_code", stack))
            lines = _describe(error, reversed(callers), typed)
            vars(error)["_render_traceback_"] = lines.copy
        raise


def users_frames(frames: Frames) -> list[tuple[FrameType, int]]:
    """The frames that run code of a cell or of one of the user's files."""
    return [
        (frame, line)
        for frame, line in frames
        if linecache.getline(file := frame.f_code.co_filename, line)
        and not any(Path(file).is_relative_to(library) for library in _LIBRARIES)
    ]


def _describe(error: BaseException, callers: Frames, typed: str) -> list[str]:
    lines = []
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if cause is not None and (places := _places(traceback.walk_tb(cause.__traceback__), typed)):
        lines += [*places, _message(cause), "", "That led to:"]
    places = _places([*callers, *traceback.walk_tb(error.__traceback__)], typed)
    return [*lines, *places, _message(error)]


def _places(frames: Frames, typed: str) -> list[str]:
    places, has_typed = list[str](), False
    for frame, line in reversed(users_frames(frames)):
        code = frame.f_code
        text = linecache.getline(code.co_filename, line).strip()
        is_magic = bool(_MAGIC_CALL.search(text))
        if not (is_magic and has_typed):  # a magic around this one is another, whose line is not known
            places.insert(0, _place(code.co_filename, line, code.co_name, typed if is_magic else text))
        has_typed |= is_magic
    places = list(dict.fromkeys(places))  # recursion repeats them
    return places if len(places) <= _MOST_PLACES else [places[0], "...", *places[1 - _MOST_PLACES :]]


def _place(file: str, line: int, function: str, text: str) -> str:
    where = f"Cell {cell}" if (cell := cell_name(file)) else f"File {file}"
    inside = "" if function.startswith(("<module>", "<cell line")) else f", in {function}"  # the latter is IPython 7's
    return f"{where}, line {line}{inside}\n    {text}"


def _message(error: BaseException) -> str:
    return "\n".join([f"{type(error).__name__}: {error}".removesuffix(": "), *getattr(error, "__notes__", ())])
