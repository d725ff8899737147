"""Takes levels out of a fused schedule, where a chain of small dispatches sets its length.

A matmul or an element-wise dispatch that waits only for element-wise dispatches can *recompute* their formulas as it
loads, and run beside them. So a recurrent cell costs one level a time step. It takes the formulas as fusion left them,
so none grows from step to step, and only if it would otherwise lengthen the schedule.

Accesses that only interleave, as the pieces of a `cat` do, may also change places. They share a level only by joining
one dispatch, because Vulkan sees bindings, and theirs overlap.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from gpulab.runtime.compiler.dispatch import ELEMENTWISE, Node, Port, Store
from gpulab.runtime.compiler.expressions import Expression, is_costly, share_terms, terms
from gpulab.runtime.compiler.formulas import Formula
from gpulab.runtime.compiler.hazards import Access, ElementHazards
from gpulab.runtime.compiler.inlining import (
    formula_of,
    formula_of_pieces,
    still_holds,
    stored_formula,
    with_formula,
    with_values,
    would_race,
)
from gpulab.runtime.compiler.views import View

# What a dispatch may recompute to save one level, in terms evaluated. The first bounds latency, the second throughput.
_MAX_THREAD_WORK = 1280
_MAX_TOTAL_WORK = 1 << 23
_MAX_COUNT = 1 << 17  # of a store's elements: a larger one may be a copy that was made for faster loads
_SCATTERED_WORK = 8  # terms, for a load that takes one element from each memory sector
_MAX_TERMS = 96  # that it may gain, or have once joined, to bound compile time and registers
_MAX_VIEWS = 32
_WORTH_A_LEVEL = 4  # a schedule takes one level more if that spares more dispatches than this from recomputing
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
    max_views = min(bindings, _MAX_VIEWS)
    graph = _Graph(on_host, max_views)
    old_levels = [node.level for node in nodes]
    for node in nodes:
        end = bisect.bisect_left(old_levels, floors.get(node, 0))
        graph.add(node, nodes[bisect.bisect_left(old_levels, old_levels[end - 1]) : end])
    placed = _place(graph.allowed(), max_views)
    return placed if len({node.level for node in placed}) < len(set(old_levels)) else nodes


def _place(allowed: dict[Node, list[_Option]], max_views: int) -> list[Node]:
    """Copies of the nodes in order of level, each by the first of its options that reaches its first free level."""
    homes: dict[Node, Node] = {}
    for node, options in allowed.items():
        seats = [_seat(option, homes, max_views) for option in options]
        new, host = min(seats, key=lambda seat: seat[0].level)
        if host:
            host.ports, host.sources = new.ports, new.sources
        homes[node] = host or new
    return sorted(dict.fromkeys(homes.values()), key=lambda node: node.level)


def _seat(option: _Option, homes: dict[Node, Node], max_views: int) -> tuple[Node, Node | None]:
    """The dispatch at its first free level, and the one there that it has taken in, if any."""
    level = 1 + max((homes[other].level for other in option.after), default=-1)
    taken: dict[int, set[Node]] = defaultdict(set)
    for other in option.apart:
        taken[homes[other].level].add(homes[other])
    while level in taken:
        host, *others = taken[level]
        if not others and (joined := _joined(host, option.node, max_views)):
            return joined, host
        level += 1
    return replace(option.node, level=level), None


def _joined(host: Node, guest: Node, max_views: int) -> Node | None:
    """Two element-wise dispatches of one size as one."""
    own, other = host.ports[0], guest.ports[0]
    if not (host.is_elementwise and guest.is_elementwise) or own.sizes != other.sizes:
        return None
    port = _simplified(replace(own, stores=own.stores + other.stores))
    joined = replace(host, ports=[port], sources=list(dict.fromkeys(host.sources + guest.sources)))
    return joined if len(terms(port.expressions())) <= _MAX_TERMS and _views(joined) <= max_views else None


def _simplified(port: Port) -> Port:
    return with_values(port, share_terms(port.expressions()))


def _work(port: Port) -> int:
    scattered = sum(bool(view.dims) and view.dims[-1][1] > 1 for view in port.reads())
    return len(terms(port.expressions())) + (_SCATTERED_WORK - 1) * scattered


def _can_recompute(node: Node) -> bool:
    """On cooperative matrices a formula would replace packed loads, which costs more than the barrier."""
    return node.call.shader.name in _ELEMENTS_A_THREAD and not dict(node.call.values).get("COOPERATIVE_MATRIX")


def _views(node: Node) -> int:
    return len({*node.reads(), *node.writes()})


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
        for _ in range(_MAX_DEPTH if _can_recompute(node) else 0):
            if (recomputing := self._recomputing(last)) is None:
                break
            last = self._option(recomputing, floor)
            if last.earliest < options[-1].earliest and self._affordable(plain, last):
                options.append(last)
        for i, port in enumerate(node.ports):  # a later write waits for whatever any option reads
            reads = dict.fromkeys(view for option in options for view in option.node.ports[i].reads())
            self.hazards.add(node, port, len(self.options), list(reads), port.stores)
        self.options[node], self.earliest[node] = options, options[-1].earliest

    def allowed(self) -> dict[Node, list[_Option]]:
        """Each node's options, up to the one that it needs."""
        last_level = max(self.earliest.values(), default=0)
        needed = self._needed(last_level)
        # A loop's weight gradients are a chain one level behind, and all would recompute to gain that one.
        while sum(needed.values()) > _WORTH_A_LEVEL:
            relaxed = self._needed(last_level + 1)
            if sum(needed.values()) - sum(relaxed.values()) <= _WORTH_A_LEVEL:
                break
            last_level, needed = last_level + 1, relaxed
        return {node: options[: needed[node] + 1] for node, options in self.options.items()}

    def _needed(self, last_level: int) -> dict[Node, int]:
        """From the end backwards, the index of each node's first option that is early enough."""
        latest, needed = dict.fromkeys(self.options, last_level), {}
        for node, options in reversed(self.options.items()):
            needed[node] = next(i for i, option in enumerate(options) if option.earliest <= latest[node])
            for other in options[needed[node]].after:
                latest[other] = min(latest[other], latest[node] - 1)
        return needed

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
                port = _simplified(with_formula(port, view, formula))
                sources += [source for store in used for source in store.node.sources]
            ports.append(port)
        return replace(node, ports=ports, sources=list(dict.fromkeys(sources)))

    def _formula(self, view: View, port: Port, stores: list[Access]) -> tuple[Expression | None, list[Access]]:
        """What the stores left in a view, and those of them whose formulas that takes."""
        usable = [
            store
            for store in stores
            if store.node.is_elementwise
            and store.view.count <= _MAX_COUNT
            and still_holds(store, store.position, self.hazards, self.on_host)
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
            port.slot.name: max(1, _work(port) - _work(old))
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
            and _views(node) <= self.max_views
        )
