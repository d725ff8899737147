"""The code generator: writes the GLSL between a shader and its tensors, and so makes it a complete compute shader.

For `input float x[rows][columns]` a shader may call `load_x(row, column)`; `load4_x`, for four neighbours from a column
that is a multiple of four (zeros past the end); and `load8_x`, for eight as packed halves of type HALF. An output has
`store_y` and `store4_y`, which skips what lies past the end, and `prefetch_y`, which brings into the cache what a
fused store will load. `has_x` says whether the operand is there at all. Strides, storage types and whatever fusion has
plugged in all live in these functions, so no shader deals with them.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpulab import dtypes
from gpulab.errors import ShaderError
from gpulab.runtime.compiler import frame
from gpulab.runtime.compiler.accessors import VECTOR, Accessor, Binding, packer, splat, zero
from gpulab.runtime.compiler.dispatch import Node, Port
from gpulab.runtime.compiler.expressions import (
    Apply,
    Expression,
    Result,
    Scalar,
    as_kind,
    as_operand,
    is_rounded,
    kind_of,
    mixes_neighbours,
    number_of,
    scalar,
    terms,
)
from gpulab.runtime.compiler.lowering import Slot
from gpulab.runtime.compiler.shaders import Shader
from gpulab.runtime.compiler.sizes import Grid
from gpulab.runtime.compiler.views import POSITIONS, View, regroup
from gpulab.runtime.vulkan.adapters import DeviceInfo

_FIRST_BINDING = 1000  # clear of those that a user numbers; all are numbered anew afterwards
_WORKGROUP = "#define workgroup gl_WorkGroupID"
COMPONENTS = {"v": "float", "i": "int", "u": "uint"}  # by the first letter of a vector's type
# Knowing these saves a compiler work, as in pow(x, 3). Other floats are pushed, as they may be annealed.
_FOLDED_FLOATS = {0, 0.5, 1, 2, 3, 4, math.inf}


@dataclass(frozen=True)
class Assembly:
    """A node as Vulkan takes it."""

    source: str
    bindings: list[Binding]
    push: list[int]
    grid: tuple[int, int, int]
    subgroup_size: int  # that the pipeline must have, or 0 for any
    built_in: bool


def assemble(node: Node, info: DeviceInfo, specialise: bool, in_pieces: bool = False) -> Assembly:
    """With `specialise`, sizes become literals: faster code, but a pipeline for every shape.

    A `pushed` constant, such as a time step, stays one even then, so that its dispatches share a pipeline. With
    `in_pieces`, the first two words that are pushed say which workgroups run.
    """
    if not node.call.shader.has_accessors:
        return _assemble_complete(node)
    return Generator(node, info, specialise).assemble(in_pieces)


def standalone(shader: Shader, info: DeviceInfo, fold: Grid | None, watch: bool, with_prelude: bool) -> str:
    """A user's kernel whose operands are all arrays, as one source for all sizes. Plain GLSL is such a kernel.

    With `fold`, it believes in a grid of that size. With `watch`, it holds the sanitizer's functions.
    """
    declared = shader.declared
    assert declared is not None
    lines = frame.opening(declared)
    if watch:
        lines += [
            f"#define GPULAB_BY_SUBGROUP {int(declared.orders_subgroups)}",
            f"#define GPULAB_ON_A_CPU {int(info.is_software)}",
            frame.included(["kernels/sanitizer.glsl"], set()),
        ]
    if with_prelude or "SUBGROUP_SIZE" in shader.words:
        lines += frame.definitions(info, shader.subgroup_size, {})
        lines += [*frame.own_library(shader, declared, info, set()), _WORKGROUP] if with_prelude else []
        lines += frame.released_names(declared)
    lines += push_block(shader.constants)
    for number, slot in enumerate(shader.slots, _FIRST_BINDING):
        lines += _buffers(slot, number)
    before, after = frame.entry_point(fold, "{}u".format, "gpulab_start(); " * watch)
    return "\n".join([*lines, *frame.workgroup_layout(declared, info), *before, shader.text, *after, ""])


def push_block(members: Iterable[tuple[str, str]]) -> list[str]:
    block = " ".join(f"{kind} {name};" for name, kind in members)
    return [f"layout(push_constant) uniform Constants_ {{ {block} }};"] if block else []


def _buffers(slot: Slot, number: int) -> list[str]:
    return [f"layout(binding = {number}) {declaration}" for declaration in slot.buffers]


def _whole(port: Port) -> Binding:
    view = (port.reads() or [port.stores[0].view])[0]
    return Binding(view, port.slot.name, bool(port.reads()), bool(port.stores), exact=True)


def _assemble_complete(node: Node) -> Assembly:
    shader, values = node.call.shader, dict(node.call.values)
    push = [scalar(values[name], kind).bits for name, kind in shader.constants]
    return Assembly(shader.text, list(map(_whole, node.ports)), push, node.call.grid, shader.subgroup_size, False)


def _alone(binding: Binding, bindings: list[Binding]) -> bool:
    """Whether no other binding shares memory with it that either of them writes."""
    others = (other for other in bindings if other is not binding and (other.writes or binding.writes))
    return not (binding.coherent or binding.may_alias or binding.is_handed_on) and not any(
        binding.view.overlaps(other.view) for other in others
    )


def _as_scalar(value: float | Scalar, kind: str) -> Scalar:
    return value if isinstance(value, Scalar) else scalar(value, kind)


def _literal(value: Scalar) -> str:
    if value.kind == "bool":
        return "true" if value.bits else "false"
    if value.kind != "float":
        return f"{value.bits}u" if value.kind == "uint" else f"int({value.bits}u)"
    number = number_of(value)
    if math.isfinite(number):
        return f"({number:.9e})"
    return "(0.0 / 0.0)" if math.isnan(number) else f"({math.copysign(1, number)} / 0.0)"


class Generator:
    def __init__(self, node: Node, info: DeviceInfo, specialise: bool) -> None:
        self.node, self.info, self.specialise = node, info, specialise
        self.shader, self.values = node.call.shader, dict(node.call.values)
        self.pushed: list[tuple[str, Scalar]] = []
        self.fixed: list[str] = []
        self.bindings: dict[object, Binding] = {}
        self.functions: set[str] = set()
        self.code: list[str] = []
        self.own_names: list[str] = []  # come last, since one such as `min` hides GLSL's from what follows
        assert self.shader.declared is not None
        self.declared = self.shader.declared

    def assemble(self, in_pieces: bool) -> Assembly:
        shader, info, grid = self.shader, self.info, self.node.call.grid
        self.pushed += [(name, Scalar("uint", 0)) for name in frame.PIECE if in_pieces]
        bound = self.define()
        fold = None if frame.fits(grid, info) else grid
        before, after = frame.entry_point(grid if in_pieces else fold, self.number, in_pieces=in_pieces)
        subgroup_size = self.subgroup_size()
        library, code = self._library(subgroup_size)
        buffers, arrays = self.declarations(0)
        lines = [
            *frame.opening(self.declared),
            *library,
            *push_block((name, value.kind) for name, value in self.pushed),
            *self.fixed,
            *buffers,
            *code,
            _WORKGROUP,
            *([] if shader.built_in else frame.released_names(self.declared)),
            *self.own_names,
            *arrays,
            *frame.workgroup_layout(self.declared, info),
            *before,
            shader.text,
            *after,
        ]
        source = sys.intern("\n".join(lines))  # a loop's dispatches share one copy
        grid = frame.folded(grid, info.groups) if fold else grid
        return Assembly(source, bound, [value.bits for _, value in self.pushed], grid, subgroup_size, shader.built_in)

    def define(self) -> list[Binding]:
        """Writes the constants and the accessors, and returns the bindings that those use."""
        for name, kind in self.shader.constants:
            self._define_constant(name, kind)
        for port in self.node.ports:
            self._define_port(port)
        self.bindings = {key: binding for key, binding in self.bindings.items() if binding.arrays or binding.exact}
        return list(self.bindings.values())

    def declarations(self, first: int) -> tuple[list[str], list[str]]:
        """Of the buffers behind accessors, and of those that the shader indexes itself, numbered from `first`."""
        bound, buffers, arrays = list(self.bindings.values()), [], []
        for number, (key, binding) in enumerate(self.bindings.items(), first):
            buffers += binding.declarations(number, _alone(binding, bound))
            arrays += _buffers(key.slot, number) if isinstance(key, Port) else []
        return buffers, arrays

    def defines(self) -> dict[str, Any]:
        constants = dict(self.shader.constants)
        return {name: value for name, value in self.values.items() if name.isupper() and name not in constants}

    def subgroup_size(self) -> int:
        if not self.shader.built_in:
            return self.shader.subgroup_size
        uses_subgroups = "SUBGROUP_SIZE" in self.shader.words and "subgroups" in self.info.features
        uses_subgroups &= self.values.get("THREADS", 0) <= self.info.most_subgroups * self.info.subgroup_size
        return self.info.subgroup_size if uses_subgroups else 0

    def _library(self, subgroup_size: int) -> tuple[list[str], list[str]]:
        """The defines and the included files, and the accessors as they call the functions there."""
        shader, constants = self.shader, dict(self.shader.constants)
        lines = frame.definitions(self.info, subgroup_size, self.defines())
        if shader.built_in:
            files = frame.function_files(self.functions | shader.functions, self.meets_int64())
            return [*lines, frame.included([frame.PRELUDE, *files], set())], self.code
        seen: set[str] = set()
        own = frame.own_library(shader, self.declared, self.info, seen)
        fused = frame.included(frame.function_files(self.functions, self.meets_int64()), seen)
        hide = frame.hiding(fused, own[0], shader.words.union(constants, self.declared.operands))
        return [*lines, *own, hide(fused)], list(map(hide, self.code))

    def _define_constant(self, name: str, kind: str) -> None:
        value = self.values[name]
        if "vec" in kind:
            components = (self.unnamed(_as_scalar(each, COMPONENTS[kind[0]])) for each in value)
            self.own_names.append(f"{kind} {name} = {kind}({', '.join(components)});")
        elif self.shader.built_in:
            self._constant(name, scalar(value, kind), name in self.declared.pushed)
        else:  # not `const`: code that compiles for all sizes must compile for each, as with own[n - 1]
            source = self._constant(
                f"c{len(self.pushed) + len(self.fixed)}_", _as_scalar(value, kind), name in self.declared.pushed
            )
            self.own_names.append(f"{kind} {name} = {source};")

    def meets_int64(self) -> bool:
        ports = self.node.ports
        values = terms(value for port in ports for value in (*port.expressions(), *(s.view for s in port.stores)))
        return "int64" in {*map(kind_of, values), *(port.kind for port in ports)}

    def _is_literal(self, value: Scalar) -> bool:
        return self.specialise and (value.kind != "float" or abs(number_of(value)) in _FOLDED_FLOATS)

    def _constant(self, name: str, value: Scalar, is_pushed: bool = False) -> str:
        fixed = self._is_literal(value) and not is_pushed
        if fixed or 4 * len(self.pushed) >= self.info.push_bytes:
            self.fixed.append(f"const {value.kind} {name} = {_literal(value)};")
        else:
            self.pushed.append((name, value))
        return name

    def unnamed(self, value: Scalar) -> str:
        if value.kind == "int64":
            return f"int64({self.number(value.bits)}, {self.number(value.bits >> 32)})"
        if self._is_literal(value):
            return _literal(value)
        return self._constant(f"c{len(self.pushed) + len(self.fixed)}_", value)

    def number(self, value: int) -> str:
        return self.unnamed(Scalar("uint", value & 0xFFFFFFFF))

    def _accessors(self, port: Port) -> dict[View, Accessor]:
        loaded = [term for term in terms(port.expressions()) if isinstance(term, View)]
        stored = [store.view for store in port.stores]
        accessors: dict[View, Accessor] = {}
        for view in dict.fromkeys(loaded + stored):
            name = f"{port.slot.name}_{len(accessors)}" if accessors else port.slot.name
            binding = None
            if view.buffer != POSITIONS:
                key = port if "raw" in port.slot.qualifiers else view  # a raw array must bear its slot's name
                binding = self.bindings.setdefault(key, Binding(view, name, sizes=port.sizes))
                binding.reads |= view in loaded
                binding.writes |= view in stored
                binding.coherent |= "coherent" in port.slot.qualifiers
                binding.may_alias |= port.slot.name in self.node.roles("in_place").values()
            groups = regroup(view.dims, port.sizes)
            assert groups is not None
            accessors[view] = Accessor(name, view, groups, binding, self.number, self.info.features)
        return accessors

    def _define_port(self, port: Port) -> None:
        name, used = port.slot.name, self.shader.words
        if port.slot.buffers:
            if not port.expressions():
                raise ShaderError(f"{self.node.call.name}: {self.shader.name} needs a tensor for {name}")
            self.bindings[port] = _whole(port)
            return
        if not port.slot.prefix:
            self.code.append(f"const bool has_{name} = {'true' if port.expressions() else 'false'};")
        accessors = self._accessors(port)
        functions: list[str] = []
        if "raw" in port.slot.qualifiers:
            if not accessors:
                raise ShaderError(f"{self.node.call.name}: {self.shader.name} needs a tensor for {name}")
            (accessor,) = accessors.values()
            dtype = accessor.view.dtype
            for form in ("data", "data4", "data8"):
                if f"{form}_{name}" in used:
                    accessor.binding.array(form, f"{dtype.name}_t" if form == "data" and dtype.itemsize == 2 else None)
            accessor.widths.add(1)
        else:
            functions = _PortWriter(self, port, accessors).functions(used)
        self.code += [each.definition(width) for each in accessors.values() for width in sorted(each.widths)]
        self.code += functions


class _PortWriter:
    """Writes the load and store functions of one port."""

    def __init__(self, generator: Generator, port: Port, accessors: dict[View, Accessor]) -> None:
        self.generator, self.port, self.accessors = generator, port, accessors
        self.name, self.prefix = port.slot.name, port.slot.prefix
        self.indices = [f"i{axis}" for axis in range(len(port.sizes))]
        self.parameters = [f"uint {index}" for index in self.indices]
        self.count = port.sizes[-1] if port.sizes else 1
        self.length = (
            generator.number(self.count)
            if self.count % 8 and port.sizes and port.expressions() and not self.prefix
            else ""
        )
        self.scalars: dict[Scalar, str] = {}

    def functions(self, used: frozenset[str]) -> list[str]:
        """Those that the shader calls."""
        name, lines = self.name, []
        if self.prefix:
            return self.load(1) if self.port.slot.access == "input" else self.store(1)
        if f"load_{name}" in used:
            lines += self.load(1)
        if not used.isdisjoint({f"load4_{name}", f"load8_{name}"}):
            lines += self.load(4)
        half = self.generator.values.get("HALF") or self.generator.declared.types.get("HALF")
        if f"load8_{name}" in used and isinstance(half, str):
            lines += self.load8(half)
        for width, function in ((1, f"store_{name}"), (4, f"store4_{name}")):
            if function in used:
                lines += self.store(width)
        return lines + (self.prefetch() if f"prefetch_{name}" in used else [])

    def _guard(self, width: int, is_store: bool = False) -> list[str]:
        """In a checked shader a stray load is clamped, and a stray store is dropped."""
        if not (self.generator.shader.checked and self.port.expressions() and self.indices):
            return []
        lasts = zip(self.indices, (self.generator.number(size - 1) for size in self.port.sizes), strict=True)
        lines = [f"if ({i} > {last}) return;" if is_store else f"{i} = min({i}, {last});" for i, last in lasts]
        return lines + [f"{self.indices[-1]} &= ~{width - 1}u;"] * (width > 1)

    def load(self, width: int) -> list[str]:
        kind = self.port.kind
        result = _type(kind, width)
        lines: list[str] = []
        value = zeros = _splat(kind, width, zero(kind))
        if self.port.load is not None:
            (value,) = self._evaluate([as_operand(self.port.load, kind)], width, lines)
            if width == 4 and self.count % 4:
                mix = "mix64" if kind == "int64" else "mix"
                value = f"{mix}({zeros}, {value}, inside({self.indices[-1]}, {self.length}))"
        signature = f"{result} {self.prefix}load{'4' * (width == 4)}_{self.name}({', '.join(self.parameters)})"
        return _function(signature, [*self._guard(width), *lines, f"return {value};"])

    def load8(self, half: str) -> list[str]:
        load = self.port.load
        accessor = self.accessors[load] if isinstance(load, View) and load.dtype.name == half else None
        if accessor and accessor.runs_in(8) and self.count % 8 == 0:
            value = accessor.pack(8)
        else:
            *outer, last = self.indices
            low, high = (f"load4_{self.name}({', '.join([*outer, index])})" for index in (last, f"{last} + 4"))
            high = f"{last} + 4 < {self.length} ? {high} : vec4(0)" if self.length else high
            pack = packer(half, load is not None and is_rounded(load, dtypes.bfloat16))
            value = f"uvec4({pack}({low}), {pack}({high}))"
        return _function(
            f"uvec4 load8_{self.name}({', '.join(self.parameters)})", [*self._guard(8), f"return {value};"]
        )

    def store(self, width: int) -> list[str]:
        lines: list[str] = []
        stores = self.port.stores
        stored = [as_kind(store.value, store.view.dtype.kind) for store in stores]
        values = self._evaluate(stored + self.port.taps, width, lines)
        for store, value in zip(stores, values, strict=False):
            accessor = self.accessors[store.view]
            is_exact = is_rounded(store.value, store.view.dtype)
            lines += [accessor.write(value)] if width == 1 else accessor.write4(value, self.length, is_exact)
        prototype = []
        if tapped := values[len(stores) :]:
            prototype.append(f"void tap({', '.join(['vec4'] * len(tapped))});")
            lines.append(f"tap({', '.join(tapped)});")
        parameters = ", ".join([*self.parameters, f"{_type(self.port.kind, width)} result"])
        signature = f"void {self.prefix}store{'4' * (width == 4)}_{self.name}({parameters})"
        return prototype + _function(signature, [*self._guard(width, is_store=True), *lines])

    def prefetch(self) -> list[str]:
        """Loads what `store4_` will load at the same indices, and returns a sum that means nothing.

        A broadcast is left out, since other threads keep it in the cache.
        """
        views = [view for view in self.port.reads() if not view.is_broadcast and view.dtype.kind != "int64"]
        values = [f"float({self.accessors[view].read4(self.length)}.x)" for view in views]
        body = [*self._guard(4), f"return {' + '.join(values) or '0.0'};"]
        return _function(f"float prefetch_{self.name}({', '.join(self.parameters)})", body)

    def _evaluate(self, roots: list[Expression], width: int, lines: list[str]) -> list[str]:
        """Adds a line for each term, loads first, and returns the names of the roots."""
        names: dict[Expression, str] = {}
        for term in sorted(terms(roots), key=lambda term: isinstance(term, Apply)):
            result = _type(kind_of(term), width)
            if isinstance(term, Result):
                names[term] = "result"
                continue
            if isinstance(term, View):
                value = self.accessors[term].read() if width == 1 else self.accessors[term].read4(self.length)
            elif isinstance(term, Scalar):
                if term not in self.scalars:
                    self.scalars[term] = self.generator.unnamed(term)
                value = _splat(term.kind, width, self.scalars[term])
            else:
                self.generator.functions.add(term.function)
                arguments = ", ".join(names[argument] for argument in term.arguments)
                each = f"EACH{len(term.arguments)}({result}, op_{term.function}, {arguments})"
                value = f"op_{term.function}({arguments})" if width == 1 or mixes_neighbours(term.function) else each
            names[term] = f"t{len(lines)}"
            lines.append(f"{result} {names[term]} = {value};")
        return [names[root] for root in roots]


def _type(kind: str, width: int) -> str:
    return kind if width == 1 else VECTOR[kind]


def _splat(kind: str, width: int, value: str) -> str:
    return value if width == 1 else splat(kind, value)


def _function(signature: str, body: list[str]) -> list[str]:
    return [f"{signature} {{", *(f"  {line}" for line in body), "}"]
