"""Stable sorting and scans along the last axis, outside the autograd graph. Indexing is built on them."""

from __future__ import annotations

import math
from typing import Any

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, power_of_two_above
from gpulab.dtypes import DType
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.accessors import VECTOR
from gpulab.tensors.launch import launch
from gpulab.tensors.tensor import Tensor, allocate

THREADS = 128
OPERATIONS = {"sum": 0, "amax": 1, "amin": 2, "prod": 3, "logsumexp": 4}  # of combine.glsl
_SHORTEST_RUN, _WAYS = 64, 4
_ENTRY_BYTES = 9  # of shared memory for a key, its position and their share of the gaps
_FEW_KEYS_RUN = 256  # short, so that an embedding's sort hides behind the layers that run beside it
_SCAN_ITERATIONS = 16


def launch_threads(shader: str, name: str, threads: int, **arguments: Any) -> None:
    """Launches a shader that gives each of so many threads one piece of work."""
    launch(shader, name, (ceil_div(threads, THREADS),), THREADS=THREADS, **arguments)


def value_defines(dtype: DType) -> dict[str, Any]:
    """For a shader that serves every type."""
    kind = dtypes.compute_type(dtype).kind
    return {"VALUE": kind, "VALUE4": VECTOR[kind], "IS_FLOAT": kind == "float", "IS_INT64": kind == "int64"}


def sort_lines(name: str, keys: Tensor, keep: int) -> tuple[Tensor, Tensor]:
    """The `keep` smallest 32-bit keys of each line in order, and their positions. Equal keys keep their order."""
    *lead, size = keys.shape
    lines = math.prod(lead)

    def results(size: int, run: int, kept: int) -> tuple[int, Tensor, Tensor]:
        """The length of a line when each `run` of its `size` keys is cut to `kept`, and room for such lines."""
        length = size // run * kept + min(size % run, kept)
        return length, allocate((*lead, length), dtypes.int32), allocate((*lead, length), dtypes.int32)

    info = runtime.current().info
    # Too few keys to fill the device are spread over more threads and workgroups.
    own, longest = (16, 4096) if lines * size >= info.cores * 4096 else (4, _FEW_KEYS_RUN)
    longest = min(longest, power_of_two_above(info.shared_bytes // _ENTRY_BYTES + 1) // 2)
    run = min(longest, power_of_two_above(min(size, max(_SHORTEST_RUN, 4 * keep))))
    runs, kept = ceil_div(size, run), min(run, keep)
    length, ordered, positions = results(size, run, kept)
    if not ordered.numel():
        return ordered, positions
    own = max(own, power_of_two_above(ceil_div(run, info.threads)))
    threads = max(run // own, 64)
    launch(
        "sort/runs",
        name,
        (ceil_div(lines * runs * run, threads * own),),
        keys=keys,
        sorted_keys=ordered,
        positions=positions,
        lines=lines,
        size=size,
        runs=runs,
        kept=kept,
        sorted_size=length,
        THREADS=threads,
        RUN_BITS=run.bit_length() - 1,
        OWN_BITS=own.bit_length() - 1,
    )
    while length > kept:
        size, run, kept = length, kept, min(_WAYS * kept, keep)
        length, merged, merged_positions = results(size, _WAYS * run, kept)
        launch_threads(
            "sort/merge",
            name,
            lines * size,
            keys=ordered,
            positions=positions,
            merged_keys=merged,
            merged_positions=merged_positions,
            lines=lines,
            size=size,
            run=run,
            kept=kept,
            merged_size=length,
            WAYS=_WAYS,
        )
        ordered, positions = merged, merged_positions
    return ordered, positions


def count_below(name: str, ordered: Tensor, first: int, values: int) -> Tensor:
    """For each of `values` integers from `first` on, how many keys of each sorted line are smaller."""
    *lead, size = ordered.shape
    starts = allocate((*lead, values), dtypes.int32)
    launch_threads(
        "sort/starts",
        name,
        starts.numel(),
        keys=ordered,
        starts=starts,
        lines=math.prod(lead),
        size=size,
        values=values,
        first=first,
    )
    return starts


def scan_lines(name: str, operation: str, x: Tensor, out: Tensor) -> Tensor:
    """Fills `out` with the running results of an operation along each line."""
    if not x.numel():
        return out
    info, size = runtime.current().info, x.shape[-1]
    lines = x.numel() // size
    along_memory = x.strides[-1] <= 1 and "subgroups" in info.features
    lanes = min(info.subgroup_size, power_of_two_above(ceil_div(size, 4))) if along_memory else 1
    busy = lines * lanes >= info.cores * 512
    part_size = 4 * lanes * _SCAN_ITERATIONS * (16 if busy else 1)
    parts = ceil_div(size, part_size)
    settings = {"x": x, "lines": lines, "size": size, "parts": parts, "part_size": part_size, "LANES": lanes}
    settings |= value_defines(out.dtype) | {"OPERATION": OPERATIONS[operation]}
    running = None
    if parts > 1:
        totals = allocate((lines, parts), dtypes.compute_type(out.dtype))
        launch_threads("reduce/scan", name, lines * parts * lanes, totals=totals, **settings)
        running = scan_lines(name, operation, totals, allocate(totals.shape, totals.dtype))
    launch_threads("reduce/scan", name, lines * parts * lanes, running=running, y=out, **settings)
    return out
