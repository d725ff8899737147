"""How a matrix product is cut into tiles, and the launch of any shader built on `matmul/core.glsl`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.errors import LimitError
from gpulab.ops.reductions import reduce
from gpulab.runtime import device as runtime
from gpulab.runtime.variants import Load, Variant, Variants, microseconds
from gpulab.runtime.vulkan import DeviceInfo
from gpulab.tensors.launch import launch
from gpulab.tensors.tensor import Tensor, allocate

_PARTIAL_SUMS = 1 << 15  # for each core: the most memory that splitting the depth may take
_DEEPEST_SPAN = 4096  # on a software device: old lavapipe ends a thread's loops after 65,535 turns


class Tile(NamedTuple):
    """A workgroup's share of the result and of the depth, and the share of one thread or, on matrix units, subgroup."""

    m: int
    n: int
    k: int
    each_m: int
    each_n: int
    slices: int = 1  # sets of threads that share out the depth
    stages: int = 2
    compact: bool = False  # whether its loops stay rolled
    overlapped: bool = False  # whether the matrix units go on working while its one stage is refilled


class Product(NamedTuple):
    """A batch of [rows, depth] by [depth, columns] products. `half` is the operands' type if matrix units take it."""

    batches: int
    rows: int
    columns: int
    depth: int
    half: DType | None


class Costs(NamedTuple):
    """Microseconds on one core. Only their ranking counts.

    They are fitted on an H100 to products alone and side by side. Those of the five largest float32 tiles and of the
    smallest are set or adjusted by hand, from timings of forced tiles.
    """

    start: float  # mostly fetching the code
    group: float  # for each workgroup, to begin and to write its sums
    step: float  # of the core's time, for each step of a workgroup
    latency: float  # of a step, which other workgroups on the core can hide


REGISTER_TILES = {
    Tile(128, 192, 32, 8, 12, 1, 1): Costs(10.00, 2.40, 4.60, 0.57),
    Tile(160, 128, 32, 20, 4, 1, 1): Costs(10.00, 2.00, 4.15, 0.57),
    Tile(128, 128, 32, 8, 8, 1, 1): Costs(11.39, 1.58, 3.10, 0.57),
    Tile(128, 64, 32, 8, 8, 2, 1): Costs(7.98, 1.90, 1.62, 0.26),
    Tile(64, 64, 32, 8, 8, 2, 1): Costs(5.45, 1.69, 0.85, 0.42),
    Tile(64, 64, 16, 8, 4, 1, 2): Costs(6.19, 1.13, 0.46, 0.18),
    Tile(128, 32, 32, 8, 4, 1, 1, compact=True): Costs(6.28, 1.10, 1.14, 0.21),
    Tile(64, 64, 32, 8, 8, 4, 2, compact=True): Costs(5.26, 2.58, 0.86, 0.10),
    Tile(64, 64, 32, 4, 4, 1, 2, compact=True): Costs(4.85, 1.50, 1.13, 0.17),
    Tile(64, 32, 64, 8, 4, 8, 1, compact=True): Costs(4.84, 1.55, 0.90, 0.24),
    Tile(64, 32, 32, 8, 4, 4, 2, compact=True): Costs(4.97, 1.46, 0.43, 0.22),
    Tile(32, 32, 64, 4, 4, 4, 2, compact=True): Costs(5.09, 1.02, 0.51, 0.28),
    Tile(32, 32, 32, 4, 4, 2, 2, compact=True): Costs(5.53, 0.52, 0.24, 0.24),
    Tile(32, 16, 128, 4, 4, 16, 1, compact=True): Costs(4.39, 0.93, 0.78, 0.15),
    Tile(16, 16, 128, 4, 4, 16, 2, compact=True): Costs(4.84, 0.65, 0.50, 0.13),
    Tile(16, 16, 16, 4, 4, 4, 2, compact=True): Costs(5.30, 0.20, 0.06, 0.21),
}
MATRIX_TILES = {
    Tile(128, 192, 64, 64, 48, 1, 1, overlapped=True): Costs(5.01, 4.57, 1.06, 0.10),
    Tile(128, 128, 32, 64, 64, 1, 1, overlapped=True): Costs(5.61, 2.49, 0.38, 0.33),
    Tile(64, 128, 64, 32, 64, 1, 1, overlapped=True): Costs(5.08, 2.18, 0.61, 0.21),
    Tile(128, 96, 64, 32, 48, 1, 1, compact=True): Costs(4.67, 2.31, 0.81, 0.15),
    Tile(128, 64, 64, 32, 32, 1, 1, compact=True): Costs(4.52, 1.54, 0.65, 0.31),
    Tile(64, 128, 64, 32, 32, 1, 1, compact=True): Costs(4.44, 1.59, 0.64, 0.33),
    Tile(64, 64, 128, 32, 16, 1, 1, compact=True): Costs(4.34, 1.28, 0.79, 0.61),
    Tile(32, 64, 128, 16, 16, 1, 1, compact=True): Costs(4.83, 0.47, 0.46, 0.65),
    Tile(32, 32, 128, 16, 16, 1, 2, compact=True): Costs(4.59, 0.80, 0.60, 0.09),
    Tile(32, 32, 64, 16, 16, 1, 2, compact=True): Costs(4.37, 0.59, 0.15, 0.37),
    Tile(32, 32, 32, 16, 16, 1, 2, compact=True): Costs(4.68, 0.19, 0.12, 0.27),
}
# A CPU wants few barriers, many sums for each value read, and little code to compile.
SOFTWARE_TILES = {
    Tile(64, 64, 8, 8, 8, stages=1): Costs(0, 4, 3, 0),
    Tile(32, 32, 8, 4, 4, stages=1): Costs(0, 1, 1.2, 0),
}
SOFTWARE_MATRIX_TILES = {Tile(16, 16, 16, 8, 8, stages=1): Costs(0, 1, 1, 0)}
_WORTH_COMPILING = 1 << 22  # multiplications, below which a CPU takes the tile with the least code

_forced: list[tuple[Tile, int]] = []


@contextmanager
def forced(tile: Tile, splits: int = 1) -> Iterator[None]:
    """Runs every product inside with this tile, to test or to time it."""
    _forced.append((tile, splits))
    runtime.renew_captures()
    try:
        yield
    finally:
        _forced.pop()
        runtime.renew_captures()


def threads(tile: Tile, half: DType | None, info: DeviceInfo) -> int:
    return tile.m // tile.each_m * (tile.n // tile.each_n) * (info.subgroup_size if half else tile.slices)


def shared_bytes(tile: Tile, half: DType | None, info: DeviceInfo) -> int:
    """The most that the shader declares, whichever way its operands lie."""
    count = threads(tile, half, info)
    if half is None:
        return max(tile.stages * (tile.k + 4) * (tile.m + tile.n) * 4, count * 64 * (tile.slices > 1))
    stage = sum(max(size * (tile.k + 8), tile.k * (size + 8)) * 2 for size in (tile.m, tile.n))
    return max(tile.stages * stage, count // info.subgroup_size * 16 * (tile.each_n + 8) * 4)


def usable(tiles: dict[Tile, Costs], half: DType | None, info: DeviceInfo) -> dict[Tile, Costs]:
    """Those of the tiles that the device can run, with one stage where two do not fit."""
    found = {}
    for tile, costs in tiles.items():
        if shared_bytes(tile, half, info) > info.shared_bytes:
            tile = tile._replace(stages=1)
        count = threads(tile, half, info)
        fits = shared_bytes(tile, half, info) <= info.shared_bytes and count <= info.threads
        if fits and count % info.subgroup_size == 0:
            found[tile] = costs
    return found


def _grid(product: Product, tile: Tile, splits: int) -> tuple[int, int, int]:
    return -(-product.rows // tile.m) * -(-product.columns // tile.n), splits, product.batches


def _load(product: Product, tile: Tile, splits: int, costs: Costs) -> Load:
    steps, groups = math.ceil(product.depth / splits / tile.k), math.prod(_grid(product, tile, splits))
    return Load(groups, costs.start, costs.group, steps * costs.step, steps * costs.latency)


def _microseconds(product: Product, tile: Tile, splits: int, costs: Costs, info: DeviceInfo) -> float:
    time = microseconds([_load(product, tile, splits, costs)], info.cores)
    partial_sums = splits * product.batches * product.rows * product.columns
    return time + (splits > 1) * (2.8 + partial_sums / (info.cores * 5e3))


@functools.lru_cache(maxsize=4096)
def choose(product: Product, info: DeviceInfo, whole_depth: bool = False) -> tuple[Tile, int]:
    """The tile and the number of splits of the depth that should be fastest."""
    if info.is_software:
        options = usable(SOFTWARE_MATRIX_TILES if product.half else SOFTWARE_TILES, product.half, info)
        splits = 1 if whole_depth else math.ceil(product.depth / _DEEPEST_SPAN)
        if math.prod(product[:4]) < _WORTH_COMPILING:
            return min(options), splits
        choices = [(tile, splits) for tile in options]
    else:
        options = usable(MATRIX_TILES if product.half else REGISTER_TILES, product.half, info)
        choices = []
        for tile in options:
            groups = math.prod(_grid(product, tile, 1))
            filling = [] if whole_depth else [n * info.cores // groups for n in (1, 2, 3, 4)]
            most = min(product.depth // max(64, tile.k), info.cores * _PARTIAL_SUMS // math.prod(product[:3]))
            choices += [(tile, n) for n in (1, *filling) if n == 1 or 1 < n <= most]
    return min(choices, key=lambda choice: _microseconds(product, choice[0], choice[1], options[choice[0]], info))


def _defines(product: Product, tile: Tile, span: int, info: DeviceInfo) -> dict[str, Any]:
    whole = not (product.rows % tile.m or product.columns % tile.n or product.depth % tile.k)
    return {
        "THREADS": threads(tile, product.half, info), "TILE_M": tile.m, "TILE_N": tile.n, "TILE_K": tile.k,
        "EACH_M": tile.each_m, "EACH_N": tile.each_n, "SLICES": tile.slices, "STAGES": tile.stages,
        "COMPACT": tile.compact, "OVERLAPPED": tile.overlapped, "WHOLE_TILES": whole and not info.is_software,
        "ONE_STEP": min(span, product.depth) <= tile.k and not info.is_software,
    }  # fmt: skip


@functools.lru_cache(maxsize=4096)
def _variants(product: Product, chosen: Tile, splits: int, span: int, info: DeviceInfo) -> Variants:
    """The tiles that add in the same order as the chosen one, so that a result never depends on its neighbours."""
    options = usable(MATRIX_TILES if product.half else REGISTER_TILES, product.half, info)
    alike = [tile for tile in options if tile.slices == chosen.slices and (splits == 1 or span % tile.k == 0)]
    return Variants(
        tuple(
            Variant(
                _grid(product, tile, splits),
                tuple(_defines(product, tile, span, info).items()),
                _load(product, tile, splits, options[tile]),
            )
            for tile in sorted(alike, key=chosen.__ne__)
        )
    )


def matrix_type(a: Tensor, b: Tensor) -> DType | None:
    """The operands' type, if the device's matrix units multiply it."""
    return a.dtype if a.dtype is b.dtype and runtime.current().info.matrix_shape(a.dtype.name) else None


def launch_product(
    shader: str, name: str, product: Product, out: Tensor | None, row_sums: Tensor | None = None, **arguments: Any
) -> None:
    """Runs a shader that includes the core and declares `c[splits][batches][rows][columns]` and `row_sums`.

    `arguments` are the shader's own, with A_ALONG_K and B_ALONG_K. `out` may have any strides. A shader that
    does something else with the sums has no `out`; then the depth is never split, so they are complete.
    """
    info = runtime.current().info
    batches, rows, columns, depth, half = product
    if row_sums is not None:
        product = product._replace(columns=-(-columns // 8) * 8 + 1)  # the column of ones starts a pack
    tile, splits = _forced[-1] if _forced else choose(product, info, out is None)
    if shared_bytes(tile, half, info) > info.shared_bytes:  # a driver may answer this by losing the device
        raise LimitError(f"{name}: {tile} needs more shared memory than {info.name} has")
    splits = 1 if out is None else max(1, min(splits, info.binding_bytes // 2 // (4 * out.numel())))
    span = -(-depth // (splits * tile.k)) * tile.k
    splits = -(-depth // span)
    wholes = {key: x for key, x in {"c": out, "row_sums": row_sums}.items() if x is not None}
    results = wholes
    if splits > 1:
        results = {key: allocate((splits, *x.shape), dtypes.float32) for key, x in wholes.items()}
    if half:
        arguments |= dict(zip(("MMA_M", "MMA_N", "MMA_K"), info.matrix_shape(half.name) or (), strict=True))
        arguments |= {"HALF": half.name, "IS_BFLOAT16": half is dtypes.bfloat16}
    if not (_forced or info.is_software):
        arguments["VARIANTS"] = _variants(product, tile, splits, span, info)
    launch(
        shader, name, _grid(product, tile, splits), 2 * batches * rows * columns * depth,
        batches=batches, rows=rows, columns=columns, depth=depth, splits=splits, span=span,
        MATRIX_UNITS=half is not None, ROW_SUMS=row_sums is not None, **_defines(product, tile, span, info),
        **results, **arguments,
    )  # fmt: skip
    for key, whole in wholes.items() if splits > 1 else ():
        reduce("sum", results[key], [0], whole, f"{name}_sum")
