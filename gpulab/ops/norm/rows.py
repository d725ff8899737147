"""Launches the shaders in which TEAM threads work on each row."""

from __future__ import annotations

import functools
from typing import Any

from gpulab.arithmetic import ceil_div, power_of_two_above
from gpulab.ops.shapes import reshaped
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.variants import ByRows, Load, Stage
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tensors.launch import fits_binding, launch, team_launch
from gpulab.tensors.tensor import Tensor, narrowed

_MOST_CACHED = 8  # vec4s of one operand in a thread's registers
_FLOPS_EACH = 6
_MICROSECONDS_AN_ELEMENT, _MICROSECONDS_A_ROW = 2e-4, 1.3  # of a core's time, and of waiting


def row_defines(rows: int, size: int) -> dict[str, int]:
    _, defines = team_launch(rows, size)
    vectors = ceil_div(size, 4 * defines["TEAM"])
    return defines | {"CACHED": vectors if vectors <= _MOST_CACHED else 0}


def row_groups(rows: int, defines: dict[str, int], rows_per_team: int) -> int:
    return ceil_div(rows, rows_per_team * defines["THREADS"] // defines["TEAM"])


def launch_rows(shader: str, name: str, rows: int, size: int, by_row: dict[str, Tensor | None], **others: Any) -> None:
    """`by_row` are the operands whose first index is the row, with contiguous outputs. If a binding cannot hold
    them, the rows are done in parts. TEAM threads take one row, or `ROWS_PER_TEAM` of them."""
    if rows > 1 and not fits_binding(*by_row.values()):
        tables = {key: reshaped(x, (rows, x.numel() // rows)) for key, x in by_row.items() if x is not None}
        for first, count in ((0, rows // 2), (rows // 2, rows - rows // 2)):
            launch_rows(
                shader, name, count, size, {k: narrowed(x, 0, first, count) for k, x in tables.items()}, **others
            )
    elif rows * size:
        defines = row_defines(rows, size)
        groups = row_groups(rows, defines, others.get("ROWS_PER_TEAM", 1))
        if "partials" not in others:
            others["BY_ROWS"] = _by_rows(rows, size, tuple(by_row), groups, runtime.current().info)
        launch(shader, name, (groups,), _FLOPS_EACH * rows * size, rows=rows, size=size, **by_row, **defines, **others)


@functools.lru_cache(maxsize=4096)
def _by_rows(rows: int, size: int, operands: tuple[str, ...], groups: int, info: DeviceInfo) -> ByRows:
    """In a chain a team is as small as the registers allow, so that a block's rows are all under way at once."""

    def stage(block: int, threads: int) -> Stage | None:
        team = max(threads // block, power_of_two_above(ceil_div(size, 4 * _MOST_CACHED)))
        if team > threads:
            return None
        values = {"THREADS": threads, "TEAM": team, "CACHED": ceil_div(size, 4 * team)}
        each, grid = block * team // threads, (ceil_div(rows * team, threads), 1, 1)
        lanes = min(team, info.subgroup_size) if "subgroups" in info.features else 1
        busy, latency = block * size * _MICROSECONDS_AN_ELEMENT, each * _MICROSECONDS_A_ROW
        return Stage(grid, each, tuple(values.items()), busy, latency, own_bytes=16 * threads // lanes)

    alone = Load(groups, 3.0, 0, rows * size * _MICROSECONDS_AN_ELEMENT / groups, _MICROSECONDS_A_ROW)
    return ByRows(rows, frozenset(operands), alone, stage)
