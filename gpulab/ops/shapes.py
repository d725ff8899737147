"""Views: other shapes of the same memory, made without a dispatch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpulab.arithmetic import ceil_div
from gpulab.dtypes import DType
from gpulab.graph import mode, record, record_linear
from gpulab.ops.creation import integers, zeros
from gpulab.ops.elementwise.operators import clone
from gpulab.ops.mirrors import can_mirror, mirrored
from gpulab.ops.regions import region_gradient, region_of
from gpulab.runtime.compiler.views import regroup
from gpulab.tensors.mapping import apply, copy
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
    if mode.recording and x.requires_grad:
        record(name, view, (x,), lambda g: (backward(g),), differentiable=True)
    return link_to_base(x, view)


def link_to_base(x: Tensor, view: Tensor) -> Tensor:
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
    regions = region_of(view), region_of(base)

    def backward(g: Tensor) -> tuple[Tensor]:
        return (region_gradient(g, *regions),)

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


def reshape(input: Tensor, *shape: Any) -> Tensor:
    """The same elements in another shape, where one size may be -1. It is a view if the strides allow."""
    return _reshape(input, _new_shape("reshape", input.shape, integers("reshape", shape)))


def _reshape(x: Tensor, new: Shape) -> Tensor:
    old = x.shape
    if (strides := _new_strides(old, x.strides, new)) is None:
        return _reshape(clone(x), new)
    return as_view("reshape", x, strided(x, new, strides), lambda g: _reshape(g, old))


def view(x: Tensor, *size: Any, dtype: DType | None = None) -> Tensor:
    """`reshape` whose result always shares changes with x. Given a type of the same size, x's bits as that type."""
    if dtype is not None or (len(size) == 1 and isinstance(size[0], DType)):
        if (dtype := dtype or size[0]).itemsize != x.dtype.itemsize:
            raise ValueError(f"view: {x.dtype} and {dtype} differ in size")
        return x if dtype is x.dtype else Tensor(x.storage, dtype, x.shape, x.strides, x.offset)
    new = _new_shape("view", x.shape, integers("view", size))
    if _new_strides(x.shape, x.strides, new) is not None:
        return _reshape(x, new)
    if not can_mirror(x):
        raise ValueError(f"view: strides {x.strides} of shape {x.shape} do not allow it; use reshape")
    return _reshape(mirrored(x), new)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Joins a run of axes into one."""
    first, last = axis_index("flatten", start_dim, input.shape), axis_index("flatten", end_dim, input.shape)
    if first > last:
        raise ValueError(f"flatten: axis {start_dim} comes after axis {end_dim} in shape {input.shape}")
    return _reshape(input, (*input.shape[:first], math.prod(input.shape[first : last + 1]), *input.shape[last + 1 :]))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Splits one axis into several."""
    axis = axis_index("unflatten", dim, input.shape)
    sizes = _new_shape("unflatten", input.shape[axis : axis + 1], integers("unflatten", (sizes,)))
    return _reshape(input, (*input.shape[:axis], *sizes, *input.shape[axis + 1 :]))


def squeeze(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """Removes axes of size one: all, or those among `dim`."""
    axes = (
        range(input.ndim)
        if dim is None
        else [axis_index("squeeze", d, input.shape) for d in integers("squeeze", (dim,))]
    )
    return reshape(input, [size for axis, size in enumerate(input.shape) if size != 1 or axis not in axes])


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Adds an axis of size one."""
    axis = axis_index("unsqueeze", dim, (*input.shape, 1))
    return _reshape(input, (*input.shape[:axis], 1, *input.shape[axis:]))


def permute(input: Tensor, *dims: Any) -> Tensor:
    """The axes in another order."""
    order = [axis_index("permute", dim, input.shape) for dim in integers("permute", dims)]
    if sorted(order) != list(range(input.ndim)):
        raise ValueError(f"permute: {tuple(order)} is not an order of the axes of shape {input.shape}")
    return _permute(input, order)


def _permute(x: Tensor, order: list[int]) -> Tensor:
    return as_view("permute", x, permuted(x, order), lambda g: _permute(g, sorted(order, key=order.__getitem__)))


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swaps two axes."""
    a, b = axis_index("transpose", dim0, input.shape), axis_index("transpose", dim1, input.shape)
    order = list(range(input.ndim))
    if a != b:
        order[a], order[b] = b, a
    return _permute(input, order)


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`."""
    return transpose(input, axis0, axis1)


def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Moves one axis, or several, to other places."""
    if isinstance(source, int) and isinstance(destination, int):
        moves = [(axis_index("movedim", destination, input.shape), axis_index("movedim", source, input.shape))]
        order = [axis for axis in range(input.ndim) if axis != moves[0][1]]
    else:
        places, axes = (
            [axis_index("movedim", dim, input.shape) for dim in integers("movedim", (dims,))]
            for dims in (destination, source)
        )
        if not len(set(places)) == len(places) == len(axes) == len(set(axes)):
            raise ValueError(f"movedim: {source} and {destination} must name equally many axes, each once")
        moves, order = sorted(zip(places, axes, strict=True)), [axis for axis in range(input.ndim) if axis not in axes]
    for place, axis in moves if input.ndim else ():
        order.insert(place, axis)
    return _permute(input, order)


def expand(input: Tensor, *size: Any) -> Tensor:
    """The input repeated along axes of size one and new leading axes, without a copy. A size of -1 stays as it is."""
    wanted = integers("expand", size)
    own = (1,) * (len(wanted) - input.ndim) + input.shape
    shape = tuple(size if new == -1 else new for size, new in zip(own, wanted, strict=False))
    if len(own) != len(wanted) or any(new < 0 or size not in (1, new) for size, new in zip(own, shape, strict=True)):
        raise ValueError(f"expand: cannot expand shape {input.shape} to {wanted}")
    return as_view("expand", input, expanded(input, shape), lambda g: g)


def sliced(x: Tensor, cut: Callable[[Tensor], Tensor]) -> Tensor:
    """The part of x that `cut`, a function that autograd does not record, views."""
    shape = x.shape

    def spread(g: Tensor) -> Tensor:
        whole = allocate(shape, g.dtype) if g.numel() == math.prod(shape) else zeros(shape, dtype=g.dtype)
        copy(g, out=cut(whole))
        return whole

    return as_view("slice", x, cut(x), lambda g: record_linear("slice_grad", g, spread, cut))


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` positions of one axis, from `start`."""
    axis = axis_index("narrow", dim, input.shape)
    start, length = integers("narrow", (start, length))
    first = start + input.shape[axis] if start < 0 else start
    if not 0 <= first <= first + length <= input.shape[axis]:
        raise IndexError(f"narrow: {length} from {start} does not fit axis {dim} of shape {input.shape}")
    return sliced(input, lambda whole: narrowed(whole, axis, first, length))


def concatenated(parts: Sequence[Tensor | None], sizes: Sequence[int], axis: int, out: Tensor) -> Tensor:
    """Fills `out` with the parts along an axis. None stands for zeros."""
    for part, size, end in zip(parts, sizes, itertools.accumulate(sizes), strict=True):
        target = narrowed(out, axis, end - size, size)
        apply("copy", 0 if part is None else part, dtype=out.dtype, out=target, name="cat")
    return record("cat", out, parts, lambda g: _split(g, sizes, axis), differentiable=True)


def split(tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive parts of an axis: of one size, but for the last, or of the given sizes."""
    axis, shape, step = axis_index("split", dim, tensor.shape), tensor.shape, split_size_or_sections
    if not shape:
        raise ValueError("split: needs a tensor with an axis")
    if isinstance(step, (tuple, list)):
        sizes = list(integers("split", (step,)))
    elif (most := integers("split", (step,))[0]) > 0:
        sizes = [min(most, shape[axis] - start) for start in range(0, max(shape[axis], 1), most)]
    else:
        sizes = [most]
    if sum(sizes) != shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"split: cannot cut axis {dim} of shape {shape} into {step}")
    return _split(tensor, sizes, axis)


def _split(x: Tensor, sizes: Sequence[int], axis: int) -> tuple[Tensor, ...]:
    shape, dtype = x.shape, x.dtype
    parts = [narrowed(x, axis, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]
    strides = dense_strides(shape, x.strides)  # so that a gradient goes back through a transpose without a copy

    def backward(*gradients: Tensor | None) -> tuple[Tensor]:
        return (concatenated(gradients, sizes, axis, allocate(shape, dtype, strides)),)

    record("split", parts, (x,), backward, differentiable=True)
    return tuple(link_to_base(x, part) for part in parts)


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`split` into at most `chunks` equal parts."""
    if chunks < 1:
        raise ValueError(f"chunk: needs at least one chunk, got {chunks}")
    size = input.shape[axis_index("chunk", dim, input.shape)] if input.ndim else 1
    return split(input, ceil_div(size, chunks) or [0] * chunks, dim)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view for each position of an axis, without that axis."""
    return tuple(
        squeeze(part, dim) for part in split(input, [1] * input.shape[axis_index("unbind", dim, input.shape)], dim)
    )


def iterate(x: Tensor) -> Iterator[Tensor]:
    return iter(unbind(x) if len(x) else ())
