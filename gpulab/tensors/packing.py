"""Lays tensors end to end in one buffer, so that one dispatch can work on them all."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from gpulab.arithmetic import round_up
from gpulab.runtime import device as runtime
from gpulab.tensors.mapping import copy, fill
from gpulab.tensors.repeating import repeatable
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Shape, Tensor, allocate, contiguous_strides, lies_in_order, strided

CHUNK = 128  # elements. Each tensor starts on a chunk, so no two share a binding's first bytes.
_AT_ONCE = 256  # tensors, whose copies and fills stay within one plan
_MANY, _SMALL = 64, 1024  # tensors, and their mean size, for which one fill of everything beats a fill of each gap


def owns_storage(x: Tensor) -> bool:
    return math.prod(x.shape) * x.dtype.itemsize == x.storage.nbytes and lies_in_order(x.shape, x.strides)


def starts(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Where each tensor begins when they are packed, and lastly where they end."""
    return _starts(tuple([x.shape for x in tensors]))


@functools.lru_cache(maxsize=256)
def _starts(shapes: tuple[Shape, ...]) -> tuple[int, ...]:
    return 0, *itertools.accumulate(round_up(math.prod(shape), CHUNK) for shape in shapes)


def batches(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Groups of tensors of one type, each as many as a binding holds."""
    limit = min(runtime.current().info.binding_bytes, 1 << 30) // 4 - 2 * CHUNK  # their state is float32
    groups: list[list[Tensor]] = []
    for dtype in dict.fromkeys(x.dtype for x in tensors):
        room = 0
        for x in tensors:
            if x.dtype is dtype and (size := round_up(x.numel(), CHUNK)):
                if size > room:
                    groups.append([])
                    room = limit
                groups[-1].append(x)
                room -= size
    return groups


def packed_view(tensors: Sequence[Tensor]) -> Tensor | None:
    """The flat tensor that covers these, if they already lie packed."""
    first, offsets = tensors[0].storage, starts(tensors)
    dtype = tensors[0].dtype
    for x, offset in zip(tensors, offsets, strict=False):
        if x.storage.buffer is not first.buffer or x.storage.start != first.start + offset * dtype.itemsize:
            return None
    nbytes = offsets[-1] * dtype.itemsize
    if first.start + nbytes > first.buffer.nbytes or not all(map(owns_storage, tensors)):
        return None
    return Tensor(Storage(first.device, first.buffer, first.start, nbytes), dtype, (offsets[-1],), (1,))


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Moves tensors that own their storage into one flat tensor, with zeros between. Their views move with them.

    For values that are still pending, fusion removes the copy: the shader that makes them stores them here.
    """
    if (flat := packed_view(tensors)) is not None:
        return flat
    flat = gather(tensors)
    for x, start in zip(tensors, starts(tensors), strict=False):
        x.storage.move(flat.storage.buffer, start * x.dtype.itemsize)
    return flat


def gather(tensors: Sequence[Tensor]) -> Tensor:
    """A packed copy of tensors, which stay where they are."""
    offsets = starts(tensors)
    flat = allocate((offsets[-1],), tensors[0].dtype)
    for first in range(0, len(tensors), _AT_ONCE):
        _copy_into(strided(flat, flat.shape, (1,), offsets[first]), *tensors[first : first + _AT_ONCE])
    return flat


def scatter(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    """Copies changes back from what `gather` or `pack_gradients` gave, unless the tensors lie there."""
    for x, start in zip(tensors, starts(tensors), strict=False):
        if x.storage.buffer is not flat.storage.buffer:
            copy(strided(flat, x.shape, contiguous_strides(x.shape), start), out=x, name="unpack")


@repeatable
def _copy_into(flat: Tensor, *tensors: Tensor) -> None:
    offsets = starts(tensors)
    if all_zeroed := len(tensors) >= _MANY and offsets[-1] <= len(tensors) * _SMALL:
        fill(strided(flat, (offsets[-1],), (1,)), 0, "padding")
    for x, (start, end) in zip(tensors, itertools.pairwise(offsets), strict=True):
        if not all_zeroed and (gap := end - start - x.numel()):
            fill(strided(flat, (gap,), (1,), end - gap), 0, "padding")
        copy(x, out=strided(flat, x.shape, contiguous_strides(x.shape), start), name="pack")


def pack_gradients(parameters: Sequence[Tensor]) -> Tensor:
    """Packs the gradients of parameters that all have one. Those that a captured function writes are only copied."""
    gradients, seen = [], set()
    for parameter in parameters:
        gradient = parameter.grad
        assert gradient is not None
        if gradient.storage in seen or not owns_storage(gradient):
            gradient = parameter.grad = copy(gradient)
        seen.add(gradient.storage)
        gradients.append(gradient)
    if any(gradient.storage.buffer.replayed for gradient in gradients) and packed_view(gradients) is None:
        return gather(gradients)
    return pack(gradients)
