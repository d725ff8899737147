"""Takes a recurrence through time: a dispatch a step, or many steps in one with the weights held on chip."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, round_up
from gpulab.errors import DeviceError
from gpulab.ops.matmul.gemm import Gemm, launch_gemm, matrix_type
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.tensors import fault
from gpulab.tensors.launch import fits_binding, launch
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.tensor import Tensor, allocate, narrowed
from gpulab.tuning import chooser
from gpulab.tuning.chooser import Needs, Tunable
from gpulab.tuning.tile import Tile

_MOST_STEPS = 256  # of one dispatch, which keeps it far below a driver's watchdog
_HELD_FLOATS = 32 * 1024  # half of a core's registers
_STALL = fault.add_site(
    lambda *_: DeviceError("rnn: workgroups that wait for each other did not get to run together; is the GPU shared?")
)


STEPPED = "a dispatch a step"


class Recurrence(NamedTuple):
    """The GEMM of one time step: [samples, k] by [k, n], where n holds all the sums of `units` cells."""

    samples: int
    k: int
    n: int
    units: int

    def grid(self, tile: Tile) -> tuple[int, int]:
        return ceil_div(self.n, tile.n), ceil_div(self.samples, tile.m)


def runs_side_by_side(info: DeviceInfo) -> bool:
    """NVIDIA starts a dispatch's workgroups in order and keeps them running, so they may wait for each other."""
    return "NVIDIA" in info.driver


class _RecurrenceTiles(Tunable[Recurrence, Tile | str]):
    """A tile is a workgroup of `recurrent/resident.comp`. It holds the weights of n columns, and all of K."""

    def candidates(self, problem: Recurrence, info: DeviceInfo) -> Iterator[Tile | str]:
        yield STEPPED
        widest = 0 if info.is_software else info.cores // 2 if runs_side_by_side(info) else 1
        for threads, m, n in itertools.product((64, 128, 256, 512), (1, 2, 4, 8), (8, 16, 32, 64, 128, 256, 512)):
            if slices := 4 * threads // n:
                tile = Tile(m, n, round_up(problem.k, 4 * slices), thread=(m, 4), slices=slices)
                is_held = tile.k <= 32 * slices and tile.k * n <= _HELD_FLOATS and m * tile.k <= 32 * threads
                if is_held and m * n * problem.units // problem.n <= threads and problem.grid(tile)[0] <= widest:
                    yield tile

    def needs(self, tile: Tile | str, problem: Recurrence, info: DeviceInfo) -> Needs:
        if isinstance(tile, str):
            return Needs()
        threads = tile.threads(info)
        return Needs(threads, 4 * tile.m * (tile.k + 4 * threads), 4 * (tile.k // tile.slices + tile.m))

    def estimate(self, tile: Tile | str, problem: Recurrence, info: DeviceInfo) -> float:
        """Microseconds for one time step, from an H100's clock counts."""
        if isinstance(tile, str):
            return 5 + self.flops(problem) / (info.cores * 0.15e6)
        (across, down), threads = problem.grid(tile), tile.threads(info)
        arithmetic = max(threads // 128, 2) * tile.m * (4 * tile.k // tile.slices + 8)
        receiving = 100 * ceil_div(tile.m * problem.k, 4 * threads)
        adding = 4 * tile.slices * problem.n // problem.units
        clocks = 1200 + 700 * (across > 1) + arithmetic + receiving + adding
        return ceil_div(down, max(info.cores // across, 1)) * clocks / 1700

    def flops(self, problem: Recurrence) -> int:
        return 2 * problem.samples * problem.k * problem.n


RECURRENCE = _RecurrenceTiles("recurrence", "recurrent/resident", "recurrent/step")


def run(
    name: str, weights: Tensor, first: Tensor | None, descending: bool, timed: dict[str, Tensor | None], **cell: Any
) -> Tensor:
    """All the rows that are carried, as [times + 1, samples, k], starting from `first` or zeros.

    `timed` are the cell's operands whose first axis is times or times + 1 long, and `cell` is the rest of them.
    """
    times, samples = min(x.shape[:2] for x in timed.values() if x is not None)
    k, n = weights.shape
    carried = allocate((times + 1, samples, k), weights.dtype)
    set_slot(carried, times * descending, first)
    if not samples:
        return carried
    problem = Recurrence(samples, k, n, cell["units"])
    tile = chooser.choose(RECURRENCE, problem)

    for start, count in _spans(times, [carried, *timed.values()], descending):
        operands: dict[str, Any] = {
            key: x if x is None else _during(x, times, start, count) for key, x in timed.items()
        }
        operands |= {"weights": weights, "times": count, "slots": count + 1, "samples": samples, **cell}
        operands["DESCENDING"] = descending
        part = _during(carried, times, start, count)
        if isinstance(tile, Tile):
            _run_resident(name, problem, tile, part, operands)
        else:
            gemm = Gemm("recurrent/step", 1, samples, n, k, matrix_type(weights, weights), True, False)
            for step in range(count):
                launch_gemm(name, gemm, None, carried=part, first_step=step, **operands)
        cell.pop("final_dh", None)  # it enters at the very first step only
    return carried


def _run_resident(name: str, problem: Recurrence, tile: Tile, carried: Tensor, operands: dict[str, Any]) -> None:
    times, samples, (k, n) = operands["times"], operands["samples"], operands["weights"].shape
    grid, exchanged = problem.grid(tile), round_up(k, 32)  # each row starts a cache line
    for first in range(0, times, _MOST_STEPS):
        steps = min(_MOST_STEPS, times - first)
        exchange = fill(allocate((2, samples, exchanged), dtypes.int32), 0) if grid[0] > 1 else None
        launch(
            "recurrent/resident",
            name,
            grid,
            2 * steps * samples * k * n,
            carried=carried,
            first_step=first,
            steps=steps,
            K=k,
            N=n,
            fault=fault.word(),
            stall_site=_STALL,
            exchange=exchange,
            exchanged=exchanged,
            WAITS=grid[0] > 1,
            **tile.defines(runtime.current().info),
            **operands,
        )


def set_slot(states: Tensor, slot: int, value: Tensor | None) -> None:
    """states[slot] = value, or zeros."""
    target = narrowed(states, 0, slot, 1)
    fill(target, 0) if value is None else copy(value, out=target)


def _during(x: Tensor, times: int, start: int, count: int) -> Tensor:
    return narrowed(x, 0, start, count + x.shape[0] - times)


def _spans(times: int, tensors: list[Tensor | None], descending: bool) -> list[tuple[int, int]]:
    """Runs of times whose tensors a shader can be given whole, in the order in which they are computed."""
    count = times
    while count > 1 and not fits_binding(*(_during(x, times, 0, count) for x in tensors if x is not None)):
        count = ceil_div(count, 2)
    spans = [(start, min(count, times - start)) for start in range(0, times, count)]
    return spans[::-1] if descending else spans
