"""What codegen puts round every shader, whatever its operands: the prelude, the library and the entry point."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gpulab.arithmetic import ceil_div
from gpulab.runtime.compiler import scanning, shaders
from gpulab.runtime.compiler.declarations import Declarations
from gpulab.runtime.compiler.lowering import GENERATED, VERSION
from gpulab.runtime.compiler.shaders import Shader
from gpulab.runtime.compiler.sizes import Grid
from gpulab.runtime.vulkan.adapters import DeviceInfo

PRELUDE = "include/prelude.glsl"
PIECE = "piece_start_", "piece_end_"
_FEATURE_DEFINES = ("float16", "storage16", "storage8", "preserve_nan", "round_float16", "carries")
_SUBGROUP_FAMILIES = ("basic", "vote", "arithmetic", "ballot", "shuffle", "shuffle_relative")
_PRELUDE_MACROS = ("thread", "workgroup", "SUBGROUP_SIZE", "INFINITY", "NAN")
_GLOBAL_NAME = re.compile(r"^(?:#define|struct|(?:const )?\w+) (\w+)", re.MULTILINE)


def default_threads(limit: int) -> int:
    """Of a workgroup, where no `layout` says."""
    return min(256, limit)


def opening(declared: Declarations) -> list[str]:
    version = VERSION.search(declared.own_code)
    return [version[0] if version else "#version 460", "#extension GL_GOOGLE_cpp_style_line_directive : require"]


def definitions(info: DeviceInfo, subgroup_size: int, own: Mapping[str, Any]) -> list[str]:
    """A dispatch's own defines, and then the device's."""
    defines = dict(own) | {f"HAS_{feature.upper()}": int(feature in info.features) for feature in _FEATURE_DEFINES}
    defines |= {"SUBGROUP_SIZE": subgroup_size, "IS_SOFTWARE": int(info.is_software), "IS_CPU": int(info.is_cpu)}
    defines["FEW_REGISTERS"] = int(info.has_few_registers)
    return define_lines(defines)


def define_lines(defines: Mapping[str, Any]) -> list[str]:
    return [f"#define {name} {int(value) if isinstance(value, bool) else value}" for name, value in defines.items()]


def function_files(functions: Iterable[str], int64: bool) -> list[str]:
    return [*[shaders.INT64_FILE] * int64, *sorted({shaders.function_files()[name] for name in functions})]


def included(files: Iterable[str], seen: set[str]) -> str:
    return shaders.expand("\n".join(f'#include "{file}"' for file in files), GENERATED, seen)


def own_library(shader: Shader, declared: Declarations, info: DeviceInfo, seen: set[str]) -> list[str]:
    """The prelude, the functions that a user's kernel calls, and the extensions that it need not ask for."""
    types = {operand.type for operand in [*declared.operands.values(), *declared.absent]}
    has_int64 = "int64" in types and f'"{shaders.INT64_FILE}"' not in shader.text
    lines = [included([PRELUDE, *function_files(shader.functions, has_int64)], seen)]
    if "subgroups" in info.features:
        lines += [f"#extension GL_KHR_shader_subgroup_{family} : enable" for family in _SUBGROUP_FAMILIES]
    return lines + ["#extension GL_EXT_bfloat16 : require"] * ("bfloat16_t" in types)


def hiding(library: str, own: str, taken: frozenset[str]) -> Callable[[str], str]:
    """Renames what the `library` of fused functions defines and a kernel has too, such as its own `sigmoid`."""
    clashes = (_global_names(library) - _global_names(own)) & taken
    if not clashes:
        return str
    return functools.partial(re.compile(rf"(?<![\w./])({'|'.join(sorted(clashes))})\b").sub, r"fused_\1")


def _global_names(library: str) -> set[str]:
    return set(_GLOBAL_NAME.findall(scanning.without_comments(library)))


def released_names(declared: Declarations) -> list[str]:
    """Gives up the prelude's macros whose names a user's kernel has taken."""
    pattern = rf"(?:#define|\b(?:u?int|float|[iu]?vec\d))\s+({'|'.join(_PRELUDE_MACROS)})\b"
    taken = {*re.findall(pattern, declared.own_code), *declared.operands, *declared.all_constants()}
    return [f"#undef {name}" for name in _PRELUDE_MACROS if name in taken]


def workgroup_layout(declared: Declarations, info: DeviceInfo) -> list[str]:
    if not declared.operands or "local_size" in declared.code:
        return []
    return [f"layout(local_size_x = {default_threads(info.threads)}, local_size_x_id = 1000) in;"]


def fits(grid: Grid, info: DeviceInfo) -> bool:
    return all(size <= limit for size, limit in zip(grid, info.groups, strict=True))


def folded(grid: Grid, limits: Grid) -> Grid:
    """A grid within the limits that has at least as many workgroups."""
    total = math.prod(grid)
    depth = ceil_div(total, limits[0] * limits[1])
    rows = ceil_div(total, limits[0] * depth)
    return ceil_div(total, rows * depth), rows, depth


def entry_point(
    fold: Grid | None, number: Callable[[int], str], first: str = "", in_pieces: bool = False
) -> tuple[list[str], list[str]]:
    """What goes before a shader and after it, so that it believes in the grid `fold` while it runs on a folded one.

    Each thread runs the statements in `first` before the shader's own. With `in_pieces`, a dispatch runs only the
    workgroups of `fold` between the two constants of PIECE.
    """
    if not (fold or first):
        return [], []
    before, after, call = ["#define main shader_main"], [f'#line 1 "{GENERATED}"', "#undef main"], "shader_main();"
    if fold:
        columns, rows, layers = map(number, fold)
        before += [
            "uvec3 gpulab_group;",
            "#define gl_WorkGroupID gpulab_group",
            f"#define gl_NumWorkGroups uvec3({columns}, {rows}, {layers})",
            "#define gl_GlobalInvocationID (gpulab_group * gl_WorkGroupSize + gl_LocalInvocationID)",
        ]
        after += ["#undef gl_WorkGroupID", "#undef gl_NumWorkGroups"]
        call = (
            "uint line_ = gl_WorkGroupID.y + gl_NumWorkGroups.y * gl_WorkGroupID.z;"
            "\n  uint n_ = gl_WorkGroupID.x + gl_NumWorkGroups.x * line_;"
            f"{f' n_ += {PIECE[0]};' * in_pieces}"
            f"\n  gpulab_group = uvec3(n_ % {columns}, n_ / {columns} % {rows}, n_ / {columns} / {rows});"
            f"\n  if ({f'n_ < {PIECE[1]}' if in_pieces else f'gpulab_group.z < {layers}'}) {call}"
        )
    return before, [*after, f"void main() {{\n  {first}{call}\n}}"]
