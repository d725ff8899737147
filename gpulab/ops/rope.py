"""Rotary position embedding."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, power_of_two_above
from gpulab.dtypes import DType
from gpulab.graph import record_linear
from gpulab.ops.creation import as_tensor, tensor
from gpulab.ops.shapes import reshaped
from gpulab.runtime.per_device import PerDevice
from gpulab.tensors.launch import fits_binding, launch
from gpulab.tensors.tensor import Tensor, allocate, dense_strides, expanded, narrowed, permuted

_THREADS = 128
_LONGEST_KEPT = 2048  # tokens of a table that stays on the device, for all layers and steps


@functools.lru_cache(maxsize=64)
def frequencies_of(op: str, dim: int, base: float) -> tuple[float, ...]:
    """The angle that each pair of channels turns by from one position to the next: base ** (-2i / dim)."""
    if dim % 2:
        raise ValueError(f"{op}: RoPE turns channels in pairs, so the head size must be even, got {dim}")
    if not base > 0:
        raise ValueError(f"{op}: the base of RoPE must be positive, got {base}")
    return tuple((float(base) ** (-np.arange(0, dim, 2) / dim)).tolist())


def angle_table(
    frequencies: Sequence[float], tokens: int, dtype: DType, offset: int = 0, starts: Tensor | None = None
) -> Tensor:
    """Cosines and then sines, as [batch or 1, 1, tokens, dim]. It waits for nothing, so it costs no barrier."""
    if starts is not None or offset or tokens > _LONGEST_KEPT:
        return _new_table(frequencies, tokens, dtype, offset, starts)
    return narrowed(_kept_table(tuple(frequencies), power_of_two_above(tokens), dtype), 2, 0, tokens)


@PerDevice
def _kept_table(frequencies: tuple[float, ...], tokens: int, dtype: DType) -> Tensor:
    return _new_table(frequencies, tokens, dtype, 0, None)


@PerDevice
def _on_device(frequencies: tuple[float, ...]) -> Tensor:
    return tensor(frequencies, dtypes.float32)


def _new_table(frequencies: Sequence[float], tokens: int, dtype: DType, offset: int, starts: Tensor | None) -> Tensor:
    steps = _on_device(tuple(frequencies))
    batches, pairs = 1 if starts is None else starts.numel(), len(frequencies)
    angles = allocate((batches, 1, tokens, 2 * pairs), dtype)
    launch(
        "rope/angles",
        "rope_angles",
        (ceil_div(tokens * pairs, _THREADS), batches),
        20 * angles.numel(),
        frequencies=steps,
        starts=starts,
        angles=angles,
        batches=batches,
        tokens=tokens,
        pairs=pairs,
        offset=offset,
        THREADS=_THREADS,
    )
    return angles


def rotated(x: Tensor, angles: Tensor, direction: float = 1.0, name: str = "rope") -> Tensor:
    """x, of shape [batch, heads, tokens, dim], turned by a table of angles, outside the autograd graph."""
    y = allocate(x.shape, x.dtype, dense_strides(x.shape, x.strides))
    order = (0, 2, 1, 3) if x.strides[2] > x.strides[1] else (0, 1, 2, 3)
    _rotate([permuted(each, order) for each in (x, expanded(angles, x.shape), y)], direction, name)
    return y


def _rotate(operands: list[Tensor], direction: float, name: str) -> None:
    x, angles, y = operands
    axis = next((axis for axis in range(3) if x.shape[axis] > 1), None)
    if axis is not None and not fits_binding(*operands):
        half = x.shape[axis] // 2
        for place in ((0, half), (half, x.shape[axis] - half)):
            _rotate([narrowed(each, axis, *place) for each in operands], direction, name)
        return
    batches, outer, inner, dim = x.shape
    launch(
        "rope/rotate",
        name,
        (ceil_div(batches * outer * inner * ceil_div(dim, 8), _THREADS),),
        3 * x.numel(),
        x=x,
        angles=angles,
        y=y,
        batches=batches,
        outer=outer,
        inner=inner,
        pairs=dim // 2,
        direction=direction,
        THREADS=_THREADS,
    )


def rope(
    x: Tensor, base: float = 10000.0, offset: int | Tensor = 0, frequencies: Sequence[float] | None = None
) -> Tensor:
    """Rotary position embedding of x, which is [batch, heads, tokens, dim].

    Channels i and i + dim/2 turn together by the angle `position * base ** (-2i / dim)`, or by `position *
    frequencies[i]`. The first token's position is `offset`: a number, or an integer tensor with one for each sequence
    or one for all, which may change between replays of a captured step.
    """
    x = as_tensor(x)
    if x.ndim != 4 or not x.dtype.is_floating_point:
        raise ValueError(f"rope: needs floating-point [batch, heads, tokens, dim], got {x.dtype} {x.shape}")
    batches, _, tokens, dim = x.shape
    frequencies = frequencies_of("rope", dim, base) if frequencies is None else [float(f) for f in frequencies]
    if 2 * len(frequencies) != dim:
        raise ValueError(f"rope: {len(frequencies)} frequencies do not fit shape {x.shape}; each turns two channels")
    if isinstance(offset, Tensor):
        if not offset.dtype.is_integer or offset.shape not in ((), (1,), (batches,)):
            raise ValueError(
                f"rope: offset must be integers of shape () or ({batches},), got {offset.dtype} {offset.shape}"
            )
        angles = angle_table(frequencies, tokens, dtypes.float32, starts=reshaped(offset, (offset.numel(),)))
    else:
        angles = angle_table(frequencies, tokens, dtypes.float32, operator.index(offset))
    return record_linear("rope", x, lambda x: rotated(x, angles), lambda g: rotated(g, angles, -1.0, "rope_grad"))
