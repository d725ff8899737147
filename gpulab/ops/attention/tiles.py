"""How flash attention is cut into tiles. See `shaders_glsl/attention/tiles.glsl`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gpulab.errors import LimitError
from gpulab.runtime.vulkan import DeviceInfo


class Tile(NamedTuple):
    """A workgroup owns `rows` tokens, and streams the others in tiles of `visits * slices * columns`.

    `each` of the rows belong to one subgroup on matrix units, and otherwise to one team of `team` threads.
    """

    rows: int
    columns: int
    each: int
    team: int = 0
    visits: int = 1
    stages: int = 2
    slices: int = 1  # sets of threads that own the same rows, and visit different columns
    parts: int = 1  # in which the rows of the forward pass's result leave


class Problem(NamedTuple):
    heads: int  # of the whole batch
    queries: int
    keys: int
    dim: int  # the larger of the keys' and the values'
    matrix_side: int  # or 0 for float32 arithmetic


class Plan(NamedTuple):
    """RoPE and the deltas may be folded into loading: that repeats their work, but saves their dispatches."""

    forward: Tile
    backward: Tile
    width: int
    fold_rope: bool
    fold_deltas: bool


# Tiles for the forward and the backward pass. The first that the device can run is taken: one that suits the problem's
# regime, or else a general one.
_WIDE = (Tile(32, 32, 16), Tile(16, 16, 16))
MATRIX = {
    "long": ([Tile(128, 64, 16), Tile(128, 32, 16, parts=2)], [Tile(128, 32, 16, visits=2)]),
    "few": ([Tile(64, 32, 16, slices=2)], [Tile(64, 32, 16, visits=2, stages=1, slices=2)]),
    "general": ([Tile(64, 32, 16), *_WIDE], [Tile(64, 32, 16), *_WIDE]),
}
# In registers a tile needs 128 threads or more to hide latency, and then as many rows as shared memory holds.
_SMALL = [Tile(32, 32, 2, 8, slices=2), Tile(32, 16, 2, 8, slices=2), Tile(32, 32, 2, 8)]
_NARROW = (Tile(32, 32, 1, 4), Tile(16, 16, 1, 8), Tile(8, 8, 1, 8), Tile(8, 4, 1, 4), Tile(2, 4, 1, 4))
_FORWARD = [Tile(64, 32, 2, 8), Tile(64, 16, 4, 8), Tile(48, 16, 3, 8), Tile(32, 16, 2, 8), *_NARROW]
_BACKWARD = [Tile(64, 32, 2, 8), Tile(48, 16, 3, 8), Tile(32, 16, 2, 8), Tile(32, 8, 2, 8), *_NARROW]
REGISTERS = {
    "long": ([Tile(128, 32, 4, 8)], []),
    "few": (_SMALL, _SMALL),
    "general": (_FORWARD, _BACKWARD),
}
# On a CPU a lane keeps a row to itself, so that all lanes read the same streamed value.
SOFTWARE = (Tile(32, 8, 1, 1, 2, 1), Tile(16, 8, 1, 1, 1, 1), Tile(8, 4, 1, 4, 1, 1), Tile(2, 4, 1, 4, 1, 1))
SOFTWARE_MATRIX = (Tile(16, 8, 8, 0, 2, 1), Tile(8, 8, 8, 0, 1, 1))

_FOLDED_SCORES = 1 << 15  # for each core

_forced: list[Plan] = []


@contextmanager
def forced(plan: Plan) -> Iterator[None]:
    """Runs all attention inside with this plan, to test or to time it."""
    _forced.append(plan)
    try:
        yield
    finally:
        _forced.pop()


def threads(tile: Tile, info: DeviceInfo) -> int:
    if not tile.team:
        return tile.slices * tile.rows // tile.each * info.subgroup_size
    return tile.slices * max(tile.rows // tile.each * tile.team, info.subgroup_size)


def shared_bytes(tile: Tile, width: int, backward: bool, info: DeviceInfo) -> int:
    line = width * (4 if tile.team else 2) + 16
    streamed = tile.stages * tile.visits * tile.slices * tile.columns
    own, stream = (1 + backward) * tile.rows * line, 2 * streamed * line
    rows = tile.slices * tile.rows
    notes, results = 12 * max(tile.rows, streamed) if backward else 8 * rows, rows // tile.parts * (4 * width + 16)
    if not tile.team:
        return max(own, stream, results) + notes
    return max(own + stream, results) + notes + rows * (4 * tile.columns + 16) + 8 * threads(tile, info)


def usable(tiles: Sequence[Tile], width: int, backward: bool, info: DeviceInfo) -> list[Tile]:
    """Those of the tiles that the device can run, with one stage where two do not fit."""
    found = []
    for tile in tiles:
        if shared_bytes(tile, width, backward, info) > info.shared_bytes:
            tile = tile._replace(stages=1)
        fits = shared_bytes(tile, width, backward, info) <= info.shared_bytes and threads(tile, info) <= info.threads
        if fits and width % max(4 * tile.team, 1) == 0:
            found.append(tile)
    return found


def padded_width(problem: Problem, info: DeviceInfo) -> int:
    step = problem.matrix_side or (8 if info.is_software and problem.dim <= 64 else 16 if problem.dim <= 16 else 32)
    return -(-problem.dim // step) * step


def choose(problem: Problem, info: DeviceInfo) -> Plan | None:
    """The plan that should be fastest, or None if no tile suits the device's matrix units."""
    return _forced[-1] if _forced else _choose(problem, info)


@functools.lru_cache(maxsize=1024)
def _choose(problem: Problem, info: DeviceInfo) -> Plan | None:
    width, side = padded_width(problem, info), problem.matrix_side
    chosen = []
    for backward in (False, True):
        tiles: Sequence[Tile] = SOFTWARE_MATRIX if side else SOFTWARE
        if not info.is_software:
            table = MATRIX if side else REGISTERS
            tiles = table[_regime(problem, info)][backward] + table["general"][backward]
        options = usable(tiles, width, backward, info)
        options = [tile for tile in options if not side or tile.each % side == tile.columns % side == 0]
        if not options and side:
            return None
        if not options:
            raise LimitError(f"attention: heads of {problem.dim} do not fit the shared memory of {info.name}")
        chosen.append(options[0])
    fold = problem.heads * problem.queries * problem.keys <= _FOLDED_SCORES * info.cores and not info.is_software
    return Plan(chosen[0], chosen[1], width, fold, fold)


def _regime(problem: Problem, info: DeviceInfo) -> str:
    """Few rows leave cores idle unless the tiles are small. Long walks pay for tiles that fill a core's registers."""
    blocks = problem.heads * -(-problem.queries // 64)
    if blocks < 1.5 * info.cores:
        return "few"
    return "long" if min(problem.queries, problem.keys) >= 768 and blocks >= 4 * info.cores else "general"
