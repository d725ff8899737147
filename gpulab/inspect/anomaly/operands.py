"""The operands of a recorded dispatch: as tensors again, and as host summaries for a report."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gpulab.inspect.text import place_label
from gpulab.inspect.values.heatmaps import Element, HeatMap, element, heat_map, worst_index
from gpulab.inspect.values.statistics import Statistics, describe, distinct
from gpulab.ops.shapes import reshaped
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.dispatch import Call, Dispatch
from gpulab.runtime.compiler.views import POSITIONS, View
from gpulab.runtime.memory.pool import Buffer
from gpulab.runtime.origin import Origin
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Tensor

_ROWS = _COLUMNS = 64


@dataclass(frozen=True)
class Operand:
    """A tensor as the dispatch saw it. `made_at` says where its memory was first written.

    `worst` is its first NaN or infinity, or else its value furthest from zero. The heat map has the first axis down
    its rows, which is usually the example, and all the others across.
    """

    name: str
    statistics: Statistics
    worst: Element
    heat_map: HeatMap
    made_at: str

    @classmethod
    def of(cls, dispatch: Dispatch, position: int, x: Tensor) -> Operand:
        x = in_own_shape(dispatch, position, x)
        flat = reshaped(x, (x.shape[0], x.numel() // x.shape[0])) if x.ndim > 2 else x
        made = dispatch.buffers[views(dispatch.call)[position].buffer].origin
        return cls(
            operand_name(dispatch.call, position),
            describe(x),
            element(x, worst_index(x)),
            heat_map(flat, _ROWS, _COLUMNS),
            "" if made is None else place_of(made),
        )

    def __str__(self) -> str:
        return f"{self.name} {self.statistics.shape} {self.statistics.dtype.name}: {self.statistics}"


def place_of(origin: Origin) -> str:
    return place_label(origin.file, origin.line) + f" (layer {origin.layer})" * bool(origin.layer)


def operand_name(call: Call, position: int) -> str:
    if call.function is None:
        return call.shader.slots[position].name
    return "result" if not position else "argument" if len(call.operands) == 2 else f"argument {position}"


def views(call: Call) -> dict[int, View]:
    """The operands that lie in memory, by position."""
    return {i: view for i, view in enumerate(call.operands) if isinstance(view, View) and view.buffer != POSITIONS}


def access(call: Call, position: int) -> str:
    """As the slot declares, except that only an output with accessors is sure to be written in full."""
    if position >= len(call.shader.slots):
        return "input"
    slot = call.shader.slots[position]
    whole = call.shader.has_accessors and "raw" not in slot.qualifiers
    return "inout" if slot.access == "output" and not whole else slot.access


def tensor_over(buffer: Buffer, view: View) -> Tensor:
    shape, strides = zip(*view.dims, strict=True) if view.dims else ((), ())
    return Tensor(Storage(runtime.current(), buffer, 0, buffer.nbytes), view.dtype, shape, strides, view.offset)


def in_own_shape(dispatch: Dispatch, position: int, x: Tensor) -> Tensor:
    """A dispatch joins what axes it can. This is the shape that the buffer was made for, or that the shader names."""
    call, layout = dispatch.call, x.storage.buffer.layout
    whole = distinct(x).nbytes == x.storage.buffer.nbytes
    if layout is not None and whole and math.prod(layout[0]) == distinct(x).numel():
        shape, strides = layout
        while shape[-2:] == (1, 1):  # an op's own padding of the rank
            shape, strides = shape[:-1], strides[:-1]
        return Tensor(x.storage, x.dtype, shape, strides)
    if call.function is None and call.shader.has_accessors:
        sizes = call.shader.slots[position].sizes(dict(call.values))
        return reshaped(x, tuple(size for size in sizes if size != 1))
    return x
