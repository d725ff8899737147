"""What the sanitizer and the tracer share: a walk through a compiled shader that puts calls of GLSL functions in."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from gpulab.runtime.spirv.module import Instruction, Module, Op, Storage

VERBS = {"read": "reads", "write": "writes", "atomic": "atomically updates"}
TILE_ACCESSES = (Op.TILE_LOAD, Op.TILE_STORE, Op.TENSOR_LOAD, Op.TENSOR_STORE)
_WORKGROUP_SCOPE = 2
_DONT_UNROLL = 2


class Site(NamedTuple):
    """A place where an array is indexed, read or written."""

    file: str
    line: int
    array: str
    kind: str
    lengths: tuple[int, ...] = ()  # of a shared array's axes, to turn a cell back into indices
    is_shared: bool = False


def is_barrier(module: Module, instruction: Instruction) -> bool:
    return instruction[0] == Op.BARRIER and module.value(instruction[1]) == _WORKGROUP_SCOPE


def function_bodies(module: Module) -> dict[int, range]:
    """The positions in the code of each function's instructions."""
    code = module.code
    starts = [position for position, each in enumerate(code) if each[0] == Op.FUNCTION]
    return {code[start][2]: range(start, end) for start, end in itertools.pairwise([*starts, len(code)])}


class Rewriter:
    """The functions that it calls are in the module already, with names that begin with `prefix`."""

    def __init__(self, module: Module, prefix: str, buffers: Mapping[int, str]) -> None:
        self.module, self.prefix = module, prefix
        self.sites = [Site("", 0, "", "read")]  # so that 0 can mean none
        self.code: list[Instruction] = []
        self.place, self.function = ("", 0), 0
        self.functions = {name.partition("(")[0]: number for number, name in module.names.items()}
        self.names = module.names | dict(buffers)

    def _walk(self) -> Iterator[tuple[int, Instruction]]:
        """The shader's own instructions, each with its position. What is emitted meanwhile goes before it."""
        module, is_ours = self.module, False
        for position, instruction in enumerate(module.code):
            if instruction[0] == Op.FUNCTION:
                self.function = instruction[2]
                is_ours = module.names.get(self.function, "").startswith(self.prefix)
            elif instruction[0] == Op.LINE:
                self.place = module.names[instruction[1]], instruction[2]
            elif instruction[0] == Op.LOOP:
                instruction[3:] = [_DONT_UNROLL]  # or the driver would compile every added call many times over
            if not is_ours:
                yield position, instruction
            self.code.append(instruction)
        module.code = self.code

    def _call(self, function: str, *arguments: int, result: int | None = None) -> int:
        module = self.module
        callee = self.functions[self.prefix + function]
        return module.emit(self.code, Op.CALL, callee, *arguments, type=result or module.type(Op.VOID))

    def _site(self, variable: int, kind: str) -> int:
        module, lengths = self.module, []
        is_shared, inside = module.storage(variable) == Storage.SHARED, module.pointee(variable)
        while is_shared and (length := module.length(inside)):
            lengths.append(length)
            inside = module.defined[inside][2]
        name = self.names.get(variable) or "an array"
        self.sites.append(Site(*self.place, name, kind, tuple(lengths), is_shared))
        return module.number(len(self.sites) - 1)

    def _position(
        self, chains: list[Instruction], stride: Callable[[int], int], offset: Callable[[int, int], int]
    ) -> int:
        """The id of how far the chains lead into their variable, given each array's stride and each member's offset."""
        module, code = self.module, self.code
        position = module.number(0)
        for chain in chains:
            for hop in module.hops(chain):
                if module.defined[hop.type][0] == Op.STRUCT:
                    step = module.number(offset(hop.type, module.value(chain[hop.position])))
                else:
                    index = module.as_uint(code, chain[hop.position])
                    step = module.emit(code, Op.MULTIPLY, index, module.number(stride(hop.type)))
                position = module.emit(code, Op.ADD, position, step)
        return position
