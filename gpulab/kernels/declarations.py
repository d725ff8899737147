"""The declarations that a kernel may have beyond GLSL, and where its body begins.

input float a[m][k], b[k][n];      // the sizes m, k and n are taken from the tensors
output float c[m][n];              // allocated by the call
constant float scale = 1.0;
threads n, m;                      // or `groups`
flops 2 * m * n * k;
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.kernels.formulas import Formula
from gpulab.kernels.listing import Listing

ELEMENTS = {
    "float": dtypes.float32,
    "float16_t": dtypes.float16,
    "bfloat16_t": dtypes.bfloat16,
    "int": dtypes.int32,
    "uint": dtypes.int32,
    "bool": dtypes.bool,
}
_CONSTANT_TYPES = re.compile(r"float|int|uint|bool|[iu]?vec[234]")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#define[ \t]+([A-Za-z_]\w*)[ \t]+(-?\d+(?:\.\d*)?)[uf]?[ \t]*$", re.MULTILINE)
_DECLARATION = re.compile(r"(input|output|inout|constant|threads|groups|flops)\s+(?![-+*/]?=)(.*);", re.DOTALL)
_FUNCTION = re.compile(r"(?!else\b)(?:\w+(?:\[\w*\])?\s+)+(\w+)\s*\([^{;]*\)\s*\{")
_GLOBAL = re.compile(r"(layout|shared|struct)\b")


@dataclass(frozen=True)
class Operand:
    name: str
    role: str  # input, output or inout
    type: str
    dims: tuple[Formula, ...]

    @property
    def dtype(self) -> DType:
        return ELEMENTS[self.type]


@dataclass
class Declarations:
    """What was declared. `spans` are the places in the text to cut out, each with the operands that it declares."""

    operands: dict[str, Operand] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)  # name: type
    defaults: dict[str, Any] = field(default_factory=dict)
    formulas: dict[str, tuple[Formula, ...]] = field(default_factory=dict)  # for threads, groups and flops
    spans: list[tuple[int, int, list[Operand]]] = field(default_factory=list)
    defines: dict[str, re.Match[str]] = field(default_factory=dict)  # `#define NAME number`, which a call may change
    sizes: list[str] = field(default_factory=list)
    body: int | None = None  # where the statements begin, if there is no main
    code: str = ""  # the text with its comments blanked out


def parse(name: str, listing: Listing) -> Declarations:
    found = Declarations(code=_blanked(_COMMENT, listing.text))
    code = found.code
    defined = re.findall(r"#define\s+(\w+)", code)
    found.defines = {match[1]: match for match in _DEFINE.finditer(code) if defined.count(match[1]) == 1}
    header_end, has_main, first_statement = 0, False, len(code)
    for start, statement in _statements(_blanked(_DIRECTIVE, code)):
        end = start + len(statement)
        if declaration := _DECLARATION.fullmatch(statement):
            try:
                found.spans.append((start, end, _declare(found, *declaration.groups())))
            except ValueError as error:
                raise listing.error(name, start, str(error)) from None
        elif function := _FUNCTION.match(statement):
            has_main |= function[1] == "main"
        elif not _GLOBAL.match(statement):
            first_statement = min(first_statement, start) if statement != ";" else first_statement
            continue
        header_end, first_statement = end + code.startswith(";", end), len(code)
    # An open bracket hides main from the search above; the compiler will say where it is.
    if not has_main and not re.search(r"\bvoid\s+main\b", code):
        if not any(operand.role != "input" for operand in found.operands.values()):
            raise listing.error(name, 0, "needs either `void main()`, or an output such as `output float y[n];`")
        found.body = max(header_end, first_statement)
    tunable = {*found.defines, *re.findall(r"constant_id[^;]*?(\w+)\s*=[^;)]*;", code)}
    dims = [dim for operand in found.operands.values() for dim in operand.dims]
    found.sizes = list(dict.fromkeys(size for dim in dims for size in sorted(dim.names) if size not in tunable))
    known = {*found.sizes, *found.constants, *tunable}
    if found.operands:
        for keyword, formulas in found.formulas.items():
            if unknown := set().union(*(formula.names for formula in formulas)) - known:
                at = next(start for start, _, _ in found.spans if code.startswith(keyword, start))
                raise listing.error(name, at, f"{', '.join(sorted(unknown))} is neither a size nor a constant")
    return found


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), text)


def _statements(code: str) -> Iterator[tuple[int, str]]:
    """What stands outside all brackets, cut after each semicolon and closing brace."""
    depth = start = 0
    for mark in re.finditer(r"[(){};]|\Z", code):
        depth += (mark[0] in ("(", "{")) - (mark[0] in (")", "}"))
        if not mark[0] or (depth <= 0 and mark[0] in "};"):
            if statement := code[start : mark.end()].lstrip():
                yield mark.end() - len(statement), statement
            start = mark.end()


def _listed(text: str) -> list[str]:
    """Splits at the commas outside brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        parts[-1:] = [parts[-1], ""] if character == "," and not depth else [parts[-1] + character]
    return [part.strip() for part in parts]


def _declare(found: Declarations, keyword: str, rest: str) -> list[Operand]:
    if keyword in ("threads", "groups", "flops"):
        found.formulas[keyword] = tuple(map(Formula, _listed(rest)))
        if len(found.formulas[keyword]) > (1 if keyword == "flops" else 3):
            raise ValueError(f"too many numbers after `{keyword}`")
        return []
    kind, names = [*rest.split(None, 1), "", ""][:2]
    operands = []
    for part in _listed(names):
        pattern = (
            r"([A-Za-z_]\w*)\s*(?:=\s*(\S+))?" if keyword == "constant" else r"([A-Za-z_]\w*)\s*((?:\[[^\]]+\]\s*)+)"
        )
        match = re.fullmatch(pattern, part)
        if not match:
            example = "constant float a = 2.0;" if keyword == "constant" else f"{keyword} float x[rows][columns];"
            hint = "a single number has the size [1]" if part.isidentifier() else "is a semicolon missing?"
            raise ValueError(f"expected a declaration like `{example}`; {hint}")
        if match[1] in found.operands or match[1] in found.constants:
            raise ValueError(f"{match[1]} is declared twice")
        if keyword == "constant":
            if not _CONSTANT_TYPES.fullmatch(kind):
                raise ValueError(f"a constant is a float, int, uint, bool or a vector, not {kind}")
            found.constants[match[1]] = kind
            if match[2]:
                found.defaults[match[1]] = number(match[2])
        elif kind not in ELEMENTS:
            hint = f"; declare it as float, and read {match[1]}_vec4[j]" * (kind == "vec4")
            raise ValueError(f"the type of {match[1]} must be one of {', '.join(ELEMENTS)}, not {kind}{hint}")
        else:
            operands.append(
                Operand(match[1], keyword, kind, tuple(map(Formula, re.findall(r"\[(.*?)\]", match[2], re.S))))
            )
            found.operands[match[1]] = operands[-1]
    return operands


def number(text: str) -> Any:
    """The value of a GLSL literal."""
    try:
        value = ast.literal_eval(text.capitalize() if text in ("true", "false") else text.rstrip("uUfF"))
    except (ValueError, SyntaxError):
        value = None
    if not isinstance(value, (int, float)):
        raise ValueError(f"{text} is not a number")
    return value
