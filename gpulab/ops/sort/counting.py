"""Finding and counting values. Where their number sets a shape, the op waits for the device and cannot be captured."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.ops.creation import as_tensor, linspace, ones, read_size
from gpulab.ops.elementwise import operators
from gpulab.ops.elementwise.derived import lerp
from gpulab.ops.elementwise.operators import Operand
from gpulab.ops.indexing.lookup import MOST_SOURCES, as_indices
from gpulab.ops.joining import cat, stack
from gpulab.ops.sort.ordering import count_below, launch_threads, value_defines
from gpulab.ops.sort.scans import cumsum
from gpulab.ops.sort.sorting import argsort, sort
from gpulab.tensors.tensor import Tensor, allocate, axis_index, contiguous_strides

_FEW_BINS = 1024


def nonzero_positions(op: str, x: Tensor) -> Tensor:
    """Where the flattened tensor is not zero."""
    running = cumsum(x.detach().bool().reshape(x.numel()), 0, dtypes.int32)
    return count_below(op, running, 1, read_size(op, running[-1]) if x.numel() else 0)


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """A row of indices for each non-zero element, or a tuple of the columns. It cannot be captured."""
    flat, shape = nonzero_positions("nonzero", input), input.shape or (1,)
    columns = [(flat // place % size).long() for size, place in zip(shape, contiguous_strides(shape), strict=True)]
    return tuple(columns) if as_tuple else stack(columns, 1)[:, : input.ndim]


def argwhere(input: Tensor) -> Tensor:
    """`nonzero`."""
    return nonzero(input)


def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """`input` where the condition holds and `other` elsewhere. With neither, `nonzero(condition, as_tuple=True)`."""
    if input is None and other is None:
        return nonzero(condition, as_tuple=True)
    return operators.where(condition, input, other)  # type: ignore[arg-type]


def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in a sorted line: before its equals, or with `right` after them."""
    if side not in (None, "left", "right") or (side == "left" and right):
        raise ValueError(f"searchsorted: side must be 'left' or 'right' and agree with right={right}, got {side!r}")
    keys, values = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter), as_tensor(input)
    if keys.ndim != 1 and (not keys.ndim or keys.shape[:-1] != values.shape[:-1]):
        raise ValueError(f"searchsorted: shapes {keys.shape} and {values.shape} must agree except in their last axis")
    places, lines = allocate(values.shape, dtypes.int32 if out_int32 else dtypes.int64), math.prod(keys.shape[:-1])
    sizes = {"lines": lines, "size": keys.shape[-1], "count": values.numel() // max(lines, 1)}
    defines = value_defines(dtypes.promote(keys.dtype, values.dtype)) | {"RIGHT": right or side == "right"}
    launch_threads(
        "sort/search", "searchsorted", values.numel(), keys=keys, values=values, places=places, **sizes, **defines
    )
    return places


def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """`searchsorted` in one line of boundaries."""
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each element is among the test elements."""
    values, known = as_tensor(elements).detach(), sort(as_tensor(test_elements).detach().flatten()).values
    if not len(known):
        return values.new_full(values.shape, invert, dtype=dtypes.bool)
    nearest = known[searchsorted(known, values, out_int32=True).clamp(max=len(known) - 1)]
    return nearest != values if invert else nearest == values


def _totals(bins: int, indices: Tensor, weights: Tensor) -> Tensor:
    """A few bins are filled for each short part by itself, in shared memory, which spares a sort."""
    parts = ceil_div(len(indices), MOST_SOURCES)
    if parts < 2 or bins > _FEW_BINS:
        return weights.new_zeros(bins).scatter_add(0, indices, weights)
    whole = (parts - 1) * MOST_SOURCES
    totals = weights.new_zeros(parts - 1, bins).scatter_add(
        1, *(x[:whole].reshape(parts - 1, -1) for x in (indices, weights))
    )
    return totals.sum(0) + _totals(bins, indices[whole:], weights[whole:])


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each whole number from 0 on comes in a vector, or the sum of its weights. It cannot be captured."""
    indices = as_indices("bincount", input)
    if indices.ndim != 1 or (weights is not None and weights.shape != indices.shape):
        raise ValueError(f"bincount: needs a vector and as many weights, got shape {indices.shape}")
    lowest, highest = read_size("bincount", stack([indices.amin(), indices.amax()])) if len(indices) else (0, -1)
    if min(lowest, minlength) < 0:
        raise ValueError(f"bincount: cannot count a negative number, {min(lowest, minlength)}")
    each = ones(1, dtype=dtypes.int32).expand(len(indices)) if weights is None else weights.detach().float()
    totals = _totals(max(highest + 1, minlength), indices, each)
    return totals.long() if weights is None else totals


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Tensor


def _span(values: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """The range that is given, or else that of the values. One of no width gets a margin."""
    ends = values.aminmax() if given is None and len(values) else (values.new_full((), end) for end in given or (0, 1))
    low, high = ends
    return low - margin * (low == high), high + margin * (low == high)


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """How many elements lie in each of `bins` equal parts of [min, max], by default the elements' own range."""
    if bins < 1 or min > max:
        raise ValueError(f"histc: needs a bin or more and min <= max, got {bins}, {min} and {max}")
    values = input.detach().float().flatten()
    low, high = _span(values, None if min == max else (min, max), 1)
    inside = (values >= low) & (values <= high)
    places = ((operators.where(inside, values, low) - low) * bins / (high - low)).int().clamp(max=bins - 1)
    return _totals(bins, places, inside.int()).to(input.dtype)


def histogram(
    input: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """The count, or the summed weight, of the elements in so many equal bins or between given edges; and the edges."""
    values = input.detach().float().flatten()
    if (count := bins.numel() - 1 if isinstance(bins, Tensor) else bins) < 1:
        raise ValueError(f"histogram: needs a bin or more, got {count}")
    edges = bins.detach() if isinstance(bins, Tensor) else lerp(*_span(values, range, 0.5), linspace(0, 1, bins + 1))
    inside = (values >= edges[0]) & (values <= edges[-1])
    each = inside.int() if weight is None else operators.where(inside, weight.detach().float().flatten(), 0)
    totals = _totals(count, searchsorted(edges[1:-1], values, out_int32=True, right=True), each).float()
    return Histogram(totals / totals.sum() / edges.diff() if density else totals, edges)


def _runs(op: str, x: Tensor, dim: int | None, ordered: bool, inverse: bool, counts: bool) -> Any:
    """The first of each run of equal elements, or of equal slices along `dim`."""
    items = x.detach().flatten() if dim is None else x.detach().movedim(axis_index(op, dim, x.shape), 0)
    size, order = len(items), None
    rows = items.reshape(size, math.prod(items.shape[1:]))
    for column in reversed(rows.unbind(1)) if ordered else ():  # the sort is stable, so the last key goes first
        order = argsort(column) if order is None else order.gather(0, argsort(column.gather(0, order)))
    rows = rows if order is None else rows.index_select(0, order)
    is_first = cat([ones(min(size, 1), dtype=dtypes.bool), (rows[1:] != rows[:-1]).any(1)])
    starts = nonzero_positions(op, is_first)
    values = rows.index_select(0, starts).reshape(len(starts), *items.shape[1:])
    results = [values if dim is None else values.movedim(0, dim)]
    if inverse:
        runs = cumsum(is_first, 0) - 1
        runs = runs if order is None else runs.scatter(0, order, runs)
        results.append(runs.reshape(x.shape) if dim is None else runs)
    if counts:
        results.append(starts.diff(append=starts.new_full((1,), size)).long())
    return tuple(results) if len(results) > 1 else results[0]


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, in order; then where each went, and how many there were of each.

    It cannot be captured.
    """
    return _runs("unique", input, dim, True, return_inverse, return_counts)


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """`unique` that merges only neighbours."""
    return _runs("unique_consecutive", input, dim, False, return_inverse, return_counts)
