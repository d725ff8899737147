"""The parser of the kernel language: the declarations that a shader has beyond GLSL, and where its body begins.

input float a[m][k], b[k][n];      // the sizes m, k and n are taken from the tensors
output float c[m][n];              // allocated by the call
constant float scale = 1.0;
threads n, m;                      // or `groups`
flops 2 * m * n * k;
"""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.errors import ShaderError
from gpulab.runtime.compiler import scanning
from gpulab.runtime.compiler.formulas import Formula

ELEMENTS = {
    "float": dtypes.float32,
    "float16_t": dtypes.float16,
    "bfloat16_t": dtypes.bfloat16,
    "int": dtypes.int32,
    "uint": dtypes.int32,
    "bool": dtypes.bool,
    "int64": dtypes.int64,
}
THREAD_COUNT = "gpulab_threads"  # the constant behind a body's bounds guard
QUALIFIERS = ("reused", "raw", "coherent", "absent")
_CONSTANT_TYPES = re.compile(r"float|int|uint|bool|[iu]?vec[234]")
_TYPE_DEFINE = re.compile(r"#define[ \t]+(\w+)[ \t]+([a-z]\w*)[ \t]*$", re.MULTILINE)
_PATTERN = re.compile(r"#pragma fusion (\w+)\((.*)\)")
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
_OPERAND = r"([A-Za-z_]\w*)\s*((?:\[(?!\s*\])[^\],(]*(?:\([^\]]*)?\]\s*)*)"
_CONSTANT = r"([A-Za-z_]\w*)\s*(?:=\s*(\S.*))?"
_ADVICE = [
    (r"\w+\s*\[\s*\]", "give its size a name, such as [n], which is then read from the tensor"),
    (r"\w+\s*\[[^\]]*,", "each size has its own brackets"),
    (r"\w+\s+\w+\s*(\[[^\]]*\]\s*)*$", "the type is written once, before the first name"),
    (r"", "is a semicolon missing?"),
]


class DeclarationError(ShaderError):
    """A mistake at a position of the expanded text."""

    def __init__(self, text: str, position: int, message: str) -> None:
        (self.file, self.line), self.message = scanning.locate(text, position), message
        super().__init__(f"{self.file}:{self.line}: {message}")


@dataclass(frozen=True)
class Operand:
    name: str
    role: str  # input, output or inout
    type: str
    dims: tuple[Formula, ...]
    qualifiers: frozenset[str]
    position: int

    def __str__(self) -> str:
        return self.name + "".join(f"[{dim}]" for dim in self.dims)

    @property
    def dtype(self) -> DType:
        return ELEMENTS[self.type]


@dataclass(eq=False)
class Declarations:
    """What was declared in a text whose includes are expanded."""

    text: str
    code: str  # the text with its comments blanked out
    own_code: str = ""  # and its included files too
    operands: dict[str, Operand] = field(default_factory=dict)
    absent: list[Operand] = field(default_factory=list)  # which load as zeros, store nothing, and are no arguments
    constants: dict[str, str] = field(default_factory=dict)  # name: type
    pushed: set[str] = field(default_factory=set)  # the constants that never become literals
    defaults: dict[str, Any] = field(default_factory=dict)
    formulas: dict[str, tuple[Formula, ...]] = field(default_factory=dict)  # for threads, groups and flops
    spans: list[tuple[int, int]] = field(default_factory=list)  # of the declarations
    defines: dict[str, re.Match[str]] = field(default_factory=dict)  # `#define NAME number`, which a call may change
    types: dict[str, str] = field(default_factory=dict)  # `#define NAME type`
    patterns: dict[str, dict[str, str]] = field(default_factory=dict)  # `#pragma fusion pattern(role = name, ...)`
    sizes: list[str] = field(default_factory=list)
    body: int | None = None  # where the statements begin, if there is no main

    @property
    def orders_subgroups(self) -> bool:
        """Whether the kernel itself keeps the threads of a subgroup in step."""
        return "subgroupBarrier" in self.code

    @property
    def first_output(self) -> Operand | None:
        return next((operand for operand in self.operands.values() if operand.role != "input"), None)

    def defined_numbers(self) -> dict[str, Any]:
        return {name: number(match[2]) for name, match in self.defines.items()}

    def all_constants(self) -> dict[str, str]:
        """With the sizes, and a body's number of threads."""
        sizes = {size: "uint" for size in self.sizes if size not in self.constants}
        return sizes | self.constants | ({} if self.body is None else {THREAD_COUNT: "uint"})

    def local_size(self) -> list[Formula] | None:
        """The workgroup's three sizes, if a `layout` gives them."""
        layouts = [scanning.listed(each) for each in re.findall(r"layout\s*\((.*local_size.*)\)\s*in\b", self.code)]
        settings = {key.strip(): value for each in layouts for key, _, value in (part.partition("=") for part in each)}
        return [Formula(settings.get(f"local_size_{axis}", "1")) for axis in "xyz"] if layouts else None


def parse(text: str, *, callers_define: bool = False) -> Declarations:
    """`text` is what `shaders.expand` gives. With `callers_define`, an undeclared name in capitals is a define."""
    found = Declarations(text, scanning.without_comments(text))
    code, parts = found.code, list(scanning.segments(text))
    included = [(start, end) for start, end, file in parts if file != parts[0][2]]
    pieces, at = [], 0
    for start, end in included:
        pieces += [code[at:start], scanning.blank(code[start:end])]
        at = end
    own = found.own_code = "".join([*pieces, code[at:]])
    defined = re.findall(r"#define\s+(\w+)", own)
    found.defines = {match[1]: match for match in _DEFINE.finditer(own) if defined.count(match[1]) == 1}
    found.types = {name: word for name, word in _TYPE_DEFINE.findall(own) if defined.count(name) == 1}
    found.patterns = {name: dict(re.findall(r"(\w+) = (\w+)", roles)) for name, roles in _PATTERN.findall(own)}
    stated = [(start + at, each) for start, end in included for at, each in _declarations_in(code[start:end])]
    header_end, first_statement = 0, len(code)
    for start, statement in scanning.statements(scanning.without_directives(own)):
        end = start + len(statement)
        if _DECLARATION.fullmatch(statement):
            stated.append((start, statement))
        elif not _FUNCTION.match(statement) and not _GLOBAL.match(statement):
            first_statement = min(first_statement, start) if statement != ";" else first_statement
            continue
        header_end, first_statement = end + code.startswith(";", end), len(code)
    for start, statement in sorted(stated):
        keyword, rest = re.split(r"\s+", statement[:-1], maxsplit=1)
        try:
            _declare(found, keyword, rest.strip(), start, callers_define)
        except ValueError as error:
            raise DeclarationError(text, start, str(error)) from None
        found.spans.append((start, start + len(statement)))
    if not re.search(r"void\s+main\b", code):
        if found.first_output is None:
            raise DeclarationError(text, 0, "needs either `void main()`, or an output such as `output float y[n];`")
        found.body = max(header_end, first_statement)
    tunable = {*found.defines, *re.findall(r"constant_id[^;]*?(\w+)\s*=[^;)]*;", code)}
    dims = [dim for operand in [*found.operands.values(), *found.absent] for dim in operand.dims]
    if callers_define:
        formulas = [*dims, *(formula for each in found.formulas.values() for formula in each)]
        tunable |= {name for each in formulas for name in each.names if name.isupper()} - found.constants.keys()
    found.sizes = list(dict.fromkeys(size for dim in dims for size in sorted(dim.names) if size not in tunable))
    if found.operands and (misfit := next(_misfits(found, tunable), None)):
        raise DeclarationError(text, *misfit)
    return found


@functools.lru_cache(maxsize=512)
def _declarations_in(code: str) -> list[tuple[int, str]]:
    """Those of an included file, which many shaders may share."""
    if not any(keyword in code for keyword in KEYWORDS):
        return []
    return [each for each in scanning.statements(scanning.without_directives(code)) if _DECLARATION.fullmatch(each[1])]


def _misfits(found: Declarations, tunable: set[str]) -> Iterator[tuple[int, str]]:
    """What would compile, but not mean what it seems to, each with its position."""
    code = found.code

    def position(pattern: str) -> int:
        return next(start for start, end in found.spans if re.match(pattern, code[start:end], re.DOTALL))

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
    for match in re.finditer(r"\b(?<!\.)(\w+)\s*\[([^\[\],]*,[^\[\]]*)\]", found.own_code):
        if match[1] in found.operands and len(scanning.listed(match[2])) > 1:
            yield match.start(), f"several indices go in round brackets: write {match[1]}({match[2]})"
    yield from closed_defines(code)


def closed_defines(code: str) -> Iterator[tuple[int, str]]:
    for match in re.finditer(r"#define[ \t]+(\w+)[ \t]+-?[\d.]+[uf]?[ \t]*;", code):
        yield match.start(), f"a #define ends without a semicolon, or {match[1]} would bring it into every use"


def _declare(found: Declarations, keyword: str, rest: str, position: int, callers_define: bool) -> None:
    if keyword in ("threads", "groups", "flops"):
        found.formulas[keyword] = tuple(map(Formula, scanning.listed(rest)))
        if len(found.formulas[keyword]) > (1 if keyword == "flops" else 3):
            raise ValueError(f"too many numbers after `{keyword}`")
        return
    example = "constant float a = 2.0;" if keyword == "constant" else f"{keyword} float x[rows][columns];"
    allowed = "pushed" if keyword == "constant" else "|".join(QUALIFIERS)
    typed = re.fullmatch(rf"((?:(?:{allowed})\s+)*)(\w+)\s+([A-Za-z_].*)", rest, re.DOTALL)
    if not typed:
        raise ValueError(f"expected a declaration like `{example}`: first the type, and then the name")
    qualifiers, kind, names = frozenset(typed[1].split()), found.types.get(typed[2], typed[2]), typed[3]
    for part in scanning.listed(names):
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
            found.pushed.update([match[1]] * bool(qualifiers))
            if match[2]:
                found.defaults[match[1]] = default = number(match[2])
                if "vec" in kind or (isinstance(default, float) and kind != "float"):
                    raise ValueError(f"{match[1]} is declared {kind}, so its default cannot be {match[2]}")
        elif kind not in ELEMENTS and not (callers_define and kind.isupper()):
            hint = f"; declare it as float, and read {match[1]}_vec4[j]" * (kind == "vec4")
            hint += "; declare it as int, which takes tensors of every integer type" * bool(
                re.match("u?int|long", kind)
            )
            raise ValueError(f"the type of {match[1]} must be one of {', '.join(ELEMENTS)}, not {kind}{hint}")
        else:
            dims = tuple(map(Formula, re.findall(r"\[(.*?)\]", match[2], re.DOTALL)))
            operand = Operand(match[1], keyword, kind, dims, qualifiers, position)
            if "absent" in qualifiers:
                found.absent.append(operand)
            else:
                found.operands[operand.name] = operand


def number(text: str) -> Any:
    """The value of a GLSL literal."""
    try:
        value = ast.literal_eval(text.capitalize() if text in ("true", "false") else text.rstrip("uUfF"))
    except (ValueError, SyntaxError):
        value = None
    if not isinstance(value, (int, float)):
        raise ValueError(f"{text} is not a plain number, such as 0.5")
    return value
