"""Finds the cause in a kernel that was refused, for mistakes that the compiler blames on another line.

It is asked only after a failure, so no kernel that compiles is ever turned away by a pattern here.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator

from gpulab.errors import ShaderError
from gpulab.kernels.listing import Listing
from gpulab.runtime.compiler import scanning
from gpulab.runtime.compiler.declarations import KEYWORDS, STATEMENT_KINDS, closed_defines

Findings = Iterator[tuple[int, str]]  # a position in the text, and what is wrong there

_TYPE = r"(?:float|int|uint|bool|b?float16_t|[iub]?vec[234])\b"
_MEANT = {"in": "input", "out": "output", "uniform": "constant", "__shared__": "shared", "param": "constant"}
_QUALIFIERS = {"const", "shared", "precise", "highp", "mediump", "lowp", "coherent", "volatile", "else", "struct"}
# Statements that are whole where the match ends.
_WHOLE = re.compile(
    r"layout\s*\([^()]*local_size[^;{]*?\)\s*in\b(?!\s*;)"
    r"|(?:input|output|inout|shared)\s+\w+\s+\w[^;{]*?\](?=\s+[A-Za-z_]|\s*\Z)"
    r"|(?:constant[ \t]+\w+|threads|groups|flops)[ \t]+[^;{]*?[\w.)](?=[ \t]*\n\s*[A-Za-z_]|\s*\Z)"
)
_VARIABLE = re.compile(r"(?!return|else)(\w+(\[\w*\])?\s+)+\w+\s*[\[=,;]")
_SLIPS = [
    (r"[^\0-\x7f]", "this line has the character {0!r}, which GLSL does not know; was it pasted from a document?"),
    (r"#[ \t]*define[ \t]+\w+[ \t]*=", "a #define has no `=`: write `#define TILE 16`"),
    (r"#[ \t]*include[ \t]*<", 'C\'s headers do not exist here; exp, sqrt and more are built in, or in "math.glsl"'),
    (
        r"(?<!#)#(?![ \t]*(define|undef|if|el|endif|include|extension|version|pragma|line|error)|#|\w)",
        "a comment starts with //",
    ),
]


def diagnose(name: str, listing: Listing) -> ShaderError | None:
    """The first such mistake, if there is one."""
    code = scanning.without_comments(listing.text)
    bare = scanning.without_directives(code)
    for findings in (_slips(code), _braces(bare), _malformed(bare, code), _misplaced(bare, code)):
        if found := min(findings, default=None):
            return listing.error(name, *found)
    return None


def _slips(code: str) -> Findings:
    if "/*" not in code:  # what an unclosed comment holds is no code
        for pattern, message in _SLIPS:
            yield from ((match.start(), message.format(match[0])) for match in re.finditer(pattern, code))
        yield from closed_defines(code)


def _braces(code: str) -> Findings:
    """If braces do not pair up, the first pair whose indentation differs is where one is missing."""
    if (surplus := code.count("{") - code.count("}")) == 0:
        return

    def indentation(position: int) -> int:
        line = code[code.rfind("\n", 0, position) + 1 : position + 1]
        return len(line) - len(line.lstrip())

    opened: list[int] = []
    for brace in re.finditer(r"[{}]", code):
        if brace[0] == "{":
            opened.append(brace.start())
        elif not opened or (surplus < 0 and indentation(opened[-1]) < indentation(brace.start())):
            yield brace.start(), "this `}` closes nothing; is a `{` missing above it?"
            return
        elif surplus > 0 and indentation(opened[-1]) > indentation(brace.start()):
            break
        else:
            opened.pop()
    yield opened[-1], "this `{` is never closed"


def _malformed(code: str, with_directives: str) -> Findings:
    own = set(re.findall(r"(?:#define|\bstruct)\s+(\w+)", with_directives))
    for start, statement in scanning.statements(code):
        typed = re.match(rf"(\w+)\s+{_TYPE}\s*\w+\s*[\[=,;]", statement)
        word = typed or re.match(r"(\w+)[ \t]+[\w(]", statement)
        if whole := _WHOLE.match(statement):
            yield start + whole.end() - 1, "a semicolon is missing at the end of this declaration"
        elif re.fullmatch(rf"const\s+{_TYPE}\s*\w+\s*;", statement):
            yield start, "a number that each call passes is declared with `constant`; a `const` needs its value here"
        elif word and word[1] not in {*KEYWORDS, *_QUALIFIERS, *own} and not re.fullmatch(_TYPE, word[1]):
            choices = [*KEYWORDS[:4], "shared"] if typed else KEYWORDS[4:]
            close = difflib.get_close_matches(word[1].lower(), choices, 1, 0.7)
            if meant := _MEANT.get(word[1]) or next(iter(close), None):
                yield start, f"`{word[1]}` declares nothing here; did you mean `{meant}`?"


def _misplaced(code: str, with_directives: str) -> Findings:
    has_main = re.search(r"\bvoid\s+main\b", code)
    first = None  # statement that can only be part of a body
    for start, statement in scanning.statements(code):
        kind = next((kind for kind, pattern in STATEMENT_KINDS.items() if pattern.match(statement)), None)
        if inner := re.search(rf"[{{;]\s*(input|output|inout|constant|shared)\s+{_TYPE}", statement):
            yield start + inner.start(1), f"`{inner[1]}` cannot stand inside braces; move it to the top"
        if kind and first is not None and not has_main:
            yield start, f"this {kind} comes after the body has begun, with `{first[1]}`; move it above that"
        elif not kind and first is None and _is_step(statement):
            first = start, statement.partition("\n")[0]
            if has_main and not _VARIABLE.match(statement):
                yield start, "this statement stands outside `main`"
    if first and not has_main and (include := re.compile(r"#include").search(with_directives, first[0])):
        yield include.start(), f"this #include comes after the body has begun, with `{first[1]}`; move it above that"


def _is_step(statement: str) -> bool:
    """Whether it does a thread's work, which the declaration of a global variable does not."""
    if _VARIABLE.match(statement):
        return bool(re.search(r"=.*\b(i|row|column)\b", statement, re.DOTALL))
    return bool(re.match(r"(if|for|while|do|return)\b|\w+\s*([\[(].*[\])])?\s*[-+*/]?=", statement, re.DOTALL))
