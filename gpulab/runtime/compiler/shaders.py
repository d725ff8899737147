"""Reads the GLSL files, with their includes, and holds the record of a shader that can be launched."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gpulab.errors import ShaderError
from gpulab.runtime.compiler import scanning
from gpulab.runtime.compiler.declarations import Declarations, parse
from gpulab.runtime.compiler.lowering import Slot, lower

_PACKAGE = Path(__file__).parents[2]
# A wheel holds the shaders inside the package; a checkout, beside it.
ROOT = _PACKAGE / "shaders_glsl" if (_PACKAGE / "shaders_glsl").is_dir() else _PACKAGE.parent / "shaders_glsl"

INCLUDE = re.compile(r'^[ \t]*#include\s+"([^"]+)".*$', re.MULTILINE)
_FUNCTION = re.compile(r"^(?:#pragma op ([\w ]+)\n)?(\w+) op_(\w+)\(", re.MULTILINE)

INT64_FILE = "functions/int64.glsl"  # the type, and its form of every function that takes integers

_overrides: dict[str, str] = {}


class Function(NamedTuple):
    """An element-wise function `op_<name>`. Its signature, and a `#pragma op` above it, say what fusion must know."""

    file: str
    on_vec4: bool  # it takes and gives four neighbours at once, as a 2 x 2 pooling does
    costly: bool  # it is never computed twice
    selects: bool  # it gives a value of its first argument, or zero


@dataclass(frozen=True, eq=False)
class Shader:
    """GLSL with its includes expanded and its declarations lowered.

    One with nothing `declared` is complete as it stands: its slots are its bindings in order, and its constants are
    its push constants, one word each. A `checked` shader keeps its indices inside their arrays.
    """

    name: str
    text: str
    slots: tuple[Slot, ...]
    constants: tuple[tuple[str, str], ...]  # name and type
    declared: Declarations | None = None
    built_in: bool = False
    checked: bool = False
    # Of a user's kernel:
    subgroup_size: int = 0  # that its pipeline must have
    specialisation: tuple[tuple[str, Any], ...] = ()
    spirv: bytes | None = None  # if it is complete

    @functools.cached_property
    def has_accessors(self) -> bool:
        """Whether codegen writes its accessors, so that neighbours can be fused into it."""
        return self.declared is not None

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """Every identifier in the code, so that codegen defines only what is used."""
        code = scanning.without_comments(self.text)
        pasted = [prefix + slot.name for prefix in re.findall(r"\b(\w+_)##", code) for slot in self.slots]
        return frozenset(re.findall(r"\w+", code) + pasted)

    @functools.cached_property
    def functions(self) -> frozenset[str]:
        """The element-wise functions that the code calls and does not define, whose files codegen includes."""
        return called_functions(self.text, self.words)


def called_functions(text: str, words: Collection[str]) -> frozenset[str]:
    called = (name for name in functions() if f"op_{name}" in words)
    return frozenset(name for name in called if not re.search(rf"(float|int|bool|vec4|#define) +op_{name}\b", text))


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
    functions.cache_clear()
    function_files.cache_clear()


def overrides() -> tuple[tuple[str, str], ...]:
    """Each swapped file with its text."""
    return tuple(sorted(_overrides.items()))


def is_edited(source: str) -> bool:
    """Whether some of this expanded GLSL comes from a swapped file."""
    return any(f'"{file}"' in source for file in _overrides)


def path_of(included: str) -> str:
    return included if "/" in included else f"include/{included}"


def expand(text: str, file: str, seen: set[str]) -> str:
    """Replaces each `#include`, once, leaving `#line` marks so that errors name the right file and line."""

    def include(match: re.Match[str]) -> str:
        name = path_of(match[1])
        if name in seen:
            return ""
        seen.add(name)
        next_line = text.count("\n", 0, match.start()) + 2
        return f'{expand(read(name), name, seen)}\n#line {next_line} "{file}"'

    return f'#line 1 "{file}"\n{INCLUDE.sub(include, text)}'


@functools.cache
def load(name: str) -> Shader:
    """The built-in shader at `shaders_glsl/<name>.comp`."""
    declared, text, slots = _parsed(expand(read(f"{name}.comp"), f"{name}.comp", {f"{name}.comp"}))
    return Shader(name, text, slots, tuple(declared.all_constants().items()), declared, built_in=True)


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> tuple[Declarations, str, tuple[Slot, ...]]:
    """Remembered, since a swap of one file loads all shaders again."""
    declared = parse(text, callers_define=True)
    return declared, *lower(declared, {}, built_in=True)


@functools.cache
def functions() -> dict[str, Function]:
    """Those in the files of `functions/`, by name."""
    files = [path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("functions/*.glsl"))]
    files.remove(INT64_FILE)  # it answers only for what no other file has
    found: dict[str, Function] = {}
    for file in [INT64_FILE, *files]:
        forms = _FUNCTION.findall(read(file))
        traits = {(name, trait) for words, _, name in forms for trait in words.split()}  # one form speaks for all
        for _, result, name in forms:
            found[name] = Function(file, "vec4" in result, (name, "costly") in traits, (name, "selects") in traits)
    return found


@functools.cache
def function_files() -> dict[str, str]:
    """For each element-wise function, the file that defines it."""
    return {name: function.file for name, function in functions().items()}
