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


class Product(NamedTuple):
    """A batch of [rows, depth] by [depth, columns] products. `half` is the operands' type if matrix units take it."""

    batches: int
    rows: int
    columns: int
    depth: int
    half: DType | None
    share: int = 1  # it has one in so many of the cores, because another product runs beside it


class Costs(NamedTuple):
    """Microseconds on one core, fitted to forced tiles over twenty shapes on an H200. Only their ranking counts."""

    start: float  # mostly fetching the code
    group: float  # for each workgroup, to begin and to write its sums
    step: float  # of the core's time, for each step of a workgroup
    latency: float  # of a step, which other workgroups on the core can hide


REGISTER_TILES = {
    Tile(128, 128, 32, 8, 8, 1, 1, False): Costs(16.77, 1.72, 3.07, 0.59),
    Tile(128, 128, 16, 8, 8, 1, 2, False): Costs(10.94, 2.66, 1.53, 0.24),
    Tile(128, 64, 32, 8, 8, 2, 1, False): Costs(9.67, 2.66, 1.63, 0.30),
    Tile(64, 64, 32, 8, 4, 2, 2, True): Costs(4.34, 1.41, 1.16, 0.17),
    Tile(64, 64, 32, 4, 4, 1, 2, True): Costs(4.14, 0.40, 1.27, 0.20),
    Tile(64, 64, 16, 8, 4, 1, 2, False): Costs(7.87, 0.19, 0.46, 0.18),
    Tile(64, 32, 64, 8, 4, 8, 1, True): Costs(3.13, 1.96, 0.97, 0.22),
    Tile(64, 32, 32, 8, 4, 4, 2, True): Costs(3.18, 1.76, 0.49, 0.15),
    Tile(32, 32, 32, 4, 4, 2, 2, True): Costs(3.09, 0.79, 0.27, 0.22),
    Tile(32, 16, 128, 4, 4, 16, 1, True): Costs(2.40, 1.08, 0.75, 0.20),
    Tile(16, 16, 128, 4, 4, 16, 2, True): Costs(2.87, 0.72, 0.47, 0.12),
    Tile(16, 16, 16, 4, 4, 4, 2, True): Costs(2.90, 0.20, 0.05, 0.19),  # `group` raised by hand from 0.08
}
MATRIX_TILES = {
    Tile(128, 192, 64, 64, 48, 1, 1, False): Costs(1.07, 5.83, 1.47, 0.35),
    Tile(128, 128, 64, 32, 64, 1, 1, False): Costs(3.34, 3.25, 0.92, 0.27),
    Tile(64, 128, 64, 32, 32, 1, 1, True): Costs(3.36, 0.88, 0.77, 0.12),
    Tile(64, 96, 128, 16, 48, 1, 1, True): Costs(3.10, 1.78, 1.18, 0.32),
    Tile(64, 64, 128, 32, 16, 1, 1, True): Costs(2.07, 1.74, 0.83, 0.32),
    Tile(32, 64, 128, 16, 16, 1, 1, True): Costs(2.26, 1.28, 0.66, 0.13),
    Tile(32, 32, 128, 16, 16, 1, 2, True): Costs(2.58, 0.88, 0.48, 0.09),
    Tile(32, 32, 64, 16, 16, 1, 2, True): Costs(2.67, 0.46, 0.20, 0.22),
    Tile(32, 32, 32, 16, 16, 1, 2, True): Costs(2.97, 0.27, 0.12, 0.15),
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


def _groups(product: Product, tile: Tile) -> int:
    return product.batches * math.ceil(product.rows / tile.m) * math.ceil(product.columns / tile.n)


def _microseconds(product: Product, tile: Tile, splits: int, costs: Costs, info: DeviceInfo) -> float:
    groups = _groups(product, tile) * splits
    steps, each_core = math.ceil(product.depth / splits / tile.k), math.ceil(groups * product.share / info.cores)
    time = costs.start + each_core * costs.group + steps * math.hypot(each_core * costs.step, costs.latency)
    partial_sums = splits * product.batches * product.rows * product.columns
    return time + (splits > 1) * (2.8 + product.share * partial_sums / (info.cores * 5e3))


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
            groups = _groups(product, tile)
            filling = [] if whole_depth else [n * info.cores // (groups * product.share) for n in (1, 2, 3, 4)]
            most = min(product.depth // max(64, tile.k), info.cores * _PARTIAL_SUMS // math.prod(product[:3]))
            choices += [(tile, n) for n in (1, *filling) if n == 1 or 1 < n <= most]
    return min(choices, key=lambda choice: _microseconds(product, choice[0], choice[1], options[choice[0]], info))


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
    batches, rows, columns, depth, half, _ = product
    covered = columns if row_sums is None else -(-columns // 8) * 8 + 1  # the column of ones starts a pack
    tile, splits = _forced[-1] if _forced else choose(product._replace(columns=covered), info, out is None)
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
    grid = -(-rows // tile.m) * -(-covered // tile.n), splits, batches
    launch(
        shader, name, grid, 2 * batches * rows * columns * depth,
        batches=batches, rows=rows, columns=columns, depth=depth, splits=splits, span=span,
        THREADS=threads(tile, half, info), TILE_M=tile.m, TILE_N=tile.n, TILE_K=tile.k, EACH_M=tile.each_m,
        EACH_N=tile.each_n, SLICES=tile.slices, STAGES=tile.stages, COMPACT=tile.compact, MATRIX_UNITS=half is not None,
        ROW_SUMS=row_sums is not None, ONE_STEP=span == tile.k and not info.is_software,
        WHOLE_TILES=not (rows % tile.m or covered % tile.n or depth % tile.k or info.is_software),
        **results, **arguments,
    )  # fmt: skip
    for key, whole in wholes.items() if splits > 1 else ():
        reduce("sum", results[key], [0], whole, f"{name}_sum")
