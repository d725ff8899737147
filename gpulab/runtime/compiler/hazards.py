"""Who last read and wrote each byte range, which decides where the barriers go."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from gpulab.runtime.compiler.dispatch import Node, Port, Store
from gpulab.runtime.compiler.views import View


class Access(NamedTuple):
    start: int
    end: int
    view: View
    node: Node
    port: Port
    position: int  # in the stream
    store: Store | None = None


class Hazards:
    """The accesses that a new dispatch may have to wait for."""

    def __init__(self) -> None:
        self._reads: dict[int, list[Access]] = defaultdict(list)
        self._writes: dict[int, list[Access]] = defaultdict(list)

    def writers(self, view: View) -> list[Access]:
        """The writes that touch a view, oldest first."""
        return _touching(self._writes[view.buffer], view)

    def before(self, reads: list[View], writes: list[View]) -> list[Access]:
        """The accesses that must end before these reads and writes begin."""
        found = [access for view in reads + writes for access in self.writers(view)]
        return found + [access for view in writes for access in _touching(self._reads[view.buffer], view)]

    def add(self, node: Node, port: Port, position: int, reads: list[View], stores: list[Store]) -> None:
        for store in stores:
            start, end = store.view.span
            for table in (self._reads, self._writes):  # whatever meets an access inside this one meets this one too
                earlier = table[store.view.buffer]
                earlier[:] = [
                    old
                    for old in earlier
                    if old.start < start or old.end > end or old.node is node or not self._hides(store.view, old)
                ]
            self._writes[store.view.buffer].append(Access(start, end, store.view, node, port, position, store))
        for view in reads:
            self._reads[view.buffer].append(Access(*view.span, view, node, port, position))

    def _hides(self, write: View, inside: Access) -> bool:
        return True


class ElementHazards(Hazards):
    """Tells accesses that must keep their order from those that only interleave."""

    def conflicts(self, node: Node) -> tuple[set[Node], set[Node]]:
        """The nodes that must end before this one begins, and those that need only run in another level."""
        after: set[Node] = set()
        apart: set[Node] = set()
        for port in node.ports:
            met = [(view, self.writers(view)) for view in port.reads()]
            met += [(store.view, self.before([], [store.view])) for store in port.stores]
            for view, accesses in met:
                for access in accesses:
                    commutes = port.fusible and access.port.fusible and _interleave(view, access.view)
                    (apart if commutes else after).add(access.node)
        return after, apart

    def _hides(self, write: View, inside: Access) -> bool:
        """Only a write that covers every element stands for an earlier access."""
        return write.is_contiguous and _first_byte(write) <= _first_byte(inside.view) and inside.view.end <= write.end


def _first_byte(view: View) -> int:
    return view.offset * view.dtype.itemsize


def _interleave(view: View, other: View) -> bool:
    return not (view.is_contiguous or other.is_contiguous or view.shares_elements(other))


def _touching(accesses: list[Access], view: View) -> list[Access]:
    if not accesses:
        return accesses
    start, end = view.span
    return [access for access in accesses if access.start < end and start < access.end]
