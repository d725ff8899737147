"""Sparse linear maps along the axes of images: the op behind `interpolate`, `unfold` and `fold`.

The gradient of such a map is its transpose, which is another. So it is a gather too, and adds in a fixed order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.dtypes import DType
from gpulab.graph import record_linear
from gpulab.ops.creation import tensor
from gpulab.ops.sort.ordering import THREADS
from gpulab.ops.windows import bindable_parts, is_channels_last
from gpulab.runtime import device as runtime
from gpulab.runtime.per_device import PerDevice
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import fill
from gpulab.tensors.tensor import Tensor, allocate, permuted

_MOST_TAPS = 36  # of one result; beyond that, a pass for each axis does less work
_KEPT_TABLES = 256

Taps = tuple[np.ndarray, np.ndarray]


class AxisMap(NamedTuple):
    """Makes `new_size` positions from `size`.

    `taps(size, new_size, *settings)` gives the sources of each new position and their weights, as two arrays that
    broadcast to [new_size, taps]. With `transposed` it describes the opposite direction, from `new_size` to `size`.
    """

    size: int
    new_size: int
    taps: Callable[..., Taps]
    settings: tuple[Hashable, ...] = ()
    transposed: bool = False

    @property
    def transpose(self) -> AxisMap:
        return self._replace(size=self.new_size, new_size=self.size, transposed=not self.transposed)


def _same_taps(size: int, new_size: int) -> Taps:
    return np.arange(size)[:, None], np.ones(1)


def _unchanged(size: int) -> AxisMap:
    return AxisMap(size, size, _same_taps)


def _ell_table(axis: AxisMap) -> tuple[Tensor, Tensor]:
    """Sources and weights as [taps, new_size], the ELL format. Positions with fewer taps are padded with weight 0."""
    written = axis.transpose if axis.transposed else axis
    sources, weights = np.broadcast_arrays(*axis.taps(written.size, written.new_size, *axis.settings))
    present = weights != 0
    rows, columns = np.nonzero(present)[0], sources[present]
    rows, columns = (columns, rows) if axis.transposed else (rows, columns)
    # Taps that were clamped to the same border pixel become one.
    entries, entry_of = np.unique(rows * axis.size + columns, return_inverse=True)
    rows, columns = np.divmod(entries, axis.size)
    taps = np.arange(len(rows)) - np.searchsorted(rows, rows)
    table = np.zeros((2, taps.max(initial=0) + 1, axis.new_size))
    table[:, taps, rows] = columns, np.bincount(entry_of, weights[present], len(entries))
    with runtime.current().stream.tracing(None):  # a replay finds the table there
        return tensor(table[0], dtypes.int32), tensor(table[1], dtypes.float32)


@PerDevice
def _tables() -> Callable[[AxisMap], tuple[Tensor, Tensor]]:
    return functools.lru_cache(_KEPT_TABLES)(_ell_table)


def resample(op: str, x: Tensor, maps: Sequence[AxisMap]) -> Tensor:
    """[batch, channels, ...] with one map applied along each further axis."""
    transposes = [axis.transpose for axis in maps]
    return record_linear(op, x, lambda x: _mapped(op, x, maps), lambda g: _mapped(f"{op}_grad", g, transposes))


def _mapped(op: str, x: Tensor, maps: Sequence[AxisMap]) -> Tensor:
    """It goes through x as that lies, even a gradient that lies unlike the input: any other way is far slower."""
    channels_last = is_channels_last(x)
    shape, dtype, end = (*x.shape[:2], *(axis.new_size for axis in maps)), x.dtype, len(maps)
    if 0 in x.shape + shape:
        return fill(allocate(shape, dtype), 0)
    while end:
        paired = end > 1 and math.prod(len(_tables()(axis)[0]) for axis in maps[end - 2 : end]) <= _MOST_TAPS
        first = end - 1 - paired
        x, end = _one_pass(op, x, 2 + first, maps[first:end], channels_last, dtypes.float32 if first else dtype), first
    return x


def _one_pass(op: str, x: Tensor, first: int, maps: Sequence[AxisMap], channels_last: bool, dtype: DType) -> Tensor:
    """Maps one axis or two, from `first` on."""
    order = [0, *range(2, x.ndim), 1] if channels_last else list(range(x.ndim))
    x, first = permuted(x, order), first - channels_last
    after = x.shape[first + len(maps) :]
    out = allocate((*x.shape[:first], *(axis.new_size for axis in maps), *after), dtype)
    down, across = maps if len(maps) == 2 else (_unchanged(1), maps[0])
    (sources_h, weights_h), (sources_w, weights_w), inner = _tables()(down), _tables()(across), math.prod(after)
    for part, out_part in bindable_parts(x, out):
        outer = math.prod(part.shape[:first])
        launch(
            "images/resample",
            op,
            (ceil_div(outer * down.new_size * ceil_div(across.new_size * inner, 4), THREADS),),
            2 * out_part.numel() * len(sources_h) * len(sources_w),
            x=part,
            y=out_part,
            sources_h=sources_h,
            weights_h=weights_h,
            sources_w=sources_w,
            weights_w=weights_w,
            outer=outer,
            height=down.size,
            line=across.size * inner,
            out_height=down.new_size,
            out_width=across.new_size,
            out_line=across.new_size * inner,
            TAPS_H=len(sources_h),
            TAPS_W=len(sources_w),
            INNER=inner,
            THREADS=THREADS,
        )
    return permuted(out, np.argsort(order).tolist())
