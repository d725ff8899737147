"""Finds stray indices, races and uneven barriers by watching a kernel run. See `kernels/sanitizer.glsl`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpulab import dtypes
from gpulab.kernels.listing import Listing
from gpulab.kernels.reflection import Interface
from gpulab.ops.creation import zeros
from gpulab.runtime.bounds import tile_fits
from gpulab.runtime.spirv import Instruction, Mark, Module, Op, Storage
from gpulab.tensors.tensor import Tensor

PREFIX = "gpulab_"
WATCHED_CELLS = 1 << 15  # of each buffer; and of each shared array, over as many workgroups as that makes
_WATCHED_GROUPS = 1024
_KINDS = ("read", "write", "atomic")
_VERBS = {"read": "reads", "write": "writes", "atomic": "atomically updates"}
_WORKGROUP_SCOPE = 2
_DONT_UNROLL = 2
_WIDEST = 4  # scalars of one access that are watched


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with a kernel. `excerpt` shows the lines that it is about, if it is about any."""

    kind: str
    message: str
    excerpt: str = ""
    subject: str = ""  # the tensor, for a fault in its values

    def __str__(self) -> str:
        return f"{self.message}\n{self.excerpt}".rstrip()


class _Site(NamedTuple):
    file: str
    line: int
    array: str
    kind: str
    lengths: tuple[int, ...] = ()  # of a shared array's inner axes, to turn a cell back into indices
    is_shared: bool = False


class Sanitizer:
    """Puts the calls into a module, and later reads what they found."""

    def __init__(self, module: Module, interface: Interface) -> None:
        self.sites = [_Site("", 0, "", "read")]  # so that 0 can mean none
        self.threads = math.prod(interface.workgroup)
        self.barrier: _Site | None = None
        self.unknowable: set[str] = set()  # arrays with writes that are not seen in full
        self.cells = 0
        _Instrumenter(self, module, interface).run()

    def buffers(self) -> dict[str, Tensor]:
        sizes = {"findings": 8 * len(self.sites), "shadow": 9 * max(self.cells, 1), "arrivals": 2 * _WATCHED_GROUPS}
        return {PREFIX + name: zeros(size, dtype=dtypes.int32) for name, size in sizes.items()}

    def problems(self, buffers: dict[str, Tensor], listing: Listing) -> list[Problem]:
        """What a run found. A fault that follows from another in the same array is left out."""
        rows = buffers[PREFIX + "findings"].numpy().view(np.uint32).reshape(-1, 8).tolist()
        found: dict[object, Problem] = {}
        explained: dict[str, str] = {}

        def add(kind: str, message: str, *sites: _Site) -> None:
            if explained.setdefault(sites[0].array, kind) == kind:
                places = sorted({site[:2] for site in sites})
                excerpt = "\n".join(listing.excerpt(*place) for place in places)
                message = f"{listing.place(*sites[0][:2])} {message}"
                found.setdefault((kind, sites[0].array, *places), Problem(kind, message, excerpt))

        writes_first = sorted(zip(self.sites, rows, strict=True), key=lambda pair: pair[0].kind == "read")
        for site, (count, lowest, length, *_) in writes_first:
            if count:
                index = int(np.uint32(~lowest & 0xFFFFFFFF).view(np.int32))
                add(
                    "out of bounds",
                    f"{_VERBS[site.kind]} {site.array} at index {index}, but its length is {length} "
                    f"({count} stray {'access' if count == 1 else 'accesses'}). Is a bounds guard missing?",
                    site,
                )
        arrivals, most = buffers[PREFIX + "arrivals"].numpy().reshape(-1, 2).astype(np.int64).T
        if self.barrier and (uneven := np.flatnonzero(arrivals != most * self.threads)).size:
            add(
                "uneven barrier",
                f"has a barrier, and some threads of workgroup {uneven[0]} pass fewer barriers than others. All must "
                "reach each one: do not return early or put it under a condition that differs between threads.",
                self.barrier,
            )
        for site, (*_, count, rival, cell, _, _) in zip(self.sites, rows, strict=True):
            if count:
                other = self.sites[rival]
                where = "on the same line" if other[:2] == site[:2] else f"at {listing.place(*other[:2])}"
                cure = ", with no barrier() between them" if site.is_shared else ". The result depends on their order"
                element = _element(site, cell)
                add(
                    "race",
                    f"{_VERBS[site.kind]} {element}, which another thread {_VERBS[other.kind]} {where}{cure}.",
                    site,
                    other,
                )
        for site, (*_, count, cell) in zip(self.sites, rows, strict=True):
            if count and site.array not in self.unknowable:
                add(
                    "unset shared memory",
                    f"{_VERBS[site.kind]} {_element(site, cell)}, which no thread has written.",
                    site,
                )
        return list(found.values())


def _element(site: _Site, inverted_cell: int) -> str:
    cell = ~inverted_cell & 0xFFFFFFFF
    indices: list[int] = []
    for length in reversed(site.lengths[1:]):
        cell, index = divmod(cell, length)
        indices.insert(0, index)
    return site.array + "".join(f"[{index}]" for index in [cell, *indices] if site.lengths or not site.is_shared)


class _Instrumenter:
    def __init__(self, sanitizer: Sanitizer, module: Module, interface: Interface) -> None:
        self.sanitizer, self.module = sanitizer, module
        self.code: list[Instruction] = []
        self.place = ("", 0)
        self.functions = {name.partition("(")[0]: number for number, name in module.names.items()}
        self.names = module.names | {each: binding.name for binding in interface.bindings for each in binding.variables}
        self.kinds = {access[0]: access[1] for each in module.code if (access := module.access(each))}
        has_barriers = any(each[0] == Op.BARRIER for each in module.code)
        # For each watched variable: the function that watches it, and the last three of that function's arguments.
        self.watched: dict[int, tuple[str, int, int, int]] = {}
        for variable in module.variables(Storage.SHARED):
            size = self._count(module.pointee(variable))
            groups = min(max(1, WATCHED_CELLS // size), _WATCHED_GROUPS)
            self.watched[variable] = "shared", sanitizer.cells, size, groups
            sanitizer.cells += size * groups
        for binding in interface.bindings:
            for variable in binding.variables if binding.role != "input" else ():
                marks = module.marks[variable].keys() | module.marks[module.pointee(variable), 0].keys()
                if marks.isdisjoint({Mark.COHERENT, Mark.VOLATILE}) and not binding.name.startswith(PREFIX):
                    threads = 1 if has_barriers else sanitizer.threads
                    self.watched[variable] = "buffer", sanitizer.cells, WATCHED_CELLS, threads
                    sanitizer.cells += WATCHED_CELLS

    def run(self) -> None:
        module, is_ours = self.module, False
        for instruction in module.code:
            opcode = instruction[0]
            if opcode == Op.FUNCTION:
                is_ours = module.names.get(instruction[2], "").startswith(PREFIX)
            elif opcode == Op.LINE:
                self.place = module.names[instruction[1]], instruction[2]
            elif opcode == Op.LOOP:
                instruction[3:] = [_DONT_UNROLL]  # or the driver would compile every check many times over
            elif is_ours:
                pass
            elif opcode == Op.CHAIN:
                self._watch_indices(instruction)
            elif opcode == Op.BARRIER and module.value(instruction[1]) == _WORKGROUP_SCOPE:
                self.sanitizer.barrier = self.sanitizer.barrier or _Site(*self.place, "", "read")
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
        self.sanitizer.sites.append(_Site(*self.place, name, kind, tuple(lengths), is_shared))
        return module.number(len(self.sanitizer.sites) - 1)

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
            self.sanitizer.unknowable.add(self.names[variable])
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
        self._call(function, site, cell, *map(module.number, (min(count, _WIDEST), _KINDS.index(kind), *shadow)))
