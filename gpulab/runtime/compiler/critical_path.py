"""Takes levels out of a fused schedule, where a chain of small dispatches sets its length.

A matmul or an element-wise dispatch that waits only for element-wise dispatches can *recompute* their formulas as it
loads, and run beside them. So a recurrent cell costs one level a time step. It takes the formulas as fusion left them,
so none grows from step to step, and only if it would otherwise lengthen the schedule.

Accesses that only interleave, as the pieces of a `cat` do, may also change places. They never share a level, because
Vulkan sees bindings, and theirs overlap.
"""

from __future__ import annotations

import bisect
import math
from dataclasses import replace
from typing import NamedTuple

from gpulab.runtime.compiler.dispatch import ELEMENTWISE, Node, Port, Store
from gpulab.runtime.compiler.expressions import Expression, is_costly, terms
from gpulab.runtime.compiler.formulas import Formula
from gpulab.runtime.compiler.hazards import Access, ElementHazards
from gpulab.runtime.compiler.inlining import (
    formula_of,
    formula_of_pieces,
    still_holds,
    stored_formula,
    with_formula,
    would_race,
)
from gpulab.runtime.compiler.views import View

# What a dispatch may recompute to save one level, in terms evaluated. The first bounds latency, the second throughput.
_MAX_THREAD_WORK = 1280
_MAX_TOTAL_WORK = 1 << 23
_MAX_TERMS = 96  # that it may gain in all, to bound compile time and registers
_MAX_VIEWS = 32
_MAX_DEPTH = 2  # of dispatches in a row that one may recompute

# How many elements of each operand one thread loads or stores.
_ELEMENTS_A_THREAD = {
    ELEMENTWISE: {"y": Formula("4 * REPEATS")},
    "matmul/tiled": {
        "a": Formula("ceil_div(TILE_M * min(K, k_per_split), THREADS)"),
        "b": Formula("ceil_div(TILE_N * min(K, k_per_split), THREADS)"),
        "c": Formula("ceil_div(TILE_M * TILE_N, THREADS)"),
    },
    "matmul/gemv": {
        "a": Formula("M * ceil_div(K, TEAM)"),
        "b": Formula("COLUMNS * ceil_div(K, TEAM)"),
        "c": Formula("M * COLUMNS"),
    },
}


class _Option(NamedTuple):
    """One way to run a dispatch."""

    node: Node
    after: set[Node]
    apart: set[Node]  # those that may run before or after it, but not beside it
    earliest: int  # its level if every dispatch before it takes its last option


def shorten(nodes: list[Node], floors: dict[Node, int], on_host: set[int], bindings: int) -> list[Node]:
    """The nodes in fewer levels, or else the same list. They come and go in order of level.

    A node in `floors` goes on waiting for the level before that one.
    """
    graph = _Graph(on_host, min(bindings, _MAX_VIEWS))
    old_levels = [node.level for node in nodes]
    for node in nodes:
        end = bisect.bisect_left(old_levels, floors.get(node, 0))
        graph.add(node, nodes[bisect.bisect_left(old_levels, old_levels[end - 1]) : end])
    chosen = graph.choose()
    levels: dict[Node, int] = {}
    for node in nodes:
        level = 1 + max((levels[other] for other in chosen[node].after), default=-1)
        taken = {levels[other] for other in chosen[node].apart}
        while level in taken:
            level += 1
        levels[node] = level
    if len(set(levels.values())) >= len(set(old_levels)):
        return nodes
    return sorted((replace(chosen[node].node, level=levels[node]) for node in nodes), key=lambda node: node.level)


class _Graph:
    """Each node's options: as it is, and then with more and more recomputed."""

    def __init__(self, on_host: set[int], max_views: int) -> None:
        self.on_host, self.max_views = on_host, max_views
        self.hazards = ElementHazards()
        self.options: dict[Node, list[_Option]] = {}
        self.earliest: dict[Node, int] = {}

    def add(self, node: Node, floor: list[Node]) -> None:
        plain = last = self._option(node, floor)
        options = [plain]
        for _ in range(_MAX_DEPTH if node.call.shader.name in _ELEMENTS_A_THREAD else 0):
            if (recomputing := self._recomputing(last)) is None:
                break
            last = self._option(recomputing, floor)
            if last.earliest < options[-1].earliest and self._affordable(plain, last):
                options.append(last)
        for i, port in enumerate(node.ports):  # a later write waits for whatever any option reads
            reads = dict.fromkeys(view for option in options for view in option.node.ports[i].reads())
            self.hazards.add(node, port, len(self.options), list(reads), port.stores)
        self.options[node], self.earliest[node] = options, options[-1].earliest

    def choose(self) -> dict[Node, _Option]:
        """From the end backwards, each node's first option that is early enough for the shortest schedule."""
        latest = dict.fromkeys(self.options, max(self.earliest.values(), default=0))
        chosen = {}
        for node, options in reversed(self.options.items()):
            chosen[node] = next(option for option in options if option.earliest <= latest[node])
            for other in chosen[node].after:
                latest[other] = min(latest[other], latest[node] - 1)
        return chosen

    def _option(self, node: Node, floor: list[Node]) -> _Option:
        after, apart = self.hazards.conflicts(node)
        after.update(floor)
        return _Option(node, after, apart, 1 + max((self.earliest[other] for other in after), default=-1))

    def _recomputing(self, option: _Option) -> Node | None:
        """The node with the formulas of all that holds it up in place of their results."""
        node = option.node
        holders = {other for other in option.after if self.earliest[other] + 1 == option.earliest}
        if not holders or not all(other.is_elementwise for other in holders):
            return None
        ports, sources = [], list(node.sources)
        for port in node.ports:
            for view in port.reads():
                stores = [write for write in self.hazards.writers(view) if view.shares_elements(write.view)]
                if holders.isdisjoint(store.node for store in stores):
                    continue
                formula, used = self._formula(view, port, stores)
                if formula is None or would_race(formula, node) or any(map(is_costly, terms([formula]))):
                    return None
                port = with_formula(port, view, formula)
                sources += [source for store in used for source in store.node.sources]
            ports.append(port)
        return replace(node, ports=ports, sources=list(dict.fromkeys(sources)))

    def _formula(self, view: View, port: Port, stores: list[Access]) -> tuple[Expression | None, list[Access]]:
        """What the stores left in a view, and those of them whose formulas that takes."""
        usable = [
            store
            for store in stores
            if store.node.is_elementwise and still_holds(store, store.position, self.hazards, self.on_host)
        ]
        if not usable or not port.fusible:
            return None, []
        if usable[-1] is stores[-1] and (formula := formula_of(view, stores[-1], port.sizes)) is not None:
            return formula, usable[-1:]
        pieces = [Store(store.view, stored_formula(store) if store in usable else store.view) for store in stores]
        return formula_of_pieces(view, pieces, port.sizes), usable

    def _affordable(self, plain: _Option, option: _Option) -> bool:
        node = option.node
        values, elements = dict(node.call.values), _ELEMENTS_A_THREAD[node.call.shader.name]
        gained = {
            port.slot.name: len(terms(port.expressions())) - len(terms(old.expressions()))
            for old, port in zip(plain.node.ports, node.ports, strict=True)
            if port is not old
        }
        if not gained.keys() <= elements.keys() or sum(gained.values()) > _MAX_TERMS:
            return False
        saved = plain.earliest - option.earliest
        work = sum(count * elements[name](values) for name, count in gained.items()) / saved
        return (
            work <= _MAX_THREAD_WORK
            and work * values["THREADS"] * math.prod(node.call.grid) <= _MAX_TOTAL_WORK
            and len({*node.reads(), *node.writes()}) <= self.max_views
        )
