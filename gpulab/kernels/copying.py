"""Makes the text of a user's kernel from a built-in shader."""

from __future__ import annotations

import re
from typing import Any

from gpulab.errors import ShaderError
from gpulab.kernels import editing
from gpulab.runtime.compiler import scanning, shaders
from gpulab.runtime.compiler.declarations import Declarations, parse
from gpulab.runtime.compiler.dispatch import Call

_LIBRARY = ("include/", "functions/")


def copy_shader(name: str) -> str:
    """A built-in shader as the text of a kernel of your own: `gl.Kernel(gl.kernels.copy_shader("softmax"))`.

    Its defines, sizes and constants are those of its last dispatch, and so is its grid, unless it declares one. The
    files that it includes are written out, except for those that any kernel may include.
    """
    files = [file for file in editing.matching_files(name) if file.endswith(".comp")]
    if not files:
        raise ShaderError(f"{name} is no whole shader; a kernel can #include it, and --edit changes it")
    calls = [call for call in editing.recent_calls() if f"{call.shader.name}.comp" in files]
    call = next((each for each in calls if each.name == name), calls[0] if calls else None)
    if call is not None and call.function is not None:
        raise ShaderError(f"{name} is element-wise, so it has no shader of its own; write it as a body")
    file = f"{call.shader.name}.comp" if call else editing.find_file(name)
    text = _written_out(file, {file})
    mark = f'#line 1 "{file}"\n'
    declared = parse(mark + text, callers_define=True)
    if call is None:
        if _needs_a_caller(declared):
            raise ShaderError(f"{file} takes its defines and its grid from the op that launches it; run that op first")
        return text
    values, words = dict(call.values), set(re.findall(r"\w+", shaders.expand(text, file, set())))
    head = [f"// A copy of {file}, set up for the sizes of its last dispatch, in {call.name}."]
    head += [
        f"#define {key} {int(value) if isinstance(value, bool) else value}"
        for key, value in values.items()
        if key in words and key not in declared.all_constants()
    ]
    if declared.body is None and declared.formulas.keys().isdisjoint({"threads", "groups"}):
        head.append(
            f"groups {', '.join(map(str, call.grid))};  // write this as a formula before you tune what it follows"
        )
    if call.flops and "flops" not in declared.formulas:
        head.append(f"flops {call.flops};")
    edits = [edit for span in declared.spans if (edit := _as_called(declared, *span, call))]
    return "\n".join([*head, "", scanning.edited(declared.text, edits).removeprefix(mark)])


def _written_out(file: str, seen: set[str]) -> str:
    def include(match: re.Match[str]) -> str:
        name = shaders.path_of(match[1])
        if name.startswith(_LIBRARY) and not re.search(r"^(input|output|inout|constant) ", shaders.read(name), re.M):
            return match[0]
        if name in seen:
            return ""
        seen.add(name)
        return f"// From {name}\n{_written_out(name, seen).rstrip()}\n// End of {name}"

    return shaders.INCLUDE.sub(include, shaders.read(file))


def _needs_a_caller(declared: Declarations) -> bool:
    formulas = [*(declared.local_size() or ()), *(dim for each in declared.operands.values() for dim in each.dims)]
    unknown = {name for formula in formulas for name in formula.names} - {*declared.all_constants(), *declared.defines}
    return bool(unknown)


def _as_called(declared: Declarations, start: int, end: int, call: Call) -> scanning.Edit | None:
    """A declaration with the call's values as defaults, or with the operands that the call left out as `absent`."""
    if constants := re.fullmatch(r"(constant\s+(?:pushed\s+)?(\w+))\s+(.*);", declared.code[start:end], re.DOTALL):
        names = [part.partition("=")[0].strip() for part in scanning.listed(constants[3])]
        defaults = (name + _default(dict(call.values)[name], constants[2]) for name in names)
        return start, end, f"{constants[1]} {', '.join(defaults)};"
    given = {slot.name for slot, operand in zip(call.shader.slots, call.operands, strict=True) if operand is not None}
    operands = [operand for operand in declared.operands.values() if operand.position == start]
    if given.issuperset(operand.name for operand in operands):
        return None
    parts = (
        [each.role, *(sorted(each.qualifiers) if each.name in given else ["absent"]), each.type, f"{each};"]
        for each in operands
    )
    return start, end, " ".join(word for part in parts for word in part)


def _default(value: Any, kind: str) -> str:
    if "vec" in kind:
        return ""
    number = float(value) if kind == "float" else int(value)
    return f" = {number!r}".replace("inf", "1e999")
