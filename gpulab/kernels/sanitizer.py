"""Finds stray indices, races and uneven barriers by watching a kernel run. See `kernels/sanitizer.glsl`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpulab import dtypes
from gpulab.kernels.instrumenting import PREFIX, WATCHED_GROUPS, Instrumenter, Stop
from gpulab.kernels.listing import Listing
from gpulab.kernels.reflection import Interface
from gpulab.kernels.rewriting import VERBS, Site
from gpulab.ops.creation import zeros
from gpulab.runtime.spirv.module import Module
from gpulab.tensors.tensor import Tensor

_SHADOW_WORDS = 6


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with a kernel. `excerpt` shows the lines that it is about, if it is about any."""

    kind: str
    message: str
    excerpt: str = ""
    subject: str = ""  # the tensor, for a fault in its values

    def __str__(self) -> str:
        return f"{self.message}\n{self.excerpt}".rstrip()


class _Findings(NamedTuple):
    """A site's row of words."""

    strays: int
    inverted_index: int
    length: int
    has_race: int
    cell: int
    thread: int
    rival_thread: int
    rival_site: int
    unset_reads: int
    inverted_unset_cell: int


class Sanitizer:
    """Puts the calls into a module, and later reads what they found."""

    def __init__(self, module: Module, interface: Interface, by_subgroup: bool) -> None:
        self.watching, self.by_subgroup = Instrumenter(module, interface), by_subgroup

    def buffers(self, workgroups: int) -> dict[str, Tensor]:
        watching = self.watching
        shapes = {
            "findings": (len(watching.sites), len(_Findings._fields)),
            "shadow": (watching.cells, _SHADOW_WORDS),
            "arrivals": (min(workgroups, WATCHED_GROUPS), watching.threads, len(watching.stops)),
        }
        return {PREFIX + name: zeros(shape, dtype=dtypes.int32) for name, shape in shapes.items()}

    def problems(self, buffers: dict[str, Tensor], listing: Listing) -> list[Problem]:
        """What a run found. A fault that follows from another in the same array is left out."""
        sites = self.watching.sites
        rows = list(map(_Findings._make, buffers[PREFIX + "findings"].numpy().view(np.uint32).tolist()))
        found: dict[object, Problem] = {}
        explained: dict[str, str] = {}

        def add(kind: str, message: str, *sites: Site) -> None:
            if explained.setdefault(sites[0].array, kind) == kind:
                problem = _problem(kind, message, listing, *sites)
                found.setdefault((kind, sites[0].array, problem.excerpt), problem)

        for site, row in sorted(zip(sites, rows, strict=True), key=lambda pair: pair[0].kind == "read"):
            if row.strays:
                index = int(np.uint32(_inverted(row.inverted_index)).view(np.int32))
                add(
                    "out of bounds",
                    f"{VERBS[site.kind]} {site.array} at index {index}, but its length is {row.length} "
                    f"({row.strays} stray {'access' if row.strays == 1 else 'accesses'}). Is a bounds guard missing?",
                    site,
                )
        # Threads that are out of step seem to race, and leave cells unset.
        stops, arrivals = self.watching.stops, buffers[PREFIX + "arrivals"].numpy()
        if uneven := _uneven_barrier(stops, arrivals, listing):
            return [*found.values(), uneven]
        for site, row in zip(sites, rows, strict=True):
            if row.has_race:
                # A read goes first: as a rule it is the access that reaches for another thread's cell.
                pair = [(site, row.thread), (sites[row.rival_site], row.rival_thread)]
                (first, who), (second, rival) = sorted(pair, key=lambda each: (each[0].kind != "read", -each[0].line))
                where = "on the same line" if first[:2] == second[:2] else f"at {listing.place(*second[:2])}"
                cure = ", with no barrier() between them" if site.is_shared else ". The result depends on their order"
                if site.is_shared and _has_looped_barrier(first, second, stops, arrivals):
                    cure += ". One stands between these lines, but a loop needs another before its next turn"
                unit = self._unit(site)
                add(
                    "race",
                    f"{VERBS[first.kind]} {_element(site, row.cell)} in {unit} {who}, "
                    f"which {unit} {rival} {VERBS[second.kind]} {where}{cure}.",
                    first,
                    second,
                )
        for site, row in zip(sites, rows, strict=True):
            if row.unset_reads and site.array not in self.watching.unknowable:
                element = _element(site, _inverted(row.inverted_unset_cell))
                add("unset shared memory", f"{VERBS[site.kind]} {element}, which no thread has written.", site)
        return list(found.values())

    def _unit(self, site: Site) -> str:
        """What counts as one party to a race."""
        if site.is_shared:
            return "subgroup" if self.by_subgroup else "thread"
        return "workgroup" if self.watching.has_barriers else "thread"


def _problem(kind: str, message: str, listing: Listing, *places: Site | Stop) -> Problem:
    """The message goes on from the name of the first place."""
    lines = sorted({(place.file, place.line) for place in places})
    excerpt = "\n".join(listing.excerpt(*line) for line in lines)
    return Problem(kind, f"{listing.place(places[0].file, places[0].line)} {message}", excerpt)


def _has_looped_barrier(first: Site, second: Site, stops: list[Stop], arrivals: np.ndarray) -> bool:
    """Whether a barrier that was passed again and again stands between the two in the text."""
    low, high = sorted([first[:2], second[:2]])
    between = [i for i, stop in enumerate(stops) if stop.kind == "barrier" and low < stop[:2] < high]
    return bool((arrivals[:, :, between] > 1).any())


def _uneven_barrier(stops: list[Stop], arrivals: np.ndarray, listing: Listing) -> Problem | None:
    """`arrivals` has the axes workgroup, thread and stop. Where a call is uneven, so are the barriers inside it."""
    for number, stop in sorted(enumerate(stops), key=lambda pair: -pair[1].function):
        uneven = np.flatnonzero(np.ptp(arrivals[:, :, number], axis=1))
        if stop.kind == "return" or not uneven.size:
            continue
        counts = arrivals[uneven[0]]
        own = counts[:, number]
        often, seldom = int(own.argmax()), int(own.argmin())
        exits = [
            each
            for other, each in enumerate(stops)
            if (each.kind, each.function) == ("return", stop.function) and counts[seldom, other] > counts[often, other]
        ][:1]
        what = f"calls {stop.callee}, which has a barrier" if stop.callee else "has a barrier"
        cure = (
            f"It returns at {listing.place(exits[0].file, exits[0].line)}: let it stay, and skip only its work."
            if exits
            else "All must reach it equally often, so no `if` or loop around it may differ between threads."
        )
        message = (
            f"{what}, and some threads of workgroup {uneven[0]} pass fewer barriers than others: thread {often} "
            f"gets here {_times(own[often])}, and thread {seldom} {_times(own[seldom])}. {cure}"
        )
        return _problem("uneven barrier", message, listing, stop, *exits)
    return None


def _times(count: int) -> str:
    return {0: "never", 1: "once", 2: "twice"}.get(count, f"{count} times")


def _inverted(word: int) -> int:
    return ~word & 0xFFFFFFFF


def _element(site: Site, cell: int) -> str:
    indices: list[int] = []
    for length in reversed(site.lengths[1:]):
        cell, index = divmod(cell, length)
        indices.insert(0, index)
    return site.array + "".join(f"[{index}]" for index in [cell, *indices] if site.lengths or not site.is_shared)
