"""Writes the GLSL between a shader and its tensors, and so makes it a complete compute shader.

For `input float x[rows][columns]` a shader may call `load_x(row, column)`; `load4_x`, for four neighbours from a column
that is a multiple of four (zeros past the end); and `load8_x`, for eight as packed halves of type HALF. An output has
`store_y` and `store4_y`, which skips what lies past the end. `has_x` says whether the operand is there at all. Strides,
storage types and whatever fusion has plugged in all live in these functions, so no shader deals with them.
"""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass

from gpulab.arithmetic import ceil_div
from gpulab.errors import ShaderError
from gpulab.runtime.compiler import shaders
from gpulab.runtime.compiler.accessors import VECTOR, Accessor, Binding, splat
from gpulab.runtime.compiler.dispatch import Node, Port
from gpulab.runtime.compiler.expressions import (
    Apply,
    Expression,
    Result,
    Scalar,
    as_kind,
    as_operand,
    kind_of,
    mixes_neighbours,
    number_of,
    scalar,
    terms,
)
from gpulab.runtime.compiler.views import POSITIONS, View, regroup
from gpulab.runtime.vulkan.adapters import DeviceInfo

_FEATURE_DEFINES = ("float16", "storage16", "storage8", "preserve_nan")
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
    exact: bool = False  # whether each binding ends with its view's last element, so that `length()` is true


def assemble(node: Node, info: DeviceInfo, specialise: bool) -> Assembly:
    """With `specialise`, sizes become literals: faster code, but a pipeline for every shape.

    Constants named `varying_...`, such as a time step, are pushed even then, so that their dispatches share a pipeline.
    """
    return _Glue(node, info, specialise).assemble() if node.call.shader.glued else _assemble_complete(node)


def _assemble_complete(node: Node) -> Assembly:
    shader, values = node.call.shader, dict(node.call.values)
    bindings = [
        Binding((port.reads() or [port.stores[0].view])[0], port.slot.name, bool(port.reads()), bool(port.stores))
        for port in node.ports
    ]
    push = [scalar(values[name], kind).bits for name, kind in shader.constants]
    return Assembly(shader.text, bindings, push, node.call.grid, values.get("SUBGROUP_SIZE", 0), exact=True)


def folded(grid: tuple[int, int, int], limits: tuple[int, int, int]) -> tuple[int, int, int]:
    """A grid within the limits that has at least as many workgroups."""
    total = math.prod(grid)
    depth = ceil_div(total, limits[0] * limits[1])
    rows = ceil_div(total, limits[0] * depth)
    return ceil_div(total, rows * depth), rows, depth


def _alone(binding: Binding, bindings: list[Binding]) -> bool:
    """Whether no other binding shares memory with it that either of them writes."""
    others = (other for other in bindings if other is not binding and (other.writes or binding.writes))
    return not binding.coherent and not any(binding.view.overlaps(other.view) for other in others)


def _literal(value: Scalar) -> str:
    if value.kind == "bool":
        return "true" if value.bits else "false"
    if value.kind != "float":
        return f"{value.bits}u" if value.kind == "uint" else f"int({value.bits}u)"
    number = number_of(value)
    if math.isfinite(number):
        return f"({number:.9e})"
    return "(0.0 / 0.0)" if math.isnan(number) else f"({math.copysign(1, number)} / 0.0)"


class _Glue:
    def __init__(self, node: Node, info: DeviceInfo, specialise: bool) -> None:
        self.node, self.info, self.specialise = node, info, specialise
        self.shader, self.values = node.call.shader, dict(node.call.values)
        self.pushed: list[tuple[str, Scalar]] = []
        self.fixed: list[str] = []
        self.bindings: dict[object, Binding] = {}
        self.functions: set[str] = set()
        self.code: list[str] = []

    def assemble(self) -> Assembly:
        for name, kind in self.shader.constants:
            self._constant(name, scalar(self.values[name], kind))
        for port in self.node.ports:
            self._define_port(port)
        grid, entry = self._fold_grid()
        uses_subgroups = "SUBGROUP_SIZE" in self.shader.words and "subgroups" in self.info.features
        uses_subgroups &= self.values.get("THREADS", 0) <= self.info.most_subgroups * self.info.subgroup_size
        subgroup_size = self.info.subgroup_size if uses_subgroups else 0
        defines = {name: int(v) if isinstance(v, bool) else v for name, v in self.values.items() if name.isupper()}
        for name, _ in self.shader.constants:
            defines.pop(name, None)
        defines |= {f"HAS_{feature.upper()}": int(feature in self.info.features) for feature in _FEATURE_DEFINES}
        defines |= {"SUBGROUP_SIZE": subgroup_size, "IS_SOFTWARE": int(self.info.is_software)}
        defines["IS_CPU"] = int(self.info.is_cpu)
        function_files = sorted({shaders.function_files()[name] for name in self.functions | self.shader.functions})
        files = ["include/prelude.glsl", *[shaders.INT64_FILE] * self._meets_int64(), *function_files]
        includes = "\n".join(f'#include "{file}"' for file in files)
        members = " ".join(f"{value.kind} {name};" for name, value in self.pushed)
        bindings = [binding for binding in self.bindings.values() if binding.arrays]
        lines = [
            "#version 460",
            "#extension GL_GOOGLE_cpp_style_line_directive : require",
            *(f"#define {name} {value}" for name, value in defines.items()),
            shaders.expand(includes, "glue", set()),
            *([f"layout(push_constant) uniform Constants {{ {members} }};"] if members else []),
            *self.fixed,
            *(
                line
                for number, binding in enumerate(bindings)
                for line in binding.declarations(number, _alone(binding, bindings))
            ),
            *self.code,
            self.shader.text,
            entry,
        ]
        source = sys.intern("\n".join(lines))  # a loop's dispatches share one copy
        return Assembly(source, bindings, [value.bits for _, value in self.pushed], grid, subgroup_size)

    def _meets_int64(self) -> bool:
        ports = self.node.ports
        values = terms(value for port in ports for value in (*port.expressions(), *(s.view for s in port.stores)))
        return "int64" in {*map(kind_of, values), *(port.kind for port in ports)}

    def _is_literal(self, value: Scalar) -> bool:
        return self.specialise and (value.kind != "float" or abs(number_of(value)) in _FOLDED_FLOATS)

    def _constant(self, name: str, value: Scalar) -> str:
        fixed = self._is_literal(value) and not name.startswith("varying_")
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

    def _fold_grid(self) -> tuple[tuple[int, int, int], str]:
        """Shaders ask `workgroup` where they are. A grid that the device cannot take is dealt out in rows."""
        x, y, z = grid = self.node.call.grid
        if all(size <= limit for size, limit in zip(grid, self.info.groups, strict=True)):
            self.code.append("#define workgroup gl_WorkGroupID")
            return grid, ""
        self.code += ["uvec3 workgroup;", "#define main shader_main"]
        columns, plane, layers = (self.number(size) for size in (x, x * y, z))
        entry = (
            "#undef main\nvoid main() {\n"
            "  uint n = gl_WorkGroupID.x + gl_NumWorkGroups.x * "
            "(gl_WorkGroupID.y + gl_NumWorkGroups.y * gl_WorkGroupID.z);\n"
            f"  workgroup = uvec3(n % {columns}, n % {plane} / {columns}, n / {plane});\n"
            f"  if (workgroup.z < {layers}) shader_main();\n}}"
        )
        return folded(grid, self.info.groups), entry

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
            groups = regroup(view.dims, port.sizes)
            assert groups is not None
            accessors[view] = Accessor(name, view, groups, binding, self.number, self.info.features)
        return accessors

    def _define_port(self, port: Port) -> None:
        name, used = port.slot.name, self.shader.words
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

    def __init__(self, glue: _Glue, port: Port, accessors: dict[View, Accessor]) -> None:
        self.glue, self.port, self.accessors = glue, port, accessors
        self.name = port.slot.name
        self.indices = [f"i{axis}" for axis in range(len(port.sizes))]
        self.parameters = [f"uint {index}" for index in self.indices]
        self.count = port.sizes[-1] if port.sizes else 1
        self.length = glue.number(self.count) if self.count % 8 and port.sizes and port.expressions() else ""
        self.scalars: dict[Scalar, str] = {}

    def functions(self, used: frozenset[str]) -> list[str]:
        """Those that the shader calls."""
        name, lines = self.name, []
        if f"load_{name}" in used:
            lines += self.load(1)
        if not used.isdisjoint({f"load4_{name}", f"load8_{name}"}):
            lines += self.load(4)
        if f"load8_{name}" in used and "HALF" in self.glue.values:
            lines += self.load8(self.glue.values["HALF"])
        for width, function in ((1, f"store_{name}"), (4, f"store4_{name}")):
            if function in used:
                lines += self.store(width)
        return lines

    def load(self, width: int) -> list[str]:
        kind = self.port.kind
        result = _type(kind, width)
        lines: list[str] = []
        value = zero = _splat(kind, width, f"{kind}(0)")
        if self.port.load is not None:
            (value,) = self._evaluate([as_operand(self.port.load, kind)], width, lines)
            if width == 4 and self.count % 4:
                value = f"mix({zero}, {value}, inside({self.indices[-1]}, {self.length}))"
        signature = f"{result} load{'4' * (width == 4)}_{self.name}({', '.join(self.parameters)})"
        return _function(signature, [*lines, f"return {value};"])

    def load8(self, half: str) -> list[str]:
        load = self.port.load
        accessor = self.accessors[load] if isinstance(load, View) and load.dtype.name == half else None
        if accessor and accessor.runs_in(8) and self.count % 8 == 0:
            value = accessor.pack(8)
        else:
            *outer, last = self.indices
            low, high = (f"load4_{self.name}({', '.join([*outer, index])})" for index in (last, f"{last} + 4"))
            high = f"{last} + 4 < {self.length} ? {high} : vec4(0)" if self.length else high
            value = f"uvec4(pack4_{half}({low}), pack4_{half}({high}))"
        return _function(f"uvec4 load8_{self.name}({', '.join(self.parameters)})", [f"return {value};"])

    def store(self, width: int) -> list[str]:
        lines: list[str] = []
        stores = self.port.stores
        values = self._evaluate([as_kind(store.value, store.view.dtype.kind) for store in stores], width, lines)
        for store, value in zip(stores, values, strict=True):
            accessor = self.accessors[store.view]
            lines += [accessor.write(value)] if width == 1 else accessor.write4(value, self.length)
        parameters = ", ".join([*self.parameters, f"{_type(self.port.kind, width)} result"])
        return _function(f"void store{'4' * (width == 4)}_{self.name}({parameters})", lines)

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
                    self.scalars[term] = self.glue.unnamed(term)
                value = _splat(term.kind, width, self.scalars[term])
            else:
                self.glue.functions.add(term.function)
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
