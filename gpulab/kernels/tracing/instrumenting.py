"""Puts calls of `kernels/tracer.glsl` into a compiled shader: at its accesses, barriers, loops and calls."""

from __future__ import annotations

import functools
import random
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpulab.arithmetic import ceil_div
from gpulab.kernels.rewriting import TILE_ACCESSES, Rewriter, function_bodies, is_barrier
from gpulab.runtime.compiler import frame
from gpulab.runtime.compiler.lowering import GENERATED
from gpulab.runtime.spirv.module import Instruction, Module, Op, Storage

PREFIX = "gpulab_trace_"
_WIDEST = 16  # bytes that a thread moves with one instruction
_ACCESSOR = re.compile(r"(?:gpulab_)?(?:load|store)\d?_(\w+)\(")


class Reach(NamedTuple):
    """What goes with a site."""

    variable: int
    width: int  # in bytes
    in_accessor: bool  # so that it belongs to the line that called it


def with_tracer(glsl: str) -> str:
    """A complete shader with the tracer's functions after its version and first extension, and a `main` round it."""
    version, extension, rest = glsl.split("\n", 2)
    main = f"#undef main\nvoid main() {{ {PREFIX}start(); gpulab_traced(); {PREFIX}finish(); }}\n"
    tracer = frame.included(["kernels/tracer.glsl"], set())
    return "\n".join([version, extension, tracer, rest, f'#line 1 "{GENERATED}"', main])


class Tracer(Rewriter):
    """Rewrites a module as it is made, and keeps what is needed to read the log."""

    def __init__(self, module: Module, buffers: Mapping[int, str], operands: Collection[str]) -> None:
        super().__init__(module, PREFIX, buffers)
        self.reaches = [Reach(0, 0, False)]
        self.callers = [("", 0)]
        self.unseen: set[str] = set()  # arrays that cooperative matrices are loaded from or stored to
        self._traced = {*buffers, *module.variables(Storage.SHARED)}
        self._bodies = function_bodies(module)
        matches = {function: _ACCESSOR.match(module.names.get(function, "")) for function in self._bodies}
        self._accessors = {function for function, match in matches.items() if match and match[1] in operands}
        self._touches = functools.cache(self._touches_memory)
        self._random = random.Random(0)
        self._rewrite()

    def _touches_memory(self, function: int) -> bool:
        module = self.module
        body = [module.code[position] for position in self._bodies[function]]
        pointers = (access[0] for each in body if (access := module.access(each)))
        return any(module.chains(pointer)[0] in self._traced for pointer in pointers) or any(
            self._touches(each[3]) for each in body if each[0] == Op.CALL
        )

    def _loops(self) -> dict[int, int]:
        """The block that follows each loop, by the loop's first block."""
        found, label = {}, 0
        for instruction in self.module.code:
            if instruction[0] == Op.LABEL:
                label = instruction[1]
            elif instruction[0] == Op.LOOP:
                found[label] = instruction[1]
        return found

    def _rewrite(self) -> None:
        module, loops = self.module, self._loops()
        after_loops: dict[int, int] = {}  # by block: the path from before the loop
        resumed = None  # the path to go back to, once the last instruction is out
        for _, instruction in self._walk():
            opcode = instruction[0]
            if resumed is not None:
                self._call("resume", resumed)
                resumed = None
            if is_barrier(module, instruction):
                self._call("barrier")
            elif not self._touches(self.function):
                continue
            elif opcode == Op.BRANCH and instruction[1] in loops:  # the first such branch enters the loop
                after_loops[loops.pop(instruction[1])] = self._call("here", result=module.uint)
            elif opcode == Op.LOOP:
                self._advance()
            elif opcode == Op.LABEL:
                resumed = after_loops.get(instruction[1])
            elif opcode == Op.CALL and self._touches(instruction[3]):
                resumed = self._call("here", result=module.uint)
                self._advance()
                if instruction[3] in self._accessors and self.function not in self._accessors:
                    self._call("from", module.number(len(self.callers)))
                    self.callers.append(self.place)
            elif access := module.access(instruction):
                self._log(instruction, *access)

    def _advance(self) -> None:
        self._call("advance", self.module.number(self._random.getrandbits(32) | 1))

    def _log(self, instruction: Instruction, pointer: int, kind: str) -> None:
        module = self.module
        variable, chains = module.chains(pointer)
        if variable not in self._traced:
            return
        if instruction[0] in TILE_ACCESSES:
            self.unseen.add(self.names[variable])
            return
        value = module.pointee(pointer)
        size, alignment = module.padded(value)
        width = size if module.names.get(value) == "int64" else min(size, alignment, _WIDEST)
        site, byte = self._site(variable, kind), self._position(chains, module.stride, module.offset)
        self.reaches.append(Reach(variable, width, self.function in self._accessors))
        if size == width:
            self._call("access", site, byte)
        else:
            self._call("pieces", site, byte, module.number(ceil_div(size, width)), module.number(width))
