"""Makes a complete compute shader of what the user wrote, keeping every line's number."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from gpulab.kernels.declarations import Declarations, Operand
from gpulab.kernels.listing import Listing
from gpulab.runtime.compiler import shaders
from gpulab.runtime.vulkan.adapters import DeviceInfo

THREAD_COUNT = "gpulab_threads"  # the push constant behind a body's bounds guard
_FIRST_BINDING = 1000  # clear of those that the user numbers; all are numbered anew afterwards
_VERSION = re.compile(r"^[ \t]*#version[^\n]*", re.MULTILINE)
_SUBGROUP_FAMILIES = ("basic", "vote", "arithmetic", "ballot", "shuffle", "shuffle_relative")
_ACCESS = {"input": "readonly ", "output": "", "inout": ""}

Grid = tuple[int, int, int]


def complete(
    listing: Listing,
    declared: Declarations,
    info: DeviceInfo,
    defines: Mapping[str, Any],
    fold: Grid | None,
    watch: bool,
) -> tuple[str, int]:
    """The GLSL, and the subgroup size that it needs, or 0.

    With `fold`, the shader believes in a grid of that size while it runs on one that the device can take. With
    `watch`, it holds the sanitizer's functions.
    """
    edits = [
        (start, end, " ".join(_buffer(declared, each) for each in operands)) for start, end, operands in declared.spans
    ]
    edits += [(*declared.defines[name].span(2), repr(value)) for name, value in defines.items()]
    version = _VERSION.search(declared.code)
    edits += [(*version.span(), "")] if version else []
    if declared.body is not None:
        edits.append((declared.body, declared.body, _opening(declared)))
    text = listing.text
    for start, end, new in sorted(edits, key=lambda edit: (-edit[0], -edit[1])):
        text = text[:start] + new + "\n" * text.count("\n", start, end) + text[end:]
    text += "" if declared.body is None else "\n}}"

    with_prelude = bool(declared.operands) or "#include" in declared.code
    text = shaders.expand(text, listing.mark, {"include/prelude.glsl"})
    subgroup_size = info.subgroup_size if "SUBGROUP_SIZE" in text and "subgroups" in info.features else 0
    if re.search(r"(#define|\bu?int)\s+SUBGROUP_SIZE\b", declared.code):
        subgroup_size = 0  # the user's own name
    lines = [version[0] if version else "#version 460", "#extension GL_GOOGLE_cpp_style_line_directive : require"]
    if watch:
        lines += [
            f"#define GPULAB_BY_SUBGROUP {int(declared.orders_subgroups)}",
            f"#define GPULAB_ON_A_CPU {int(info.is_software)}",
            shaders.expand('#include "kernels/sanitizer.glsl"', "glue", set()),
        ]
    if with_prelude or "SUBGROUP_SIZE" in text:
        lines += _prelude(declared, info, subgroup_size, with_prelude)
    lines += _operand_glue(declared)
    if declared.operands and "local_size" not in declared.code:
        lines.append(f"layout(local_size_x = {min(256, info.threads)}, local_size_x_id = 1000) in;")
    if fold:
        lines += [
            "uvec3 gpulab_group() {",
            "  uint line = gl_WorkGroupID.y + gl_NumWorkGroups.y * gl_WorkGroupID.z;",
            "  uint n = gl_WorkGroupID.x + gl_NumWorkGroups.x * line;",
            f"  return uvec3(n % {fold[0]}u, n / {fold[0]}u % {fold[1]}u, n / {fold[0] * fold[1]}u);",
            "}",
            "#define gl_WorkGroupID gpulab_group()",
            f"#define gl_NumWorkGroups uvec3{fold}",
            "#define gl_GlobalInvocationID (gpulab_group() * gl_WorkGroupSize + gl_LocalInvocationID)",
        ]
    if not (fold or watch):
        return "\n".join([*lines, text, ""]), subgroup_size
    before = "gpulab_start(); " * watch + (f"if (gpulab_group().z < {fold[2]}u) " if fold else "")
    ending = ['#line 1 "glue"', "#undef main", f"void main() {{ {before}users_main(); }}"]
    return "\n".join([*lines, "#define main users_main", text, *ending, ""]), subgroup_size


def _buffer(declared: Declarations, operand: Operand) -> str:
    binding = _FIRST_BINDING + list(declared.operands).index(operand.name)
    arrays = {operand.name: operand.type}
    if operand.type == "float" and re.search(rf"\b{operand.name}_vec4\b", declared.code):
        arrays[f"{operand.name}_vec4"] = "vec4"  # the same memory, four at a time
    head = f"layout(binding = {binding}) {_ACCESS[operand.role]}buffer"
    return " ".join(f"{head} Buffer_{name} {{ {kind} {name}[]; }};" for name, kind in arrays.items())


def _opening(declared: Declarations) -> str:
    """What stands before a body, on one line."""
    first = next(operand for operand in declared.operands.values() if operand.role != "input")
    names = {*declared.operands, *declared.constants, *declared.sizes}
    index, columns = "gl_GlobalInvocationID.x", f"uint({first.dims[-1].text})"
    given = {"i": index, "row": f"{index} / {columns}", "column": f"{index} % {columns}"}
    variables = "".join(f"uint {name} = {value}; " for name, value in given.items() if name not in names)
    return f" void main() {{ if ({index} >= {THREAD_COUNT}) return; {variables}{{ "


def _prelude(declared: Declarations, info: DeviceInfo, subgroup_size: int, whole: bool) -> list[str]:
    """What the built-in shaders start from, less the names that the user has taken."""
    macros = {
        f"HAS_{name.upper()}": int(name in info.features)
        for name in ("float16", "storage16", "storage8", "preserve_nan")
    }
    macros |= {"SUBGROUP_SIZE": subgroup_size, "IS_SOFTWARE": int(info.is_software)}
    lines = [f"#define {name} {value}" for name, value in macros.items()]
    if whole:
        lines += [shaders.expand('#include "prelude.glsl"', "glue", set()), "#define workgroup gl_WorkGroupID"]
    if whole and "subgroups" in info.features:
        lines += [f"#extension GL_KHR_shader_subgroup_{family} : enable" for family in _SUBGROUP_FAMILIES]
    if any(operand.type == "bfloat16_t" for operand in declared.operands.values()):
        lines.append("#extension GL_EXT_bfloat16 : require")
    for name in ("thread", "workgroup", "SUBGROUP_SIZE", "INFINITY", "NAN"):
        if re.search(rf"(#define|\b(u?int|float|[iu]?vec\d))\s+{name}\b", declared.code):
            lines.append(f"#undef {name}")
    return lines


def _operand_glue(declared: Declarations) -> list[str]:
    """The push constants, and for each operand a macro `x(row, column)` that works out the flat index."""
    members = dict.fromkeys(declared.sizes, "uint") | declared.constants
    members |= {} if declared.body is None else {THREAD_COUNT: "uint"}
    block = " ".join(f"{kind} {name};" for name, kind in members.items())
    lines = [f"layout(push_constant) uniform Constants_ {{ {block} }};"] if members else []
    for operand in declared.operands.values():
        address = "i0_"
        for axis, dim in enumerate(operand.dims[1:], 1):
            address = f"({address}) * ({dim.text}) + (i{axis}_)"
        parameters = ", ".join(f"i{axis}_" for axis in range(len(operand.dims)))
        lines.append(f"#define {operand.name}({parameters}) {operand.name}[{address}]")
    return lines
