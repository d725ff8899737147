"""Views: other shapes of the same memory, made without a dispatch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpulab.arithmetic import ceil_div
from gpulab.graph import mode, record, record_linear
from gpulab.ops.creation import integers, zeros
from gpulab.ops.elementwise.operators import clone
from gpulab.runtime.compiler.views import regroup
from gpulab.tensors.mapping import apply, copy, fill
from gpulab.tensors.tensor import (
    Shape,
    Tensor,
    allocate,
    axis_index,
    collapsed,
    contiguous_strides,
    dense_strides,
    expanded,
    lies_in_order,
    narrowed,
    permuted,
    strided,
)


def as_view(name: str, x: Tensor, view: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
    """Enters a view of x in the autograd graph. It remembers its base, so a change in place of either reaches both."""
    return _link(x, record(name, view, (x,), lambda g: (backward(g),), differentiable=True))


def _link(x: Tensor, view: Tensor) -> Tensor:
    if mode.recording:
        view.base = x if x.base is None else x.base
        view.base_node = view.base.node
    return view


def region_finder(base: Tensor, view: Tensor) -> tuple[Callable[..., Tensor], Callable[[Tensor], Tensor]]:
    """One function that allocates a tensor laid out like `base`, and one that finds in it what `view` is in `base`."""
    layout, region = (base.shape, base.strides), (view.shape, view.strides, view.offset - base.offset)
    return lambda dtype: allocate(layout[0], dtype, layout[1]), lambda twin: strided(twin, *region)


def refresh_view_history(view: Tensor) -> None:
    """Ties a view to its base again, after the base was changed in place."""
    base = view.base
    assert base is not None
    distinct = tuple(1 if stride == 0 else size for size, stride in zip(view.shape, view.strides, strict=True))
    make_twin, find = region_finder(base, strided(view, distinct, view.strides))

    def spread(g: Tensor) -> Tensor:
        twin = fill(make_twin(g.dtype), 0)
        copy(g, out=find(twin))
        return twin

    def backward(g: Tensor) -> tuple[Tensor]:
        g = g.sum_to_size(distinct)
        return (record_linear("view_grad", g, spread, lambda whole: find(copy(whole, out=make_twin(whole.dtype)))),)

    view.base_node, view.node, view._requires_grad = base.node, None, False
    before, mode.recording = mode.recording, True
    record("view", view, (base,), backward, differentiable=True)
    mode.recording = before


@functools.lru_cache(maxsize=4096)
def _new_shape(op: str, old: Shape, sizes: Shape) -> Shape:
    shape, known, count = sizes, -math.prod(sizes), math.prod(old)
    if sizes.count(-1) == 1 and known > 0:
        shape = tuple([count // known if size == -1 else size for size in sizes])
    if math.prod(shape) != count or min(shape, default=0) < 0:
        raise ValueError(f"{op}: cannot turn shape {old} into {sizes}")
    return shape


@functools.lru_cache(maxsize=4096)
def _new_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    """The strides that show the same elements in a new shape, if there are any."""
    if lies_in_order(old, strides):
        return contiguous_strides(new)
    groups = regroup(collapsed(old, strides), new)
    if groups is None or any(len(dims) > 1 for dims in groups):
        return None
    return tuple([dims[0][1] if dims else 1 for dims in groups])


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """`reshape` with no checks, outside the autograd graph."""
    strides = _new_strides(x.shape, x.strides, shape)
    return strided(copy(x), shape, contiguous_strides(shape)) if strides is None else strided(x, shape, strides)


def reshape(x: Tensor, *shape: Any) -> Tensor:
    """The same elements in another shape, where one size may be -1. It is a view if the strides allow."""
    return _reshape(x, _new_shape("reshape", x.shape, integers("reshape", shape)))


def _reshape(x: Tensor, new: Shape) -> Tensor:
    old = x.shape
    if (strides := _new_strides(old, x.strides, new)) is None:
        return _reshape(clone(x), new)
    return as_view("reshape", x, strided(x, new, strides), lambda g: _reshape(g, old))


def view(x: Tensor, *shape: Any) -> Tensor:
    """`reshape` that never copies."""
    if _new_strides(x.shape, x.strides, _new_shape("view", x.shape, integers("view", shape))) is None:
        raise ValueError(f"view: strides {x.strides} of shape {x.shape} do not allow it; use reshape")
    return reshape(x, *shape)


def contiguous(x: Tensor) -> Tensor:
    """x itself if it lies in row-major order, and otherwise a copy that does."""
    return x if x.is_contiguous() else clone(x)


def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Joins a run of axes into one."""
    first, last = axis_index("flatten", start_dim, x.shape), axis_index("flatten", end_dim, x.shape)
    if first > last:
        raise ValueError(f"flatten: axis {start_dim} comes after axis {end_dim} in shape {x.shape}")
    return _reshape(x, (*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Splits one axis into several."""
    axis = axis_index("unflatten", dim, x.shape)
    sizes = _new_shape("unflatten", x.shape[axis : axis + 1], integers("unflatten", (sizes,)))
    return _reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """Removes axes of size one: all, or those among `dim`."""
    axes = range(x.ndim) if dim is None else [axis_index("squeeze", d, x.shape) for d in integers("squeeze", (dim,))]
    return reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


def unsqueeze(x: Tensor, dim: int) -> Tensor:
    """Adds an axis of size one."""
    axis = axis_index("unsqueeze", dim, (*x.shape, 1))
    return _reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def permute(x: Tensor, *dims: Any) -> Tensor:
    """The axes in another order."""
    order = [axis_index("permute", dim, x.shape) for dim in integers("permute", dims)]
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"permute: {tuple(order)} is not an order of the axes of shape {x.shape}")
    return _permute(x, order)


def _permute(x: Tensor, order: list[int]) -> Tensor:
    return as_view("permute", x, permuted(x, order), lambda g: _permute(g, sorted(order, key=order.__getitem__)))


def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swaps two axes."""
    a, b = axis_index("transpose", dim0, x.shape), axis_index("transpose", dim1, x.shape)
    return permute(x, [b if axis == a else a if axis == b else axis for axis in range(x.ndim)])


def movedim(x: Tensor, source: int, destination: int) -> Tensor:
    """Moves one axis to another place."""
    order = list(range(x.ndim))
    moved, place = axis_index("movedim", source, x.shape), axis_index("movedim", destination, x.shape)
    if order:
        order.insert(place, order.pop(moved))
    return permute(x, order)


def expand(x: Tensor, *sizes: Any) -> Tensor:
    """x repeated along axes of size one and new leading axes, without a copy. A size of -1 stays as it is."""
    wanted = integers("expand", sizes)
    own = (1,) * (len(wanted) - x.ndim) + x.shape
    shape = tuple(size if new == -1 else new for size, new in zip(own, wanted, strict=False))
    if len(own) != len(wanted) or any(new < 0 or size not in (1, new) for size, new in zip(own, shape, strict=True)):
        raise ValueError(f"expand: cannot expand shape {x.shape} to {wanted}")
    return as_view("expand", x, expanded(x, shape), lambda g: g)


def sliced(x: Tensor, cut: Callable[[Tensor], Tensor]) -> Tensor:
    """The part of x that `cut`, a function that autograd does not record, views."""
    shape = x.shape

    def spread(g: Tensor) -> Tensor:
        whole = zeros(shape, dtype=g.dtype)
        copy(g, out=cut(whole))
        return whole

    return as_view("slice", x, cut(x), lambda g: record_linear("slice_grad", g, spread, cut))


def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` positions of one axis, from `start`."""
    axis = axis_index("narrow", dim, x.shape)
    first = start + x.shape[axis] if start < 0 else start
    if not 0 <= first <= first + length <= x.shape[axis]:
        raise IndexError(f"narrow: {length} from {start} does not fit axis {dim} of shape {x.shape}")
    return sliced(x, lambda whole: narrowed(whole, axis, first, length))


def concatenated(parts: Sequence[Tensor | None], sizes: Sequence[int], axis: int, out: Tensor) -> Tensor:
    """Fills `out` with the parts along an axis. None stands for zeros."""
    for part, size, end in zip(parts, sizes, itertools.accumulate(sizes), strict=True):
        target = narrowed(out, axis, end - size, size)
        apply("copy", 0 if part is None else part, dtype=out.dtype, out=target, name="cat")
    return record("cat", out, parts, lambda g: _split(g, sizes, axis), differentiable=True)


def split(x: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive parts of an axis: of one size, but for the last, or of the given sizes."""
    axis, shape, step = axis_index("split", dim, x.shape), x.shape, split_size_or_sections
    if isinstance(step, int):
        sizes = [min(step, shape[axis] - start) for start in range(0, max(shape[axis], 1), step)] if step > 0 else [-1]
    else:
        sizes = list(step)
    if sum(sizes) != shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"split: cannot cut axis {dim} of shape {shape} into {step}")
    return _split(x, sizes, axis)


def _split(x: Tensor, sizes: Sequence[int], axis: int) -> tuple[Tensor, ...]:
    shape, dtype = x.shape, x.dtype
    parts = [narrowed(x, axis, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]
    strides = dense_strides(shape, x.strides)  # so that a gradient goes back through a transpose without a copy

    def backward(*gradients: Tensor | None) -> tuple[Tensor]:
        return (concatenated(gradients, sizes, axis, allocate(shape, dtype, strides)),)

    record("split", parts, (x,), backward, differentiable=True)
    return tuple(_link(x, part) for part in parts)


def chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into at most `chunks` equal parts."""
    if chunks < 1:
        raise ValueError(f"chunk: needs at least one chunk, got {chunks}")
    return split(x, max(ceil_div(x.shape[axis_index("chunk", dim, x.shape)], chunks), 1), dim)


def unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view for each position of an axis, without that axis."""
    return tuple(squeeze(part, dim) for part in split(x, [1] * x.shape[axis_index("unbind", dim, x.shape)], dim))


def iterate(x: Tensor) -> Iterator[Tensor]:
    return iter(unbind(x) if len(x) else ())
