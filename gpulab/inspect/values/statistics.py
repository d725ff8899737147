"""A tensor's statistics and histogram, reduced on the device. The maths is in `shaders_glsl/inspect`."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, round_up
from gpulab.dtypes import DType
from gpulab.errors import type_name
from gpulab.graph import no_grad
from gpulab.runtime import device as runtime
from gpulab.runtime import origin
from gpulab.runtime.memory.pool import ALIGNMENT
from gpulab.tensors.launch import fits_binding, launch
from gpulab.tensors.tensor import Shape, Tensor, narrowed, strided
from gpulab.tensors.transfer import Download, download, upload

PHASE = "inspect"  # of the dispatches that only look
BINS = 64

_HEADER = 8
_WORDS = ALIGNMENT // 4  # parts of a table that start this far apart need no barrier between their writers
_MOST_TURNS = 256  # of one thread, which bounds its rounding error
_BLOCKS, _ASCII_BLOCKS = " ▁▂▃▄▅▆▇█", " .:-=+*#@"


@dataclass(frozen=True)
class Statistics:
    """What a tensor holds. The range, mean, deviation and histogram are of its finite values, and NaN if it has none.

    `std` divides by the count, as NumPy's does. `histogram` has equal bins from `minimum` on, each `bin_width` wide.
    """

    shape: Shape
    dtype: DType
    minimum: float = math.nan
    maximum: float = math.nan
    mean: float = math.nan
    std: float = math.nan
    nans: int = 0
    positive_infinities: int = 0
    negative_infinities: int = 0
    zeros: int = 0
    histogram: tuple[int, ...] = ()
    bin_width: float = 0.0

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def non_finite(self) -> int:
        return self.nans + self.positive_infinities + self.negative_infinities

    @property
    def is_broken(self) -> bool:
        """Whether it holds NaN or +inf. -inf alone is what a mask looks like."""
        return self.nans + self.positive_infinities > 0

    def quantile(self, share: float) -> float:
        """The value that this share of the finite ones lie below, to within a bin of the histogram."""
        if not self.histogram:
            return math.nan
        below = np.cumsum((0, *self.histogram), dtype=float)
        position = np.interp(share * below[-1], below, np.arange(len(below)))
        return min(self.minimum + self.bin_width * float(position), self.maximum)

    @property
    def rms(self) -> float:
        """The root of the mean square."""
        return math.hypot(self.mean, self.std)

    @property
    def norm(self) -> float:
        """The Euclidean norm of the finite values."""
        return self.rms * math.sqrt(self.count - self.non_finite)

    def coarse_histogram(self, most: int) -> list[int]:
        """The histogram with neighbours joined, until there are at most this many bins."""
        step = max(ceil_div(len(self.histogram), most), 1)
        return [sum(self.histogram[i : i + step]) for i in range(0, len(self.histogram), step)]

    def sparkline(self, most: int = 16) -> str:
        """The histogram as characters. A bin is blank only if it is empty."""
        counts = self.coarse_histogram(most)
        is_unicode = (getattr(sys.stdout, "encoding", None) or "utf").lower().startswith("utf")
        blocks = _BLOCKS if is_unicode else _ASCII_BLOCKS
        return "".join(blocks[math.ceil(8 * count / max(counts))] for count in counts)

    def alarms(self) -> dict[str, int]:
        """How many values of each non-finite kind there are, for the kinds that occur."""
        counts = {"NaN": self.nans, "+inf": self.positive_infinities, "-inf": self.negative_infinities}
        return {kind: count for kind, count in counts.items() if count}

    def facts(self) -> list[str]:
        """What there is to say of the finite values, beside their range."""
        if not self.histogram:
            return [] if self.count else ["empty"]
        if self.dtype is dtypes.bool:
            return [f"{self.count - self.zeros:,} true", f"{self.zeros:,} false"]
        if self.minimum == self.maximum:
            return [f"{'the rest' if self.non_finite else 'all'} {number(self.minimum + 0)}"]
        zeros = [f"{self.zeros:,} zero{'s' * (self.zeros > 1)} ({percent(self.zeros / self.count)})"]
        return [f"mean {number(self.mean)}", f"std {number(self.std)}", *zeros * bool(self.zeros)]

    @property
    def has_spread(self) -> bool:
        return self.minimum < self.maximum and self.dtype is not dtypes.bool

    def __str__(self) -> str:
        spread = [f"min {number(self.minimum)} {self.sparkline()} max {number(self.maximum)}"] * self.has_spread
        return ", ".join([*spread, *self.facts(), *(f"{count:,} {kind}" for kind, count in self.alarms().items())])


def number(value: float, digits: int = 4) -> str:
    """A value, short enough to read. Integers stay exact."""
    if isinstance(value, int):
        return str(value)
    return f"{value:.{digits}g}" if math.isfinite(value) else "NaN" if math.isnan(value) else f"{value:+}"


def percent(share: float) -> str:
    """A share that is never rounded to none or to all."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def describe(x: Tensor) -> Statistics:
    """A tensor's range, mean, deviation, histogram and counts of NaN, infinities and zeros. It is not downloaded."""
    if not isinstance(x, Tensor):
        raise TypeError(f"describe: expected a tensor, got {type_name(x)}")
    return describe_all([x])[0]


def describe_all(tensors: Sequence[Tensor]) -> list[Statistics]:
    """`describe` of each tensor, in one trip to the device. 64-bit integers take two more."""
    is_wide = [x.dtype is dtypes.int64 and x.numel() > 0 for x in tensors]
    narrow = iter(_describe_narrow([x for x, wide in zip(tensors, is_wide, strict=True) if not wide]))
    return [_describe_wide(x) if wide else next(narrow) for x, wide in zip(tensors, is_wide, strict=True)]


def _describe_wide(x: Tensor) -> Statistics:
    """The shaders' atomics have 32 bits. So the range is found first, and they get distances and bin numbers."""
    with looking("describing a tensor"):
        values = distinct(x)
        ends = [Download(each) for each in (values.amin(), values.amax(), (values == 0).sum())]
        low, high, zeros = (int(each.result()) for each in ends)
        width = (high - low) // BINS + 1
        middle = min(BINS // 2, high - low)  # from this bin's edge, no distance overflows
        distances = values - (low + middle * width)
        moments, bins = _describe_narrow([distances.float(), (distances // width).to(dtypes.int32)])
    repeats = x.numel() // values.numel()
    return dataclasses.replace(
        moments,
        shape=x.shape,
        dtype=x.dtype,
        minimum=low,
        maximum=high,
        mean=low + middle * width + moments.mean,
        zeros=zeros * repeats,
        histogram=tuple(count * repeats for count in bins.histogram),
        bin_width=width,
    )


def _describe_narrow(tensors: Sequence[Tensor]) -> list[Statistics]:
    if not tensors:
        return []
    with looking("describing a tensor"):
        reductions, words = [], 0
        for x in tensors:
            reductions.append(_Reduction(x, words))
            words = reductions[-1].end
        blank = np.zeros(words, np.int32)
        for reduction in reductions:
            blank[reduction.start : reduction.start + 2] = -(2**31)
        table = upload(blank, dtypes.int32)
        for reduction in reductions:
            reduction.launch(table)
        filled = download(table)
    return [reduction.result(filled) for reduction in reductions]


@contextmanager
def looking(what: str) -> Iterator[None]:
    """For dispatches that only look. Pending work goes first: fusing with it would take a new pipeline every time."""
    device = runtime.current()
    with device.lock, origin.phase(PHASE), no_grad():
        device.stream.refuse_in_capture(what)
        device.stream.flush()
        yield


def pieces(x: Tensor, most: int = 1 << 28) -> Iterator[tuple[Shape, Tensor]]:
    """Cuts x into views that each fit a binding and have at most `most` elements, and says where each starts."""
    if x.numel() <= most and fits_binding(x):
        yield from [((0,) * x.ndim, x)] if x.numel() else []
        return
    axis = max(range(x.ndim), key=lambda axis: (x.shape[axis] - 1) * (x.strides[axis] or 1))
    half = x.shape[axis] // 2 // 128 * 128 or x.shape[axis] // 2
    for first, length in ((0, half), (half, x.shape[axis] - half)):
        for starts, piece in pieces(narrowed(x, axis, first, length), most):
            yield (*starts[:axis], starts[axis] + first, *starts[axis + 1 :]), piece


def distinct(x: Tensor) -> Tensor:
    """x's elements in the order of memory, without the repeats of a broadcast."""
    axes = sorted(zip(x.strides, x.shape, strict=True), reverse=True)
    axes = [(stride, size) for stride, size in axes if stride or not size]
    return strided(x, tuple([size for _, size in axes]), tuple([stride for stride, _ in axes]))


def sweep(count: int) -> dict[str, int]:
    """The sizes for a shader whose threads stride over all of `count` elements, four at a time."""
    info = runtime.current().info
    threads = max(BINS, info.subgroup_size) if info.is_software else min(256, info.threads)
    turns = ceil_div(count, 4 * threads)
    groups = max(min(ceil_div(turns, 4), info.cores * (1 if info.is_software else 8)), ceil_div(turns, _MOST_TURNS))
    return {"count": count, "groups": groups, "THREADS": threads}


class _Reduction:
    """One tensor's part of the table: its record, and then the moments of each piece."""

    def __init__(self, x: Tensor, start: int) -> None:
        self.x, self.start, self.end = x, start, start + round_up(_HEADER + BINS, _WORDS)
        self.pieces = []
        for _, piece in pieces(distinct(x)):
            sizes = sweep(piece.numel())
            self.pieces.append((piece, sizes, self.end))
            self.end += round_up(3 * sizes["groups"], _WORDS)

    def launch(self, table: Tensor) -> None:
        is_float = self.x.dtype.is_floating_point
        kind: dict[str, Any] = {"VALUE": "float" if is_float else "int", "IS_FLOAT": is_float}
        for piece, sizes, _ in self.pieces:
            header = narrowed(table, 0, self.start, _HEADER)
            launch("inspect/range", "range", (sizes["groups"],), x=piece, record=header, **sizes, **kind)
        for piece, sizes, start in self.pieces:
            launch(
                "inspect/spread",
                "spread",
                (sizes["groups"],),
                x=piece,
                words=_HEADER + BINS,
                BINS=BINS,
                record=narrowed(table, 0, self.start, _HEADER + BINS),
                moments=narrowed(table, 0, start, 3 * sizes["groups"]),
                **sizes,
                **kind,
            )

    def result(self, table: np.ndarray) -> Statistics:
        x, record = self.x, table[self.start : self.start + _HEADER + BINS]
        if not self.pieces:
            return Statistics(x.shape, x.dtype)
        repeats = x.numel() // sum(sizes["count"] for _, sizes, _ in self.pieces)
        counts = [count * repeats for count in record.view(np.uint32).tolist()]
        nans, above, below, zeros = counts[2:6]
        special, histogram = (nans, above, below, zeros), counts[_HEADER:]
        if not any(histogram):
            return Statistics(x.shape, x.dtype, math.nan, math.nan, math.nan, math.nan, *special)

        parts = [table[start : start + 3 * sizes["groups"]] for _, sizes, start in self.pieces]
        n, means, squares = np.concatenate(parts).view(np.float32).astype(np.float64).reshape(-1, 3).T
        mean = float(n @ means / n.sum())
        std = math.sqrt((squares.sum() + n @ (means - mean) ** 2) / n.sum())
        keys = np.array([~record[0], record[1]])
        if x.dtype.is_floating_point:
            bits = np.where(keys < 0, keys ^ 0x7FFFFFFF, keys)
            low, high = bits.view(np.float32).tolist()
            unit = 2.0 ** (min(max(int((bits >> 23 & 0xFF).max()), 1), 253) - 127)  # undoes the shader's scale
            mean, std, width = mean * unit, std * unit, (high - low) / BINS
            histogram = histogram if width else histogram[:1]
        else:
            low, high = keys.tolist()
            mean, width = mean + low, (high - low) // BINS + 1
            histogram = histogram[: (high - low) // width + 1]
        mean = float(min(max(mean, low), high))
        return Statistics(x.shape, x.dtype, low, high, mean, std, *special, tuple(histogram), width)
