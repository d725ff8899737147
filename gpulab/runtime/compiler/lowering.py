"""Turns the kernel language into GLSL that only lacks its constants, buffers and accessors, which codegen adds.

Each operand becomes a slot of one of two kinds. One that is reached through accessors takes any strides and type, and
can be fused. One that is an array does not. `x[j]` becomes an accessor's call wherever `usage` shows that to be safe.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpulab.runtime.compiler import arrays, scanning
from gpulab.runtime.compiler.accessors import converter
from gpulab.runtime.compiler.declarations import THREAD_COUNT, Declarations, Operand
from gpulab.runtime.compiler.formulas import Formula
from gpulab.runtime.compiler.scanning import Edit
from gpulab.runtime.compiler.usage import Usage, Use

GENERATED = "generated"  # in place of a file's name, in `#line` marks
VERSION = re.compile(r"^[ \t]*#version[^\n]*", re.MULTILINE)
_KINDS = {"uint": "int", "float16_t": "float", "bfloat16_t": "float"}
_FLAT = "gpulab_"  # before the accessors that stand for `x[j]`, since the code may have a `load_x` of its own


@dataclass(frozen=True)
class Slot:
    """An operand as the passes see it."""

    name: str
    access: str  # input, output (unless it is raw, every element is stored exactly once) or inout
    kind: str  # float, int, int64 or bool, or the name of a define that says which
    dims: tuple[Formula, ...]
    qualifiers: frozenset[str]  # reused: loaded many times; raw: the shader indexes memory itself; coherent
    buffers: tuple[str, ...] = ()  # of an array: their declarations
    prefix: str = ""  # of its accessors' names

    def sizes(self, values: Mapping[str, Any]) -> tuple[int, ...]:
        return tuple([dim(values) for dim in self.dims])


def lower(
    declared: Declarations, values: Mapping[str, Any], *, built_in: bool = False, only_arrays: bool = False
) -> tuple[str, tuple[Slot, ...]]:
    """The GLSL and its slots. `values` are those of the constants that are compiled in."""
    return _Lowering(declared, values, built_in, only_arrays).result()


class _Lowering:
    def __init__(self, declared: Declarations, values: Mapping[str, Any], built_in: bool, only_arrays: bool) -> None:
        self.declared, self.built_in, self.only_arrays = declared, built_in, only_arrays
        self.values = declared.defined_numbers() | dict(values)
        self.usage = Usage(declared)
        self.edits: list[Edit] = [self._removal(*span) for span in declared.spans]
        self.edits += [
            (*match.span(2), repr(values[name])) for name, match in declared.defines.items() if name in values
        ]
        self.edits += [(*match.span(), "") for match in VERSION.finditer(declared.code)]
        self.before: list[str] = []
        self.stores: list[str] = []  # that follow a body

    def result(self) -> tuple[str, tuple[Slot, ...]]:
        declared = self.declared
        slots = tuple(map(self._slot, declared.operands.values()))
        for operand in declared.absent:
            self._define_array(operand)
        after = [] if declared.body is None else self._wrap_body(declared.body)
        macros = "\n".join(self.before)
        operands = [*declared.operands.values(), *declared.absent] if macros else []
        sizes = {
            call: size for each in operands for call, size in arrays.size_functions(each).items() if call in macros
        }
        after += [f"uint {call} {{ return {size}; }}" for call, size in sizes.items()]
        text = scanning.edited(declared.text, self.edits) + "\n}}" * (declared.body is not None)
        lines = [*(f"uint {call};" for call in sizes), *self.before, text]
        return "\n".join(lines + [f'#line 1 "{GENERATED}"', *after] * bool(after)), slots

    def _removal(self, start: int, end: int) -> Edit:
        """A declaration that has its line to itself stays, as a comment."""
        text, line_end = self.declared.text, (self.declared.code + "\n").index("\n", end)
        is_alone = "\n" not in text[start:end] and not self.declared.code[end:line_end].strip()
        return (start, start, "// ") if is_alone and "/*" not in text[start:line_end] else (start, end, "")

    def _slot(self, operand: Operand) -> Slot:
        dims = tuple(dim.given(self.values) for dim in operand.dims)
        slot = Slot(operand.name, operand.role, _KINDS.get(operand.type, operand.type), dims, operand.qualifiers)
        if not self.only_arrays and (reached := self._through_accessors(operand, slot)):
            return reached
        self._define_array(operand)
        buffers = tuple(arrays.buffers(operand, self.usage))
        return replace(slot, dims=_flat(dims), qualifiers=slot.qualifiers | {"raw"}, buffers=buffers)

    def _define_array(self, operand: Operand) -> None:
        file, line = scanning.locate(self.declared.text, operand.position)
        for definition in arrays.accessors(operand, self.usage):
            is_function = definition.endswith("}")  # what the sanitizer finds there is shown at the declaration
            self.before += (
                [f'#line {line} "{file}"', definition, f'#line 1 "{GENERATED}"'] if is_function else [definition]
            )

    def _through_accessors(self, operand: Operand, slot: Slot) -> Slot | None:
        usage, name = self.usage, operand.name
        called = set(usage.accessors(name))
        if called:
            if usage.goes_by_name(name) or operand.type == "uint":
                return None
            if self.built_in:
                return slot
            is_stored = not called.isdisjoint({"store_", "store4_"})
            is_fit = operand.role != "output" or (is_stored and not re.search(rf"\bload\d?_{name}\b", usage.code))
            return (
                slot if is_fit and "raw" not in slot.qualifiers and called.isdisjoint({"data_", "address_"}) else None
            )
        uses = usage.indexings(name) if name in usage.words or f"{name}_vec4" in usage.words else []
        if self.built_in and uses == []:
            return slot
        if uses is None or operand.type == "bfloat16_t" or not slot.qualifiers.isdisjoint({"raw", "coherent"}):
            return None
        flat = replace(slot, dims=_flat(slot.dims), prefix=_FLAT)
        if operand.role == "input":
            self._load_at(operand, uses)
            return flat if usage.is_read_once(operand, uses) else replace(flat, qualifiers=frozenset({"reused"}))
        if operand.role == "output" and usage.is_always_assigned(operand, uses):
            element = f"element_of_{name}"
            self.before.append(f"{operand.type} {element};")
            self.edits += [(use.start, use.closing + 1, element) for use in uses]
            self.stores.append(f"{_FLAT}store_{name}(gl_GlobalInvocationID.x, {converter(slot.kind)}({element}));")
            return flat
        return None

    def _load_at(self, operand: Operand, uses: list[Use]) -> None:
        call, (indices, place) = (
            f"{converter(operand.type)}({_FLAT}load_{operand.name}(uint(",
            arrays.flat_index(operand),
        )
        self.before.append(f"#define {operand.name}({indices}) {call}{place})))")
        for start, opening, closing in uses:
            if self.declared.code[opening] == "[":
                self.edits += [(start, opening + 1, call), (closing, closing + 1, ")))")]

    def _wrap_body(self, start: int) -> list[str]:
        """Opens a function round the body, on its first line, and returns the `main` that calls it."""
        declared, first, index = self.declared, self.declared.first_output, "gl_GlobalInvocationID.x"
        assert first is not None
        taken = {*declared.operands, *declared.constants, *declared.sizes}
        columns = f"uint({(1, *first.dims)[-1]})"
        given = {"i": index, "row": f"{index} / {columns}", "column": f"{index} % {columns}"}
        # A change that `usage` cannot see, as through an `inout` parameter, then does not compile.
        kind = "const uint" if self.stores else "uint"
        variables = "".join(f"{kind} {name} = {value}; " for name, value in given.items() if name not in taken)
        self.edits.append((start, start, f" void body_() {{ {variables}{{ "))
        return [f"void main() {{ if ({index} >= {THREAD_COUNT}) return; body_(); {' '.join(self.stores)} }}"]


def _flat(dims: tuple[Formula, ...]) -> tuple[Formula]:
    return (Formula(" * ".join(f"({dim})" for dim in dims) or "1"),)
