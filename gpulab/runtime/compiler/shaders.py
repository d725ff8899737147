"""Reads the GLSL files: their includes, and the operands and constants that each declares.

A built-in shader declares its interface in three kinds of line, which `glue` turns into plain GLSL:

    constant uint rows, columns;
    input float x[rows][columns];
    output float y[rows][columns];
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpulab.errors import ShaderError

_PACKAGE = Path(__file__).parents[2]
# A wheel holds the shaders inside the package; a checkout, beside it.
ROOT = _PACKAGE / "shaders_glsl" if (_PACKAGE / "shaders_glsl").is_dir() else _PACKAGE.parent / "shaders_glsl"

_INCLUDE = re.compile(r'^[ \t]*#include\s+"([^"]+)".*$', re.MULTILINE)
_CONSTANTS = re.compile(r"^constant (uint|int|float|bool) ([\w, ]+);", re.MULTILINE)
_SLOT = re.compile(r"^(input|output|inout)((?: (?:reused|raw|coherent))*) (\w+) (\w+)((?:\[[\w *]+\])*);", re.MULTILINE)
_FUNCTION = re.compile(r"^\w+ op_(\w+)\(", re.MULTILINE)

INT64_FILE = "functions/int64.glsl"  # the type, and its form of every function that takes integers

_overrides: dict[str, str] = {}


@dataclass(frozen=True)
class Slot:
    """An operand of a shader."""

    name: str
    access: str  # input, output (every element is stored exactly once) or inout
    kind: str  # float, int, int64 or bool, or the name of a define that says which
    dims: tuple[tuple[str, ...], ...]  # each size is a product of constants, defines and numbers
    qualifiers: frozenset[str]  # reused: loaded many times; raw: the shader indexes memory itself; coherent

    def sizes(self, values: Mapping[str, Any]) -> tuple[int, ...]:
        return tuple(math.prod(int(values.get(factor, factor)) for factor in dim) for dim in self.dims)


@dataclass(frozen=True, eq=False)
class Shader:
    """GLSL with its includes expanded.

    One that is not `glued` is complete as it stands: its slots are its bindings in order, and its constants are
    its push constants, one word each. A `checked` shader keeps the device's bounds checks.
    """

    name: str
    text: str
    slots: tuple[Slot, ...]
    constants: tuple[tuple[str, str], ...]  # name and type
    glued: bool = True
    checked: bool = False
    spirv: bytes | None = None  # of a complete shader, if it is compiled already

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """Every identifier in the code, so that the glue defines only what is used."""
        code = re.sub(r"//.*", "", self.text)
        pasted = [prefix + slot.name for prefix in re.findall(r"(\w+_)##", code) for slot in self.slots]
        return frozenset(re.findall(r"\w+", code) + pasted)

    @functools.cached_property
    def functions(self) -> frozenset[str]:
        """The element-wise functions that the code calls, whose files the glue includes."""
        return frozenset(name for name in function_files() if f"op_{name}" in self.words)


def names() -> list[str]:
    """The built-in shaders."""
    return sorted(path.relative_to(ROOT).with_suffix("").as_posix() for path in ROOT.rglob("*.comp"))


def read(file: str) -> str:
    """The text of a file under `shaders_glsl`, or what has been swapped in for it."""
    if file in _overrides:
        return _overrides[file]
    path = ROOT / file
    if not (path.resolve().is_relative_to(ROOT.resolve()) and path.is_file()):
        raise ShaderError(f"there is no shader file {file!r}")
    return path.read_text(encoding="utf-8-sig")


def override(file: str, text: str | None) -> None:
    """Swaps the text of a file, or puts it back. The caller renews whatever was built from the old text."""
    read(file)
    if text is None:
        _overrides.pop(file, None)
    else:
        _overrides[file] = text
    load.cache_clear()
    function_files.cache_clear()


def overrides() -> tuple[tuple[str, str], ...]:
    """Each swapped file with its text."""
    return tuple(sorted(_overrides.items()))


def is_edited(source: str) -> bool:
    """Whether some of this expanded GLSL comes from a swapped file."""
    return any(f'"{file}"' in source for file in _overrides)


def expand(text: str, file: str, seen: set[str]) -> str:
    """Replaces each `#include`, once, leaving `#line` marks so that errors name the right file and line."""

    def include(match: re.Match[str]) -> str:
        name = match[1] if "/" in match[1] else f"include/{match[1]}"
        if name in seen:
            return ""
        seen.add(name)
        next_line = text.count("\n", 0, match.start()) + 2
        return f'{expand(read(name), name, seen)}\n#line {next_line} "{file}"'

    return f'#line 1 "{file}"\n{_INCLUDE.sub(include, text)}'


@functools.cache
def load(name: str) -> Shader:
    """The built-in shader at `shaders_glsl/<name>.comp`."""
    text = expand(read(f"{name}.comp"), f"{name}.comp", {f"{name}.comp"})
    constants = [(word.strip(), kind) for kind, words in _CONSTANTS.findall(text) for word in words.split(",")]
    slots = [
        Slot(slot, access, kind, _parse_dims(dims), frozenset(qualifiers.split()))
        for access, qualifiers, kind, slot, dims in _SLOT.findall(text)
    ]
    text = _SLOT.sub(r"// \g<0>", _CONSTANTS.sub(r"// \g<0>", text))
    return Shader(name, text, tuple(slots), tuple(constants))


@functools.cache
def function_files() -> dict[str, str]:
    """For each element-wise function `op_<name>`, the file in `functions/` that defines it."""
    files = [path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("functions/*.glsl"))]
    files.remove(INT64_FILE)  # it answers only for what no other file has
    return {function: file for file in [INT64_FILE, *files] for function in _FUNCTION.findall(read(file))}


def _parse_dims(text: str) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(factor.strip() for factor in dim.split("*")) for dim in re.findall(r"\[(.*?)\]", text))
