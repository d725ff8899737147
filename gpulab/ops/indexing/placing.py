"""Other ways to pick and place elements, each a few lines on `gather` and `scatter`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpulab import dtypes
from gpulab.graph import record, record_linear
from gpulab.ops.arranging import broadcast_tensors
from gpulab.ops.elementwise.operators import Operand, times, where
from gpulab.ops.indexing.gather_scatter import gather, index_select, scatter, scatter_add, scatter_with
from gpulab.ops.indexing.lookup import as_indices, checked, reduce_rows, require
from gpulab.ops.indexing.subscripts import Selection
from gpulab.ops.reductions import attains
from gpulab.ops.sort.counting import nonzero_positions
from gpulab.ops.sort.ordering import count_below
from gpulab.tensors.mapping import broadcast_shapes
from gpulab.tensors.tensor import Tensor, axis_index


def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements of the flattened tensor that the indices name."""
    return input.flatten()[as_indices("take", index).long()]


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, where the other axes broadcast and a negative index counts from the end."""
    x, index = (input.flatten(), indices.flatten()) if dim is None else (input, indices)
    axis = axis_index("take_along_dim", dim or 0, x.shape)
    if x.ndim != index.ndim:
        raise ValueError(f"take_along_dim: shapes {x.shape} and {index.shape} need the same number of axes")
    others = broadcast_shapes(
        "take_along_dim", *((*each.shape[:axis], 1, *each.shape[axis + 1 :]) for each in (x, index))
    )
    wanted = [-1 if own == axis else size for own, size in enumerate(others)][: x.ndim]
    index = checked(
        "take_along_dim", as_indices("take_along_dim", index), x.shape[axis] if x.ndim else 1, from_end=True
    )
    return gather(x.expand(wanted), axis, index.expand(wanted))


def _spread(op: str, x: Tensor, dim: int, index: Tensor, source: Any = None) -> Tensor:
    """A vector of positions of an axis, as the index that `scatter` takes."""
    axis, index = axis_index(op, dim, x.shape), as_indices(op, index)
    shape = (*x.shape[:axis], index.numel(), *x.shape[axis + 1 :])
    if index.ndim > 1 or (source is not None and (source.shape or (1,)) != shape):
        given = "" if source is None else f" and a source of shape {source.shape}"
        raise ValueError(f"{op}: an index of shape {index.shape}{given} cannot fill axis {dim} of shape {x.shape}")
    return index.reshape(index.numel(), *[1] * (len(shape) - 1 - axis)).expand(shape)


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Operand = 1) -> Tensor:
    """The input with each slice of `source` along an axis added at the position that `index` names."""
    return scatter_add(input, dim, _spread("index_add", input, dim, index, source), times(source, alpha))


def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """The input with each slice of `source` along an axis put at the position that `index` names."""
    return scatter(input, dim, _spread("index_copy", input, dim, index, source), source)


def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """The input with `value` at the positions of an axis that `index` names."""
    axis = axis_index("index_fill", dim, input.shape)
    named = input.new_zeros(input.shape[axis : axis + 1] or 1, dtype=dtypes.bool)
    if input.numel():
        named[as_indices("index_fill", index).long()] = True
    return input.masked_fill(named.reshape(input.shape[axis : axis + 1] + (1,) * (input.ndim - 1 - axis)), value)


def index_put_(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """`input[indices] = values`. With `accumulate` they are added, once for each time that a place is named."""
    key = tuple(slice(None) if each is None else each for each in indices)
    if accumulate:
        Selection(input, key).write(values, accumulate=True)
    else:
        input[key] = values
    return input


def index_put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    """`index_put_` on a copy."""
    return index_put_(input.clone(), indices, values, accumulate)


def _reduced(operation: str, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    def put(op: str, table: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        return reduce_rows(op, table, indices, rows, operation)

    return scatter_with("scatter_reduce", put, x.detach(), dim, index, source.detach())


def _scattered_extreme(operation: str, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    def backward(g: Tensor, x: Tensor, source: Tensor, index: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        own, given = attains(x, out), attains(source, gather(out.detach(), dim, index))
        share = g / scatter_add(own.float(), dim, index, given.float()).clamp(min=1)
        return where(own, share, 0), where(given, gather(share, dim, index), 0)

    out = _reduced(operation, x, dim, index, source)
    return record("scatter_reduce", out, (x, source), backward, (x, source, index, out), differentiable=True)


def _scattered_product(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    def backward(g: Tensor, x: Tensor, source: Tensor, index: Tensor) -> list[Tensor]:
        own, given = (where(each == 0, 1.0, each.float()) for each in (x, source))
        rest = g * _reduced("prod", own, dim, index, given)
        zeros = scatter_add((x == 0).int(), dim, index, (source == 0).int())
        return [  # a factor's gradient is the others' product, unless one of those is zero
            where(zeros == (x == 0), rest / own, 0),
            where(gather(zeros, dim, index) == (source == 0), gather(rest, dim, index) / given, 0),
        ]

    return record("scatter_reduce", _reduced("prod", x, dim, index, source), (x, source), backward, (x, source, index))


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter` that combines what lands in one place by "sum", "mean", "prod", "amax" or "amin"."""
    lowest, highest = dtypes.limits(input.dtype)
    identities = {"sum": 0, "mean": 0, "prod": 1, "amax": lowest, "amin": highest}
    if reduce not in identities:
        raise ValueError(f"scatter_reduce: reduce must be one of {', '.join(identities)}; got {reduce!r}")
    if not index.numel():
        return scatter_add(input, dim, index, src)
    base = input if include_self else scatter(input, dim, index, identities[reduce])
    if reduce in ("sum", "mean"):
        total = scatter_add(base, dim, index, src)
        if reduce == "sum":
            return total
        counts = scatter_add(input.new_full(input.shape, include_self, dtype=dtypes.int32), dim, index, 1).clamp(min=1)
        return (total / counts if input.dtype.is_floating_point else total // counts).to(input.dtype)
    fits = src.ndim == index.ndim and src.shape != index.shape
    source = (src[tuple(map(slice, index.shape))] if fits else src).to(input.dtype)
    if reduce == "prod":
        return _scattered_product(base, dim, index, source)
    return _scattered_extreme(reduce, base, dim, index, source)


def _check_mask(op: str, mask: Tensor) -> None:
    if mask.dtype is not dtypes.bool:
        raise TypeError(f"{op}: the mask must be bool, got {mask.dtype}")


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements where the mask is true. It cannot be captured."""
    _check_mask("masked_select", mask)
    x, mask = broadcast_tensors(input, mask)
    picked = index_select(x.detach().flatten(), 0, nonzero_positions("masked_select", mask))

    def backward(g: Tensor, mask: Tensor) -> tuple[Tensor]:
        return (masked_scatter(g.new_zeros(mask.shape), mask, g),)

    return record("masked_select", picked, (x,), backward, (mask,), differentiable=True)


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The input with the elements of `source`, one after another, where the mask is true."""
    _check_mask("masked_scatter", mask)
    x, mask = broadcast_tensors(input, mask)
    size, count = x.numel(), source.numel()
    running = mask.flatten().cumsum(0, dtypes.int32)
    require("masked_scatter", running[-1:] <= count, "the source has fewer elements than the mask has places")
    if not size or not count:
        return x.clone()

    def spread(values: Tensor) -> Tensor:
        return index_select(values, 0, (running - 1).clamp(0, count - 1))  # what lands outside the mask is dropped

    def collect(g: Tensor) -> Tensor:
        places = count_below("masked_scatter_grad", running, 1, count)
        return where(places < size, index_select(g, 0, places.clamp(max=size - 1)), 0)

    return where(
        mask, record_linear("masked_scatter", source.flatten().to(x.dtype), spread, collect).reshape(x.shape), x
    )
