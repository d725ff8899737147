"""Moves the casts of weights from the start of a recorded step into the optimiser's shader at the end of the last one.

A recording is known whole, so this is a rewriting of its dispatches that neither ops nor autograd see. The half copy
is current for as long as nothing but such replays has written the weights' buffer, and is otherwise cast again first.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from gpulab import dtypes
from gpulab.arithmetic import ceil_div
from gpulab.dtypes import DType
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.dispatch import Dispatch
from gpulab.runtime.compiler.views import POSITIONS, View
from gpulab.runtime.memory.pool import ALIGNMENT, Buffer
from gpulab.tensors.mapping import copy
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Tensor, allocate, collapsed, narrowed
from gpulab.tensors.transfer import upload


class _Cast(NamedTuple):
    position: int  # among the dispatches
    result: Buffer
    dtype: DType
    elements: range  # of the weights that its update sees


class HalfWeights:
    """Some of the weights that one dispatch updates, in a half type. It keeps whole workgroups' shares, end to end."""

    def __init__(self, buffer: Buffer, weights: View, dtype: DType, share: int, runs: frozenset[range]) -> None:
        self.buffer, self.offset = buffer, weights.offset
        is_kept = np.zeros(ceil_div(weights.count, share), bool)
        for run in runs:
            is_kept[run.start // share : ceil_div(run.stop, share)] = True
        places = np.where(is_kept, (is_kept.cumsum() - 1) * share, -1)
        self.starts = {run: int(places[run.start // share]) + run.start % share for run in runs}
        self.places = upload(places, dtypes.int32)
        self.halves = allocate((int(is_kept.sum()) * share,), dtype)
        self.current_at = -1  # the count of the buffer's writes

    def refresh(self) -> None:
        """Casts the weights again if anything else has written them. No work may be pending."""
        if self.current_at == self.buffer.writes:
            return
        device = runtime.current()
        storage = Storage(device, self.buffer, 0, self.buffer.nbytes)
        for run, start in self.starts.items():
            weights = Tensor(storage, dtypes.float32, (len(run),), (1,), self.offset + run.start)
            copy(weights, out=narrowed(self.halves, 0, start, len(run)), name="cast")
        device.stream.flush()
        self.current_at = self.buffer.writes


# Recordings of one step for several shapes of batch share a copy.
_shared: weakref.WeakValueDictionary[object, HalfWeights] = weakref.WeakValueDictionary()


def keep_half_weights(
    dispatches: list[Dispatch], swapped: Collection[Buffer]
) -> tuple[list[Dispatch], list[HalfWeights]]:
    """The dispatches without the casts that updates can take over, and the copies that those then write.

    Each replay binds other memory in place of the `swapped` buffers.
    """
    dispatches, kept = dispatches.copy(), []
    homes: dict[Buffer, tuple[Buffer, int]] = {}
    dropped = set()
    for position, casts in _casts_by_update(dispatches, swapped).items():
        update = dispatches[position]
        weights = _updated_weights(update)
        assert weights is not None
        casts = [cast for cast in casts if cast.dtype is casts[0].dtype]
        share, runs = 4 * dict(update.call.values)["THREADS"], frozenset(cast.elements for cast in casts)
        key = update.buffers[weights.buffer], weights._replace(buffer=0), casts[0].dtype, share, runs
        kept.append(half := _shared.get(key) or _shared.setdefault(key, HalfWeights(*key)))
        dispatches[position] = _writing(update, half)
        homes |= {cast.result: (half.halves.storage.buffer, half.starts[cast.elements]) for cast in casts}
        dropped |= {cast.position for cast in casts}
    return [_moved(each, homes) for i, each in enumerate(dispatches) if i not in dropped], kept


def _casts_by_update(dispatches: list[Dispatch], swapped: Collection[Buffer]) -> dict[int, list[_Cast]]:
    """The casts of weights that one update alone changes, after the last use of the cast. Keys are positions."""
    writes: dict[Buffer, list[tuple[int, View]]] = defaultdict(list)
    last_use: dict[Buffer, int] = {}
    reused = set()  # fusion removes any other cast, and then a copy would only take memory
    for position, (call, buffers, _) in enumerate(dispatches):
        last_use |= dict.fromkeys(buffers, position)
        for view in call.written():
            writes[buffers[view.buffer]].append((position, view))
        for slot, operand in zip(call.shader.slots, call.operands, strict=False):
            if "reused" in slot.qualifiers and _is_in_memory(operand):
                reused.add(buffers[operand.buffer])

    found = defaultdict(list)
    for position, source, view, result, dtype in _whole_casts(dispatches):
        is_temporary = not result.holders and result.address is None and len(writes[result]) == 1
        if not is_temporary or result not in reused or source.address is None or source in swapped:
            continue
        writers = [i for i, written in writes[source] if view.overlaps(written._replace(buffer=view.buffer))]
        if len(writers) != 1 or writers[0] < last_use[result]:
            continue
        weights = _updated_weights(dispatches[writers[0]])
        if weights is not None and dispatches[writers[0]].buffers[weights.buffer] is source:
            first = view.offset - weights.offset
            is_aligned = first * dtype.itemsize % ALIGNMENT == 0  # as its readers expect of a buffer of its own
            if weights.dtype is view.dtype and is_aligned and first >= 0 and view.end <= weights.end:
                found[writers[0]].append(_Cast(position, result, dtype, range(first, first + view.count)))
    return found


def _whole_casts(dispatches: list[Dispatch]) -> Iterator[tuple[int, Buffer, View, Buffer, DType]]:
    """Of each that fills a buffer with halves of neighbouring floats: its position, input, result and type."""
    for position, (call, buffers, _) in enumerate(dispatches):
        if call.function == "copy" and len(inputs := call.read()) == 1:
            (view,), (out,) = inputs, call.written()
            result = buffers[out.buffer]
            is_cast = view.dtype is dtypes.float32 and out.dtype in (dtypes.float16, dtypes.bfloat16)
            if is_cast and view.is_contiguous and out.is_contiguous and 2 * view.count == result.nbytes:
                yield position, buffers[view.buffer], view, result, out.dtype


def _is_in_memory(operand: object) -> TypeGuard[View]:
    return isinstance(operand, View) and operand.buffer != POSITIONS


def _operands(dispatch: Dispatch) -> dict[str, Any]:
    return {slot.name: each for slot, each in zip(dispatch.call.shader.slots, dispatch.call.operands, strict=False)}


def _updated_weights(dispatch: Dispatch) -> View | None:
    """If the shader is built on optim/update.glsl."""
    operands = _operands(dispatch)
    return operands["weights"] if dispatch.call.shader.built_in and "half_weights" in operands else None


def _writing(update: Dispatch, half: HalfWeights) -> Dispatch:
    call, buffers, origin = update
    operands = _operands(update)
    for name, x in (("half_places", half.places), ("half_weights", half.halves)):
        operands[name] = View(len(buffers), x.dtype, 0, collapsed(x.shape, x.strides))
        buffers += (x.storage.buffer,)
    values = dict(call.values) | {"half_count": half.halves.numel()}
    return Dispatch(call._replace(operands=tuple(operands.values()), values=tuple(values.items())), buffers, origin)


def _moved(dispatch: Dispatch, homes: dict[Buffer, tuple[Buffer, int]]) -> Dispatch:
    """The dispatch with some buffers replaced by others, from an element on."""
    call, buffers, origin = dispatch
    if homes.keys().isdisjoint(buffers):
        return dispatch
    buffers, starts = zip(*(homes.get(buffer, (buffer, 0)) for buffer in buffers), strict=True)
    operands = (x._replace(offset=x.offset + starts[x.buffer]) if _is_in_memory(x) else x for x in call.operands)
    return Dispatch(call._replace(operands=tuple(operands)), buffers, origin)
