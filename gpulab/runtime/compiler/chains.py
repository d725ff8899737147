"""Joins a run of dispatches into one, where each needs only the same rows of what those before it have made.

A workgroup then takes its block of rows through all the stages, with its own barriers between them, and waits for no
other. This covers the layers of a narrow MLP, a norm with the MLP after it, and attention written out as matmul,
softmax and matmul; each forward and backward. A dispatch takes part by offering `ByRows`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gpulab.arithmetic import ceil_div
from gpulab.runtime.compiler import watchdog
from gpulab.runtime.compiler.dispatch import Node
from gpulab.runtime.compiler.hazards import Hazards
from gpulab.runtime.compiler.variants import ByRows, Load, Stage, microseconds
from gpulab.runtime.compiler.views import View, extent, regroup
from gpulab.runtime.vulkan.adapters import DeviceInfo

_SHAPES = (8, 256), (16, 256), (32, 256), (64, 256)  # the rows and the threads of a workgroup
_MOST_STAGES = 12
_BARRIER_MICROSECONDS, _MICROSECONDS_A_STAGE = 2.6, 1.0  # the second is mostly fetching its code


class _Choice(NamedTuple):
    saved: float  # microseconds
    blocks: int
    stages: list[Stage]


def join_chains(nodes: list[Node], info: DeviceInfo) -> list[Node]:
    """The nodes, in an order in which they can run, with a chain for each run that is faster as one."""
    if info.is_software or info.has_few_registers:
        return nodes
    waits_for = _dependencies(nodes)
    chains = [chain for run in _runs(nodes, waits_for) for chain in _best_chains(run, waits_for, info)]
    chained = {node for chain in chains for node, _ in chain.stages}
    return sorted([*(node for node in nodes if node not in chained), *chains], key=lambda node: node.level)


def _dependencies(nodes: list[Node]) -> dict[Node, set[Node]]:
    hazards, found = Hazards(), {}
    for position, node in enumerate(nodes):
        found[node] = {access.node for access in hazards.before(node.reads(), node.writes())}
        for port in node.ports:
            hazards.add(node, port, position, port.reads(), port.stores)
    return found


def _offer(node: Node) -> ByRows:
    assert node.call.by_rows is not None
    return node.call.by_rows


def _runs(nodes: list[Node], waits_for: dict[Node, set[Node]]) -> list[list[Node]]:
    """In each, a node has the same number of rows as the one before it, and waits for that one."""
    by_last: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.call.by_rows is None or any(port.taps for port in node.ports):
            continue
        lasts = [last for last in waits_for[node] if last in by_last and _offer(last).rows == _offer(node).rows]
        run = by_last.pop(max(lasts, key=lambda last: (last.level, last.sources[0]))) if lasts else []
        run.append(node)
        by_last[node] = run
    return [run for run in by_last.values() if len(run) > 1]


def _best_chains(run: list[Node], waits_for: dict[Node, set[Node]], info: DeviceInfo) -> list[Node]:
    """Cuts the run where that saves the most time. `best` has the answer for each of its tails."""
    best: dict[int, tuple[float, list[tuple[list[Node], _Choice]]]] = {len(run): (0, [])}
    for start in reversed(range(len(run))):
        best[start] = best[start + 1]
        for end in range(start + 2, min(start + _MOST_STAGES, len(run)) + 1):
            nodes = run[start:end]
            if not _can_end(nodes, waits_for, info):
                break
            for choice in _choices(nodes, info):
                if (saved := choice.saved + best[end][0]) > best[start][0]:
                    best[start] = saved, [(nodes, choice), *best[end][1]]
    return [_chain(nodes, choice) for nodes, choice in best[0][1]]


def _can_end(nodes: list[Node], waits_for: dict[Node, set[Node]], info: DeviceInfo) -> bool:
    """Whether the last node can join the others, which are a chain already."""
    *earlier, last = nodes
    start = earlier[0].level
    # A chain comes after all else of its first level, but in no fixed order among the chains that start there.
    if any(other.level + bool(other.call.by_rows) > start for other in waits_for[last].difference(earlier)):
        return False
    views = [view for node in nodes for view in {*node.reads(), *node.writes()}]
    cost = watchdog.cost(
        sum(node.call.flops for node in nodes), sum(view.count * view.dtype.itemsize for view in views)
    )
    is_small = len(views) <= info.bindings and cost <= watchdog.longest_dispatch(info)
    return is_small and all(_keep_to_rows(node, last) for node in earlier)


def _accesses(node: Node) -> Iterator[tuple[View, bool, bool]]:
    """Each view, whether it is written, and whether a block's workgroup touches only that block's rows of it."""
    for port in node.ports:
        by_rows = port.slot.name in _offer(node).operands
        yield from ((view, False, by_rows) for view in port.reads())
        yield from ((store.view, True, by_rows) for store in port.stores)


def _keep_to_rows(first: Node, second: Node) -> bool:
    pairs = itertools.product(_accesses(first), _accesses(second))
    return all(
        by_rows and other_by_rows and _share_rows(view, other, _offer(first).rows)
        for (view, writes, by_rows), (other, other_writes, other_by_rows) in pairs
        if (writes or other_writes) and view.overlaps(other)
    )


def _share_rows(view: View, other: View, rows: int) -> bool:
    """Whether any element that both have lies in the same row of each."""
    if view == other:
        return True
    split = [regroup(each.dims, (rows, each.count // rows)) for each in (view, other)]
    if split[0] is None or split[1] is None or split[0][0] != split[1][0] or view.dtype is not other.dtype:
        return False
    ends = view.offset + extent(split[0][1]), other.offset + extent(split[1][1])
    return len(split[0][0]) == 1 and max(ends) - min(view.offset, other.offset) <= split[0][0][0][1]


def _choices(nodes: list[Node], info: DeviceInfo) -> Iterator[_Choice]:
    apart = sum(microseconds([_offer(node).alone], info.cores) for node in nodes)
    kinds = {dict(node.call.values).get("COOPERATIVE_MATRIX") for node in nodes} - {
        None
    }  # their `tiles` differ in type
    for rows, threads in _SHAPES if len(kinds) < 2 else ():
        stages = [stage for node in nodes if (stage := _offer(node).stage(rows, threads))]
        blocks = ceil_div(_offer(nodes[0]).rows, rows)
        if len(stages) < len(nodes) or blocks > info.groups[0] or threads > info.threads:
            continue
        if max(stage.tile_bytes for stage in stages) + sum(stage.own_bytes for stage in stages) > info.shared_bytes:
            continue
        start = _BARRIER_MICROSECONDS + _MICROSECONDS_A_STAGE * len(stages)
        load = Load(blocks, start, 0, sum(stage.busy for stage in stages), sum(stage.latency for stage in stages))
        yield _Choice(apart - microseconds([load], info.cores), blocks, stages)


def _chain(nodes: list[Node], choice: _Choice) -> Node:
    for node, stage in zip(nodes, choice.stages, strict=True):
        node.change(**dict(stage.values))
    named_for = max(nodes, key=lambda node: node.call.flops)
    call = named_for.call._replace(grid=(choice.blocks, 1, 1), variants=None, by_rows=None)
    sources = list(dict.fromkeys(source for node in (named_for, *nodes) for source in node.sources))
    ports = [port for node in nodes for port in node.ports]
    return Node(call, ports, sources, nodes[0].level, list(zip(nodes, choice.stages, strict=True)))
