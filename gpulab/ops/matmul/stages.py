"""A matmul as a stage of a chain, where one workgroup makes all the columns of its rows, a tile at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

from gpulab.arithmetic import ceil_div
from gpulab.ops.matmul.gemm import GEMM, Gemm, load_of, tile_defines
from gpulab.runtime.compiler.variants import ByRows, Stage
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tuning.tile import Tile

_OPTIONS = (("ROLLED", True),)
_MOST_REGISTERS = 96
_NARROW_STORES = 16
_SHARED_LEFT = 4096  # bytes, for the other stages


@functools.lru_cache(maxsize=4096)
def by_rows(gemm: Gemm, chosen: Tile, info: DeviceInfo) -> ByRows | None:
    """The offer of a matmul that would otherwise run with the `chosen` tile."""
    if chosen.split_k > 1 or gemm.row_sums or gemm.in_parts or not gemm.a_k_major:
        return None
    stage = functools.cache(functools.partial(_best_stage, gemm, info))
    return ByRows(gemm.batches * gemm.m, frozenset("ac"), load_of(gemm, chosen), stage)


def _best_stage(gemm: Gemm, info: DeviceInfo, rows: int, threads: int) -> Stage | None:
    if gemm.batches > 1 and gemm.m % rows:
        return None
    stages = []
    for tile in (_subgroup_tiles if gemm.half else _thread_tiles)(rows, threads, info):
        needs = GEMM.needs(tile, gemm, info)
        if needs.registers <= _MOST_REGISTERS and needs.shared_bytes + _SHARED_LEFT <= info.shared_bytes:
            stages.append(_stage(gemm, tile, needs.shared_bytes, info))
    return min(stages, key=lambda stage: math.hypot(2 * stage.busy, stage.latency), default=None)


def _subgroup_tiles(rows: int, threads: int, info: DeviceInfo) -> Iterator[Tile]:
    for m, n, k in itertools.product((64, 32, 16), (16, 32, 48, 64), (32, 64, 128)):
        if rows % m == 0 and threads // info.subgroup_size % (rows // m) == 0:
            yield Tile(rows, threads // info.subgroup_size // (rows // m) * n, k, subgroup=(m, n), options=_OPTIONS)


def _thread_tiles(rows: int, threads: int, info: DeviceInfo) -> Iterator[Tile]:
    for m, n, k in itertools.product((8, 4), (16, 32, 64, 128, 256), (16, 32, 64, 128)):
        if rows >= 2 * m and 1 <= (slices := threads // (rows // m * n // 4)) <= k // 4:
            yield Tile(rows, n, k, thread=(m, 4), slices=slices, options=_OPTIONS)


def _stage(gemm: Gemm, tile: Tile, shared_bytes: int, info: DeviceInfo) -> Stage:
    """Its times are microseconds on an H200."""
    each, k_tiles, (m, n) = ceil_div(gemm.n, tile.n), gemm.k_tiles(tile), tile.inner
    products, results = tile.m * tile.n * tile.k, tile.m * tile.n
    # Shared memory bounds the main loop: it is filled once, and read once for every subgroup tile or thread tile.
    filled, read = (tile.m + tile.n) * tile.k, products * (1 / m + 1 / n)
    k_tile = (filled * 1.5e-5 + read * 1.5e-5) if tile.subgroup else (filled * 6e-5 + read * 3.2e-5)
    busy = results * tile.slices * 1e-4 * (1 + _NARROW_STORES / n if tile.subgroup else 1) + k_tiles * k_tile
    latency = 1.0 + results / tile.threads(info) * 0.03 + k_tiles * 0.45
    values = tile_defines(gemm, tile, k_tiles * tile.k, info) | {"k_per_split": k_tiles * tile.k}
    return Stage(gemm.grid(tile), each, tuple(values.items()), each * busy, each * latency, shared_bytes)
