"""Runs a shader on tensors, by the names that the shader declares."""

from __future__ import annotations

import functools
import math
from typing import Any

from gpulab.arithmetic import ceil_div, power_of_two_above
from gpulab.errors import LimitError, ShaderError
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler import shaders
from gpulab.runtime.compiler.dispatch import Call, Dispatch
from gpulab.runtime.compiler.expressions import scalar
from gpulab.runtime.compiler.shaders import Shader
from gpulab.runtime.compiler.views import View, regroup
from gpulab.runtime.memory.pool import ALIGNMENT, format_bytes
from gpulab.runtime.origin import current_origin
from gpulab.tensors import fault
from gpulab.tensors.mapping import copy, layout_of
from gpulab.tensors.tensor import Tensor, allocate, collapsed, span_bytes


def launch(shader: str | Shader, name: str, grid: tuple[int, ...], flops: int = 0, **arguments: Any) -> None:
    """Adds a dispatch of `grid` workgroups, called `name`, to the stream.

    Each operand is a tensor of any type, shape and strides with the declared number of elements, in row-major order.
    An input may also be a number, and any operand None. Constants go by their names, and names in capitals become
    defines. Among those, VARIANTS offers the plan other ways to run it.
    """
    device = runtime.current()
    shader = shaders.load(shader) if isinstance(shader, str) else shader
    if 0 in grid:
        return
    if shader.glued and "fault_site" in shader.words:
        arguments = {"fault": fault.word(), "fault_site": fault.index_site(name)} | arguments
    tensors, written = [], []
    layouts: list[Any] = []
    values = dict(arguments)
    for slot in shader.slots:
        operand = values.pop(slot.name, None)
        if isinstance(operand, Tensor):
            layouts.append(layout_of(operand))
            tensors.append(operand)
            if slot.access != "input":
                written.append(operand.storage)
        else:
            layouts.append(None if operand is None else scalar(operand, arguments.get(slot.kind, slot.kind)))
    call = _call(shader, name, grid, flops, tuple(layouts), tuple(values.items()), device.info.binding_bytes)
    if isinstance(call, int):
        slot = shader.slots[call]
        awkward = arguments[slot.name]
        stand_in = allocate(awkward.shape, awkward.dtype) if slot.access == "output" else copy(awkward)
        launch(shader, name, grid, flops, **(arguments | {slot.name: stand_in}))
        if slot.access != "input":
            copy(stand_in, out=awkward)
        return
    origin = current_origin()
    buffers = tuple([tensor.storage.usable_buffer(device) for tensor in tensors])
    for storage in written:
        storage.changes += 1
        storage.buffer.origin = storage.buffer.origin or origin
    device.stream.add(Dispatch(call, buffers, origin))


def fits_binding(*tensors: Tensor | None) -> bool:
    """Whether a shader can be given each of these whole. Ops that can split their work ask first."""
    limit = runtime.current().info.binding_bytes - 2 * ALIGNMENT
    return all(x is None or x.storage.nbytes <= limit or span_bytes(x) <= limit for x in tensors)


def team_launch(rows: int, size: int, each: int = 16) -> tuple[int, dict[str, int]]:
    """The workgroups and defines for a shader built on team.glsl, with about `each` elements of a row to a thread.

    Teams grow while there are too few rows to fill the device. On a CPU, where barriers are dear, they stay small.
    """
    info = runtime.current().info
    threads = min(256, info.threads)
    team = min(power_of_two_above(ceil_div(size, each)), threads)
    while team < min(threads, ceil_div(size, 4)) and rows * team < info.cores * 512:
        team *= 2
    if info.is_software:
        threads = max(64, info.subgroup_size)
        team = min(team, info.subgroup_size if size <= 1 << 15 else threads)
    elif rows * team < info.cores * threads:
        threads = max(team, 64, info.subgroup_size)
    return ceil_div(rows * team, threads), {"THREADS": threads, "TEAM": team}


@functools.lru_cache(maxsize=4096)
def _call(
    shader: Shader,
    name: str,
    grid: tuple[int, ...],
    flops: int,
    layouts: tuple[Any, ...],
    values: tuple[tuple[str, Any], ...],
    binding_bytes: int,
) -> Call | int:
    """The call, or the position of a slot whose tensor cannot be indexed as the shader declares."""
    named = dict(values)
    variants = named.pop("VARIANTS", None)
    declared = {constant for constant, _ in shader.constants}
    if wrong := declared.symmetric_difference(key for key in named if key in declared or not key.isupper()):
        raise ShaderError(f"{name}: {shader.name} and its caller disagree about {sorted(wrong)}")
    operands: list[Any] = []
    buffers = 0
    for position, (slot, layout) in enumerate(zip(shader.slots, layouts, strict=True)):
        if layout is None or len(layout) == 2:
            operands.append(layout)
            continue
        dtype, offset, shape, strides = layout
        view, sizes = View(buffers, dtype, offset, collapsed(shape, strides)), slot.sizes(named)
        buffers += 1
        if shader.glued and math.prod(sizes) != math.prod(shape):
            raise ShaderError(f"{name}: {shader.name} declares {slot.name} as {sizes}, but it has shape {shape}")
        if 0 in shape:
            operands.append(None)
            continue
        start, end = view.span
        if end - start > binding_bytes:
            sizes_text = f"{format_bytes(end - start)} at once, and the device binds {format_bytes(binding_bytes)}"
            raise LimitError(f"{name}: a tensor of shape {shape} needs {sizes_text}")
        if shader.glued and regroup(view.dims, sizes) is None:
            return position
        operands.append(view)
    x, y, z = (*grid, 1, 1)[:3]
    return Call(name, shader, tuple(operands), tuple(named.items()), (x, y, z), flops, variants=variants)
