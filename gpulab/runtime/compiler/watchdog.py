"""Cuts work so that no submission runs for two seconds, after which a driver's watchdog resets the GPU.

A plan is cut between dispatches. A dispatch that is too long by itself runs in pieces, each a box of its workgroups.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpulab.arithmetic import ceil_div
from gpulab.runtime.compiler.fusion import FLOPS_PER_BYTE
from gpulab.runtime.compiler.sizes import Grid
from gpulab.runtime.vulkan.adapters import DeviceInfo

_FLOPS_PER_CORE = 1e10  # a laptop's core does these in half a second, at a tenth of its peak
# Each piece ends with idle cores. So a discrete GPU, whose cores are faster, gets longer ones.
_DISCRETE_BUDGETS = 4
_MOST_STEPS = 4096  # of one submission, which bounds the descriptor sets that are in flight


class Piece(NamedTuple):
    base: Grid  # its first workgroup
    grid: Grid


def cost(flops: int, moved_bytes: int) -> int:
    return flops + FLOPS_PER_BYTE * moved_bytes


def submissions(costs: Sequence[int], info: DeviceInfo) -> Iterator[tuple[int, int]]:
    """Where each run of dispatches starts and ends. One that will be cut into pieces is a run of its own."""
    first, total = 0, 0
    for i, own in enumerate(costs):
        if i > first and (total + own > _FLOPS_PER_CORE * info.cores or i - first == _MOST_STEPS):
            yield first, i
            first, total = i, 0
        total += own
    if costs:
        yield first, len(costs)


def pieces(grid: Grid, own_cost: int, info: DeviceInfo) -> list[Piece]:
    """Boxes that cover the grid in order. Fewer workgroups than cores would end no sooner, so it cuts no finer.

    That also keeps together the workgroups along x, if they are few enough to wait for each other.
    """
    budget = _FLOPS_PER_CORE * info.cores * (_DISCRETE_BUDGETS if info.kind == "discrete" else 1)
    if own_cost <= budget:
        return [Piece((0, 0, 0), grid)]
    room = max(int(math.prod(grid) * budget / own_cost), info.cores)
    spans = []
    for size in grid:
        step = ceil_div(size, ceil_div(size, max(room, 1)))  # pieces of equal length, as far as can be
        spans.append([(start, min(step, size - start)) for start in range(0, size, step)])
        room //= size
    boxes = itertools.product(*reversed(spans))
    return [Piece((x, y, z), (columns, rows, layers)) for (z, layers), (y, rows), (x, columns) in boxes]
