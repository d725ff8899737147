"""Joins dispatches and sorts them into levels, between which the barriers go.

Every element-wise dispatch tries two ways to disappear. As an *epilogue* it joins the store that made its input, in
any shader. Failing that it is *inlined* into the loads of those that read it. A store that nobody needs any more is
then dropped. Each dispatch takes the earliest level that its reads and writes allow, and `critical_path.py` then takes
out what levels it can.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Sequence

from gpulab.runtime.compiler import critical_path
from gpulab.runtime.compiler.dispatch import Node, Port, Store
from gpulab.runtime.compiler.expressions import Expression, as_stored, is_costly, loads, needs_vec4, substitute, terms
from gpulab.runtime.compiler.hazards import Access, Hazards
from gpulab.runtime.compiler.inlining import formula_of, reindex, still_holds, stored_formula, with_formula, would_race
from gpulab.runtime.compiler.norm_folding import fold_norm
from gpulab.runtime.compiler.views import POSITIONS, View, positions_within, select

FLOPS_PER_BYTE = 16  # what a byte of memory traffic is worth
_MAX_TERMS = 96  # of one port's formulas, to bound compile time and registers
_MAX_VIEWS = 20
_CHEAP_TERMS = 8
_SMALL_COUNT = 1 << 17  # below this many elements, computing something again costs less than a barrier
_LARGE_BYTES, _MOST_OVERTAKEN = 1 << 18, 1 << 27
_LONG_FLOPS = 1 << 29  # of a dispatch that would lose more by slower loads than a barrier costs
_SCATTERED_COUNT = 1 << 19


def schedule(nodes: list[Node], kept: set[int], on_host: set[int], bindings: int, fuse: bool) -> list[Node]:
    """The nodes that remain, in order of level. The buffers in `kept` must hold their values afterwards."""
    scheduler = _Scheduler(nodes, kept, on_host, min(bindings, _MAX_VIEWS))
    # Work whose result is thrown away still runs: someone may be timing it.
    wanted = set(kept)
    for node in nodes:
        written = {view.buffer for view in node.writes()}
        if written.isdisjoint(kept) and all(scheduler.readers[buffer] == [] for buffer in written):
            wanted |= written
    placed = [node for node in nodes if scheduler.add(node, fuse)]
    placed.sort(key=lambda node: node.level)
    if not fuse:
        return placed
    placed = critical_path.shorten(_drop_unneeded(placed, wanted), scheduler.floors, on_host, bindings)
    return _in_launch_order(_drop_unneeded(placed, wanted))


def level_again(nodes: list[Node]) -> list[Node]:
    """Gives each its earliest level anew, after a later pass has taken some out or joined them."""
    scheduler = _Scheduler(nodes, set(), set(), 0)
    return _in_launch_order([node for node in nodes if scheduler.add(node, fuse=False)])


def _in_launch_order(nodes: list[Node]) -> list[Node]:
    """Within a level the largest starts first, and the others are launched while it runs."""
    return sorted(nodes, key=lambda node: (node.level, -_work(node)))


def _work(node: Node) -> int:
    return node.call.flops + FLOPS_PER_BYTE * sum(
        view.count * view.dtype.itemsize for view in node.reads() + node.writes()
    )


class _Scheduler:
    def __init__(self, nodes: list[Node], kept: set[int], on_host: set[int], max_views: int) -> None:
        self.kept, self.on_host, self.max_views = kept, on_host, max_views
        self.hazards = Hazards()
        self.recent: deque[tuple[int, int]] = deque()  # the bytes and levels of large results that may be overtaken
        self.widenings: set[int] = set()  # the positions of casts to a wider type that joined no store
        self.floor = self.recent_bytes = 0
        self.floors: dict[Node, int] = {}  # the first level that the bound on memory allows
        self.readers: dict[int, list[Port]] = defaultdict(list)
        for node in nodes:
            for port in node.ports:
                for buffer in {view.buffer for view in port.reads()}:
                    self.readers[buffer].append(port)

    def add(self, node: Node, fuse: bool) -> bool:
        """Takes in the stream's next node, and says whether it stays a dispatch of its own."""
        if fuse and node.call.shader.has_accessors:
            if node.is_elementwise and (host := self._deepest_producer(node)) and not _widens(host.node):
                self._inline_inputs(node, spare=host.node)
                if self._join(node, host):
                    return False
            self._inline_inputs(node, spare=None)
            if node.is_elementwise and (host := self._deepest_producer(node)) and self._join(node, host):
                return False
            if node.is_elementwise and self._join_sibling(node):
                return False
            if node.is_elementwise and _widens(node):
                self._note_widening(node)
            fold_norm(node, self.hazards, self.on_host, self.max_views)
        node.level = self._first_free_level(node)
        self._bound_memory(node)
        for port in node.ports:
            self.hazards.add(node, port, node.sources[0], port.reads(), port.stores)
        return True

    def _note_widening(self, node: Node) -> None:
        """Its readers will take the cast into their loads, and so will read its input."""
        self.widenings.add(node.sources[0])
        self.readers[node.reads()[0].buffer] += self.readers[node.writes()[0].buffer]

    def _bound_memory(self, node: Node) -> None:
        """Running everything as early as it can would keep the results of a whole loop alive at once."""
        nbytes = sum(view.count * view.dtype.itemsize for view in node.writes())
        if nbytes > _LARGE_BYTES:
            while self.recent and self.recent_bytes - self.recent[0][0] > _MOST_OVERTAKEN:
                size, level = self.recent.popleft()
                self.floor, self.recent_bytes = max(self.floor, level + 1), self.recent_bytes - size
            node.level, self.floors[node] = max(node.level, self.floor), self.floor
            self.recent.append((nbytes, node.level))
            self.recent_bytes += nbytes

    def _first_free_level(self, node: Node) -> int:
        return 1 + max((access.node.level for access in self.hazards.before(node.reads(), node.writes())), default=-1)

    def _producer(self, view: View) -> Access | None:
        """The last store that touched a view, if fusion may work with it."""
        writers = self.hazards.writers(view)
        if writers and writers[-1].port.fusible and writers[-1].node.call.shader.has_accessors:
            return writers[-1]
        return None

    def _deepest_producer(self, node: Node) -> Access | None:
        """Of the stores that make exactly one of the node's inputs, the one that runs last."""
        found = [
            access
            for view in node.reads()
            if (access := self._producer(view)) and access.view.count == view.count and access.view.span == view.span
        ]
        return max(found, key=lambda access: access.node.level, default=None)

    def _join(self, node: Node, host: Access) -> bool:
        """Makes an element-wise node the epilogue of the store `host`."""
        if self._better_inlined(node, host):
            return False
        own_read = next((view for view in node.reads() if self._producer(view) is host), None)
        if own_read is None or own_read.count != host.view.count:
            return False
        order = None if own_read == host.view else positions_within(host.view, own_read)
        return (order is not None or own_read == host.view) and self._merge(node, host, order)

    def _join_sibling(self, node: Node) -> bool:
        """Joins an element-wise node that fills other columns of the same tensor, which a barrier would else part."""
        (target,) = node.writes()
        sibling = self._producer(target)
        if sibling is None or not sibling.node.is_elementwise or sibling.view.count != target.count:
            return False
        return not target.shares_elements(sibling.view) and self._merge(node, sibling, None)

    def _merge(self, node: Node, host: Access, order: View | None) -> bool:
        """Adds the node's store to the host's port, which visits the node's elements in `order`."""
        port, guest = host.port, node.ports[0]
        if any(view.buffer in self.on_host for view in node.writes()):
            return False
        if needs_vec4(guest.expressions()) and not _stores_vec4(host, order):
            return False
        moved = reindex([*guest.reads(), *_position_loads(guest), *node.writes()], order, port.sizes)
        if moved is None or _scatters(host, moved[guest.stores[0].view]):
            return False

        stored = {store.view: as_stored(store.value, store.view.dtype) for store in port.stores}
        reads, target = [moved[view] for view in guest.reads()], moved[guest.stores[0].view]
        for access in self.hazards.before(reads, [target]):
            if access.node is not host.node:
                if access.node.level >= host.node.level:
                    return False
            # One thread may meet its own element again; any other element that it shares with the host is a race.
            elif any(
                (access.port is not port or view != access.view) and view.shares_elements(access.view)
                for view in ([target, *reads] if access.store else [target])
            ):
                return False
        (value,) = substitute(guest.expressions(), lambda view: stored.get(moved[view], moved[view]))
        store = Store(target, value)
        stores = [old for old in port.stores if old.view != target] + [store]
        if not self._fits(host.node, port, [each.value for each in stores], extra_views=1):
            return False
        port.stores = stores
        host.node.sources += [source for source in node.sources if source not in host.node.sources]
        self.hazards.add(host.node, port, node.sources[0], [view for view in reads if view not in stored], [store])
        return True

    def _better_inlined(self, node: Node, host: Access) -> bool:
        """Whether its readers can take the formula, and an epilogue would add a store or make one wider."""
        made, source = node.writes()[0].buffer, host.view.buffer
        readers = self.readers[made]
        if made in self.kept or not readers or not all(map(_takes_formulas, readers)):
            return False
        if _widens(node):
            return True
        if len(readers) > 1 or not self.widenings.issuperset(node.sources[1:]):
            return False
        source_stays = source in self.kept or len(self.readers[source]) > 1
        whole_reads = sum(not view.is_broadcast for view in node.reads())
        return readers[0].load is not None and source_stays and whole_reads <= 3

    def _inline_inputs(self, node: Node, spare: Node | None) -> None:
        for port in node.ports:
            for view in port.reads() if port.fusible else ():
                access = self._producer(view)
                if access and access.node.is_elementwise and access.node is not spare:
                    self._inline(node, port, view, access)

    def _inline(self, node: Node, port: Port, view: View, access: Access) -> None:
        """Replaces the loads of `view` by the formula that was stored there, if that is safe and pays."""
        if not self._pays(node, port, view, access, stored_formula(access)):
            return
        formula = formula_of(view, access, port.sizes)
        if formula is None or would_race(formula, node):
            return
        if not still_holds(access, access.node.sources[0], self.hazards, self.on_host):
            return
        inlined = with_formula(port, view, formula)
        if not self._fits(node, port, inlined.expressions(), extra_views=0):
            return
        port.load, port.stores = inlined.load, inlined.stores
        node.sources += [source for source in access.node.sources if source not in node.sources]

    def _pays(self, node: Node, port: Port, view: View, access: Access, formula: Expression) -> bool:
        cheap = sum(map(_cost, terms([formula]))) <= _CHEAP_TERMS
        inputs = [load for load in loads([formula]) if load.buffer != POSITIONS]
        if cheap and not inputs:
            return True
        if view.buffer not in self.kept and (cheap or view.count <= access.view.count):
            readers = self.readers[view.buffer]
            if all(map(_takes_formulas, readers)) and (len(readers) == 1 or (cheap and len(inputs) <= 2)):
                return True
        holds_up_node = access.node.level + 1 == self._first_free_level(node)
        if "reused" in port.slot.qualifiers and node.call.flops > _LONG_FLOPS:
            return False
        return holds_up_node and cheap and access.view.count <= _SMALL_COUNT

    def _fits(self, node: Node, port: Port, expressions: Sequence[Expression], extra_views: int) -> bool:
        others = {view for other in node.ports if other is not port for view in other.reads()}
        views = others | set(loads(expressions)) | set(node.writes())
        return len(terms(expressions)) <= _MAX_TERMS and len(views) + extra_views <= self.max_views


def _takes_formulas(reader: Port) -> bool:
    """Whether a formula in this port's loads would be computed only once for each element."""
    return reader.fusible and "reused" not in reader.slot.qualifiers


def _stores_vec4(host: Access, order: View | None) -> bool:
    """Whether a shader always stores four elements at once, and the same four as a reader whose `order` it changes."""
    port, (size, stride) = host.port, (4, 1) if order is None else order.dims[-1]
    in_fours = (
        f"{port.slot.prefix}store_{port.slot.name}" not in host.node.call.shader.words and (1, *port.sizes)[-1] % 4 == 0
    )
    return in_fours and size % 4 == 0 and stride == 1


def _scatters(host: Access, target: View) -> bool:
    """Whether many stores that lie side by side would land far apart, which costs more than a second pass."""
    sizes, strides = zip(*host.view.dims or [(1, 0)], strict=True)
    if target.count <= _SCATTERED_COUNT or 1 not in strides:
        return False
    neighbours = select(target, 0, ((2, math.prod(sizes[strides.index(1) + 1 :])),))
    return neighbours is not None and neighbours.dims[0][1] > 4


def _widens(node: Node) -> bool:
    """Whether the node is only a cast to a wider type."""
    if node.call.function != "copy" or len(node.sources) > 1:
        return False
    return any(view.dtype.itemsize < node.writes()[0].dtype.itemsize for view in node.reads())


def _cost(term: Expression) -> int:
    return 100 if is_costly(term) else 1


def _position_loads(port: Port) -> list[View]:
    return [view for view in loads(port.expressions()) if view.buffer == POSITIONS]


def _drop_unneeded(nodes: list[Node], wanted: set[int]) -> list[Node]:
    remaining, needed = [], set(wanted)
    for node in reversed(nodes):
        for port in node.ports:
            if port.fusible and node.call.shader.has_accessors:
                port.stores = [store for store in port.stores if store.view.buffer in needed]
        if any(view.buffer in needed for view in node.writes()):
            needed.update(view.buffer for view in node.reads())
            remaining.append(node)
    return remaining[::-1]
