"""A block's text, where it came from, and errors that point into it."""

from __future__ import annotations

import linecache
import re
import symtable
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


class BlockError(ValueError):
    """A block cannot be built, and the network is as it was. `block` and `line` say where."""

    def __init__(self, message: str, block: str = "", line: int = 0) -> None:
        super().__init__(message)
        self.block, self.line = block, line

    def _render_traceback_(self) -> list[str]:
        """What IPython shows: the message, and the frames of any code of the user's that the line called."""
        frames = traceback.extract_tb(self.__cause__.__traceback__) if self.__cause__ else []
        own = [f for f in frames if _PACKAGE not in Path(f.filename).parents and f.name not in ("<module>", "bind")]
        own = [frame for frame in own if Path(frame.filename).name not in ("contextlib.py", "inspect.py", "ast.py")]
        lines = [f"BlockError: {self}", *getattr(self, "__notes__", ())]
        return lines + (["Raised in:", "".join(traceback.format_list(own)).rstrip()] if own else [])


@dataclass(frozen=True)
class Source:
    """`text` has the block's lines at the numbers that they have in `file`."""

    block: str
    text: str
    file: str

    @classmethod
    def of(cls, block: str, text: str, origin: tuple[str, int] | None) -> Source:
        text = textwrap.dedent(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))
        if origin is None:
            origin = f"block-{hash(text):x}/{block}", 1  # views show the last part
            linecache.cache[origin[0]] = len(text), None, [f"{line}\n" for line in text.split("\n")], origin[0]
        file, first_line = origin
        return cls(block, "\n" * (first_line - 1) + text, file)

    def error(self, line: int, problem: str) -> BlockError:
        lines = self.text.rstrip().split("\n")
        line = min(max(line, 1), len(lines))
        message = f"block {self.block}, line {line}: {problem}\n    {lines[line - 1].strip()}"
        return BlockError(message, self.block, line)

    @contextmanager
    def blaming(self, line: int, context: str = "") -> Iterator[None]:
        """Turns whatever goes wrong inside into an error of this line."""
        try:
            yield
        except BlockError:
            raise
        except Exception as cause:
            kind = "" if type(cause) in (ValueError, TypeError) else f"{type(cause).__name__}: "
            raise self.error(line, f"{kind}{cause}{context}") from cause


def global_names(text: str) -> list[str]:
    """The variables that a piece of code reads from outside itself."""
    names, tables = set(), [symtable.symtable(text, "<text>", "exec")]
    while tables:
        table = tables.pop()
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
        tables += table.get_children()
    return sorted(names)
