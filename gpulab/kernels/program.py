"""A kernel compiled for one device and one choice of constants, and its dispatch."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpulab import dtypes
from gpulab.errors import LimitError, ShaderError
from gpulab.kernels import reflection
from gpulab.kernels.completion import Grid, complete
from gpulab.kernels.declarations import ONE_AXIS, Declarations
from gpulab.kernels.instrumenting import find_stops
from gpulab.kernels.listing import Listing
from gpulab.kernels.reflection import Binding, Interface
from gpulab.kernels.sanitizer import Sanitizer
from gpulab.kernels.stand_ins import stand_in, write_back
from gpulab.runtime.compiler.shaders import Shader, Slot
from gpulab.runtime.memory.pool import ALIGNMENT
from gpulab.runtime.spirv.module import Module, Op
from gpulab.runtime.vulkan.adapters import DeviceInfo
from gpulab.runtime.vulkan.pipelines import compile_glsl
from gpulab.tensors.launch import launch
from gpulab.tensors.mapping import layout_of
from gpulab.tensors.tensor import Tensor, allocate

_TAKEN = {"shader", "name", "grid", "flops", "SUBGROUP_SIZE"}  # by `launch`
# Words in a refusal, and what to look for in the text.
_CAUSES = {
    "uses double": r"\b(double|dvec\d|\d[\d.]*lf)\b",
    "64-bit": r"\bu?int64_t\b",
    "float atomics": r"\batomic[A-Z]",
    "a workgroup has": r"local_size",
    "SUBGROUP_SIZE": r"local_size",
    "shared memory": r"\bshared\b",
    "uniform block": r"\buniform\b",
}


class Build(NamedTuple):
    """What a program is compiled for, beyond its text and its device."""

    constants: tuple[tuple[str, Any], ...] = ()
    guard: bool = True
    watch: bool = False
    fold: Grid | None = None
    edits: tuple[tuple[str, str], ...] = ()  # of built-in files, which it may include


class Program:
    def __init__(self, name: str, listing: Listing, declared: Declarations, info: DeviceInfo, build: Build) -> None:
        self.name, self.info = name, info
        values = dict(build.constants)
        defines = {key: value for key, value in values.items() if key in declared.defines}
        try:
            glsl, self.subgroup_size = complete(listing, declared, info, defines, build.fold, build.watch)
            module = Module(compile_glsl(glsl, lines=build.watch))
        except ShaderError as error:
            raise listing.explain(name, str(error)) from None
        try:
            self.specialisable = reflection.specialisation_constants(module)
            reflection.specialise(module, values)
            self.interface = interface = reflection.reflect(module)
            reflection.check_limits(module, interface, info)
            if self.subgroup_size and interface.workgroup[0] % self.subgroup_size:
                raise LimitError(f"uses SUBGROUP_SIZE, so local_size_x must be a multiple of {self.subgroup_size}")
            if all(binding.role == "input" for binding in interface.bindings) and not declared.operands:
                raise ShaderError("writes to no buffer")
        except (ShaderError, LimitError) as error:
            cause = next(
                (re.search(code, declared.code) for words, code in _CAUSES.items() if words in str(error)), None
            )
            excerpt = f"\n{listing.excerpt(listing.mark, listing.line_at(cause.start()))}" if cause else ""
            raise type(error)(f"{name}: {error}{excerpt}") from None
        if declared.body is not None and (misfit := _unfit_for_a_body(module, interface, declared)):
            raise listing.error(name, *misfit)
        self.sanitizer = Sanitizer(module, interface, declared.orders_subgroups) if build.watch else None
        slots = [
            Slot(each.name + "_" * (each.name in _TAKEN), each.role, "float", (), frozenset())
            for each in interface.bindings
        ]
        self.words = [f"word {i}" for i in range(interface.push_words)]
        constants = tuple((word, "uint") for word in self.words)
        self.shader = Shader(
            name, glsl, tuple(slots), constants, glued=False, checked=build.guard, spirv=module.assemble()
        )

    def dispatch(self, tensors: Mapping[str, Tensor], push: list[int], grid: Grid, flops: int) -> None:
        """Adds the dispatch to the stream, between copies of the tensors that cannot be bound as they lie."""
        arguments: dict[str, Any] = dict(zip(self.words, push, strict=True))
        stand_ins = []
        for binding, slot in zip(self.interface.bindings, self.shader.slots, strict=True):
            x = bound = tensors[binding.name]
            if not x.numel():
                bound = allocate((1,), dtypes.bool)  # Vulkan binds no empty range; one byte holds no element
            elif not _can_bind(binding, x):
                bound = stand_in(self.name, binding, x)
                stand_ins += [(binding, bound, x)] * (binding.role != "input")
            arguments[slot.name] = bound
        if self.subgroup_size:
            arguments["SUBGROUP_SIZE"] = self.subgroup_size
        launch(self.shader, self.name, grid, flops, **arguments)
        for binding, bound, x in stand_ins:
            write_back(self.name, binding, bound, x)


def _unfit_for_a_body(module: Module, interface: Interface, declared: Declarations) -> tuple[int, str] | None:
    """What takes a `main` of the user's own, and where it stands."""
    code, body = declared.code, declared.body or 0
    if not code[body:].strip():
        advice = "after the declarations, say what thread i does, or name a function `main`"
        return len(code.rstrip()) - 1, f"has no statement to run; {advice}"
    if interface.workgroup[1:] != (1, 1):
        return max(code.find("local_size"), 0), ONE_AXIS
    if any(each[0] == Op.BARRIER for each in module.code):
        waiting = {"barrier", "subgroupBarrier", *(callee for _, callee in find_stops(module).values() if callee)}
        call = re.compile(rf"\b({'|'.join(waiting)})\s*\(").search(code, body)
        return (
            call.start() if call else body,
            "a body's spare threads return at once, and would miss its barrier; write `void main()`",
        )
    return None


def _can_bind(binding: Binding, x: Tensor) -> bool:
    if x.dtype not in binding.dtypes or not x.is_contiguous() or layout_of(x)[1] * x.dtype.itemsize % ALIGNMENT:
        return False
    # The guards are exact to a word, and for a binding that is smaller than one of its elements, to that element.
    is_fenced = x.nbytes % 4 == 0 and x.nbytes >= ALIGNMENT
    return binding.role == "input" or is_fenced or x.nbytes == x.storage.buffer.nbytes
