"""Takes a recurrence through time: a dispatch a step, or many steps in one with the weights held on chip."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.errors import DeviceError
from gpulab.ops import tiles
from gpulab.runtime import device as runtime
from gpulab.runtime.vulkan import DeviceInfo
from gpulab.tensors import fault
from gpulab.tensors.launch import fits_binding, launch
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.tensor import Tensor, allocate, narrowed

_MOST_STEPS = 256  # of one dispatch, which keeps it far below a driver's watchdog
_HELD_FLOATS = 32 * 1024  # half of a core's registers
_STALL = fault.add_site(
    lambda *_: DeviceError("rnn: workgroups that wait for each other did not get to run together; is the GPU shared?")
)


class Residence(NamedTuple):
    """A workgroup of `recurrent/resident.comp`: its samples and quads of columns, and a thread's quads of depth."""

    threads: int
    rows: int
    quads: int
    deep: int

    def grid(self, samples: int, columns: int) -> tuple[int, int]:
        return -(-columns // (4 * self.quads)), -(-samples // self.rows)


def residences(depth: int, columns: int, units: int, info: DeviceInfo) -> Iterator[Residence]:
    """Every workgroup that the device can run, for weights of this shape."""
    for threads, rows, quads in itertools.product((64, 128, 256, 512), (1, 2, 4, 8), (2, 4, 8, 16, 32, 64, 128)):
        slices = threads // quads
        if slices and threads <= info.threads and threads % info.subgroup_size == 0:
            deep = -(-depth // (4 * slices))
            held = deep <= 8 and 16 * deep * threads <= _HELD_FLOATS and rows * deep * slices <= 8 * threads
            cells = rows * quads * 4 * units // columns
            if held and cells <= threads and 16 * rows * (deep * slices + threads) <= info.shared_bytes:
                yield Residence(threads, rows, quads, deep)


def runs_side_by_side(info: DeviceInfo) -> bool:
    """NVIDIA starts a dispatch's workgroups in order and keeps them running, so they may wait for each other."""
    return "NVIDIA" in info.driver


@functools.lru_cache(maxsize=256)
def choose(samples: int, depth: int, columns: int, units: int, info: DeviceInfo) -> Residence | None:
    """How to hold the weights on chip, unless a dispatch a step should be faster."""

    def microseconds(choice: Residence) -> float:
        across, down = choice.grid(samples, columns)
        arithmetic = max(choice.threads // 128, 2) * choice.rows * (16 * choice.deep + 8)
        receiving = 100 * -(-choice.rows * depth // (4 * choice.threads))
        adding = 4 * choice.threads // choice.quads * columns // units
        clocks = 1200 + 700 * (across > 1) + arithmetic + receiving + adding
        return -(-down // max(info.cores // across, 1)) * clocks / 1700

    widest = info.cores // 2 if runs_side_by_side(info) else 1
    choices = [each for each in residences(depth, columns, units, info) if each.grid(samples, columns)[0] <= widest]
    best = min(choices, key=microseconds, default=None)
    stepped = 5 + 2 * samples * depth * columns / (info.cores * 0.15e6)
    return best if best and not info.is_software and microseconds(best) < stepped else None


def run(
    name: str, weights: Tensor, first: Tensor | None, descending: bool, timed: dict[str, Tensor | None], **cell: Any
) -> Tensor:
    """All the rows that are carried, as [times + 1, samples, depth], starting from `first` or zeros.

    `timed` are the cell's operands whose first axis is times or times + 1 long, and `cell` is the rest of them.
    """
    info = runtime.current().info
    times, samples = min(x.shape[:2] for x in timed.values() if x is not None)
    depth, columns = weights.shape
    carried = allocate((times + 1, samples, depth), weights.dtype)
    set_slot(carried, times * descending, first)
    if not samples:
        return carried
    residence = choose(samples, depth, columns, cell["units"], info)

    for start, count in _spans(times, [carried, *timed.values()], descending):
        operands: dict[str, Any] = {
            key: x if x is None else _during(x, times, start, count) for key, x in timed.items()
        }
        operands |= {"weights": weights, "times": count, "slots": count + 1, "samples": samples, **cell}
        operands["DESCENDING"] = descending
        part = _during(carried, times, start, count)
        if residence:
            _run_resident(name, residence, part, operands)
        else:
            product = tiles.Product(1, samples, columns, depth, tiles.matrix_type(weights, weights))
            for step in range(count):
                tiles.launch_product(
                    "recurrent/step", name, product, None, carried=part, varying_step=step,
                    A_ALONG_K=True, B_ALONG_K=False, **operands,
                )  # fmt: skip
        cell.pop("final_dh", None)  # it enters at the very first step only
    return carried


def _run_resident(name: str, residence: Residence, carried: Tensor, operands: dict[str, Any]) -> None:
    times, samples, (depth, columns) = operands["times"], operands["samples"], operands["weights"].shape
    grid, exchanged = residence.grid(samples, columns), -(-depth // 32) * 32  # each row starts a cache line
    for first in range(0, times, _MOST_STEPS):
        steps = min(_MOST_STEPS, times - first)
        exchange = fill(allocate((2, samples, exchanged), dtypes.int32), 0) if grid[0] > 1 else None
        launch(
            "recurrent/resident", name, grid, 2 * steps * samples * depth * columns, carried=carried,
            varying_step=first, steps=steps, depth=depth, columns=columns, fault=fault.word(), stall_site=_STALL,
            THREADS=residence.threads, ROWS=residence.rows, QUADS=residence.quads, DEEP=residence.deep,
            exchange=exchange, exchanged=exchanged, WAITS=grid[0] > 1, **operands,
        )  # fmt: skip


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
        count = -(-count // 2)
    spans = [(start, min(count, times - start)) for start in range(0, times, count)]
    return spans[::-1] if descending else spans
