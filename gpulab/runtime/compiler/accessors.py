"""GLSL that reads or writes one view's elements: its bindings, its addresses and its storage format."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from gpulab.runtime.compiler.views import POSITIONS, Dims, View

HANDED_ON = "HANDED_ON"  # a qualifier, which the chain defines
VECTOR = {"float": "vec4", "int": "ivec4", "int64": "int64x4", "bool": "bvec4"}
# The GLSL type of each array that can alias a binding, by bytes an element and the array's name.
_WORD_ARRAYS = {
    8: {"data": "uvec2", "data2": "uvec4"},
    2: {"words": "uint", "data": "uint16_t", "data2": "uint", "data4": "uvec2", "data8": "uvec4"},
    1: {"words": "uint", "data": "uint8_t", "data4": "uint"},
}


def splat(kind: str, value: str) -> str:
    """GLSL for four copies of a value."""
    return f"FOUR(int64x4, {value})" if kind == "int64" else f"{VECTOR[kind]}({value})"


def zero(kind: str) -> str:
    return "ZERO64" if kind == "int64" else f"{kind}(0)"


def packer(type_name: str, is_rounded: bool) -> str:
    """The function that packs four values. Rounding to bfloat16 takes most of an epilogue, so it is not done twice."""
    return f"pack4_{'rounded_' * (is_rounded and type_name == 'bfloat16')}{type_name}"


def converter(kind: str) -> str:
    """What stands before a bracket to convert it. An int64 is a struct, which nothing else converts to by itself."""
    return "" if kind == "int64" else kind


@dataclass
class Binding:
    """A view's place among a dispatch's descriptors."""

    view: View
    name: str
    reads: bool = False
    writes: bool = False
    coherent: bool = False
    may_alias: bool = False  # the plan may lay another binding over the same memory
    is_handed_on: bool = False  # from one stage of a chain to another, within a workgroup
    sizes: tuple[int, ...] = ()  # as the shader indexes it
    arrays: dict[str, str] = field(default_factory=dict)
    exact: bool = False  # whether it ends with its view's last element, so that `length()` is true

    def array(self, form: str, element: str | None = None) -> str:
        """The name of the alias that shows the memory one to eight elements at a time, or as words."""
        dtype = self.view.dtype
        plain = {"data": dtype.kind, "data2": VECTOR[dtype.kind].replace("4", "2"), "data4": VECTOR[dtype.kind]}
        self.arrays[f"{form}_{self.name}"] = element or _WORD_ARRAYS.get(dtype.itemsize, plain)[form]
        return f"{form}_{self.name}"

    def at(self, form: str, address: str) -> str:
        """The entry of an alias that holds the element at an address."""
        count = 4 // self.view.dtype.itemsize if form == "words" else int(form[4:] or 1)
        return f"{self.array(form)}[{address}{f' / {count}' * (count > 1)}]"

    def declarations(self, number: int, alone: bool) -> list[str]:
        atomic = self.writes and f"words_{self.name}" in self.arrays
        access = "readonly " if not self.writes else "" if self.reads or atomic else "writeonly "
        access += "coherent volatile " if self.coherent else f"{HANDED_ON} " * self.is_handed_on
        # Knowing that nothing else changes this memory, the compiler may load it before earlier stores.
        access += "restrict " * (alone and (len(self.arrays) == 1 or not self.writes))
        return [
            f"layout(binding = {number}) {access}buffer Buffer_{array} {{ {element} {array}[]; }};"
            for array, element in self.arrays.items()
        ]


class Accessor:
    """Reads and writes a view at the indices `i0, i1, ...` of one port.

    `number` turns a size or a stride into GLSL, as a literal or a push constant.
    """

    def __init__(
        self,
        name: str,
        view: View,
        groups: tuple[Dims, ...],
        binding: Binding | None,
        number: Callable[[int], str],
        features: frozenset[str],
    ) -> None:
        self.is_addressable = view.dtype.itemsize >= 4 or f"storage{8 * view.dtype.itemsize}" in features
        self.name, self.view, self.groups, self._binding, self.number = name, view, groups, binding, number
        self.offset = view.offset if view.buffer == POSITIONS else view.offset - view.span[0] // view.dtype.itemsize
        self.indices = [f"i{axis}" for axis in range(len(groups))]
        self.length = math.prod(size for size, _ in groups[-1]) if groups else 1
        self.widths: set[int] = set()  # of the addresses that the code has asked for

    @property
    def binding(self) -> Binding:
        assert self._binding is not None
        return self._binding

    def definition(self, width: int) -> str:
        """The function that gives an address in packs of `width`.

        Dividing the strides and not the sum lets the compiler carry an address from one turn of a loop to the next.
        """
        parts = [self.number(self.offset // width)] if self.offset else []
        for index, dims in zip(self.indices, self.groups, strict=True):
            place = 1
            for axis, (size, stride) in reversed(list(enumerate(dims))):
                if stride:
                    part = index if place == 1 else f"{index} / {self.number(place)}"
                    part += f" % {self.number(size)}" if axis else ""
                    if stride < width:
                        part += f" / {width}"
                    parts.append(part if stride <= width else f"{part} * {self.number(stride // width)}")
                place *= size
        parameters = ", ".join(f"uint {index}" for index in self.indices)
        return f"uint {self._function(width)}({parameters}) {{ return {' + '.join(parts) or '0'}; }}"

    def _function(self, width: int) -> str:
        return f"address{width if width > 1 else ''}_{self.name}"

    def address(self, last: str | None = None, width: int = 1) -> str:
        self.widths.add(width)
        return f"{self._function(width)}({', '.join(self.indices if last is None else [*self.indices[:-1], last])})"

    def pack(self, width: int) -> str:
        """The entry that holds `width` neighbours, for a view that `runs_in` them."""
        return f"{self.binding.array(f'data{width}')}[{self.address(width=width)}]"

    def runs_in(self, width: int) -> bool:
        """Whether `width` neighbours along the last index lie together, at an address that is a multiple of it."""
        *outer, last = self.groups
        if width * self.view.dtype.itemsize > 16:  # no load is wider
            return False
        if not last or last[-1][1] != 1 or (len(last) > 1 and last[-1][0] % width):
            return False
        strides = [stride for dims in (*outer, last[:-1]) for _, stride in dims]
        return all(value % width == 0 for value in (self.offset, *strides))

    def _stays_for_four(self) -> bool:
        """Whether four neighbours along the last index are one element."""
        last = self.groups[-1]
        return not last or (last[-1][1] == 0 and (len(last) == 1 or last[-1][0] % 4 == 0))

    def _lies_in_pairs(self) -> bool:
        return (
            self.view.buffer != POSITIONS and self.view.dtype.itemsize > 1 and self.length % 4 == 0 and self.runs_in(2)
        )

    @functools.cached_property
    def _lanes(self) -> list[str]:
        """The addresses of four neighbours. Those that differ by a fixed step share their divisions."""
        *outer, (size, stride) = self.groups[-1]
        first, second, third, fourth = (self.address(self.indices[-1] + f" + {n}" * bool(n)) for n in range(4))
        if not outer or size % 2:
            return [first, second, third, fourth]
        if size % 4 == 0 or (size == 2 and outer[-1][0] % 2 == 0):
            third = f"({first} + {self.number(2 * stride if size > 2 else outer[-1][1])})"
        step = self.number(stride) if stride > 1 else stride
        return [first, f"({first} + {step})", third, f"({third} + {step})"]

    def read(self, address: str | None = None) -> str:
        address, dtype = address or self.address(), self.view.dtype
        if self.view.buffer == POSITIONS:
            return f"int({address})"
        if dtype.itemsize == 8:
            return f"as_int64({self.binding.at('data', address)})"
        if dtype.itemsize == 4:
            return self.binding.at("data", address)
        if self.is_addressable:
            return f"element_{dtype.name}(uint({self.binding.at('data', address)}), 0)"
        return f"element_{dtype.name}({self.binding.at('words', address)}, {address})"

    def read4(self, length: str) -> str:
        """Four neighbours. Those past the end hold anything, but are read from inside the binding."""
        dtype, index = self.view.dtype, self.indices[-1]
        if self._stays_for_four():
            return splat(dtype.kind, self.read())
        if self.view.buffer != POSITIONS and self.runs_in(4):
            packed = self.pack(4)
            return packed if dtype.itemsize == 4 else f"unpack4_{dtype.name}({packed})"
        if self._lies_in_pairs():
            pairs = ", ".join(self.binding.at("data2", address) for address in self._lanes[::2])
            if dtype.itemsize == 4:
                return f"{VECTOR[dtype.kind]}({pairs})"
            return f"unpack4_{dtype.name}({f'uvec2({pairs})' if dtype.itemsize == 2 else pairs})"
        lanes = [self.address(), *(self.address(f"min({index} + {lane}, {length} - 1)") for lane in range(1, 4))]
        return f"{VECTOR[dtype.kind]}({', '.join(map(self.read, lanes if self.length % 4 else self._lanes))})"

    def write(self, value: str, address: str | None = None) -> str:
        address, dtype = address or self.address(), self.view.dtype
        if dtype.itemsize >= 4:
            return f"{self.binding.at('data', address)} = {f'words_of({value})' if dtype.itemsize == 8 else value};"
        bits = 8 * dtype.itemsize
        if self.is_addressable:
            return f"{self.binding.at('data', address)} = uint{bits}_t(bits_{dtype.name}({value}));"
        return f"STORE_BITS({self.binding.array('words')}, {address}, {bits}, bits_{dtype.name}({value}));"

    def write4(self, value: str, length: str, is_rounded: bool) -> list[str]:
        dtype, index = self.view.dtype, self.indices[-1]
        if self._stays_for_four():
            return [self.write(f"{value}.x")]
        whole, packed = None, value if dtype.itemsize == 4 else f"{packer(dtype.name, is_rounded)}({value})"
        if self.runs_in(4):
            whole = f"{self.pack(4)} = {packed};"
            if self.length % 4 == 0:
                return [whole]
        elif self._lies_in_pairs():
            pairs = {
                2: (f"{packed}.x", f"{packed}.y"),
                4: (f"{value}.xy", f"{value}.zw"),
                8: tuple(f"uvec4(words_of({value}.{a}), words_of({value}.{b}))" for a, b in ("xy", "zw")),
            }[dtype.itemsize]
            return [
                f"{self.binding.at('data2', at)} = {pair};" for at, pair in zip(self._lanes[::2], pairs, strict=True)
            ]
        lanes = [
            f"if ({index} + {lane} < {length}) " * bool(lane and self.length % 4)
            + self.write(f"{value}.{component}", self._lanes[lane])
            for lane, component in enumerate("xyzw")
        ]
        return [f"if ({index} + 4 <= {length}) {whole}", f"else {{ {' '.join(lanes[:3])} }}"] if whole else lanes
