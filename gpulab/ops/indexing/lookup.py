"""Reading and writing rows by index: the two ops, each the other's gradient, behind all indexing by tensors.

A table is [*lines, rows, width], its indices are [*lines, count], and what they pick is [*lines, count, width].
"""

from __future__ import annotations

import functools
import math
from typing import Any

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, power_of_two_above
from gpulab.graph import record, record_linear
from gpulab.ops.creation import arange, as_tensor
from gpulab.ops.sort.ordering import OPERATIONS, THREADS, count_below, launch_threads, sort_lines, value_defines
from gpulab.runtime import device as runtime
from gpulab.tensors import fault
from gpulab.tensors.launch import fits_binding, launch
from gpulab.tensors.mapping import TILED_COUNT, apply, copy, fill
from gpulab.tensors.tensor import Tensor, allocate, dense_strides, expanded, narrowed, permuted

MOST_SOURCES = 1 << 15  # that one thread may have to add without block sums, and that scatter.comp's sums can hold
_CHUNK = MOST_SOURCES // 2  # of partition.comp at most: a piece of collect.comp may be nearly two chunks long
_SHORTEST_CHUNK = 4096
_NARROW = 8  # up to this width, taking rows apart costs less than sorting their indices
_MOST_COLLECTED = 3072  # cells of one tile: larger tiles have longer runs
_PARTITION_THREADS, _COLLECT_THREADS, _COLLECT_UNROLL = 512, 256, 4


def as_indices(op: str, indices: Any) -> Tensor:
    indices = as_tensor(indices, dtypes.int64 if isinstance(indices, (list, tuple)) and not indices else None)
    if not indices.dtype.is_integer:
        raise TypeError(f"{op}: indices must be integers, got {indices.dtype}")
    return indices


def checked(op: str, indices: Tensor, bound: int, from_end: bool = False) -> Tensor:
    """The indices counted from the front. One that is out of range raises IndexError at the next read."""
    out = allocate(indices.shape, dtypes.int32)
    _check(op, indices, checked=out, bound=bound, FROM_END=from_end)
    return out


def _check(op: str, indices: Tensor, **arguments: Any) -> None:
    count = indices.numel()
    launch_threads("indexing/check", op, ceil_div(count, 4), indices=indices, count=count, **arguments)


def require(op: str, holds: Tensor, rule: str) -> None:
    """Raises ValueError at the next read unless every element is true. Until then no weight is updated."""
    _check(op, ~holds, bound=1, FROM_END=False, fault_site=_rule_site(f"{op}: {rule}"))


@functools.cache
def _rule_site(message: str) -> int:
    return fault.add_site(lambda *_: ValueError(message))


def halves(size: int) -> list[tuple[int, int]]:
    return [(0, size // 2), (size // 2, size - size // 2)]


def _long_line_axis(x: Tensor) -> int | None:
    return next((axis for axis in range(x.ndim - 2) if x.shape[axis] > 1), None)


def _read(op: str, table: Tensor, indices: Tensor, out: Tensor, first: int, all_rows: int) -> Tensor:
    rows, width, count, last = *table.shape[-2:], indices.shape[-1], indices.ndim - 1
    if (axis := _long_line_axis(out)) is not None and not fits_binding(table, out):
        for place in halves(out.shape[axis]):
            own_table, own_indices, own_out = (narrowed(x, axis, *place) for x in (table, indices, out))
            _read(op, own_table, own_indices, own_out, first, all_rows)
    elif count > 1 and not fits_binding(out):
        for place in halves(count):
            _read(op, table, narrowed(indices, last, *place), narrowed(out, last, *place), first, all_rows)
    elif rows > 1 and not fits_binding(table):
        parts = [
            _read(
                op, narrowed(table, last, start, size), indices, allocate(out.shape, out.dtype), first + start, all_rows
            )
            for start, size in halves(rows)
        ]
        apply("add", *parts, dtype=out.dtype, kinds=[value_defines(out.dtype)["VALUE"]] * 3, out=out, name=op)
    else:
        launch_threads(
            "indexing/take",
            op,
            indices.numel() * ceil_div(width, 4),
            table=table,
            indices=indices,
            y=out,
            lines=math.prod(indices.shape[:-1]),
            count=count,
            rows=rows,
            width=width,
            first=first,
            all_rows=all_rows,
            LINES_FIRST=out.strides[-2] > width,
            **value_defines(out.dtype),
        )
    return out


def _sum_sources(op: str, source: Tensor, order: Tensor, starts: Tensor, out: Tensor, **options: Any) -> Tensor:
    """Runs put.comp, in parts if a binding cannot hold `out`."""
    count, width, rows, last = *source.shape[-2:], out.shape[-2], out.ndim - 2
    if rows > 1 and not fits_binding(out):
        for first, size in halves(rows):
            base = options.get("base")
            part = options | {"base": None if base is None else narrowed(base, last, first, size)}
            _sum_sources(
                op, source, order, narrowed(starts, last, first, size + 1), narrowed(out, last, first, size), **part
            )
        return out
    overwrite, software = options["OVERWRITE"], runtime.current().info.is_software
    threads_x = min(power_of_two_above(ceil_div(width, 4)), 32)
    threads_y = 1 if overwrite or software else min(power_of_two_above(count // rows // 4), 32)
    threads_x = min(threads_x, THREADS // threads_y)
    lines = math.prod(out.shape[:-2])
    launch(
        "indexing/put",
        op,
        (ceil_div(lines * rows * threads_x * threads_y, THREADS), ceil_div(width, 4 * threads_x)),
        source.numel(),
        source=source,
        order=order,
        starts=starts,
        y=out,
        lines=lines,
        count=count,
        rows=rows,
        bounds=rows + 1,
        width=width,
        THREADS=THREADS,
        THREADS_X=threads_x,
        THREADS_Y=threads_y,
        UNROLL=4 if count > rows and not software else 1,
        **value_defines(out.dtype),
        **({"block": 1, "block_count": 0} | options),
    )
    return out


def _suits_scatter(base: Tensor | None, source: Tensor, out: Tensor, operation: str) -> bool:
    """Whether the rows are single elements, and few enough that each part of them can go through all the sources."""
    rows, count, width = out.shape[-2], *source.shape[-2:]
    is_short = 0 < count <= MOST_SOURCES and rows > 0 and (rows - 1) // _cells() * count <= 8 * rows
    return width == 1 and is_short and _has_atomics(out, operation) and fits_binding(base, source, out)


def _suits_partition(base: Tensor | None, source: Tensor, out: Tensor, operation: str) -> bool:
    """Whether the rows are narrow, and the sources so many that grouping them by tile beats sorting them."""
    count, width = source.shape[-2:]
    return width <= _NARROW and count * width > _CHUNK and _has_atomics(out, operation) and fits_binding(base, out)


def _has_atomics(out: Tensor, operation: str) -> bool:
    return out.dtype is not dtypes.int64 and operation != "prod"


def _cells(most: int = 2048) -> int:
    """How many elements a workgroup keeps in cells.glsl, at 12 bytes each."""
    return min(runtime.current().info.shared_bytes // 16, most) // 4 * 4


def _along_memory(x: Tensor, axis: int) -> Tensor:
    """A copy if x is large and its neighbours along the axis lie apart."""
    is_spread = x.shape[axis] > 1 and x.strides[axis] > math.prod(x.shape[axis + 1 :])
    return copy(x) if is_spread and x.numel() >= TILED_COUNT else x


def _scatter(op: str, base: Tensor | None, indices: Tensor, source: Tensor, out: Tensor, **defines: Any) -> Tensor:
    info, count, rows, last = runtime.current().info, indices.shape[-1], out.shape[-2], out.ndim - 2
    lines, parts = math.prod(out.shape[:-2]), ceil_div(rows, _cells())
    tile_rows = ceil_div(rows, 4 * parts) * 4
    tile_lines = max(min(_cells() // max(tile_rows, count), lines // info.cores), 1)
    launch(
        "indexing/scatter",
        op,
        (ceil_div(lines, tile_lines) * parts,),
        source.numel(),
        source=_along_memory(source, last),
        indices=_along_memory(indices, last),
        base=None if base is None else _along_memory(base, last),
        y=out,
        lines=lines,
        count=count,
        rows=rows,
        parts=parts,
        THREADS=min(256, info.threads),
        TILE_LINES=tile_lines,
        TILE_ROWS=tile_rows,
        **value_defines(out.dtype),
        **defines,
    )
    return out


def _most_chunks() -> int:
    """How many runs collect.comp has room for beside its cells, at 8 bytes each. A power of two."""
    return power_of_two_above(_cells() + 1) // 8


def _fits_partition(source: Tensor) -> bool:
    """Whether a line has few enough chunks, and a binding holds the 8-byte entries."""
    is_short = math.prod(source.shape[-2:]) <= _CHUNK * _most_chunks()
    return is_short and fits_binding(allocate(source.shape, dtypes.int64))


def _partition(op: str, base: Tensor | None, indices: Tensor, source: Tensor, out: Tensor, **defines: Any) -> Tensor:
    """Groups the sources by the tile of `out` that they land in, and then combines each tile's in shared memory."""
    info, cells, lines = runtime.current().info, _cells(_MOST_COLLECTED), math.prod(out.shape[:-2])
    count, (rows, width) = indices.shape[-1], out.shape[-2:]
    indices, source = (_along_memory(x, out.ndim - 2) for x in (indices, source))
    base = None if base is None else _along_memory(base, out.ndim - 2)
    elements, tiles = count * width, ceil_div(rows * width, cells)
    # Long chunks give long runs, which use whole cache lines. Short ones fill the device when the sources are few.
    wanted = max(lines * elements // info.cores, ceil_div(elements, _most_chunks()), _SHORTEST_CHUNK)
    chunk = min(power_of_two_above(wanted), _CHUNK)
    chunks = ceil_div(elements, chunk)
    starts, entries = allocate((lines, chunks, tiles + 1), dtypes.int32), allocate((lines, elements), dtypes.int64)
    common: dict[str, Any] = {"source": source, "starts": starts, "entries": entries, "elements": elements}
    common |= {"lines": lines, "chunks": chunks, "bounds": tiles + 1, "CHUNK": chunk, "CELLS": cells}
    common |= value_defines(out.dtype) | defines
    threads = min(_PARTITION_THREADS, info.threads)
    runs = threads * min(ceil_div(tiles + 1, threads), info.shared_bytes // (4 * threads) - 2)
    sizes: dict[str, Any] = {"count": count, "rows": rows, "WIDTH": width, "RUNS": runs, "THREADS": threads}
    launch("indexing/partition", f"{op}_partition", (lines * chunks,), indices=indices, **sizes, **common)

    common |= {"earlier": starts.sum(1, dtype=dtypes.int32), "size": rows * width, "RUNS": power_of_two_above(chunks)}
    common |= {"THREADS": min(_COLLECT_THREADS, info.threads), "UNROLL": _COLLECT_UNROLL}
    # Each workgroup of collect.comp reads one tile's start in every chunk, so those should be neighbours.
    common["starts"] = copy(permuted(starts, (0, 2, 1)), name=f"{op}_starts")
    pieces = allocate((lines, chunks, cells), dtypes.int32)
    launch("indexing/collect", f"{op}_pieces", (lines * chunks,), new_pieces=pieces, LATER_PIECES=True, **common)
    common |= {"pieces": pieces, "base": base}
    launch("indexing/collect", op, (lines * tiles,), source.numel(), y=out, LATER_PIECES=False, **common)
    return out


def _defines(operation: str) -> dict[str, Any]:
    return {"OVERWRITE": operation == "overwrite", "OPERATION": OPERATIONS.get(operation, 0)}


def _write(op: str, base: Tensor | None, indices: Tensor, source: Tensor, out: Tensor, operation: str) -> Tensor:
    """Indices that are out of range are left out."""
    count, last = indices.shape[-1], indices.ndim - 1
    if not source.numel() or not out.numel():
        return fill(out, 0) if base is None else copy(base, out=out)
    partitioned = _suits_partition(base, source, out, operation) and not _suits_scatter(base, source, out, operation)
    if count > 1 and not (fits_binding(source) and (not partitioned or _fits_partition(source))):
        for place, target in zip(halves(count), (allocate(out.shape, out.dtype), out), strict=True):
            base = _write(op, base, narrowed(indices, last, *place), narrowed(source, last, *place), target, operation)
        return out
    if partitioned:
        return _partition(op, base, indices, source, out, **_defines(operation))
    if _suits_scatter(base, source, out, operation):
        return _scatter(op, base, indices, source, out, CHECK=False, **_defines(operation))
    ordered, order = sort_lines(f"{op}_sort", indices, count)
    options: dict[str, Any] = {"base": base, **_defines(operation)}
    if count > MOST_SOURCES and operation != "overwrite":
        block = math.isqrt(count)
        lead, block_count = indices.shape[:-1], count // block
        borders = expanded(arange(0, block * block_count + 1, block, dtypes.int32), (*lead, block_count + 1))
        blocks = allocate((*lead, block_count, source.shape[-1]), dtypes.compute_type(out.dtype))
        options |= {"blocks": _sum_sources(op, source, order, borders, blocks, **_defines(operation))}
        options |= {"block": block, "block_count": block_count}
    return _sum_sources(op, source, order, count_below(f"{op}_sort", ordered, 0, out.shape[-2] + 1), out, **options)


def take_rows(op: str, table: Tensor, indices: Tensor, frozen_row: int | None = None) -> Tensor:
    """The rows that the indices pick. `frozen_row` gets no gradient."""
    shape, dtype = table.shape, table.dtype
    picked = (*indices.shape, shape[-1])
    in_step = shape[-1] == 1 and 0 not in indices.strides  # single elements are laid out as their indices are
    out = allocate(picked, dtype, dense_strides(picked, (*indices.strides, 1)) if in_step else None)
    _read(op, table, indices, out, 0, shape[-2])

    def backward(g: Tensor, indices: Tensor) -> tuple[Tensor]:
        def add_up(g: Tensor) -> Tensor:
            rows = indices if frozen_row is None else indices.long().masked_fill(indices == frozen_row, -1)
            return _write(f"{op}_grad", None, rows, g, allocate(shape, dtype), "sum")

        def take(table: Tensor) -> Tensor:
            rows = take_rows(op, table, indices)
            return rows if frozen_row is None else rows.masked_fill((indices == frozen_row).unsqueeze(-1), 0)

        return (record_linear(f"{op}_grad", g, add_up, take),)

    return record(op, out, (table,), backward, (indices,), differentiable=True)


def reduce_rows(op: str, table: Tensor, indices: Tensor, source: Tensor, operation: str) -> Tensor:
    """`put_rows` for "overwrite" or an operation of combine.glsl, outside the autograd graph."""
    out = allocate(table.shape, table.dtype)
    if _suits_scatter(table, source, out, operation):
        return _scatter(op, table, indices, source, out, CHECK=True, **_defines(operation))
    return _write(op, table, checked(op, indices, table.shape[-2]), source, out, operation)


def put_rows(op: str, table: Tensor, indices: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    """The table with each source row added to, or put in place of, the row that its index names. The last one wins."""
    out, source_shape = reduce_rows(op, table, indices, source, "sum" if accumulate else "overwrite"), source.shape

    def backward(g: Tensor, indices: Tensor) -> tuple[Any, ...]:
        def untouched() -> Tensor:
            return g if accumulate else put_rows(f"{op}_grad", g, indices, g.new_zeros(source_shape), False)

        return untouched, lambda: take_rows(f"{op}_grad", g, indices)

    return record(op, out, (table, source), backward, (indices,), differentiable=True)
