"""Gives a dispatch's operands the shapes that they have in the user's code."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpulab.inspect.anomaly.known_shapes import OpCall
from gpulab.inspect.anomaly.operands import access, tensor_over, views
from gpulab.inspect.anomaly.owners import Owner, owner_at
from gpulab.inspect.values.heatmaps import worst_index
from gpulab.inspect.values.statistics import describe, distinct
from gpulab.ops.shapes import reshaped
from gpulab.runtime.compiler.dispatch import Dispatch
from gpulab.runtime.compiler.views import View
from gpulab.tensors.mapping import Layout, copy
from gpulab.tensors.tensor import Tensor, allocate, narrowed, strided


class Work(NamedTuple):
    """A dispatch, with the call of an op that it is a part of."""

    dispatch: Dispatch
    op: OpCall | None

    @property
    def users_op(self) -> OpCall | None:
        return self.op and self.op.outermost

    def tensor(self, position: int) -> Tensor:
        """An operand as the shader visits it."""
        view = views(self.dispatch.call)[position]
        return tensor_over(self.dispatch.buffers[view.buffer], view)

    def known(self, position: int, is_written: bool, op: OpCall | None = None) -> Tensor | None:
        """An operand as the op was given it, or returned it."""
        view, op = views(self.dispatch.call)[position], op or self.op
        layout = None if op is None else op.find(self.dispatch.buffers[view.buffer], view, is_written)
        return None if layout is None else _laid_out(self.tensor(position), layout)


def in_known_shape(works: Sequence[Work], work: Work, position: int) -> Tensor:
    """An operand of one of these dispatches."""
    x, is_written = work.tensor(position), access(work.dispatch.call, position) != "input"
    known = work.known(position, is_written, work.users_op)
    for is_later in (is_written, not is_written):
        known = _counterpart(works, work, x, is_later) if known is None else known
    if known is None and not is_written and describe(x).nans:
        known = _source_of_nans(work)
    known = work.known(position, is_written) if known is None else known
    if known is None or describe(known).is_broken != describe(x).is_broken:
        return _in_own_shape(work.dispatch, position, x)
    return known


def earlier_in_known_shape(works: Sequence[Work], work: Work, position: int, old: Tensor) -> Tensor:
    """`old` has what an operand held before it was overwritten, in the order in which the shader visits it."""
    x, now = work.tensor(position), in_known_shape(works, work, position)
    if (now.storage.buffer, now.offset, now.numel()) != (x.storage.buffer, x.offset, x.numel()):
        return old
    return strided(copy(old, out=allocate(x.shape, x.dtype, x.strides)), now.shape, now.strides)


def for_one_weight(operands: list[Tensor], result: Tensor, owners: list[Owner]) -> tuple[list[Tensor], Owner] | None:
    """An update or a clipping takes many weights end to end. These are its operands' parts for the one that failed."""
    packed = [x.shape == result.shape and x.strides == (1,) for x in operands]
    if result.ndim != 1 or not any(packed):
        return None
    (position,) = worst_index(result)
    for x in (x for x, is_packed in zip(operands[::-1], packed[::-1], strict=True) if is_packed):
        owner = owner_at(owners, x, position)
        if owner is not None and owner.start >= x.offset and owner.tensor.numel() < len(x):
            start, count, shape = owner.start - x.offset, owner.tensor.numel(), owner.tensor.shape
            pairs = zip(operands, packed, strict=True)
            return [reshaped(narrowed(x, 0, start, count), shape) if is_packed else x for x, is_packed in pairs], owner
    return None


def _laid_out(x: Tensor, layout: Layout) -> Tensor:
    return strided(x, layout.shape, layout.strides, layout.offset - x.offset)


def _counterpart(works: Sequence[Work], work: Work, x: Tensor, is_later: bool) -> Tensor | None:
    """For a tensor that stays inside an op, but is one element-wise step before or after one that does not.

    That gives its shape to a product that still lacks its bias, and stands in for a copy with padded channels.
    """
    found: list[Tensor | None] = []
    for each in works if work.op is not None else ():
        call = each.dispatch.call
        if call.function is None or each.users_op is not work.users_op or 1 not in (both := views(call)):
            continue
        own, other = (1, 0) if is_later else (0, 1)
        part, known = each.tensor(own), each.known(other, is_later, work.users_op)
        if part.storage.buffer is not x.storage.buffer:
            continue
        if known is None or known.numel() != both[other].count:
            found.append(None)
        elif both[0].dims == both[1].dims and distinct(part).numel() == known.numel() == distinct(x).numel():
            found.append(strided(part, known.shape, known.strides))
        elif call.function == "copy" and known.dtype is x.dtype:
            found.append(known)
    return found[0] if len(found) == 1 else None


def _source_of_nans(work: Work) -> Tensor | None:
    """It stands in for a rearranged copy, such as a transposed convolution's filters."""
    held = {(buffer, layout) for ref, layout in (work.users_op.given if work.users_op else ()) if (buffer := ref())}
    given = [_laid_out(tensor_over(buffer, View(0, layout.dtype, 0, ())), layout) for buffer, layout in held]
    spoiled = [x for x in given if describe(x).nans]
    return spoiled[0] if len(spoiled) == 1 else None


def _in_own_shape(dispatch: Dispatch, position: int, x: Tensor) -> Tensor:
    """For what the user never sees: the shape that the buffer was made for, or that the shader names."""
    call, layout = dispatch.call, x.storage.buffer.layout
    whole = distinct(x).nbytes == x.storage.buffer.nbytes
    if layout is not None and whole and math.prod(layout[0]) == distinct(x).numel():
        return Tensor(x.storage, x.dtype, *layout)
    if call.function is None and call.shader.has_accessors:
        sizes = call.shader.slots[position].sizes(dict(call.values))
        return reshaped(x, tuple(size for size in sizes if size != 1))
    return x
