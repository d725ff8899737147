"""Finds the parts of GLSL text. What is blanked out keeps its length, so that every position stays."""

from __future__ import annotations

import re
from collections.abc import Iterator

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_LINE_MARK = re.compile(r'^#line (\d+) "([^"\n]*)"\n', re.MULTILINE)

Edit = tuple[int, int, str]  # a span, and what takes its place


def blank(text: str) -> str:
    return "\n".join(" " * len(line) for line in text.split("\n"))


def without_comments(text: str) -> str:
    return _COMMENT.sub(lambda match: blank(match[0]), text)


def without_directives(code: str) -> str:
    return DIRECTIVE.sub(lambda match: blank(match[0]), code)


def edited(text: str, edits: list[Edit]) -> str:
    """The text with these changes, and every line under its old number."""
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + "\n" * text.count("\n", start, end) + text[end:]
    return text


def statements(code: str) -> Iterator[tuple[int, str]]:
    """What stands outside all brackets, cut after each semicolon and closing brace."""
    depth = start = 0
    for mark in re.finditer(r"[(){};]|\Z", code):
        sign = mark[0]
        depth += (sign in ("(", "{")) - (sign in (")", "}"))
        if not sign or (depth <= 0 and sign in "};"):
            if statement := code[start : mark.end()].lstrip():
                yield mark.end() - len(statement), statement
            start = mark.end()


def closing(code: str, position: int) -> int:
    """Where the bracket that opens at a position closes, or the text's end."""
    depth = 0
    for mark in re.compile(r"[][(){}]").finditer(code, position):
        depth += 1 if mark[0] in "[({" else -1
        if not depth:
            return mark.start()
    return len(code)


def listed(text: str) -> list[str]:
    """Splits at the commas outside brackets."""
    parts: list[str] = []
    for piece in text.split(","):
        is_open = parts and sum(map(parts[-1].count, "([")) != sum(map(parts[-1].count, ")]"))
        parts.append(f"{parts.pop()},{piece}" if is_open else piece)
    return [part.strip() for part in parts]


def segments(expanded: str) -> Iterator[tuple[int, int, str]]:
    """Each run of text between two `#line` marks, with its file."""
    marks = list(_LINE_MARK.finditer(expanded))
    for mark, end in zip(marks, [*(each.start() for each in marks[1:]), len(expanded)], strict=True):
        yield mark.end(), end, mark[2]


def locate(expanded: str, position: int) -> tuple[str, int]:
    """The file and the line that a position came from."""
    *_, mark = _LINE_MARK.finditer(expanded, 0, max(position, expanded.index("\n") + 1))
    return mark[2], int(mark[1]) + expanded.count("\n", mark.end(), position)
