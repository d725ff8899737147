"""The tiles of a GEMM, and the launch of any shader that is built on `matmul/gemm.glsl`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, round_up
from gpulab.dtypes import DType
from gpulab.ops.columns import column_sums_offer
from gpulab.ops.matmul.precision import matrix_form
from gpulab.ops.reductions import reduce
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.variants import ByRows, Load, Variant, Variants, microseconds
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tensors.launch import launch
from gpulab.tensors.tensor import Tensor, allocate
from gpulab.tuning import chooser, model
from gpulab.tuning.chooser import Needs, Tunable
from gpulab.tuning.model import Costs
from gpulab.tuning.tile import Tile

_PARTIAL_SUMS = 1 << 15  # for each core: the most memory that split-K may take, and twice that for a convolution
_MOST_K_IN_SOFTWARE = 4096  # of one split: old lavapipe ends a thread's loops after 65,535 turns
MOST_K_IN_PARTS = 8192  # of one split: tensor cores truncate their sums, so the error grows with it
_WORTH_COMPILING = 1 << 22  # multiplications, below which a CPU takes the tile with the least code

CONVOLUTION = "conv/channels_last"

_ROLLED = (("ROLLED", True),)  # less code, for a dispatch that is over soon
_PIPELINED = (("PIPELINED", True),)  # see matmul/pipelined.glsl
_IN_PARTS = (("IN_PARTS", True),)  # see include/packs.glsl

THREAD_TILES = [
    Tile(128, 192, 32, thread=(8, 12)),
    Tile(160, 128, 32, thread=(20, 4)),
    Tile(128, 128, 32, thread=(8, 8)),
    Tile(128, 64, 32, thread=(8, 8), slices=2),
    Tile(64, 64, 32, thread=(8, 8), slices=2),
    Tile(64, 64, 16, thread=(8, 4), stages=2),
    Tile(128, 32, 32, thread=(8, 4), options=_ROLLED),
    Tile(64, 64, 32, thread=(8, 8), slices=4, stages=2, options=_ROLLED),
    Tile(64, 64, 32, thread=(4, 4), stages=2, options=_ROLLED),
    Tile(64, 32, 64, thread=(8, 4), slices=8, options=_ROLLED),
    Tile(64, 32, 32, thread=(8, 4), slices=4, stages=2, options=_ROLLED),
    Tile(32, 32, 64, thread=(4, 4), slices=4, stages=2, options=_ROLLED),
    Tile(32, 32, 32, thread=(4, 4), slices=2, stages=2, options=_ROLLED),
    Tile(32, 16, 128, thread=(4, 4), slices=16, options=_ROLLED),
    Tile(16, 16, 128, thread=(4, 4), slices=16, stages=2, options=_ROLLED),
    Tile(16, 16, 16, thread=(4, 4), slices=4, stages=2, options=_ROLLED),
]
SUBGROUP_TILES = [
    Tile(128, 192, 64, subgroup=(64, 48), options=_PIPELINED),
    Tile(128, 128, 32, subgroup=(64, 64), options=_PIPELINED),
    Tile(64, 128, 64, subgroup=(32, 64), options=_PIPELINED),
    Tile(128, 96, 64, subgroup=(32, 48), options=_ROLLED),
    Tile(128, 64, 64, subgroup=(32, 32), options=_ROLLED),
    Tile(64, 128, 64, subgroup=(32, 32), options=_ROLLED),
    Tile(64, 64, 128, subgroup=(32, 16), options=_ROLLED),
    Tile(32, 64, 128, subgroup=(16, 16), options=_ROLLED),
    Tile(32, 32, 128, subgroup=(16, 16), stages=2, options=_ROLLED),
    Tile(32, 32, 64, subgroup=(16, 16), stages=2, options=_ROLLED),
    Tile(32, 32, 32, subgroup=(16, 16), stages=2, options=_ROLLED),
]
# Convolutions have few filters and many pixels.
NARROW_TILES = [
    Tile(128, 128, 64, subgroup=(64, 32), options=_PIPELINED),
    Tile(256, 64, 64, subgroup=(64, 32), options=_PIPELINED),
    Tile(128, 64, 32, subgroup=(64, 32), options=_PIPELINED),
    Tile(192, 64, 32, subgroup=(64, 64), options=_PIPELINED),
    Tile(128, 64, 32, subgroup=(32, 32)),
    Tile(64, 64, 64, subgroup=(32, 32)),
    Tile(128, 32, 32, subgroup=(32, 32)),
    Tile(128, 16, 32, subgroup=(32, 16)),
    Tile(64, 192, 32, subgroup=(64, 32), options=_PIPELINED),
    Tile(32, 144, 64, subgroup=(32, 16), options=_ROLLED),
    Tile(16, 144, 64, subgroup=(16, 16), options=_ROLLED),
]
TILES_IN_PARTS = [
    Tile(128, 128, 32, subgroup=(64, 32), options=_IN_PARTS + _PIPELINED),
    Tile(128, 64, 16, subgroup=(64, 32), options=_IN_PARTS + _PIPELINED),
    Tile(64, 192, 32, subgroup=(64, 32), options=_IN_PARTS + _PIPELINED),
    Tile(64, 64, 64, subgroup=(32, 16), options=_IN_PARTS + _ROLLED),
    Tile(64, 64, 32, subgroup=(32, 32), options=_IN_PARTS),
    Tile(64, 32, 32, subgroup=(16, 32), options=_IN_PARTS),
    Tile(64, 16, 16, subgroup=(32, 16), options=_IN_PARTS),
    Tile(128, 16, 32, subgroup=(32, 16), options=_IN_PARTS + _ROLLED),
    Tile(32, 32, 64, subgroup=(16, 16), options=_IN_PARTS + _ROLLED),
    Tile(32, 144, 32, subgroup=(32, 16), options=_IN_PARTS + _ROLLED),
    Tile(16, 144, 32, subgroup=(16, 16), options=_IN_PARTS + _ROLLED),
]
# A CPU wants few barriers, many sums for each value read, and little code to compile. These costs are set by hand.
SOFTWARE_TILES = {
    Tile(64, 64, 8, thread=(8, 8)): Costs(0, 4, 3, 0),
    Tile(32, 32, 8, thread=(4, 4)): Costs(0, 1, 1.2, 0),
    Tile(16, 16, 16, subgroup=(8, 8)): Costs(0, 1, 1, 0),
    Tile(16, 16, 16, subgroup=(8, 8), options=_IN_PARTS): Costs(0, 1, 3, 0),
}


class Gemm(NamedTuple):
    """A batch of C[m, n] = A[m, k] B[k, n]. `half` is the operands' type if cooperative matrices take it.

    With `in_parts` they are float32, and may be split into two parts of that type.
    An operand is K-major if its neighbours along K lie together in memory.
    """

    shader: str
    batches: int
    m: int
    n: int
    k: int
    half: DType | None
    a_k_major: bool
    b_k_major: bool
    can_split: bool = True
    in_parts: bool = False
    row_sums: bool = False

    def __str__(self) -> str:
        layout = "".join("K" if k_major else side for k_major, side in ((self.a_k_major, "M"), (self.b_k_major, "N")))
        sizes = f"{self.batches} of " * (self.batches > 1) + f"{self.m}x{self.n}x{self.k}"
        dtype = self.half.name if self.half and not self.in_parts else "float32"
        return f"{self.shader} {sizes} {dtype}, {'/'.join(layout)}-major"

    @property
    def is_aligned(self) -> bool:
        """Whether the lines of contiguous operands are whole vec4s."""
        return not ((self.k if self.a_k_major else self.m) % 4 or (self.k if self.b_k_major else self.n) % 4)

    def takes(self, tile: Tile) -> bool:
        """Whether the tile's arithmetic is for such operands."""
        if tile.subgroup is None:
            return self.half is None or self.in_parts
        return self.half is not None and self.in_parts == tile.option("IN_PARTS")

    def columns(self, tile: Tile) -> int:
        """Of B, with the ones that give a thread tile its `row_sums`."""
        return round_up(self.n, 4) + 1 if self.row_sums and tile.thread else self.n

    def grid(self, tile: Tile) -> tuple[int, int, int]:
        return ceil_div(self.m, tile.m) * ceil_div(self.columns(tile), tile.n), tile.split_k, self.batches

    def k_tiles(self, tile: Tile) -> int:
        """The turns of one workgroup's main loop."""
        return ceil_div(self.k, tile.split_k * tile.k)


class _GemmTiles(Tunable[Gemm, Tile]):
    can_narrow = True

    def candidates(self, gemm: Gemm, info: DeviceInfo) -> Iterator[Tile]:
        results = gemm.batches * gemm.m * gemm.n
        is_convolution = gemm.shader == CONVOLUTION
        narrow = NARROW_TILES * is_convolution
        for tile in SOFTWARE_TILES if info.is_software else THREAD_TILES + SUBGROUP_TILES + narrow + TILES_IN_PARTS:
            if not gemm.takes(tile):
                continue
            counts = [ceil_div(gemm.k, MOST_K_IN_PARTS) if gemm.can_split and tile.option("IN_PARTS") else 1]
            if gemm.can_split and info.is_software:
                counts = [ceil_div(gemm.k, _MOST_K_IN_SOFTWARE)]
            elif gemm.can_split:  # as many as fill the device up to four times
                most = min(gemm.k // max(64, tile.k), info.cores * _PARTIAL_SUMS * (1 + is_convolution) // results)
                filling = (waves * info.cores // math.prod(gemm.grid(tile)) for waves in (1, 2, 3, 4))
                counts += [count for count in filling if counts[0] < count <= most]
            yield from (tile._replace(split_k=count) for count in counts)

    def needs(self, tile: Tile, gemm: Gemm, info: DeviceInfo) -> Needs:
        """Shared memory is the most that the shader declares, whichever way its operands lie."""
        threads = tile.threads(info)
        accumulators, parts = tile.m * tile.n * tile.slices // threads, 1 + tile.option("IN_PARTS")
        if tile.subgroup is None:
            shared_bytes = max(tile.stages * (tile.k + 4) * (tile.m + tile.n) * 4, threads * 64 * (tile.slices > 1))
        else:
            stage = parts * sum(max(size * (tile.k + 8), tile.k * (size + 8)) * 2 for size in (tile.m, tile.n))
            shared_bytes = max(tile.stages * stage, threads // info.subgroup_size * 16 * (tile.subgroup[1] + 8) * 4)
        prefetched = parts * (tile.m + tile.n) * tile.k // (threads * (2 if tile.subgroup else 1))
        if info.has_few_registers:  # there the fragments count too, and the addresses of a subgroup's loads
            prefetched += 8 + (prefetched if tile.subgroup else 0)
        if gemm.row_sums and tile.subgroup:
            accumulators += ceil_div(tile.m * info.subgroup_size, 16 * threads) * 256 // info.subgroup_size
        return Needs(threads, shared_bytes, accumulators + prefetched)

    def estimate(self, tile: Tile, gemm: Gemm, info: DeviceInfo) -> float:
        if info.is_software and self.flops(gemm) < 2 * _WORTH_COMPILING:
            return tile.m * tile.n
        partial_sums = tile.split_k * gemm.batches * gemm.m * gemm.n
        adding = model.split_k_microseconds(partial_sums, info.cores) if tile.split_k > 1 else 0
        return microseconds([load_of(gemm, tile)], info.cores) + adding

    def flops(self, gemm: Gemm) -> int:
        return 2 * gemm.batches * gemm.m * gemm.n * gemm.k


GEMM = _GemmTiles("gemm", "matmul/tiled")


def load_of(gemm: Gemm, tile: Tile) -> Load:
    costs = SOFTWARE_TILES.get(tile._replace(split_k=1)) or model.costs_of(gemm.shader, tile)
    return costs.load(math.prod(gemm.grid(tile)), gemm.k_tiles(tile))


def tile_defines(gemm: Gemm, tile: Tile, k_per_split: int, info: DeviceInfo) -> dict[str, Any]:
    is_whole = not (gemm.m % tile.m or gemm.columns(tile) % tile.n or gemm.k % tile.k)
    return {
        "ROLLED": False,
        "PIPELINED": False,
        "IN_PARTS": False,
        "COOPERATIVE_MATRIX": tile.subgroup is not None,
        **tile.defines(info),
        "WHOLE_TILES": is_whole and not info.is_software,
        "SINGLE_K_TILE": min(k_per_split, gemm.k) <= tile.k and not info.is_software,
    }


@functools.lru_cache(maxsize=4096)
def _variants(gemm: Gemm, chosen: Tile, k_per_split: int, info: DeviceInfo) -> Variants:
    """The tiles that add in the same order as the chosen one, so that a result never depends on its neighbours."""
    usable = chooser.usable(GEMM, gemm._replace(can_split=False), info)
    others = [tile._replace(split_k=chosen.split_k) for tile in usable if usable[tile].registers <= info.registers]
    alike = [
        tile
        for tile in others
        if (tile.slices, tile.thread is None) == (chosen.slices, chosen.thread is None)
        and (tile.split_k == 1 or k_per_split % tile.k == 0)
        and (gemm.is_aligned or tile.option("ROLLED") or tile.subgroup)  # or single loads, unrolled, are too much code
    ]
    return Variants(
        tuple(
            Variant(
                gemm.grid(tile),
                tuple(tile_defines(gemm, tile, k_per_split, info).items()),
                load_of(gemm, tile),
                tile.m * tile.n / tile.threads(info),
            )
            for tile in dict.fromkeys([chosen, *alike])
        )
    )


def matrix_type(a: Tensor, b: Tensor) -> DType | None:
    """The operands' type, if the device's cooperative matrices multiply it."""
    return matrix_form(None, a.dtype, b.dtype)[0]


def matrix_defines(half: DType, info: DeviceInfo) -> dict[str, Any]:
    """What `include/matrix_types.glsl` takes."""
    sizes = dict(zip(("MMA_M", "MMA_N", "MMA_K"), info.matrix_shape(half.name) or (), strict=True))
    return sizes | {"HALF": half.name, "IS_BFLOAT16": half is dtypes.bfloat16}


def launch_gemm(
    name: str,
    gemm: Gemm,
    out: Tensor | None,
    row_sums: Tensor | None = None,
    by_rows: Callable[[Gemm, Tile, DeviceInfo], ByRows | None] | None = None,
    **arguments: Any,
) -> None:
    """Runs a shader that includes gemm.glsl and declares `c[split_k][batches][M][N]` and `row_sums`.

    `arguments` are the shader's own. `out` may have any strides. A shader that does something else with the sums has
    no `out`; then K is never split, so they are complete. `by_rows` makes its offer to a chain.
    """
    info, sizes = runtime.current().info, {"batches": gemm.batches, "M": gemm.m, "N": gemm.n, "K": gemm.k}
    flops, gemm = GEMM.flops(gemm), gemm._replace(can_split=out is not None, row_sums=row_sums is not None)
    tile = chooser.choose(GEMM, gemm)
    assert tile is not None  # the smallest tile fits the least device that Vulkan allows
    if out is not None:
        tile = tile._replace(split_k=max(1, min(tile.split_k, info.binding_bytes // 2 // (4 * out.numel()))))
    k_per_split = gemm.k_tiles(tile) * tile.k
    tile = tile._replace(split_k=ceil_div(gemm.k, k_per_split))
    wholes = {key: x for key, x in {"c": out, "row_sums": row_sums}.items() if x is not None}
    results = wholes
    if tile.split_k > 1:
        results = {key: allocate((tile.split_k, *x.shape), dtypes.float32) for key, x in wholes.items()}
    if gemm.half and tile.subgroup:
        arguments |= matrix_defines(gemm.half, info)
    if not info.is_software and chooser.pinned_choice(GEMM, gemm, info) is None:
        arguments["VARIANTS"] = _variants(gemm, tile, k_per_split, info)
        arguments["BY_ROWS"] = by_rows and by_rows(gemm, tile, info)
    arguments |= {"A_K_MAJOR": gemm.a_k_major, "B_K_MAJOR": gemm.b_k_major, "ROW_SUMS": gemm.row_sums}
    is_whole = tile.subgroup is not None and tile.split_k == gemm.batches == 1
    arguments |= column_sums_offer(ceil_div(gemm.m, tile.m) * is_whole, gemm.n, tile.inner[1])
    arguments |= {"split_k": tile.split_k, "k_per_split": k_per_split}
    arguments |= sizes | tile_defines(gemm, tile, k_per_split, info) | results
    launch(gemm.shader, name, gemm.grid(tile), flops, **arguments)
    for key, whole in wholes.items() if tile.split_k > 1 else ():
        reduce("sum", results[key], [0], whole, f"{name}_sum")
