"""How flash attention is cut into tiles. See `shaders_glsl/attention/flash.glsl`.

A workgroup owns `m` tokens of one side, and the other side streams past it, `n` tokens at a time for each slice.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpulab.arithmetic import ceil_div, round_up
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tuning.chooser import Needs, Tunable
from gpulab.tuning.tile import Tile

_FEWEST_OWNED_CHANNELS = 8  # of one thread


class Problem(NamedTuple):
    heads: int  # of the whole batch
    queries: int
    keys: int
    dim: int  # the larger of the keys' and the values'
    matrix_shape: tuple[int, int, int] | None  # None for float32 arithmetic
    causal: bool
    backward: bool = False
    in_place: bool = False  # whether the softmax works on the matrices' own elements, or through shared memory

    def __str__(self) -> str:
        return f"{self.heads} heads of {self.queries}x{self.keys}x{self.dim}" + ", backward" * self.backward


def _by_subgroups(m: int, n: int, rows: int = 16, slices: int = 1, stages: int = 2, **options: int) -> Tile:
    """Each subgroup owns so many whole rows of the scores."""
    return Tile(m, n, subgroup=(rows, n), slices=slices, stages=stages).having(**options)


def _by_threads(m: int, n: int, thread: tuple[int, int], slices: int = 1, stages: int = 2, **options: int) -> Tile:
    return Tile(m, n, thread=thread, slices=slices, stages=stages).having(**options)


# For each regime, the tiles of the forward and of the backward pass, best first. A stage of shared memory holds
# TILES_PER_STAGE tiles for each slice, and the rows of the forward pass's result leave in PARTS.
_GENERAL = [_by_subgroups(64, 32), _by_subgroups(32, 32), _by_subgroups(16, 16)]
SUBGROUP_TILES = {
    "general": (_GENERAL, _GENERAL),
    "long": ([_by_subgroups(128, 64), _by_subgroups(128, 32, PARTS=2)], [_by_subgroups(128, 32, TILES_PER_STAGE=2)]),
    "few": ([_by_subgroups(64, 32, slices=2)], [_by_subgroups(64, 32, slices=2, stages=1, TILES_PER_STAGE=2)]),
}
# Thread tiles need 128 threads or more to hide latency, and then as many rows as shared memory holds.
_SMALL = [_by_threads(32, 32, (2, 4), slices=2), _by_threads(32, 16, (2, 2), slices=2), _by_threads(32, 32, (2, 4))]
_NARROW = [
    _by_threads(32, 32, (1, 8)),
    _by_threads(16, 16, (1, 2)),
    _by_threads(8, 8, (1, 1)),
    _by_threads(8, 4, (1, 1)),
    _by_threads(2, 4, (1, 1)),
]
_LARGE, _MIDDLE = _by_threads(64, 32, (2, 4)), [_by_threads(48, 16, (3, 2)), _by_threads(32, 16, (2, 2))]
# With OWNED_IN_REGISTERS more than two rows to a thread cost more in occupancy than they save in loads.
_WIDE_FORWARD = [_by_threads(m, 16, (2, n), OWNED_IN_REGISTERS=1) for m, n in ((64, 2), (32, 1))]
_WIDE_BACKWARD = [_by_threads(16, n, (2, 1), OWNED_IN_REGISTERS=1) for n in (8, 16)]
THREAD_TILES = {
    "general": (
        [*_WIDE_FORWARD, _LARGE, _by_threads(64, 16, (4, 2)), *_MIDDLE, *_NARROW],
        [*_WIDE_BACKWARD, _LARGE, *_MIDDLE, _by_threads(32, 8, (2, 1)), *_NARROW],
    ),
    "long": ([_by_threads(128, 32, (4, 4))], []),
    "few": (_SMALL, _SMALL),
}
# On a CPU a lane keeps a row to itself, so that all lanes read the same streamed value.
SOFTWARE_THREAD_TILES = [
    _by_threads(32, 8, (1, 8), stages=1, TILES_PER_STAGE=2),
    _by_threads(16, 8, (1, 8), stages=1),
    _by_threads(8, 4, (1, 1), stages=1),
    _by_threads(2, 4, (1, 1), stages=1),
]
SOFTWARE_SUBGROUP_TILES = [_by_subgroups(16, 8, 8, stages=1, TILES_PER_STAGE=2), _by_subgroups(8, 8, 8, stages=1)]


def threads_per_row(tile: Tile) -> int:
    """The threads that share a row of scores, with thread tiles; 0 on cooperative matrices."""
    return tile.n // tile.thread[1] if tile.thread else 0


def padded_width(problem: Problem, info: DeviceInfo) -> int:
    if problem.matrix_shape:
        return round_up(problem.dim, max(problem.matrix_shape[1:]))
    return round_up(problem.dim, 8 if info.is_software and problem.dim <= 64 else 16 if problem.dim <= 16 else 32)


def streamed_tokens(tile: Tile) -> int:
    """The tokens in one stage of shared memory."""
    return tile.option("TILES_PER_STAGE", 1) * tile.slices * tile.n


def defines(tile: Tile, info: DeviceInfo) -> dict[str, Any]:
    threads = tile.slices * max(tile.threads(info) // tile.slices, info.subgroup_size)  # a slice is whole subgroups
    defaults = {"TILES_PER_STAGE": 1, "PARTS": 1, "OWNED_IN_REGISTERS": 0}
    return defaults | tile.defines(info) | {"THREADS": threads, "TEAM": threads_per_row(tile)}


def _shares_out_channels(tile: Tile, width: int, info: DeviceInfo) -> bool:
    """Whether each thread of a row gets whole vec4s: with OWNED_IN_REGISTERS, enough to pay for its shuffles."""
    team = threads_per_row(tile)
    can_shuffle = "subgroups" in info.features and info.subgroup_size >= team
    pays = can_shuffle and width >= _FEWEST_OWNED_CHANNELS * team
    return width % (4 * team) == 0 and (pays or not tile.option("OWNED_IN_REGISTERS"))


class _AttentionTiles(Tunable[Problem, Tile]):
    def candidates(self, problem: Problem, info: DeviceInfo) -> list[Tile]:
        if problem.matrix_shape and not problem.in_place:
            return list(_shared_score_tiles(problem, problem.matrix_shape, info))
        side, width = problem.matrix_shape and problem.matrix_shape[0], padded_width(problem, info)
        tiles = SOFTWARE_SUBGROUP_TILES if side else SOFTWARE_THREAD_TILES
        if not info.is_software:
            table = SUBGROUP_TILES if side else THREAD_TILES
            tiles = [tile for regime in (_regime(problem, info), *table) for tile in table[regime][problem.backward]]
        if side:
            return [tile for tile in tiles if tile.inner[0] % side == tile.n % side == 0]
        return [tile for tile in tiles if _shares_out_channels(tile, width, info)]

    def needs(self, tile: Tile, problem: Problem, info: DeviceInfo) -> Needs:
        width, threads = padded_width(problem, info), defines(tile, info)["THREADS"]
        line, streamed = width * (4 if tile.thread else 2) + 16, tile.stages * streamed_tokens(tile)
        own, stream, rows = (1 + problem.backward) * tile.m * line, 2 * streamed * line, tile.slices * tile.m
        statistics = 12 * max(tile.m, streamed) if problem.backward else 8 * rows
        results = rows // tile.option("PARTS", 1) * (4 * width + 16)
        shared_bytes = max(own, stream, results) + statistics
        registers = (1 + problem.backward) * rows * (width + tile.n) // threads
        if tile.thread:
            operands = own + stream
            if tile.option("OWNED_IN_REGISTERS"):
                operands = max(own, stream)
                registers += ((1 + problem.backward) * rows + 2 * streamed_tokens(tile)) * width // threads
                registers += tile.thread[0] * threads_per_row(tile)  # the partial sums
            shared_bytes = max(operands, results) + statistics + rows * (4 * tile.n + 16) + 8 * threads
        elif problem.in_place:
            owned = (1 + problem.backward) * rows * width // (2 * threads)
            registers += 0 if info.was_timed else owned
        elif problem.matrix_shape:
            shared_bytes = max(own + stream, results) + statistics + rows * (4 * tile.n + 20)
            spare = -width % (tile.n // tile.inner[1] * problem.matrix_shape[1])  # channels that even out the subgroups
            registers += (1 + problem.backward) * rows * spare // threads
            registers += rows * tile.n // threads  # the fragments that the scores come from
            registers += 0 if info.has_few_registers else tile.n * width // threads  # the prefetched stage
        return Needs(threads, shared_bytes, registers)

    def flops(self, problem: Problem) -> int:
        return (10 if problem.backward else 4) * problem.heads * problem.queries * problem.keys * problem.dim


ATTENTION = _AttentionTiles("attention", "attention/forward", "attention/backward")


def _shared_score_tiles(problem: Problem, shape: tuple[int, int, int], info: DeviceInfo) -> Iterator[Tile]:
    """Subgroups share out rows first. Where that leaves each too much, they also share out columns and channels."""
    heights = (16, 8) if info.is_software else (32, 16, 8) if _regime(problem, info) == "few" else (64, 32, 16, 8)
    rows, stages = shape[0], 1 if info.is_software else 2
    for m, n, split in itertools.product(heights, (16,) if info.is_software else (32, 64, 16), (1, 2, 4, 8)):
        lanes = split * info.subgroup_size // rows  # of one row, and each takes whole packs of its scores
        if m % rows == 0 and n % (split * shape[1]) == 0 and lanes and n % (8 * lanes) == 0:
            yield Tile(m, n, subgroup=(rows, n // split), stages=stages)


def _regime(problem: Problem, info: DeviceInfo) -> str:
    """Few rows leave cores idle unless the tiles are small. Long loops pay for tiles that fill a core's registers."""
    blocks = problem.heads * ceil_div(problem.queries, 64)
    if blocks < 1.5 * info.cores:
        return "few"
    return "long" if min(problem.queries, problem.keys) >= 768 and blocks >= 4 * info.cores else "general"
