"""GLSL that reads or writes one view's elements: its bindings, its addresses and its storage format."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from gpulab.runtime.views import POSITIONS, Dims, View

VECTOR = {"float": "vec4", "int": "ivec4", "bool": "bvec4"}
# The GLSL type of each array that can alias a binding, by bytes an element and the array's name.
_WORD_ARRAYS = {
    2: {"words": "uint", "data": "uint16_t", "data4": "uvec2", "data8": "uvec4"},
    1: {"words": "uint", "data": "uint8_t", "data4": "uint"},
}


@dataclass
class Binding:
    """A view's place among a dispatch's descriptors."""

    view: View
    name: str
    reads: bool = False
    writes: bool = False
    coherent: bool = False
    sizes: tuple[int, ...] = ()  # as the shader indexes it
    arrays: dict[str, str] = field(default_factory=dict)

    def array(self, form: str, element: str | None = None) -> str:
        """The name of the alias that shows the memory one, four or eight elements at a time, or as words."""
        dtype = self.view.dtype
        plain = {"data": dtype.kind, "data4": VECTOR[dtype.kind]}
        self.arrays[f"{form}_{self.name}"] = element or _WORD_ARRAYS.get(dtype.itemsize, plain)[form]
        return f"{form}_{self.name}"

    def declarations(self, number: int) -> list[str]:
        atomic = self.writes and f"words_{self.name}" in self.arrays
        access = "readonly " if not self.writes else "" if self.reads or atomic else "writeonly "
        access += "coherent " * self.coherent
        return [
            f"layout(binding = {number}) {access}buffer Buffer_{array} {{ {element} {array}[]; }};"
            for array, element in self.arrays.items()
        ]


class Accessor:
    """Reads and writes a view at the indices `i0, i1, ...` of one port.

    `number` turns a size or a stride into GLSL, as a literal or a push constant.
    """

    def __init__(
        self, name: str, view: View, groups: tuple[Dims, ...], binding: Binding | None, number: Callable[[int], str]
    ) -> None:
        self.name, self.view, self.groups, self._binding, self.number = name, view, groups, binding, number
        self.offset = view.offset if view.buffer == POSITIONS else view.offset - view.span[0] // view.dtype.itemsize
        self.indices = [f"i{axis}" for axis in range(len(groups))]
        self.length = math.prod(size for size, _ in groups[-1]) if groups else 1

    @property
    def binding(self) -> Binding:
        assert self._binding is not None
        return self._binding

    def definition(self) -> str:
        parts = [self.number(self.offset)] if self.offset else []
        for index, dims in zip(self.indices, self.groups, strict=True):
            place = 1
            for axis, (size, stride) in reversed(list(enumerate(dims))):
                if stride:
                    part = index if place == 1 else f"{index} / {self.number(place)}"
                    part += f" % {self.number(size)}" if axis else ""
                    parts.append(part if stride == 1 else f"{part} * {self.number(stride)}")
                place *= size
        parameters = ", ".join(f"uint {index}" for index in self.indices)
        return f"uint address_{self.name}({parameters}) {{ return {' + '.join(parts) or '0'}; }}"

    def address(self, last: str | None = None) -> str:
        return f"address_{self.name}({', '.join(self.indices if last is None else [*self.indices[:-1], last])})"

    def runs_in(self, width: int) -> bool:
        """Whether `width` neighbours along the last index lie together, at an address that is a multiple of it."""
        *outer, last = self.groups
        if not last or last[-1][1] != 1 or (len(last) > 1 and last[-1][0] % width):
            return False
        strides = [stride for dims in (*outer, last[:-1]) for _, stride in dims]
        return all(value % width == 0 for value in (self.offset, *strides))

    def read(self, last: str | None = None) -> str:
        address, dtype = self.address(last), self.view.dtype
        if self.view.buffer == POSITIONS:
            return f"int({address})"
        if dtype.itemsize == 4:
            return f"{self.binding.array('data')}[{address}]"
        return f"element_{dtype.name}({self.binding.array('words')}[{address} / {4 // dtype.itemsize}], {address})"

    def read4(self, length: str) -> str:
        """Four neighbours. Those past the end hold anything, but are read from inside the binding."""
        dtype, last, index = self.view.dtype, self.groups[-1], self.indices[-1]
        if not last or (last[-1][1] == 0 and (len(last) == 1 or last[-1][0] % 4 == 0)):
            return f"{VECTOR[dtype.kind]}({self.read()})"
        if self.view.buffer != POSITIONS and self.runs_in(4):
            packed = f"{self.binding.array('data4')}[{self.address()} / 4]"
            return packed if dtype.itemsize == 4 else f"unpack4_{dtype.name}({packed})"
        lanes = [f"{index} + {lane}" for lane in range(1, 4)]
        lanes = [f"min({lane}, {length} - 1)" for lane in lanes] if self.length % 4 else lanes
        return f"{VECTOR[dtype.kind]}({', '.join(self.read(lane) for lane in [index, *lanes])})"

    def write(self, value: str, features: frozenset[str], last: str | None = None) -> str:
        address, dtype = self.address(last), self.view.dtype
        if dtype.itemsize == 4:
            return f"{self.binding.array('data')}[{address}] = {value};"
        bits = 8 * dtype.itemsize
        if f"storage{bits}" in features:
            return f"{self.binding.array('data')}[{address}] = uint{bits}_t(bits_{dtype.name}({value}));"
        return f"STORE_BITS({self.binding.array('words')}, {address}, {bits}, bits_{dtype.name}({value}));"

    def write4(self, value: str, features: frozenset[str], length: str) -> list[str]:
        dtype, index = self.view.dtype, self.indices[-1]
        whole = None
        if self.runs_in(4):
            packed = value if dtype.itemsize == 4 else f"pack4_{dtype.name}({value})"
            whole = f"{self.binding.array('data4')}[{self.address()} / 4] = {packed};"
            if self.length % 4 == 0:
                return [whole]
        lanes = [
            f"if ({index} + {lane} < {length}) " * bool(lane and self.length % 4)
            + self.write(f"{value}.{component}", features, f"{index} + {lane}")
            for lane, component in enumerate("xyzw")
        ]
        return [f"if ({index} + 4 <= {length}) {whole}", f"else {{ {' '.join(lanes[:3])} }}"] if whole else lanes
