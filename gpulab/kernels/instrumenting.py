"""Puts calls of `kernels/sanitizer.glsl` into a compiled kernel: before its indices, accesses and barriers."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from gpulab.kernels.reflection import Interface
from gpulab.runtime.spirv.bounds import tile_fits
from gpulab.runtime.spirv.module import Instruction, Mark, Module, Op, Storage

PREFIX = "gpulab_"
WATCHED_CELLS = 1 << 15  # of each buffer; and of each shared array, over as many workgroups as that makes
WATCHED_GROUPS = 1024
_KINDS = ("read", "write", "atomic")
_WORKGROUP_SCOPE = 2
_DONT_UNROLL = 2
_RETURNS = (253, 254)  # OpReturn and OpReturnValue
_WIDEST = 4  # scalars of one access that are watched


class Site(NamedTuple):
    """A place where an array is indexed, read or written."""

    file: str
    line: int
    array: str
    kind: str
    lengths: tuple[int, ...] = ()  # of a shared array's inner axes, to turn a cell back into indices
    is_shared: bool = False


class Stop(NamedTuple):
    """A place where each thread's arrivals are counted, in a function that has a barrier or calls one that does."""

    file: str
    line: int
    kind: str  # barrier, call or return
    function: int  # they are numbered as they are defined, so callers come later
    callee: str = ""


def _is_barrier(module: Module, instruction: Instruction) -> bool:
    return instruction[0] == Op.BARRIER and module.value(instruction[1]) == _WORKGROUP_SCOPE


def find_stops(module: Module) -> dict[int, tuple[str, str]]:
    """The kind of each stop and the function that it calls, by its position in the code."""
    code = module.code
    starts = [position for position, each in enumerate(code) if each[0] == Op.FUNCTION]
    bodies = {code[start][2]: range(start, end) for start, end in itertools.pairwise([*starts, len(code)])}

    @functools.cache
    def stops_in(function: int) -> dict[int, tuple[str, str]]:
        found = {at: ("barrier", "") for at in bodies[function] if _is_barrier(module, code[at])}
        calls = [at for at in bodies[function] if code[at][0] == Op.CALL and stops_in(code[at][3])]
        found |= {at: ("call", module.names[code[at][3]].partition("(")[0]) for at in calls}
        early = [at for at in bodies[function] if code[at][0] in _RETURNS][:-1]
        return found and found | dict.fromkeys(early, ("return", ""))

    return {at: stop for function in bodies for at, stop in stops_in(function).items()}


class Instrumenter:
    """Rewrites a module as it is made, and keeps what is needed to read the findings."""

    def __init__(self, module: Module, interface: Interface) -> None:
        self.module = module
        self.sites = [Site("", 0, "", "read")]  # so that 0 can mean none
        self.stops: list[Stop] = []
        self.threads = math.prod(interface.workgroup)
        self.unknowable: set[str] = set()  # arrays with writes that are not seen in full
        self.cells = 0
        self.code: list[Instruction] = []
        self.place = ("", 0)
        self.functions = {name.partition("(")[0]: number for number, name in module.names.items()}
        self.names = module.names | {each: binding.name for binding in interface.bindings for each in binding.variables}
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
        module, is_ours, function = self.module, False, 0
        stops = find_stops(module)
        for position, instruction in enumerate(module.code):
            if position in stops:
                self._call("arrive", *map(module.number, (len(self.stops), len(stops), self.threads)))
                self.stops.append(Stop(*self.place, stops[position][0], function, stops[position][1]))
            opcode = instruction[0]
            if opcode == Op.FUNCTION:
                is_ours, function = module.names.get(instruction[2], "").startswith(PREFIX), function + 1
            elif opcode == Op.LINE:
                self.place = module.names[instruction[1]], instruction[2]
            elif opcode == Op.LOOP:
                instruction[3:] = [_DONT_UNROLL]  # or the driver would compile every check many times over
            elif is_ours:
                pass
            elif opcode == Op.CHAIN:
                self._watch_indices(instruction)
            elif _is_barrier(module, instruction):
                self._call("barrier")
            elif access := module.access(instruction):
                self._watch_access(instruction, *access)
            self.code.append(instruction)
        module.code = self.code

    def _count(self, type_id: int) -> int:
        return sum(self.module.scalars(type_id).values())

    def _call(self, function: str, *arguments: int) -> None:
        self.module.emit(
            self.code, Op.CALL, self.functions[PREFIX + function], *arguments, type=self.module.type(Op.VOID)
        )

    def _site(self, variable: int, kind: str) -> int:
        module, lengths = self.module, []
        is_shared, inside = module.storage(variable) == Storage.SHARED, module.pointee(variable)
        while is_shared and (length := module.length(inside)):
            lengths.append(length)
            inside = module.defined[inside][2]
        name = self.names.get(variable) or "an array"
        self.sites.append(Site(*self.place, name, kind, tuple(lengths), is_shared))
        return module.number(len(self.sites) - 1)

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
        is_tile = instruction[0] in (Op.TILE_LOAD, Op.TILE_STORE, Op.TENSOR_LOAD, Op.TENSOR_STORE)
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
        cell = module.number(0)
        for chain in chains:
            for hop in module.hops(chain):
                opcode, _, *parts = module.defined[hop.type]
                if opcode == Op.STRUCT:
                    step = module.number(sum(map(self._count, parts[: module.value(chain[hop.position])])))
                else:
                    index = module.as_uint(code, chain[hop.position])
                    step = module.emit(code, Op.MULTIPLY, index, module.number(self._count(parts[0])))
                cell = module.emit(code, Op.ADD, cell, step)
        function, *shadow = self.watched[variable]
        site = self._site(variable, kind)
        self._call(
            function,
            site,
            cell,
            *map(module.number, (min(count, _WIDEST), _KINDS.index(kind), *shadow, self.site_bits)),
        )
