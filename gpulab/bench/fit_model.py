"""Times every GEMM tile on this GPU, and fits the costs of the shipped model: python -m gpulab.bench.fit_model FILE

Each tile runs matmuls of random sizes and layouts, alone and three side by side, and convolutions of random sizes. Its
four costs are those with which the model's times come closest, in ratio, to the measured ones. Write to
gpulab/tuning/model.json to ship them.
"""

from __future__ import annotations

import argparse
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import gpulab as gl
from gpulab.dtypes import DType
from gpulab.ops.conv import bilinear
from gpulab.ops.matmul import precision
from gpulab.ops.matmul.gemm import CONVOLUTION, GEMM, Gemm
from gpulab.ops.matmul.linear import multiply
from gpulab.ops.windows import Axis
from gpulab.runtime.compiler import variants
from gpulab.tuning import chooser, model
from gpulab.tuning.measuring import Frozen, microseconds
from gpulab.tuning.model import Costs

# What no tile can undercut. Without these bounds, a fit trades a workgroup's cost for its loop's, and errs at short K.
_BARRIER_MICROSECONDS, _MICROSECONDS_A_RESULT = 2.6, 8e-5

Problems = dict[Gemm, Callable[[], gl.Tensor]]  # with the work that poses each
Sample = tuple[int, int, int, float]  # workgroups, K tiles, GEMMs side by side, and the microseconds that they took


def draw_gemms(count: int, half: DType | None, largest: int) -> list[Gemm]:
    """In the three layouts of a linear layer: forward, the input's gradient and the weight's."""
    rng = np.random.default_rng(0)
    sizes = 32 * np.exp(rng.uniform(0, np.log([largest / 32, largest / 128, largest / 128]), (count, 3))).round()
    layouts = [(True, True), (True, False), (False, False)]
    return [Gemm("matmul/tiled", 1, *map(int, each + 32), half, *layouts[i % 3]) for i, each in enumerate(sizes)]  # type: ignore[call-arg, arg-type]


def matmuls(gemms: list[Gemm]) -> Problems:
    return {gemm: functools.partial(multiply, *_operands(gemm), gemm.half or gl.float32) for gemm in gemms}


def convolutions(count: int, dtype: DType, largest: int) -> Problems:
    """Of random sizes, as networks have them: forward, the input's gradient and the weight's, in turn."""
    rng = np.random.default_rng(0)
    found: Problems = {}
    for i in range(count):
        channels, kernel = int(rng.choice([16, 32, 64, 64, 96, 128, 256, 512])), int(rng.choice([1, 3, 3, 3]))
        filters, side = channels * int(rng.choice([1, 1, 2])), int(rng.choice([8, 14, 16, 28, 32]))
        images = max(1, int(largest * rng.uniform(64, 1024) / (side * side * channels)))
        shapes = (images, channels, side, side), (filters, channels, kernel, kernel), (images, filters, side, side)
        x, weight, g = (gl.randn(n, h, w, c, dtype=dtype).permute(0, 3, 1, 2) for n, c, h, w in shapes)
        conv = bilinear.Convolution("conv2d", 1, [Axis(kernel, start=-(kernel // 2))] * 2, *shapes, channels_last=True)
        work = [
            functools.partial(bilinear.slide, conv, "conv2d", x, weight, dtype),
            functools.partial(bilinear.spread, conv, "conv2d", g, weight, dtype),
            functools.partial(bilinear.weight_gradient, conv, x, g, gl.float32, None),
        ][i % 3]
        with chooser.questions() as asked:
            work()
        found |= {problem: work for kernel, problem in asked if kernel is GEMM}
    return found


def measure(name: str, problems: Problems) -> list[Sample]:
    """Runs the tile of this name on the problems that it suits, with the split-K that the model likes best."""

    def work(*some: Gemm) -> list[gl.Tensor]:
        return [problems[gemm]() for gemm in some]

    info, tiles = gl.device_info(), {}
    for gemm in problems:
        offered = chooser.ranked(GEMM, gemm._replace(can_split=gemm.shader == CONVOLUTION), info)
        tile = next(tile for tile in offered if model.name_of(tile) == name)
        if tile.m < 4 * gemm.m and tile.n < 4 * gemm.n:
            tiles[gemm] = tile
    samples = []
    with chooser.forced({(GEMM, gemm): tile for gemm, tile in tiles.items()}):
        Frozen(functools.partial(work, *tiles))  # one plan compiles them all side by side
        cases = [(gemm, copies) for gemm in tiles for copies in ((1,) if gemm.shader == CONVOLUTION else (1, 3))]
        runs = [Frozen(functools.partial(work, *[gemm] * copies)) for gemm, copies in cases]
        for (gemm, copies), us in zip(cases, microseconds(runs, 1), strict=True):
            tile = tiles[gemm]
            adding = model.split_k_microseconds(tile.split_k * gemm.m * gemm.n, info.cores) * (tile.split_k > 1)
            samples.append((math.prod(gemm.grid(tile)), gemm.k_tiles(tile), copies, max(us - adding, 1)))
    return samples


def fit(samples: list[Sample], cores: int, results: int = 0) -> tuple[Costs, float]:
    """The costs of a tile of so many results, and the root mean square of their relative errors."""

    def errors(costs: np.ndarray) -> list[float]:
        return [
            math.log(variants.microseconds([Costs(*costs).load(workgroups, k_tiles)] * copies, cores) / us)
            for workgroups, k_tiles, copies, us in samples
        ]

    least = [_BARRIER_MICROSECONDS, max(results * _MICROSECONDS_A_RESULT, 0.01), 0.01, 0.01]
    found = least_squares(errors, [5, 1 + least[1], 0.5, 0.2], bounds=(least, np.inf))
    return Costs(*found.x.round(2).tolist()), math.sqrt(np.mean(found.fun**2))


def _operands(gemm: Gemm) -> tuple[gl.Tensor, gl.Tensor]:
    def matrix(other: int, k_major: bool) -> gl.Tensor:
        return gl.randn(other, gemm.k, dtype=gemm.half) if k_major else gl.randn(gemm.k, other, dtype=gemm.half).T

    return matrix(gemm.m, gemm.a_k_major), matrix(gemm.n, gemm.b_k_major).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--gemms", type=int, default=30, help="for each tile (default: %(default)s)")
    parser.add_argument("--largest", type=int, default=8192, help="M; N and K reach a quarter (default: %(default)s)")
    parser.add_argument("--only", choices=["matmul", "convolution"], help="keep the other kind's shipped costs")
    arguments, info, costs = parser.parse_args(), gl.device_info(), dict(model.shipped())
    halves = [dtype for dtype in (gl.bfloat16, gl.float16) if info.matrix_shape(dtype.name)][:1]
    sets = []
    if arguments.only != "convolution":
        sets += [matmuls(draw_gemms(arguments.gemms, half, arguments.largest)) for half in [None, *halves]]
    if arguments.only != "matmul":  # float32 is run in two parts, and those tiles' costs serve matmuls too
        dtypes = [*halves, *[gl.float32] * (precision.PART in halves)]
        sets += [convolutions(arguments.gemms, dtype, arguments.largest) for dtype in dtypes]
    for problems in sets:
        gemm = next(iter(problems))
        prefix = f"{CONVOLUTION}: " * (gemm.shader == CONVOLUTION and not gemm.in_parts)
        tiles = chooser.usable(GEMM, gemm._replace(can_split=False), info)
        for tile in [tile for tile in tiles if (tile.subgroup is None) == (gemm.half is None)]:
            name = model.name_of(tile)
            costs[prefix + name], error = fit(measure(name, problems), info.cores, tile.m * tile.n)
            print(f"{prefix + name:68} {costs[prefix + name]}, off by {error:.0%}", flush=True)
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in costs.items())
    header = f'"version": {model.VERSION},\n "device": {json.dumps(info.name)}'
    arguments.file.write_text(f'{{\n {header},\n "costs": {{\n{rows}\n }}\n}}\n', encoding="utf-8")


if __name__ == "__main__":
    main()
