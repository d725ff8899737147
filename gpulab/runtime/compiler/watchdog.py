"""Cuts work so that no submission runs for two seconds, after which a driver's watchdog resets the GPU.

A plan is cut between dispatches. A dispatch that is too long by itself runs in pieces, each a run of its workgroups.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from gpulab.arithmetic import ceil_div
from gpulab.runtime.compiler.fusion import FLOPS_PER_BYTE
from gpulab.runtime.compiler.sizes import Grid
from gpulab.runtime.vulkan.adapters import DeviceInfo

_FLOPS_PER_CORE = 1e10  # a laptop's core does these in half a second, at a tenth of its peak
# Each piece ends with idle cores. So a discrete GPU, whose cores are faster, gets longer ones.
_DISCRETE_BUDGETS = 4
_MOST_STEPS = 4096  # of one submission, which bounds the descriptor sets that are in flight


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


def longest_dispatch(info: DeviceInfo) -> float:
    return _FLOPS_PER_CORE * info.cores * (_DISCRETE_BUDGETS if info.kind == "discrete" else 1)


def pieces(grid: Grid, own_cost: int, info: DeviceInfo) -> list[range]:
    """Runs of workgroups that cover the grid. Fewer than there are cores would end no sooner, so it cuts no finer.

    A row along x stays whole if it can, since its workgroups may wait for each other.
    """
    budget, total = longest_dispatch(info), math.prod(grid)
    if own_cost <= budget:
        return [range(total)]
    room = max(int(total * budget / own_cost), info.cores)
    unit = grid[0] if grid[0] <= room else 1
    length = unit * ceil_div(total // unit, ceil_div(total // unit, room // unit))  # all alike, as far as can be
    return [range(first, min(first + length, total)) for first in range(0, total, length)]
