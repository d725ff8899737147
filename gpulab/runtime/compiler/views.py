"""The arithmetic of strided views. Offsets and strides count elements, and strides are never negative."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from gpulab.arithmetic import round_up
from gpulab.dtypes import DType
from gpulab.runtime.memory.pool import ALIGNMENT

Dims = tuple[tuple[int, int], ...]  # a size and a stride for each axis, outermost first

POSITIONS = -1  # the buffer whose every element holds its own index; it takes no memory


class View(NamedTuple):
    """An ordered run of a buffer's elements. It has no shape: views that visit the same elements in turn are equal."""

    buffer: int
    dtype: DType
    offset: int
    dims: Dims

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(size for size, _ in self.dims)

    @property
    def is_broadcast(self) -> bool:
        return any(stride == 0 for _, stride in self.dims)

    @property
    def is_contiguous(self) -> bool:
        return not self.dims or (len(self.dims) == 1 and self.dims[0][1] == 1)

    @property
    def end(self) -> int:
        """The byte after the last element."""
        return (self.offset + extent(self.dims)) * self.dtype.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """The bytes that a binding of this view covers."""
        first, end = self.offset, self.offset + extent(self.dims)
        return first * self.dtype.itemsize // ALIGNMENT * ALIGNMENT, round_up(end * self.dtype.itemsize, 16)

    def overlaps(self, other: View) -> bool:
        if self.buffer != other.buffer or self.buffer == POSITIONS:
            return False
        (start, end), (other_start, other_end) = self.span, other.span
        return start < other_end and other_start < end

    def shares_elements(self, other: View) -> bool:
        """Like `overlaps`, but false of views that only interleave, as the q, k and v columns of one matrix do."""
        if not self.overlaps(other):
            return False
        for period in {stride for _, stride in self.dims if stride} if self.dtype is other.dtype else ():
            (start, end), (other_start, other_end) = self._residues(period), other._residues(period)
            if max(end, other_end) <= period and (end <= other_start or other_end <= start):
                return False
        return True

    def _residues(self, period: int) -> tuple[int, int]:
        """The range that holds every element's position, less multiples of the period."""
        start = self.offset % period
        return start, start + extent(dim for dim in self.dims if dim[1] % period)


def extent(dims: Iterable[tuple[int, int]]) -> int:
    """How many elements lie from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in dims)


def collapse(dims: Iterable[tuple[int, int]]) -> Dims:
    """The fewest axes that visit the same elements in the same order."""
    kept: list[tuple[int, int]] = []
    for size, stride in dims:
        if size == 1:
            continue
        if kept and kept[-1][1] == size * stride:
            kept[-1] = kept[-1][0] * size, stride
        else:
            kept.append((size, stride))
    return tuple(kept)


@functools.lru_cache(maxsize=8192)
def regroup(dims: Dims, sizes: tuple[int, ...]) -> tuple[Dims, ...] | None:
    """Shares the axes out among indices of the given sizes, or None if an axis cannot be cut where it must be."""
    left = list(dims)
    groups = []
    for wanted in reversed(sizes):
        group = []
        while wanted > 1:
            if not left:
                return None
            size, stride = left.pop()
            if size > wanted and size % wanted == 0:
                left.append((size // wanted, stride * wanted))
                size = wanted
            elif wanted % size:
                return None
            group.append((size, stride))
            wanted //= size
        groups.append(tuple(reversed(group)))
    return None if left else tuple(reversed(groups))


def select(view: View, offset: int, dims: Dims) -> View | None:
    """The elements of `view` at the positions that `offset` and `dims` visit, if they form a view themselves."""
    axes = view.dims or ((1, 0),)
    places = [math.prod(size for size, _ in axes[axis + 1 :]) for axis in range(len(axes))]
    digits = [offset // place % size for place, (size, _) in zip(places, axes, strict=True)]
    start = view.offset + sum(digit * stride for digit, (_, stride) in zip(digits, axes, strict=True))
    picked = []
    for count, step in reversed(dims):
        while count > 1 and step:
            axis = next(axis for axis, place in enumerate(places) if place <= step)
            size, stride = axes[axis]
            if step % places[axis]:
                return None
            hop = step // places[axis]
            run = count if (count - 1) * hop < size else size // hop
            if run < count and (size % hop or count % run or axis == 0):
                return None
            digits[axis] += (run - 1) * hop
            picked.append((run, hop * stride))
            count, step = count // run, step * run
        picked.append((count, 0))
    if any(digit >= size for digit, (size, _) in zip(digits, axes, strict=True)):
        return None  # a carry from one axis into the next
    return View(view.buffer, view.dtype, start, collapse(reversed(picked)))


def positions_within(inner: View, outer: View) -> View | None:
    """For each element of `inner`, when `outer` visits it; None unless `outer` is a gapless run that holds them all."""
    places = [math.prod(size for size, _ in outer.dims[axis + 1 :]) for axis in range(len(outer.dims))]
    by_stride = sorted(zip(outer.dims, places, strict=True), key=lambda axis: -axis[0][1])
    in_memory = outer._replace(dims=collapse(dim for dim, _ in by_stride))
    offset = inner.offset - outer.offset
    inside = offset >= 0 and offset + extent(inner.dims) <= outer.count
    if not (in_memory.is_contiguous and inside and inner[:2] == outer[:2]):
        return None
    inverse = View(POSITIONS, outer.dtype, 0, collapse((size, place) for (size, _), place in by_stride))
    return select(inverse, offset, inner.dims)
