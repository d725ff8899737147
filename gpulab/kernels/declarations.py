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
ONE_AXIS = "a body runs on a line of threads; write `void main()` to use two or three axes"
KEYWORDS = ("input", "output", "inout", "constant", "threads", "groups", "flops")
_DECLARATION = re.compile(rf"({'|'.join(KEYWORDS)})\s+(?![-+*/]?=)(.*);\Z", re.DOTALL)
_FUNCTION = re.compile(r"(?!else\b)(?:\w+(?:\[\w*\])?\s+)+(\w+)\s*\([^{;]*\)\s*\{")
_GLOBAL = re.compile(r"(layout|shared|struct)\b")
# What goes before a body.
STATEMENT_KINDS = {
    "declaration": re.compile(f"{_DECLARATION.pattern}|{_GLOBAL.pattern}", re.DOTALL),
    "function": _FUNCTION,
}
_OPERAND = r"([A-Za-z_]\w*)\s*((?:\[(?!\s*\])[^\],(]*(?:\([^\]]*)?\]\s*)+)"
_CONSTANT = r"([A-Za-z_]\w*)\s*(?:=\s*(\S.*))?"
_ADVICE = [
    (r"\w+$", "a single number has the size [1]"),
    (r"\w+\s*\[\s*\]", "give its size a name, such as [n], which is then read from the tensor"),
    (r"\w+\s*\[[^\]]*,", "each size has its own brackets"),
    (r"\w+\s+\w+\s*(\[[^\]]*\]\s*)*$", "the type is written once, before the first name"),
    (r"", "is a semicolon missing?"),
]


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

    @property
    def orders_subgroups(self) -> bool:
        """Whether the kernel itself keeps the threads of a subgroup in step."""
        return "subgroupBarrier" in self.code


def parse(name: str, listing: Listing) -> Declarations:
    found = Declarations(code=without_comments(listing.text))
    code = found.code
    defined = re.findall(r"#define\s+(\w+)", code)
    found.defines = {match[1]: match for match in _DEFINE.finditer(code) if defined.count(match[1]) == 1}
    header_end, has_main, first_statement = 0, False, len(code)
    for start, statement in statements(without_directives(code)):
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
    if found.operands and (misfit := next(_misfits(found, tunable), None)):
        raise listing.error(name, *misfit)
    return found


def _misfits(found: Declarations, tunable: set[str]) -> Iterator[tuple[int, str]]:
    """What would compile, but not mean what it seems to, each with its position."""
    code = found.code

    def position(pattern: str) -> int:
        return next(start for start, end, _ in found.spans if re.match(pattern, code[start:end], re.DOTALL))

    for keyword, formulas in found.formulas.items():
        if unknown := set().union(*(formula.names for formula in formulas)) - {
            *found.sizes,
            *found.constants,
            *tunable,
        }:
            yield position(keyword), f"{', '.join(sorted(unknown))} is neither a size nor a constant"
        if found.body is not None and any(formula.text != "1" for formula in formulas[1:]):
            yield position(keyword), ONE_AXIS
    if found.formulas.keys() >= {"threads", "groups"}:
        yield max(position("threads"), position("groups")), "declare either `threads` or `groups`, not both"
    for size in found.sizes:
        if size in found.operands or found.constants.get(size, "uint") not in ("int", "uint"):
            what = "a tensor" if size in found.operands else f"a {found.constants[size]} constant"
            yield position(rf".*\[[^\]]*\b{size}\b"), f"{size} is used as a size, but is also {what}"
    # In GLSL the comma would drop the first index in silence.
    for match in re.finditer(rf"(?<![\w.])({'|'.join(found.operands)})\s*\[([^\[\]]*)\]", code):
        if len(_listed(match[2])) > 1:
            yield match.start(), f"several indices go in round brackets: write {match[1]}({match[2]})"
    yield from closed_defines(code)


def closed_defines(code: str) -> Iterator[tuple[int, str]]:
    for match in re.finditer(r"#define[ \t]+(\w+)[ \t]+-?[\d.]+[uf]?[ \t]*;", code):
        yield match.start(), f"a #define ends without a semicolon, or {match[1]} would bring it into every use"


def without_comments(text: str) -> str:
    """Blanks take their place, so that every position stays."""
    return _blanked(_COMMENT, text)


def without_directives(code: str) -> str:
    return _blanked(_DIRECTIVE, code)


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), text)


def statements(code: str) -> Iterator[tuple[int, str]]:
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
    example = "constant float a = 2.0;" if keyword == "constant" else f"{keyword} float x[rows][columns];"
    typed = re.fullmatch(r"(\w+)\s+([A-Za-z_].*)", rest, re.DOTALL)
    if not typed:
        raise ValueError(f"expected a declaration like `{example}`: first the type, and then the name")
    kind, names = typed.groups()
    operands = []
    for part in _listed(names):
        match = re.fullmatch(_CONSTANT if keyword == "constant" else _OPERAND, part)
        if not match:
            hint = next(hint for pattern, hint in _ADVICE if re.match(pattern, part))
            hint = "several numbers are a vector, or an `input`" if keyword == "constant" and "[" in part else hint
            raise ValueError(f"expected a declaration like `{example}`; {hint}")
        if match[1] in found.operands or match[1] in found.constants:
            raise ValueError(f"{match[1]} is declared twice")
        if keyword == "constant":
            if not _CONSTANT_TYPES.fullmatch(kind):
                raise ValueError(f"a constant is a float, int, uint, bool or a vector, not {kind}")
            found.constants[match[1]] = kind
            if match[2]:
                found.defaults[match[1]] = default = number(match[2])
                if "vec" in kind or (isinstance(default, float) and kind != "float"):
                    raise ValueError(f"{match[1]} is declared {kind}, so its default cannot be {match[2]}")
        elif kind not in ELEMENTS:
            hint = f"; declare it as float, and read {match[1]}_vec4[j]" * (kind == "vec4")
            hint += "; declare it as int, which takes tensors of every integer type" * bool(
                re.match("u?int|long", kind)
            )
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
        raise ValueError(f"{text} is not a plain number, such as 0.5")
    return value
