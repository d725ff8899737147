"""Puts calls of `kernels/sanitizer.glsl` into a compiled kernel: before its indices, accesses and barriers."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from gpulab.kernels.reflection import Interface
from gpulab.kernels.rewriting import TILE_ACCESSES, Rewriter, function_bodies, is_barrier
from gpulab.runtime.spirv.bounds import tile_fits
from gpulab.runtime.spirv.module import Instruction, Mark, Module, Op, Storage

PREFIX = "gpulab_"
WATCHED_CELLS = 1 << 15  # of each buffer; and of each shared array, over as many workgroups as that makes
WATCHED_GROUPS = 1024
_KINDS = ("read", "write", "atomic")
_RETURNS = (253, 254)  # OpReturn and OpReturnValue
_WIDEST = 4  # scalars of one access that are watched


class Stop(NamedTuple):
    """A place where each thread's arrivals are counted, in a function that has a barrier or calls one that does."""

    file: str
    line: int
    kind: str  # barrier, call or return
    function: int  # they are numbered as they are defined, so callers come later
    callee: str = ""


def find_stops(module: Module) -> dict[int, tuple[str, str]]:
    """The kind of each stop and the function that it calls, by its position in the code."""
    code, bodies = module.code, function_bodies(module)

    @functools.cache
    def stops_in(function: int) -> dict[int, tuple[str, str]]:
        found = {at: ("barrier", "") for at in bodies[function] if is_barrier(module, code[at])}
        calls = [at for at in bodies[function] if code[at][0] == Op.CALL and stops_in(code[at][3])]
        found |= {at: ("call", module.names[code[at][3]].partition("(")[0]) for at in calls}
        early = [at for at in bodies[function] if code[at][0] in _RETURNS][:-1]
        return found and found | dict.fromkeys(early, ("return", ""))

    return {at: stop for function in bodies for at, stop in stops_in(function).items()}


class Instrumenter(Rewriter):
    """Rewrites a module as it is made, and keeps what is needed to read the findings."""

    def __init__(self, module: Module, interface: Interface) -> None:
        super().__init__(module, PREFIX, {each: own.name for own in interface.bindings for each in own.variables})
        self.stops: list[Stop] = []
        self.threads = math.prod(interface.workgroup)
        self.unknowable: set[str] = set()  # arrays with writes that are not seen in full
        self.cells = 0
        self.kinds = {access[0]: access[1] for each in module.code if (access := module.access(each))}
        self.has_barriers = any(each[0] == Op.BARRIER for each in module.code)
        # Every access and index of a buffer or a shared array may be a site, and a mark must hold its number.
        pointers = [access[0] for each in module.code if (access := module.access(each))]
        indices = sum(len(each) - 4 for each in module.code if each[0] == Op.CHAIN)
        self.site_bits = (
            indices + 2 * sum(module.storage(x) in (Storage.SHARED, Storage.BUFFER) for x in pointers)
        ).bit_length()
        # For each watched variable: the function that watches it, and the last four of that function's arguments.
        self.watched: dict[int, tuple[str, int, int, int, int]] = {}
        for variable in module.variables(Storage.SHARED):
            size = self._count(module.pointee(variable))
            groups = min(max(1, WATCHED_CELLS // size), WATCHED_GROUPS)
            self.watched[variable] = "shared", self.cells, size, groups, (self.threads - 1).bit_length()
            self.cells += size * groups
        for binding in interface.bindings:
            for variable in binding.variables if binding.role != "input" else ():
                marks = module.marks[variable].keys() | module.marks[module.pointee(variable), 0].keys()
                if marks.isdisjoint({Mark.COHERENT, Mark.VOLATILE}) and not binding.name.startswith(PREFIX):
                    threads = 1 if self.has_barriers else self.threads
                    self.watched[variable] = "buffer", self.cells, WATCHED_CELLS, threads, 31 - self.site_bits
                    self.cells += WATCHED_CELLS
        self._rewrite()

    def _rewrite(self) -> None:
        module, stops = self.module, find_stops(self.module)
        numbers = {function: number for number, function in enumerate(function_bodies(module), 1)}
        for position, instruction in self._walk():
            if position in stops:
                self._call("arrive", *map(module.number, (len(self.stops), len(stops), self.threads)))
                self.stops.append(Stop(*self.place, stops[position][0], numbers[self.function], stops[position][1]))
            if instruction[0] == Op.CHAIN:
                self._watch_indices(instruction)
            elif is_barrier(module, instruction):
                self._call("barrier")
            elif access := module.access(instruction):
                self._watch_access(instruction, *access)

    def _count(self, type_id: int) -> int:
        return sum(self.module.scalars(type_id).values())

    def _watch_indices(self, chain: Instruction) -> None:
        module = self.module
        for hop in module.hops(chain):
            index, length = chain[hop.position], module.length(hop.type)
            if length is not None and module.defined[index][0] == Op.CONSTANT and module.value(index) < length:
                continue
            if (bound := module.bound(self.code, chain, hop)) is not None:
                site = self._site(module.chains(chain[2])[0], self.kinds.get(chain[2], "read"))
                self._call("index", site, module.as_uint(self.code, index), bound)

    def _watch_access(self, instruction: Instruction, pointer: int, kind: str) -> None:
        module, code = self.module, self.code
        variable, chains = module.chains(pointer)
        is_tile = instruction[0] in TILE_ACCESSES
        if instruction[0] in (Op.TILE_LOAD, Op.TILE_STORE):
            last, length, fits = tile_fits(module, code, instruction)
            self._call(
                "index", self._site(variable, kind), module.emit(code, Op.SELECT, fits, module.number(0), last), length
            )
        if variable not in self.watched:
            return
        count = self._count(module.pointee(pointer))
        if (kind == "write" and (is_tile or count > _WIDEST)) or instruction[0] == Op.ATOMIC_STORE:
            self.unknowable.add(self.names[variable])
        if is_tile:
            return
        cell = self._position(
            chains,
            lambda array: self._count(module.defined[array][2]),
            lambda struct, member: sum(map(self._count, module.defined[struct][2 : 2 + member])),
        )
        function, *shadow = self.watched[variable]
        site = self._site(variable, kind)
        self._call(
            function,
            site,
            cell,
            *map(module.number, (min(count, _WIDEST), _KINDS.index(kind), *shadow, self.site_bits)),
        )
