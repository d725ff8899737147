"""Lays tensors end to end in one buffer, so that one dispatch can work on them all.

Each is padded to whole chunks. The padding of weights is zeroed once. That of gradients is new at every step and holds
anything, since zeroing it would take a dispatch for each: whoever reads it masks it, by `filled` or `unpadded`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from gpulab import dtypes
from gpulab.arithmetic import round_up
from gpulab.runtime import device as runtime
from gpulab.runtime.cache import WeighedCache
from gpulab.runtime.per_device import PerDevice
from gpulab.tensors.mapping import apply, copy, fill, positions
from gpulab.tensors.repeating import repeatable
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Shape, Tensor, allocate, contiguous_strides, lies_in_order, strided
from gpulab.tensors.transfer import upload

CHUNK = 128  # elements. Each tensor starts on a chunk, so no two share a binding's first bytes.
_AT_ONCE = 256  # tensors, whose copies and fills stay within one plan
_REMEMBERED_BYTES, _LEAST_BYTES = 16 << 20, 1 << 14  # of the tables that `filled` keeps, and what one counts as


def owns_storage(x: Tensor) -> bool:
    return math.prod(x.shape) * x.dtype.itemsize == x.storage.nbytes and lies_in_order(x.shape, x.strides)


def starts(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Where each tensor begins when they are packed, and lastly where they end."""
    return _starts(tuple([x.shape for x in tensors]))


@functools.lru_cache(maxsize=256)
def _starts(shapes: tuple[Shape, ...]) -> tuple[int, ...]:
    return 0, *itertools.accumulate(round_up(math.prod(shape), CHUNK) for shape in shapes)


@PerDevice
def _tables() -> WeighedCache[tuple[Shape, ...], Tensor]:
    return WeighedCache(_REMEMBERED_BYTES)


def filled(tensors: Sequence[Tensor]) -> Tensor | None:
    """How many elements of each chunk are no padding when these are packed, or None if there is no padding."""
    shapes = tuple([x.shape for x in tensors])
    if (table := _tables().get(shapes)) is not None:
        return table
    offsets = _starts(shapes)
    if offsets[-1] == sum(map(math.prod, shapes)):
        return None
    counts = np.full(offsets[-1] // CHUNK, CHUNK, np.uint8)
    for shape, end in zip(shapes, offsets[1:], strict=True):
        if rest := math.prod(shape) % CHUNK:
            counts[end // CHUNK - 1] = rest
    with runtime.current().stream.tracing(None):
        return _tables().add(shapes, upload(counts, dtypes.uint8), max(counts.nbytes, _LEAST_BYTES))


def unpadded(flat: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Packed tensors with zeros for padding. Fusion puts this into the loads of the shader that reads it."""
    if (counts := filled(tensors)) is None:
        return flat
    shape = len(counts), CHUNK
    operands = strided(flat, shape, (CHUNK, 1)), positions(shape, (0, 1)), strided(counts, shape, (1, 0))
    masked = apply("unpadded", *operands, dtype=flat.dtype, kinds=("float", "int", "int", "float"))
    return strided(masked, flat.shape, (1,))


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


def pack(tensors: Sequence[Tensor], zeroed: bool = True) -> Tensor:
    """Moves tensors that own their storage into one flat tensor. Their views move with them.

    For values that are still pending, fusion removes the copy: the shader that makes them stores them here.
    """
    if (flat := packed_view(tensors)) is not None:
        return flat
    flat = gather(tensors, zeroed)
    for x, start in zip(tensors, starts(tensors), strict=False):
        x.storage.move(flat.storage.buffer, start * x.dtype.itemsize)
    return flat


def gather(tensors: Sequence[Tensor], zeroed: bool = True) -> Tensor:
    """A packed copy of tensors, which stay where they are."""
    offsets = starts(tensors)
    flat = allocate((offsets[-1],), tensors[0].dtype)
    if zeroed:
        _zero_padding(flat, tensors)
    for first in range(0, len(tensors), _AT_ONCE):
        _copy_into(strided(flat, flat.shape, (1,), offsets[first]), *tensors[first : first + _AT_ONCE])
    return flat


def scatter(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    """Copies changes back from what `gather` or `pack_gradients` gave, unless the tensors lie there."""
    for x, start in zip(tensors, starts(tensors), strict=False):
        if x.storage.buffer is not flat.storage.buffer:
            copy(strided(flat, x.shape, contiguous_strides(x.shape), start), out=x, name="unpack")


def _zero_padding(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    for x, end in zip(tensors, starts(tensors)[1:], strict=True):
        if gap := -x.numel() % CHUNK:
            fill(strided(flat, (gap,), (1,), end - gap), 0, "padding")


@repeatable
def _copy_into(flat: Tensor, *tensors: Tensor) -> None:
    for x, start in zip(tensors, starts(tensors), strict=False):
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
        flat = gather(gradients, zeroed=False)
    else:
        flat = pack(gradients, zeroed=False)
    if flat.storage.device.stream.listeners:  # such as the NaN hunt, which looks at whole operands
        _zero_padding(flat, gradients)
    return flat
