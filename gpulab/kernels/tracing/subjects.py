"""A dispatch that can be run again and again: a user's kernel, or one that a function makes."""

from __future__ import annotations

import re
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.errors import ShaderError
from gpulab.kernels.examples import Example
from gpulab.kernels.kernel import Kernel
from gpulab.kernels.listing import Listing
from gpulab.kernels.program import PROGRAMS, Program
from gpulab.kernels.stand_ins import stand_in
from gpulab.runtime import device as runtime
from gpulab.runtime.compiler.accessors import Binding
from gpulab.runtime.compiler.codegen import assemble
from gpulab.runtime.compiler.declarations import Declarations
from gpulab.runtime.compiler.dispatch import Call, Dispatch, make_node
from gpulab.runtime.compiler.sizes import Grid
from gpulab.runtime.compiler.views import View
from gpulab.runtime.compiler.watchdog import cost
from gpulab.tensors.mapping import copy
from gpulab.tensors.storage import Storage
from gpulab.tensors.tensor import Tensor, allocate

_WIDE_ACCESSOR = re.compile(r"\b(load|store)[48]_")
_MOST_PENDING = 256  # far from where the stream flushes by itself, which would run a dispatch before it is copied
_NO_LIMIT = (1 << 32,) * 3


class Bound(NamedTuple):
    """A buffer as the dispatch finds it."""

    name: str
    memory: Tensor
    columns: int  # elements from one row to the next, or 0


@dataclass(frozen=True)
class Subject:
    name: str
    label: str  # its sizes, or its shader
    glsl: str  # complete
    specialisation: tuple[tuple[str, Any], ...]
    buffers: list[Bound]  # in the order of their bindings
    push: list[int]
    grid: Grid
    subgroup_size: int  # that its pipeline must have
    declared: Declarations | None
    listing: Listing
    others: tuple[str, ...] = ()  # the other ops that its function ran


def of_kernel(kernel: Kernel, example: Example) -> Subject:
    launch = kernel.prepare(example.fresh(kernel), guard=True)
    program, tensors, found = launch.program, launch.tensors, None
    # Vector loads and strides are in the generated accessors. Without either, the plain form keeps more of the lines.
    if _WIDE_ACCESSOR.search(kernel.declared.code) or not all(x.is_contiguous() for x in tensors.values()):
        found, _ = _intercept(launch.run, lambda call: not call.shader.built_in, runs=False)
    if found is None:
        buffers = []
        for binding in program.interface.bindings:
            x = tensors[binding.name]
            memory = stand_in(kernel.name, binding, x) if x.numel() else allocate((1,), dtypes.bool)
            buffers.append(Bound(binding.name, memory, x.shape[-1] if x.ndim > 1 else 0))
        found = _standalone(program, buffers, launch.push, launch.grid)
    return replace(found, name=kernel.label, label=example.label)


def of_function(function: Callable[[], object], op: str | None) -> Subject:
    """The heaviest dispatch that the function makes; with `op`, of those with that name or shader."""

    def is_wanted(call: Call) -> bool:
        return op is None or op in (call.name, call.shader.name, call.shader.name.rpartition("/")[2])

    found, names = _intercept(function, is_wanted, runs=True)
    if found is None:
        ran = f"no {op}, only {', '.join(names)}" if names else "no shader"
        raise ShaderError(f"trace: the function ran {ran}")
    return replace(found, others=tuple(name for name in names if name != found.name and op is None))


def _intercept(
    function: Callable[[], object], is_wanted: Callable[[Call], bool], runs: bool
) -> tuple[Subject | None, list[str]]:
    """The heaviest of the wanted dispatches, which run only if `runs`, and the names of all."""
    stream = runtime.current().stream
    found, heaviest, names = None, (False, -1), dict[str, None]()

    def listen(dispatch: Dispatch) -> None:
        nonlocal found, heaviest
        call = dispatch.call
        if stream.trace is None and not any(buffer.pool.host for buffer in dispatch.buffers):
            names[call.name] = None
            moved = sum(x.count * x.dtype.itemsize for x in call.operands if isinstance(x, View))
            weight = call.function is None, cost(call.flops, moved)  # element-wise work is as a rule fused away
            if is_wanted(call) and weight > heaviest:
                listening, stream.listeners = stream.listeners, ()
                stream.pending.pop()
                try:
                    found, heaviest = _copied(dispatch), weight
                finally:
                    stream.pending += [dispatch] * runs
                    stream.listeners = listening
        if len(stream.pending) > _MOST_PENDING:
            stream.flush()

    with stream.lock:
        stream.flush()
        before, stream.listeners = stream.listeners, (listen, *stream.listeners)
        try:
            function()
        finally:
            stream.listeners = before
    return found, list(names)


def _copied(dispatch: Dispatch) -> Subject:
    """With nothing fused into it, and with copies of its buffers as they are before it runs."""
    call, device = dispatch.call, runtime.current()
    node = make_node(0, call, tuple(range(len(dispatch.buffers))))
    assembly = assemble(node, replace(device.info, groups=_NO_LIMIT), specialise=False)
    buffers, letters = [], iter(string.ascii_lowercase)
    for binding in assembly.bindings:
        view, (start, end) = binding.view, binding.view.span
        buffer, size = dispatch.buffers[view.buffer], view.dtype.itemsize
        count = (view.end - start) // size
        memory = allocate((count if binding.exact else (end - start) // size,), view.dtype)
        whole = Tensor(Storage(device, buffer, 0, buffer.nbytes), view.dtype, (count,), (1,), start // size)
        copy(whole, out=memory[:count])
        name = binding.name if not node.is_elementwise else "result" if binding.writes else next(letters)
        buffers.append(Bound(name, memory, _columns(binding)))
    shader = call.shader
    parts = assembly.source, shader.specialisation, buffers, assembly.push, call.grid, assembly.subgroup_size
    found = Subject(call.name, f"{shader.name}.comp", *parts, shader.declared, Listing("", mark=""))
    if (program := PROGRAMS.get(shader)) is None:
        return found
    if not shader.has_accessors:
        return _standalone(program, buffers, assembly.push, program.folds[shader] or call.grid)
    return replace(found, label="", listing=program.listing)


def _standalone(program: Program, buffers: list[Bound], push: list[int], grid: Grid) -> Subject:
    shader = program.standalone
    parts = shader.text, program.build.constants, buffers, push, grid, shader.subgroup_size
    return Subject(program.name, "", *parts, program.declared, program.listing)


def _columns(binding: Binding) -> int:
    if binding.view.is_contiguous:
        return binding.sizes[-1] if len(binding.sizes) > 1 else 0
    return min((stride for _, stride in binding.view.dims if stride > 1), default=0)
