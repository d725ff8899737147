"""The shipped model of a GEMM tile's time. `python -m gpulab.bench.fit_model` measures and fits its numbers."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import NamedTuple

from gpulab.runtime.compiler.variants import Load
from gpulab.tuning.tile import Tile

PATH = Path(__file__).with_name("model.json")
VERSION = 1


class Costs(NamedTuple):
    """Microseconds on one core of the device that they were fitted on. On any other, only their ranking counts."""

    start: float  # mostly fetching the code
    workgroup: float  # for each one, to begin and to write its results
    k_tile: float  # of the core's time, for each turn of a workgroup's main loop
    latency: float  # of such a turn, which other workgroups on the core can hide

    def load(self, workgroups: int, k_tiles: int) -> Load:
        return Load(workgroups, self.start, self.workgroup, k_tiles * self.k_tile, k_tiles * self.latency)


def name_of(tile: Tile) -> str:
    """Split-K is modelled apart, and a device may take away a stage."""
    return str(tile.as_listed())


@functools.cache
def shipped() -> dict[str, Costs]:
    return {name: Costs(*numbers) for name, numbers in json.loads(PATH.read_bytes())["costs"].items()}


def costs_of(shader: str, tile: Tile) -> Costs:
    """A shader whose loads cost more than a matmul's may have numbers of its own."""
    return shipped().get(f"{shader}: {name_of(tile)}") or shipped()[name_of(tile)]


def split_k_microseconds(partial_sums: int, cores: int) -> float:
    """Of the dispatch that adds them."""
    return 2.8 + partial_sums / (cores * 5e3)
