"""Moves the first pass of a batch or group norm, forward or backward, into the dispatch that makes its input.

Three `#pragma fusion` patterns take part. A `column_pass` sums its input's columns over parts of the rows, a shader
that `sums_columns` can do that for what it stores (see `include/column_sums.glsl`), and the second pass `merges_parts`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.runtime.compiler import shaders
from gpulab.runtime.compiler.dispatch import Call, Node, Port, Store, make_node
from gpulab.runtime.compiler.expressions import (
    Expression,
    Result,
    as_kind,
    as_stored,
    loads,
    needs_vec4,
    substitute,
)
from gpulab.runtime.compiler.inlining import reindex
from gpulab.runtime.compiler.variants import Variants
from gpulab.runtime.compiler.views import POSITIONS, View, collapse, positions_within, regroup

_KINDS = "counts", "firsts", "seconds"
_MOST_READ = 1 << 14  # parts times columns, that each workgroup of the second pass reads
_WIDEST_WORKGROUP = 32  # in columns
_MERGED_AT_ONCE, _MERGING_THREADS = 16, 64


class _Parts(NamedTuple):
    """Partial results as [sample][part][column]. Every sample has the same counts, and plain sums have none."""

    samples: int
    parts: int
    columns: int
    views: dict[str, View]


def fuse_column_sums(nodes: list[Node], states: list[int], most_bindings: int) -> list[Node]:
    """The nodes, in an order in which they can run. `states` gains the bytes of new temporaries."""
    if not any(node.roles("column_pass") for node in nodes):
        return nodes
    fuser = _Fuser(nodes, states, most_bindings)
    return [each for node in nodes for each in (fuser.replacement(node) if node.roles("column_pass") else [node])]


class _Fuser:
    def __init__(self, nodes: list[Node], states: list[int], most_bindings: int) -> None:
        self.states, self.most_bindings = states, most_bindings
        self.writes: dict[int, list[tuple[Node, View]]] = defaultdict(list)
        self.readers: dict[int, set[Node]] = defaultdict(set)
        for node in nodes:
            for view in node.writes():
                self.writes[view.buffer].append((node, view))
            for view in node.reads():
                self.readers[view.buffer].add(node)

    def replacement(self, first: Node) -> list[Node]:
        """What is left of a first pass: itself, nothing, or dispatches that merge its producer's many parts."""
        second, host = self._second_pass(first), self._producer(first)
        if second is None or host is None or not (offer := host.players("sums_columns")).get("parts"):
            return [first]
        own, port = first.players("column_pass"), offer["result"]
        samples, rows, columns = own["value"].sizes
        if port.taps or port.sizes[-1] % columns or (samples > 1 and not _parts_fit(offer, rows, columns)):
            return [first]
        taps = _taps(first, host, port)
        if taps is None or len({*loads(taps), *host.reads(), *host.writes()}) + len(_KINDS) > self.most_bindings:
            return [first]

        port.taps, repeats = taps, port.sizes[-1] // columns
        made = self._allocate(1, offer["parts"], repeats * columns, has_counts="counts" in own)
        host.change(COLUMN_SUMS=(mode := 1 if "counts" in own else 2))
        for each in host.ports:
            if view := made.views.get(each.slot.name.removeprefix("part_")):
                each.stores = [Store(view, Result("float"))]
        if host.call.variants:  # another tile would make other parts
            host.call = host.call._replace(variants=Variants(host.call.variants.options[:1]))

        # A row of the host's may hold several of the norm's, as the phases of a transposed convolution do.
        parts = _Parts(samples, made.parts * repeats // samples, columns, made.views)
        if counts := parts.views.get("counts"):
            parts.views["counts"] = counts._replace(dims=collapse([(made.parts // samples, 1), (repeats, 0)]))
        merges = []
        while parts.parts * min(columns, _WIDEST_WORKGROUP) > _MOST_READ:
            merge, parts = self._merge(first, parts, mode)
            merges.append(merge)
        host.sources += [source for source in first.sources if source not in host.sources]
        second.change(**{second.roles("merges_parts")["parts"]: parts.parts})
        for kind, view in parts.views.items():
            second.players("merges_parts")[kind].load = view
        return merges

    def _second_pass(self, first: Node) -> Node | None:
        """The one dispatch that reads the first pass's parts, if it reads no others."""
        readers = {reader for view in first.writes() for reader in self.readers[view.buffer]}
        if len(readers) != 1 or any(self.states[view.buffer] < 0 for view in first.writes()):
            return None
        (second,) = readers
        theirs, own = second.players("merges_parts"), first.players("column_pass")
        stored = ([store.view for store in own[kind].stores] == [theirs[kind].load] for kind in _KINDS if kind in own)
        return second if theirs and all(stored) else None

    def _producer(self, first: Node) -> Node | None:
        """The last dispatch to write an input of the first pass, if all its other inputs are ready before that one."""
        writers = {
            node
            for view in first.reads()
            for node, written in self.writes[view.buffer]
            if node.level < first.level and written.overlaps(view)
        }
        last = max((node.level for node in writers), default=0)
        latest = [node for node in writers if node.level == last]
        return latest[0] if len(latest) == 1 else None

    def _allocate(self, samples: int, parts: int, columns: int, has_counts: bool) -> _Parts:
        views = {}
        for kind in _KINDS[not has_counts :]:
            count = parts if kind == "counts" else samples * parts * columns
            views[kind] = View(len(self.states), dtypes.float32, 0, collapse([(count, 1)]))
            self.states.append(views[kind].span[1])
        return _Parts(samples, parts, columns, views)

    def _merge(self, first: Node, many: _Parts, mode: int) -> tuple[Node, _Parts]:
        samples, parts, columns, views = many
        few = self._allocate(samples, ceil_div(parts, _MERGED_AT_ONCE), columns, "counts" in views)
        values = {"samples": samples, "parts": parts, "fewer_parts": few.parts, "columns": columns}
        values |= {"EACH": _MERGED_AT_ONCE, "THREADS": _MERGING_THREADS, "COLUMN_SUMS": mode}
        operands = tuple(each.views.get(kind) for each in (many, few) for kind in _KINDS)
        grid = ceil_div(few.parts * ceil_div(columns, 4), _MERGING_THREADS), samples, 1
        call = Call(first.call.name, shaders.load("norm/merge_parts"), operands, tuple(values.items()), grid, 0)
        return make_node(first.sources[0], call, range(len(self.states))), few


def _parts_fit(offer: dict, rows: int, columns: int) -> bool:
    """Whether each of the host's parts lies within one sample."""
    return "part_rows" in offer and rows % offer["part_rows"] == 0 and offer["result"].sizes[-1] == columns


def _taps(first: Node, host: Node, port: Port) -> list[Expression] | None:
    """The first pass's inputs as formulas of what the host's port stores, if their columns are the same."""
    own = first.players("column_pass")
    samples, rows, columns = own["value"].sizes
    inputs = [as_kind(own[role].load, "float") for role in ("value", "factor") if role in own]
    if "centre" in own:
        centre = own["centre"].load
        if not isinstance(centre, View) or not (groups := regroup(centre.dims, (samples, columns))):
            return None
        inputs.append(centre._replace(dims=collapse([*groups[0], (rows, 0), *groups[1]])))
    stored = {store.view: as_stored(store.value, store.view.dtype) for store in port.stores}
    pairs = [(view, read) for view in stored for read in loads(inputs) if view.overlaps(read)]
    if not pairs or needs_vec4(port.expressions()) or math.prod(port.sizes) != samples * rows * columns:
        return None
    view, read = pairs[0]
    order = None if view == read else positions_within(view, read)
    if order is None and view != read:
        return None
    places = View(POSITIONS, dtypes.int32, 0, collapse([(samples, columns), (rows, 0), (columns, 1)]))
    moved = reindex([places, *loads(inputs)], order, port.sizes)
    if moved is None or moved[places] != places:
        return None
    others = [view for view in moved.values() if view not in stored]
    if any(view.overlaps(written) for view in others for written in host.writes()):
        return None
    return substitute(inputs, lambda view: stored.get(moved[view], moved[view]))
