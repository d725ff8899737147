"""Times every GEMM tile on this GPU, and fits the costs of the shipped model: python -m gpulab.bench.fit_model FILE

Each tile runs GEMMs of random sizes and layouts, alone and three side by side. Its four costs are those with which the
model's times come closest, in ratio, to the measured ones. Write to gpulab/tuning/model.json to ship them.
"""

from __future__ import annotations

import argparse
import functools
import json
import math
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import gpulab as gl
from gpulab.dtypes import DType
from gpulab.ops.matmul.gemm import GEMM, Gemm
from gpulab.ops.matmul.linear import multiply
from gpulab.runtime.compiler import variants
from gpulab.tuning import chooser, model
from gpulab.tuning.measuring import Frozen, microseconds
from gpulab.tuning.model import Costs
from gpulab.tuning.tile import Tile

Sample = tuple[int, int, int, float]  # workgroups, K tiles, GEMMs side by side, and the microseconds that they took


def draw_gemms(count: int, half: DType | None, largest: int) -> list[Gemm]:
    """In the three layouts of a linear layer: forward, the input's gradient and the weight's."""
    rng = np.random.default_rng(0)
    sizes = 32 * np.exp(rng.uniform(0, np.log([largest / 32, largest / 128, largest / 128]), (count, 3))).round()
    layouts = [(True, True), (True, False), (False, False)]
    return [Gemm("matmul/tiled", 1, *map(int, each + 32), half, *layouts[i % 3]) for i, each in enumerate(sizes)]  # type: ignore[call-arg, arg-type]


def measure(tile: Tile, gemms: list[Gemm]) -> list[Sample]:
    def work(*some: Gemm) -> list[gl.Tensor]:
        return [multiply(*operands[gemm], gemm.half or gl.float32) for gemm in some]

    operands = {gemm: _operands(gemm) for gemm in gemms}
    with chooser.forced({(GEMM, gemm): tile for gemm in gemms}):
        Frozen(functools.partial(work, *gemms))  # one plan compiles them all side by side
        cases = [(gemm, copies) for gemm in gemms for copies in (1, 3)]
        times = [microseconds([Frozen(functools.partial(work, *[gemm] * copies))], 1)[0] for gemm, copies in cases]
    return [
        (math.prod(g.grid(tile)), g.k_tiles(tile), copies, us) for (g, copies), us in zip(cases, times, strict=True)
    ]


def fit(samples: list[Sample], cores: int) -> tuple[Costs, float]:
    """The costs, and the root mean square of their relative errors."""

    def errors(costs: np.ndarray) -> list[float]:
        return [
            math.log(variants.microseconds([Costs(*costs).load(workgroups, k_tiles)] * copies, cores) / us)
            for workgroups, k_tiles, copies, us in samples
        ]

    found = least_squares(errors, [5, 1, 0.5, 0.2], bounds=(0.01, np.inf))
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
    arguments, info, costs = parser.parse_args(), gl.device_info(), dict(model.shipped())
    halves = [dtype for dtype in (gl.bfloat16, gl.float16) if info.matrix_shape(dtype.name)]
    for half in [None, *halves[:1]]:
        gemms = draw_gemms(arguments.gemms, half, arguments.largest)
        for tile in chooser.usable(GEMM, gemms[0]._replace(can_split=False), info):
            costs[name := model.name_of(tile)], error = fit(measure(tile, gemms), info.cores)
            print(f"{name:48} {costs[name]}, off by {error:.0%}", flush=True)
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in costs.items())
    header = f'"version": {model.VERSION},\n "device": {json.dumps(info.name)}'
    arguments.file.write_text(f'{{\n {header},\n "costs": {{\n{rows}\n }}\n}}\n', encoding="utf-8")


if __name__ == "__main__":
    main()
