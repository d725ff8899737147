"""Finds the memory in a schedule that a temporary may borrow. `memory/placement.py` decides which one does."""

from __future__ import annotations

import itertools
import math

from gpulab.runtime.compiler.dispatch import Node
from gpulab.runtime.memory.placement import Vacancy
from gpulab.runtime.memory.pool import ALIGNMENT, align


def successions(nodes: list[Node]) -> list[tuple[int, int, int]]:
    """The level, input buffer and output buffer wherever one could be stored over the other.

    With `#pragma fusion in_place(input = x, output = y)`, a built-in shader promises that an element of x counts only
    in the thread that stores the same element of y, and only until then.
    """
    found = []
    for level, members in itertools.groupby(nodes, lambda node: node.level):
        beside = list(members)
        for node in beside:
            if node.stages or not (ports := node.players("in_place")):
                continue
            used = [view.buffer for each in beside for view in each.reads() + each.writes()]
            for old, (new, _) in itertools.product(ports["input"].reads(), ports["output"].stores):
                is_alike = (old.dtype.itemsize, old.offset, old.dims) == (new.dtype.itemsize, new.offset, new.dims)
                if is_alike and used.count(old.buffer) == used.count(new.buffer) == 1:
                    found.append((level, old.buffer, new.buffer))
    return found


def vacancies(nodes: list[Node], kept: set[int]) -> list[Vacancy]:
    """What a built-in shader overwrites whole in a kept buffer, once, and before anything reads that buffer."""
    first_reads = {view.buffer: node.level for node in reversed(nodes) for view in node.reads()}
    writes = [
        (store.view, node, port.fusible and node.call.shader.built_in)
        for node in nodes
        for port in node.ports
        for store in port.stores
        if store.view.buffer in kept
    ]
    writes.sort(key=lambda write: (write[0].buffer, write[0].span))
    starts = [(view.buffer, view.span[0]) for view, _, _ in writes] + [(max(kept, default=0) + 1, 0)]
    found, reached = [], (0, 0)
    for i, (view, node, is_whole) in enumerate(writes):
        end = view.buffer, view.span[1]
        is_alone, reached = reached <= starts[i] and end <= starts[i + 1], max(reached, end)
        if is_alone and is_whole and view.is_contiguous and node.level < first_reads.get(view.buffer, math.inf):
            inner = align(view.offset * view.dtype.itemsize), view.end // ALIGNMENT * ALIGNMENT
            found.append(Vacancy(view.buffer, *inner, node.level))
    return found
