"""Runs a shader on tensors, by the names that the shader declares."""

from __future__ import annotations

import functools
import math
from typing import Any

from gpulab import dtypes
from gpulab.arithmetic import ceil_div, power_of_two_above
from gpulab.dtypes import DType
from gpulab.errors import LimitError, ShaderError
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler import shaders
from gpulab.runtime.compiler.declarations import ELEMENTS, THREAD_COUNT
from gpulab.runtime.compiler.dispatch import Call, Dispatch
from gpulab.runtime.compiler.expressions import scalar
from gpulab.runtime.compiler.frame import default_threads
from gpulab.runtime.compiler.lowering import Slot
from gpulab.runtime.compiler.shaders import Shader
from gpulab.runtime.compiler.sizes import declared_extent, declared_flops, grid_of, infer_sizes
from gpulab.runtime.compiler.views import View, regroup
from gpulab.runtime.memory.pool import ALIGNMENT, format_bytes
from gpulab.runtime.origin import current_origin
from gpulab.tensors import fault
from gpulab.tensors.mapping import copy, layout_of
from gpulab.tensors.tensor import Tensor, allocate, collapsed, span_bytes


def launch(
    shader: str | Shader, name: str, grid: tuple[int, ...] | None = None, flops: int | None = None, **arguments: Any
) -> None:
    """Adds a dispatch of `grid` workgroups, called `name`, to the stream.

    Each operand is a tensor of any type, shape and strides with the declared number of elements, in row-major order.
    An input may also be a number, and any operand None. Constants go by their names, and names in capitals become
    defines. Among those, VARIANTS offers the plan other ways to run it, and BY_ROWS a place in a chain.

    The grid, the FLOPs and the sizes that are not given follow from the shader's declarations.
    """
    dispatch(shaders.load(shader) if isinstance(shader, str) else shader, name, grid, flops, arguments)


def dispatch(
    shader: Shader, name: str, grid: tuple[int, ...] | None, flops: int | None, arguments: dict[str, Any]
) -> None:
    """`launch`, for arguments that may have any names."""
    device = runtime.current()
    if grid is not None and 0 in grid:
        return
    if "fault_site" in shader.words and shader.built_in:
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
    info = device.info
    call = _call(shader, name, grid, flops, tuple(layouts), tuple(values.items()), info.binding_bytes, info.threads)
    if not isinstance(call, Call):
        if call is None:
            return
        slot, dtype = call
        awkward = arguments[slot.name]
        is_overwritten = slot.access == "output" and not slot.buffers
        stand_in = allocate(awkward.shape, dtype) if is_overwritten else copy(awkward, dtype)
        dispatch(shader, name, grid, flops, arguments | {slot.name: stand_in})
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
    grid: tuple[int, ...] | None,
    flops: int | None,
    layouts: tuple[Any, ...],
    values: tuple[tuple[str, Any], ...],
    binding_bytes: int,
    most_threads: int,
) -> Call | tuple[Slot, DType] | None:
    """The call; or a slot whose tensor needs a contiguous copy, and that copy's type; or None if there is no work."""
    named = dict(values)
    offers = {"variants": named.pop("VARIANTS", None), "by_rows": named.pop("BY_ROWS", None)}
    if shader.built_in:
        grid, flops = _complete(shader, name, grid, flops, layouts, named, most_threads)
    assert grid is not None and flops is not None
    if 0 in grid:
        return None
    operands: list[Any] = []
    buffers = 0
    for slot, layout in zip(shader.slots, layouts, strict=True):
        if layout is None or len(layout) == 2:
            operands.append(layout)
            continue
        dtype, offset, shape, strides = layout
        view, sizes = View(buffers, dtype, offset, collapsed(shape, strides)), slot.sizes(named)
        buffers += 1
        if shader.has_accessors and math.prod(sizes) != math.prod(shape):
            raise ShaderError(f"{name}: {shader.name} declares {slot.name} as {sizes}, but it has shape {shape}")
        if 0 in shape:
            operands.append(None)
            continue
        start, end = view.span
        if end - start > binding_bytes:
            sizes_text = f"{format_bytes(end - start)} at once, and the device binds {format_bytes(binding_bytes)}"
            raise LimitError(f"{name}: a tensor of shape {shape} needs {sizes_text}")
        if shader.has_accessors and regroup(view.dims, sizes) is None:
            return slot, dtype
        if slot.buffers and shader.built_in and shader.declared:
            element = shader.declared.operands[slot.name].type
            held = dtypes.int32 if element == "bool" else ELEMENTS[named.get(element, element)]
            if dtype is not held or not view.is_contiguous or offset * dtype.itemsize % ALIGNMENT:
                return slot, held
        operands.append(view)
    x, y, z = (*grid, 1, 1)[:3]
    return Call(name, shader, tuple(operands), tuple(named.items()), (x, y, z), flops, **offers)


def _complete(
    shader: Shader,
    name: str,
    grid: tuple[int, ...] | None,
    flops: int | None,
    layouts: tuple[Any, ...],
    named: dict[str, Any],
    most_threads: int,
) -> tuple[tuple[int, ...], int]:
    """The grid and the FLOPs of a built-in shader's call. `named` gains the constants that the caller left out."""
    declared = shader.declared
    assert declared is not None
    values = declared.defaults | declared.defined_numbers() | named
    if not values.keys() >= set(declared.sizes):
        pairs = zip(shader.slots, layouts, strict=True)
        infer_sizes(declared.operands, {slot.name: each[2] for slot, each in pairs if each and len(each) > 2}, values)
    constants = {constant for constant, _ in shader.constants}
    wrong = (constants - values.keys() - {THREAD_COUNT}) | {
        key for key in named.keys() - constants if not key.isupper()
    }
    if wrong:
        raise ShaderError(f"{name}: {shader.name} and its caller disagree about {sorted(wrong)}")
    if grid is None:
        local = declared.local_size()
        x, y, z = (size(values) for size in local) if local else (default_threads(most_threads), 1, 1)
        if not (extent := declared_extent(declared, values, (x, y, z))):
            raise ShaderError(f"{name}: {shader.name} has no output, so it needs `threads`, `groups` or a grid")
        grid = grid_of(declared, *extent.popitem(), (x, y, z), values)
    elif declared.body is not None:
        raise ShaderError(f"{name}: {shader.name} has a body, whose grid follows from its declarations")
    named |= {constant: values[constant] for constant, _ in shader.constants}
    return grid, declared_flops(declared, values) if flops is None else flops
