"""The operands of a recorded dispatch: as tensors again, and as host summaries for a report."""

from __future__ import annotations

from dataclasses import dataclass

from gpulab.inspect.text import place_label
from gpulab.inspect.values.heatmaps import Element, HeatMap, element, heat_map, worst_index
from gpulab.inspect.values.statistics import Statistics, describe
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
    """A tensor that the dispatch read or wrote, in the shape that the user's code has.

    `name` is the shader's, and `owner` the network's, as `head.weight`. `made_at` says where its memory was first
    written. `worst` is its first NaN or infinity, or else its value furthest from zero. The heat map has the first axis
    down its rows, which is usually the example, and all the others across.
    """

    name: str
    statistics: Statistics
    worst: Element
    heat_map: HeatMap
    made_at: str
    owner: str

    @classmethod
    def of(cls, dispatch: Dispatch, position: int, x: Tensor, owner: str) -> Operand:
        flat = reshaped(x, (x.shape[0], x.numel() // x.shape[0])) if x.ndim > 2 else x
        made = dispatch.buffers[views(dispatch.call)[position].buffer].origin
        return cls(
            operand_name(dispatch.call, position),
            describe(x),
            element(x, worst_index(x)),
            heat_map(flat, _ROWS, _COLUMNS),
            "" if made is None else place_of(made),
            owner,
        )

    @property
    def label(self) -> str:
        return f"{self.name} [{self.owner}]" if self.owner else self.name

    def __str__(self) -> str:
        return f"{self.label} {self.statistics.shape} {self.statistics.dtype.name}: {self.statistics}"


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
