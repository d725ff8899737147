"""Finds out which lane holds which element of a cooperative matrix, which Vulkan leaves to the driver."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.dtypes import DType
from gpulab.ops.matmul import gemm
from gpulab.runtime import device as runtime
from gpulab.runtime.per_device import PerDevice
from gpulab.tensors.launch import launch
from gpulab.tensors.tensor import allocate
from gpulab.tensors.transfer import download

_MOST = 8  # elements in a lane: their indices must fit one word of hexadecimal digits


@PerDevice
def layout_defines(dtype: DType) -> dict[str, Any] | None:
    """What `attention/subgroup_tiles.glsl` needs to know, or None if this type's matrices will not do for it."""
    info = runtime.current().info
    shape = info.matrix_shape(dtype.name)
    if shape is None or len(set(shape)) > 1 or "matrix_layout" not in info.features:
        return None
    return describe_layout(*probe(dtype), shape[0])


def probe(dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    info = runtime.current().info
    places, types = allocate((2, info.subgroup_size, _MOST + 1), dtypes.float32), gemm.matrix_defines(dtype, info)
    launch("attention/layout", "matrix_layout", (1,), places=places, LANES=info.subgroup_size, MOST=_MOST + 1, **types)
    sums, left = download(places).astype(int)
    return sums, left


def describe_layout(sums: np.ndarray, left: np.ndarray, side: int) -> dict[str, Any] | None:
    """Takes the position of each lane's elements in a sum and in a left operand, with -1 past the last.

    The kernels need both to be alike, and a grid of elements that each bit of a lane's number shifts along one axis.
    """
    lanes, held = len(sums), int((sums[0] >= 0).sum())
    if held > _MOST or lanes * held != side * side or not np.array_equal(sums, left):
        return None
    places = sums[:, :held]
    bits = np.arange(lanes.bit_length() - 1)
    steps = places[1 << bits, 0] - places[0, 0]
    shifts = (np.arange(lanes)[:, None] >> bits & 1) @ steps
    rows, columns = np.unique(places[0] // side), np.unique(places[0] % side)
    regular = np.array_equal(places, shifts[:, None] + places[0]) and len(rows) * len(columns) == held
    if not regular or places[0].min() or ((steps >= side) & (steps % side != 0)).any():
        return None
    return {
        "LANE_ROWS": _digits(steps // side),
        "LANE_COLUMNS": _digits(steps % side),
        "HELD_ROWS": _digits(rows),
        "HELD_COLUMNS": _digits(columns),
        "ROWS_HELD": len(rows),
        "COLUMNS_HELD": len(columns),
        "ELEMENTS": _digits(np.argsort(places[0])),
    }


def _digits(values: Iterable[int]) -> str:
    return f"{sum(int(value) << 4 * i for i, value in enumerate(values)):#x}u"
